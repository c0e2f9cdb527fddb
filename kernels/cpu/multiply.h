/* The one matrix product under the linear layers and both halves of attention:
 *
 *     sums[row][STRIP] += band[row][k] * strip[k][STRIP]
 *
 * k advances in steps of DEPTH. A band is up to BAND_ROWS rows of activations, stored as
 * [step][BAND_ROWS][DEPTH] factors. A strip is weights, keys or values, two cells wide; a cell
 * is DEPTH by LANES numbers, stored as [DEPTH / 2][LANES][2]. Every number of a strip is loaded
 * once for a band, so few rows run at the speed of memory and a full band at that of the FMAs. */
#ifndef LOCKSTEP_KERNELS_CPU_MULTIPLY_H
#define LOCKSTEP_KERNELS_CPU_MULTIPLY_H

#include "kernels/cpu/factors.h"
#include "kernels/cpu/set.h"

enum { DEPTH = 16, CELL = DEPTH * LANES, STRIP = 2 * LANES, BAND_STEP = BAND_ROWS * DEPTH };

_Static_assert((int)BAND_ROWS <= MAX_BAND_ROWS && WHOLE_BANDS % BAND_ROWS == 0, "see cpu.h");

typedef enum {
    BF16_NUMBERS,
    FP8_WEIGHTS, /* woven as load_fp8_pairs wants them, from `left` on, and with `scales` */
    FP8_CODES,   /* cells of [DEPTH][LANES] bytes, worth what load_codes gives */
    INT8_CODES,
} number_kind;

/* Step i's cells are offsets[i] numbers past `left` and `right`. With `plane_bytes` their rows are
 * woven, left beside right, and dealt in turn to PLANES planes that far apart. */
typedef struct {
    number_kind kind;
    const void *left, *right;
    const size_t *offsets;
    size_t plane_bytes;
    const float *scales; /* one for each of the STRIP outputs */
} strip;

VECTOR_INLINE int number_bytes(number_kind kind) {
    return kind == BF16_NUMBERS ? sizeof(ls_bf16) : 1;
}

typedef struct {
    const factor *band;
    int rows;
    int steps;
    strip strip;
    float *sums;
    int sums_stride;
    bool accumulate; /* else the sums start from zero; FP8_WEIGHTS always add to them */
    /* Memory that is wanted soon, counted in the strip's kind of numbers: step i fetches
     * `ahead_numbers`, about two cells at most, from ahead_offsets[i] past `ahead` on. If the strip
     * is in planes, so are they. */
    const void *ahead;
    const size_t *ahead_offsets;
    int ahead_numbers;
} product;

void SET(multiply)(const product *);

static inline int cell_index(int k, int lane) {
    return (k / 2 * LANES + lane) * 2 + k % 2;
}

/* Where factor k of a row is, among bands of `depth` factors a row. */
static inline size_t band_index(int row, int k, int depth) {
    return (size_t)(row / BAND_ROWS) * BAND_ROWS * depth + k / DEPTH * BAND_STEP +
           row % BAND_ROWS * DEPTH + k % DEPTH;
}

static inline void pack_bf16(factor *bands, int row, int depth, const ls_bf16 *values) {
    factor *to = bands + band_index(row, 0, depth);
    for (int k = 0; k < depth; k += LANES)
        store_factors(to + band_index(0, k, depth), load_bf16(values + k));
}

#endif
