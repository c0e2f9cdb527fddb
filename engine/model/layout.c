/* Lays out a rank's weights. For each weight array it says which slices of which checkpoint tensors
 * the rank holds (a weight spec), and gives the array a place in an arena. All of the model's
 * tensor-parallel sharding is decided here. Nothing is read; engine/checkpoint/ does that later.
 * layout_builder.h explains the terms. */
#include "engine/model/model.h"

#include "engine/checkpoint/formats.h"
#include "engine/checkpoint/fused_experts.h"
#include "engine/model/delta_net.h"
#include "engine/model/draft_head.h"
#include "engine/model/layout_builder.h"

/* MLA's inner norms use this epsilon, whatever the config says. */
#define LATENT_EPSILON 1e-6F

/* Moves a slice into a fused tensor of `size`, in which its own tensor starts at `offset`. */
static ls_tensor_slice slice_in_fused_tensor(ls_tensor_slice slice, int size, int offset) {
    slice.full_size = size;
    slice.first += offset;
    return slice;
}

/* Returns this rank's share of the intermediate dimension of the MLP that ends in the module
 * `down`. In a quantised model the shares are whole groups, which can be uneven, so the larger
 * shares rotate among the ranks by layer. A deterministic model's `down` has all the groups, so its
 * shares are simply whole tiles. */
static ls_tensor_slice intermediate_slice(const ls_model *model, int layer, const char *down,
                                          int width) {
    ls_module module = {layer, down, LS_NO_EXPERT, model->config->hidden, width};
    int multiple = LS_TILE, share_index = model->rank;
    if (!model->is_deterministic) {
        multiple = ls_column_multiple(&model->specs, module, model->ranks);
        share_index = (model->rank + layer) % model->ranks;
    }
    ls_tensor_slice slice =
        ls_range_slice(width, ls_shard_width(width, multiple, model->ranks, share_index));
    if (ls_module_storage(&model->specs, module).is_scattered) {
        slice.sorted_by = down;
        slice.sorted_width = width;
    }
    return slice;
}

/* The attention output and down projections are row-parallel: a rank has all of the outputs, and
 * the inputs that its own heads or slice of the MLP give. In a deterministic model they are
 * column-parallel instead. These return a rank's rows, and its columns given its `own` inputs. */
static ls_tensor_slice output_rows(const ls_model *model) {
    int hidden = model->config->hidden;
    return model->is_deterministic
               ? ls_range_slice(hidden, ls_shard_width(hidden, LS_TILE, model->ranks, model->rank))
               : ls_unsharded_slice(hidden);
}

static ls_tensor_slice attention_output_columns(const ls_model *model, ls_tensor_slice own) {
    ls_range all_heads = {.first = 0, .count = own.full_size / own.run_length};
    return model->is_deterministic
               ? ls_head_slice(own.full_size, all_heads, own.run_length, own.padded_run_length)
               : own;
}

static ls_tensor_slice down_columns(const ls_model *model, ls_tensor_slice own) {
    ls_tensor_slice all = ls_unsharded_slice(own.full_size);
    all.sorted_by = own.sorted_by;
    all.sorted_width = own.sorted_width;
    return model->is_deterministic ? all : own;
}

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
        keys = slice_in_fused_tensor(queries, queries.full_size, width);
        keys.first += 3 * width * (model->heads.kv.first - model->heads.query.first);
        keys.runs = model->heads.kv.count;
        values = slice_in_fused_tensor(keys, keys.full_size, width);
    } else if (strcmp(names->query, names->key) == 0) { /* one fused tensor */
        int size = queries.full_size + 2 * keys.full_size;
        values = slice_in_fused_tensor(keys, size, queries.full_size + keys.full_size);
        keys = slice_in_fused_tensor(keys, size, queries.full_size);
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
    layer->qkv = ls_add_projection(self, qkv, inputs, config->qkv_bias);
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
    if (config->names->sinks) {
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

/* Adds the output projection, of which this rank's heads feed the columns `own`. */
static void add_attention_output(ls_layout_builder *self, ls_layer *layer, ls_tensor_slice own) {
    const ls_model *model = self->model;
    const ls_config *config = model->config;
    bool is_linear = layer->config->kind == LS_LINEAR_ATTENTION;
    const char *module = is_linear ? config->names->delta_net->output : config->names->output;
    layer->output =
        ls_add_projection(self, LS_SPEC_FROM({module, output_rows(model)}),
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

/* Returns the sources of an MLP's first matrix: the gate's rows, if it has a gate, and then the up
 * projection's. A checkpoint that fuses the two gives them the same name. */
static ls_weight_spec gate_up_spec(const char *gate, const char *up, ls_tensor_slice intermediate) {
    if (!gate)
        return LS_SPEC_FROM({up, intermediate});
    if (strcmp(gate, up) != 0)
        return LS_SPEC_FROM({gate, intermediate}, {up, intermediate});
    return LS_SPEC_FROM({gate, slice_in_fused_tensor(intermediate, 2 * intermediate.full_size, 0)},
                        {up, slice_in_fused_tensor(intermediate, 2 * intermediate.full_size,
                                                   intermediate.full_size)});
}

/* The same for a fused tensor in which the gate's rows alternate with the up projection's. */
static ls_weight_spec interleaved_gate_up_spec(const char *module, ls_tensor_slice intermediate) {
    ls_tensor_slice gate = intermediate;
    gate.full_size *= 2;
    gate.first *= 2;
    gate.skipped = 1;
    return LS_SPEC_FROM({module, gate}, {module, slice_in_fused_tensor(gate, gate.full_size, 1)});
}

/* Returns the module that has the selection bias: the router, or else the block around it. Where
 * transformers has renamed the router, it has renamed that block too. */
static const char *selection_bias_module(const ls_names *names, const char *router) {
    if (!names->selection_bias)
        return router;
    return strcmp(router, names->router) == 0 ? names->selection_bias : "mlp";
}

/* Adds the norms and scales that side experts have of their own. The router's norm also divides by
 * sqrt(hidden), which is folded into its gain. */
static void add_side_experts_norms(ls_layout_builder *self, ls_layer *layer) {
    const ls_config *config = self->model->config;
    const ls_side_experts_names *names = config->names->side_experts;
    ls_weight_spec *gain =
        ls_add_weight(self, LS_SPEC_FROM({names->router_gain, ls_unsharded_slice(config->hidden)}),
                      LS_VECTOR, "");
    gain->value_factor = 1 / sqrtf((float)config->hidden);
    layer->router_norm.gain = gain->vector;
    layer->expert_scales =
        ls_add_weight(
            self, LS_SPEC_FROM({names->expert_scales, ls_unsharded_slice(config->experts.count)}),
            LS_VECTOR, "")
            ->vector;
    layer->experts_norm = ls_add_norm(self, names->experts_norm, config->hidden);
    layer->experts_output_norm = ls_add_norm(self, names->experts_output_norm, config->hidden);
    layer->dense_output_norm = ls_add_norm(self, names->dense_output_norm, config->hidden);
}

/* Adds the router, which is replicated, and this rank's slice of every routed expert. */
static void add_experts(ls_layout_builder *self, ls_layer *layer) {
    const ls_expert_config *experts = &self->model->config->experts;
    ls_expert_modules modules = ls_find_expert_modules(&self->model->specs, self->layer);
    ls_tensor_slice hidden = ls_unsharded_slice(self->model->config->hidden),
                    intermediate =
                        intermediate_slice(self->model, self->layer, modules.down, experts->width);
    layer->router_norm = layer->experts_norm = layer->mlp_norm;
    if (self->model->config->names->side_experts)
        add_side_experts_norms(self, layer);
    ls_weight_spec router = LS_SPEC_FROM({modules.router, ls_unsharded_slice(experts->count)});
    const char *shared_gate = self->model->config->names->shared_output_gate;
    if (shared_gate) { /* its one row directly follows the router's */
        router.sources[0].rows.padded_run_length = experts->count;
        router.sources[router.source_count++] = (ls_weight_source){
            shared_gate, ls_head_slice(1, (ls_range){0, 1}, 1, /*padded_width=*/1)};
    }
    layer->router.matrix = ls_add_matrix(self, router, hidden, LS_KEPT_IN_BF16);
    if (experts->has_biases)
        layer->router.bias = ls_add_weight(self, router, LS_VECTOR, ".bias")->vector;
    if (experts->sigmoid) {
        router.sources[0].module =
            selection_bias_module(self->model->config->names, modules.router);
        layer->selection_bias =
            ls_add_weight(self, router, LS_VECTOR, ".e_score_correction_bias")->vector;
    }

    ls_weight_spec gate_up = experts->interleaves_gate_up
                                 ? interleaved_gate_up_spec(modules.gate, intermediate)
                                 : gate_up_spec(modules.gate, modules.up, intermediate);
    ls_weight_spec down = LS_SPEC_FROM({modules.down, output_rows(self->model)});
    gate_up.stack = down.stack = experts->count;
    size_t start_bytes = self->arena->used_bytes;
    layer->expert_gate_up = ls_add_matrix(self, gate_up, hidden, LS_LINEAR_LAYER);
    layer->expert_down =
        ls_add_matrix(self, down, down_columns(self->model, intermediate), LS_LINEAR_LAYER);
    if (experts->has_biases) {
        layer->expert_gate_up_bias = ls_add_weight(self, gate_up, LS_VECTOR, "_bias")->vector;
        layer->expert_down_bias = ls_add_weight(self, down, LS_VECTOR, "_bias")->vector;
    }
    self->model->expert_bytes += self->arena->used_bytes - start_bytes;
}

/* Adds a layer's dense MLP, which in a layer with routed experts is usually its shared experts. */
static void add_mlp(ls_layout_builder *self, ls_layer *layer) {
    const ls_config *config = self->model->config;
    const ls_names *names = config->names;
    bool is_shared_experts = layer->config->has_experts && !names->side_experts;
    const char *gate = is_shared_experts ? names->shared_gate : names->gate;
    const char *up = is_shared_experts ? names->shared_up : names->up;
    const char *down = is_shared_experts ? names->shared_down : names->down;
    ls_tensor_slice hidden = ls_unsharded_slice(config->hidden);
    ls_tensor_slice intermediate =
        intermediate_slice(self->model, self->layer, down, layer->config->intermediate);
    layer->gate_up =
        ls_add_projection(self, gate_up_spec(gate, up, intermediate), hidden, config->mlp_bias);
    layer->down = ls_add_projection(self, LS_SPEC_FROM({down, output_rows(self->model)}),
                                    down_columns(self->model, intermediate), config->mlp_bias);
}

/* Adds one decoder layer's weights, in the order in which the forward pass reads them. */
static void add_layer(ls_layout_builder *self, ls_layer *layer) {
    const ls_config *config = self->model->config;
    const ls_names *names = config->names;
    ls_tensor_slice hidden = ls_unsharded_slice(config->hidden);
    if (!layer->reads_joined_input)
        layer->attention_norm = ls_add_norm(self, names->attention_norm, config->hidden);
    add_attention_output(self, layer, add_heads(self, layer));
    layer->attention_output_norm = ls_add_norm(self, names->attention_output_norm, config->hidden);

    layer->mlp_norm = ls_add_norm(self, names->mlp_norm, config->hidden);
    if (layer->config->intermediate > 0)
        add_mlp(self, layer);
    if (layer->config->has_experts)
        add_experts(self, layer);
    layer->mlp_output_norm = ls_add_norm(self, names->mlp_output_norm, config->hidden);

    if (config->per_layer_embedding_width > 0) { /* Gemma 4's third sublayer */
        ls_tensor_slice embedding_width = ls_unsharded_slice(config->per_layer_embedding_width);
        layer->per_layer_gate = ls_add_matrix(
            self, LS_SPEC_FROM({"per_layer_input_gate", embedding_width}), hidden, LS_LINEAR_LAYER);
        layer->per_layer_projection = ls_add_matrix(
            self, LS_SPEC_FROM({"per_layer_projection", hidden}), embedding_width, LS_LINEAR_LAYER);
        layer->post_per_layer_norm = ls_add_norm(self, "post_per_layer_input_norm", config->hidden);
    }
    /* The loader writes this number to `output_scale`, on the host. */
    if (config->has_layer_output_scales)
        ls_add_weight(self, LS_SPEC_FROM({"layer_scalar", ls_unsharded_slice(1)}), LS_SCALAR, "")
            ->vector = &layer->output_scale;
}

/* Adds this rank's rows of the learned position embedding, if the model has one. */
static void add_position_embedding(ls_layout_builder *self) {
    ls_model *model = self->model;
    const ls_config *config = model->config;
    if (config->learned_positions > 0)
        model->position_embedding = ls_add_matrix(
            self,
            LS_SPEC_FROM({config->names->positions,
                          ls_range_slice(config->learned_positions, model->positions)}),
            ls_unsharded_slice(config->hidden), LS_KEPT_IN_BF16);
}

/* Returns the module that holds the embedding. A tied one may be stored under the head's name. */
static const char *embedding_module(const ls_model *model) {
    const char *usual = model->config->names->embedding;
    bool only_head_is_stored =
        ls_has_module(&model->specs, LS_HEAD_MODULE) && !ls_has_module(&model->specs, usual);
    return model->config->tied && only_head_is_stored ? LS_HEAD_MODULE : usual;
}

static ls_matrix add_embedding(ls_layout_builder *self) {
    const ls_model *model = self->model;
    ls_tensor_slice rows = ls_range_slice(model->config->vocabulary, model->embedded_tokens);
    return ls_add_matrix(self, LS_SPEC_FROM({embedding_module(model), rows}),
                         ls_unsharded_slice(model->config->hidden), LS_KEPT_IN_BF16);
}

/* Adds the final norm and this rank's rows of the output head. An MTP head has its target's. */
static void add_output_head(ls_layout_builder *self) {
    ls_model *model = self->model;
    const ls_config *config = model->config;
    const ls_draft_head_config *draft_head = &config->draft_head;
    if (draft_head->kind == LS_MTP_HEAD) {
        self->layer = ls_layer_of_head_modules(config);
        model->final_norm = ls_add_norm(self, draft_head->names->final_norm, config->hidden);
        model->head = model->target->head;
        self->layer = LS_NO_LAYER;
        return;
    }
    size_t gain_spec = model->specs.count;
    model->final_norm = ls_add_norm(self, config->names->final_norm, config->hidden);
    /* The factor on the logits is folded into the norm's gain. */
    model->specs.items[gain_spec].value_factor = config->logit_scale;
    ls_tensor_slice rows = ls_range_slice(
        draft_head->vocabulary ? draft_head->vocabulary : config->vocabulary, model->vocabulary);
    if (ls_shares_vocabulary_shard(model))
        rows.padded_run_length = model->target->head.rows;
    model->head = ls_add_matrix(
        self, LS_SPEC_FROM({config->tied ? embedding_module(model) : LS_HEAD_MODULE, rows}),
        ls_unsharded_slice(config->hidden), LS_OUTPUT_HEAD);
}

/* Returns the embedding, which it adds unless the output head or a draft head's target has it. */
static ls_matrix find_embedding(ls_layout_builder *self) {
    const ls_model *model = self->model;
    if (ls_borrows_embedding(model))
        return model->target->embedding;
    bool has_same_rows = model->embedded_tokens.count == model->vocabulary.count;
    return model->config->tied && has_same_rows ? model->head : add_embedding(self);
}

/* Forgets any earlier layout, and allocates the RoPE frequencies: for full and for sliding-window
 * layers, two sets each, as LongRoPE needs. Returns a builder at `layer` (or LS_NO_LAYER). */
static ls_layout_builder begin_layout(ls_model *model, ls_arena *arena, int layer) {
    model->specs.count = model->expert_bytes = 0;
    for (int kind = 0; kind < LS_ATTENTION_KINDS; kind++)
        LS_ARENA_ALLOC(arena, model->frequencies[kind], 2 * model->config->ropes[kind].pairs);
    return (ls_layout_builder){.model = model, .arena = arena, .layer = layer};
}

/* Adds the weights that a decode step does not read in full: the embedding tables, and the matrices
 * that only MLA's prefill uses. */
static void add_unstreamed_weights(ls_layout_builder *self) {
    ls_model *model = self->model;
    const ls_config *config = model->config;
    model->embedding = find_embedding(self);
    add_position_embedding(self);
    if (config->per_layer_embedding_width > 0)
        model->per_layer_embedding = ls_add_matrix(
            self,
            LS_SPEC_FROM({"embed_tokens_per_layer",
                          ls_range_slice(config->per_layer_vocabulary, model->embedded_tokens)}),
            ls_joined_slice(config->per_layer_embedding_width, config->layers), LS_KEPT_IN_BF16);
    int expanded_rows = model->heads.query.count * (model->mla.query + model->mla.value);
    for (self->layer = 0; config->mla.latent && self->layer < config->layers; self->layer++)
        model->layers[self->layer].mla.expand =
            add_kv_up_projection(self, LS_EXPAND, expanded_rows, model->mla.key, /*stack=*/1);
}

/* The weights are placed in the order in which a step reads them, so that it streams through
 * memory. */
void ls_model_lay_out(ls_model *model, ls_arena *arena) {
    const ls_config *config = model->config;
    size_t start_bytes = arena->used_bytes;
    ls_layout_builder self = begin_layout(model, arena, LS_NO_LAYER);
    if (config->per_layer_embedding_width > 0) {
        model->per_layer_projection = ls_add_matrix(
            &self,
            LS_SPEC_FROM({"per_layer_model_projection",
                          ls_joined_slice(config->per_layer_embedding_width, config->layers)}),
            ls_unsharded_slice(config->hidden), LS_LINEAR_LAYER);
        model->per_layer_norm =
            ls_add_norm(&self, "per_layer_projection_norm", config->per_layer_embedding_width);
        /* The model divides this projection by sqrt(hidden) before the norm. The norm cancels that
         * factor except in its epsilon, so scaling the epsilon has the same effect. */
        model->per_layer_norm.epsilon *= (float)config->hidden;
    }
    if (config->draft_head.kind)
        ls_add_draft_head_inputs(&self);
    for (self.layer = 0; self.layer < config->layers; self.layer++)
        add_layer(&self, &model->layers[self.layer]);
    self.layer = LS_NO_LAYER;
    add_output_head(&self);
    /* A decode step reads all of the above, except for the routed experts. */
    model->streamed_bytes = arena->used_bytes - start_bytes - model->expert_bytes;
    if (config->draft_head.kind == LS_MTP_HEAD)
        model->streamed_bytes += ls_matrix_bytes(model->head);
    add_unstreamed_weights(&self);
}

void ls_model_lay_out_part(ls_model *model, int layer, ls_arena *arena) {
    ls_layout_builder self = begin_layout(model, arena, layer);
    if (layer >= 0) {
        add_layer(&self, &model->layers[layer]);
        return;
    }
    model->embedding = add_embedding(&self);
    add_position_embedding(&self);
}
