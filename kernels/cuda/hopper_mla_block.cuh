/* What the warpgroups of hopper_mla.cu have in common: the block's shape, its shared memory and
 * barriers, and where its results go. That file explains the terms. */
#ifndef LOCKSTEP_KERNELS_CUDA_HOPPER_MLA_BLOCK_CUH
#define LOCKSTEP_KERNELS_CUDA_HOPPER_MLA_BLOCK_CUH

#include "kernels/cuda/hopper_attention.cuh"
#include "kernels/cuda/hopper_mla_schedule.cuh"

constexpr int KEY_WIDTH = 576, VALUE_WIDTH = 512, KEY_TILES = KEY_WIDTH / TILE;
constexpr int PAGE_BYTES = KEY_TILES * TILE_BYTES;
constexpr int WEIGHTS_OFFSET = VALUE_WIDTH / TILE * TILE_BYTES; /* within a page */
constexpr int QUANTISED_PAGE_BYTES = quantised_keys_bytes(KEY_WIDTH);

constexpr int REGISTER_QUERY_TILES = 31; /* the other five are as many as fit in shared memory */
static_assert(WARPGROUP_QUERIES == LS_JOB_QUERIES, "a block takes a whole job");

constexpr int VALUE_THREADS = 2 * WARPGROUP_THREADS;
constexpr int BLOCK_THREADS = WARPGROUP_THREADS + VALUE_THREADS;
constexpr int WARPGROUP_VALUES = VALUE_WIDTH / 2; /* the columns of one value warpgroup */
constexpr int SCORE_REGISTERS = 184, VALUE_REGISTERS = 160;

constexpr int MAX_STAGES = 3;
template <bool QUANTISED>
constexpr int STAGES = QUANTISED ? MAX_STAGES - 1 : MAX_STAGES;
/* The stage into which 8-bit pages are copied, to be dequantised into the others. */
constexpr int QUANTISED_BUFFER = MAX_STAGES - 1;

/* The named barriers. WEIGHTS_READY is followed by one more for each further stage. */
enum { SCORE_WARPGROUP = 1, VALUE_WARPGROUPS, WHOLE_BLOCK, WEIGHTS_READY };

/* It takes all but about 120 of the bytes that a block may have. */
struct mla_shared_memory {
    char stages[MAX_STAGES][STEP_PAGES][PAGE_BYTES];
    char queries[KEY_TILES - REGISTER_QUERY_TILES][QUERY_TILE_BYTES];
    /* What the value warpgroups must multiply their sums by before a stage: one pair of factors for
     * each four threads, which have the same two queries. At the end of a run, stage 0's hold the
     * reciprocals of the softmax's sums instead. */
    float2 rescale[MAX_STAGES][WARPGROUP_THREADS / 4];
    uint64_t full[MAX_STAGES]; /* mbarriers, at which each producer warp arrives for its page */
    /* No warpgroup has registers to spare for these. The runs are the current one and the next. */
    mla_schedule schedule;
    mla_run runs[2];
};

LS_DEVICE mla_shared_memory &mla_memory() {
    return *(mla_shared_memory *)swizzled_shared_memory();
}

LS_DEVICE bool any_lane(bool condition) {
    return __ballot_sync(ALL_LANES, condition) != 0;
}

/* Stores the run that follows `schedule` in runs[index], and the schedule after it. A whole warp
 * calls it, and every lane stores the same values. With a branch for one lane, ptxas 13.0 takes the
 * caller's loops to be divergent, and moves wgmma's descriptors out of the uniform registers. */
LS_DEVICE void advance_schedule(const ls_batch &batch, const ls_attention &op,
                                const decode_plan &plan, mla_schedule schedule, int index) {
    mla_run run = next_run(batch, op, plan, schedule);
    __syncwarp();
    mla_memory().runs[index] = run;
    mla_memory().schedule = schedule;
}

/* Waits until a stage is full. Bit i of `parities` is the parity of stage i's current phase. */
LS_DEVICE void wait_for_stage(int stage, int &parities) {
    mbarrier_wait(shared_address(&mla_memory().full[stage]), parities >> stage & 1);
    parities ^= 1 << stage;
}

/* The row and head of the block's query i, and whether the tile has such a query. */
LS_DEVICE job_query block_query(const ls_attention &op, const decode_plan &plan,
                                const row_tile &tile, int i) {
    return query_of_job(plan, tile.first_row, tile.rows, query_heads_of_job(op, plan, blockIdx.x),
                        i);
}

/* Where a run's result for one of the block's queries goes. If the run has all of its tile's keys,
 * that is the `output`, and otherwise a `partial` result. Both are NULL for a missing query. */
struct query_result {
    ls_bf16 *output;
    float *partial;
};

LS_DEVICE query_result result_of(const ls_attention &op, const decode_plan &plan,
                                 const mla_run &run, int i) {
    job_query query = block_query(op, plan, run.tile, i);
    if (!query.present)
        return {};
    if (run.tile_splits == 1)
        return {ls_vector_at(op.output, query.row, query.head), nullptr};
    return {nullptr, run.starts_tile ? first_partial(op, plan, query.row, query.head, false)
                                     : later_partial(op, plan, merge_block_index(), i)};
}

/* The thread's query r among the block's. `warp` counts within the warpgroup. */
LS_DEVICE int thread_query(int warp, int r) {
    return TILE * warp + lane_index() / 4 + 8 * r;
}

#endif
