/* The parts of attention on wgmma: the two products over KV pages in shared memory, and the online
 * softmax between them.
 *
 * A bf16 page's layout (pages.cuh) is wgmma's 32-byte swizzle, so wgmma reads a page as it lies in
 * the cache. A step is the PAGES pages that a warpgroup's 64 queries attend to at a time.
 *
 * wgmma needs its groups of 8 keys to be evenly spaced. The first halves of a step's pages are, and
 * so are their second halves, so each half has its own product. With lane = 4g + t,
 * scores[half][4 * page + 2r + j] is for the warp's query g + 8r, which is called the lane's row r,
 * and for the step's key 16 * page + 8 * half + 2t + j. */
#ifndef LOCKSTEP_KERNELS_CUDA_HOPPER_ATTENTION_CUH
#define LOCKSTEP_KERNELS_CUDA_HOPPER_ATTENTION_CUH

#include "kernels/cuda/hopper_ring.cuh"
#include "kernels/cuda/pages.cuh"
#include "kernels/cuda/partials.cuh"

constexpr int WARPGROUP_QUERIES = WARPGROUP_WARPS * TILE;
/* In shared memory, a warpgroup's queries are a run of tiles of 64 queries by 16 elements. */
constexpr int QUERY_TILE_BYTES = WARPGROUP_WARPS * TILE_BYTES;
constexpr int HALF_TILE_BYTES = TILE_BYTES / 2; /* 8 rows of a tile */

/* Starts scores = Q * transpose(K). `keys` is the address of the first page's keys, and the pages
 * are PAGE_BYTES apart. */
template <int KEY_WIDTH, int PAGE_BYTES, int HALF_SCORES>
LS_DEVICE void start_scores(float (&scores)[2][HALF_SCORES], uint32_t queries, uint32_t keys) {
    uint64_t a = wgmma_descriptor(queries, HALF_TILE_BYTES), b = wgmma_descriptor(keys, PAGE_BYTES);
#pragma unroll
    for (int i = 0; i < 2 * KEY_WIDTH / TILE; i++) /* over half tiles */
        wgmma(scores[i % 2], a + i / 2 * QUERY_TILE_BYTES / 16, b + i * HALF_TILE_BYTES / 16,
              i >= 2);
}

/* Starts output += weights * V, in parts of 64 columns. `values` is the address of the first page's
 * values, and the pages are PAGE_BYTES apart. */
template <int PAGE_BYTES, int PARTS, int PAGES>
LS_DEVICE void start_adding_values(float (&output)[PARTS][32], const uint4 (&weights)[PAGES],
                                   uint32_t values) {
    uint64_t b = wgmma_descriptor(values, HALF_TILE_BYTES, TILE_BYTES);
#pragma unroll
    for (int page = 0; page < PAGES; page++)
#pragma unroll
        for (int part = 0; part < PARTS; part++)
            wgmma<true>(output[part], weights[page],
                        b + (page * PAGE_BYTES + part * 4 * TILE_BYTES) / 16);
}

/* Sets a score to minus infinity if is_hidden(r, key), for the lane's row r. `key` counts from the
 * lane's first key, which is the step's key 2t. */
template <int HALF_SCORES, typename Hidden>
LS_DEVICE void mask_scores(float (&scores)[2][HALF_SCORES], Hidden is_hidden) {
#pragma unroll
    for (int half = 0; half < 2; half++)
#pragma unroll
        for (int i = 0; i < HALF_SCORES; i++)
            if (is_hidden(i / 2 % 2, i / 4 * TILE + half * 8 + i % 2))
                scores[half][i] = -INFINITY;
}

/* One lane's part of an online softmax that seldom rescales. A weight is 2^(score * scale - base).
 * A row's base is not its running maximum, but the maximum of an earlier step. It rises only when a
 * lane's weights in one step add up to more than MAX_STEP_SUM, so most steps seek no maximum.
 *
 * Until a row has seen a key its base is NO_MAX_SCORE, so the first key's weight overflows and
 * raises it. A NaN score makes its own row's sum and output NaN, and no other row's. */
template <int VALUE_WIDTH, int PAGES>
struct lazy_softmax {
    static constexpr float MAX_STEP_SUM = 0x1p24F;
    /* Element i is for row i / 2 % 2 and column 8 * (i / 4) + 2t + i % 2 of its part. */
    float output[VALUE_WIDTH / 64][32] = {};
    float bases[2] = {NO_MAX_SCORE, NO_MAX_SCORE};
    float sums[2] = {}; /* over the lane's own keys */

    /* Before any key, gives row r a sink. One of the row's four lanes counts its weight. */
    __device__ __forceinline__ void start_with_sink(int r, float score) {
        bases[r] = score;
        sums[r] = lane_index() % 4 == 0;
    }

    /* Turns a step's scores into weights, as wgmma's A operand for each page. `scale` must be
     * positive. `is_first` saves an attempt that would overflow. */
    __device__ __forceinline__ void add_step(uint4 (&weights)[PAGES],
                                             const float (&scores)[2][4 * PAGES], float scale,
                                             bool is_first) {
        float step_sums[2] = {INFINITY, INFINITY};
        if (!is_first)
            exponentiate(weights, step_sums, scores, scale);
        if (__any_sync(ALL_LANES, fmaxf(step_sums[0], step_sums[1]) > MAX_STEP_SUM)) {
            raise_bases(step_sums, scores, scale);
            exponentiate(weights, step_sums, scores, scale);
        }
        sums[0] += step_sums[0];
        sums[1] += step_sums[1];
    }

    /* Normalises row r and calls store(tile, left, right) for each 16 columns, with the lane's
     * columns 2t, 2t + 1 and 2t + 8, 2t + 9. Returns the row's base-2 log-sum-exp. A row that saw
     * no key gets zeros and minus infinity. */
    template <typename Store>
    __device__ __forceinline__ float finish(int r, Store store) const {
        float total = sum_lanes(sums[r], 4), factor = total == 0 ? 0 : __fdividef(1, total);
#pragma unroll
        for (int tile = 0; tile < VALUE_WIDTH / TILE; tile++) {
            const float *row = &output[tile / 4][tile % 4 * 8 + 2 * r];
            store(tile, float2{row[0] * factor, row[1] * factor},
                  float2{row[4] * factor, row[5] * factor});
        }
        return bases[r] + log2f(total);
    }

  private:
    LS_DEVICE float row_max(float x) {
        return reduce_lanes(x, 4, [](float a, float b) { return fmaxf(a, b); });
    }

    /* Computes the weights from the present bases, and each row's sum of them in this lane. */
    __device__ __forceinline__ void exponentiate(uint4 (&weights)[PAGES], float (&step_sums)[2],
                                                 const float (&scores)[2][4 * PAGES],
                                                 float scale) const {
        step_sums[0] = step_sums[1] = -0.0F; /* adding to -0 takes no instruction */
        auto pair = [&](int half, int page, int r) {
            float low = fast_exp2(scores[half][4 * page + 2 * r] * scale - bases[r]);
            float high = fast_exp2(scores[half][4 * page + 2 * r + 1] * scale - bases[r]);
            step_sums[r] += low + high;
            return pack_bf16(low, high);
        };
#pragma unroll
        for (int page = 0; page < PAGES; page++)
            weights[page] = {pair(0, page, 0), pair(0, page, 1), pair(1, page, 0),
                             pair(1, page, 1)};
    }

    /* Raises the base of each row whose weights were too large to this step's maximum, and rescales
     * the row. The others keep theirs, so that a row's bits do not depend on its neighbours. */
    __device__ __forceinline__ void raise_bases(const float (&step_sums)[2],
                                                const float (&scores)[2][4 * PAGES], float scale) {
        float highest[2] = {-INFINITY, -INFINITY}, decays[2];
#pragma unroll
        for (int i = 0; i < 4 * PAGES; i++)
            highest[i / 2 % 2] = fmaxf(highest[i / 2 % 2], fmaxf(scores[0][i], scores[1][i]));
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float raised = fmaxf(row_max(highest[r]) * scale, bases[r]);
            float base = row_max(step_sums[r]) > MAX_STEP_SUM ? raised : bases[r];
            decays[r] = fast_exp2(bases[r] - base);
            bases[r] = base;
            sums[r] *= decays[r];
        }
#pragma unroll
        for (int i = 0; i < VALUE_WIDTH / 2; i++)
            output[i / 32][i % 32] *= decays[i / 2 % 2];
    }
};

#endif
