/* Attention on a deterministic device, where decode and prefill run the same kernel.
 *
 * A query's arithmetic follows from its own position alone. Its keys are split at the multiples of
 * SPLIT_KEYS. Each split has an online softmax of its own, whose steps also start at fixed
 * positions, and the splits are merged from first to last. A masked key has a weight of exactly 0,
 * and an unchanged maximum rescales by exactly 1. So the steps and splits that a query only takes
 * for the sake of its neighbours change none of its bits.
 *
 * Some splits are merged in registers and others by a second kernel. This file is compiled without
 * the contraction of a * b + c, so that both round alike.
 *
 * Layout: attention_deterministic.cuh explains jobs and runs. A warp has 16 queries, and at most
 * 128 columns of their values, twice: for the current split and for the merged ones. So two warps
 * share the queries of heads wider than that. attention_wide.cuh has the inner loop of latents and
 * of heads wider than 256. An 8-bit page is widened to bf16 in shared memory.
 *
 * Limited by: in decode, bandwidth, or with short contexts the one warp that takes a job's split.
 * In prefill, by reading each key and value from shared memory for every 16 queries. */
#include "kernels/cuda/attention_deterministic.cuh"
#include "kernels/cuda/attention_wide.cuh"

constexpr int STEP_PAGES = 2, STEP_KEYS = STEP_PAGES * LS_PAGE_TOKENS;
constexpr int MAX_WARP_COLUMNS = 128, MERGE_THREADS = 128, MERGE_LOADS = 16;

/* Adds any sink to a query's merged splits, and normalises them. Adding 0 turns -0 into 0, as an
 * empty split would have. */
LS_DEVICE partial_attention final_result(const ls_attention &op, int head,
                                         partial_attention merged) {
    partial_attention result = normalise_partial(with_sink(op, head, merged));
    float4 values = result.values;
    result.values = {values.x + 0, values.y + 0, values.z + 0, values.w + 0};
    return result;
}

/* A lane's part of a run's merged splits, for the warp's 16 queries and COLUMNS value columns. As
 * in `softmax`, its row r is query 8r + lane / 4. */
template <int COLUMNS>
class merged_splits {
    static constexpr int TILES = COLUMNS / TILE;
    int first_query, first_column;
    /* Of each tile of columns, the lane has 2t, 2t + 1, 2t + 8 and 2t + 9, where t = lane % 4. */
    float4 values[2][TILES] = {};
    float max_score[2] = {NO_MAX_SCORE, NO_MAX_SCORE}, sum[2] = {};

  public:
    __device__ __forceinline__ merged_splits(int warp_query, int warp_column)
        : first_query(warp_query), first_column(warp_column) {}

    /* Follows each step, which ends before key `end`. If a split ends there too, it merges and
     * empties `split`, and stores what the run has to store. */
    __device__ __forceinline__ void end_step(const ls_attention &op, const deterministic_plan &plan,
                                             const attention_run &run, softmax<COLUMNS, 1> &split,
                                             int end) {
        bool ends_run = end >= run.keys.end;
        if (first_query >= run.job.queries || (end % SPLIT_KEYS != 0 && !ends_run))
            return;
        merge(split);
        split = {};
        if (run.starts_job && !ends_run)
            return;
        int index = run.starts_job ? 0 : (end - 1) / SPLIT_KEYS - run.keys.first / SPLIT_KEYS;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            int query = first_query + 8 * r + lane_index() / 4;
            if (query < run.job.queries && run.is_whole_job)
                store_output(op, r, run.job.head(query), run.job.vector(op.output, query));
            else if (query < run.job.queries)
                store_partial(op, r, partial_at(op, plan, run.first_partial + index, query));
        }
        *this = {first_query, first_column};
    }

  private:
    __device__ __forceinline__ partial_attention quad(int r, int tile) const {
        return {values[r][tile], max_score[r], sum[r]};
    }

    __device__ __forceinline__ void merge(const softmax<COLUMNS, 1> &split) {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            partial_attention later = {{}, split.max_score[r], sum_lanes(split.sum[r], 4)}, both;
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                const float *left = split.values[0][2 * tile],
                            *right = split.values[0][2 * tile + 1];
                later.values = {left[2 * r], left[2 * r + 1], right[2 * r], right[2 * r + 1]};
                both = combine_partials(quad(r, tile), later);
                values[r][tile] = both.values;
            }
            max_score[r] = both.max_score;
            sum[r] = both.sum;
        }
    }

    /* Calls visit(tile, the lane's first column in it) for the tiles within the head. */
    template <typename Visit>
    __device__ __forceinline__ void for_each_tile(const ls_attention &op, Visit visit) const {
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
            if (first_column + tile * TILE < op.kv.value_width)
                visit(tile, first_column + tile * TILE + lane_index() % 4 * 2);
    }

    __device__ __forceinline__ void store_output(const ls_attention &op, int r, int head,
                                                 ls_bf16 *output) const {
        for_each_tile(op, [&](int tile, int column) {
            partial_attention result = final_result(op, head, quad(r, tile));
            uint2 pairs = pack_bf16x4(result.values);
            *(uint32_t *)(output + column) = pairs.x;
            *(uint32_t *)(output + column + 8) = pairs.y;
            if (tile == 0 && column == 0)
                store_log_sum_exp(op, output, result.max_score);
        });
    }

    __device__ __forceinline__ void store_partial(const ls_attention &op, int r,
                                                  float *partial) const {
        for_each_tile(op, [&](int tile, int column) {
            *(float2 *)(partial + column) = {values[r][tile].x, values[r][tile].y};
            *(float2 *)(partial + column + 8) = {values[r][tile].z, values[r][tile].w};
            if (tile == 0 && column == 0)
                *(float2 *)(partial + op.kv.value_width) = {max_score[r], sum[r]};
        });
    }
};

/* Shared memory holds two stages of bf16 pages, then the queries. */
template <int HEAD_WIDTH>
struct narrow_shape : stage_shape<HEAD_WIDTH> {
    static constexpr int WIDTH = HEAD_WIDTH, WARP_COLUMNS = LS_MIN(WIDTH, MAX_WARP_COLUMNS);
    static constexpr int QUERY_TILES = WARPS * WARP_COLUMNS / WIDTH;
    static constexpr int STAGE_BYTES = narrow_shape::PAGES * bf16_page<WIDTH>::BYTES;
    static constexpr int SHARED_BYTES = 2 * STAGE_BYTES + QUERY_TILES * narrow_shape::HEAD_BYTES;
    static constexpr int BLOCKS_PER_SM = WIDTH < MAX_WARP_COLUMNS ? 3 : 2;
};

/* A bf16 page, of whose values a warp reads those from `first_tile` on. */
template <int WIDTH>
struct warp_page : bf16_page<WIDTH> {
    int first_tile;

    __device__ __forceinline__ uint4 values(const ls_kv &kv, int tile) const {
        return bf16_page<WIDTH>::values(kv, first_tile + tile);
    }
};

/* Calls visit(bf16 pages, first key) for each of a run's steps, while the next stage is being
 * copied. bf16 stages alternate between the two buffers. 8-bit stages arrive in the second, and are
 * widened into the first. */
template <typename Shape, typename Visit>
LS_DEVICE void for_each_step(const ls_kv &kv, const attention_run &run, Visit visit) {
    int first_key = run.keys.first & -STEP_KEYS, arriving = Shape::STAGE_BYTES;
    page_stream stream = open_page_stream(run.page_table, run.kv_head, {first_key, run.keys.end},
                                          Shape::warp_page());
    stream.keys = run.keys;
    /* The first step's first page may lie before the window, and be missing. Any other will do. */
    if (stream.next_key + LS_PAGE_TOKENS <= run.keys.first)
        stream.next_page = run.page_table[run.keys.first / LS_PAGE_TOKENS];
    auto fetch = [&] {
        if (kv.type == LS_KV_BF16)
            fetch_stage<bf16_page<Shape::WIDTH>>(shared_memory() + arriving, stream, kv);
        else
            fetch_stage<quantised_page<Shape::WIDTH>>(shared_memory() + arriving, stream, kv);
    };
    fetch();
#pragma unroll 1
    for (int key = first_key; key < run.keys.end; key += STEP_KEYS) {
        int page = (unsigned)(key - first_key) % Shape::KEYS / LS_PAGE_TOKENS;
        if (page == 0) {
            wait_for_copies<0>();
            __syncthreads();
            if (kv.type == LS_KV_BF16) {
                arriving ^= Shape::STAGE_BYTES;
            } else {
                widen_stage<Shape::WIDTH>(shared_memory(), shared_memory() + arriving, kv.type,
                                          run.keys, key);
                __syncthreads();
            }
            fetch();
        }
        const char *stage = shared_memory() + (arriving ^ Shape::STAGE_BYTES);
        visit(stage + page * bf16_page<Shape::WIDTH>::BYTES, key);
    }
}

/* The kernel for all but latent and wide heads. */
template <typename Shape>
static __global__ void __launch_bounds__(THREADS, Shape::BLOCKS_PER_SM)
    attend_in_order(ls_batch batch, ls_attention op, deterministic_plan plan) {
    constexpr int WIDTH = Shape::WIDTH, COLUMNS = Shape::WARP_COLUMNS;
    for_each_run(batch, op, plan, [&](const attention_run &run) {
        const attention_job &job = run.job;
        int query_tile = warp_index() / (WIDTH / COLUMNS), first_query = query_tile * TILE;
        int first_column = warp_index() % (WIDTH / COLUMNS) * COLUMNS;
        bool has_queries = first_query < job.queries;
        char *queries = shared_memory() + 2 * Shape::STAGE_BYTES + query_tile * Shape::HEAD_BYTES;
        int query = first_query + lane_index() / 2;
        if (has_queries && first_column == 0)
            fetch_queries<WIDTH>(queries, op, job.first_row + job.token(query), job.head(query),
                                 query < job.queries);
        range lane_keys =
            has_queries ? job.keys(batch, op, first_query + lane_index() % TILE) : range{};

        softmax<COLUMNS, 1> split;
        merged_splits<COLUMNS> merged(first_query, first_column);
        for_each_step<Shape>(op.kv, run, [&](const char *pages, int key) {
            warp_page<WIDTH> step[STEP_PAGES] = {
                {{pages}, first_column / TILE},
                {{pages + bf16_page<WIDTH>::BYTES}, first_column / TILE}};
            split.attend_if_visible(op, queries, step, key, lane_keys);
            merged.end_step(op, plan, run, split, key + STEP_KEYS);
        });
    });
}

/* The kernel for latent and wide heads, whose steps are single pages. */
static __global__ void __launch_bounds__(MAX_WIDE_THREADS)
    attend_in_order_wide(ls_batch batch, ls_attention op, deterministic_plan plan, wide_plan wide) {
    for_each_run(batch, op, plan, [&](const attention_run &run) {
        int first_query = warp_group_index() * TILE;
        merged_splits<QUARTER_VALUES> merged(first_query, warp_column_quarter() * QUARTER_VALUES);
        wide_attention warp;
        warp.attend(
            op, wide, open_page_stream(run.page_table, run.kv_head, run.keys, 0),
            [&](int i) { return run.job.vector(op.queries, first_query + i); },
            keys_by_lane(run.job.keys(batch, op, first_query + lane_index() % TILE)),
            [&](softmax<QUARTER_VALUES, 1> &split, int key) {
                merged.end_step(op, plan, run, split, key + LS_PAGE_TOKENS);
            });
    });
}

/* Blocks (x, any y) finish the job, if any, that block x of the attention kernel started and cut. A
 * thread has four columns of one query. Limited by: a round trip to L2 for every MERGE_LOADS
 * splits. */
static __global__ void __launch_bounds__(MERGE_THREADS, 1)
    merge_in_order(ls_attention op, deterministic_plan plan) {
    launch_dependents_and_wait();
    const cut_job &cut = plan.cut_jobs[blockIdx.x];
    int width = op.kv.value_width, element = 4 * (blockIdx.y * MERGE_THREADS + threadIdx.x);
    int query = element / width, column = element % width;
    if (cut.partials == 0 || query >= cut.job.queries)
        return;
    int first = cut.first_partial;
    partial_attention result = final_result(
        op, cut.job.head(query),
        combine_partial_range<MERGE_LOADS>(first, 1, first + cut.partials, [&](int index) {
            const float *partial = partial_at(op, plan, index, query);
            float2 tail = *(const float2 *)(partial + width);
            return partial_attention{*(const float4 *)(partial + column), tail.x, tail.y};
        }));
    ls_bf16 *output = cut.job.vector(op.output, query);
    store_values_as_bf16(output + column, result);
    if (column == 0)
        store_log_sum_exp(op, output, result.max_score);
}

/* Plans and launches attention for consecutive spans. */
class deterministic_launcher {
    ls_cuda *cuda;
    const ls_batch &batch;
    const ls_attention &op;
    deterministic_plan plan = {};
    void (*narrow_kernel)(ls_batch, ls_attention, deterministic_plan) = nullptr;
    wide_plan wide = {};
    int shared_bytes, resident; /* `resident` blocks fill the GPU */

    template <typename Shape>
    static void use_narrow_kernel(deterministic_launcher &launcher) {
        launcher.narrow_kernel = attend_in_order<Shape>;
        launcher.use_blocks(Shape::QUERY_TILES, Shape::SHARED_BYTES, Shape::BLOCKS_PER_SM);
    }

    void use_blocks(int query_tiles, int block_bytes, int max_blocks_per_sm) {
        plan.job_queries = LS_MIN(plan.job_queries, query_tiles * TILE);
        shared_bytes = block_bytes;
        resident = cuda->sm_count * resident_blocks(cuda, block_bytes, max_blocks_per_sm);
    }

    void launch_attention(const deterministic_plan &part, int blocks) const {
        if (narrow_kernel)
            launch(cuda, {blocks, THREADS, shared_bytes}, narrow_kernel, without_host_spans(&batch),
                   op, part);
        else
            launch(cuda, {blocks, wide.warp_groups * THREADS, shared_bytes}, attend_in_order_wide,
                   without_host_spans(&batch), op, part, wide);
    }

  public:
    /* None of the `spans` has more than `span_rows` rows. */
    deterministic_launcher(ls_cuda *device, const ls_batch &launched_batch,
                           const ls_attention &launched_op, range spans, int span_rows)
        : cuda(device), batch(launched_batch), op(launched_op) {
        plan.first_span = spans.first;
        plan.span_count = spans.end - spans.first;
        plan.job_queries = span_rows * largest_gqa_group(op);
        if (is_wide_or_latent(op.kv)) {
            wide = plan_wide(cuda, op.kv, plan.job_queries);
            use_blocks(wide.warp_groups, wide.shared_bytes, MAX_WARP_GROUPS / wide.warp_groups);
        } else {
            DISPATCH_HEAD_WIDTH(use_narrow_kernel, narrow_shape, op.kv)(*this);
        }
        char *partials = cuda->scratch + ls_aligned_bytes(resident, sizeof(cut_job));
        plan.cut_jobs = (cut_job *)cuda->scratch;
        plan.partials = (float *)partials;
        plan.block_partials = ls_cuda_scratch_left(cuda, partials) / resident /
                              ls_partials_bytes(plan.job_queries, op.kv.value_width);
    }

    /* Divides the rows' splits among a grid that just fills the GPU. The launches do not depend on
     * the spans' contents. */
    void attend_with_cuts(range rows) const {
        deterministic_plan part = plan;
        part.rows = rows;
        launch_attention(part, resident);
        int merge_blocks = LS_CEIL_DIV(plan.job_queries * op.kv.value_width, 4 * MERGE_THREADS);
        launch(cuda, {dim3(resident, merge_blocks), MERGE_THREADS}, merge_in_order, op, part);
    }

    /* Gives each job a block, unless the longest job would then take over twice a block's share of
     * the work. Jobs are cut instead, for as many rows at a time as the scratch allows. */
    void prefill(range rows) const {
        deterministic_plan part = plan;
        part.rows = rows;
        int64_t splits = 0;
        int jobs = 0, longest = 0;
        for (int i = 0; i < plan.span_count; i++) {
            span_work work = work_of(batch, op, part, batch.host_spans[plan.first_span + i]);
            jobs += work.jobs;
            splits += (int64_t)work.jobs * work.splits;
            longest = LS_MAX(longest, work.splits);
        }
        if (jobs == 0)
            return;
        int64_t share = LS_CEIL_DIV(splits, resident);
        int row_count = rows.end - rows.first;
        if (longest <= 2 * share) {
            part.has_block_per_job = true;
            launch_attention(part, jobs);
        } else if (share <= plan.block_partials ||
                   row_count <= LS_CEIL_DIV(plan.job_queries, largest_gqa_group(op))) {
            attend_with_cuts(rows);
        } else {
            prefill({rows.first, rows.first + row_count / 2});
            prefill({rows.first + row_count / 2, rows.end});
        }
    }
};

void ls_cuda_deterministic_attention(ls_cuda *cuda, const ls_batch *batch, const ls_attention *op) {
    range decodes = {0, batch->decode_spans}, chunks = {batch->decode_spans, batch->span_count};
    if (decodes.end > 0)
        deterministic_launcher(cuda, *batch, *op, decodes, ls_most_span_rows(batch))
            .attend_with_cuts({0, ls_decode_rows(batch)});
    range rows = {INT_MAX, 0};
    int span_rows = 0;
    for (int i = chunks.first; i < chunks.end; i++) {
        const ls_row_span &span = batch->host_spans[i];
        rows = {LS_MIN(rows.first, span.first_row), LS_MAX(rows.end, span.first_row + span.rows)};
        span_rows = LS_MAX(span_rows, span.rows);
    }
    if (span_rows > 0)
        deterministic_launcher(cuda, *batch, *op, chunks, span_rows).prefill(rows);
}
