/* The GEMM microkernel (multiply.h): sums[row][n] += panel[row][k] * strip[k][n].
 *
 * The panel is up to PANEL_ROWS rows of activations. The strip is the weights, keys or values for
 * two SIMD vectors of outputs, left and right. The loop over k runs in steps of K_STEP, a step in
 * rounds, and a round in PLANES pairs of consecutive k. A weight matrix stores each pair of a round
 * in a separate region of memory, called a plane. A chain is one of a row's independent
 * accumulators. ISA(name) is the copy of a function for the instruction set being compiled. */
#include "kernels/cpu/multiply.h"

/* The accumulators, which live in registers. Each side of the strip has them as [chain][row]. */
typedef struct {
    vec_f32 left[PANEL_ROWS], right[PANEL_ROWS];
} accumulators;

/* What a variant of the kernel is specialised for. The fields are compile-time constants after
 * inlining, so the loops over them unroll. */
typedef struct {
    int rows;
    /* Independent accumulators for each row. With few rows, several are needed to hide the FMA's
     * latency. */
    int chains;
    element_type type;
    bool from_zero; /* whether each chain is summed from zero, and then added to the result */
    bool skips_alternate_pairs;
} kernel_variant;

VECTOR_INLINE bool are_few(int rows) {
    return rows <= LS_MIN(3, PANEL_ROWS / 2);
}

/* The kernel's unit is a pair of consecutive values of k, and a round is PLANES pairs. These are
 * the distances in memory to the next pair and to the next round. */
typedef struct {
    size_t pair_bytes, round_bytes;
} strides;

/* The addresses of the current pair's operands, and of what is prefetched along with it. */
typedef struct {
    const panel_element *panel;
    const char *left, *right, *prefetch;
    strides read_strides, prefetch_strides;
    size_t prefetch_gap_bytes; /* between one pair's prefetches */
} pair_cursor;

/* Returns the number of cache lines to prefetch for each pair of k, which is as many as the strip
 * has for it. An 8-bit KV cache counts as bf16 here, because its scales have to be prefetched
 * too. */
VECTOR_INLINE int prefetches_per_pair(kernel_variant variant) {
    return LS_CEIL_DIV(2 * STRIP_WIDTH * (variant.type == FP8_WEIGHTS ? 1 : sizeof(ls_bf16)),
                       CACHE_LINE_BYTES);
}

/* Loads one side of the strip for a pair of k, from bf16 elements or an 8-bit KV cache. */
VECTOR_INLINE weight_pairs load_pairs(element_type type, const char *from) {
    if (type == BF16_ELEMENTS)
        return weight_pairs_from_bf16(*(const vec_u32 *)from);
    return weight_pairs_from_floats(load_quantised(type == FP8_KV, (const int8_t *)from),
                                    load_quantised(type == FP8_KV, (const int8_t *)from + LANES));
}

VECTOR_INLINE void advance(pair_cursor *cursor, int pairs) {
    cursor->panel += 2 * pairs;
    cursor->left += pairs * cursor->read_strides.pair_bytes;
    cursor->right += pairs * cursor->read_strides.pair_bytes;
    cursor->prefetch += pairs * cursor->prefetch_strides.pair_bytes;
}

/* Accumulates one pair of k for all rows. Every pair issues its own
 * prefetches, because prefetching in bursts reaches a fifth less bandwidth. With up to half a panel
 * the prefetches go to L1; with more rows, L1 is needed for the panels, so they go to L2. */
VECTOR_INLINE void accumulate_pair(kernel_variant variant, const pair_cursor *cursor, int chain,
                                   accumulators *sums) {
    UNROLLED
    for (int i = 0; i < prefetches_per_pair(variant); i++)
        if (variant.rows <= PANEL_ROWS / 2)
            __builtin_prefetch(cursor->prefetch + i * cursor->prefetch_gap_bytes, 0, /* L1 */ 3);
        else
            __builtin_prefetch(cursor->prefetch + i * cursor->prefetch_gap_bytes, 0, /* L2 */ 2);
    weight_pairs left, right;
    if (variant.type == FP8_WEIGHTS) {
        load_fp8_pairs(cursor->left, are_few(variant.rows), &left, &right);
    } else {
        left = load_pairs(variant.type, cursor->left);
        right = load_pairs(variant.type, cursor->right);
    }
    UNROLLED
    for (int row = 0; row < variant.rows; row++) {
        const panel_element *inputs = cursor->panel + row * K_STEP;
        int i = chain * variant.rows + row;
        sums->left[i] = add_products(sums->left[i], left, inputs);
        sums->right[i] = add_products(sums->right[i], right, inputs);
    }
}

/* Accumulates the PLANES pairs of one round of a step. `cursor` points to the step's start. The
 * loop is unrolled so that each pair's chain is a constant, and because loads lose bandwidth unless
 * each instruction stays in one plane. */
VECTOR_INLINE void accumulate_round(kernel_variant variant, pair_cursor cursor, int round,
                                    accumulators *sums) {
    cursor.panel += round * 2 * PLANES;
    cursor.left += round * cursor.read_strides.round_bytes;
    cursor.right += round * cursor.read_strides.round_bytes;
    cursor.prefetch += round * cursor.prefetch_strides.round_bytes;
    const int stride = variant.skips_alternate_pairs ? 2 : 1;
    UNROLLED
    for (int pair = 0; pair < PLANES; pair += stride, advance(&cursor, stride))
        accumulate_pair(variant, &cursor, pair % variant.chains, sums);
}

/* Runs the whole loop over k, each step from its pair `first_pair` on. It first works out the
 * strides of the reads and the prefetches, which cross planes in a weight matrix and are contiguous
 * in the KV cache (`plane_bytes` is 0). */
VECTOR_INLINE void accumulate_steps(kernel_variant variant, const multiply_args *args,
                                    int first_pair, accumulators *sums) {
    const size_t element_size = element_bytes(variant.type), plane_bytes = args->strip.plane_bytes;
    const unsigned lines_per_pair = prefetches_per_pair(variant);
    /* A step's `prefetch_elements` are spread evenly over the prefetches of its K_STEP / 2
     * pairs. */
    pair_cursor cursor = {.prefetch_gap_bytes =
                              LS_CEIL_DIV(args->prefetch_elements, K_STEP / 2 * lines_per_pair) *
                              element_size};
    const size_t prefetch_bytes_per_pair = lines_per_pair * cursor.prefetch_gap_bytes;
    /* Strides are {to the next pair, to the next round}. */
    if (plane_bytes) {
        cursor.read_strides = (strides){plane_bytes, 2 * STRIP_WIDTH * element_size};
        cursor.prefetch_strides = (strides){plane_bytes, prefetch_bytes_per_pair};
    } else {
        cursor.read_strides =
            (strides){element_size * 2 * LANES, element_size * 2 * LANES * PLANES};
        cursor.prefetch_strides =
            (strides){prefetch_bytes_per_pair, PLANES * prefetch_bytes_per_pair};
    }
    for (int step = 0; step < args->steps; step++) {
        cursor.panel = args->panel + step * PANEL_STEP_ELEMENTS;
        cursor.left = (const char *)args->strip.left + args->strip.offsets[step] * element_size;
        cursor.right = (const char *)args->strip.right + args->strip.offsets[step] * element_size;
        cursor.prefetch =
            (const char *)args->prefetch + args->prefetch_offsets[step] * element_size;
        advance(&cursor, first_pair);
        UNROLLED
        for (int round = 0; round < K_STEP / 2 / PLANES; round++)
            accumulate_round(variant, cursor, round, sums);
    }
}

/* Returns how many independent accumulators each row gets: several for few rows, to hide the FMA's
 * latency. The registers hold PANEL_ROWS of them for each side of the strip. Four chains are used
 * only for one row of FP8 weights. */
VECTOR_INLINE int chain_count(int rows, bool fp8_weights) {
    if (fp8_weights && rows == 1)
        return 4;
    return are_few(rows) ? 2 : 1;
}

/* Adds one side's chains for a row to its results. `scales` are those of FP8 weights. */
VECTOR_INLINE void store_chains(kernel_variant variant, const vec_f32 *side, int row,
                                const float *scales, float *to) {
    vec_f32 result = variant.from_zero ? load(to) : side[row];
    UNROLLED
    for (int chain = variant.from_zero ? 0 : 1; chain < variant.chains; chain++)
        if (variant.type == FP8_WEIGHTS)
            result = multiply_add(side[chain * variant.rows + row], load(scales), result);
        else
            result += side[chain * variant.rows + row];
    store(to, result);
}

/* One variant of the kernel: starts the accumulators, runs the loop over k, and stores the results.
 */
VECTOR_INLINE void run_variant(kernel_variant variant, const multiply_args *args, int first_pair) {
    float *const results = args->sums;
    const int stride = args->sums_stride;
    accumulators sums;
    UNROLLED
    for (int i = 0; i < variant.rows * variant.chains; i++) {
        bool starts_from_result =
            !variant.from_zero && args->accumulate && i < variant.rows; /* only chain 0 */
        sums.left[i] = starts_from_result ? load(results + i * stride) : splat(0);
        sums.right[i] = starts_from_result ? load(results + i * stride + LANES) : splat(0);
    }
    accumulate_steps(variant, args, first_pair, &sums);

    const float *scales = args->strip.scales;
    const float *right_scales = variant.type == FP8_WEIGHTS ? scales + LANES : NULL;
    UNROLLED
    for (int row = 0; row < variant.rows; row++) {
        store_chains(variant, sums.left, row, scales, results + row * stride);
        store_chains(variant, sums.right, row, right_scales, results + row * stride + LANES);
    }
}

/* The kernel for one row count and element type. FP8 weights are always summed from zero, because
 * their sums have to be scaled before they are added to the results. */
VECTOR_INLINE void multiply_rows(const multiply_args *args, const element_type type,
                                 const int rows) {
    const bool fp8 = type == FP8_WEIGHTS;
    const bool may_have_two_chains =
        FIXED_WEIGHT_ORDER == TWO_CHAINS && (fp8 || type == BF16_ELEMENTS);
    if (may_have_two_chains && args->order == TWO_CHAINS) {
        /* Many rows leave no registers for a second chain, so they take one after the other. */
        const int chains = are_few(rows) ? 2 : 1;
        const kernel_variant variant = {rows, chains, type, .from_zero = true,
                                        .skips_alternate_pairs = chains == 1};
#pragma GCC unroll 1
        for (int first_pair = 0; first_pair < 2; first_pair += chains)
            run_variant(variant, args, first_pair);
    } else if (are_few(rows) && args->order == ANY_ORDER) {
        run_variant((kernel_variant){rows, chain_count(rows, fp8), type, .from_zero = fp8}, args,
                    0);
    } else {
        run_variant((kernel_variant){rows, 1, type, .from_zero = fp8}, args, 0);
    }
}

/* Each element type has a function of its own, so that none pays for another's prologue. */
static void multiply_bf16(const multiply_args *args) {
    WITH_CONSTANT_ROWS(args->rows, multiply_rows, args, BF16_ELEMENTS);
}

static void multiply_fp8_weights(const multiply_args *args) {
    WITH_CONSTANT_ROWS(args->rows, multiply_rows, args, FP8_WEIGHTS);
}

static void multiply_fp8_kv(const multiply_args *args) {
    WITH_CONSTANT_ROWS(args->rows, multiply_rows, args, FP8_KV);
}

static void multiply_int8_kv(const multiply_args *args) {
    WITH_CONSTANT_ROWS(args->rows, multiply_rows, args, INT8_KV);
}

void ISA(multiply)(const multiply_args *args) {
    static void (*const kernels[])(const multiply_args *) = {[BF16_ELEMENTS] = multiply_bf16,
                                                             [FP8_WEIGHTS] = multiply_fp8_weights,
                                                             [FP8_KV] = multiply_fp8_kv,
                                                             [INT8_KV] = multiply_int8_kv};
    kernels[args->strip.type](args);
}
