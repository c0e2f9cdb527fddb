/* A matrix is a run of strips (multiply.h), each STRIP outputs wide and as deep as the inputs, and
 * woven into planes: [PLANES][strip][columns / 2 / PLANES][STRIP][2]. So a strip, and a
 * run of strips, is one sequential read in each plane. The scales of an 8-bit matrix come last, as
 * [strip][ls_row_scales][STRIP], and are stored 256 times larger (factors.h). */
#ifndef LOCKSTEP_KERNELS_CPU_MATRIX_H
#define LOCKSTEP_KERNELS_CPU_MATRIX_H

#include "kernels/cpu/multiply.h"

typedef struct {
    char *numbers; /* in the first plane */
    float *scales; /* NULL in bf16 */
    size_t plane_bytes;
    int columns, scale_columns;
} weight_strip;

/* What each column of a strip takes in a plane. */
static inline size_t column_bytes(int scale_columns) {
    return STRIP / PLANES * (scale_columns ? 1 : sizeof(ls_bf16));
}

static inline weight_strip strip_of(ls_matrix matrix, int first_row) {
    size_t strip_bytes = matrix.columns * column_bytes(matrix.scale_columns);
    size_t plane_bytes = matrix.rows / STRIP * strip_bytes;
    char *start = matrix.data;
    float *scales = (float *)(start + PLANES * plane_bytes) + first_row * ls_row_scales(matrix);
    return (weight_strip){start + first_row / STRIP * strip_bytes,
                          matrix.scale_columns ? scales : NULL, plane_bytes, matrix.columns,
                          matrix.scale_columns};
}

/* The STRIP pairs of weights for an even column and the next. */
static inline void *pairs_at(weight_strip weights, unsigned column) {
    return weights.numbers + column / 2 % PLANES * weights.plane_bytes +
           (column - column % (2 * PLANES)) * column_bytes(weights.scale_columns);
}

/* Up to BLOCK_TOKENS rows of activations, in bands. */
typedef struct {
    const factor *bands;
    int tokens;
} token_block;

typedef float strip_sums[STRIP];

/* sums[token] = weights * token + bias, for one strip; the bias may be NULL. `next` is the numbers
 * of the strip, in a matrix of this shape, that this thread is likely to want afterwards, whose
 * start is fetched meanwhile. */
void SET(multiply_strip)(const weight_strip *weights, const void *next, const float *bias,
                         token_block, strip_sums *sums);

static inline void pack_normed(factor *bands, int row, int columns, ls_norm norm,
                               const float *values) {
    factor *to = bands + band_index(row, 0, columns);
    normed x = measure(norm, values);
    for (int k = 0; k < columns; k += LANES)
        store_factors(to + band_index(0, k, columns), load_normed(&x, k));
}

static inline bool much_to_pack(int tokens, int columns) {
    return tokens * columns > 32768;
}

#endif
