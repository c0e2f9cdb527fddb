#include "engine/model/model.h"

#include <stdlib.h>

#include "base/host.h"

/* That of MLA's inner norms, whatever the config says. */
#define LATENT_EPSILON 1e-6F

ls_kv_type ls_kv_type_of(ls_cache_type type) {
    return type == LS_CACHE_FP8 ? LS_KV_FP8 : type == LS_CACHE_INT8 ? LS_KV_INT8 : LS_KV_BF16;
}

ls_heads ls_heads_of(const ls_config *config, ls_layout layout, int ranks, int rank) {
    return (layout == LS_STRIPE ? ls_stripe_heads : ls_shard_heads)(config->query_heads,
                                                                    config->kv_heads, ranks, rank);
}

static ls_latent_widths pad_latent(ls_latent_config mla) {
    int plain = LS_ROUND_UP(mla.plain_width, LS_HEAD_TILE),
        latent = LS_ROUND_UP(mla.latent, LS_TILE);
    int rotary = LS_ROUND_UP(mla.rotary_width, LS_HEAD_TILE);
    return (ls_latent_widths){LS_ROUND_UP(plain + rotary, LS_TILE), plain,
                              LS_ROUND_UP(mla.value_width, LS_TILE), latent, latent + rotary};
}

ls_kv ls_class_kv(const ls_model *model, int kind) {
    int width = LS_ROUND_UP(model->config->head_widths[kind], LS_HEAD_TILE);
    bool latent = model->config->mla.latent > 0;
    return (ls_kv){.heads = model->heads.kv.count,
                   .key_width = latent ? model->mla.key : width,
                   .value_width = latent ? model->mla.latent : width,
                   .type = model->kv_type,
                   .latent = latent};
}

static void place_layers(ls_model *model) {
    const ls_config *config = model->config;
    ls_class classes[LS_CLASSES] = {{0}};
    for (int index = 0; index < config->layers; index++)
        classes[config->layer[index].kind].layers += config->layer[index].kv_layer == index;
    for (int kind = 0; kind < LS_CLASSES; kind++)
        classes[kind].block_bytes = ls_block_bytes(ls_class_kv(model, kind));
    model->geometry = ls_choose_geometry(classes, config->window, config->model_positions);

    int placed[LS_CLASSES] = {0};
    for (int index = 0; index < config->layers; index++) {
        const ls_layer_config *own = &config->layer[index];
        model->layers[index] =
            (ls_layer){.config = own,
                       .head_width = LS_ROUND_UP(config->head_widths[own->kind], LS_HEAD_TILE),
                       .place = own->kv_layer < index ? model->layers[own->kv_layer].place
                                                      : ls_place_layer(&model->geometry, own->kind,
                                                                       placed[own->kind]++),
                       .output_scale = 1};
    }
}

void ls_model_init(ls_model *model, const ls_config *config, ls_checkpoint *checkpoint,
                   const ls_settings *settings, int ranks, int rank) {
    *model = (ls_model){
        .config = config,
        .rank = rank,
        .ranks = ranks,
        .kv_type = ls_kv_type_of(settings->kv_type),
        .heads = ls_heads_of(config, settings->kv_layout, ranks, rank),
        .vocabulary = ls_shard_width(config->vocabulary, LS_TILE, ranks, rank),
        .positions = ls_shard_width(config->learned_positions, LS_TILE, ranks, rank),
        .mla = pad_latent(config->mla),
        .layers = ls_alloc(config->layers, sizeof(ls_layer)),
        .specs = ls_weight_specs_begin(config, checkpoint),
    };
    place_layers(model);
}

void ls_model_free(ls_model *model) {
    free(model->layers);
    free(model->specs.items);
}

static ls_tensor_slice runs_of(int size, ls_range range, int run, int padded_run) {
    return (ls_tensor_slice){size, range.first * run, range.count, run, run, 0, padded_run};
}

static ls_tensor_slice slice(int size, ls_range range) {
    return (ls_tensor_slice){
        size, range.first, 1, range.count, range.count, 0, LS_ROUND_UP(range.count, LS_TILE)};
}

static ls_tensor_slice whole(int size) {
    return slice(size, (ls_range){0, size});
}

/* The side as a part of a fused tensor of `size`, in which it begins at `offset`. */
static ls_tensor_slice fused(ls_tensor_slice side, int size, int offset) {
    side.size = size;
    side.first += offset;
    return side;
}

/* Cuts fall on the edges of FP8 blocks too. Those are coarse, so the ranks take turns, layer by
 * layer, at the larger shares. */
static ls_tensor_slice own_share(const ls_model *model, int layer, int width) {
    int block = model->config->fp8.block_columns;
    int grain = block > 0 && block % LS_TILE == 0 ? block : LS_TILE;
    return slice(width,
                 ls_shard_width(width, grain, model->ranks, (model->rank + layer) % model->ranks));
}

typedef struct {
    ls_model *model;
    ls_arena *arena;
    int layer;
} carver;

#define FROM(...)                                                                                  \
    ((ls_weight_spec){.source_count = sizeof((ls_source[]){__VA_ARGS__}) / sizeof(ls_source),      \
                      .sources = {__VA_ARGS__}})

static ls_weight_spec *add(carver *self, ls_weight_spec spec, ls_weight_kind kind,
                           const char *suffix, bool eight_bit) {
    spec.kind = kind;
    spec.layer = self->layer;
    spec.suffix = suffix;
    spec.factor = 1;
    return ls_weight_specs_add(&self->model->specs, spec, eight_bit, self->arena);
}

static ls_matrix matrix(carver *self, ls_weight_spec spec, ls_tensor_slice columns,
                        bool eight_bit) {
    spec.columns = columns;
    return add(self, spec, LS_MATRIX, ".weight", eight_bit)->matrix;
}

static ls_projection projection(carver *self, ls_weight_spec spec, ls_tensor_slice columns,
                                bool biased) {
    ls_projection result = {matrix(self, spec, columns, true), NULL};
    if (biased)
        result.bias = add(self, spec, LS_VECTOR, ".bias", false)->vector;
    return result;
}

static ls_norm padded_norm(carver *self, const char *module, int width, int padded_width) {
    const ls_config *config = self->model->config;
    ls_weight_spec spec = FROM({module, runs_of(width, (ls_range){0, 1}, width, padded_width)});
    spec.offset = module ? config->gain_offset : 1;
    ls_norm result = {add(self, spec, LS_VECTOR, ".weight", false)->vector, width,
                      config->norm_epsilon, NULL};
    if (config->layer_norm)
        result.bias = add(self, spec, LS_VECTOR, ".bias", false)->vector;
    return result;
}

/* Absent without a module. */
static ls_norm norm(carver *self, const char *module, int width) {
    return module ? padded_norm(self, module, width, width) : (ls_norm){0};
}

static ls_weight_spec qkv_spec(const ls_model *model, const ls_layer *layer,
                               ls_tensor_slice queries) {
    const ls_config *config = model->config;
    const ls_names *names = config->names;
    int width = queries.run;
    ls_tensor_slice keys =
        runs_of(config->kv_heads * width, model->heads.kv, width, layer->head_width);
    ls_tensor_slice values = keys;
    if (config->qkv_by_head) {
        queries.first *= 3;
        queries.stride *= 3;
        queries.size *= 3;
        keys = fused(queries, queries.size, width);
        keys.first += 3 * width * (model->heads.kv.first - model->heads.query.first);
        keys.runs = model->heads.kv.count;
        values = fused(keys, keys.size, width);
    } else if (strcmp(names->query, names->key) == 0) {
        int size = queries.size + 2 * keys.size;
        values = fused(keys, size, queries.size + keys.size);
        keys = fused(keys, size, queries.size);
        queries.size = size;
    }
    return FROM({names->query, queries}, {names->key, keys}, {names->value, values});
}

/* Returns the side of the output projection's input. */
static ls_tensor_slice carve_heads(carver *self, ls_layer *layer) {
    const ls_model *model = self->model;
    const ls_config *config = model->config;
    int width = config->head_widths[layer->config->kind];
    bool stores = layer->config->kv_layer == self->layer;
    ls_tensor_slice queries =
        runs_of(config->query_heads * width, model->heads.query, width, layer->head_width);
    ls_weight_spec qkv = qkv_spec(model, layer, queries);
    qkv.source_count = stores ? 3 : 1;
    layer->qkv = projection(self, qkv, whole(config->hidden), config->qkv_bias);
    layer->query_norm = norm(self, config->qk_norm ? "self_attn.q_norm" : NULL, width);
    layer->key_norm = norm(self, config->qk_norm && stores ? "self_attn.k_norm" : NULL, width);
    if (config->value_norm && stores)
        layer->value_norm = padded_norm(self, NULL, width, width);
    if (model->kv_type == LS_KV_INT8)
        LS_ARENA_ALLOC(self->arena, layer->smoothing,
                       (size_t)(model->heads.query.count + model->heads.kv.count) *
                           layer->head_width);
    return queries;
}

static ls_matrix arrange(carver *self, ls_weight_kind kind, int rows, int columns, int stack) {
    const ls_model *model = self->model;
    const ls_latent_config *mla = &model->config->mla;
    int run = mla->plain_width + mla->value_width;
    ls_weight_spec spec = FROM({"self_attn.kv_b_proj", runs_of(model->config->query_heads * run,
                                                               model->heads.query, run, run)});
    spec.columns = whole(mla->latent);
    spec.matrix = (ls_matrix){NULL, LS_ROUND_UP(rows, LS_TILE), LS_ROUND_UP(columns, LS_TILE), 0};
    spec.stack = stack;
    return add(self, spec, kind, ".weight", false)->matrix;
}

static ls_tensor_slice carve_latent(carver *self, ls_layer *layer) {
    const ls_model *model = self->model;
    const ls_config *config = model->config;
    const ls_latent_config *mla = &config->mla;
    ls_latent_widths padded = model->mla;
    int width = mla->plain_width + mla->rotary_width, heads = model->heads.query.count;
    ls_tensor_slice queries =
        runs_of(config->query_heads * width, model->heads.query, width, padded.query);
    queries.lead = padded.rotary_start - mla->plain_width;
    int size = mla->latent + mla->rotary_width;
    ls_tensor_slice latent = slice(size, (ls_range){0, mla->latent});
    ls_tensor_slice rotary = slice(size, (ls_range){mla->latent, mla->rotary_width});

    ls_source first = mla->query_rank ? (ls_source){"self_attn.q_a_proj", whole(mla->query_rank)}
                                      : (ls_source){config->names->query, queries};
    const char *down = "self_attn.kv_a_proj_with_mqa";
    layer->qkv =
        projection(self, FROM(first, {down, latent}, {down, rotary}), whole(config->hidden), false);
    layer->mla.key_offset = first.rows.runs * first.rows.padded_run;
    if (mla->query_rank) {
        layer->mla.query_norm = norm(self, "self_attn.q_a_layernorm", mla->query_rank);
        layer->mla.query_norm.epsilon = LATENT_EPSILON;
        layer->mla.query_up = matrix(self, FROM({"self_attn.q_b_proj", queries}), first.rows, true);
    }
    layer->key_norm = padded_norm(self, "self_attn.kv_a_layernorm", mla->latent, padded.key);
    layer->key_norm.epsilon = LATENT_EPSILON;
    layer->mla.absorb = arrange(self, LS_ABSORB, padded.key, padded.query, heads);
    layer->mla.restore = arrange(self, LS_RESTORE, padded.value, padded.latent, heads);
    return runs_of(config->query_heads * mla->value_width, model->heads.query, mla->value_width,
                   padded.value);
}

static ls_weight_spec gate_up_spec(const char *gate, const char *up, ls_tensor_slice inner) {
    if (!gate)
        return FROM({up, inner});
    if (strcmp(gate, up) != 0)
        return FROM({gate, inner}, {up, inner});
    return FROM({gate, fused(inner, 2 * inner.size, 0)},
                {up, fused(inner, 2 * inner.size, inner.size)});
}

static void carve_experts(carver *self, ls_layer *layer) {
    const ls_config *config = self->model->config;
    const ls_names *names = config->names;
    ls_tensor_slice hidden = whole(config->hidden),
                    inner = own_share(self->model, self->layer, config->experts.width);
    ls_weight_spec router = FROM({names->router, whole(config->experts.count)});
    layer->router.matrix = matrix(self, router, hidden, false);
    if (config->experts.sigmoid)
        layer->router.bias =
            add(self, router, LS_VECTOR, ".e_score_correction_bias", false)->vector;

    ls_weight_spec gate_up = gate_up_spec(names->expert_gate, names->expert_up, inner);
    ls_weight_spec down = FROM({names->expert_down, hidden});
    gate_up.stack = down.stack = config->experts.count;
    size_t start_bytes = self->arena->used_bytes;
    layer->expert_gate_up = matrix(self, gate_up, hidden, true);
    layer->expert_down = matrix(self, down, inner, true);
    self->model->expert_bytes += self->arena->used_bytes - start_bytes;
}

static void carve_mlp(carver *self, ls_layer *layer) {
    const ls_config *config = self->model->config;
    const ls_names *names = config->names;
    bool shared = layer->config->has_experts;
    ls_tensor_slice hidden = whole(config->hidden),
                    inner = own_share(self->model, self->layer, layer->config->intermediate);
    layer->gate_up = projection(self,
                                gate_up_spec(shared ? names->shared_gate : names->gate,
                                             shared ? names->shared_up : names->up, inner),
                                hidden, config->mlp_bias);
    layer->down = projection(self, FROM({shared ? names->shared_down : names->down, hidden}), inner,
                             config->mlp_bias);
}

static void carve_layer(carver *self, ls_layer *layer) {
    const ls_config *config = self->model->config;
    const ls_names *names = config->names;
    ls_tensor_slice hidden = whole(config->hidden);
    layer->attention_norm = norm(self, names->attention_norm, config->hidden);
    ls_tensor_slice attended =
        config->mla.latent ? carve_latent(self, layer) : carve_heads(self, layer);
    layer->output = projection(self, FROM({names->output, hidden}), attended, config->output_bias);
    layer->post_attention_norm = norm(self, names->post_attention_norm, config->hidden);

    layer->mlp_norm = norm(self, names->mlp_norm, config->hidden);
    if (layer->config->intermediate > 0)
        carve_mlp(self, layer);
    if (layer->config->has_experts)
        carve_experts(self, layer);
    layer->post_mlp_norm = norm(self, names->post_mlp_norm, config->hidden);

    if (config->input_width > 0) {
        ls_tensor_slice input = whole(config->input_width);
        layer->input_gate = matrix(self, FROM({"per_layer_input_gate", input}), hidden, true);
        layer->input_projection = matrix(self, FROM({"per_layer_projection", hidden}), input, true);
        layer->post_input_norm = norm(self, "post_per_layer_input_norm", config->hidden);
    }
    if (config->layer_scalars)
        add(self, FROM({"layer_scalar", whole(1)}), LS_SCALAR, "", false)->vector =
            &layer->output_scale;
}

static ls_tensor_slice all_layer_inputs(const ls_config *config) {
    return runs_of(config->layers * config->input_width, (ls_range){0, config->layers},
                   config->input_width, LS_ROUND_UP(config->input_width, LS_TILE));
}

static ls_matrix vocabulary_matrix(carver *self, const char *module) {
    const ls_config *config = self->model->config;
    return matrix(self, FROM({module, slice(config->vocabulary, self->model->vocabulary)}),
                  whole(config->hidden), false);
}

static void carve_positions(carver *self) {
    ls_model *model = self->model;
    const ls_config *config = model->config;
    if (config->learned_positions > 0)
        model->position_embedding = matrix(
            self,
            FROM({config->names->positions, slice(config->learned_positions, model->positions)}),
            whole(config->hidden), false);
}

/* A tied matrix may be stored under either name. */
static const char *embedding_module(const ls_model *model) {
    const char *own = model->config->names->embedding;
    return model->config->tied && ls_has_module(&model->specs, LS_HEAD_MODULE) &&
                   !ls_has_module(&model->specs, own)
               ? LS_HEAD_MODULE
               : own;
}

static carver begin_carving(ls_model *model, ls_arena *arena, int layer) {
    model->specs.count = model->expert_bytes = 0;
    for (int kind = 0; kind < LS_CLASSES; kind++)
        LS_ARENA_ALLOC(arena, model->frequencies[kind], 2 * model->config->ropes[kind].pairs);
    return (carver){model, arena, layer};
}

/* What a decode step does not stream: tables that it looks into, and MLA's prefill form. */
static void carve_rest(carver *self) {
    ls_model *model = self->model;
    const ls_config *config = model->config;
    model->embedding =
        config->tied ? model->head : vocabulary_matrix(self, config->names->embedding);
    carve_positions(self);
    if (config->input_width > 0)
        model->input_embedding = matrix(
            self,
            FROM({"embed_tokens_per_layer", slice(config->input_vocabulary, model->vocabulary)}),
            all_layer_inputs(config), false);
    int expanded_rows = model->heads.query.count * (model->mla.query + model->mla.value);
    for (self->layer = 0; config->mla.latent && self->layer < config->layers; self->layer++)
        model->layers[self->layer].mla.expand =
            arrange(self, LS_EXPAND, expanded_rows, model->mla.key, 1);
}

/* In the order of a step, so that the weights are one stream. */
void ls_model_lay_out(ls_model *model, ls_arena *arena) {
    const ls_config *config = model->config;
    size_t start_bytes = arena->used_bytes;
    carver self = begin_carving(model, arena, -1);
    if (config->input_width > 0) {
        model->input_projection =
            matrix(&self, FROM({"per_layer_model_projection", all_layer_inputs(config)}),
                   whole(config->hidden), true);
        model->input_norm = norm(&self, "per_layer_projection_norm", config->input_width);
        /* The projection is meant to be divided by the root of `hidden`, which only this sees. */
        model->input_norm.epsilon *= (float)config->hidden;
    }
    for (self.layer = 0; self.layer < config->layers; self.layer++)
        carve_layer(&self, &model->layers[self.layer]);
    self.layer = -1;
    size_t gain_spec = model->specs.count;
    model->final_norm = norm(&self, config->names->final_norm, config->hidden);
    model->specs.items[gain_spec].factor = config->logit_scale;
    model->head = vocabulary_matrix(&self, config->tied ? embedding_module(model) : LS_HEAD_MODULE);
    model->streamed_bytes = arena->used_bytes - start_bytes - model->expert_bytes;
    carve_rest(&self);
}

void ls_model_lay_out_part(ls_model *model, int layer, ls_arena *arena) {
    carver self = begin_carving(model, arena, layer);
    if (layer >= 0) {
        carve_layer(&self, &model->layers[layer]);
        return;
    }
    model->embedding = vocabulary_matrix(&self, embedding_module(model));
    carve_positions(&self);
}
