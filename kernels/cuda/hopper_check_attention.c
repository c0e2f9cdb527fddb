/* Runs attention on one random sequence twice, with the wgmma kernels and with the mma.sync ones,
 * and compares the results.
 *
 * The case has one KV head of the model's widths, so it runs only kernels that the model will use.
 * With MLA's latent cache it is a decode batch, and otherwise a prefill chunk. With so few heads
 * that a block takes several rows of a span, there is a second case with drafts. */
#include <math.h>

#include "base/arena.h"
#include "kernels/cuda/hopper_check.h"

enum {
    CONTEXT_TOKENS = 730, /* long enough for MLA to split a row, and ending inside a page */
    PAGES = LS_CEIL_DIV(CONTEXT_TOKENS, LS_PAGE_TOKENS),
    PREFILL_QUERIES = 400, /* tokens times heads; enough for a block to get a second job */
    DECODE_SPANS = 3,
    MMA_QUERIES = 16, /* a decode span needs more to run on wgmma */
    /* The case runs on this many SMs, or in decode on this many for every 64 heads. With so few,
     * each reuses its stages and takes several jobs or spans, and the middle decode span is split.
     */
    SHARING_SMS = 2,
    SCORE_DEVIATION = 2,
    MEAN_SINK = 7, /* near the log-sum-exp of the scores, so that a wrong sink shows */
};

/* Rounding makes the two results differ by under 1%, and a wrong key or weight by far more. This
 * bounds an output vector's relative error, and the absolute error of its log-sum-exp. */
static const float tolerance = 0.04F;

typedef struct {
    ls_row *rows;       /* [CONTEXT_TOKENS] */
    ls_row_span *spans; /* one for the whole sequence, then `query_spans` for its last tokens */
    int32_t *page_table;
    float *keys_and_values; /* [CONTEXT_TOKENS][elements_per_token] */
    ls_bf16 *queries;       /* [query_rows][heads][key width] */
    float *sinks;           /* [heads] */
    char *cache;
    ls_bf16 *outputs[2]; /* [use of wgmma][query_rows][heads][output_elements] */
} case_arrays;

typedef struct {
    ls_attention op;
    bool has_sinks;
    int query_rows, query_spans;
    int elements_per_token; /* of its key and its value together */
    int output_elements;    /* of an output vector and its log-sum-exp */
    case_arrays host, gpu;
} check_case;

/* `span_rows` is the rows of each decode span. */
static check_case describe_case(const ls_attention *shape, int span_rows) {
    int heads = LS_MIN(shape->query_heads, shape->group);
    ls_kv kv = shape->kv;
    kv.heads = 1;
    /* Prefill's wgmma kernel always reads bf16, since an 8-bit cache is dequantised for it. */
    kv.type = kv.latent ? kv.type : LS_KV_BF16;
    kv.page_stride_bytes = ls_head_page_bytes(kv);
    kv.head_stride_bytes = PAGES * kv.page_stride_bytes;
    return (check_case){
        .op = {.query_heads = heads,
               .group = heads,
               .kv = kv,
               .window = shape->window,
               /* The product of two uniform numbers from -1 to 1 has a deviation of 1/3. */
               .scale = SCORE_DEVIATION * 3 / sqrtf((float)kv.key_width),
               .cap = shape->cap,
               .with_log_sum_exp = true},
        .has_sinks = shape->sinks != NULL,
        .query_rows = kv.latent ? DECODE_SPANS * span_rows : LS_CEIL_DIV(PREFILL_QUERIES, heads),
        .query_spans = kv.latent ? DECODE_SPANS : 1,
        .elements_per_token = kv.key_width + (kv.latent ? 0 : kv.value_width),
        .output_elements = kv.value_width + LS_LOG_SUM_EXP_ELEMENTS};
}

static int query_count(const check_case *self) {
    return self->query_rows * self->op.query_heads;
}

/* Places the arrays in `memory`, and returns their total size. With NULL it only measures them. */
static size_t lay_out(const check_case *self, void *memory, case_arrays *arrays) {
    ls_arena arena = {.base = memory};
    LS_ARENA_ALLOC(&arena, arrays->rows, CONTEXT_TOKENS);
    LS_ARENA_ALLOC(&arena, arrays->spans, 1 + self->query_spans);
    LS_ARENA_ALLOC(&arena, arrays->page_table, PAGES);
    LS_ARENA_ALLOC(&arena, arrays->keys_and_values, CONTEXT_TOKENS * self->elements_per_token);
    LS_ARENA_ALLOC(&arena, arrays->queries, query_count(self) * self->op.kv.key_width);
    LS_ARENA_ALLOC(&arena, arrays->sinks, self->op.query_heads);
    LS_ARENA_ALLOC(&arena, arrays->cache, self->op.kv.head_stride_bytes);
    for (int i = 0; i < 2; i++)
        LS_ARENA_ALLOC(&arena, arrays->outputs[i], query_count(self) * self->output_elements);
    return arena.used_bytes;
}

static void fill_inputs(const check_case *self) {
    const case_arrays *host = &self->host;
    for (int i = 0; i < CONTEXT_TOKENS; i++)
        host->rows[i] = (ls_row){.position = i};
    host->spans[0] = (ls_row_span){.rows = CONTEXT_TOKENS};
    for (int i = 0, rows = self->query_rows / self->query_spans; i < self->query_spans; i++)
        host->spans[1 + i] =
            (ls_row_span){.first_row = i * rows,
                          .rows = rows,
                          .position = CONTEXT_TOKENS - self->query_rows + i * rows};
    for (int i = 0; i < PAGES; i++)
        host->page_table[i] = PAGES - 1 - i;
    for (int i = 0; i < CONTEXT_TOKENS * self->elements_per_token; i++)
        host->keys_and_values[i] = ls_case_uniform(1, i);
    for (int i = 0; i < query_count(self) * self->op.kv.key_width; i++)
        host->queries[i] = ls_to_bf16(ls_case_uniform(2, i));
    for (int i = 0; i < self->op.query_heads; i++)
        host->sinks[i] = MEAN_SINK + SCORE_DEVIATION * ls_case_uniform(3, i);
}

/* The batch of `count` consecutive spans, which have equal lengths. */
static ls_batch batch_of(const check_case *self, int first_span, int count) {
    const ls_row_span *span = &self->host.spans[first_span];
    int decode_spans = span->rows <= LS_MAX_DECODE_ROWS && self->op.kv.latent ? count : 0;
    return (ls_batch){.row_count = count * span->rows,
                      .span_count = count,
                      .decode_spans = decode_spans,
                      .draft_rows = decode_spans * (span->rows - 1),
                      .most_drafts = decode_spans ? span->rows - 1 : 0,
                      .rows = self->gpu.rows + span->position,
                      .spans = self->gpu.spans + first_span,
                      .host_spans = span,
                      .page_table = self->gpu.page_table,
                      .table_width = PAGES,
                      .stripe = {.cp_size = 1}};
}

/* Queues the work: storing the keys and values in the cache, and attending in both ways. */
static void run_both_kernels(ls_cuda *cuda, const check_case *self) {
    const ls_kernels *kernels = cuda->base.kernels;
    ls_attention op = self->op;
    op.kv.data = self->gpu.cache;
    op.sinks = self->has_sinks ? self->gpu.sinks : NULL;
    ls_batch sequence = batch_of(self, 0, 1), last_tokens = batch_of(self, 1, self->query_spans);
    kernels->rope_store(&cuda->base, &sequence,
                        &(ls_rope_store){.qkv = self->gpu.keys_and_values,
                                         .qkv_stride = self->elements_per_token,
                                         .kv = op.kv});
    /* A decode kernel may read old keys before it waits for the previous kernel. */
    cuda->in_pdl_chain = false;

    int sm_count = cuda->sm_count;
    int jobs_per_row = op.kv.latent ? LS_CEIL_DIV(op.query_heads, LS_JOB_QUERIES) : 1;
    cuda->sm_count = LS_MIN(sm_count, SHARING_SMS * jobs_per_row);
    op.queries = (ls_vectors){self->gpu.queries, op.query_heads * op.kv.key_width, op.kv.key_width};
    for (int use_wgmma = 0; use_wgmma < 2; use_wgmma++) {
        cuda->use_hopper_attention = use_wgmma;
        op.output = (ls_vectors){self->gpu.outputs[use_wgmma],
                                 op.query_heads * self->output_elements, self->output_elements};
        kernels->attention(&cuda->base, &last_tokens, &op);
    }
    cuda->sm_count = sm_count;
}

/* Compares two output vectors of `width` elements, each followed by its log-sum-exp. */
static bool vectors_agree(const ls_bf16 *expected, const ls_bf16 *found, int width) {
    float squared_error = 0, squared_norm = 0, expected_log_sum_exp, found_log_sum_exp;
    for (int i = 0; i < width; i++) {
        float value = ls_from_bf16(expected[i]), difference = ls_from_bf16(found[i]) - value;
        squared_error += difference * difference;
        squared_norm += value * value;
    }
    memcpy(&expected_log_sum_exp, expected + width, sizeof(float));
    memcpy(&found_log_sum_exp, found + width, sizeof(float));
    return sqrtf(squared_error) <= tolerance * sqrtf(squared_norm) &&
           fabsf(found_log_sum_exp - expected_log_sum_exp) <= tolerance;
}

static bool outputs_agree(const check_case *self) {
    for (int query = 0; query < query_count(self); query++) {
        size_t start = (size_t)query * self->output_elements;
        if (!vectors_agree(self->host.outputs[0] + start, self->host.outputs[1] + start,
                           self->op.kv.value_width))
            return false;
    }
    return true;
}

/* Runs the case in the given memory, and leaves `use_hopper_attention` set only if it has passed.
 */
static bool run_case(ls_cuda *cuda, check_case *self, const ls_case_memory *memory,
                     ls_error *error) {
    lay_out(self, memory->host, &self->host);
    lay_out(self, memory->gpu, &self->gpu);
    fill_inputs(self);
    ls_case_memory_upload(memory);
    run_both_kernels(cuda, self);
    if (!ls_case_memory_download(memory, "attention", error))
        return false;
    cuda->use_hopper_attention = outputs_agree(self);
    return true;
}

/* Runs the case for decode spans of `span_rows` rows, or for prefill, if it would use wgmma. */
static bool check_shape(ls_cuda *cuda, const ls_attention *shape, int span_rows, ls_error *notice,
                        ls_error *error) {
    ls_device *device = &cuda->base;
    check_case self = describe_case(shape, span_rows);
    if (!ls_hopper_mla_suits(cuda, &self.op, span_rows) && !ls_hopper_prefill_suits(cuda, &self.op))
        return true;
    ls_case_memory memory;
    bool ok = ls_case_memory_allocate(&memory, device, lay_out(&self, NULL, &self.host), error) &&
              run_case(cuda, &self, &memory, error);
    ls_case_memory_free(&memory);
    if (ok && !cuda->use_hopper_attention)
        ls_error_set(notice,
                     "on %s, wgmma attention gives wrong results for heads of width %d, so the "
                     "slower mma.sync kernels are used",
                     device->name, shape->kv.key_width);
    return ok;
}

bool ls_cuda_check_attention(ls_device *device, const ls_attention *shape, ls_error *notice,
                             ls_error *error) {
    ls_cuda *cuda = ls_cuda_of(device);
    int heads = LS_MIN(shape->query_heads, shape->group);
    if (heads == 0 || device->deterministic)
        return true;
    if (!check_shape(cuda, shape, 1, notice, error))
        return false;
    int span_rows = LS_MIN(LS_MAX(MMA_QUERIES / heads + 1, 2), LS_MAX_DECODE_ROWS);
    bool takes_several_rows = shape->kv.latent && 2 * heads <= LS_JOB_QUERIES;
    return !takes_several_rows || check_shape(cuda, shape, span_rows, notice, error);
}
