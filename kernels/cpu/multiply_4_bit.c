/* The microkernel for 4-bit weights (multiply_4_bit.h).
 *
 * A strip is the weights of two SIMD vectors of outputs, called its sides. Each lane loads a unit
 * of eight weights, and unpacks it into four pairs of 16-bit integers. A round is one unit from
 * each of the PLANES regions of memory (planes) over which the strip is interleaved. A panel is up
 * to PANEL_ROWS tokens, called rows. ISA(name) is the copy of a function for the instruction set
 * being compiled. */
#include "kernels/cpu/multiply_4_bit.h"

enum {
    SIDES = STRIP_WIDTH / LANES,
    UNIT_PAIRS = NIBBLES_PER_UNIT / 2,
    ROUND_BYTES = SIDES * sizeof(vec_u32), /* of weights, in each plane */
    /* How far ahead a full panel is prefetched, since many panels do not fit in L2. */
    PANEL_PREFETCH_ROUNDS = 8,
    PANEL_PREFETCH_GROUPS = 4,
    /* MXFP4 elements are multiplied as the integers 2 * value + MXFP4_ZERO_POINT. */
    MXFP4_ZERO_POINT = LOOKS_UP_SIGNED_HALVES ? 0 : 12,
};

_Static_assert((int)ROUND_COLUMNS == (int)LS_TILE,
               "a round must be one group of MXFP4, which is a tile wide");

/* What a variant of the kernel is specialised for. The fields are compile-time constants after
 * inlining, so the loops over them unroll. */
typedef struct {
    ls_weight_format format;
    int rows;
    /* Independent accumulators for each row, which hide the dot product's latency if the rows are
     * few. */
    int chains;
} kernel_variant;

/* The integer sums of one group, which live in registers: [chain][row] for each side. */
typedef struct {
    vec_u32 sides[SIDES][PANEL_ROWS];
} accumulators;

/* Returns one of the pairs of each lane's unit, as two 16-bit integers. */
VECTOR_INLINE vec_u32 unpack_pair(ls_weight_format format, vec_u32 units, int pair) {
    enum { ZERO = MXFP4_ZERO_POINT };
    static const int8_t mxfp4_integers[16] = {
        ZERO, ZERO + 1, ZERO + 2, ZERO + 3, ZERO + 4, ZERO + 6, ZERO + 8, ZERO + 12,
        ZERO, ZERO - 1, ZERO - 2, ZERO - 3, ZERO - 4, ZERO - 6, ZERO - 8, ZERO - 12};
    return format == LS_FORMAT_MXFP4 ? look_up_halves(mxfp4_integers, units, pair)
                                     : (vec_u32)((vec_u16)units >> 4 * pair & 15);
}

/* Accumulates one unit of each output for all rows. `inputs` are the first row's. */
VECTOR_INLINE void accumulate_unit(kernel_variant variant, const char *weights,
                                   const int16_t *inputs, accumulators *sums) {
    UNROLLED
    for (int turn = 0; turn < UNIT_PAIRS; turn++) {
        /* The order 0, 2, 1, 3 keeps together the pairs that share a look-up with AVX2. */
        int pair = turn % 2 * 2 + turn / 2;
        vec_u32 unpacked[SIDES];
        UNROLLED
        for (int side = 0; side < SIDES; side++)
            unpacked[side] = unpack_pair(variant.format, ((const vec_u32 *)weights)[side], pair);
        UNROLLED
        for (int row = 0; row < variant.rows; row++) {
            int i = turn % variant.chains * variant.rows + row;
            UNROLLED
            for (int side = 0; side < SIDES; side++)
                sums->sides[side][i] = add_int16_products(sums->sides[side][i], unpacked[side],
                                                          inputs + row * ROUND_COLUMNS + 2 * pair);
        }
    }
}

/* Accumulates one round, and prefetches as many bytes from `prefetch` on, a plane at a time. The
 * loop is unrolled so that each load instruction stays in one plane. A load that steps from plane
 * to plane misleads the hardware's stride prefetcher, which halves the bandwidth on Zen 5. */
VECTOR_INLINE void accumulate_round(kernel_variant variant, const char *weights,
                                    const char *prefetch, size_t plane_bytes, const int16_t *inputs,
                                    accumulators *sums) {
    UNROLLED
    for (int plane = 0; plane < PLANES; plane++) {
        UNROLLED
        for (int offset = 0; offset < ROUND_BYTES; offset += CACHE_LINE_BYTES)
            __builtin_prefetch(prefetch + plane * plane_bytes + offset, 0, /* L1 */ 3);
        UNROLLED
        for (int row = plane; row < PANEL_ROWS; row += PLANES) /* a cache line of each */
            if (variant.rows == PANEL_ROWS)
                __builtin_prefetch(inputs +
                                   (PANEL_PREFETCH_ROUNDS * PANEL_ROWS + row) * ROUND_COLUMNS);
        accumulate_unit(variant, weights + plane * plane_bytes, inputs + plane * NIBBLES_PER_UNIT,
                        sums);
    }
}

/* One side's scales in a group, and its zero points in sixteenths. */
typedef struct {
    vec_f32 scales, zero_points;
} side_scales;

VECTOR_INLINE side_scales load_side_scales(ls_weight_format format, const char *group, int side) {
    if (format == LS_FORMAT_MXFP4) {
        vec_u32 exponents = load_bytes((const uint8_t *)group + side * LANES);
        return (side_scales){(vec_f32)(exponents << 23) * 0.5F,
                             splat(MXFP4_ZERO_POINT * LS_ZERO_POINT_STEPS)};
    }
    vec_u32 bits = ((const vec_u32 *)group)[side]; /* see ls_int4_scale */
    return (side_scales){(vec_f32)(bits & ~0xffU), int32_to_float(bits & 0xffU)};
}

/* Scales a group's integer sums, and adds them to the results. */
VECTOR_INLINE void add_group(kernel_variant variant, const accumulators *sums,
                             const char *group_scales, const group_factors *factors,
                             strip_sums *results) {
    UNROLLED
    for (int side = 0; side < SIDES; side++) {
        side_scales weights = load_side_scales(variant.format, group_scales, side);
        UNROLLED
        for (int row = 0; row < variant.rows; row++) {
            vec_u32 products = sums->sides[side][row];
            UNROLLED
            for (int chain = 1; chain < variant.chains; chain++)
                products += sums->sides[side][chain * variant.rows + row];
            vec_f32 centred = int32_to_float(products);
            if (variant.format != LS_FORMAT_MXFP4 || MXFP4_ZERO_POINT != 0)
                centred = multiply_add(-weights.zero_points, splat(factors[row].sum), centred);
            float *to = results[row] + side * LANES;
            store(to, multiply_add(centred * factors[row].scale, weights.scales, load(to)));
        }
    }
}

VECTOR_INLINE void copy_strip_sums(strip_sums to, const strip_sums from) {
    UNROLLED
    for (int side = 0; side < SIDES; side++)
        store(to + side * LANES, load(from + side * LANES));
}

/* The kernel for one format and row count. */
VECTOR_INLINE void multiply_rows(const weight_strip *weights, const weight_strip *next,
                                 integer_panel panel, strip_sums *results,
                                 const ls_weight_format format, const int rows) {
    const kernel_variant variant = {format, rows, LS_MAX(1, HAS_INT16_DOT_PRODUCT ? 4 / rows : 1)};
    const int rounds = weights->columns / ROUND_COLUMNS;
    const bool has_one_round_per_group = format == LS_FORMAT_MXFP4;
    const int group_rounds = has_one_round_per_group ? 1 : weights->group_columns / ROUND_COLUMNS;
    const int groups = LS_CEIL_DIV(rounds, group_rounds);
    const int groups_ahead =
        LS_MIN(PREFETCH_DISTANCE_BYTES / (PLANES * ROUND_BYTES) / group_rounds, groups);
    const int scale_bytes = STRIP_WIDTH * ls_traits_of(format).scale_bytes; /* of a group */
    const size_t plane_bytes = weights->plane_bytes;

    const char *elements = weights->elements, *scales = weights->scales;
    const char *prefetch = elements + groups_ahead * group_rounds * ROUND_BYTES;
    const char *scales_prefetch = scales + groups_ahead * scale_bytes;
    /* A single row's results are added up in this copy, which stays in registers. */
    strip_sums row_results;
    if (rows == 1)
        copy_strip_sums(row_results, results[0]);
    for (int group = 0; group < groups; group++) {
        if (group + groups_ahead == groups) {
            prefetch = next->elements;
            scales_prefetch = next->scales;
        }
        UNROLLED
        for (int offset = 0; offset < scale_bytes; offset += CACHE_LINE_BYTES)
            __builtin_prefetch(scales_prefetch + offset, 0, /* L1 */ 3);
        UNROLLED
        for (int row = 0; row < PANEL_ROWS; row += CACHE_LINE_BYTES / sizeof(group_factors))
            if (rows == PANEL_ROWS)
                __builtin_prefetch(panel.factors + (group + PANEL_PREFETCH_GROUPS) * rows + row);
        accumulators sums;
        UNROLLED
        for (int i = 0; i < rows * variant.chains; i++)
            sums.sides[0][i] = sums.sides[1][i] = (vec_u32){0};
        int rounds_left = LS_MIN(group_rounds, rounds - group * group_rounds);
        do {
            accumulate_round(variant, elements, prefetch, plane_bytes, panel.integers, &sums);
            elements += ROUND_BYTES;
            prefetch += ROUND_BYTES;
            panel.integers += rows * ROUND_COLUMNS;
        } while (!has_one_round_per_group && --rounds_left > 0);
        add_group(variant, &sums, scales, panel.factors + group * rows,
                  rows == 1 ? &row_results : results);
        scales += scale_bytes;
        scales_prefetch += scale_bytes;
    }
    if (rows == 1)
        copy_strip_sums(results[0], row_results);
}

void ISA(multiply_4_bit)(const weight_strip *weights, const weight_strip *next, integer_panel panel,
                         strip_sums *sums) {
    if (weights->format == LS_FORMAT_MXFP4)
        WITH_CONSTANT_ROWS(panel.rows, multiply_rows, weights, next, panel, sums, LS_FORMAT_MXFP4);
    else
        WITH_CONSTANT_ROWS(panel.rows, multiply_rows, weights, next, panel, sums, LS_FORMAT_INT4);
}
