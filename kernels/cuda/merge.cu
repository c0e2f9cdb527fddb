/* Joins the attention of a team's members, or of a sequence's segments.
 *
 * Limit: when decoding, a round trip to L2 for every four parts; in prefill, bandwidth.
 *
 * Layout: block (x, y) takes some whole heads of row x, and a thread four columns of one. */
#include "kernels/cuda/blend.cuh"

constexpr int THREADS = LS_MAX_VALUE_WIDTH / 4;

LS_INLINE int block_heads(const ls_merge &op) {
    return 4 * THREADS / op.width;
}

static __global__ void __launch_bounds__(THREADS) merge(ls_merge op) {
    join_chain();
    int own_head = 4 * threadIdx.x / op.width, column = 4 * threadIdx.x % op.width;
    int head = blockIdx.y * block_heads(op) + own_head;
    bool works = own_head < block_heads(op) && head < op.heads;
    blend merged = combine_parts(0, 1, works ? op.part_count : 0, [&](int index) {
        const ls_bf16 *part = ls_vector_at(op.parts, blockIdx.x, head) + index * op.part_stride;
        uint2 pairs = *(const uint2 *)(part + column);
        return blend{unpack(pairs.x, pairs.y), *(const float *)(part + op.width) * LOG2_E, 1};
    });
    __syncthreads(); /* in place, all of a head's threads read the log-sum that one overwrites */
    if (!works)
        return;
    merged = normalized(merged);
    ls_bf16 *output = ls_vector_at(op.output, blockIdx.x, head);
    store_values(output + column, merged);
    if (op.with_log_sum_exp && column == 0)
        *(float *)(output + op.width) = merged.peak * (1 / LOG2_E);
}

void ls_cuda_merge(ls_device *device, const ls_merge *op) {
    if (op->rows > 0 && op->heads > 0)
        launch(ls_cuda_of(device),
               {dim3(op->rows, LS_CEIL_DIV(op->heads, block_heads(*op))), THREADS}, merge, *op);
}
