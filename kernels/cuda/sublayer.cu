/* Adds a sublayer's output to the residual, with the norm and the scales that follow its
 * all-reduce.
 *
 * Layout: one block per row.
 *
 * Limited by: in decode, two round trips to L2; in prefill, bandwidth. */
#include "kernels/cuda/norms.cuh"

/* residual = (residual + sublayer_scale * norm(sublayer)) * sum_scale, where `sublayer` is the
 * output of a layer's attention or MLP. */
static __global__ void add_sublayer(ls_add_sublayer op) {
    launch_dependents_and_wait();
    size_t start = (size_t)blockIdx.x * op.columns;
    float4 *residual = (float4 *)(op.residual + start);
    norm_row(op.norm, op.sublayer + start, op.columns,
             [&](int i, float4 y) { residual[i] = add_sublayer_output(op, residual[i], y); });
}

void ls_cuda_add_sublayer(ls_device *device, const ls_add_sublayer *op) {
    if (op->rows > 0)
        launch(ls_cuda_of(device), {op->rows, NORM_THREADS, REDUCTION_BYTES}, add_sublayer, *op);
}
