/* Packing matrices, and streaming their strips through the product. */
#include "kernels/cpu/matrix.h"

/* Enough to cover the latency of memory: over all planes, and in runs of scales. */
enum { STREAM_AHEAD_BYTES = 256 * STRIP, AHEAD_RUNS = 4 };

typedef struct {
    ls_matrix matrix;
    int first_row, rows;
    const void *staging;
} upload_job;

static void pack_bf16_strip(const void *context, int index) {
    const upload_job *job = context;
    weight_strip weights = strip_of(job->matrix, job->first_row + index * STRIP);
    size_t columns = weights.columns;
    const ls_bf16 *numbers = (const ls_bf16 *)job->staging + columns * index * STRIP;
    for (size_t column = 0; column < columns; column += 2) {
        ls_bf16 *to = pairs_at(weights, column);
        for (int row = 0; row < STRIP; row++)
            memcpy(to + 2 * row, numbers + row * columns + column, 2 * sizeof *to);
    }
}

static void pack_fp8_strip(const void *context, int index) {
    const upload_job *job = context;
    weight_strip weights = strip_of(job->matrix, job->first_row + index * STRIP);
    size_t columns = weights.columns, runs = ls_row_scales(job->matrix);
    const char *numbers = (const char *)job->staging + columns * index * STRIP;
    for (size_t column = 0; column < columns; column += 2) {
        char *to = pairs_at(weights, column);
        for (int row = 0; row < STRIP; row++)
            memcpy(to + 2 * fp8_pair_place(row), numbers + row * columns + column, 2);
    }
    const float *scales =
        (const float *)((const char *)job->staging + columns * job->rows) + runs * index * STRIP;
    for (size_t run = 0; run < runs; run++)
        for (int row = 0; row < STRIP; row++)
            weights.scales[run * STRIP + row] = 256 * scales[row * runs + run];
}

void SET(upload_rows)(ls_device *device, ls_matrix to, int first_row, int rows,
                      const void *staging) {
    ls_cpu_share(device, true, rows / STRIP, to.scale_columns ? pack_fp8_strip : pack_bf16_strip,
                 &(upload_job){to, first_row, rows, staging});
}

/* The strip passes through L1 in pieces. The bands that meet one piece share the fetching of a
 * later one, so memory never waits for them. A single band loses bandwidth at every pause. */
enum { PIECE_STEPS = 16, MAX_STEPS = 128 };

#define STEPS_2(i) (i) * 2 * CELL / PLANES, ((i) + 1) * 2 * CELL / PLANES
#define STEPS_8(i) STEPS_2(i), STEPS_2((i) + 2), STEPS_2((i) + 4), STEPS_2((i) + 6)
#define STEPS_32(i) STEPS_8(i), STEPS_8((i) + 8), STEPS_8((i) + 16), STEPS_8((i) + 24)
static const size_t step_offsets[MAX_STEPS] = {STEPS_32(0), STEPS_32(32), STEPS_32(64),
                                               STEPS_32(96)};

void SET(multiply_strip)(const weight_strip *weights, const void *next, const float *bias,
                         token_block block, strip_sums *sums) {
    for (int token = 0; token < block.tokens; token++)
        for (int i = 0; i < STRIP; i += LANES)
            store(sums[token] + i, bias ? load(bias + i) : splat(0));

    const int columns = weights->columns, bands = LS_CEIL_DIV(block.tokens, BAND_ROWS);
    const size_t width = column_bytes(weights->scale_columns);
    const number_kind kind = weights->scales ? FP8_WEIGHTS : BF16_NUMBERS;
    int lead = bands == 1 ? STREAM_AHEAD_BYTES / STRIP / number_bytes(kind) : PIECE_STEPS * DEPTH;
    lead = LS_MIN(lead, columns);
    /* The column from which the fetches go to the next strip, unless they run on into it. */
    const int turn = next == weights->numbers + columns * width ? columns : columns - lead;
    /* Runs of scales are a power of two long, unless there is only one. */
    const bool runs = weights->scales && weights->scale_columns < columns;
    const int run_shift = runs ? __builtin_ctz(weights->scale_columns) : 30;
    product part = {.strip = {kind, .offsets = step_offsets, .plane_bytes = weights->plane_bytes},
                    .sums_stride = STRIP,
                    .accumulate = true,
                    .ahead_offsets = step_offsets,
                    .ahead_numbers = LS_CEIL_DIV(2 * CELL, bands)};
    for (int column = 0; column < columns; column += part.steps * DEPTH) {
        int run = column >> run_shift;
        int end = LS_MIN(column < turn ? turn : columns, (run + 1) << run_shift);
        part.steps = LS_MIN((end - column) / DEPTH, bands == 1 ? MAX_STEPS : PIECE_STEPS);
        const char *piece = weights->numbers + column * width;
        const char *ahead =
            column < turn ? piece + lead * width : (const char *)next + (column - turn) * width;
        part.strip.left = piece;
        part.strip.right = piece + sizeof(words);
        part.strip.scales = weights->scales ? weights->scales + run * STRIP : NULL;
        for (int i = 0; weights->scales && i < STRIP; i += 16)
            __builtin_prefetch(part.strip.scales + AHEAD_RUNS * STRIP + i, 0, 2);
        for (int band = 0; band < bands; band++) {
            int token = band * BAND_ROWS;
            part.band = block.bands + band_index(token, column, columns);
            part.rows = LS_MIN(BAND_ROWS, block.tokens - token);
            part.sums = sums[token];
            part.ahead = ahead + band * part.ahead_numbers / PLANES * number_bytes(kind);
            SET(multiply)(&part);
        }
    }
}
