/* Packs tokens for a weight matrix, and multiplies them by its strips (matrix.h).
 *
 * A strip is the weights of STRIP_WIDTH consecutive outputs, interleaved over PLANES regions of
 * memory, called planes. A panel is up to PANEL_ROWS tokens of packed activations, and a step is
 * K_STEP columns. ISA(name) is the copy of a function for the instruction set being compiled. */
#include "kernels/cpu/matrix.h"

#include "kernels/cpu/multiply_4_bit.h"

enum { PREFETCH_SCALE_GROUPS = 4 }; /* how far ahead FP8 scales are prefetched */

/* A token's input, as the stored columns of a matrix see it. */
typedef struct {
    const ls_bf16 *bf16;
    norm_input normed; /* unless `bf16` is set */
    const int32_t *column_order;
} input_reader;

static vec_f32 gather_inputs(const input_reader *x, int column) {
    float inputs[LANES];
    for (int lane = 0; lane < LANES; lane++) {
        int i = x->column_order[column + lane];
        if (i == LS_NO_COLUMN)
            inputs[lane] = 0;
        else
            inputs[lane] = x->bf16 ? ls_from_bf16(x->bf16[i]) : normed_element(&x->normed, i);
    }
    return load(inputs);
}

/* Returns the inputs of LANES stored columns. */
VECTOR_INLINE vec_f32 load_inputs(const input_reader *x, int column) {
    if (x->column_order) {
        input_reader copy = *x; /* so that the caller's can stay in registers */
        return gather_inputs(&copy, column);
    }
    return x->bf16 ? load_bf16(x->bf16 + column) : load_normed(&x->normed, column);
}

/* Returns the panel that holds a token of a block which is packed for 4-bit weights. */
static integer_panel integer_panel_of(token_block block, int token, int columns) {
    int first = token - token % tokens_per_panel(block);
    return integer_panel_at((char *)block.panels + (size_t)first * columns * MAX_PACKED_BYTES,
                            LS_MIN(tokens_per_panel(block), block.tokens - first), columns);
}

VECTOR_INLINE void pack_integers(token_block block, int token, const input_reader *x, int columns,
                                 int group_columns) {
    integer_panel panel = integer_panel_of(block, token, columns);
    int row = token % tokens_per_panel(block);
    for (int group = 0, first = 0; first < columns; group++, first += group_columns) {
        _Alignas(64) float values[LS_SLAB_COLUMNS];
        int count = LS_MIN(group_columns, columns - first);
        for (int i = 0; i < count; i += LANES)
            store(values + i, load_inputs(x, first + i));
        round_group(panel, row, group, first, values, count);
    }
}

void ISA(pack_token)(token_block block, int token, const ls_matrix *matrix,
                     const token_input *input) {
    input_reader x = {.bf16 = input->bf16, .column_order = matrix->column_order};
    if (!input->bf16)
        x.normed = prepare_norm(input->norm, input->values);
    int columns = ls_after_gather(*matrix).columns;
    if (is_4_bit(matrix->format)) {
        pack_integers(block, token, &x, columns, matrix->group_columns);
        return;
    }
    panel_element *to =
        (panel_element *)block.panels + index_in_panels(packed_row(block, token), 0, columns);
    for (int k = 0; k < columns; k += LANES)
        store_panel(to + index_in_panel(0, k), load_inputs(&x, k));
}

/* A strip is multiplied in chunks of columns. With several panels, a chunk has CHUNK_STEPS steps,
 * so that it stays in L1 while each panel in turn uses it. The panels share the prefetching of a
 * later chunk, so that memory is never idle. A single panel loses bandwidth at every break between
 * chunks, so its chunks have up to MAX_STEPS steps. */
enum { CHUNK_STEPS = 16, MAX_STEPS = 128 };

/* step_offsets[i] is the offset of step i within a plane, in elements. */
#define STEPS_2(i) (i) * 2 * FRAGMENT_ELEMENTS / PLANES, ((i) + 1) * 2 * FRAGMENT_ELEMENTS / PLANES
#define STEPS_8(i) STEPS_2(i), STEPS_2((i) + 2), STEPS_2((i) + 4), STEPS_2((i) + 6)
#define STEPS_32(i) STEPS_8(i), STEPS_8((i) + 8), STEPS_8((i) + 16), STEPS_8((i) + 24)
static const size_t step_offsets[MAX_STEPS] = {STEPS_32(0), STEPS_32(32), STEPS_32(64),
                                               STEPS_32(96)};

static void multiply_4_bit_strip(const weight_strip *weights, const weight_strip *next,
                                 token_block block, strip_sums *sums) {
    for (int token = 0; token < block.tokens; token += tokens_per_panel(block)) {
        integer_panel panel = integer_panel_of(block, token, weights->columns);
        bool is_last = token + panel.rows == block.tokens;
        ISA(multiply_4_bit)(weights, is_last ? next : weights, panel, sums + token);
    }
}

/* Computes sums[token] = strip * token + bias, a chunk of columns at a time. It prefetches ahead
 * within the strip, and near its end the start of the strip at `next`. */
void ISA(multiply_strip)(const weight_strip *weights, const weight_strip *next, const float *bias,
                         token_block block, strip_sums *sums) {
    for (int token = 0; token < block.tokens; token++)
        for (int i = 0; i < STRIP_WIDTH; i += LANES)
            store(sums[token] + i, bias ? load(bias + i) : splat(0));
    if (is_4_bit(weights->format)) {
        multiply_4_bit_strip(weights, next, block, sums);
        return;
    }

    const int columns = weights->columns, panels = LS_CEIL_DIV(block.tokens, PANEL_ROWS);
    const int panel_tokens = tokens_per_panel(block);
    const size_t column_bytes = column_bytes_per_plane(weights->format);
    const bool fp8 = weights->format == LS_FORMAT_FP8;
    const element_type type = fp8 ? FP8_WEIGHTS : BF16_ELEMENTS;
    /* How many columns ahead of the product the prefetches run. */
    int prefetch_columns = panels == 1 ? PREFETCH_DISTANCE_BYTES / STRIP_WIDTH / element_bytes(type)
                                       : CHUNK_STEPS * K_STEP;
    prefetch_columns = LS_MIN(prefetch_columns, columns);
    /* From this column on, the prefetches go to the next strip. If that strip follows this one in
     * memory, they run on into it without a switch. */
    const int next_strip_column = next->elements == weights->elements + columns * column_bytes
                                      ? columns
                                      : columns - prefetch_columns;
    /* A chunk must not cross a scale group. Groups are a power of two long, unless a row has only
     * one, in which case a shift by 30 puts every column into group 0. */
    const bool has_groups = fp8 && weights->group_columns < columns;
    const int group_shift = has_groups ? __builtin_ctz(weights->group_columns) : 30;
    /* A step reads two fragments of weights, and the panels share the prefetching of as many. Each
     * takes a contiguous part of the chunk, so that memory is read in address order. */
    const int plane_share = LS_CEIL_DIV(2 * FRAGMENT_ELEMENTS / PLANES, panels);
    size_t share_offsets[CHUNK_STEPS];
    for (int step = 0; panels > 1 && step < CHUNK_STEPS; step++)
        share_offsets[step] = step * plane_share;
    multiply_args args = {
        .strip = {type, .offsets = step_offsets, .plane_bytes = weights->plane_bytes},
        .sums_stride = STRIP_WIDTH,
        .accumulate = true,
        .order = block.deterministic ? FIXED_WEIGHT_ORDER : ANY_ORDER,
        .prefetch_offsets = panels > 1 ? share_offsets : step_offsets,
        .prefetch_elements = PLANES * plane_share};
    /* Where each chunk is summed from zero, the chunks affect the rounding. */
    const bool has_fixed_chunks = block.deterministic && (fp8 || args.order == TWO_CHAINS);
    const int max_steps = panels == 1 && !has_fixed_chunks ? MAX_STEPS : CHUNK_STEPS;
    for (int column = 0; column < columns; column += args.steps * K_STEP) {
        int group = column >> group_shift;
        int end = LS_MIN(columns, (group + 1) << group_shift);
        if (column < next_strip_column && !has_fixed_chunks)
            end = LS_MIN(end, next_strip_column);
        args.steps = LS_MIN((end - column) / K_STEP, max_steps);
        const char *chunk = weights->elements + column * column_bytes;
        const char *prefetch = column < next_strip_column
                                   ? chunk + prefetch_columns * column_bytes
                                   : next->elements + (column - next_strip_column) * column_bytes;
        args.strip.left = chunk;
        args.strip.right = chunk + sizeof(vec_u32); /* the second SIMD vector of outputs */
        _Alignas(64) float block_scales[STRIP_WIDTH];
        if (weights->has_block_scales) {
            for (int i = 0; i < STRIP_WIDTH; i += LANES)
                store(block_scales + i, splat(((const float *)weights->scales)[group]));
            args.strip.scales = block_scales;
        } else if (fp8) {
            args.strip.scales = (const float *)weights->scales + group * STRIP_WIDTH;
            /* Prefetch a later group's scales into L2, 16 floats to a cache line. */
            for (int i = 0; i < STRIP_WIDTH; i += 16)
                __builtin_prefetch(args.strip.scales + PREFETCH_SCALE_GROUPS * STRIP_WIDTH + i, 0,
                                   2);
        }
        for (int panel = 0; panel < panels; panel++) {
            int token = panel * panel_tokens;
            args.panel = (const panel_element *)block.panels +
                         index_in_panels(panel * PANEL_ROWS, column, columns);
            args.rows = LS_MIN(panel_tokens, block.tokens - token);
            args.sums = sums[token];
            args.prefetch = prefetch + panel * args.steps * plane_share * element_bytes(type);
            ISA(multiply)(&args);
        }
    }
}

int ISA(gate_run_count)(ls_matrix matrix, int tokens, int multiple) {
    const size_t run_bytes = 256 << 10;
    int strips = matrix.rows / 2 / STRIP_WIDTH;
    int for_bandwidth = (int)(PLANES * strip_at_row(matrix, 0).plane_bytes / 2 / run_bytes);
    int for_room = LS_CEIL_DIV(strips, BLOCK_TOKENS / tokens);
    return LS_MIN(strips, LS_ROUND_UP(LS_MAX(for_bandwidth, for_room), multiple));
}

/* Multiplies by each strip of a run, and prefetches the strip `after` at the end. */
static void multiply_run(const ls_matrix *matrix, row_run run, const weight_strip *after,
                         const float *bias, token_block block, strip_sums *sums) {
    weight_strip weights = strip_at_row(*matrix, run.first);
    for (int row = run.first; row < run.end; row += STRIP_WIDTH, sums += block.tokens) {
        weight_strip next =
            row + STRIP_WIDTH < run.end ? strip_at_row(*matrix, row + STRIP_WIDTH) : *after;
        ISA(multiply_strip)(&weights, &next, bias ? bias + row : NULL, block, sums);
        weights = next;
    }
}

void ISA(multiply_gate_and_up)(const ls_matrix *matrix, row_run run, const weight_strip *next,
                               const float *bias, token_block block, strip_sums *gates,
                               strip_sums *ups) {
    row_run up_run = {matrix->rows / 2 + run.first, matrix->rows / 2 + run.end};
    weight_strip first_up = strip_at_row(*matrix, up_run.first);
    multiply_run(matrix, run, &first_up, bias, block, gates);
    multiply_run(matrix, up_run, next, bias, block, ups);
}
