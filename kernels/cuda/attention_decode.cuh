/* What the split-KV decode kernels share with the kernel that merges their results: how a launch is
 * divided into jobs, and where in scratch memory each partial result goes. attention_decode.cu
 * explains the terms. */
#ifndef LOCKSTEP_KERNELS_CUDA_ATTENTION_DECODE_CUH
#define LOCKSTEP_KERNELS_CUDA_ATTENTION_DECODE_CUH

#include "kernels/cuda/attention.cuh"

/* How a launch is divided into jobs, and where its partial results go. Query i of a job is head
 * i % job_heads of row i / job_heads. The index [shared] is 1 for the shared prefix and 0 for
 * the row's own keys. */
struct decode_plan {
    int jobs_per_group, jobs_per_row; /* the jobs among which a row's heads are divided */
    int job_heads, job_rows;          /* upper limits */
    ls_job_split *splits;             /* [row][jobs_per_row][shared] */
    float *first_partials;            /* [row][query head][shared], by a job's first block */
    float *later_partials;            /* [block][query], for a job begun by an earlier block */
};

/* The record of which blocks took a part of a row's job: of the job over its shared prefix if
 * `shared`, or else of that over its own keys. */
LS_DEVICE ls_job_split &split_of(const decode_plan &plan, int row, int job, bool shared) {
    return plan.splits[2 * (row * plan.jobs_per_row + job) + shared];
}

/* Tells the merge kernel which `blocks` have a part of a job. The job's first block calls it for
 * each of its rows, first_row + `row_in_job`. A row without a shared prefix has no other job that
 * could write the record for that. */
LS_DEVICE void record_split(const decode_plan &plan, int first_row, int row_in_job, int job,
                            range blocks, bool shared, bool has_prefix) {
    int row = first_row + row_in_job;
    split_of(plan, row, job, shared) = {blocks.first, blocks.end - blocks.first,
                                        row_in_job * plan.job_heads};
    if (!has_prefix)
        split_of(plan, row, job, true) = {};
}

/* Where the block that has a job's first keys stores its partial result for a head. `shared`
 * selects the job over the shared prefix rather than the row's own keys. */
LS_DEVICE float *first_partial(const ls_attention &op, const decode_plan &plan, int row, int head,
                               bool shared) {
    size_t partial = 2 * (row * op.query_heads + head) + shared;
    return plan.first_partials + partial * ls_partial_floats(op.kv.value_width);
}

/* Where a block stores a partial result of the job that it continues from the previous block. A
 * block continues at most one job. */
LS_DEVICE float *later_partial(const ls_attention &op, const decode_plan &plan, int block,
                               int query) {
    int partial = block * plan.job_rows * plan.job_heads + query;
    return plan.later_partials + partial * ls_partial_floats(op.kv.value_width);
}

/* The query heads of a job. The range is empty for the last jobs of a GQA group that this rank
 * has only part of. */
LS_DEVICE range query_heads_of_job(const ls_attention &op, const decode_plan &plan, int job) {
    range group = query_heads_of_kv_head(op, job / plan.jobs_per_group);
    int first = group.first + job % plan.jobs_per_group * plan.job_heads;
    return {first, LS_MIN(first + plan.job_heads, group.end)};
}

struct job_query {
    int row, head;
    bool present;
};

/* The row and head of query i in a job of these rows and heads, and whether it has such a query. */
LS_DEVICE job_query query_of_job(const decode_plan &plan, int first_row, int rows, range heads,
                                 int i) {
    int row = i / plan.job_heads, head = heads.first + i % plan.job_heads;
    return {first_row + row, head, row < rows && head < heads.end};
}

/* The grid size: as many blocks as can be resident at once and have scratch for their partial
 * results. */
static inline size_t block_count(const ls_cuda *cuda, const ls_attention *op,
                                 const decode_plan &plan, int blocks_per_sm) {
    size_t in_scratch = (cuda->scratch + cuda->scratch_bytes - (char *)plan.later_partials) /
                        ls_partials_bytes(plan.job_rows * plan.job_heads, op->kv.value_width);
    return LS_MIN((size_t)cuda->sm_count * blocks_per_sm, in_scratch);
}

/* hopper_mla.cu: launches its kernel. The plan must have jobs of up to LS_JOB_QUERIES queries. It
 * reads a shared prefix for each span. */
void ls_hopper_mla_launch(ls_cuda *cuda, const ls_batch *batch, const ls_attention *op,
                          const decode_plan &plan);

#endif
