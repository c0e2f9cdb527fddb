/* A Gated DeltaNet layer's part of the forward pass. The heads share nothing, so the ranks do not
 * communicate here, whatever the layout of the KV cache. */
#include "engine/model/delta_net.h"

void ls_project_ba(ls_micro_batch *x, const ls_layer *layer) {
    ls_matrix weights = layer->delta_net.ba;
    if (weights.rows == 0)
        return;
    float *output = x->pass->ba + (size_t)x->rows.first * weights.rows;
    ls_linear op =
        ls_linear_of_residual(x, layer->attention_norm, ls_without_bias(weights), LS_STORE, output);
    op.next_weights = layer->output.matrix;
    ls_run_on_every_row(x, op);
}

static ls_states states_of_layer(const ls_pass *pass, const ls_layer *layer) {
    return (ls_states){.shape = pass->model->state_shape,
                       .pool = pass->cache,
                       .first_tile = layer->delta_net.first_tile,
                       .page_table = pass->state_tables[LS_LIVE_STATE_TABLE],
                       .snapshot_table = pass->state_tables[LS_SNAPSHOT_TABLE],
                       .table_width = pass->model->geometry.tables.state_pages};
}

void ls_linear_attention(const ls_pass *pass, const ls_batch *batch, const ls_layer *layer) {
    const ls_delta_net_config *config = &pass->model->config->delta_net;
    const ls_delta_net_weights *weights = &layer->delta_net;
    ls_delta_net_heads heads = pass->model->delta_net_heads;
    int group = config->value_heads / config->key_heads;
    bool has_own_ba = weights->ba.rows > 0;
    ls_gated_delta op = {.key_heads = heads.key.count,
                         .value_heads = heads.value.count,
                         .group = group,
                         .group_offset = heads.value.first % group,
                         .qkvz = pass->qkv,
                         .qkvz_stride = layer->qkv.matrix.rows,
                         .ba = has_own_ba ? pass->ba : pass->qkv + weights->ba_offset,
                         .ba_stride = has_own_ba ? weights->ba.rows : layer->qkv.matrix.rows,
                         .conv_weights = weights->convolution,
                         .a_log = weights->a_log,
                         .dt_bias = weights->dt_bias,
                         .query_scale = layer->config->score_scale,
                         .norm = weights->norm,
                         .states = states_of_layer(pass, layer),
                         .output = pass->attended[LS_LINEAR_ATTENTION],
                         .output_stride = layer->attended_columns};
    ls_end_phase(pass, LS_MATRICES);
    pass->device->kernels->gated_delta(pass->device, batch, &op);
    ls_end_phase(pass, LS_ATTENTION);
}
