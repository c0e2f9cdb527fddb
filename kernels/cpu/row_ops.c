/* The small operations that handle one row (a token of the batch) at a time: the embedding lookup,
 * RoPE's cosines and sines for the step (`rope_table`), the residual update (`add_sublayer`),
 * `copy_rows` and `sigmoid_gate`. A row's slot is the index of its sequence, or LS_PADDING if it
 * only fills the batch. ISA(name) is the copy of a function for the instruction set being compiled.
 */
#include "kernels/cpu/matrix.h"

/* Writes row `i`'s scaled token embedding, or zeros if another rank's shard has the token. With
 * `by_position` it adds a position embedding instead. A row's token may be a code for one in
 * `last_sampled`. This rank's shard is `count` entries of the
 * embedding table, from `first` on. */
static void embed_row(const void *context, int i) {
    const batch_job *job = context;
    const ls_embed *op = job->op;
    ls_row row = job->batch->rows[i];
    int entry = row.token;
    if (op->by_position)
        entry = row.position;
    else if (row.slot != LS_PADDING)
        entry = ls_resolve_token(op->last_sampled, row.slot, row.token);
    bool in_shard = entry >= op->first && entry - op->first < op->count;
    float *output = op->output + (size_t)i * op->table.columns;
    if (!op->by_position)
        memset(output, 0, op->table.columns * sizeof *output);
    if (in_shard)
        ISA(add_weight_row)(output, op->table, entry - op->first, op->scale);
}

void ISA(embed)(ls_device *device, const ls_batch *batch, const ls_embed *op) {
    ls_cpu_parallel_for(device, /* use_threads */ true, batch->row_count, embed_row,
                        &(batch_job){batch, op});
}

/* Computes RoPE's cosines and sines for row `i`'s position, times `amplitude` (the attention factor
 * of YaRN or LongRoPE). LongRoPE has several sets of frequencies, of which the row selects one. */
static void rope_table_row(const void *context, int i) {
    const batch_job *job = context;
    const ls_rope_table *op = job->op;
    ls_row row = job->batch->rows[i];
    if (row.slot == LS_PADDING)
        return;
    float *rotation = op->rotations + (size_t)i * op->pairs * 2;
    for (int pair = 0; pair < op->pairs; pair++) {
        float angle = (float)row.position * op->frequencies[row.frequency_set * op->pairs + pair];
        rotation[2 * pair] = cosf(angle) * op->amplitude;
        rotation[2 * pair + 1] = sinf(angle) * op->amplitude;
    }
}

void ISA(rope_table)(ls_device *device, const ls_batch *batch, const ls_rope_table *op) {
    ls_cpu_parallel_for(device, /* use_threads */ true, batch->row_count, rope_table_row,
                        &(batch_job){batch, op});
}

/* Adds one row of an attention or MLP output (`sublayer`), normalised and scaled, to the residual
 * stream, and then multiplies the sum by `sum_scale`. */
static void add_sublayer_row(const void *context, int row) {
    const ls_add_sublayer *op = context;
    float *residual = op->residual + (size_t)row * op->columns;
    norm_input sublayer = prepare_norm(op->norm, op->sublayer + (size_t)row * op->columns);
    for (int i = 0; i < op->columns; i += LANES)
        store(residual + i, (load(residual + i) + op->sublayer_scale * load_normed(&sublayer, i)) *
                                op->sum_scale);
}

void ISA(add_sublayer)(ls_device *device, const ls_add_sublayer *op) {
    ls_cpu_parallel_for(device, is_worth_threading(op->rows, op->columns), op->rows,
                        add_sublayer_row, op);
}

static void copy_row(const void *context, int i) {
    const ls_copy_rows *op = context;
    int from = op->input_rows ? op->input_rows[i] : i,
        to = op->output_rows ? op->output_rows[i] : i;
    if (to < 0)
        return;
    float *output = op->output + (size_t)to * op->output_stride;
    if (from < 0) {
        memset(output, 0, op->columns * sizeof *output);
        return;
    }
    norm_input input = prepare_norm(op->norm, op->input + (size_t)from * op->input_stride);
    for (int column = 0; column < op->columns; column += LANES)
        store(output + column, load_normed(&input, column));
}

void ISA(copy_rows)(ls_device *device, const ls_copy_rows *op) {
    ls_cpu_parallel_for(device, is_worth_threading(op->count, op->columns), op->count, copy_row,
                        op);
}

static void gate_row(const void *context, int row) {
    const ls_sigmoid_gate *op = context;
    ls_bf16 *values = op->values + (size_t)row * op->value_stride;
    const float *gates = op->gates + (size_t)row * op->gate_stride;
    for (int i = 0; i < op->columns; i += LANES)
        store_bf16(values + i, times_sigmoid(load_bf16(values + i), load(gates + i)));
}

void ISA(sigmoid_gate)(ls_device *device, const ls_sigmoid_gate *op) {
    ls_cpu_parallel_for(device, is_worth_threading(op->rows, op->columns), op->rows, gate_row, op);
}
