/* Completes a sublayer of a deterministic model. A sum over ranks would depend on their number, so
 * the attention output and down projections are column-parallel here: a rank has all their inputs
 * and some of their outputs. The ranks all-gather the inputs, each computes its own outputs, and
 * they all-gather those. Every number is thus added up by one rank, in one order, and a single rank
 * does the same arithmetic as several.
 *
 * An array's bounds are the first column of each rank's share, and then its width. Shares may
 * differ, and an all-gather's messages may not, so every rank sends as much as the widest has. */
#include "engine/model/sublayer.h"

/* Returns the bounds of a width that ls_shard_width shares out. They last until the next call. */
static const int *bounds_by_tiles(const ls_pass *pass, int columns) {
    int ranks = pass->model->ranks, *bounds = pass->gather.bounds;
    for (int rank = 0; rank < ranks; rank++)
        bounds[rank] = ls_shard_width(columns, LS_TILE, ranks, rank).first;
    bounds[ranks] = columns;
    return bounds;
}

/* Likewise for attention's output. The last rank's share includes the padding. */
static const int *bounds_by_heads(const ls_pass *pass, const ls_layer *layer) {
    int ranks = pass->model->ranks, *bounds = pass->gather.bounds;
    const int *first_heads = layer->config->kind == LS_LINEAR_ATTENTION
                                 ? pass->gather.first_value_heads
                                 : pass->gather.first_heads;
    for (int rank = 0; rank < ranks; rank++)
        bounds[rank] = first_heads[rank] * layer->value_width;
    bounds[ranks] = layer->output.matrix.columns;
    return bounds;
}

static int widest_share(const ls_pass *pass, const int *bounds) {
    int widest = 0;
    for (int rank = 0; rank < pass->model->ranks; rank++)
        widest = LS_MAX(widest, bounds[rank + 1] - bounds[rank]);
    return widest;
}

/* All-gathers the ranks' shares of an array into all[row][column]. `own` is this rank's, without
 * gaps between its rows. With --shard-of nothing is received, and zeros are joined instead. */
static void gather_columns(const ls_pass *pass, const void *own, void *all, int rows,
                           const int *bounds, int element_bytes) {
    int ranks = pass->model->ranks, widest = widest_share(pass, bounds);
    size_t message_bytes = (size_t)rows * widest * element_bytes;
    bool arrives_joined = pass->collectives && rows == 1 && widest * ranks == bounds[ranks];
    if (pass->collectives) {
        ls_end_phase(pass, LS_MATRICES);
        pass->collectives->all_gather(pass->collectives, own,
                                      arrives_joined ? all : pass->gather.messages, message_bytes);
        ls_end_phase(pass, LS_COLLECTIVES);
    }
    ls_join_columns op = {.parts = pass->gather.messages,
                          .part_stride_bytes = message_bytes,
                          .part_count = ranks,
                          .bounds = bounds,
                          .rows = rows,
                          .element_bytes = element_bytes,
                          .output = all,
                          .output_columns = bounds[ranks]};
    if (!arrives_joined)
        pass->device->kernels->join_columns(pass->device, &op);
}

/* Returns a projection's whole input, given this rank's share. It lasts until the next call. */
static ls_bf16 *gather_input(const ls_pass *pass, const ls_bf16 *own, int rows, const int *bounds) {
    if (pass->model->ranks == 1)
        return (ls_bf16 *)own;
    gather_columns(pass, own, pass->gather.input, rows, bounds, sizeof *own);
    return pass->gather.input;
}

static void run_experts(const ls_pass *pass, ls_experts op, float *own_outputs) {
    op.stage = LS_EXPERTS_GATE_UP;
    op.gated = pass->gather.gated;
    pass->device->kernels->experts(pass->device, &op);
    op.stage = LS_EXPERTS_DOWN;
    op.gated =
        gather_input(pass, op.gated, op.tokens * op.top_k, bounds_by_tiles(pass, op.down.columns));
    op.output = own_outputs;
    pass->device->kernels->experts(pass->device, &op);
}

void ls_sum_output_by_all_gather(ls_micro_batch *x, const ls_sublayer_output *output, float *sums) {
    const ls_pass *pass = x->pass;
    int rows = x->rows.count;
    bool is_alone = pass->model->ranks == 1;
    float *own_outputs = is_alone ? sums : pass->gather.own_outputs;
    if (output->experts)
        run_experts(pass, *output->experts, own_outputs);
    if (output->projection) {
        ls_linear op =
            ls_projection_of_output(output, rows, output->experts ? LS_ADD : LS_STORE, own_outputs);
        op.input = gather_input(pass, op.input, rows,
                                output->attention ? bounds_by_heads(pass, output->attention)
                                                  : bounds_by_tiles(pass, op.weights.columns));
        ls_run_linear(pass, op);
    }
    if (!is_alone)
        gather_columns(pass, own_outputs, sums, rows, bounds_by_tiles(pass, ls_padded_hidden(pass)),
                       sizeof(float));
}

void ls_add_output_by_all_gather(ls_micro_batch *x, const ls_sublayer_output *output) {
    ls_sum_output_by_all_gather(x, output, x->pass->sublayer);
    ls_add_to_residual(x, output);
}

/* A rank's share of an input is in a buffer that could hold all of it, so that a message which is
 * longer than the share stays inside. */
void ls_lay_out_all_gather(ls_pass *pass, const ls_limits *limits, ls_arena *arena) {
    const ls_model *model = pass->model;
    ls_gather_scratch *gather = &pass->gather;
    size_t rows = limits->rows, top_k = limits->top_k;
    LS_ARENA_ALLOC(arena, gather->gated, rows * top_k * limits->expert_width);
    if (model->ranks == 1)
        return;
    /* For one row: the most columns of any whole input, and of any rank's share of one. */
    size_t columns = top_k * limits->expert_width;
    size_t share = top_k * widest_share(pass, bounds_by_tiles(pass, limits->expert_width));
    for (const ls_layer *layer = model->layers; layer < model->layers + model->config->layers;
         layer++) {
        int attended = layer->output.matrix.columns, intermediate = layer->down.matrix.columns;
        int heads_share = widest_share(pass, bounds_by_heads(pass, layer));
        int mlp_share = widest_share(pass, bounds_by_tiles(pass, intermediate));
        columns = LS_MAX(columns, (size_t)LS_MAX(attended, intermediate));
        share = LS_MAX(share, (size_t)LS_MAX(heads_share, mlp_share));
    }
    size_t outputs = widest_share(pass, bounds_by_tiles(pass, limits->hidden));
    LS_ARENA_ALLOC(arena, gather->input, rows * columns);
    LS_ARENA_ALLOC(arena, gather->own_outputs, rows * outputs);
    gather->message_bytes = rows * LS_MAX(share * sizeof(ls_bf16), outputs * sizeof(float));
    /* The extra message is the one that warming up sends. */
    gather->messages = ls_arena_alloc(arena, model->ranks + 1, gather->message_bytes);
}

/* NCCL chooses an algorithm by a message's size, and allocates its buffers on first use. */
void ls_prepare_all_gather(const ls_pass *pass) {
    const ls_gather_scratch *gather = &pass->gather;
    if (pass->model->ranks == 1)
        return;
    size_t received_bytes = pass->model->ranks * gather->message_bytes;
    pass->device->kernels->zero(pass->device, gather->messages,
                                received_bytes + gather->message_bytes);
    if (!pass->on_gpu || !pass->collectives)
        return;
    ls_collectives *nccl = ls_library_collectives(pass->collectives);
    for (size_t bytes = gather->message_bytes; bytes > 0; bytes /= 2)
        nccl->all_gather(nccl, gather->messages + received_bytes, gather->messages, bytes);
}
