/* Attention for rows that decode: split over the keys, then merged.
 *
 * Limit: the bandwidth of reading each visible page once. An 8-bit page is widened in registers,
 * so shared memory too carries half the bytes.
 *
 * Layout: a job is one row with one KV head and its group (or 64 heads of a larger group). The
 * jobs' stages are laid end to end and dealt in equal runs to a grid that just fills the GPU, so
 * neither the launch nor the balance depends on the lengths. Within a block, the warps first divide
 * the job's queries, and then a stage's pages. A job that lies within one run is finished there.
 * The others leave a partial result in each of their blocks for the merge.
 *
 * A set (ls_prefix_group) is cut into bands, of as many rows as make 64 queries. A band's first row
 * has more jobs, in which all its rows meet the shared keys. Their own jobs start after those keys,
 * and the merge joins both.
 *
 * Latent and wide heads are dealt and merged alike, 16 or 32 queries to a job; wide.cuh has their
 * blocks. */
#include <limits.h>

#include "kernels/cuda/wide.cuh"

static_assert(LS_JOB_QUERIES == WARPS * TILE, "a tile of queries for each warp");
constexpr int MERGE_THREADS = 256, MERGE_MAX_LANES = 8;

/* Query i of a job is its head i % job_heads in its row i / job_heads. */
struct decode_plan {
    int jobs_per_group, jobs_per_row;
    int job_heads, band_rows; /* at most */
    ls_job_split *splits;     /* [row][jobs_per_row][shared] */
    float *first_records;     /* [row][query head][shared]: from the block where the job starts */
    float *later_records;     /* [block][query]: of the one job that it can take over */
};

LS_DEVICE ls_job_split &split_of(const decode_plan &plan, int row, int job, bool shared) {
    return plan.splits[2 * (row * plan.jobs_per_row + job) + shared];
}

LS_DEVICE float *first_record(const ls_attention &op, const decode_plan &plan, int row, int head,
                              bool shared) {
    size_t record = 2 * (row * op.query_heads + head) + shared;
    return plan.first_records + record * ls_record_floats(op.kv.value_width);
}

LS_DEVICE float *later_record(const ls_attention &op, const decode_plan &plan, int block,
                              int query) {
    int record = block * plan.band_rows * plan.job_heads + query;
    return plan.later_records + record * ls_record_floats(op.kv.value_width);
}

LS_DEVICE blend read_record(const float *record, int width, int column) {
    return {*(const float4 *)(record + column), record[width], 1};
}

LS_DEVICE void write_record(float *record, int width, int column, blend b) {
    *(float4 *)(record + column) = b.values;
    if (column == 0)
        record[width] = b.peak;
}

LS_DEVICE void write_output(const ls_attention &op, int row, int head, int column, blend b) {
    ls_bf16 *output = ls_vector_at(op.output, row, head);
    store_values(output + column, b);
    if (column == 0)
        store_log_sum_exp(op, output, b.peak);
}

/* Empty for the last jobs of a partial group. */
LS_DEVICE range heads_of_job(const ls_attention &op, const decode_plan &plan, int job) {
    range group = group_heads(op, job / plan.jobs_per_group);
    int first = group.first + job % plan.jobs_per_group * plan.job_heads;
    return {first, LS_MIN(first + plan.job_heads, group.end)};
}

/* A row's band. Without shared keys, the row is on its own. */
struct band {
    int place, rows, shared_keys;
};

LS_DEVICE band band_of(const ls_batch &batch, const decode_plan &plan, const ls_row_span &span) {
    if (span.prefix_group.size == 0)
        return {};
    int place = span.prefix_group.index % plan.band_rows;
    int rows = LS_MIN(plan.band_rows, span.prefix_group.size - span.prefix_group.index + place);
    return {place, rows,
            rows > 1 ? ls_keys_before(batch.stripe, span.page_offset, span.prefix_group.tokens)
                     : 0};
}

/* The keys of a row's shared jobs and of its own, and how many stages each job takes. */
template <int KEYS>
struct row_work {
    band of;
    range own;
    int shared_stages, own_stages;

    /* A row that sees no key still takes a stage, in which it gets its zeros. */
    __device__ __forceinline__ row_work(const ls_batch &batch, const ls_attention &op,
                                        const decode_plan &plan, const ls_row_span &span)
        : of(band_of(batch, plan, span)),
          own(visible_keys(batch, op, span.page_offset, span.position)) {
        own.first += of.shared_keys;
        shared_stages = of.place == 0 ? LS_CEIL_DIV(of.shared_keys, KEYS) : 0;
        own_stages = LS_CEIL_DIV(own.end - page_start(own.first), KEYS);
        own_stages = span.slot == LS_PADDING ? 0 : LS_MAX(own_stages, 1);
    }

    __device__ int stages() const { return shared_stages + own_stages; }
};

struct job_query {
    int row, head;
    bool present;
};

/* A block's part of a job. */
struct job_run {
    int first_row, rows;
    range heads;
    page_stream stream;
    bool shared, starts_job;
    bool final; /* its results need no merge */

    __device__ job_query query(const decode_plan &plan, int i) const {
        int row = i / plan.job_heads, head = heads.first + i % plan.job_heads;
        return {first_row + row, head, row < rows && head < heads.end};
    }

    __device__ float *record(const ls_attention &op, const decode_plan &plan, int i) const {
        job_query own = query(plan, i);
        return starts_job ? first_record(op, plan, own.row, own.head, shared)
                          : later_record(op, plan, blockIdx.x, i);
    }
};

/* How many warps divide so many queries: 1, 2 or 4. */
LS_INLINE int query_warps(int queries, int warp_queries) {
    return queries <= warp_queries ? 1 : queries <= 2 * warp_queries ? 2 : WARPS;
}

/* Shared memory holds a ring of stages, then the queries. All stages but one are in flight: one of
 * bf16 pages or two of 8-bit ones, which makes 64 KiB for the blocks of an SM together. */
template <typename Page>
struct ring {
    using S = staging<Page::WIDTH>;
    static constexpr int STAGES = Page::CODED ? 3 : 2;
    static constexpr int STAGE_BYTES = S::PAGES * Page::BYTES, BYTES = STAGES * STAGE_BYTES;
    static constexpr int RESIDENT_BLOCKS = LS_CEIL_DIV(64 << 10, BYTES - STAGE_BYTES);
};

/* Calls visit(pages, first key) for each stage, while the next ones are on their way. */
template <typename Page, typename Visit>
LS_DEVICE void for_each_stage(page_stream stream, const ls_kv &kv, Visit visit) {
    using R = ring<Page>;
    int vacant = 0;
#pragma unroll
    for (; vacant < R::BYTES - R::STAGE_BYTES; vacant += R::STAGE_BYTES)
        fetch_stage<Page>(shared_memory() + vacant, stream, kv);
    for (int key = page_start(stream.keys.first); key < stream.keys.end; key += R::S::KEYS) {
        wait_for_copies<R::STAGES - 2>();
        __syncthreads();
        fetch_stage<Page>(shared_memory() + vacant, stream, kv);
        vacant = vacant + R::STAGE_BYTES < R::BYTES ? vacant + R::STAGE_BYTES : 0;
        visit(shared_memory() + vacant, key);
    }
    wait_for_copies<0>(); /* the queries of a row without keys */
}

/* Leaves each warp's records at the start of shared memory, as [warp][ROW_TILES * 16]. */
template <typename Page, int ROW_TILES>
LS_DEVICE void attend_run(const ls_attention &op, const decode_plan &plan, const job_run &run) {
    constexpr int WIDTH = Page::WIDTH, WARP_QUERIES = ROW_TILES * TILE;
    using S = staging<WIDTH>;
    int warps = query_warps(run.rows * plan.job_heads, WARP_QUERIES);
    int first_tile = warp_index() % warps * ROW_TILES;
    char *queries = shared_memory() + ring<Page>::BYTES + first_tile * S::HEAD_BYTES;
    for (int m = 0; m < ROW_TILES && warp_index() < warps; m++) {
        job_query query = run.query(plan, (first_tile + m) * TILE + lane_index() / 2);
        fetch_queries<WIDTH>(queries + m * S::HEAD_BYTES, op, query.row, query.head, query.present);
    }

    softmax<WIDTH, ROW_TILES> state;
    range keys = run.stream.keys;
    auto keys_of = [&](int) { return keys; };
    bool has_queries =
        first_tile * TILE < (run.rows - 1) * plan.job_heads + run.heads.end - run.heads.first;
    int first_page = has_queries ? warp_index() / warps : S::PAGES, page_stride = WARPS / warps;
    for_each_stage<Page>(run.stream, op.kv, [&](const char *pages, int first_key) {
#pragma unroll 1
        for (int page = first_page; page < S::PAGES; page += page_stride) {
            int key = first_key + page * LS_PAGE_TOKENS;
            Page one[] = {{pages + page * Page::BYTES}};
            if (key < keys.end)
                state.attend(op, queries, one, key, keys_of,
                             key >= keys.first && key + LS_PAGE_TOKENS <= keys.end);
        }
    });

    __syncthreads();
#pragma unroll
    for (int r = 0; r < 2 * ROW_TILES; r++) {
        int query = warp_index() * WARP_QUERIES + 8 * r + lane_index() / 4;
        float *record = (float *)shared_memory() + query * ls_record_floats(WIDTH);
        float log2_sum =
            state.finish(r, [&](int column, float2 pair) { *(float2 *)(record + column) = pair; });
        if (lane_index() % 4 == 0)
            record[WIDTH] = log2_sum;
    }
    __syncthreads();
}

/* Merges the records of the warps that had the same queries. */
template <int WIDTH, int WARP_QUERIES>
LS_DEVICE void finish_run(const ls_attention &op, const decode_plan &plan, const job_run &run) {
    int width = op.kv.value_width, queries = run.rows * plan.job_heads;
    int stride = query_warps(queries, WARP_QUERIES) * WARP_QUERIES;
    for (int item = threadIdx.x; item < queries * (WIDTH / 4); item += THREADS) {
        int i = item / (WIDTH / 4), column = item % (WIDTH / 4) * 4;
        job_query query = run.query(plan, i);
        if (column >= width || !query.present)
            continue;
        blend merged = empty_blend();
        for (int record = i; record < WARPS * WARP_QUERIES; record += stride)
            merged = combine(
                merged, read_record((float *)shared_memory() + record * ls_record_floats(WIDTH),
                                    WIDTH, column));
        merged = normalized(merged);
        if (run.final)
            write_output(op, query.row, query.head, column, merged);
        else
            write_record(run.record(op, plan, i), width, column, merged);
    }
    __syncthreads();
}

/* Calls attend(run) for each of the block's runs, in stages of KEYS keys. */
template <int KEYS, typename Attend>
LS_DEVICE void for_each_run(const ls_batch &batch, const ls_attention &op, const decode_plan &plan,
                            int own_page, Attend attend) {
    admit_next_kernel();
    auto row_stages = [&](const ls_row_span &span) {
        return row_work<KEYS>(batch, op, plan, span).stages() * plan.jobs_per_row;
    };
    int total = find_span(batch.spans, batch.decode_spans, INT_MAX, row_stages).work_before;
    int run_stages = LS_CEIL_DIV(total, (int)gridDim.x);
    int next = blockIdx.x * run_stages, end = LS_MIN(next + run_stages, total);
    span_place place = find_span(batch.spans, batch.decode_spans, next, row_stages);

    while (next < end) {
        int row = place.span, done = next - place.work_before;
        ls_row_span span = batch.spans[row];
        row_work<KEYS> work(batch, op, plan, span);
        if (done == work.stages() * plan.jobs_per_row) {
            place = {row + 1, next};
            continue;
        }
        int job = done / work.stages(), first = done % work.stages();
        bool shared = first < work.shared_stages;
        first -= shared ? 0 : work.shared_stages;
        range all = shared ? range{0, work.of.shared_keys} : work.own;
        int stages = shared ? work.shared_stages : work.own_stages;
        int count = LS_MIN(stages - first, end - next), key = page_start(all.first) + first * KEYS;
        range keys = {LS_MAX(key, all.first), LS_MIN(key + count * KEYS, all.end)};
        job_run run = {
            row,
            shared ? work.of.rows : 1,
            heads_of_job(op, plan, job),
            open_pages(pages_of(batch, span.slot), job / plan.jobs_per_group, keys, own_page),
            shared,
            first == 0,
            count == stages && work.of.shared_keys == 0};
        wait_for_inputs();
        if (first == 0 && threadIdx.x == 0)
            split_of(plan, row, job, shared) = {(int)blockIdx.x, (next + stages - 1) / run_stages -
                                                                     (int)blockIdx.x + 1};
        attend(run);
        next += count;
    }
    wait_for_inputs();
}

template <typename Page, int ROW_TILES>
static __global__ void __launch_bounds__(THREADS, ring<Page>::RESIDENT_BLOCKS)
    decode(ls_batch batch, ls_attention op, decode_plan plan) {
    using S = staging<Page::WIDTH>;
    for_each_run<S::KEYS>(batch, op, plan, S::own_page(), [&](const job_run &run) {
        attend_run<Page, ROW_TILES>(op, plan, run);
        finish_run<Page::WIDTH, ROW_TILES * TILE>(op, plan, run);
    });
}

/* Shorter runs would write more bytes of records than they read of the cache. */
constexpr int WIDE_STAGE_KEYS = 4 * LS_PAGE_TOKENS;

static __global__ void __launch_bounds__(MAX_WIDE_THREADS)
    decode_wide(ls_batch batch, ls_attention op, decode_plan plan, wide_plan wide) {
    for_each_run<WIDE_STAGE_KEYS>(batch, op, plan, 0, [&](const job_run &run) {
        auto vector_of = [&](const ls_vectors &vectors, int i) {
            job_query query = run.query(plan, own_crew() * TILE + i);
            return query.present ? ls_vector_at(vectors, query.row, query.head) : nullptr;
        };
        wide_attention warp;
        warp.attend(
            op, wide, run.stream, [&](int i) { return vector_of(op.queries, i); },
            [&](int) { return run.stream.keys; });
#pragma unroll
        for (int r = 0; r < 2; r++) {
            int i = 8 * r + lane_index() / 4;
            ls_bf16 *output = vector_of(op.output, i);
            if (run.final) {
                warp.store(op, r, output);
                continue;
            }
            float *record = run.record(op, plan, own_crew() * TILE + i);
            float log2_sum = warp.finish(op.kv, r, [&](int column, float2 pair) {
                if (output)
                    *(float2 *)(record + column) = pair;
            });
            if (output && warp.keeps_log_sum_exp())
                record[op.kv.value_width] = log2_sum;
        }
        __syncthreads(); /* the next run refills the ring */
    });
}

/* Blocks (x, all y) merge own job x, and its row's part of the shared one. A few neighbouring lanes
 * share four columns of a head and divide its records. Limit: two round trips to L2, for up to 32
 * records. */
static __global__ void __launch_bounds__(MERGE_THREADS)
    merge(ls_batch batch, ls_attention op, decode_plan plan) {
    admit_next_kernel();
    int row = blockIdx.x / plan.jobs_per_row, job = blockIdx.x % plan.jobs_per_row;
    int width = op.kv.value_width;
    range heads = heads_of_job(op, plan, job);
    ls_row_span span = batch.spans[row];
    band of = band_of(batch, plan, span);
    wait_for_inputs();
    ls_job_split own = span.slot == LS_PADDING ? ls_job_split{} : split_of(plan, row, job, false);
    ls_job_split set = of.shared_keys ? split_of(plan, row - of.place, job, true) : ls_job_split{};
    int parts = own.blocks + set.blocks;
    if (parts <= 1)
        return;

    auto record_of = [&](int part, int head) {
        if (part == 0 || part == own.blocks)
            return first_record(op, plan, row, heads.first + head, part > 0);
        return part < own.blocks ? later_record(op, plan, own.first_block + part, head)
                                 : later_record(op, plan, set.first_block + part - own.blocks,
                                                of.place * plan.job_heads + head);
    };
    int lanes = 1;
    while (lanes < MERGE_MAX_LANES && lanes * BLEND_LOADS < parts)
        lanes *= 2;
    int items = (heads.end - heads.first) * (width / 4) * lanes;
    for (int item = blockIdx.y * MERGE_THREADS + threadIdx.x; item - lane_index() < items;
         item += gridDim.y * MERGE_THREADS) {
        int quad = item / lanes, head = quad / (width / 4), column = quad % (width / 4) * 4;
        blend merged = combine_parts(item % lanes, lanes, item < items ? parts : 0, [&](int part) {
            return read_record(record_of(part, head), width, column);
        });
        merged = reduce_lanes(merged, lanes, [](blend a, blend b) { return combine(a, b); });
        if (item < items && item % lanes == 0)
            write_output(op, row, heads.first + head, column, normalized(merged));
    }
}

static int resident_blocks(const ls_cuda *cuda, int shared_bytes, int most) {
    return LS_MIN(most, cuda->sm_shared_bytes / (shared_bytes + cuda->reserved_shared_bytes));
}

/* As many as are resident and have room for their records. */
static size_t block_count(const ls_cuda *cuda, const ls_attention *op, const decode_plan &plan,
                          int resident) {
    size_t in_scratch = (cuda->scratch + cuda->scratch_bytes - (char *)plan.later_records) /
                        ls_records_bytes(plan.band_rows * plan.job_heads, op->kv.value_width);
    return LS_MIN((size_t)cuda->sm_count * resident, in_scratch);
}

template <typename Page, int ROW_TILES = 1>
static void launch_decode(ls_cuda *cuda, const ls_batch *batch, const ls_attention *op,
                          decode_plan &plan) {
    using R = ring<Page>;
    auto shared_bytes = [&](int rows) {
        int tiles = query_warps(rows * plan.job_heads, ROW_TILES * TILE) * ROW_TILES;
        /* In the end, the warps' records take the place of the stages. */
        int records_bytes = ls_records_bytes(WARPS * ROW_TILES * TILE, Page::WIDTH);
        return LS_MAX(R::BYTES + tiles * R::S::HEAD_BYTES, records_bytes);
    };
    /* The launch also serves steps without sets, so bands must not cost it a block. */
    int resident = resident_blocks(cuda, shared_bytes(1), R::RESIDENT_BLOCKS);
    while (resident_blocks(cuda, shared_bytes(plan.band_rows), resident) < resident)
        plan.band_rows--;
    launch(cuda, {block_count(cuda, op, plan, resident), THREADS, shared_bytes(plan.band_rows)},
           decode<Page, ROW_TILES>, without_host_spans(batch), *op, plan);
}

static void launch_wide(ls_cuda *cuda, const ls_batch *batch, const ls_attention *op,
                        decode_plan &plan) {
    wide_plan wide = plan_wide(cuda, op->kv, plan.job_heads);
    plan.band_rows = LS_MIN(plan.band_rows, wide.crews * TILE / plan.job_heads);
    int resident = resident_blocks(cuda, wide.shared_bytes, MAX_CREWS / wide.crews);
    launch(cuda, {block_count(cuda, op, plan, resident), wide.crews * THREADS, wide.shared_bytes},
           decode_wide, without_host_spans(batch), *op, plan, wide);
}

/* Widening is most of the work on an 8-bit page, so a warp does it for two tiles of a large group.
 * Heads of other widths lack the registers for that. */
using doubled_page = coded_page<128>;

static bool suits_doubled_page(const ls_kv &kv, int job_heads) {
    int width = LS_MAX(kv.key_width, kv.value_width);
    return kv.type != LS_KV_BF16 && job_heads > TILE && width > doubled_page::WIDTH / 2 &&
           width <= doubled_page::WIDTH;
}

void ls_cuda_decode(ls_cuda *cuda, const ls_batch *batch, const ls_attention *op) {
    decode_plan plan = {};
    int rows = batch->decode_spans;
    plan.job_heads =
        LS_MIN(largest_group(*op), is_wide(op->kv) ? LS_WIDE_JOB_QUERIES : LS_JOB_QUERIES);
    plan.band_rows = op->window ? 1 : LS_MIN(rows, LS_JOB_QUERIES / plan.job_heads);
    plan.jobs_per_group = LS_CEIL_DIV(largest_group(*op), plan.job_heads);
    plan.jobs_per_row = plan.jobs_per_group * used_kv_heads(*op);
    int jobs = rows * plan.jobs_per_row;
    char *records = cuda->scratch + ls_splits_bytes(jobs);
    plan.splits = (ls_job_split *)cuda->scratch;
    plan.first_records = (float *)records;
    plan.later_records =
        (float *)(records + ls_first_records_bytes(rows, op->query_heads, op->kv.value_width));
    if (is_wide(op->kv))
        launch_wide(cuda, batch, op, plan);
    else if (suits_doubled_page(op->kv, plan.job_heads))
        launch_decode<doubled_page, 2>(cuda, batch, op, plan);
    else
        FOR_PAGES(launch_decode, op->kv)(cuda, batch, op, plan);

    int useful =
        LS_CEIL_DIV(plan.job_heads * (op->kv.value_width / 4) * MERGE_MAX_LANES, MERGE_THREADS);
    int slices = LS_MIN(useful, LS_CEIL_DIV(2 * cuda->sm_count, jobs));
    launch(cuda, {dim3(jobs, slices), MERGE_THREADS}, merge, without_host_spans(batch), *op, plan);
}
