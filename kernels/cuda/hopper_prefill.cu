/* Prefill attention over a bf16 cache on Hopper's wgmma, in the manner of FlashAttention-3.
 *
 * Layout: each SM has one persistent block, which works through its share of the jobs that
 * prefill_plan.cuh describes. A job is 64 queries for each of the block's two consumer warpgroups
 * (three for the narrowest heads). One more warpgroup, the producer, fills a ring of stages with
 * bulk copies. A stage holds the eight pages of a step.
 *
 * The consumers use the tensor cores in rotation (ping-pong). One adds a step's values and computes
 * the next step's scores, even if that step is the next job's, while the others do their softmax.
 *
 * A head that is narrower than the compiled width costs arithmetic but no bandwidth. Its page is
 * copied as it is, so some of its values are read as more columns of the keys. Values are always
 * finite, and the queries are zero there. The output's surplus columns are not stored.
 *
 * Limited by: the tensor cores, at two FLOPs per query for each element of a visible key or
 * value. */
#include "kernels/cuda/hopper_attention.cuh"
#include "kernels/cuda/prefill_plan.cuh"

constexpr int STEP_PAGES = 8, STEP_KEYS = STEP_PAGES * LS_PAGE_TOKENS;
static_assert(SPLIT_UNIT_KEYS % STEP_KEYS == 0);
constexpr int COLUMN_BYTES = TILE_BYTES / TILE; /* one element of all a page's tokens */

/* A job, and what its steps need to know. A block lists its jobs in shared memory when it starts,
 * which keeps that arithmetic out of the producer's few registers and the consumers' time. */
struct listed_job {
    prefill_job job;
    int steps;      /* at least 1, even without keys; 0 ends the list */
    int stored_end; /* keys from here on may be unwritten, and their pages missing */
    range unmasked; /* the keys that all its queries see */
};

constexpr int MAX_BLOCK_JOBS = 63; /* in one launch */

template <int COMPILED_KEY_WIDTH, int COMPILED_VALUE_WIDTH>
struct block_shape {
    static constexpr int KEY_WIDTH = COMPILED_KEY_WIDTH, VALUE_WIDTH = COMPILED_VALUE_WIDTH;
    static constexpr int CONSUMERS = KEY_WIDTH == 64 ? 3 : 2;
    static constexpr int QUERIES = CONSUMERS * WARPGROUP_QUERIES;
    static constexpr int THREADS = (CONSUMERS + 1) * WARPGROUP_THREADS;
    static constexpr int CONSUMER_REGISTERS = CONSUMERS == 3 ? 160 : 232;
    static constexpr int PRODUCER_REGISTERS = CONSUMERS == 3 ? 32 : 40;

    /* A consumer reads two stages at once, and a third is loaded meanwhile. Where only two fit,
     * keys and values are separate rings, each with its own mbarriers. A stage's keys are then
     * replaced while its values are still in use. */
    static constexpr int STAGES = KEY_WIDTH > 128 ? 2 : 3, RINGS = STAGES == 2 ? 2 : 1;
    using position = ring_position<STAGES>;

    /* Shared memory holds the stages, the queries, the jobs and the mbarriers. */
    static constexpr int PAGE_BYTES = (KEY_WIDTH + VALUE_WIDTH) * COLUMN_BYTES;
    static constexpr int STAGE_BYTES = STEP_PAGES * PAGE_BYTES;
    static constexpr int QUERIES_OFFSET = STAGES * STAGE_BYTES;
    static constexpr int JOBS_OFFSET = QUERIES_OFFSET + QUERIES * KEY_WIDTH * sizeof(ls_bf16);
    static constexpr int RING_MBARRIERS_BYTES = STAGES * MBARRIER_BYTES;
    static constexpr int FULL_OFFSET = JOBS_OFFSET + (MAX_BLOCK_JOBS + 1) * sizeof(listed_job);
    static constexpr int EMPTY_OFFSET = FULL_OFFSET + RINGS * RING_MBARRIERS_BYTES;
    static constexpr int BYTES = EMPTY_OFFSET + RINGS * RING_MBARRIERS_BYTES;
    static_assert(BYTES <= 227 << 10, "sm_90's limit for a block");

    LS_DEVICE listed_job *jobs() { return (listed_job *)(swizzled_shared_memory() + JOBS_OFFSET); }
    LS_DEVICE uint32_t at(int offset) { return shared_address(swizzled_shared_memory()) + offset; }
    LS_DEVICE uint32_t stage(position place) { return at(place.stage * STAGE_BYTES); }
    /* A ring's mbarriers, on which the consumers wait for a stage and the producer for room. */
    LS_DEVICE uint32_t full(int ring) { return at(FULL_OFFSET + ring * RING_MBARRIERS_BYTES); }
    LS_DEVICE uint32_t empty(int ring) { return at(EMPTY_OFFSET + ring * RING_MBARRIERS_BYTES); }
};

/* The block's job in one round of a launch that covers `job_indices` of the plan. Jobs come longest
 * first, and go to the blocks forwards and backwards in alternate rounds, to even out the work. */
LS_DEVICE listed_job list_job(const ls_batch &batch, const ls_attention &op,
                              const prefill_plan &plan, range job_indices, int round) {
    int index = job_indices.first + round * gridDim.x +
                (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (index >= job_indices.end)
        return {};
    prefill_job job = find_job(batch, op, plan, index);
    job_queries queries = {op, plan, job};
    int steps = covering_pieces(job.keys, STEP_KEYS);
    return {job,
            LS_MAX(steps, 1),
            steps ? keys_of_rows(batch, op, plan.sections[job.section]).end : 0,
            {queries.keys(batch, plan.block_queries - 1).first, queries.keys(batch, 0).end}};
}

/* Starts copying `bytes` of a page with one warp, and arrives at `full`. Only its first `tokens`
 * tokens have been written. The others become zeros, since a weight of 0 times NaN would be NaN. */
LS_DEVICE void load_page(uint32_t to, const char *from, int bytes, int tokens, uint32_t full) {
    if (tokens < LS_PAGE_TOKENS) {
#pragma unroll 1
        for (int at = lane_index() * LANE_COPY_BYTES; at < bytes; at += TILE_BYTES)
            copy_async(to + at, from + at, lane_index() / 2 < tokens);
        wait_for_all_copies();
        fence_proxy_async();
        __syncwarp();
        if (lane_index() == 0)
            mbarrier_arrive(full);
    } else if (lane_index() == 0) {
        mbarrier_arrive_expecting(full, bytes);
        copy_bulk(to, from, bytes, full);
    }
}

/* The producer's loop. A bulk copy is slow to issue, so its four warps share a step's pages. With
 * two rings, two warps copy the keys and two the values. */
template <typename Shape>
LS_DEVICE void produce(const ls_batch &batch, const ls_attention &op, const prefill_plan &plan,
                       int warp) {
    constexpr int RING_WARPS = WARPGROUP_WARPS / Shape::RINGS, WARP_PAGES = STEP_PAGES / RING_WARPS;
    int ring = Shape::RINGS == 1 ? 0 : warp / RING_WARPS,
        first_page = warp % RING_WARPS * WARP_PAGES;
    int keys_bytes = op.kv.key_width * COLUMN_BYTES,
        values_bytes = op.kv.value_width * COLUMN_BYTES;
    int offset = ring * keys_bytes;
    int bytes = Shape::RINGS == 1 ? keys_bytes + values_bytes : ring ? values_bytes : keys_bytes;
    typename Shape::position place = {0, 1};
    for (const listed_job *now = Shape::jobs(); now->steps; now++) {
        const int32_t *table = batch.page_table + plan.sections[now->job.section].table_offset;
        const char *cache = ls_head_page_at(op.kv, now->job.kv_head, 0) + offset;
        int key = page_first_key(now->job.keys.first) + first_page * LS_PAGE_TOKENS;
        int stored_end = now->stored_end;
        for (int steps = now->steps; steps > 0; steps--, key += STEP_KEYS, place = place.next()) {
            int pages[WARP_PAGES];
#pragma unroll
            for (int i = 0; i < WARP_PAGES; i++)
                pages[i] = key + i * LS_PAGE_TOKENS < stored_end
                               ? table[(unsigned)key / LS_PAGE_TOKENS + i]
                               : 0;
            place.wait(Shape::empty(ring));
#pragma unroll
            for (int i = 0; i < WARP_PAGES; i++)
                load_page(Shape::stage(place) + (first_page + i) * Shape::PAGE_BYTES + offset,
                          cache + pages[i] * op.kv.page_stride_bytes, bytes,
                          stored_end - key - i * LS_PAGE_TOKENS, place.mbarrier(Shape::full(ring)));
        }
    }
}

/* Writes the result of the lane's row r. For bf16, neighbouring lanes exchange pairs, so that a
 * store fills whole sectors. */
template <typename Softmax>
LS_DEVICE void store_row(const Softmax &state, int r, const ls_attention &op, query_output output) {
    int width = output.vector ? op.kv.value_width : 0, t = lane_index() % 4;
    auto store_partial = [&](int tile, float2 left, float2 right) {
        if (tile * TILE < width) {
            output.store(tile * TILE + 2 * t, left);
            output.store(tile * TILE + 2 * t + 8, right);
        }
    };
    auto store_bf16 = [&](int tile, float2 left_pair, float2 right_pair) {
        uint32_t left = pack_bf16(left_pair.x, left_pair.y);
        uint32_t right = pack_bf16(right_pair.x, right_pair.y);
        uint32_t received = shuffle_xor(t % 2 ? left : right, 1);
        if (tile * TILE < width)
            *(uint2 *)((ls_bf16 *)output.vector + tile * TILE + t % 2 * 8 + t / 2 * 4) =
                t % 2 ? uint2{received, right} : uint2{left, received};
    };
    float log2_sum =
        output.is_partial ? state.finish(r, store_partial) : state.finish(r, store_bf16);
    if (width && t == 0)
        output.store_log2_sum(op, log2_sum);
}

/* One warp of a consumer warpgroup. */
template <typename Shape>
struct consumer_warp {
    using softmax_state = lazy_softmax<Shape::VALUE_WIDTH, STEP_PAGES>;
    static constexpr int KEY_RING = 0, VALUE_RING = Shape::RINGS - 1;

    const ls_batch &batch;
    const ls_attention &op;
    const prefill_plan &plan;
    int warp, warpgroup = warp / WARPGROUP_WARPS;
    typename Shape::position place = {0, 0}; /* of the step that `scores` belongs to */
    float scores[2][4 * STEP_PAGES] = {};

    /* Named barrier 1 + w admits warpgroup w to the tensor cores, once its predecessor has arrived
     * there. The barriers after those are for each warpgroup alone. */
    __device__ __forceinline__ void acquire_tensor_cores() const {
        named_barrier_sync(1 + warpgroup, 2 * WARPGROUP_THREADS);
    }
    __device__ __forceinline__ void release_tensor_cores() const {
        named_barrier_arrive(1 + (warpgroup + 1) % Shape::CONSUMERS, 2 * WARPGROUP_THREADS);
    }
    __device__ __forceinline__ void sync_warpgroup() const {
        named_barrier_sync(1 + Shape::CONSUMERS + warpgroup, WARPGROUP_THREADS);
    }

    /* The queries stay in shared memory. ptxas 13.0.88 has been seen to overwrite registers that a
     * loop kept as wgmma's A operand. */
    __device__ __forceinline__ uint32_t shared_queries() const {
        return Shape::at(Shape::QUERIES_OFFSET) +
               warpgroup * (Shape::KEY_WIDTH / TILE * QUERY_TILE_BYTES);
    }

    /* Where this lane copies a job's queries from, as an index of 16-byte pieces. Lanes 2i and
     * 2i + 1 copy the warp's query i. The index is forced into one register, or the compiler keeps
     * an address for every tile throughout the main loop, and spills. */
    __device__ __forceinline__ int query_source(const prefill_job &job) const {
        const ls_bf16 *query = job_queries{op, plan, job}.vector(TILE * warp + lane_index() / 2);
        return force_into_register((const uint4 *)query - (const uint4 *)op.queries.data +
                                   lane_index() % 2);
    }

    /* Starts copying the warp's 16 queries, padded with zeros to the compiled width. */
    __device__ __forceinline__ void fetch_queries(int source) const {
        const ls_bf16 *from = (const ls_bf16 *)((const uint4 *)op.queries.data + source);
        uint32_t to =
            shared_queries() +
            tiled_offset(warp % WARPGROUP_WARPS * TILE + lane_index() / 2, lane_index() % 2 * 8);
#pragma unroll
        for (int tile = 0; tile < Shape::KEY_WIDTH / TILE; tile++)
            copy_async(to + tile * QUERY_TILE_BYTES, from + tile * TILE,
                       tile * TILE < op.kv.key_width);
    }

    LS_DEVICE void wait_for_queries() {
        wait_for_all_copies();
        fence_proxy_async();
    }

    /* Tells the producer that this warp has finished with a stage of a ring. */
    LS_DEVICE void release_stage(int ring, typename Shape::position stage) {
        if (lane_index() == 0)
            mbarrier_arrive(stage.mbarrier(Shape::empty(ring)));
    }

    /* Computes the scores of the step at `scored`. The same group of wgmma first multiplies the
     * previous step's weights by its values, which start_value_product() queues. */
    template <typename Start>
    __device__ __forceinline__ void use_tensor_cores(typename Shape::position scored,
                                                     Start start_value_product) {
        acquire_tensor_cores();
        wgmma_fence();
        start_value_product();
        start_scores<Shape::KEY_WIDTH, Shape::PAGE_BYTES>(scores, shared_queries(),
                                                          Shape::stage(scored));
        wgmma_commit();
        release_tensor_cores();
        wgmma_wait<0>();
        pin_accumulators(scores);
    }

    /* Applies any soft cap, which includes the scale, and then hides the keys outside seen[r] from
     * the lane's row r. The step starts at `key`. */
    __device__ __forceinline__ void cap_and_mask(int key, range unmasked, const range (&seen)[2]) {
        if (op.cap != 0)
            scale_scores(op, [&](auto capped) {
#pragma unroll
                for (int i = 0; i < 8 * STEP_PAGES; i++)
                    scores[i % 2][i / 2] = capped(scores[i % 2][i / 2]);
            });
        int lane_key = key + lane_index() % 4 * 2;
        if (key + STEP_KEYS > unmasked.end)
            mask_scores(scores, [&](int r, int i) { return i >= seen[r].end - lane_key; });
        if (key < unmasked.first)
            mask_scores(scores, [&](int r, int i) { return i < seen[r].first - lane_key; });
    }

    /* The main loop, over a job's steps. It starts with the scores of the job's first step, and
     * ends with those of the next job's first step. */
    __device__ __forceinline__ void attend(softmax_state &state, const listed_job &now,
                                           const listed_job &next) {
        job_queries queries = {op, plan, now.job};
        int query = TILE * warp + lane_index() / 4;
        range seen[2] = {queries.keys(batch, query), queries.keys(batch, query + 8)};
        range unmasked = now.unmasked;
        int steps = now.steps, first_key = page_first_key(now.job.keys.first);
        bool has_next_job = next.steps > 0;
        int next_queries = query_source(next.job);
        float scale = op.cap != 0 ? 1 : op.scale * LOG2_E;
        for (int step = 0; step < steps; step++) {
            bool is_last = step == steps - 1, changes_job = is_last && has_next_job;
            /* After the block's very last step there is nothing to score. Scoring that step again
             * keeps a branch out of the products. */
            bool has_next_step = !is_last || has_next_job;
            typename Shape::position ahead = has_next_step ? place.next() : place;
            if (changes_job) {
                sync_warpgroup(); /* all four warps have finished with the old queries */
                fetch_queries(next_queries);
            }
            cap_and_mask(first_key + step * STEP_KEYS, unmasked, seen);
            uint4 weights[STEP_PAGES];
            state.add_step(weights, scores, scale, step == 0);
            if (changes_job)
                wait_for_queries();
            if (Shape::RINGS == 2)
                place.wait(Shape::full(VALUE_RING));
            ahead.wait(Shape::full(KEY_RING));
            pin_accumulators(state.output);
            use_tensor_cores(ahead, [&] {
                start_adding_values<Shape::PAGE_BYTES>(
                    state.output, weights, Shape::stage(place) + op.kv.key_width * COLUMN_BYTES);
            });
            pin_accumulators(state.output);
            release_stage(VALUE_RING, place);
            if (Shape::RINGS == 2 && has_next_step)
                release_stage(KEY_RING, ahead);
            place = ahead;
        }
    }

    /* Runs all the block's jobs. */
    __device__ __forceinline__ void run() {
        const listed_job *now = Shape::jobs();
        if (warpgroup == Shape::CONSUMERS - 1)
            release_tensor_cores(); /* lets the first warpgroup begin */
        fetch_queries(query_source(now->job));
        wait_for_queries();
        place.wait(Shape::full(KEY_RING));
        use_tensor_cores(place, [] {});
        if (Shape::RINGS == 2)
            release_stage(KEY_RING, place);
        for (; now->steps; now++) {
            softmax_state state;
            job_queries{op, plan, now->job}.start_with_sinks<2>(state, TILE * warp);
            attend(state, now[0], now[1]);
            prefill_job job = now->job; /* a copy, which the stores cannot alias */
            job_queries queries = {op, plan, job};
#pragma unroll
            for (int r = 0; r < 2; r++)
                store_row(state, r, op, queries.output(TILE * warp + lane_index() / 4 + 8 * r));
        }
        if (warpgroup == 0)
            acquire_tensor_cores(); /* leaves no arrival pending at the barrier */
    }
};

/* Runs the plan's `jobs`, of which every block must get at least one. */
template <typename Shape>
static __global__ void __launch_bounds__(Shape::THREADS, 1)
    hopper_prefill(ls_batch batch, ls_attention op, const __grid_constant__ prefill_plan plan,
                   range jobs) {
    launch_dependents();
    if (threadIdx.x <= MAX_BLOCK_JOBS)
        Shape::jobs()[threadIdx.x] = list_job(batch, op, plan, jobs, threadIdx.x);
    if (threadIdx.x < Shape::RINGS * Shape::STAGES) {
        mbarrier_init(Shape::full(0) + MBARRIER_BYTES * threadIdx.x, STEP_PAGES);
        mbarrier_init(Shape::empty(0) + MBARRIER_BYTES * threadIdx.x,
                      Shape::CONSUMERS * WARPGROUP_WARPS);
        fence_proxy_async();
    }
    __syncthreads();
    wait_for_previous_kernel();
    /* The shuffle tells the compiler that wgmma's descriptors are the same for a whole warp. */
    int warp = __shfl_sync(ALL_LANES, warp_index(), 0);
    if (warp / WARPGROUP_WARPS == Shape::CONSUMERS) {
        decrease_registers<Shape::PRODUCER_REGISTERS>();
        produce<Shape>(batch, op, plan, warp % WARPGROUP_WARPS);
    } else {
        increase_registers<Shape::CONSUMER_REGISTERS>();
        consumer_warp<Shape>{batch, op, plan, warp}.run();
    }
}

template <typename Shape>
static void launch_jobs(ls_cuda *cuda, const ls_batch &batch, const ls_attention &op,
                        const prefill_plan &plan) {
    int launch_limit = MAX_BLOCK_JOBS * cuda->sm_count;
    for (int first = 0; first < plan.job_count; first += launch_limit) {
        int count = LS_MIN(plan.job_count - first, launch_limit);
        launch(cuda, {LS_MIN(count, cuda->sm_count), Shape::THREADS, Shape::BYTES},
               hopper_prefill<Shape>, batch, op, plan, range{first, first + count});
    }
}

/* Whether a kernel can run heads of these widths. Every column that it reads as a key must have
 * been copied along with the keys. */
template <typename Shape>
static bool suits(const ls_kv &kv) {
    int copied_width = kv.key_width + (Shape::RINGS == 1 ? kv.value_width : 0);
    return kv.key_width <= Shape::KEY_WIDTH && kv.value_width <= Shape::VALUE_WIDTH &&
           copied_width >= Shape::KEY_WIDTH;
}

/* The kernel of the first of the shapes that suits the cache. */
template <typename Shape, typename... Others>
static prefill_kernel first_that_suits(const ls_kv &kv) {
    if (suits<Shape>(kv))
        return {Shape::QUERIES, 1, launch_jobs<Shape>};
    if constexpr (sizeof...(Others) > 0)
        return first_that_suits<Others...>(kv);
    return {};
}

prefill_kernel ls_cuda_hopper_prefill_kernel(const ls_attention &op) {
    /* Scores are masked before they are scaled, so the scale has to be positive. */
    if (op.kv.latent || !(op.scale > 0))
        return {};
    return first_that_suits<block_shape<64, 64>, block_shape<128, 128>, block_shape<192, 128>>(
        op.kv);
}
