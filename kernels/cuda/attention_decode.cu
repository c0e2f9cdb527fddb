/* Split-KV decode attention, and the kernel that merges its partial results.
 *
 * Layout: a job is one KV head and its GQA group (or 64 heads of a larger group), for as many rows
 * of a span as make 64 queries. So a sequence's drafts are verified in the same pass over its keys
 * as its latest token. A stage is the few pages that a block loads at a time. The stages of all
 * jobs are numbered consecutively and divided equally among a grid that just fills the GPU, so
 * neither the launch nor the load balance depends on the context lengths. A block's part of a job
 * is a run. Within a block, the warps first divide the job's queries, and then a stage's pages. A
 * job that lies within one block is finished there. Any other job leaves a partial result in each
 * of its blocks, for the merge kernel.
 *
 * A span is one decoding sequence, and has a row for its latest token and for each draft. A partial
 * result is a head's normalised output over some of its keys, followed by their base-2 log-sum-exp.
 * A query tile is the 16 queries of one MMA. To widen is to convert 8-bit elements to bf16. Wide
 * heads have more than 256 elements.
 *
 * Shared prefixes use cascade attention. The first span of a prefix group (ls_prefix_group) has
 * extra jobs, in which the rows of the whole group attend to the shared keys. Each span's own jobs
 * start after those keys, and the merge kernel combines both.
 *
 * Latent and wide heads are split and merged in the same way, with 16 or 32 queries per job;
 * attention_wide.cuh has their inner loop. On Hopper, hopper_mla.cu takes the latent caches that
 * many heads read, and leaves its partial results for the same merge kernel.
 *
 * Limited by: the bandwidth of reading each visible page once. An 8-bit page is widened in
 * registers, so shared memory also carries only half the bytes. */
#include "kernels/cuda/attention_decode_schedule.cuh"
#include "kernels/cuda/attention_wide.cuh"

static_assert(LS_JOB_QUERIES == WARPS * TILE, "a tile of queries for each warp");
constexpr int MERGE_THREADS = 256, MERGE_MAX_LANES = 8;

/* Reads four columns of a stored partial result. It is normalised, so its log-sum-exp serves as the
 * maximum score, with a sum of 1. */
LS_DEVICE partial_attention read_partial(const float *partial, int width, int column) {
    return {*(const float4 *)(partial + column), partial[width], 1};
}

/* Stores four columns of a normalised result, whose `max_score` is its base-2 log-sum-exp. */
LS_DEVICE void write_partial(float *partial, int width, int column, partial_attention result) {
    *(float4 *)(partial + column) = result.values;
    if (column == 0)
        partial[width] = result.max_score;
}

/* Writes four columns of a head's final output, from its result over all the keys. */
LS_DEVICE void write_output(const ls_attention &op, int row, int head, int column,
                            partial_attention result) {
    result = normalise_partial(with_sink(op, head, result));
    ls_bf16 *output = ls_vector_at(op.output, row, head);
    store_values_as_bf16(output + column, result);
    if (column == 0)
        store_log_sum_exp(op, output, result.max_score);
}

/* The number of warps (1, 2 or 4) among which `queries` queries are divided, if each warp takes
 * `warp_queries`. */
LS_INLINE int query_warps(int queries, int warp_queries) {
    return queries <= warp_queries ? 1 : queries <= 2 * warp_queries ? 2 : WARPS;
}

/* Shared memory holds a ring buffer of stages, then the queries. All stages but one are in
 * flight: one stage of bf16 pages or two of 8-bit pages. RESIDENT_BLOCKS blocks on an SM
 * together have 64 KiB in flight. */
template <typename Page>
struct ring {
    using Stage = stage_shape<Page::WIDTH>;
    static constexpr int STAGES = Page::QUANTISED ? 3 : 2;
    static constexpr int STAGE_BYTES = Stage::PAGES * Page::BYTES, BYTES = STAGES * STAGE_BYTES;
    static constexpr int RESIDENT_BLOCKS = LS_CEIL_DIV(64 << 10, BYTES - STAGE_BYTES);
};

/* Calls visit(pages, first key) for each stage, while the next stages are being copied. The stages
 * pass through a ring buffer at the start of shared memory, and `free_stage` is a byte offset in
 * it. */
template <typename Page, typename Visit>
LS_DEVICE void for_each_stage(page_stream stream, const ls_kv &kv, Visit visit) {
    using Ring = ring<Page>;
    int free_stage = 0;
#pragma unroll
    for (; free_stage < Ring::BYTES - Ring::STAGE_BYTES; free_stage += Ring::STAGE_BYTES)
        fetch_stage<Page>(shared_memory() + free_stage, stream, kv);
    for (int key = page_first_key(stream.keys.first); key < stream.keys.end;
         key += Ring::Stage::KEYS) {
        wait_for_copies<Ring::STAGES - 2>();
        __syncthreads();
        fetch_stage<Page>(shared_memory() + free_stage, stream, kv);
        /* The next stage in the ring is the oldest. It has arrived, and is free again once it
         * has been visited. */
        free_stage =
            free_stage + Ring::STAGE_BYTES < Ring::BYTES ? free_stage + Ring::STAGE_BYTES : 0;
        visit(shared_memory() + free_stage, key);
    }
    wait_for_copies<0>(); /* a row without keys has not yet waited for its queries */
}

/* Attends to a run's keys. Leaves each warp's partial results at the start of shared memory, as
 * [warp][QUERY_TILES * 16]. */
template <typename Page, int QUERY_TILES>
LS_DEVICE void attend_run(const ls_attention &op, const decode_plan &plan, const job_run &run) {
    constexpr int WIDTH = Page::WIDTH, WARP_QUERIES = QUERY_TILES * TILE;
    using Stage = stage_shape<WIDTH>;
    int warps = query_warps(run.rows * plan.job_heads, WARP_QUERIES);
    int first_tile = warp_index() % warps * QUERY_TILES;
    char *queries = shared_memory() + ring<Page>::BYTES + first_tile * Stage::HEAD_BYTES;
    for (int m = 0; m < QUERY_TILES && warp_index() < warps; m++) {
        job_query query = run.query(plan, (first_tile + m) * TILE + lane_index() / 2);
        fetch_queries<WIDTH>(queries + m * Stage::HEAD_BYTES, op, query.row, query.head,
                             query.present);
    }

    softmax<WIDTH, QUERY_TILES> state;
    range common = run.common_keys();
    auto keys_of = [&](int i) { return run.keys_of_query(plan, first_tile * TILE + i); };
    /* If there are more warps than tiles of queries, warps with the same queries divide each
     * stage's pages. */
    bool has_queries =
        first_tile * TILE < (run.rows - 1) * plan.job_heads + run.heads.end - run.heads.first;
    int first_page = has_queries ? warp_index() / warps : Stage::PAGES, page_stride = WARPS / warps;
    for_each_stage<Page>(run.stream, op.kv, [&](const char *pages, int first_key) {
#pragma unroll 1
        for (int page = first_page; page < Stage::PAGES; page += page_stride) {
            int key = first_key + page * LS_PAGE_TOKENS;
            Page one[] = {{pages + page * Page::BYTES}};
            if (key < run.stream.keys.end)
                state.attend(op, queries, one, key, keys_of,
                             key >= common.first && key + LS_PAGE_TOKENS <= common.end);
        }
    });

    __syncthreads();
#pragma unroll
    for (int r = 0; r < 2 * QUERY_TILES; r++) {
        int query = warp_index() * WARP_QUERIES + 8 * r + lane_index() / 4;
        float *partial = (float *)shared_memory() + query * ls_partial_floats(WIDTH);
        float log2_sum =
            state.finish(r, [&](int column, float2 pair) { *(float2 *)(partial + column) = pair; });
        if (lane_index() % 4 == 0)
            partial[WIDTH] = log2_sum;
    }
    __syncthreads();
}

/* Merges the partial results of the warps that had the same queries. Writes the output if the run
 * is a whole job, or else a partial result for the merge kernel. The results are in shared memory,
 * and a thread takes four columns of a query at a time. */
template <int WIDTH, int WARP_QUERIES>
LS_DEVICE void finish_run(const ls_attention &op, const decode_plan &plan, const job_run &run) {
    int width = op.kv.value_width, queries = run.rows * plan.job_heads;
    int stride = query_warps(queries, WARP_QUERIES) * WARP_QUERIES;
    for (int item = threadIdx.x; item < queries * (WIDTH / 4); item += THREADS) {
        int i = item / (WIDTH / 4), column = item % (WIDTH / 4) * 4;
        job_query query = run.query(plan, i);
        if (column >= width || !query.present)
            continue;
        partial_attention merged = empty_partial();
        for (int partial = i; partial < WARPS * WARP_QUERIES; partial += stride)
            merged = combine_partials(
                merged, read_partial((float *)shared_memory() + partial * ls_partial_floats(WIDTH),
                                     WIDTH, column));
        if (run.is_final)
            write_output(op, query.row, query.head, column, merged);
        else
            write_partial(run.partial(op, plan, i), width, column, normalise_partial(merged));
    }
    __syncthreads();
}

/* The decode attention kernel for all but latent and wide heads. `Page` is the format of a page in
 * shared memory, and each warp takes QUERY_TILES query tiles. */
template <typename Page, int QUERY_TILES>
static __global__ void __launch_bounds__(THREADS, ring<Page>::RESIDENT_BLOCKS)
    decode(ls_batch batch, ls_attention op, decode_plan plan) {
    using Stage = stage_shape<Page::WIDTH>;
    for_each_run<Stage::KEYS>(batch, op, plan, Stage::warp_page(), [&](const job_run &run) {
        attend_run<Page, QUERY_TILES>(op, plan, run);
        finish_run<Page::WIDTH, QUERY_TILES * TILE>(op, plan, run);
    });
}

/* With shorter stages, a run could write more bytes of partial results than it reads from the
 * cache. */
constexpr int WIDE_STAGE_KEYS = 4 * LS_PAGE_TOKENS;

/* The decode attention kernel for latent and wide heads. Each group of four warps takes 16 of a
 * job's queries, and a lane has results for two of them (r). */
static __global__ void __launch_bounds__(MAX_WIDE_THREADS)
    decode_wide(ls_batch batch, ls_attention op, decode_plan plan, wide_plan wide) {
    for_each_run<WIDE_STAGE_KEYS>(batch, op, plan, 0, [&](const job_run &run) {
        auto vector_of = [&](const ls_vectors &vectors, int i) {
            job_query query = run.query(plan, warp_group_index() * TILE + i);
            return query.present ? ls_vector_at(vectors, query.row, query.head) : nullptr;
        };
        int lane_query = warp_group_index() * TILE + lane_index() / 4;
        range upper_keys = run.keys_of_query(plan, lane_query);
        range lower_keys = run.keys_of_query(plan, lane_query + 8);
        wide_attention warp;
#pragma unroll
        for (int r = 0; r < 2; r++) /* unless the run is final, the merge kernel adds the sinks */
            if (job_query query = run.query(plan, lane_query + 8 * r);
                op.sinks && run.is_final && query.present)
                warp.start_with_sink(r, sink_score(op, query.head));
        warp.attend(
            op, wide, run.stream, [&](int i) { return vector_of(op.queries, i); },
            [&](int i) { return i < 8 ? upper_keys : lower_keys; });
#pragma unroll
        for (int r = 0; r < 2; r++) {
            int i = 8 * r + lane_index() / 4;
            ls_bf16 *output = vector_of(op.output, i);
            if (run.is_final) {
                warp.store(op, r, output);
                continue;
            }
            float *partial = run.partial(op, plan, warp_group_index() * TILE + i);
            float log2_sum = warp.finish(op.kv, r, [&](int column, float2 pair) {
                if (output)
                    *(float2 *)(partial + column) = pair;
            });
            if (output && warp.lane_stores_log_sum_exp())
                partial[op.kv.value_width] = log2_sum;
        }
        __syncthreads(); /* the next run refills the ring */
    });
}

/* Blocks (x, any y) merge the partial results of one row and one job's heads: those over the row's
 * own keys, and those over its shared prefix. A few neighbouring lanes share four columns of a
 * head, and divide its partial results among them. Limited by: two round trips to L2, for up to 32
 * partial results. */
static __global__ void __launch_bounds__(MERGE_THREADS)
    merge(ls_batch batch, ls_attention op, decode_plan plan) {
    launch_dependents();
    int row = blockIdx.x / plan.jobs_per_row, job = blockIdx.x % plan.jobs_per_row;
    int width = op.kv.value_width;
    range heads = query_heads_of_job(op, plan, job);
    bool is_padding = batch.rows[row].slot == LS_PADDING;
    wait_for_previous_kernel();
    ls_job_split own_keys = is_padding ? ls_job_split{} : split_of(plan, row, job, false);
    ls_job_split prefix = is_padding ? ls_job_split{} : split_of(plan, row, job, true);
    int parts = own_keys.blocks + prefix.blocks;
    if (parts <= 1)
        return;

    /* Parts 0 to own_keys.blocks - 1 are over the row's own keys, and the rest over the shared
     * prefix. */
    auto partial_of = [&](int part, int head) {
        if (part == 0 || part == own_keys.blocks)
            return first_partial(op, plan, row, heads.first + head, part > 0);
        bool shared = part > own_keys.blocks;
        ls_job_split split = shared ? prefix : own_keys;
        return later_partial(op, plan, split.first_block + part - (shared ? own_keys.blocks : 0),
                             split.first_query + head);
    };
    int lanes = 1;
    while (lanes < MERGE_MAX_LANES && lanes * PARTIAL_LOADS < parts)
        lanes *= 2;
    int items = (heads.end - heads.first) * (width / 4) * lanes;
    for (int item = blockIdx.y * MERGE_THREADS + threadIdx.x; item - lane_index() < items;
         item += gridDim.y * MERGE_THREADS) {
        int quad = item / lanes, head = quad / (width / 4), column = quad % (width / 4) * 4;
        partial_attention merged =
            combine_partial_range(item % lanes, lanes, item < items ? parts : 0, [&](int part) {
                return read_partial(partial_of(part, head), width, column);
            });
        merged = reduce_lanes(merged, lanes, [](partial_attention a, partial_attention b) {
            return combine_partials(a, b);
        });
        if (item < items && item % lanes == 0)
            write_output(op, row, heads.first + head, column, merged);
    }
}

/* The rows of an average decode span. Where the kernels differ in the queries that they suit, this
 * chooses among them. */
static int mean_span_rows(const ls_batch *batch) {
    return LS_MIN(LS_CEIL_DIV(ls_decode_rows(batch), batch->decode_spans),
                  ls_most_span_rows(batch));
}

/* Launches `decode` with a grid that just fills the GPU. It may lower `plan.job_rows`, to
 * save shared memory. */
template <typename Page, int QUERY_TILES = 1>
static void launch_decode(ls_cuda *cuda, const ls_batch *batch, const ls_attention *op,
                          decode_plan &plan) {
    using Ring = ring<Page>;
    auto shared_bytes = [&](int rows) {
        int tiles = query_warps(rows * plan.job_heads, QUERY_TILES * TILE) * QUERY_TILES;
        /* At the end of a run, the warps' partial results overwrite the stages. */
        int partials_bytes = ls_partials_bytes(WARPS * QUERY_TILES * TILE, Page::WIDTH);
        return LS_MAX(Ring::BYTES + tiles * Ring::Stage::HEAD_BYTES, partials_bytes);
    };
    /* The same launch also serves steps without shared prefixes, so room for a prefix group's
     * queries must not reduce the number of resident blocks. */
    int span_rows = LS_MIN(plan.job_rows, ls_most_span_rows(batch));
    int resident = resident_blocks(cuda, shared_bytes(span_rows), Ring::RESIDENT_BLOCKS);
    while (resident_blocks(cuda, shared_bytes(plan.job_rows), resident) < resident)
        plan.job_rows--;
    launch(cuda, {block_count(cuda, op, plan, resident), THREADS, shared_bytes(plan.job_rows)},
           decode<Page, QUERY_TILES>, without_host_spans(batch), *op, plan);
}

/* Launches `decode_wide`, and lowers `plan.job_rows` to what a block's queries can
 * cover. */
static void launch_wide(ls_cuda *cuda, const ls_batch *batch, const ls_attention *op,
                        decode_plan &plan) {
    wide_plan wide = plan_wide(cuda, op->kv, plan.job_heads * mean_span_rows(batch));
    plan.job_rows = LS_MIN(plan.job_rows, wide.warp_groups * TILE / plan.job_heads);
    int resident = resident_blocks(cuda, wide.shared_bytes, MAX_WARP_GROUPS / wide.warp_groups);
    launch(cuda,
           {block_count(cuda, op, plan, resident), wide.warp_groups * THREADS, wide.shared_bytes},
           decode_wide, without_host_spans(batch), *op, plan, wide);
}

/* Widening is most of the work on an 8-bit page, so with many queries each warp uses a
 * widened page for two tiles of queries. Other head widths lack the registers for that. */
using two_tile_page = quantised_page<128>;

/* Whether to use the kernel in which each warp takes two query tiles, and so widens an 8-bit page
 * once for 32 queries. It exists only for heads of 65 to 128 elements. */
static bool suits_two_tile_page(const ls_kv &kv, int job_queries) {
    int width = LS_MAX(kv.key_width, kv.value_width);
    return kv.type != LS_KV_BF16 && job_queries > TILE && width > two_tile_page::WIDTH / 2 &&
           width <= two_tile_page::WIDTH;
}

/* Runs attention for the batch's decode rows: divides them into jobs, lays out the scratch, and
 * launches the attention kernel and then the merge kernel. */
void ls_cuda_decode(ls_cuda *cuda, const ls_batch *batch, const ls_attention *op) {
    decode_plan plan = {};
    int rows = ls_decode_rows(batch);
    bool use_hopper = ls_hopper_mla_suits(cuda, op, mean_span_rows(batch));
    bool use_wide = !use_hopper && is_wide_or_latent(op->kv);
    plan.job_heads =
        LS_MIN(largest_gqa_group(*op), use_wide ? LS_WIDE_JOB_QUERIES : LS_JOB_QUERIES);
    bool shares_prefixes = op->window == 0 && !use_hopper;
    plan.job_rows =
        LS_MIN(shares_prefixes ? rows : ls_most_span_rows(batch), LS_JOB_QUERIES / plan.job_heads);
    plan.jobs_per_group = LS_CEIL_DIV(largest_gqa_group(*op), plan.job_heads);
    plan.jobs_per_row = plan.jobs_per_group * used_kv_heads(*op);
    int jobs = rows * plan.jobs_per_row;
    char *partials = cuda->scratch + ls_splits_bytes(jobs);
    plan.splits = (ls_job_split *)cuda->scratch;
    plan.first_partials = (float *)partials;
    plan.later_partials =
        (float *)(partials + ls_first_partials_bytes(rows, op->query_heads, op->kv.value_width));
    if (use_hopper)
        ls_hopper_mla_launch(cuda, batch, op, plan);
    else if (use_wide)
        launch_wide(cuda, batch, op, plan);
    else if (suits_two_tile_page(op->kv, plan.job_heads * mean_span_rows(batch)))
        launch_decode<two_tile_page, 2>(cuda, batch, op, plan);
    else
        DISPATCH_PAGE_FORMAT(launch_decode, op->kv)(cuda, batch, op, plan);

    int max_merge_blocks =
        LS_CEIL_DIV(plan.job_heads * (op->kv.value_width / 4) * MERGE_MAX_LANES, MERGE_THREADS);
    int merge_blocks_per_job = LS_MIN(max_merge_blocks, LS_CEIL_DIV(2 * cuda->sm_count, jobs));
    launch(cuda, {dim3(jobs, merge_blocks_per_job), MERGE_THREADS}, merge,
           without_host_spans(batch), *op, plan);
}
