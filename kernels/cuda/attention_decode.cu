/* Attention for rows that decode: split over the keys, then merged.
 *
 * Limit: the bandwidth of reading each visible page once. An 8-bit page is widened in registers,
 * so shared memory too carries half the bytes.
 *
 * Layout: a job is one row with one KV head and its group (or 64 heads of a larger group). The
 * jobs' stages are laid end to end and dealt in equal runs to a grid that just fills the GPU, so
 * neither the launch nor the balance depends on the lengths. Within a block, the warps first divide
 * the group's tiles of 16 heads, and then a stage's pages. A job that lies within one run is
 * finished there. The others leave a partial result in each of their blocks for the merge.
 *
 * Latent and wide heads are dealt and merged alike, 32 to a job; wide.cuh has their blocks. */
#include <limits.h>

#include "kernels/cuda/wide.cuh"

static_assert(LS_JOB_HEADS == WARPS * TILE, "a tile of heads for each warp");
constexpr int MERGE_THREADS = 256, MERGE_MAX_LANES = 8;

struct decode_plan {
    int jobs_per_group, jobs_per_row;
    int job_heads;        /* at most */
    int head_tiles;       /* 1, 2 or 4 */
    ls_job_split *splits; /* [row][jobs_per_row] */
    float *partials;      /* [block][2][job_heads] records: of its first job, and of its last */
};

LS_DEVICE float *partial_record(const decode_plan &plan, int width, int block, bool job_starts_here,
                                int head) {
    return plan.partials +
           ((2 * block + job_starts_here) * plan.job_heads + head) * ls_record_floats(width);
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
        store_log_sum(op, output, b.peak);
}

/* Empty for the last jobs of a partial group. */
LS_DEVICE range heads_of_job(const ls_attention &op, const decode_plan &plan, int job) {
    range group = group_heads(op, job / plan.jobs_per_group);
    int first = group.first + job % plan.jobs_per_group * plan.job_heads;
    return {first, LS_MIN(first + plan.job_heads, group.end)};
}

/* A row that sees no key still takes a stage, in which it gets its zeros. */
template <int KEYS>
LS_DEVICE int job_stages(const ls_row_span &span, range visible) {
    int stages = LS_CEIL_DIV(visible.end - page_start(visible.first), KEYS);
    return span.slot == LS_PADDING ? 0 : LS_MAX(stages, 1);
}

/* A block's part of a job. */
struct job_run {
    int row;
    range heads;
    page_stream stream;
    bool starts_job, ends_job;
};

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

/* Leaves each warp's records at the start of shared memory, as [warp][16]. */
template <typename Page>
LS_DEVICE void attend_run(const ls_attention &op, const decode_plan &plan, int row, range heads,
                          const page_stream &stream) {
    constexpr int WIDTH = Page::WIDTH;
    using S = staging<WIDTH>;
    int head_tile = warp_index() % plan.head_tiles;
    int first_head = heads.first + head_tile * TILE;
    char *queries = shared_memory() + ring<Page>::BYTES + head_tile * S::HEAD_BYTES;
    if (warp_index() == head_tile) {
        int head = first_head + lane_index() / 2;
        fetch_queries<WIDTH>(queries, op, row, head, head < heads.end);
    }

    softmax<WIDTH, 1> state;
    auto keys_of = [&](int) { return stream.keys; };
    int first_page = warp_index() / plan.head_tiles, page_stride = WARPS / plan.head_tiles;
    for_each_stage<Page>(stream, op.kv, [&](const char *pages, int first_key) {
#pragma unroll 1
        for (int page = first_page; page < S::PAGES; page += page_stride) {
            int key = first_key + page * LS_PAGE_TOKENS;
            Page one[] = {{pages + page * Page::BYTES}};
            if (key < stream.keys.end && first_head < heads.end)
                state.attend(op, queries, one, key, keys_of, false);
        }
    });

    __syncthreads();
#pragma unroll
    for (int r = 0; r < 2; r++) {
        float *record = (float *)shared_memory() +
                        (warp_index() * TILE + 8 * r + lane_index() / 4) * ls_record_floats(WIDTH);
        float log2_sum =
            state.finish(r, [&](int column, float2 pair) { *(float2 *)(record + column) = pair; });
        if (lane_index() % 4 == 0)
            record[WIDTH] = log2_sum;
    }
    __syncthreads();
}

/* Merges the records of the warps that had the same heads. */
template <int WIDTH>
LS_DEVICE void finish_run(const ls_attention &op, const decode_plan &plan, int row, range heads,
                          bool starts_job, bool ends_job) {
    int width = op.kv.value_width;
    for (int i = threadIdx.x; i < (heads.end - heads.first) * (WIDTH / 4); i += THREADS) {
        int head = i / (WIDTH / 4), column = i % (WIDTH / 4) * 4;
        if (column >= width)
            continue;
        blend merged = empty_blend();
        for (int record = head; record < LS_JOB_HEADS; record += plan.head_tiles * TILE)
            merged = combine(
                merged, read_record((float *)shared_memory() + record * ls_record_floats(WIDTH),
                                    WIDTH, column));
        merged = normalized(merged);
        if (starts_job && ends_job)
            write_output(op, row, heads.first + head, column, merged);
        else
            write_record(partial_record(plan, width, blockIdx.x, starts_job, head), width, column,
                         merged);
    }
    __syncthreads();
}

/* Calls attend(run) for each of the block's runs, in stages of KEYS keys. */
template <int KEYS, typename Attend>
LS_DEVICE void for_each_run(const ls_batch &batch, const ls_attention &op, const decode_plan &plan,
                            int own_page, Attend attend) {
    admit_next_kernel();
    auto row_stages = [&](const ls_row_span &span) {
        return job_stages<KEYS>(span, visible_keys(batch, op, span.phase, span.position)) *
               plan.jobs_per_row;
    };
    int total = find_span(batch.spans, batch.decode_spans, INT_MAX, row_stages).work_before;
    int run_stages = LS_CEIL_DIV(total, (int)gridDim.x);
    int next = blockIdx.x * run_stages, end = LS_MIN(next + run_stages, total);
    span_place place = find_span(batch.spans, batch.decode_spans, next, row_stages);

    while (next < end) {
        int row = place.span;
        ls_row_span span = batch.spans[row];
        range visible = visible_keys(batch, op, span.phase, span.position);
        int stages = job_stages<KEYS>(span, visible), done = next - place.work_before;
        if (done == stages * plan.jobs_per_row) {
            place = {row + 1, next};
            continue;
        }
        int job = done / stages, first = done % stages, count = LS_MIN(stages - first, end - next);
        int key = page_start(visible.first) + first * KEYS;
        range keys = {LS_MAX(key, visible.first), LS_MIN(key + count * KEYS, visible.end)};
        job_run run = {
            row, heads_of_job(op, plan, job),
            open_pages(pages_of(batch, span.slot), job / plan.jobs_per_group, keys, own_page),
            first == 0, first + count == stages};
        wait_for_inputs();
        if (first == 0 && threadIdx.x == 0)
            plan.splits[row * plan.jobs_per_row + job] = {
                (int)blockIdx.x, (next + stages - 1) / run_stages - (int)blockIdx.x + 1};
        attend(run);
        next += count;
    }
    wait_for_inputs();
}

template <typename Page>
static __global__ void __launch_bounds__(THREADS, ring<Page>::RESIDENT_BLOCKS)
    decode(ls_batch batch, ls_attention op, decode_plan plan) {
    using S = staging<Page::WIDTH>;
    for_each_run<S::KEYS>(batch, op, plan, S::own_page(), [&](const job_run &run) {
        attend_run<Page>(op, plan, run.row, run.heads, run.stream);
        finish_run<Page::WIDTH>(op, plan, run.row, run.heads, run.starts_job, run.ends_job);
    });
}

/* Shorter runs would write more bytes of records than they read of the cache. */
constexpr int WIDE_STAGE_KEYS = 4 * LS_PAGE_TOKENS;

static __global__ void __launch_bounds__(MAX_WIDE_THREADS)
    decode_wide(ls_batch batch, ls_attention op, decode_plan plan, wide_plan wide) {
    for_each_run<WIDE_STAGE_KEYS>(batch, op, plan, 0, [&](const job_run &run) {
        int first_head = run.heads.first + own_crew() * TILE, width = op.kv.value_width;
        auto query_of = [&](int i) {
            return first_head + i < run.heads.end
                       ? ls_vector_at(op.queries, run.row, first_head + i)
                       : nullptr;
        };
        wide_attention warp;
        warp.attend(op, wide, run.stream, query_of, [&](int) { return run.stream.keys; });
#pragma unroll
        for (int r = 0; r < 2; r++) {
            int head = first_head + 8 * r + lane_index() / 4;
            bool present = head < run.heads.end;
            if (run.starts_job && run.ends_job) {
                warp.store(op, r, present ? ls_vector_at(op.output, run.row, head) : nullptr);
                continue;
            }
            float *record =
                partial_record(plan, width, blockIdx.x, run.starts_job, head - run.heads.first);
            float log2_sum = warp.finish(op.kv, r, [&](int column, float2 pair) {
                if (present)
                    *(float2 *)(record + column) = pair;
            });
            if (present && warp.keeps_log_sum())
                record[width] = log2_sum;
        }
        __syncthreads(); /* the next run refills the ring */
    });
}

/* Blocks (x, all y) merge job x. A few neighbouring lanes share four columns of a head and divide
 * its records. Limit: two round trips to L2, for up to 32 records. */
static __global__ void __launch_bounds__(MERGE_THREADS)
    merge(const ls_row_span *spans, ls_attention op, decode_plan plan) {
    admit_next_kernel();
    int row = blockIdx.x / plan.jobs_per_row, width = op.kv.value_width;
    range heads = heads_of_job(op, plan, blockIdx.x % plan.jobs_per_row);
    bool padding = spans[row].slot == LS_PADDING;
    wait_for_inputs();
    ls_job_split split = padding ? ls_job_split{} : plan.splits[blockIdx.x];
    if (split.blocks <= 1)
        return;

    int lanes = 1;
    while (lanes < MERGE_MAX_LANES && lanes * BLEND_LOADS < split.blocks)
        lanes *= 2;
    int items = (heads.end - heads.first) * (width / 4) * lanes;
    for (int item = blockIdx.y * MERGE_THREADS + threadIdx.x; item - lane_index() < items;
         item += gridDim.y * MERGE_THREADS) {
        int quad = item / lanes, head = quad / (width / 4), column = quad % (width / 4) * 4;
        blend merged =
            combine_parts(item % lanes, lanes, item < items ? split.blocks : 0, [&](int part) {
                return read_record(
                    partial_record(plan, width, split.first_block + part, part == 0, head), width,
                    column);
            });
        merged = reduce_lanes(merged, lanes, [](blend a, blend b) { return combine(a, b); });
        if (item < items && item % lanes == 0)
            write_output(op, row, heads.first + head, column, normalized(merged));
    }
}

/* As many as are resident, up to `most_per_sm`, and have room for their records. */
static size_t block_count(const ls_cuda *cuda, const ls_attention *op, const decode_plan &plan,
                          int shared_bytes, int most_per_sm) {
    int fitting = cuda->sm_shared_bytes / (shared_bytes + cuda->reserved_shared_bytes);
    size_t resident = cuda->sm_count * LS_MIN(most_per_sm, fitting);
    size_t in_scratch = (cuda->scratch + cuda->scratch_bytes - (char *)plan.partials) /
                        ls_block_records_bytes(plan.job_heads, op->kv.value_width);
    return LS_MIN(resident, in_scratch);
}

template <typename Page>
static void launch_decode(ls_cuda *cuda, const ls_batch *batch, const ls_attention *op,
                          const decode_plan &plan) {
    using R = ring<Page>;
    /* In the end, the warps' records take the place of the stages. */
    int records_bytes = LS_JOB_HEADS * ls_record_floats(Page::WIDTH) * sizeof(float);
    int shared_bytes = LS_MAX(R::BYTES + plan.head_tiles * R::S::HEAD_BYTES, records_bytes);
    launch(cuda,
           {block_count(cuda, op, plan, shared_bytes, R::RESIDENT_BLOCKS), THREADS, shared_bytes},
           decode<Page>, without_host_spans(batch), *op, plan);
}

static void launch_wide(ls_cuda *cuda, const ls_batch *batch, const ls_attention *op,
                        const decode_plan &plan) {
    wide_plan wide = plan_wide(cuda, op->kv, plan.job_heads);
    size_t blocks = block_count(cuda, op, plan, wide.shared_bytes, MAX_CREWS / wide.crews);
    launch(cuda, {blocks, wide.crews * THREADS, wide.shared_bytes}, decode_wide,
           without_host_spans(batch), *op, plan, wide);
}

void ls_cuda_decode(ls_cuda *cuda, const ls_batch *batch, const ls_attention *op) {
    decode_plan plan = {};
    plan.job_heads = LS_MIN(largest_group(*op), is_wide(op->kv) ? LS_WIDE_JOB_HEADS : LS_JOB_HEADS);
    plan.jobs_per_group = LS_CEIL_DIV(largest_group(*op), plan.job_heads);
    plan.jobs_per_row = plan.jobs_per_group * used_kv_heads(*op);
    plan.head_tiles = plan.job_heads <= TILE ? 1 : plan.job_heads <= 2 * TILE ? 2 : WARPS;
    int jobs = batch->decode_spans * plan.jobs_per_row;
    plan.splits = (ls_job_split *)cuda->scratch;
    plan.partials = (float *)(cuda->scratch + ls_splits_bytes(jobs));
    (is_wide(op->kv) ? launch_wide : FOR_PAGES(launch_decode, op->kv))(cuda, batch, op, plan);

    int useful =
        LS_CEIL_DIV(plan.job_heads * (op->kv.value_width / 4) * MERGE_MAX_LANES, MERGE_THREADS);
    int slices = LS_MIN(useful, LS_CEIL_DIV(2 * cuda->sm_count, jobs));
    launch(cuda, {dim3(jobs, slices), MERGE_THREADS}, merge, batch->spans, *op, plan);
}
