/* Merges partial attention results: those of a context-parallel group's ranks, or of a sequence's
 * segments.
 *
 * A part is a head's normalised bf16 output over some of the keys, followed by its log-sum-exp as a
 * float.
 *
 * Layout: block (x, y) takes some whole heads of row x, and a thread four columns of one head.
 *
 * Limited by: in decode, one round trip to L2 for every four parts; in prefill, bandwidth. */
#include "kernels/cuda/partials.cuh"

constexpr int THREADS = LS_MAX_VALUE_WIDTH / 4;

/* The number of whole heads that a block covers, at four columns per thread. */
LS_INLINE int block_heads(const ls_merge &op) {
    return 4 * THREADS / op.width;
}

static __global__ void __launch_bounds__(THREADS) merge(ls_merge op) {
    launch_dependents_and_wait();
    int head_in_block = 4 * threadIdx.x / op.width, column = 4 * threadIdx.x % op.width;
    int head = blockIdx.y * block_heads(op) + head_in_block;
    bool has_head = head_in_block < block_heads(op) && head < op.heads;
    partial_attention merged =
        combine_partial_range(0, 1, has_head ? op.part_count : 0, [&](int index) {
            const ls_bf16 *part = ls_vector_at(op.parts, blockIdx.x, head) + index * op.part_stride;
            uint2 pairs = *(const uint2 *)(part + column);
            return partial_attention{unpack_bf16(pairs.x, pairs.y),
                                     *(const float *)(part + op.width) * LOG2_E, 1};
        });
    /* In an in-place merge, all of a head's threads must read the log-sum-exp before one of them
     * overwrites it. */
    __syncthreads();
    if (!has_head)
        return;
    merged = normalise_partial(merged);
    ls_bf16 *output = ls_vector_at(op.output, blockIdx.x, head);
    store_values_as_bf16(output + column, merged);
    if (op.with_log_sum_exp && column == 0)
        *(float *)(output + op.width) = merged.max_score * (1 / LOG2_E);
}

void ls_cuda_merge(ls_device *device, const ls_merge *op) {
    if (op->rows > 0 && op->heads > 0)
        launch(ls_cuda_of(device),
               {dim3(op->rows, LS_CEIL_DIV(op->heads, block_heads(*op))), THREADS}, merge, *op);
}
