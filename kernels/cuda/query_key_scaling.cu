/* `square_heads` and `scale_heads`, which kernels/attention_operands.h describes.
 *
 * Layout: a warp for each row and head, in which a lane has every 32nd quad of four floats. The
 * order of every sum follows from the model's sizes alone.
 *
 * Limited by: in decode, one or two round trips to L2; in prefill, bandwidth. */
#include "kernels/cuda/kernel.cuh"

constexpr int BLOCK_HEADS = 8;

static launch_shape warp_for_each_head(const ls_batch *batch, int heads) {
    return {dim3(batch->row_count, LS_CEIL_DIV(heads, BLOCK_HEADS)), BLOCK_HEADS * WARP};
}

LS_DEVICE int head_of_warp() {
    return blockIdx.y * BLOCK_HEADS + warp_index();
}

LS_DEVICE float4 *quads_of_head(const ls_query_key_scaling &op, int head) {
    return (float4 *)(op.qkv + (size_t)blockIdx.x * op.qkv_stride + head * op.head_width);
}

static __global__ void square_heads(ls_query_key_scaling op) {
    launch_dependents_and_wait();
    int entry = head_of_warp(), head = ls_head_of_square(&op, entry);
    float squares = 0;
    for (int quad = lane_index(); head >= 0 && quad < op.head_width / 4; quad += WARP)
        squares += square_sum(quads_of_head(op, head)[quad]);
    squares = sum_lanes(squares);
    if (lane_index() == 0 && entry < op.squares_stride)
        op.squares[(size_t)blockIdx.x * op.squares_stride + entry] = squares;
}

void ls_cuda_square_heads(ls_device *device, const ls_batch *batch,
                          const ls_query_key_scaling *op) {
    if (batch->row_count > 0)
        launch(ls_cuda_of(device), warp_for_each_head(batch, op->squares_stride), square_heads,
               *op);
}

static __global__ void scale_heads(ls_query_key_scaling op, const ls_row *rows) {
    launch_dependents_and_wait();
    int head = head_of_warp();
    ls_row row = rows[blockIdx.x];
    if (row.slot == LS_PADDING || head >= op.queries.count + op.keys.count)
        return;
    bool is_query = head < op.queries.count;
    ls_head_set set = is_query ? op.queries : op.keys;
    float factor = is_query ? ls_position_factor(&op, row.position) : 1;
    if (set.norm.gain) {
        size_t first = (size_t)blockIdx.x * op.squares_stride + (is_query ? 0 : op.queries.total);
        float squares = 0;
        for (int i = lane_index(); i < set.total; i += WARP)
            squares += op.squares[first + i];
        factor *= norm_scale(set.norm, sum_lanes(squares));
    } else if (factor == 1) {
        return;
    }
    int quads = op.head_width / 4, first_gain = (is_query ? head : head - op.queries.count) * quads;
    for (int quad = lane_index(); quad < quads; quad += WARP) {
        float4 x = quads_of_head(op, head)[quad], gain = {1, 1, 1, 1};
        if (set.norm.gain)
            gain = ((const float4 *)set.norm.gain)[first_gain + quad];
        quads_of_head(op, head)[quad] = {x.x * factor * gain.x, x.y * factor * gain.y,
                                         x.z * factor * gain.z, x.w * factor * gain.w};
    }
}

void ls_cuda_scale_heads(ls_device *device, const ls_batch *batch, const ls_query_key_scaling *op) {
    if (batch->row_count > 0)
        launch(ls_cuda_of(device), warp_for_each_head(batch, op->queries.count + op->keys.count),
               scale_heads, *op, batch->rows);
}
