/* The score warpgroup of hopper_mla.cu, which turns a stage's keys into softmax weights. That file
 * explains the terms. */
#ifndef LOCKSTEP_KERNELS_CUDA_HOPPER_MLA_SCORES_CUH
#define LOCKSTEP_KERNELS_CUDA_HOPPER_MLA_SCORES_CUH

#include "kernels/cuda/hopper_mla_block.cuh"

/* A thread's scores of one step. [half][4 * page + 2r + j] is that of its query r and of the step's
 * key 16 * page + 8 * half + 2t + j. */
using step_scores = float[2][4 * STEP_PAGES];

/* Loads a warp's 16 queries: the first tiles into registers, through `buffer`, and the others into
 * their place in shared memory. A query that the job lacks gets zeros.
 *
 * ptxas 13.0.88 was seen to overwrite registers that a loop kept as wgmma's A operand. After any
 * change, check that the machine code leaves these alone. */
LS_DEVICE void load_queries(uint4 (&queries)[REGISTER_QUERY_TILES], const ls_attention &op,
                            const decode_plan &plan, const row_tile &rows, int warp, char *buffer) {
    int index = TILE * warp + lane_index() / 2, column = lane_index() % 2 * 8;
    job_query query = block_query(op, plan, rows, index);
    const ls_bf16 *from =
        (query.present ? ls_vector_at(op.queries, query.row, query.head) : op.queries.data) +
        column;
#pragma unroll
    for (int tile = 0; tile < KEY_TILES; tile++) {
        char *to = tile < REGISTER_QUERY_TILES ? buffer + tile * QUERY_TILE_BYTES
                                               : mla_memory().queries[tile - REGISTER_QUERY_TILES];
        copy_async(shared_address(to) + tiled_offset(index, column), from + tile * TILE,
                   query.present);
    }
    wait_for_all_copies();
    __syncwarp();
#pragma unroll
    for (int tile = 0; tile < REGISTER_QUERY_TILES; tile++)
        queries[tile] = load_matrices(buffer + tile * QUERY_TILE_BYTES + warp * TILE_BYTES +
                                      column_order_offset());
    fence_proxy_async();
}

/* Starts scores = Q * transpose(K) for a stage. One wgmma takes the same 8 keys of all four pages,
 * since only those are evenly spaced. */
LS_DEVICE void start_stage_scores(step_scores &scores, const uint4 (&queries)[REGISTER_QUERY_TILES],
                                  int stage) {
    mla_shared_memory &shared = mla_memory();
    uint64_t last_queries = wgmma_descriptor(shared_address(shared.queries), HALF_TILE_BYTES);
    uint64_t keys = wgmma_descriptor(shared_address(shared.stages[stage]), PAGE_BYTES);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2 * REGISTER_QUERY_TILES; i++)
        wgmma(scores[i % 2], queries[i / 2], keys + i * HALF_TILE_BYTES / 16, i >= 2);
#pragma unroll
    for (int i = 2 * REGISTER_QUERY_TILES; i < 2 * KEY_TILES; i++)
        wgmma(scores[i % 2], last_queries + (i / 2 - REGISTER_QUERY_TILES) * QUERY_TILE_BYTES / 16,
              keys + i * HALF_TILE_BYTES / 16);
    wgmma_commit();
}

/* Applies the soft cap, and with it the scale. */
LS_DEVICE void cap_scores(step_scores &scores, const ls_attention &op) {
    scale_scores(op, [&](auto scaled) {
#pragma unroll
        for (int i = 0; i < 32; i++)
            scores[i / 16][i % 16] = scaled(scores[i / 16][i % 16]);
    });
}

/* The maximum over the four threads that have the same queries. */
LS_DEVICE float query_max(float value) {
    return reduce_lanes(value, 4, [](float a, float b) { return fmaxf(a, b); });
}

/* The online softmax of a thread's two queries, by the method of lazy_softmax: a weight is
 * 2^(scale * score - base), and the base rises only when a thread's weights in a step add up to
 * more than MAX_WEIGHT_SUM. Here the weights go straight to shared memory, since no registers are
 * free for them, and other warpgroups have the sums of values that must be rescaled. */
struct stage_softmax {
    static constexpr float MAX_WEIGHT_SUM = 0x1p24F;
    float bases[2] = {NO_MAX_SCORE, NO_MAX_SCORE};
    float totals[2] = {}; /* of the thread's own weights */

    /* Stores a step's weights in its stage. Returns the factors for the sums of earlier steps. */
    __device__ __forceinline__ float2 add_step(const step_scores &scores, float scale, int stage,
                                               int warp, bool is_first) {
        float sums[2] = {INFINITY, INFINITY}, factors[2] = {1, 1};
        if (!is_first)
            store_weights(sums, scores, scale, stage, warp);
        if (any_lane(fmaxf(sums[0], sums[1]) > MAX_WEIGHT_SUM)) {
#pragma unroll
            for (int r = 0; r < 2; r++) {
                float highest = -INFINITY;
#pragma unroll
                for (int i = 0; i < 16; i++)
                    highest = fmaxf(highest, scores[i / 8][i % 8 / 2 * 4 + 2 * r + i % 2]);
                highest = fmaxf(query_max(highest) * scale, bases[r]);
                float base = query_max(sums[r]) > MAX_WEIGHT_SUM ? highest : bases[r];
                factors[r] = fast_exp2(bases[r] - base);
                bases[r] = base;
            }
            store_weights(sums, scores, scale, stage, warp);
        }
#pragma unroll
        for (int r = 0; r < 2; r++)
            totals[r] = totals[r] * factors[r] + sums[r];
        return {factors[0], factors[1]};
    }

  private:
    /* Writes each page's weights into that page, as 64 queries by 16 keys, and adds them up. */
    __device__ __forceinline__ void store_weights(float (&sums)[2], const step_scores &scores,
                                                  float scale, int stage, int warp) const {
        sums[0] = sums[1] = -0.0F;
#pragma unroll
        for (int i = 0; i < 16; i++) {
            int half = i / 8, page = i % 8 / 2, r = i % 2;
            float low = fast_exp2(scores[half][4 * page + 2 * r] * scale - bases[r]);
            float high = fast_exp2(scores[half][4 * page + 2 * r + 1] * scale - bases[r]);
            sums[r] += low + high;
            char *to = mla_memory().stages[stage][page] + WEIGHTS_OFFSET + r * HALF_TILE_BYTES +
                       tiled_offset(thread_query(warp, 0), 8 * half + lane_index() % 4 * 2);
            *(uint32_t *)to = pack_bf16(low, high);
        }
    }
};

/* Stores the log-sum-exps of the thread's queries, and returns the factors that normalise their
 * values. A query that saw no key gets minus infinity and 0. */
LS_DEVICE float2 finish_softmax(const stage_softmax &state, const ls_attention &op,
                                const decode_plan &plan, const mla_run &run, int warp) {
    float factors[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
        float total = sum_lanes(state.totals[r], 4), log2_sum = state.bases[r] + log2f(total);
        factors[r] = total == 0 ? 0 : __fdividef(1, total);
        query_result result = result_of(op, plan, run, thread_query(warp, r));
        if (result.output && lane_index() % 4 == 0)
            store_log_sum_exp(op, result.output, log2_sum);
        if (result.partial && lane_index() % 4 == 0)
            result.partial[VALUE_WIDTH] = log2_sum;
    }
    return {factors[0], factors[1]};
}

LS_DEVICE void store_rescale(int stage, float2 factors) {
    if (lane_index() % 4 == 0)
        mla_memory().rescale[stage][threadIdx.x / 4] = factors;
}

/* The keys that a thread's two queries see. All the rows of a tile see the `common` ones, whose end
 * may come before their first. A row sees at most 15 more on either side. No registers are free, so
 * those counts share one: byte 2r is query r's count before them, and byte 2r + 1 that after. */
struct query_keys {
    range common;
    uint32_t margins;

    __device__ __forceinline__ query_keys counted_from(int key) const {
        return {{common.first - key, common.end - key}, margins};
    }

    /* The keys that query r sees. */
    __device__ __forceinline__ range of(int r) const {
        return {common.first - (int)(margins >> 16 * r & 0xff),
                common.end + (int)(margins >> (16 * r + 8) & 0xff)};
    }
};

LS_DEVICE query_keys keys_of_queries(const ls_batch &batch, const ls_attention &op,
                                     const decode_plan &plan, const row_tile &tile, int warp) {
    auto keys_of_row = [&](int row) {
        return visible_keys(batch, op, tile.page_offset,
                            tile.position + LS_MIN(row, tile.rows - 1));
    };
    query_keys keys = {{keys_of_row(tile.rows - 1).first, keys_of_row(0).end}, 0};
#pragma unroll
    for (int r = 0; r < 2; r++) {
        range own = keys_of_row(thread_query(warp, r) / plan.job_heads);
        keys.margins |= (keys.common.first - own.first + ((own.end - keys.common.end) << 8))
                        << 16 * r;
    }
    return keys;
}

/* Takes a run's steps from keys to softmax weights, and returns the factors that normalise it. */
template <bool QUANTISED, bool GENERAL>
LS_DEVICE float2 score_run(const ls_batch &batch, const ls_attention &op, const decode_plan &plan,
                           const mla_run &run, float scale, int warp, int &parities) {
    constexpr int RING = STAGES<QUANTISED>;
    uint4 queries[REGISTER_QUERY_TILES];
    load_queries(queries, op, plan, run.tile, warp, mla_memory().stages[RING - 1][0]);
    named_barrier_sync(WHOLE_BLOCK, BLOCK_THREADS); /* the last stage is free for pages */

    int steps = warp_uniform(run.steps), first_key = page_first_key(run.keys.first);
    query_keys keys =
        GENERAL ? keys_of_queries(batch, op, plan, run.tile, warp) : query_keys{run.keys, 0};
    keys.common = {warp_uniform(keys.common.first - first_key),
                   warp_uniform(keys.common.end - first_key)};
    stage_softmax state;
    for (int step = 0; step < steps; step++) {
        int stage = step % RING;
        wait_for_stage(stage, parities);
        step_scores scores;
        start_stage_scores(scores, queries, stage);
        /* The previous step's weights are handed over only now, so that the value warpgroups have
         * the tensor cores during this step's softmax. */
        if (step > 0)
            named_barrier_arrive(WEIGHTS_READY + (step - 1) % RING, BLOCK_THREADS);
        wgmma_wait<0>();
        pin_accumulators(scores);
        /* All four warps must have read the columns that the weights will overwrite. */
        named_barrier_sync(SCORE_WARPGROUP, WARPGROUP_THREADS);
        if (GENERAL && op.cap != 0)
            cap_scores(scores, op);
        query_keys visible = keys.counted_from(step * STEP_KEYS);
        if (visible.common.first > 0 || visible.common.end < STEP_KEYS)
            mask_scores(scores, [&](int r, int key) {
                return !contains(visible.of(r), key + lane_index() % 4 * 2);
            });
        store_rescale(stage, state.add_step(scores, scale, stage, warp, step == 0));
        fence_proxy_async();
    }
    if (steps > 0)
        named_barrier_arrive(WEIGHTS_READY + (steps - 1) % RING, BLOCK_THREADS);
    /* The shuffle keeps the compiler from working out the results' addresses before the first run.
     * The GENERAL kernel has no registers to hold them. */
    return finish_softmax(state, op, plan, run, GENERAL ? warp_uniform(warp) : warp);
}

/* The score warpgroup's whole work. */
template <bool QUANTISED, bool GENERAL>
LS_DEVICE void score_warpgroup(const ls_batch &batch, const ls_attention &op,
                               const decode_plan &plan, float scale, int warp) {
    mla_shared_memory &shared = mla_memory();
    int parities = 0;
    for (int current = 0; warp_uniform(shared.runs[current].tile.first_row) != NO_ROW;
         current ^= 1) {
        const mla_run &run = shared.runs[current];
        float2 normalisers =
            score_run<QUANTISED, GENERAL>(batch, op, plan, run, scale, warp, parities);
        named_barrier_sync(WHOLE_BLOCK, BLOCK_THREADS); /* the stages and their factors are free */
        store_rescale(0, normalisers);
        named_barrier_sync(WHOLE_BLOCK, BLOCK_THREADS);
    }
}

#endif
