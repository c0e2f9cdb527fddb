/* Lays out a rank's part of a layer's attention, which is split by head. layout_builder.h explains
 * the terms. */
#include "engine/model/delta_net.h"
#include "engine/model/layout_builder.h"

/* MLA's inner norms use this epsilon, whatever the config says. */
#define LATENT_EPSILON 1e-6F

/* Returns this rank's part of a layer's key heads, or of its value heads. */
static ls_tensor_slice key_slice(const ls_model *model, const ls_layer *layer) {
    int kind = layer->config->kind, width = model->config->head_widths[kind];
    return ls_head_slice(ls_kv_heads_of_class(model->config, kind) * width,
                         ls_own_kv_heads(model, kind), width, layer->head_width);
}

/* Returns the sources of this rank's query, key and value rows. A checkpoint stores them as three
 * tensors, as one tensor of [all Q, all K, all V], or as one of [Q, K, V] for each head in turn. */
static ls_weight_spec qkv_spec(const ls_model *model, const ls_layer *layer,
                               ls_tensor_slice queries) {
    const ls_config *config = model->config;
    const ls_names *names = config->names;
    int width = queries.run_length;
    ls_tensor_slice keys = key_slice(model, layer);
    ls_tensor_slice values = keys;
    if (config->qkv_interleaved_by_head) { /* a head takes 3 * width rows */
        queries.first *= 3;
        queries.run_stride *= 3;
        queries.full_size *= 3;
        keys = ls_slice_in_fused_tensor(queries, queries.full_size, width);
        keys.first += 3 * width * (model->heads.kv.first - model->heads.query.first);
        keys.runs = model->heads.kv.count;
        values = ls_slice_in_fused_tensor(keys, keys.full_size, width);
    } else if (strcmp(names->query, names->key) == 0) { /* one fused tensor */
        int size = queries.full_size + 2 * keys.full_size;
        values = ls_slice_in_fused_tensor(keys, size, queries.full_size + keys.full_size);
        keys = ls_slice_in_fused_tensor(keys, size, queries.full_size);
        queries.full_size = size;
    }
    const char *value_module = layer->config->has_keys_as_values ? names->key : names->value;
    return LS_SPEC_FROM({names->query, queries}, {names->key, keys}, {value_module, values});
}

/* Adds this rank's part of the gain of a norm across all query heads, or all key heads. */
static ls_norm add_norm_across_heads(ls_layout_builder *self, const char *module,
                                     ls_tensor_slice heads) {
    return (ls_norm){
        .gain = ls_add_weight(self, LS_SPEC_FROM({module, heads}), LS_VECTOR, ".weight")->vector,
        .width = heads.full_size,
        .epsilon = self->model->config->norm_epsilon};
}

/* With gated attention, the queries' tensor has each head's query and then its gate. This makes the
 * gates a further source, after the values. */
static void separate_gates(ls_weight_spec *qkv) {
    ls_weight_source *queries = &qkv->sources[0];
    queries->rows.full_size *= 2;
    queries->rows.first *= 2;
    queries->rows.run_stride *= 2;
    ls_weight_source gates = *queries;
    gates.rows.first += gates.rows.run_length;
    qkv->sources[qkv->source_count++] = gates;
}

/* A constant in a channel of every key adds the same to all of a query's scores, which the softmax
 * cancels. So where RoPE leaves some channels alone, their part of the keys' bias is left out.
 * Pythia's is so large that a bf16 cache would lose most of what tells its keys apart. */
static void drop_unrotated_key_bias(const ls_config *config, int kind, ls_weight_spec *bias) {
    bool has_key_norm = config->qk_norm || config->qk_norm_across_heads;
    bool is_cancelled = !has_key_norm && config->score_cap == 0 && !config->has_sinks;
    if (is_cancelled && config->ropes[kind].pairs > 0)
        bias->sources[1].rows.run_length = 2 * config->ropes[kind].pairs;
}

/* Adds the weights of MHA, GQA or MQA. Returns the columns of the output projection that this
 * rank's heads feed. */
static ls_tensor_slice add_qkv(ls_layout_builder *self, ls_layer *layer) {
    const ls_model *model = self->model;
    const ls_config *config = model->config;
    int width = config->head_widths[layer->config->kind];
    bool has_own_kv = layer->config->kv_layer == self->layer;
    ls_tensor_slice queries =
        ls_head_slice(config->query_heads * width, model->heads.query, width, layer->head_width);
    ls_weight_spec qkv = qkv_spec(model, layer, queries);
    qkv.source_count = has_own_kv ? 3 : 1; /* a layer that shares a cache has only queries */
    if (config->gated_attention) {
        layer->gate_offset = ls_padded_source_rows(&qkv);
        separate_gates(&qkv);
    }
    ls_tensor_slice inputs = ls_joined_slice(config->hidden, layer->reads_joined_input ? 2 : 1);
    layer->qkv.matrix = ls_add_matrix(self, qkv, inputs, LS_LINEAR_LAYER);
    if (config->qkv_bias) {
        drop_unrotated_key_bias(config, layer->config->kind, &qkv);
        layer->qkv.bias = ls_add_weight(self, qkv, LS_VECTOR, ".bias")->vector;
    }
    layer->query_norm = ls_add_norm(self, config->qk_norm ? "self_attn.q_norm" : NULL, width);
    layer->key_norm =
        ls_add_norm(self, config->qk_norm && has_own_kv ? "self_attn.k_norm" : NULL, width);
    if (config->qk_norm_across_heads) {
        layer->all_queries_norm = add_norm_across_heads(self, "self_attn.q_norm", queries);
        layer->all_keys_norm =
            add_norm_across_heads(self, "self_attn.k_norm", key_slice(model, layer));
    }
    if (config->value_norm && has_own_kv)
        layer->value_norm = ls_add_padded_norm(self, /*module=*/NULL, width, width);
    if (config->has_sinks) {
        ls_tensor_slice heads = ls_range_slice(config->query_heads, model->heads.cp_query);
        layer->sinks =
            ls_add_weight(self, LS_SPEC_FROM({config->names->sinks, heads}), LS_VECTOR, "")->vector;
    }
    if (model->kv_type == LS_KV_INT8)
        LS_ARENA_ALLOC(self->arena, layer->smoothing,
                       (size_t)(queries.runs + key_slice(model, layer).runs) * layer->head_width);
    return queries;
}

/* Adds a form of MLA's kv_b_proj, the up-projection from the latent to each head's key and value.
 * `kind` says how the loader rearranges it. The result is the first of `stack` bf16 matrices of
 * `rows` by `columns`. */
static ls_matrix add_kv_up_projection(ls_layout_builder *self, ls_weight_kind kind, int rows,
                                      int columns, int stack) {
    const ls_model *model = self->model;
    const ls_latent_config *mla = &model->config->mla;
    int head_rows = mla->nope_width + mla->value_width;
    ls_tensor_slice heads = ls_head_slice(model->config->query_heads * head_rows,
                                          model->heads.query, head_rows, head_rows);
    ls_weight_spec spec = LS_SPEC_FROM({"self_attn.kv_b_proj", heads});
    spec.columns = ls_unsharded_slice(mla->latent);
    spec.matrix =
        (ls_matrix){.rows = LS_ROUND_UP(rows, LS_TILE), .columns = LS_ROUND_UP(columns, LS_TILE)};
    spec.stack = stack;
    return ls_add_weight(self, spec, kind, ".weight")->matrix;
}

/* Adds MLA's weights. The down-projections are replicated, and the up-projections are split by
 * head. Returns the columns of the output projection that this rank's heads feed. */
static ls_tensor_slice add_mla(ls_layout_builder *self, ls_layer *layer) {
    const ls_model *model = self->model;
    const ls_config *config = model->config;
    const ls_latent_config *mla = &config->mla;
    ls_latent_widths padded = model->mla;
    int width = mla->nope_width + mla->rotary_width, heads = model->heads.query.count;
    ls_tensor_slice queries =
        ls_head_slice(config->query_heads * width, model->heads.query, width, padded.query);
    /* Pad before the non-RoPE part, so that the RoPE part after it starts on a tile's edge. */
    queries.leading_zeros = padded.rotary_start - mla->nope_width;
    int kv_down_rows = mla->latent + mla->rotary_width;
    ls_tensor_slice latent =
        ls_range_slice(kv_down_rows, (ls_range){.first = 0, .count = mla->latent});
    ls_tensor_slice rotary =
        ls_range_slice(kv_down_rows, (ls_range){.first = mla->latent, .count = mla->rotary_width});

    ls_weight_source query_source =
        mla->query_rank
            ? (ls_weight_source){"self_attn.q_a_proj", ls_unsharded_slice(mla->query_rank)}
            : (ls_weight_source){config->names->query, queries};
    const char *kv_down_module = "self_attn.kv_a_proj_with_mqa";
    layer->qkv = ls_add_projection(
        self, LS_SPEC_FROM(query_source, {kv_down_module, latent}, {kv_down_module, rotary}),
        ls_unsharded_slice(config->hidden), /*has_bias=*/false);
    layer->mla.key_offset = query_source.rows.runs * query_source.rows.padded_run_length;
    if (mla->query_rank) {
        layer->mla.query_norm = ls_add_norm(self, "self_attn.q_a_layernorm", mla->query_rank);
        layer->mla.query_norm.epsilon = LATENT_EPSILON;
        layer->mla.query_up = ls_add_matrix(self, LS_SPEC_FROM({"self_attn.q_b_proj", queries}),
                                            query_source.rows, LS_LINEAR_LAYER);
    }
    layer->key_norm = ls_add_padded_norm(self, "self_attn.kv_a_layernorm", mla->latent, padded.key);
    layer->key_norm.epsilon = LATENT_EPSILON;
    /* For each head, `absorb` is W_UK transposed and `value_up` is W_UV. */
    layer->mla.absorb = add_kv_up_projection(self, LS_ABSORB, padded.key, padded.query, heads);
    layer->mla.value_up =
        add_kv_up_projection(self, LS_VALUE_UP, padded.value, padded.latent, heads);
    return ls_head_slice(config->query_heads * mla->value_width, model->heads.query,
                         mla->value_width, padded.value);
}

/* Adds the weights of the layer's kind of attention. Returns the columns of the output projection
 * that this rank's heads feed. */
static ls_tensor_slice add_heads(ls_layout_builder *self, ls_layer *layer) {
    if (layer->config->kind == LS_LINEAR_ATTENTION)
        return ls_add_delta_net(self, layer);
    return self->model->config->mla.latent ? add_mla(self, layer) : add_qkv(self, layer);
}

/* Returns the columns of the output projection, given those that this rank's `own` heads feed. A
 * deterministic model has all of them. */
static ls_tensor_slice attention_output_columns(const ls_model *model, ls_tensor_slice own) {
    ls_range all_heads = {.first = 0, .count = own.full_size / own.run_length};
    return model->is_deterministic
               ? ls_head_slice(own.full_size, all_heads, own.run_length, own.padded_run_length)
               : own;
}

/* Adds the output projection, of which this rank's heads feed the columns `own`. */
static void add_attention_output(ls_layout_builder *self, ls_layer *layer, ls_tensor_slice own) {
    const ls_model *model = self->model;
    const ls_config *config = model->config;
    bool is_linear = layer->config->kind == LS_LINEAR_ATTENTION;
    const char *module =
        is_linear ? ls_delta_net_names_of(config->names)->output : config->names->output;
    layer->output =
        ls_add_projection(self, LS_SPEC_FROM({module, ls_output_rows(model)}),
                          attention_output_columns(model, own), config->output_bias && !is_linear);
    layer->value_width = own.padded_run_length;
    layer->attended_columns = layer->output.matrix.columns;
    if (!model->is_deterministic)
        return;
    /* The ranks' outputs are joined, so only the last has the matrix's padding. */
    if (model->rank == model->ranks - 1)
        layer->attended_columns -= own.first / own.run_length * layer->value_width;
    else
        layer->attended_columns = own.runs * layer->value_width;
}

void ls_add_attention_weights(ls_layout_builder *self, ls_layer *layer) {
    const ls_config *config = self->model->config;
    const ls_names *names = config->names;
    if (!layer->reads_joined_input)
        layer->attention_norm = ls_add_norm(self, names->attention_norm, config->hidden);
    add_attention_output(self, layer, add_heads(self, layer));
    layer->attention_output_norm = ls_add_norm(self, names->attention_output_norm, config->hidden);
}

void ls_add_mla_expansion(ls_layout_builder *self, ls_layer *layer) {
    const ls_model *model = self->model;
    int rows = model->heads.query.count * (model->mla.query + model->mla.value);
    layer->mla.expand = add_kv_up_projection(self, LS_EXPAND, rows, model->mla.key, /*stack=*/1);
}
