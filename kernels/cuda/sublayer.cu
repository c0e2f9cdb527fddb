/* What follows a sublayer's all-reduce: adding its output to the residual, in models that norm or
 * scale that output first, and writing the residual's prenorm. Also the copies of the residual that
 * a draft head needs, and attention's output gate.
 *
 * Layout: a block for each row. With few rows, several blocks share one except in a copy, and a
 * thread has a quad.
 *
 * Limited by: in decode, one or two round trips to L2; in prefill, bandwidth. */
#include "kernels/cuda/norms.cuh"

/* residual = (residual + sublayer_scale * norm(sublayer)) * sum_scale. Whole warps run the loop, as
 * store_prenorm() needs, so lanes past the row's end repeat its first quad and store nothing. */
static __global__ void add_sublayer(ls_add_sublayer op) {
    launch_dependents_and_wait();
    size_t start = (size_t)blockIdx.x * op.columns;
    row_statistics statistics = block_row_statistics(op.norm, op.sublayer + start, op.columns);
    for (int at = first_row_column(); at - 4 * lane_index() < op.columns;
         at += row_column_stride()) {
        bool present = at < op.columns;
        int column = present ? at : 0;
        float4 *residual = (float4 *)(op.residual + start + column);
        float4 gains = prenorm_gains(op.next_prenorm, column);
        float4 y = normed_quad(op.norm, op.sublayer + start, statistics, column);
        float4 x = map_quads(present ? *residual : float4{}, y, [&](float old, float term) {
            return (old + op.sublayer_scale * term) * op.sum_scale;
        });
        if (present)
            *residual = x;
        if (op.next_prenorm.values)
            store_prenorm(op.next_prenorm, op.columns, blockIdx.x, column, x, gains, present);
    }
}

void ls_cuda_add_sublayer(ls_device *device, const ls_add_sublayer *op) {
    if (op->rows > 0)
        launch(ls_cuda_of(device), row_blocks(op->rows, op->columns), add_sublayer, *op);
}

static __global__ void write_prenorm(ls_write_prenorm op) {
    launch_dependents();
    bool present = first_row_column() < op.columns;
    int column = present ? first_row_column() : 0;
    float4 gains = prenorm_gains(op.output, column);
    wait_for_previous_kernel();
    float4 x = *(const float4 *)(op.residual + (blockIdx.x * op.columns + column));
    store_prenorm(op.output, op.columns, blockIdx.x, column, x, gains, present);
}

void ls_cuda_write_prenorm(ls_device *device, const ls_write_prenorm *op) {
    dim3 blocks(op->tokens, LS_CEIL_DIV(op->columns, 4 * NORM_THREADS));
    if (op->tokens > 0)
        launch(ls_cuda_of(device), {blocks, NORM_THREADS}, write_prenorm, *op);
}

/* A row may be copied onto itself, so one block takes all of it. */
static __global__ void copy_rows(ls_copy_rows op) {
    launch_dependents_and_wait();
    int from = op.input_rows ? op.input_rows[blockIdx.x] : (int)blockIdx.x;
    int to = op.output_rows ? op.output_rows[blockIdx.x] : (int)blockIdx.x;
    if (to < 0)
        return;
    const float *input = op.input + (size_t)LS_MAX(from, 0) * op.input_stride;
    row_statistics statistics = {};
    if (from >= 0)
        statistics = block_row_statistics(op.norm, input, op.columns);
    for (int column = 4 * threadIdx.x; column < op.columns; column += 4 * NORM_THREADS)
        *(float4 *)(op.output + (size_t)to * op.output_stride + column) =
            from < 0 ? float4{} : normed_quad(op.norm, input, statistics, column);
}

void ls_cuda_copy_rows(ls_device *device, const ls_copy_rows *op) {
    if (op->count > 0)
        launch(ls_cuda_of(device), {op->count, NORM_THREADS, REDUCTION_BYTES}, copy_rows, *op);
}

static __global__ void sigmoid_gate(ls_sigmoid_gate op) {
    launch_dependents_and_wait();
    ls_bf16 *values = op.values + (size_t)blockIdx.x * op.value_stride;
    const float *gates = op.gates + (size_t)blockIdx.x * op.gate_stride;
    for (int column = first_row_column(); column < op.columns; column += row_column_stride())
        apply_sigmoid_gates(values + column, *(const float4 *)(gates + column));
}

void ls_cuda_sigmoid_gate(ls_device *device, const ls_sigmoid_gate *op) {
    if (op->rows > 0)
        launch(ls_cuda_of(device), row_blocks(op->rows, op->columns), sigmoid_gate, *op);
}
