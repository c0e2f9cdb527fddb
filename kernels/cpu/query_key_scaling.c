/* `square_heads` and `scale_heads`, which kernels/attention_operands.h describes. A task is one
 * row. ISA(name) is the copy of a function for the instruction set being compiled. */
#include "kernels/cpu/isa.h"

static void square_row(const void *context, int row) {
    const ls_query_key_scaling *op = ((const batch_job *)context)->op;
    const float *heads = op->qkv + (size_t)row * op->qkv_stride;
    for (int entry = 0; entry < op->squares_stride; entry++) {
        int head = ls_head_of_square(op, entry);
        vec_f32 squares = {0};
        for (int i = 0; head >= 0 && i < op->head_width; i += LANES) {
            vec_f32 x = load(heads + head * op->head_width + i);
            squares += x * x;
        }
        op->squares[(size_t)row * op->squares_stride + entry] = sum_of_lanes(squares);
    }
}

/* Multiplies a row's queries or keys by `factor`, and norms them. Their entries in `op->squares`
 * start at `first_square`. */
static void scale_set(const ls_query_key_scaling *op, const ls_head_set *set, float *heads,
                      size_t first_square, float factor) {
    const float *gain = set->norm.gain;
    if (gain) {
        float squares = 0;
        for (int head = 0; head < set->total; head++)
            squares += op->squares[first_square + head];
        factor /= sqrtf(squares / (float)set->norm.width + set->norm.epsilon);
    } else if (factor == 1) {
        return;
    }
    for (int i = 0; i < set->count * op->head_width; i += LANES)
        store(heads + i, load(heads + i) * factor * (gain ? load(gain + i) : splat(1)));
}

static void scale_row(const void *context, int row) {
    const batch_job *job = context;
    const ls_query_key_scaling *op = job->op;
    if (job->batch->rows[row].slot == LS_PADDING)
        return;
    float *queries = op->qkv + (size_t)row * op->qkv_stride;
    size_t first_square = (size_t)row * op->squares_stride;
    scale_set(op, &op->queries, queries, first_square,
              ls_position_factor(op, job->batch->rows[row].position));
    scale_set(op, &op->keys, queries + op->queries.count * op->head_width,
              first_square + op->queries.total, 1);
}

void ISA(square_heads)(ls_device *device, const ls_batch *batch, const ls_query_key_scaling *op) {
    ls_cpu_parallel_for(device, /* use_threads */ batch->row_count > 2, batch->row_count,
                        square_row, &(batch_job){batch, op});
}

void ISA(scale_heads)(ls_device *device, const ls_batch *batch, const ls_query_key_scaling *op) {
    ls_cpu_parallel_for(device, /* use_threads */ batch->row_count > 2, batch->row_count, scale_row,
                        &(batch_job){batch, op});
}
