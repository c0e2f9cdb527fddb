/* Adds a branch to the residual, with the norm and the scales that follow its all-reduce.
 *
 * Limit: when decoding, two round trips to L2; in prefill, bandwidth.
 *
 * Layout: a block for each row. */
#include "kernels/cuda/norms.cuh"

static __global__ void add_sublayer(ls_add_sublayer op) {
    join_chain();
    size_t start = (size_t)blockIdx.x * op.columns;
    float4 *residual = (float4 *)(op.residual + start);
    norm_row(op.norm, op.sublayer + start, op.columns,
             [&](int i, float4 y) { residual[i] = with_branch(op, residual[i], y); });
}

void ls_cuda_add_sublayer(ls_device *device, const ls_add_sublayer *op) {
    if (op->rows > 0)
        launch(ls_cuda_of(device), {op->rows, NORM_THREADS, REDUCTION_BYTES}, add_sublayer, *op);
}
