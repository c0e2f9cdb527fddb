/* Attention for prefill chunks on mma.sync, in the manner of FlashAttention.
 *
 * Layout: a block takes one job (see prefill_plan.cuh) of 128 queries, or 64 for the widest heads,
 * and streams the pages that they see. A warp has two tiles of queries, so that each key and value
 * that it loads from shared memory feeds four MMAs.
 *
 * A tile is 16 queries or keys by 16 elements. A stage is the two or four pages that a block loads
 * at a time. To widen is to convert 8-bit elements to bf16. Wide heads have more than 256 elements.
 *
 * Shared memory holds two stages of bf16 pages, then the queries. Every warp reads every page, so
 * 8-bit pages are widened once per block, from the second stage into the first.
 *
 * A job of latent or wide heads has 32 queries; attention_wide.cuh has their inner loop.
 *
 * Limited by: the tensor cores, at two FLOPs per query for each element of a visible key or
 * value. */
#include "kernels/cuda/attention_wide.cuh"
#include "kernels/cuda/prefill_plan.cuh"

constexpr int STEP_PAGES = 2, STEP_KEYS = STEP_PAGES * LS_PAGE_TOKENS;

template <typename Page>
struct prefill_shape {
    using compute_page = bf16_page<Page::WIDTH, Page::VALUE_WIDTH>;
    /* A warp takes as many tiles of queries as fit its registers. */
    static constexpr int QUERY_TILES = Page::VALUE_WIDTH > 128 ? 1 : 2;
    static constexpr int WARP_QUERIES = QUERY_TILES * TILE, BLOCK_QUERIES = WARPS * WARP_QUERIES;
    static constexpr int WARP_BYTES = QUERY_TILES * stage_shape<Page::WIDTH>::HEAD_BYTES;
    static constexpr int STAGE_BYTES = stage_shape<Page::WIDTH>::PAGES * compute_page::BYTES;
    static constexpr int SHARED_BYTES = 2 * STAGE_BYTES + WARPS * WARP_BYTES;
};

/* MLA's keys and values, expanded for each head. */
using expanded_mla_page = bf16_page<192, 128>;

constexpr int BLOCKS_PER_SM = 2, WIDE_BLOCK_QUERIES = MAX_WARP_GROUPS * TILE;

/* Starts streaming a job's pages. `warp_page` is the page of a stage that this warp copies. */
LS_DEVICE page_stream open_job(const ls_batch &batch, const prefill_plan &plan,
                               const prefill_job &job, int warp_page) {
    return open_page_stream(batch.page_table + plan.sections[job.section].table_offset, job.kv_head,
                            job.keys, warp_page);
}

/* Calls visit(bf16 pages, first key) for each stage, while the next stage is being copied.
 * `arriving` is the offset of the buffer that receives the copies. bf16 stages alternate between
 * the two buffers; 8-bit stages always arrive in the second. */
template <typename Page, typename Visit>
LS_DEVICE void for_each_stage(page_stream stream, const ls_kv &kv, Visit visit) {
    constexpr int WIDTH = Page::WIDTH, STAGE_BYTES = prefill_shape<Page>::STAGE_BYTES;
    int arriving = STAGE_BYTES;
    fetch_stage<Page>(shared_memory() + arriving, stream, kv);
    for (int key = page_first_key(stream.keys.first); key < stream.keys.end;
         key += stage_shape<WIDTH>::KEYS) {
        wait_for_copies<0>();
        __syncthreads();
        if constexpr (Page::QUANTISED) {
            widen_stage<WIDTH>(shared_memory(), shared_memory() + arriving, kv.type, stream.keys,
                               key);
            __syncthreads();
        } else {
            arriving ^= STAGE_BYTES;
        }
        fetch_stage<Page>(shared_memory() + arriving, stream, kv);
        visit(shared_memory() + (arriving ^ STAGE_BYTES), key);
    }
    wait_for_copies<0>(); /* a block without keys has not yet waited for its queries */
}

/* Writes the warp's outputs. Lane i passes the output of the warp's query i. */
template <int WIDTH, int QUERY_TILES>
LS_DEVICE void store_rows(const softmax<WIDTH, QUERY_TILES> &state, const ls_attention &op,
                          query_output lane_output) {
#pragma unroll
    for (int r = 0; r < 2 * QUERY_TILES; r++) {
        query_output output = lane_output;
        output.vector =
            (char *)__shfl_sync(ALL_LANES, (uintptr_t)lane_output.vector, 8 * r + lane_index() / 4);
        int width = output.vector ? op.kv.value_width : 0;
        float log2_sum = state.finish(r, [&](int column, float2 pair) {
            if (column < width)
                output.store(column, pair);
        });
        if (width && lane_index() % 4 == 0)
            output.store_log2_sum(op, log2_sum);
    }
}

/* The prefill attention kernel for all but latent and wide heads. `Page` is the format of a page in
 * shared memory. A warp attends to STEP_PAGES pages at a time, and skips those that none of its
 * queries sees. */
template <typename Page>
static __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    prefill(ls_batch batch, ls_attention op, const __grid_constant__ prefill_plan plan) {
    constexpr int WIDTH = Page::WIDTH;
    using Stage = stage_shape<WIDTH>;
    using Prefill = prefill_shape<Page>;
    launch_dependents();
    prefill_job job = find_job(batch, op, plan, blockIdx.x);
    job_queries list = {op, plan, job};
    page_stream stream = open_job(batch, plan, job, Stage::warp_page());
    wait_for_previous_kernel();
    int first_query = warp_index() * Prefill::WARP_QUERIES;
    char *queries = shared_memory() + 2 * Prefill::STAGE_BYTES + warp_index() * Prefill::WARP_BYTES;
    for (int m = 0; m < Prefill::QUERY_TILES; m++) {
        int query = first_query + m * TILE + lane_index() / 2;
        fetch_queries<WIDTH>(queries + m * Stage::HEAD_BYTES, op, list.batch_row(query),
                             list.head(query), list.has(query));
    }

    /* Lane i holds the output and the key range of the warp's query i, which saves registers and
     * divisions. */
    int lane_query = first_query + lane_index() % Prefill::WARP_QUERIES;
    query_output lane_output = list.output(lane_query);
    range lane_keys = list.has(first_query) ? list.keys(batch, lane_query) : range{};

    softmax<Page::VALUE_WIDTH, Prefill::QUERY_TILES> state;
    list.start_with_sinks<2 * Prefill::QUERY_TILES>(state, first_query);
    for_each_stage<Page>(stream, op.kv, [&](const char *pages, int key) {
#pragma unroll 1
        for (int page = 0; page < Stage::PAGES; page += STEP_PAGES, key += STEP_KEYS) {
            constexpr int PAGE_BYTES = Prefill::compute_page::BYTES;
            typename Prefill::compute_page step[STEP_PAGES] = {{pages + page * PAGE_BYTES},
                                                               {pages + (page + 1) * PAGE_BYTES}};
            state.attend_if_visible(op, queries, step, key, lane_keys);
        }
    });
    store_rows(state, op, lane_output);
}

/* The prefill attention kernel for latent and wide heads. Each group of four warps takes 16
 * queries, and a lane has results for two of them (r). */
static __global__ void __launch_bounds__(MAX_WIDE_THREADS)
    prefill_wide(ls_batch batch, ls_attention op, const __grid_constant__ prefill_plan plan,
                 wide_plan wide) {
    launch_dependents();
    prefill_job job = find_job(batch, op, plan, blockIdx.x);
    job_queries list = {op, plan, job};
    wait_for_previous_kernel();
    int first_query = warp_group_index() * TILE;
    wide_attention warp;
    list.start_with_sinks<2>(warp, first_query);
    warp.attend(
        op, wide, open_job(batch, plan, job, 0),
        [&](int i) { return list.vector(first_query + i); },
        keys_by_lane(list.keys(batch, first_query + lane_index() % TILE)));
#pragma unroll
    for (int r = 0; r < 2; r++) {
        query_output output = list.output(first_query + 8 * r + lane_index() / 4);
        float log2_sum = warp.finish(op.kv, r, [&](int column, float2 pair) {
            if (output.vector)
                output.store(column, pair);
        });
        if (output.vector && warp.lane_stores_log_sum_exp())
            output.store_log2_sum(op, log2_sum);
    }
}

template <typename Page>
static void launch_prefill(ls_cuda *cuda, const ls_batch &batch, const ls_attention &op,
                           const prefill_plan &plan) {
    launch(cuda, {plan.job_count, THREADS, prefill_shape<Page>::SHARED_BYTES}, prefill<Page>, batch,
           op, plan);
}

template <typename Page>
static prefill_kernel kernel_for(const ls_cuda *cuda) {
    using Prefill = prefill_shape<Page>;
    int fitting = cuda->sm_shared_bytes / (Prefill::SHARED_BYTES + cuda->reserved_shared_bytes);
    return {Prefill::BLOCK_QUERIES, LS_MIN(fitting, BLOCKS_PER_SM), launch_prefill<Page>};
}

static void launch_wide(ls_cuda *cuda, const ls_batch &batch, const ls_attention &op,
                        const prefill_plan &plan) {
    wide_plan wide = plan_wide(cuda, op.kv, WIDE_BLOCK_QUERIES);
    launch(cuda, {plan.job_count, MAX_WIDE_THREADS, wide.shared_bytes}, prefill_wide, batch, op,
           plan, wide);
}

/* Whether to use the kernel for keys of up to 192 elements and values of up to 128, which is the
 * shape of MLA's heads once they have been expanded from the latent. */
static bool suits_expanded_mla_page(const ls_kv &kv) {
    return kv.type == LS_KV_BF16 && kv.key_width > expanded_mla_page::VALUE_WIDTH &&
           kv.key_width <= expanded_mla_page::WIDTH &&
           kv.value_width <= expanded_mla_page::VALUE_WIDTH;
}

prefill_kernel ls_cuda_mma_prefill_kernel(const ls_cuda *cuda, const ls_kv &kv) {
    if (is_wide_or_latent(kv))
        return {WIDE_BLOCK_QUERIES, 1, launch_wide};
    if (suits_expanded_mla_page(kv))
        return kernel_for<expanded_mla_page>(cuda);
    return DISPATCH_PAGE_FORMAT(kernel_for, kv)(cuda);
}
