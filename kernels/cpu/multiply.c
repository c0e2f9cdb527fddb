#include "kernels/cpu/multiply.h"

#define PAIRS_2(i) (i) * 2 * CELL, ((i) + 1) * 2 * CELL
#define PAIRS_8(i) PAIRS_2(i), PAIRS_2((i) + 2), PAIRS_2((i) + 4), PAIRS_2((i) + 6)
#define PAIRS_32(i) PAIRS_8(i), PAIRS_8((i) + 8), PAIRS_8((i) + 16), PAIRS_8((i) + 24)
const size_t SET(paired_cells)[MAX_STEPS] = {PAIRS_32(0), PAIRS_32(32), PAIRS_32(64), PAIRS_32(96)};

/* Sums in registers: a row has `chains` of them on each side, [chain][row]. */
typedef struct {
    floats left[BAND_ROWS], right[BAND_ROWS];
} band_sums;

/* What a product is compiled for. These are constants, so the loops over them unroll. */
typedef struct {
    int rows;
    int chains; /* with few rows, pairs take turns among sums, to hide the FMA's latency */
    bool fp8;
} shape;

/* Where one step reads and fetches. */
typedef struct {
    const factor *band;
    const char *left, *right, *ahead;
    size_t pair_bytes, pace_bytes;
} cursor;

VECTOR_INLINE int number_bytes(shape form) {
    return form.fp8 ? 1 : sizeof(ls_bf16);
}

VECTOR_INLINE int lines_a_turn(shape form) {
    return LS_CEIL_DIV(form.chains * 2 * STRIP * number_bytes(form), 64);
}

/* A pair for each chain. Fetches that come in bursts reach a fifth less of the bandwidth, so every
 * turn has its own. Few rows fetch into L1; many need it for their bands. */
VECTOR_INLINE void take_turn(shape form, cursor *at, int first_pair, band_sums *sums) {
    UNROLLED
    for (int i = 0; i < lines_a_turn(form); i++, at->ahead += at->pace_bytes)
        if (form.chains > 1)
            __builtin_prefetch(at->ahead, 0, 3);
        else
            __builtin_prefetch(at->ahead, 0, 2);
    UNROLLED
    for (int chain = 0; chain < form.chains; chain++) {
        int pair = first_pair + chain;
        weight_pairs left, right;
        if (form.fp8) {
            load_fp8_pairs(at->left + pair * sizeof(words), &left, &right);
        } else {
            left = bf16_pairs(*(const words *)(at->left + pair * at->pair_bytes));
            right = bf16_pairs(*(const words *)(at->right + pair * at->pair_bytes));
        }
        UNROLLED
        for (int row = 0; row < form.rows; row++) {
            const factor *two = at->band + row * DEPTH + 2 * pair;
            int i = chain * form.rows + row;
            sums->left[i] = add_products(sums->left[i], left, two);
            sums->right[i] = add_products(sums->right[i], right, two);
        }
    }
}

VECTOR_INLINE void take_steps(shape form, const product *job, band_sums *sums) {
    const size_t size = number_bytes(form);
    const unsigned fetches = DEPTH / 2 / form.chains * lines_a_turn(form);
    cursor at = {.band = job->band,
                 .pair_bytes = (job->strip.woven ? 2 : 1) * sizeof(words),
                 .pace_bytes = LS_CEIL_DIV(job->ahead_numbers, fetches) * size};
    for (int step = 0; step < job->steps; step++, at.band += BAND_STEP) {
        at.left = (const char *)job->strip.left + job->strip.offsets[step] * size;
        at.right = (const char *)job->strip.right + job->strip.offsets[step] * size;
        at.ahead = (const char *)job->ahead + job->ahead_offsets[step] * size;
        if (form.chains > 1) {
            UNROLLED
            for (int pair = 0; pair < DEPTH / 2; pair += form.chains)
                take_turn(form, &at, pair, sums);
        } else {
#pragma GCC unroll 1
            for (int pair = 0; pair < DEPTH / 2; pair++)
                take_turn(form, &at, pair, sums);
        }
    }
}

VECTOR_INLINE void multiply_rows(const product *job, const int rows, const bool fp8) {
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
    take_steps((shape){rows, chains, fp8}, job, &sums);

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

VECTOR_INLINE void multiply_as(const product *job, const bool fp8) {
#define ROWS(count)                                                                                \
    case count:                                                                                    \
        if ((count) <= BAND_ROWS)                                                                  \
            multiply_rows(job, count, fp8);                                                        \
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

/* Apart, so that neither pays for the other's set-up. */
__attribute__((noinline)) static void multiply_fp8(const product *job) {
    multiply_as(job, true);
}

void SET(multiply)(const product *job) {
    if (job->strip.scales)
        multiply_fp8(job);
    else
        multiply_as(job, false);
}
