/* Every table here is sharded by rows. A rank writes zeros for the rows of other ranks, and
 * ls_sum_embeddings completes the lookup. */
#include "engine/model/embedding.h"

float *ls_own_per_layer_embeddings(const ls_micro_batch *x) {
    return x->pass->per_layer_embeddings +
           (size_t)x->own_rows.first * x->pass->model->per_layer_projection.rows;
}

/* A token that the host has not seen yet is taken from `last_sampled`, on the device. */
void ls_look_up_tokens(const ls_pass *pass, const ls_batch *batch, ls_matrix table, float scale,
                       float *output) {
    ls_embed op = {.table = table,
                   .first = pass->model->embedded_tokens.first,
                   .count = pass->model->embedded_tokens.count,
                   .scale = scale,
                   .last_sampled = pass->last_sampled,
                   .output = output};
    pass->device->kernels->embed(pass->device, batch, &op);
}

/* x = x + table[position], for learned position embeddings. */
static void add_learned_positions(const ls_pass *pass, const ls_batch *batch) {
    ls_embed op = {.table = pass->model->position_embedding,
                   .first = pass->model->positions.first,
                   .count = pass->model->positions.count,
                   .scale = 1,
                   .by_position = true,
                   .last_sampled = pass->last_sampled,
                   .output = pass->residual};
    pass->device->kernels->embed(pass->device, batch, &op);
}

/* Gemma 4's per-layer embeddings, for all layers at once:
 *     e = (sqrt(width) * table[token] + norm(W x)) / sqrt(2) */
static void look_up_per_layer_embeddings(const ls_pass *pass, ls_micro_batches *micro_batches,
                                         const ls_batch *batch) {
    const ls_model *model = pass->model;
    ls_look_up_tokens(pass, batch, model->per_layer_embedding,
                      sqrtf((float)model->config->per_layer_embedding_width),
                      pass->per_layer_embeddings);
    LS_FOR_EACH_MICRO_BATCH (x, micro_batches)
        ls_sum_embeddings(x, pass->per_layer_embeddings, model->per_layer_projection.rows,
                          LS_NO_READER);
}

static void complete_per_layer_embeddings(ls_micro_batch *x) {
    const ls_pass *pass = x->pass;
    const ls_model *model = pass->model;
    ls_run_on_own_rows(x, ls_linear_of_residual(x, LS_NO_NORM,
                                                ls_without_bias(model->per_layer_projection),
                                                LS_STORE, pass->per_layer_projected));
    /* The kernel that adds to the residual computes (a + norm(b)) * sum_scale, as is needed here.
     */
    ls_add_sublayer sum = {.residual = ls_own_per_layer_embeddings(x),
                           .sublayer = pass->per_layer_projected,
                           .rows = x->own_rows.count * model->config->layers,
                           .columns = model->per_layer_projection.rows / model->config->layers,
                           .norm = model->per_layer_norm,
                           .sublayer_scale = 1,
                           .sum_scale = (float)M_SQRT1_2};
    pass->device->kernels->add_sublayer(pass->device, &sum);
}

/* Full-attention and sliding-window layers (the two values of `kind`) have a table each if their
 * RoPE settings differ. A model without RoPE has 0 `pairs`. */
void ls_compute_rope_tables(const ls_pass *pass, const ls_batch *batch) {
    const ls_config *config = pass->model->config;
    int tables = config->layers_share_rope ? 1 : LS_ATTENTION_KINDS;
    for (int kind = 0; kind < tables && config->ropes[kind].pairs > 0; kind++) {
        ls_rope_table op = {.frequencies = pass->model->frequencies[kind],
                            .pairs = config->ropes[kind].pairs,
                            .amplitude = config->ropes[kind].amplitude,
                            .rotations = pass->rotations[kind]};
        pass->device->kernels->rope_table(pass->device, batch, &op);
    }
}

void ls_embed_tokens(ls_micro_batches *micro_batches, const ls_batch *batch, ls_reader next) {
    const ls_pass *pass = micro_batches->items[0].pass;
    const ls_model *model = pass->model;
    const ls_config *config = model->config;
    ls_compute_rope_tables(pass, batch);
    if (config->per_layer_embedding_width > 0)
        look_up_per_layer_embeddings(pass, micro_batches, batch);
    ls_look_up_tokens(pass, batch, model->embedding, config->embedding_scale, pass->residual);
    if (config->learned_positions > 0)
        add_learned_positions(pass, batch);
    LS_FOR_EACH_MICRO_BATCH (x, micro_batches)
        ls_sum_embeddings(x, pass->residual, ls_padded_hidden(pass), next);
    if (config->per_layer_embedding_width > 0)
        LS_FOR_EACH_MICRO_BATCH (x, micro_batches)
            complete_per_layer_embeddings(x);
}
