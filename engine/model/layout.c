/* Lays out a rank's weights. For each weight array it says which slices of which checkpoint tensors
 * the rank holds (a weight spec), and gives the array a place in an arena. All of the model's
 * tensor-parallel sharding is decided here, in layout_attention.c, delta_net_layout.c and
 * layout_mlp.c. Nothing is
 * read; engine/checkpoint/ does that later. layout_builder.h explains the terms. */
#include "engine/model/model.h"

#include "engine/model/draft_head.h"
#include "engine/model/layout_builder.h"

/* Adds one decoder layer's weights, in the order in which the forward pass reads them. */
static void add_layer(ls_layout_builder *self, ls_layer *layer) {
    const ls_config *config = self->model->config;
    ls_tensor_slice hidden = ls_unsharded_slice(config->hidden);
    ls_add_attention_weights(self, layer);
    ls_add_mlp_weights(self, layer);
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
    for (self->layer = 0; config->mla.latent && self->layer < config->layers; self->layer++)
        ls_add_mla_expansion(self, &model->layers[self->layer]);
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
