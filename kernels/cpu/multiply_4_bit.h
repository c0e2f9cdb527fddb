/* The product of a strip of 4-bit weights (weights.h) with a panel of tokens, in integers.
 *
 * A token's activations are rounded to 16-bit integers, with one scale for each of the weights'
 * groups. The integer products of a group are summed exactly. Then
 *
 *     result += (products - zero point * sum of activations) * activation scale * weight scale
 *
 * is computed in fp32, group after group. So a token's bits depend neither on the other tokens nor
 * on the threads. 8-bit activations would multiply faster, but their error is larger than the
 * parity tests allow.
 *
 * With a token or two the product is bound by memory bandwidth, and with more by the multipliers,
 * which do two 16-bit products in each 32-bit lane.
 *
 * A round is ROUND_COLUMNS columns: one unit of weights from each plane. A panel of `rows` tokens
 * holds its integers as [round][rows][ROUND_COLUMNS], and then its group_factors as
 * [group][rows]. */
#ifndef LOCKSTEP_KERNELS_CPU_MULTIPLY_4_BIT_H
#define LOCKSTEP_KERNELS_CPU_MULTIPLY_4_BIT_H

#include "kernels/cpu/weights.h"

enum { ROUND_COLUMNS = PLANES * NIBBLES_PER_UNIT };

_Static_assert(LS_TILE % ROUND_COLUMNS == 0, "rows and groups must be whole numbers of rounds");

/* What a token has for each group, beside its integers. */
typedef struct {
    float scale;
    float sum; /* of the integers, divided by LS_ZERO_POINT_STEPS */
} group_factors;

typedef struct {
    int16_t *integers;
    group_factors *factors;
    int rows;
} integer_panel;

/* Returns the panel of `rows` tokens that starts at `start`. */
static inline integer_panel integer_panel_at(void *start, int rows, int columns) {
    int16_t *integers = start;
    return (integer_panel){integers, (group_factors *)(integers + (size_t)rows * columns), rows};
}

/* Rounds the `count` activations of one group, which starts at `first_column`, into a row of the
 * panel. A NaN or an infinity among them makes the token's results NaN. */
VECTOR_INLINE void round_group(integer_panel panel, int row, int group, int first_column,
                               const float *values, int count) {
    vec_f32 magnitudes = splat(1e-30F); /* keeps the scale's reciprocal finite */
    for (int i = 0; i < count; i += LANES)
        magnitudes = vector_max(magnitudes, vector_abs(load(values + i)));
    float largest = max_of_lanes(magnitudes), reciprocal = INT16_MAX / largest;
    /* Adding this rounds a float to an integer, which it leaves in the low bits. */
    const float rounder = 0x1.8p23F;
    vec_f32 sums = {0};
    for (unsigned i = 0; i < (unsigned)count; i += LANES) {
        vec_f32 rounded = load(values + i) * reciprocal + rounder;
        size_t round = (first_column + i) / ROUND_COLUMNS;
        store_low_halves(panel.integers + (round * panel.rows + row) * ROUND_COLUMNS +
                             i % ROUND_COLUMNS,
                         (vec_u32)rounded);
        sums += rounded - rounder;
    }
    float sum = sum_of_lanes(sums); /* unlike the maximum, it keeps a NaN */
    panel.factors[group * panel.rows + row] = (group_factors){
        .scale = isnan(sum) ? NAN : largest * (1.0F / INT16_MAX), .sum = sum / LS_ZERO_POINT_STEPS};
}

/* Computes sums[row] += weights * panel[row]. The start of the strip `next`, which has the same
 * shape, is prefetched as this one ends. */
void ISA(multiply_4_bit)(const weight_strip *weights, const weight_strip *next, integer_panel panel,
                         strip_sums *sums);

#endif
