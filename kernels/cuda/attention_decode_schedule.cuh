/* Divides the keys of a decode batch among the blocks of attention_decode.cu (split-KV). Each block
 * works out its own part from the spans in device memory, so the launch does not depend on them.
 * That file explains the terms. */
#ifndef LOCKSTEP_KERNELS_CUDA_ATTENTION_DECODE_SCHEDULE_CUH
#define LOCKSTEP_KERNELS_CUDA_ATTENTION_DECODE_SCHEDULE_CUH

#include <limits.h>

#include "kernels/cuda/attention_decode.cuh"

/* The jobs in which `rows` rows attend to `keys`. Each job takes `job_stages` stages, and all of
 * them together take `stages`. */
struct job_list {
    int rows;
    range keys;
    int job_stages, stages;
};

/* A stage has KEYS keys. A job that sees no key still takes one, which writes its zero output. */
template <int KEYS>
LS_DEVICE job_list list_jobs(const decode_plan &plan, int rows, range keys) {
    int job_stages = LS_MAX(LS_CEIL_DIV(keys.end - page_first_key(keys.first), KEYS), 1);
    int row_tiles = rows <= 1 ? rows : LS_CEIL_DIV(rows, plan.job_rows); /* seldom a division */
    return {rows, keys, job_stages, job_stages * row_tiles * plan.jobs_per_row};
}

/* A span's jobs. Both lists start at its first row. Only the first span of a prefix group has jobs
 * for the shared keys, and those take the rows of the whole group. */
template <int KEYS>
struct span_jobs {
    job_list shared, own;

    /* `span` is an element of batch.spans, and not a copy. */
    __device__ __forceinline__ span_jobs(const ls_batch &batch, const ls_attention &op,
                                         const decode_plan &plan, const ls_row_span &span) {
        ls_prefix_group group = span.prefix_group;
        int shared_keys = 0, group_rows = 0;
        if (group.size > 0 && plan.job_rows > 1 && op.window == 0)
            shared_keys = ls_local_keys_before(batch.stripe, span.page_offset, group.tokens);
        if (shared_keys > 0 && group.index == 0) {
            const ls_row_span &last = (&span)[group.size - 1];
            group_rows = last.first_row + last.rows - span.first_row;
        }
        range own_keys = keys_of_rows(batch, op, span);
        own_keys.first += shared_keys;
        shared = list_jobs<KEYS>(plan, group_rows, {0, shared_keys});
        own = list_jobs<KEYS>(plan, span.slot == LS_PADDING ? 0 : span.rows, own_keys);
    }

    __device__ int stages() const { return shared.stages + own.stages; }
};

/* A block's part of a job. */
struct job_run {
    int first_row, rows;
    range heads;
    page_stream stream;
    /* The keys that the job's row number `lane` sees. Lanes past its rows repeat the last one. All
     * rows see the whole of a shared prefix, so then there may be more rows than lanes. */
    range lane_keys;
    bool shared;     /* the keys are a shared prefix */
    bool starts_job; /* the run has the job's first keys */
    bool is_final;   /* its results need no merge */

    /* The row and head of the job's query i, and whether the job has such a query. */
    __device__ job_query query(const decode_plan &plan, int i) const {
        return query_of_job(plan, first_row, rows, heads, i);
    }

    /* The keys that query i sees. A whole warp calls it. */
    __device__ range keys_of_query(const decode_plan &plan, int i) const {
        return keys_by_lane(lane_keys)(i / plan.job_heads % WARP);
    }

    /* The keys that all the queries see. A whole warp calls it. */
    __device__ range common_keys() const {
        return {__shfl_sync(ALL_LANES, lane_keys.first, WARP - 1),
                __shfl_sync(ALL_LANES, lane_keys.end, 0)};
    }

    /* Where this run stores the partial result of query i. */
    __device__ float *partial(const ls_attention &op, const decode_plan &plan, int i) const {
        job_query found = query(plan, i);
        return starts_job ? first_partial(op, plan, found.row, found.head, shared)
                          : later_partial(op, plan, blockIdx.x, i);
    }
};

/* Finds this block's share of all the stages, of KEYS keys each, and calls attend(run) for its
 * part of each job. `warp_page` is the page of a stage that this warp copies. */
template <int KEYS, typename Attend>
LS_DEVICE void for_each_run(const ls_batch &batch, const ls_attention &op, const decode_plan &plan,
                            int warp_page, Attend attend) {
    launch_dependents();
    auto span_stages = [&](const ls_row_span &span) {
        return span_jobs<KEYS>(batch, op, plan, span).stages();
    };
    int total = find_span(batch.spans, batch.decode_spans, INT_MAX, span_stages).work_before;
    int run_stages = LS_CEIL_DIV(total, (int)gridDim.x);
    /* This block takes stages `next` to `end`, in the numbering over all spans and jobs. */
    int next = blockIdx.x * run_stages, end = LS_MIN(next + run_stages, total);
    span_position place = find_span(batch.spans, batch.decode_spans, next, span_stages);

    while (next < end) {
        const ls_row_span &span = batch.spans[place.span];
        span_jobs<KEYS> work(batch, op, plan, span);
        int done = next - place.work_before; /* the span's stages before the run */
        if (done == work.stages()) {
            place = {place.span + 1, next};
            continue;
        }
        bool shared = done < work.shared.stages;
        bool has_prefix = work.shared.keys.end > 0;
        job_list jobs = shared ? work.shared : work.own;
        done -= shared ? 0 : work.shared.stages;
        /* The run has `count` stages from `first` on, of the list's job number `index`. That job
         * has the heads of `job`, and the list's rows from `skipped_rows` on. */
        int index = (unsigned)done / jobs.job_stages, first = (unsigned)done % jobs.job_stages;
        int count = LS_MIN(jobs.job_stages - first, end - next);
        int job = index, skipped_rows = 0;
        for (; job >= plan.jobs_per_row; job -= plan.jobs_per_row)
            skipped_rows += plan.job_rows;
        int rows = LS_MIN(jobs.rows - skipped_rows, plan.job_rows);
        int lane_position = span.position + skipped_rows + LS_MIN(lane_index(), rows - 1);
        int key = page_first_key(jobs.keys.first) + first * KEYS;
        range keys = {LS_MAX(key, jobs.keys.first), LS_MIN(key + count * KEYS, jobs.keys.end)};
        job_run run = {span.first_row + skipped_rows,
                       rows,
                       query_heads_of_job(op, plan, job),
                       open_page_stream(page_table_of(batch, span.slot), job / plan.jobs_per_group,
                                        keys, warp_page),
                       shared ? keys : visible_keys(batch, op, span.page_offset, lane_position),
                       shared,
                       /* starts_job: */ first == 0,
                       /* is_final: */ count == jobs.job_stages && !has_prefix};
        wait_for_previous_kernel();
        if (run.starts_job && (int)threadIdx.x < rows)
            record_split(plan, run.first_row, threadIdx.x, job,
                         {(int)blockIdx.x, (next + jobs.job_stages - 1) / run_stages + 1}, shared,
                         has_prefix);
        attend(run);
        next += count;
    }
    wait_for_previous_kernel();
}

#endif
