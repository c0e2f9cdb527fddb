#include "kernels/cpu/multiply.h"

/* Sums in registers: a row has `chains` of them on each side, [chain][row]. */
typedef struct {
    floats left[BAND_ROWS], right[BAND_ROWS];
} band_sums;

/* What a product is compiled for. These are constants, so the loops over them unroll. */
typedef struct {
    int rows;
    int chains; /* with few rows, pairs take turns among sums, to hide the FMA's latency */
    number_kind kind;
} shape;

/* How far it is to the next pair, and to the next round of PLANES pairs. */
typedef struct {
    size_t pair_bytes, round_bytes;
} strides;

/* Where a pair is read, and what is fetched meanwhile. */
typedef struct {
    const factor *band;
    const char *left, *right, *ahead;
    strides reading, fetching;
    size_t pace_bytes;
} cursor;

/* Codes count as bf16, since their scales are fetched too. */
VECTOR_INLINE int lines_a_pair(shape form) {
    return LS_CEIL_DIV(2 * STRIP * (form.kind == FP8_WEIGHTS ? 1 : sizeof(ls_bf16)), 64);
}

VECTOR_INLINE weight_pairs load_pairs(number_kind kind, const char *from) {
    if (kind == BF16_NUMBERS)
        return bf16_pairs(*(const words *)from);
    return float_pairs(load_codes(kind == FP8_CODES, (const int8_t *)from),
                       load_codes(kind == FP8_CODES, (const int8_t *)from + LANES));
}

/* Fetches that come in bursts reach a fifth less of the bandwidth, so every pair has its own. Few
 * rows fetch into L1; many need it for their bands. */
VECTOR_INLINE void take_pair(shape form, cursor *at, int chain, band_sums *sums) {
    UNROLLED
    for (int i = 0; i < lines_a_pair(form); i++)
        if (form.chains > 1)
            __builtin_prefetch(at->ahead + i * at->pace_bytes, 0, 3);
        else
            __builtin_prefetch(at->ahead + i * at->pace_bytes, 0, 2);
    weight_pairs left, right;
    if (form.kind == FP8_WEIGHTS) {
        load_fp8_pairs(at->left, &left, &right);
    } else {
        left = load_pairs(form.kind, at->left);
        right = load_pairs(form.kind, at->right);
    }
    UNROLLED
    for (int row = 0; row < form.rows; row++) {
        const factor *two = at->band + row * DEPTH;
        int i = chain * form.rows + row;
        sums->left[i] = add_products(sums->left[i], left, two);
        sums->right[i] = add_products(sums->right[i], right, two);
    }
    at->band += 2;
    at->left += at->reading.pair_bytes;
    at->right += at->reading.pair_bytes;
    at->ahead += at->fetching.pair_bytes;
}

VECTOR_INLINE void take_round(shape form, cursor at, int round, band_sums *sums) {
    at.band += round * 2 * PLANES;
    at.left += round * at.reading.round_bytes;
    at.right += round * at.reading.round_bytes;
    at.ahead += round * at.fetching.round_bytes;
    if (form.chains > 1) {
        UNROLLED
        for (int pair = 0; pair < PLANES; pair++)
            take_pair(form, &at, pair % form.chains, sums);
    } else {
#pragma GCC unroll 1
        for (int pair = 0; pair < PLANES; pair++)
            take_pair(form, &at, 0, sums);
    }
}

VECTOR_INLINE void take_steps(shape form, const product *job, band_sums *sums) {
    const size_t size = number_bytes(form.kind), plane_bytes = job->strip.plane_bytes;
    const unsigned lines = lines_a_pair(form);
    cursor at = {.pace_bytes = LS_CEIL_DIV(job->ahead_numbers, DEPTH / 2 * lines) * size};
    const size_t fetch_bytes = lines * at.pace_bytes;
    if (plane_bytes) {
        at.reading = (strides){plane_bytes, 2 * STRIP * size};
        at.fetching = (strides){plane_bytes, fetch_bytes};
    } else {
        at.reading = (strides){size * 2 * LANES, size * 2 * LANES * PLANES};
        at.fetching = (strides){fetch_bytes, PLANES * fetch_bytes};
    }
    for (int step = 0; step < job->steps; step++) {
        at.band = job->band + step * BAND_STEP;
        at.left = (const char *)job->strip.left + job->strip.offsets[step] * size;
        at.right = (const char *)job->strip.right + job->strip.offsets[step] * size;
        at.ahead = (const char *)job->ahead + job->ahead_offsets[step] * size;
        UNROLLED
        for (int round = 0; round < DEPTH / 2 / PLANES; round++)
            take_round(form, at, round, sums);
    }
}

VECTOR_INLINE void multiply_rows(const product *job, const int rows, const number_kind kind) {
    const bool fp8 = kind == FP8_WEIGHTS;
    const int chains = fp8 && 8 * rows <= BAND_ROWS ? 4 : rows <= LS_MIN(3, BAND_ROWS / 2) ? 2 : 1;
    float *const results = job->sums;
    const int stride = job->sums_stride;
    band_sums sums;
    UNROLLED
    for (int i = 0; i < rows * chains; i++) {
        bool carried = !fp8 && job->accumulate && i < rows;
        sums.left[i] = carried ? load(results + i * stride) : splat(0);
        sums.right[i] = carried ? load(results + i * stride + LANES) : splat(0);
    }
    take_steps((shape){rows, chains, kind}, job, &sums);

    const float *scales = job->strip.scales;
    UNROLLED
    for (int row = 0; row < rows; row++) {
        floats left = sums.left[row], right = sums.right[row];
        UNROLLED
        for (int chain = 1; chain < chains; chain++) {
            left += sums.left[chain * rows + row];
            right += sums.right[chain * rows + row];
        }
        float *to = results + row * stride;
        if (fp8) {
            left = load(to) + left * load(scales);
            right = load(to + LANES) + right * load(scales + LANES);
        }
        store(to, left);
        store(to + LANES, right);
    }
}

VECTOR_INLINE void multiply_as(const product *job, const number_kind kind) {
#define ROWS(count)                                                                                \
    case count:                                                                                    \
        if ((count) <= BAND_ROWS)                                                                  \
            multiply_rows(job, count, kind);                                                       \
        break
    switch (job->rows) {
        ROWS(1);
        ROWS(2);
        ROWS(3);
        ROWS(4);
        ROWS(5);
        ROWS(6);
        ROWS(7);
        ROWS(8);
        ROWS(9);
        ROWS(10);
        ROWS(11);
        ROWS(12);
    }
}

/* Apart, so that none pays for another's set-up. */
#define PRODUCT_OF(kind)                                                                           \
    static void multiply_##kind(const product *job) {                                              \
        multiply_as(job, kind);                                                                    \
    }
PRODUCT_OF(BF16_NUMBERS)
PRODUCT_OF(FP8_WEIGHTS)
PRODUCT_OF(FP8_CODES)
PRODUCT_OF(INT8_CODES)

void SET(multiply)(const product *job) {
    static void (*const products[])(const product *) = {[BF16_NUMBERS] = multiply_BF16_NUMBERS,
                                                        [FP8_WEIGHTS] = multiply_FP8_WEIGHTS,
                                                        [FP8_CODES] = multiply_FP8_CODES,
                                                        [INT8_CODES] = multiply_INT8_CODES};
    products[job->strip.kind](job);
}
