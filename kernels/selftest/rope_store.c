/* Checks `rope_store`: its norms, RoPE and smoothing, the queries that it writes, and the keys and
 * values that it caches.
 *
 * Smoothing multiplies each channel of the queries and keys by a factor, as in SmoothQuant. An
 * 8-bit cache stores a key as its offset from a zero point, the key of its page's first token. A
 * latent cache is MLA's, which stores no values. With context parallelism (CP), each rank stores
 * only some pages. A case is written {query heads, KV heads, key width, value width, RoPE pairs,
 * options, batch}. */
#include "kernels/selftest/checks.h"
#include "kernels/selftest/norm.h"
#include "kernels/selftest/probe.h"
#include "kernels/selftest/quantise.h"
#include "kernels/selftest/vectors.h"

typedef struct {
    int query_norm, key_norm, value_norm; /* the norms' widths; 0 for no norm */
    int rotary_start;
    bool interleaved, smoothed, latent;
} rope_options;

typedef struct {
    int query_heads, kv_heads, key_width, value_width, pairs;
    rope_options options;
    batch_shape batch;
} rope_case;

/* Returns where a key head starts in a row of `qkv`, which holds the queries, keys and values. */
static int key_offset(const ls_rope_store *op, int head) {
    return (op->query_heads + head) * op->kv.key_width;
}

/* Returns where a value head starts in a row of `qkv`, which holds the queries, keys and values. */
static int value_offset(const ls_rope_store *op, int head) {
    return key_offset(op, op->kv.heads) + head * op->kv.value_width;
}

/* Returns an operation with random operands on the host. Padding rows are NaN, and so is each row
 * past its last head. */
static ls_rope_store random_rope_store(const rope_case *c, const host_batch *batch,
                                       ls_kv_type type) {
    rope_options options = c->options;
    ls_rope_store op = {
        .query_heads = c->query_heads,
        .query_norm = random_norm(options.query_norm, c->key_width),
        .key_norm = random_norm(options.key_norm, c->key_width),
        .value_norm = random_norm(options.value_norm, c->value_width),
        .rotations = c->pairs ? random_floats((size_t)batch->row_count * c->pairs * 2, 1) : NULL,
        .pairs = c->pairs,
        .rotary_start = options.rotary_start,
        .interleaved = options.interleaved,
        .kv = {.heads = c->kv_heads,
               .key_width = c->key_width,
               .value_width = c->value_width,
               .type = type,
               .latent = options.latent},
    };
    /* The epsilons differ, so that using the wrong norm's is detected. */
    op.key_norm.epsilon /= 10;
    op.value_norm.epsilon *= 10;
    if (options.smoothed)
        op.smoothing = random_floats(value_offset(&op, 0), 8);
    int value_heads = options.latent ? 0 : c->kv_heads;
    op.qkv_stride = LS_ROUND_UP(value_offset(&op, value_heads), LS_TILE) + c->pairs % 2 * LS_TILE;
    float *qkv = host_poison((size_t)batch->row_count * op.qkv_stride, sizeof *qkv);
    for (int row = 0; row < batch->row_count; row++) {
        if (batch->rows[row].slot == LS_PADDING)
            continue;
        float *elements = qkv + row * op.qkv_stride;
        for (int head = 0; head < c->query_heads + c->kv_heads; head++)
            fill_norm_input(elements + head * c->key_width, c->key_width);
        for (int head = 0; head < value_heads; head++)
            fill_norm_input(elements + value_offset(&op, head), c->value_width);
    }
    op.qkv = qkv;
    return op;
}

/* Computes a query or key head after its norm, RoPE and smoothing. Key heads are numbered on from
 * the query heads. */
static void reference_head(reference_sum *sums, const ls_rope_store *op, int row, int head) {
    int width = op->kv.key_width, pairs = op->pairs;
    double x[LS_MAX_HEAD_WIDTH] = {0};
    reference_norm(x, op->qkv + row * op->qkv_stride + head * width, width,
                   head < op->query_heads ? op->query_norm : op->key_norm);
    double cosines[LS_MAX_HEAD_WIDTH] = {0}, sine_terms[LS_MAX_HEAD_WIDTH] = {0};
    for (int i = 0; i < width; i++)
        cosines[i] = 1;
    for (int pair = 0; pair < pairs; pair++) {
        const float *rotation = op->rotations + (row * pairs + pair) * 2;
        int first = op->rotary_start + (op->interleaved ? 2 * pair : pair);
        int second = first + (op->interleaved ? 1 : pairs);
        cosines[first] = cosines[second] = rotation[0];
        sine_terms[first] = -x[second] * rotation[1];
        sine_terms[second] = x[first] * rotation[1];
    }
    for (int i = 0; i < width; i++) {
        double factor = op->smoothing ? op->smoothing[head * width + i] : 1;
        add_term(&sums[i], x[i] * cosines[i] * factor);
        add_term(&sums[i], sine_terms[i] * factor);
    }
}

/* Returns the error bound of an element that is computed in fp32 and rounded to bf16. */
static double bf16_error(const reference_sum *number) {
    return error_after_rounding(number->value, FP32_SLACK * number->sum_of_magnitudes);
}

static void check_query(const ls_rope_store *op, int row, int head, const host_vectors *actual) {
    reference_sum query[LS_MAX_HEAD_WIDTH] = {0};
    reference_head(query, op, row, head);
    for (int i = 0; i < actual->width; i++)
        expect_near("queries", row, head * actual->width + i, element_of(actual, row, head, i),
                    query[i].value, bf16_error(&query[i]));
}

/* Returns the error bound of a cached element whose error before quantisation is `rounding`.
 * `offset` is its distance from its zero point, and `largest` the largest such in its vector.
 *
 * An 8-bit cache may quantise before or after rounding to bf16, so only a bound can be checked
 * here. cache.c checks the exact results, with inputs for which both orders agree. */
static double cached_error(ls_kv_type type, double number, double rounding, double offset,
                           double largest) {
    if (type == LS_KV_BF16)
        return rounding;
    double error = rounding + quantising_error(type, offset, largest);
    return error_after_rounding(fmax(fabs(number), offset), error);
}

/* Compares a key that was read back from the cache with the reference. `zero_point_row` is the row
 * of its page's first token. */
static void check_key(const ls_rope_store *op, int row, int zero_point_row, int head,
                      const float *actual) {
    reference_sum key[LS_MAX_HEAD_WIDTH] = {0}, zero_point[LS_MAX_HEAD_WIDTH] = {0};
    double offsets[LS_MAX_HEAD_WIDTH] = {0}, largest = 0;
    int width = op->kv.key_width;
    reference_head(key, op, row, op->query_heads + head);
    reference_head(zero_point, op, zero_point_row, op->query_heads + head);
    for (int i = 0; i < width; i++) {
        offsets[i] = fabs(key[i].value - zero_point[i].value) + bf16_error(&key[i]) +
                     bf16_error(&zero_point[i]);
        largest = fmax(largest, offsets[i]);
    }
    /* Keys are read back through a log-sum-exp (probe.h), whose error near zero is absolute, not
     * relative. */
    for (int i = 0; i < width; i++)
        expect_near("keys", row, head * width + i, actual[i], key[i].value,
                    FP32_SLACK + cached_error(op->kv.type, key[i].value, bf16_error(&key[i]),
                                              offsets[i], largest));
}

/* Compares a value that was read back from the cache with the reference. */
static void check_value(const ls_rope_store *op, int row, int head, const float *actual) {
    double value[LS_MAX_HEAD_WIDTH] = {0}, largest = 0;
    reference_norm(value, op->qkv + row * op->qkv_stride + value_offset(op, head),
                   op->kv.value_width, op->value_norm);
    for (int i = 0; i < op->kv.value_width; i++)
        largest = fmax(largest, error_after_rounding(value[i], 0) + fabs(value[i]));
    for (int i = 0; i < op->kv.value_width; i++) {
        /* Without a norm the input is exact, so the direction of its rounding is known. */
        double expected = op->value_norm.gain ? value[i] : round_to_bf16(value[i]);
        double rounding = 0;
        if (op->value_norm.gain)
            rounding = error_after_rounding(expected, FP32_SLACK * fabs(expected));
        else if (op->kv.type != LS_KV_BF16)
            rounding = fabs(value[i] - expected);
        expect_near(
            "values", row, value_offset(op, head) + i, actual[i], expected,
            cached_error(op->kv.type, expected, rounding, fabs(expected) + rounding, largest));
    }
}

/* Returns the operation with its inputs, for `rows` rows, copied to the device. */
static ls_rope_store uploaded_inputs(const ls_rope_store *host, int rows) {
    int width = host->kv.key_width;
    ls_rope_store op = *host;
    op.qkv = uploaded(host->qkv, rows * host->qkv_stride, sizeof(float));
    op.query_norm = uploaded_norm(host->query_norm, width);
    op.key_norm = uploaded_norm(host->key_norm, width);
    op.value_norm = uploaded_norm(host->value_norm, host->kv.value_width);
    op.rotations = uploaded_if_any(host->rotations, rows * host->pairs * 2, sizeof(float));
    op.smoothing = uploaded_if_any(host->smoothing, value_offset(host, 0), sizeof(float));
    return op;
}

/* Runs the operation for the batch's CP rank, and checks all the queries, and the keys and values
 * that this rank stores. */
static void check_cp_rank(const ls_rope_store *host, const host_batch *batch) {
    int width = host->kv.key_width;
    host_vectors queries = poisoned_vectors(batch->row_count, host->query_heads, width, false);
    ls_rope_store op = uploaded_inputs(host, batch->row_count);
    op.queries = uploaded_vectors(&queries);
    op.kv = poisoned_cache(host->kv, batch->pages);
    ls_batch on_device = uploaded_batch(batch);
    RUN(rope_store, &on_device, &op);

    queries = downloaded_vectors(queries, op.queries);
    check_other_pages_untouched(batch, op.kv);
    cache_contents contents = op.kv.heads ? read_cache_back(batch, op.kv) : (cache_contents){0};
    for (int row = 0; row < batch->row_count; row++) {
        ls_row r = batch->rows[row];
        for (int head = 0; r.slot != LS_PADDING && head < op.query_heads; head++)
            check_query(host, row, head, &queries);
        for (int head = 0; row_is_on_rank(batch, r) && head < op.kv.heads; head++) {
            int index = row * op.kv.heads + head;
            check_key(host, row, row - r.position % LS_PAGE_TOKENS, head,
                      contents.keys + index * width);
            if (!op.kv.latent) /* cache.c checks a latent cache's values */
                check_value(host, row, head, contents.values + index * op.kv.value_width);
        }
    }
}

/* Checks one case on each of its CP ranks. Every sequence's new tokens must start at the beginning
 * of a page, so that reading the cache back finds no NaN earlier in that page. cache.c covers
 * storing into partly filled pages. */
static void check_rope_store(const rope_case *c, ls_kv_type type) {
    begin_case("rope_store: %d query and %d KV heads, key width %d, value width %d, %d RoPE pairs, "
               "key norm width %d, %s, %d CP ranks",
               c->query_heads, c->kv_heads, c->key_width, c->value_width, c->pairs,
               c->options.key_norm, kv_type_names[type], LS_MAX(c->batch.cp_size, 1));
    host_batch batch = make_batch(&c->batch);
    const ls_rope_store host = random_rope_store(c, &batch, type);
    set_up_workspace(
        batch_limits(&batch, LS_MAX(c->query_heads, c->kv_heads * PROBE_GROUP), host.kv));
    for (int cp_rank = 0; cp_rank < batch.stripe.cp_size; cp_rank++) {
        batch = batch_on_cp_rank(batch, &c->batch, cp_rank);
        check_cp_rank(&host, &batch);
    }
    end_case();
}

/* Gives one element of every seventh row's keys or values a number that no cache can store. */
static void plant_unstorable_numbers(const ls_rope_store *op, int rows) {
    static const float numbers[] = {NAN, -INFINITY, 0x1p127F};
    int first = key_offset(op, 0), end = value_offset(op, op->kv.latent ? 0 : op->kv.heads);
    for (int row = 0; first < end && row < rows; row += 7)
        ((float *)op->qkv)[row * op->qkv_stride + random_between(first, end - 1)] =
            numbers[row % LS_COUNT(numbers)];
}

/* Runs the operation on the batch's rows, with one call for every `call_rows` of them. */
static void store_in_calls(ls_batch batch, ls_rope_store op, int call_rows) {
    for (int left = batch.row_count; left > 0; left -= call_rows) {
        ls_batch part = {.row_count = LS_MIN(left, call_rows),
                         .rows = batch.rows + batch.row_count - left,
                         .page_table = batch.page_table,
                         .table_width = batch.table_width,
                         .stripe = batch.stripe};
        RUN(rope_store, &part, &op);
        if (left <= call_rows)
            return;
        op.qkv += call_rows * op.qkv_stride;
        op.rotations = op.pairs ? op.rotations + call_rows * op.pairs * 2 : NULL;
        op.queries.data = ls_vector_at(op.queries, call_rows, 0);
    }
}

static bool are_equal_on_device(const void *one, const void *other, size_t bytes) {
    return memcmp(downloaded(one, bytes, 1), downloaded(other, bytes, 1), bytes) == 0;
}

/* A back end may treat many rows differently from few, but must store the same bits. This stores a
 * long batch in one call, and again a few rows at a time. */
static void check_many_rows(rope_case c, ls_kv_type type, batch_shape shape) {
    enum { FEW_ROWS = 8 };
    c.pairs -= c.pairs % 2; /* as in every real model */
    begin_case("rope_store, many rows: %d query and %d KV heads, key width %d, value width %d, %d "
               "RoPE pairs, %s, %d CP ranks",
               c.query_heads, c.kv_heads, c.key_width, c.value_width, c.pairs, kv_type_names[type],
               LS_MAX(shape.cp_size, 1));
    host_batch batch = make_batch(&shape);
    const ls_rope_store host = random_rope_store(&c, &batch, type);
    plant_unstorable_numbers(&host, batch.row_count);
    set_up_workspace(batch_limits(&batch, c.query_heads, host.kv));
    host_vectors queries = poisoned_vectors(batch.row_count, c.query_heads, c.key_width, false);
    ls_batch on_device = uploaded_batch(&batch);
    ls_rope_store together = uploaded_inputs(&host, batch.row_count);
    together.queries = uploaded_vectors(&queries);
    together.kv = poisoned_cache(host.kv, batch.pages);
    size_t cache_bytes = kv_cache_bytes(together.kv);
    ls_rope_store apart = together;
    apart.queries = uploaded_vectors(&queries);
    apart.kv.data = poisoned_device_array(cache_bytes, 1);

    RUN(rope_store, &on_device, &together);
    store_in_calls(on_device, apart, FEW_ROWS);
    expect(are_equal_on_device(together.kv.data, apart.kv.data, cache_bytes), "the caches differ");
    host_vectors one = downloaded_vectors(queries, together.queries);
    host_vectors other = downloaded_vectors(queries, apart.queries);
    for (int row = 0; row < batch.row_count; row++)
        for (int head = 0; batch.rows[row].slot != LS_PADDING && head < c.query_heads; head++)
            expect(memcmp(ls_vector_at(one.host, row, head), ls_vector_at(other.host, row, head),
                          c.key_width * sizeof(ls_bf16)) == 0,
                   "head %d of row %d's queries differs", head, row);
    end_case();
}

/* Runs each case in bf16, and alternately in INT8 or FP8; and then the same with many rows. */
static void check_cases(const rope_case *cases, int count) {
    for (int i = 0; i < count; i++) {
        const ls_kv_type types[] = {LS_KV_BF16, i % 2 ? LS_KV_FP8 : LS_KV_INT8};
        batch_shape many = {.contexts = {17, LS_PADDING, 1},
                            .chunks = {{16, 35 + i}, {0, 2}},
                            .cp_size = i % 3 == 2 ? 2 : 1};
        for (int j = 0; j < LS_COUNT(types); j++) {
            check_rope_store(&cases[i], types[j]);
            check_many_rows(cases[i], types[j], many);
        }
    }
}

void rope_store_norms_rotates_and_stores(void) {
    static const rope_case cases[] = {
        {1, 1, 16, 16, 8, {0}, {.contexts = {1}}},
        {5,
         2,
         32,
         32,
         12,
         {.query_norm = 24, .key_norm = 24, .smoothed = true},
         {.contexts = {17, LS_PADDING, 1}, .chunks = {{0, 17}, {32, 3}}}},
        {3,
         3,
         48,
         16,
         20,
         {.query_norm = 40, .key_norm = 40},
         {.contexts = {LS_PADDING, 33}, .chunks = {{16, 16}}}},
        {9, 3, 64, 64, 32, {.smoothed = true}, {.contexts = {49, 1, 17}, .chunks = {{0, 5}}}},
        {2,
         1,
         16,
         48,
         5,
         {.query_norm = 10, .key_norm = 10, .smoothed = true},
         {.chunks = {{48, 67}}}},
        {4, 1, 80, 96, 17, {0}, {.contexts = {100001}, .chunks = {{131072, 2}}, .window = 1}},
        {7, 1, 96, 80, 48, {.query_norm = 96, .key_norm = 96}, {.contexts = {1, 65}}},
        {33,
         2,
         128,
         128,
         64,
         {.query_norm = 128, .key_norm = 128, .smoothed = true},
         {.contexts = {17, LS_PADDING}, .chunks = {{0, 2}}}},
        {2,
         1,
         256,
         256,
         128,
         {.query_norm = 256, .key_norm = 256},
         {.contexts = {1}, .chunks = {{16, 2}}}},
        {2, 2, 32, 32, 0, {.smoothed = true}, {.contexts = {1}, .chunks = {{0, 9}}}},
    };
    check_cases(cases, LS_COUNT(cases));

    /* Enough heads and rows to fill a large GPU. */
    check_many_rows((rope_case){88, 4, 16, 16, 8, {0}, {.contexts = {0}}}, LS_KV_FP8,
                    (batch_shape){.contexts = {1}, .chunks = {{0, 370}}});
}

/* The forms that model families need: MLA's normalised latent followed by a RoPE key, normalised
 * values, partial RoPE, and layers that have only queries or only keys and values. */
void rope_store_for_each_model_family(void) {
    static const batch_shape few = {.contexts = {17}, .chunks = {{0, 2}}};
    static const batch_shape more = {.contexts = {1, LS_PADDING}, .chunks = {{16, 18}}};
    const rope_case cases[] = {
        {2,
         1,
         576,
         512,
         32,
         {.key_norm = 512, .rotary_start = 512, .interleaved = true, .latent = true},
         few},
        {5, 1, 288, 256, 16, {.key_norm = 256, .rotary_start = 256, .latent = true}, few},
        {0,
         1,
         48,
         32,
         4,
         {.key_norm = 24, .rotary_start = 32, .interleaved = true, .latent = true},
         more},
        {3,
         1,
         48,
         32,
         7,
         {.key_norm = 32, .rotary_start = 32, .smoothed = true, .latent = true},
         more},
        {9, 0, 192, 128, 32, {.rotary_start = 128, .interleaved = true}, more},
        {3, 0, 64, 64, 32, {.query_norm = 64, .smoothed = true}, few},
        {0, 3, 48, 32, 0, {0}, more},
        {2, 1, 512, 512, 64, {.query_norm = 512, .key_norm = 512, .value_norm = 512}, few},
        {4, 2, 32, 48, 13, {.query_norm = 26, .value_norm = 41, .interleaved = true}, more},
        {2, 2, 80, 16, 9, {.key_norm = 80, .value_norm = 16, .rotary_start = 16}, few},
    };
    check_cases(cases, LS_COUNT(cases));
}

void rope_store_with_context_parallelism(void) {
    static const int cp_sizes[] = {2, 3, 5};
    for (int i = 0; i < LS_COUNT(cp_sizes); i++) {
        batch_shape batch = {.contexts = {1, 17, LS_PADDING, 97, 1},
                             .chunks = {{32, 35}},
                             .cp_size = cp_sizes[i],
                             .page_offset = 1};
        check_rope_store(
            &(rope_case){
                3, 1, 16, 16, 6, {.query_norm = 14, .key_norm = 14, .smoothed = true}, batch},
            i % KV_TYPES);
    }
}
