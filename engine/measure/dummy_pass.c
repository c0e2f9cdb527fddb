/* Stand-ins for the forward pass, which only benchmarks run. `pass` holds the activation buffers,
 * and a batch has one row for each token. A weight matrix is [outputs][inputs]. */
#include "engine/measure/dummy_pass.h"

#include "engine/model/attention.h"
#include "engine/model/residual.h"

static const ls_layer *layer_with_widest_qkv(const ls_model *model) {
    const ls_layer *widest = &model->layers[0];
    for (int index = 1; index < model->config->layers; index++)
        if (model->layers[index].qkv.matrix.rows > widest->qkv.matrix.rows)
            widest = &model->layers[index];
    return widest;
}

/* Fills the pages that a sequence's row of a state table lists with zeros. In each plane of the
 * pool, a page's block is a row for `copy_rows`. */
static void clear_state(const ls_pass *pass, int table, int slot) {
    int pages = pass->model->geometry.tables.state_pages;
    int block_floats = (int)(pass->cache.block_bytes / sizeof(float));
    for (size_t plane = 0; plane < (size_t)pass->cache.planes; plane++) {
        ls_copy_rows op = {.input = pass->zero_block,
                           .input_stride = 0,
                           .output =
                               (float *)pass->cache.data + plane * pass->cache.pages * block_floats,
                           .output_stride = block_floats,
                           .output_rows = pass->state_tables[table] + (size_t)slot * pages,
                           .count = pages,
                           .columns = ls_tiles_per_block(pass->cache) * LS_STATE_TILE};
        pass->device->kernels->copy_rows(pass->device, &op);
    }
}

/* A recurrent state of zeros can be continued from any position. */
static void clear_new_states(const ls_pass *pass, const ls_batch *batch) {
    for (int i = batch->decode_spans; i < batch->span_count; i++) {
        ls_row_span span = batch->host_spans[i];
        if (span.position == 0)
            clear_state(pass, LS_LIVE_STATE_TABLE, span.slot);
        if (span.snapshot_position > 0)
            clear_state(pass, LS_SNAPSHOT_TABLE, span.slot);
    }
}

/* Runs a single QKV projection, the widest, and stores its first columns as the keys and values of
 * every layer. */
void ls_dummy_prefill(const ls_pass *pass, const ls_batch *batch) {
    const ls_model *model = pass->model;
    const ls_layer *widest = layer_with_widest_qkv(model);
    ls_forward_embedding(pass, batch);
    ls_micro_batches whole = ls_unsplit_batch(pass, batch->row_count);
    ls_run_linear(pass, ls_linear_of_residual(&whole.items[0], widest->attention_norm, widest->qkv,
                                              LS_STORE, pass->qkv));
    for (int index = 0; index < model->config->layers; index++) {
        const ls_layer *layer = &model->layers[index];
        if (layer->config->kv_layer != index)
            continue; /* it reads another layer's cache, or none */
        ls_batch layer_batch = ls_layer_batch(pass, batch, layer);
        ls_rope_store store = {.qkv = pass->qkv,
                               .qkv_stride = widest->qkv.matrix.rows,
                               .kv = ls_layer_kv(pass, layer)};
        pass->device->kernels->rope_store(pass->device, &layer_batch, &store);
    }
    if (model->config->delta_net.layers > 0)
        clear_new_states(pass, batch);
}

double ls_run_benchmark_matmul(const ls_pass *pass, int tokens) {
    const ls_layer *layer = &pass->model->layers[0];
    bool down_is_larger = layer->down.matrix.columns > layer->output.matrix.columns;
    ls_matrix weights = down_is_larger ? layer->down.matrix : layer->output.matrix;
    /* `attended` is attention's output, the input of the output projection. */
    const ls_bf16 *input =
        down_is_larger ? pass->mlp_activations : pass->attended[layer->config->kind];
    ls_run_linear(
        pass, (ls_linear){
                  .weights = weights, .tokens = tokens, .input = input, .output = pass->residual});
    return 2.0 * tokens * weights.rows * weights.columns;
}
