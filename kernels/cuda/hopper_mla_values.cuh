/* The value warpgroups of hopper_mla.cu, which fill the stages with pages, multiply the softmax
 * weights by the values, and store the results. That file explains the terms. */
#ifndef LOCKSTEP_KERNELS_CUDA_HOPPER_MLA_VALUES_CUH
#define LOCKSTEP_KERNELS_CUDA_HOPPER_MLA_VALUES_CUH

#include "kernels/cuda/hopper_mla_block.cuh"

/* Brings one page of each step into its stage. Warp i of either value warpgroup looks after page i.
 * That of the first warpgroup, the producer, does the copying. */
template <bool QUANTISED>
struct latent_loader {
    const ls_kv &kv;
    int kv_head, warp;
    bool is_producer;
    int parities = 0; /* for wait_for_stage() */
    /* Of the current run: */
    const int32_t *table = nullptr;
    range keys = {};
    int steps = 0;

    /* Fills all the stages. The queries pass through the last one, so its pages have to wait for
     * the score warpgroup. */
    __device__ __forceinline__ void start_run(const ls_batch &batch, const mla_run &run) {
        table = page_table_of(batch, warp_uniform(run.tile.slot));
        keys = {warp_uniform(run.keys.first), warp_uniform(run.keys.end)};
        steps = warp_uniform(run.steps);
        if (QUANTISED)
            copy_quantised(0, page_id(0));
#pragma unroll
        for (int step = 0; step < STAGES<QUANTISED>; step++) {
            int page = look_up(step);
            if (step == STAGES<QUANTISED> - 1)
                named_barrier_sync(WHOLE_BLOCK, BLOCK_THREADS);
            fill_stage(step, page);
        }
    }

    /* The page that fill_stage() needs. It is looked up early, so that no copy waits for it. */
    __device__ __forceinline__ int look_up(int step) const {
        return page_id(QUANTISED ? step + 1 : step);
    }

    /* Fills a step's stage, if the run has that step. 8-bit pages are copied a step earlier. */
    __device__ __forceinline__ void fill_stage(int step, int page) {
        if (!QUANTISED)
            return copy_bf16(step, page);
        dequantise(step);
        copy_quantised(step + 1, page);
    }

  private:
    __device__ __forceinline__ int first_key(int step) const {
        return page_first_key(keys.first) + step * STEP_KEYS + warp * LS_PAGE_TOKENS;
    }

    /* The run's keys, counted from the first key of the warp's page. */
    __device__ __forceinline__ range wanted(int step) const {
        return {keys.first - first_key(step), keys.end - first_key(step)};
    }

    /* Looks up the warp's page. The run's last page stands in for those that follow it. */
    __device__ __forceinline__ int page_id(int step) const {
        return step < steps ? table[(unsigned)LS_MIN(first_key(step), keys.end - 1) / TILE] : 0;
    }

    /* Starts copying a whole page to the warp's place in `stage`. */
    __device__ __forceinline__ void copy_whole_page(int stage, int page, int bytes) const {
        uint32_t full = shared_address(&mla_memory().full[stage]);
        if (lane_index() == 0) {
            mbarrier_arrive_expecting(full, bytes);
            copy_bulk_evict_first(shared_address(mla_memory().stages[stage][warp]),
                                  ls_head_page_at(kv, kv_head, page), bytes, full);
        }
    }

    /* Fills a step's stage from a bf16 cache. Tokens outside the run's keys become zeros, since the
     * cache may hold NaN there, and 0 * NaN is NaN. */
    __device__ __forceinline__ void copy_bf16(int step, int page) const {
        if (!is_producer || step >= steps)
            return;
        int stage = step % MAX_STAGES;
        range tokens = wanted(step);
        if (tokens.first <= 0 && tokens.end >= LS_PAGE_TOKENS)
            return copy_whole_page(stage, page, PAGE_BYTES);
        uint32_t to = shared_address(mla_memory().stages[stage][warp]);
        const char *from = ls_head_page_at(kv, kv_head, page);
        for (int at = lane_index() * LANE_COPY_BYTES; at < PAGE_BYTES; at += TILE_BYTES)
            copy_async(to + at, from + at, contains(tokens, lane_index() / 2));
        wait_for_all_copies();
        fence_proxy_async();
        __syncwarp();
        if (lane_index() == 0)
            mbarrier_arrive(shared_address(&mla_memory().full[stage]));
    }

    /* Starts copying a step's 8-bit pages into their buffer. */
    __device__ __forceinline__ void copy_quantised(int step, int page) const {
        if (is_producer && step < steps)
            copy_whole_page(QUANTISED_BUFFER, page, QUANTISED_PAGE_BYTES);
    }

    /* Fills a step's stage from the pages that copy_quantised() has brought, with both warpgroups.
     * A token outside the run's keys gets a scale of zero, since its stored scale may be NaN. */
    __device__ __forceinline__ void dequantise(int step) {
        if (step >= steps)
            return;
        int stage = step % STAGES<true>, token = lane_index() % TILE;
        const char *from = mla_memory().stages[QUANTISED_BUFFER][warp];
        wait_for_stage(QUANTISED_BUFFER, parities);
        uint32_t scale = contains(wanted(step), token) ? scale_pair(from, KEY_WIDTH, token) : 0;
#pragma unroll 1
        for (int column = (is_producer ? 0 : WARP) + lane_index() - token; column < KEY_WIDTH;
             column += 2 * WARP)
            widen_token<true>(mla_memory().stages[stage][warp], from, KEY_WIDTH,
                              byte_format_of(kv.type), token, column, scale);
        fence_proxy_async();
        named_barrier_sync(VALUE_WARPGROUPS, VALUE_THREADS);
        if (is_producer && lane_index() == 0)
            mbarrier_arrive(shared_address(&mla_memory().full[stage]));
    }
};

/* A thread's part of the weighted sums of values. [4n + 2r + j] is for its query r and for its
 * warpgroup's column 8n + 2t + j. */
using value_sums = float[WARPGROUP_VALUES / 2];

LS_DEVICE float2 load_rescale(int stage) {
    return mla_memory().rescale[stage][threadIdx.x % WARPGROUP_THREADS / 4];
}

/* sums = factors * sums + weights * V, for a stage. `half` selects the warpgroup's columns. */
LS_DEVICE void accumulate_values(value_sums &sums, int stage, int half) {
    float2 factors = load_rescale(stage);
    if (any_lane(factors.x != 1 || factors.y != 1)) {
#pragma unroll
        for (int i = 0; i < WARPGROUP_VALUES / 2; i++)
            sums[i] *= i / 2 % 2 ? factors.y : factors.x;
    }
    uint64_t pages =
        wgmma_descriptor(shared_address(mla_memory().stages[stage]), HALF_TILE_BYTES, TILE_BYTES);
    pin_accumulators(sums);
    wgmma_fence();
#pragma unroll
    for (int page = 0; page < STEP_PAGES; page++)
        wgmma<true>(sums, pages + (page * PAGE_BYTES + WEIGHTS_OFFSET) / 16,
                    pages + (page * PAGE_BYTES + half * WEIGHTS_OFFSET / 2) / 16);
    wgmma_commit();
    wgmma_wait<0>();
    pin_accumulators(sums);
}

/* Multiplies the sums of the thread's query r by `factor`, and stores them from `first_column` on.
 * For a bf16 output, neighbouring threads trade pairs, so that four write a whole sector. */
LS_DEVICE void store_values(const value_sums &sums, int r, float factor, query_result result,
                            int first_column) {
    int t = lane_index() % 4;
    if (any_lane(result.output != nullptr)) {
#pragma unroll
        for (int tile = 0; tile < WARPGROUP_VALUES / TILE; tile++) {
            const float *sum = &sums[8 * tile + 2 * r];
            uint32_t left = pack_bf16(sum[0] * factor, sum[1] * factor);
            uint32_t right = pack_bf16(sum[4] * factor, sum[5] * factor);
            uint32_t traded = __shfl_xor_sync(ALL_LANES, t % 2 ? left : right, 1);
            if (result.output)
                *(uint2 *)(result.output + first_column + t % 2 * 8 + t / 2 * 4 + tile * TILE) =
                    t % 2 ? uint2{traded, right} : uint2{left, traded};
        }
    } else if (result.partial) {
#pragma unroll
        for (int n = 0; n < WARPGROUP_VALUES / 8; n++) {
            float *to = result.partial + first_column + 2 * t + 8 * n;
            *(float2 *)to = {sums[4 * n + 2 * r] * factor, sums[4 * n + 2 * r + 1] * factor};
        }
    }
}

/* Takes a run's steps from softmax weights to `sums`, and refills each stage once it is free. */
template <bool QUANTISED>
LS_DEVICE void accumulate_run(value_sums &sums, latent_loader<QUANTISED> &loader, int half) {
    constexpr int RING = STAGES<QUANTISED>;
#pragma unroll
    for (float &sum : sums)
        sum = 0;
    for (int step = 0; step < loader.steps; step++) {
        int stage = step % RING, page = loader.look_up(step + RING);
        named_barrier_sync(WEIGHTS_READY + stage, BLOCK_THREADS);
        accumulate_values(sums, stage, half);
        named_barrier_sync(VALUE_WARPGROUPS, VALUE_THREADS); /* both have read the stage */
        loader.fill_stage(step + RING, page);
    }
}

/* A value warpgroup's whole work, on half `half` of the columns. */
template <bool QUANTISED>
LS_DEVICE void value_warpgroup(const ls_batch &batch, const ls_attention &op,
                               const decode_plan &plan, int half, int warp) {
    mla_shared_memory &shared = mla_memory();
    latent_loader<QUANTISED> loader = {op.kv, (int)blockIdx.x / plan.jobs_per_group, warp,
                                       half == 0};
    for (int current = 0; warp_uniform(shared.runs[current].tile.first_row) != NO_ROW;
         current ^= 1) {
        const mla_run &run = shared.runs[current];
        loader.start_run(batch, run);
        /* All threads are now past the previous run, so the next can take its place. A warp that
         * copies nothing looks it up, while it would wait for the first weights. */
        if (half == 1 && warp == 0) {
            record_run(plan, run);
            advance_schedule(batch, op, plan, shared.schedule, current ^ 1);
        }
        value_sums sums;
        accumulate_run(sums, loader, half);
        /* Between these barriers, the score warpgroup stores the normalising factors. */
        named_barrier_sync(WHOLE_BLOCK, BLOCK_THREADS);
        named_barrier_sync(WHOLE_BLOCK, BLOCK_THREADS);
        float2 normalisers = load_rescale(0);
#pragma unroll
        for (int r = 0; r < 2; r++)
            store_values(sums, r, r ? normalisers.y : normalisers.x,
                         result_of(op, plan, run, thread_query(warp, r)), half * WARPGROUP_VALUES);
    }
}

#endif
