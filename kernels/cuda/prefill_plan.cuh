/* How prefill attention divides its work into jobs, for all its kernels.
 *
 * A span is one sequence's chunk of the batch, and a row is one of its tokens. The host cuts the
 * spans into sections of at most 128 or 192 rows, which see nearly the same number of keys, and
 * sorts the sections so that the longest jobs come first. A section's queries for one KV head are
 * listed token by token, with the heads of the GQA group side by side. A job is as many of these
 * queries as a block takes at a time, so it reads a page once for the whole group.
 *
 * If the jobs would leave SMs idle, as when a short chunk follows a long context, each job's keys
 * are split among several jobs (split-KV). Those write partial results to scratch memory, and a
 * second kernel merges them. */
#ifndef LOCKSTEP_KERNELS_CUDA_PREFILL_PLAN_CUH
#define LOCKSTEP_KERNELS_CUDA_PREFILL_PLAN_CUH

#include "kernels/cuda/attention.cuh"

/* Keys are split in multiples of this, which no kernel's step straddles. */
constexpr int SPLIT_UNIT_KEYS = 128;

struct prefill_section {
    int first_row, rows, position, page_offset; /* as in ls_row_span */
    int table_offset;                           /* of its sequence in the batch's page table */
    int splits;                                 /* 1 if its keys are not split */
    int first_job;
    int first_partial_row; /* its partial results are [split][row][query head] from here on */
};

/* A kernel's argument, so it must leave room for the others within 4 KiB. A batch with more
 * sections takes several plans. */
struct prefill_plan {
    static constexpr int MAX_SECTIONS = 112;
    int block_queries;
    int section_count, job_count;
    float *partials;
    prefill_section sections[MAX_SECTIONS];
};
static_assert(sizeof(ls_batch) + sizeof(ls_attention) + sizeof(prefill_plan) <= 4096 - 64);

/* The number of pieces of `piece_keys` keys that cover `keys`, from the start of its first page. */
LS_INLINE int covering_pieces(range keys, int piece_keys) {
    return keys.first < keys.end ? LS_CEIL_DIV(keys.end - page_first_key(keys.first), piece_keys)
                                 : 0;
}

/* The number of pages that a span's rows read. */
LS_INLINE int span_pages(const ls_batch &batch, const ls_attention &op, const ls_row_span &span) {
    return span.slot == LS_PADDING ? 0
                                   : covering_pieces(keys_of_rows(batch, op, span), LS_PAGE_TOKENS);
}

/* The number of jobs that `rows` rows make for one KV head, before any split. */
LS_INLINE int kv_head_jobs(const ls_attention &op, int kv_head, int rows, int block_queries) {
    range heads = query_heads_of_kv_head(op, kv_head);
    return LS_CEIL_DIV(rows * (heads.end - heads.first), block_queries);
}

struct prefill_job {
    int section, kv_head, split;
    int first_query; /* in the list of its section and KV head */
    range keys;      /* all that any of its queries sees; {0, 0} for none */
};

/* Where a query's result goes: `op.output`, or if the keys are split, a partial result. That is the
 * normalised values in fp32, followed by the base-2 log-sum-exp. */
struct query_output {
    char *vector; /* NULL for a query past the end of its list */
    bool is_partial;

    /* Stores two neighbouring columns. */
    __device__ __forceinline__ void store(int column, float2 pair) const {
        if (is_partial)
            *(float2 *)((float *)vector + column) = pair;
        else
            *(uint32_t *)((ls_bf16 *)vector + column) = pack_bf16(pair.x, pair.y);
    }

    __device__ __forceinline__ void store_log2_sum(const ls_attention &op, float log2_sum) const {
        if (is_partial)
            ((float *)vector)[op.kv.value_width] = log2_sum;
        else
            store_log_sum_exp(op, (ls_bf16 *)vector, log2_sum);
    }
};

/* One head's partial result over one split. `row` counts from the start of the section. */
LS_DEVICE float *partial_at(const ls_attention &op, const prefill_plan &plan,
                            const prefill_section &section, int split, int row, int head) {
    size_t partial_row = section.first_partial_row + split * section.rows + row;
    return plan.partials +
           (partial_row * op.query_heads + head) * ls_partial_floats(op.kv.value_width);
}

/* The queries of a job. Query i counts from the job's first. One that lies past the end of the list
 * stands for the last one, and has no output. */
struct job_queries {
    const ls_attention &op;
    const prefill_plan &plan;
    const prefill_job &job;

    __device__ __forceinline__ const prefill_section &section() const {
        return plan.sections[job.section];
    }
    __device__ __forceinline__ range heads() const {
        return query_heads_of_kv_head(op, job.kv_head);
    }
    __device__ __forceinline__ int head_count() const { return heads().end - heads().first; }
    __device__ __forceinline__ int list_index(int i) const {
        return LS_MIN(job.first_query + i, section().rows * head_count() - 1);
    }
    /* The row within the section. */
    __device__ __forceinline__ int row(int i) const {
        return (unsigned)list_index(i) / head_count();
    }
    __device__ __forceinline__ bool has(int i) const {
        return list_index(i) == job.first_query + i;
    }
    __device__ __forceinline__ int batch_row(int i) const { return section().first_row + row(i); }
    __device__ __forceinline__ int head(int i) const {
        return heads().first + (unsigned)list_index(i) % head_count();
    }

    __device__ __forceinline__ const ls_bf16 *vector(int i) const {
        return ls_vector_at(op.queries, batch_row(i), head(i));
    }

    /* Those of the job's keys that query i sees. */
    __device__ __forceinline__ range keys(const ls_batch &batch, int i) const {
        range all = visible_keys(batch, op, section().page_offset, section().position + row(i));
        auto clamp = [&](int key) { return LS_MIN(LS_MAX(key, job.keys.first), job.keys.end); };
        return {clamp(all.first), clamp(all.end)};
    }

    /* Starts a warp's online softmax with any sinks, which only a query's first split counts. The
     * lane's row r, of ROWS, is query first_query + 8r + lane / 4. */
    template <int ROWS, typename Softmax>
    __device__ __forceinline__ void start_with_sinks(Softmax &state, int first_query) const {
        if (!op.sinks || job.split > 0)
            return;
#pragma unroll
        for (int r = 0; r < ROWS; r++)
            state.start_with_sink(r, sink_score(op, head(first_query + 8 * r + lane_index() / 4)));
    }

    __device__ __forceinline__ query_output output(int i) const {
        bool is_partial = section().splits > 1;
        char *vector = is_partial
                           ? (char *)partial_at(op, plan, section(), job.split, row(i), head(i))
                           : (char *)ls_vector_at(op.output, batch_row(i), head(i));
        return {has(i) ? vector : nullptr, is_partial};
    }
};

/* Part `split` of `keys`, if they are divided evenly into `splits` parts of whole units. */
LS_DEVICE range split_of(range keys, int split, int splits) {
    unsigned units = covering_pieces(keys, SPLIT_UNIT_KEYS);
    auto start = [&](int part) {
        return page_first_key(keys.first) + (int)(units * part / splits) * SPLIT_UNIT_KEYS;
    };
    range part = {LS_MAX(start(split), keys.first), LS_MIN(start(split + 1), keys.end)};
    return part.first < part.end ? part : range{};
}

/* Finds job `index` of the plan. A section's jobs are ordered by KV head, then queries, then split.
 * Only the first and the last KV head can have less than a whole GQA group. */
LS_DEVICE prefill_job find_job(const ls_batch &batch, const ls_attention &op,
                               const prefill_plan &plan, int index) {
    prefill_job job = {};
    job.keys.end = INT32_MAX; /* no bound until the job's own keys are known */
    for (int stride = 64; stride > 0; stride /= 2)
        if (job.section + stride < plan.section_count &&
            plan.sections[job.section + stride].first_job <= index)
            job.section += stride;
    static_assert(prefill_plan::MAX_SECTIONS <= 128, "the search starts with a stride of 64");
    const prefill_section &section = plan.sections[job.section];
    job.split = (unsigned)(index - section.first_job) % section.splits;
    unsigned block = (unsigned)(index - section.first_job) / section.splits;
    unsigned first_head_jobs = kv_head_jobs(op, 0, section.rows, plan.block_queries);
    if (block >= first_head_jobs) {
        unsigned group_jobs = LS_CEIL_DIV(section.rows * op.group, plan.block_queries);
        job.kv_head = 1 + (block - first_head_jobs) / group_jobs;
        block = (block - first_head_jobs) % group_jobs;
    }
    job.first_query = block * plan.block_queries;
    job_queries queries = {op, plan, job};
    job.keys =
        split_of({queries.keys(batch, 0).first, queries.keys(batch, plan.block_queries - 1).end},
                 job.split, section.splits);
    return job;
}

/* What planning needs to know about a kernel. */
struct prefill_kernel {
    int block_queries;
    int blocks_per_sm;
    void (*launch)(ls_cuda *, const ls_batch &, const ls_attention &, const prefill_plan &);
};

/* Plans the batch's prefill spans, runs `kernel` on them, and merges any splits.
 *
 * `widened_bytes` is 0 unless the cache is a dequantised copy that takes up so much of the start of
 * the scratch memory. The page table then lists just span_pages() of each span, in order.
 * It is written during the step, so the kernel must not read it before its dependency wait. */
void ls_cuda_run_prefill(ls_cuda *, const ls_batch &, const ls_attention &, const prefill_kernel &,
                         size_t widened_bytes = 0);

/* attention_prefill.cu: the mma.sync kernel that suits this cache. */
prefill_kernel ls_cuda_mma_prefill_kernel(const ls_cuda *, const ls_kv &);
/* hopper_prefill.cu: the wgmma kernel for the operation's widths in bf16. If there is none,
 * `launch` is NULL. */
prefill_kernel ls_cuda_hopper_prefill_kernel(const ls_attention &);
/* prefill_widen.cu: runs `kernel`, which reads bf16, on an 8-bit cache. */
void ls_cuda_run_widened_prefill(ls_cuda *, const ls_batch &, const ls_attention &,
                                 const prefill_kernel &);

#endif
