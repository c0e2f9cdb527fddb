/* A history holds on the host the keys and values of all the tokens in a test's KV cache, one token
 * to a row: `qkv` as they are given to `rope_store`, and `cached` as the cache should hold them. A
 * span is one sequence's consecutive rows, and its slot identifies the sequence. In a latent (MLA)
 * cache, a value is the start of its key. */
#include "kernels/selftest/history.h"

const char *const kv_pattern_names[KV_PATTERNS] = {"ordinary", "constant-outlier",
                                                   "drifting-outlier", "partly zero"};

size_t key_index(const kv_history *past, int row, int head) {
    return (size_t)row * past->stride + head * past->kv.key_width;
}

size_t value_index(const kv_history *past, int row, int head) {
    return past->kv.latent ? key_index(past, row, head)
                           : key_index(past, row, past->kv.heads) + head * past->kv.value_width;
}

/* Fills in one head's key and value for a token, following `pattern`. They differ in magnitude, so
 * that using the wrong scale is detected. Each value has one large element, so that dropping it
 * shows even among thousands of tokens. */
static void randomise_key_and_value(kv_history *past, int row, int head, kv_pattern pattern) {
    ls_kv kv = past->kv;
    float *key = past->qkv + key_index(past, row, head);
    float *value = past->qkv + value_index(past, row, head);
    bool zero_page = (row / LS_PAGE_TOKENS + head) % 3 == 2;
    if (pattern != MANY_ZEROS || (!zero_page && row % 3 != 1)) {
        double bound = 1 + random_float(0.4);
        for (int i = 0; i < kv.key_width; i++)
            key[i] = round_to_bf16(random_float(bound));
    }
    if (pattern == CONSTANT_CHANNEL || pattern == DRIFTING_CHANNEL)
        key[kv.key_width - 3] =
            round_to_bf16(600 + random_float(pattern == DRIFTING_CHANNEL ? 9 : 0));
    if (!kv.latent && (pattern != MANY_ZEROS || (!zero_page && row % 4 != 0))) {
        for (int i = 0; i < kv.value_width; i++)
            value[i] = round_to_bf16(random_float(1));
        value[row % kv.value_width] =
            round_to_bf16((32 + random_float(12)) * (random_between(0, 1) ? 1 : -1));
    }
}

/* Computes what the cache should hold for one head of a token. An 8-bit key is stored relative to a
 * zero point, which is the key of its page's first token. */
static void compute_cached_token(kv_history *past, int row, int head) {
    ls_kv kv = past->kv;
    size_t key = key_index(past, row, head), value = value_index(past, row, head);
    size_t zero_point =
        key_index(past, row - past->batch.rows[row].position % LS_PAGE_TOKENS, head);
    quantise(past->cached + key, kv.type, past->qkv + key, past->qkv + zero_point, kv.key_width);
    if (!kv.latent)
        quantise(past->cached + value, kv.type, past->qkv + value, NULL, kv.value_width);
}

/* Gives every span of a prefix group (sequences that share a prefix, for cascade attention) the
 * same prefix as the group's first span. With a sliding window the spans share nothing. */
static void copy_shared_tokens(kv_history *past, const host_batch *batch) {
    for (int i = 0; batch->window == 0 && i < batch->decode_spans; i++) {
        ls_prefix_group group = batch->spans[i].prefix_group;
        if (group.index == 0)
            continue;
        ls_row first = {.slot = batch->spans[i - group.index].slot};
        ls_row own = {.slot = batch->spans[i].slot};
        size_t from = key_index(past, history_row(past, first), 0);
        size_t to = key_index(past, history_row(past, own), 0);
        size_t count = (size_t)group.tokens * past->stride;
        memcpy(past->qkv + to, past->qkv + from, count * sizeof *past->qkv);
        memcpy(past->cached + to, past->cached + from, count * sizeof *past->cached);
    }
}

kv_history random_history(const host_batch *batch, ls_kv kv, kv_pattern pattern) {
    kv_history past = {.batch = history_batch(batch, true), .kv = kv};
    past.stride =
        LS_ROUND_UP(kv.heads * (kv.key_width + (kv.latent ? 0 : kv.value_width)), LS_TILE);
    past.qkv = host_array((size_t)past.batch.row_count * past.stride, sizeof *past.qkv);
    past.cached = host_array((size_t)past.batch.row_count * past.stride, sizeof *past.cached);
    for (int row = 0; row < past.batch.row_count; row++)
        for (int head = 0; head < kv.heads; head++) {
            randomise_key_and_value(&past, row, head, pattern);
            compute_cached_token(&past, row, head);
        }
    copy_shared_tokens(&past, batch);
    return past;
}

void plant_bad_token(kv_history *past, bad_token bad) {
    int head = past->kv.heads - 1;
    for (int row = 0; bad.number != 0 && row < past->batch.row_count; row++) {
        ls_row token = past->batch.rows[row];
        if (token.position != bad.position)
            continue;
        float *element =
            past->qkv + (bad.in_value ? value_index(past, row, head) + past->kv.value_width - 5
                                      : key_index(past, row, head) + past->kv.key_width - 2);
        /* The key may be the zero point of the tokens after it, in which the element counts as 0.
         */
        *element = 0;
        for (int later = row;
             later < past->batch.row_count && past->batch.rows[later].slot == token.slot; later++)
            compute_cached_token(past, later, head);
        *element = bad.number;
        past->cached[key_index(past, row, head)].value = NAN;
    }
}

int history_row(const kv_history *past, ls_row row) {
    const ls_row_span *span = past->batch.spans;
    while (span->slot != row.slot)
        span++;
    return span->first_row + row.position - span->position;
}

void store_rows_in_cache(const kv_history *past, host_batch batch, ls_kv kv) {
    int rows = batch.row_count;
    if (rows == 0)
        return;
    size_t row_bytes = past->stride * sizeof(float);
    float *qkv = host_array(rows, row_bytes);
    for (int row = 0; row < rows; row++)
        if (batch.rows[row].slot != LS_PADDING)
            memcpy(qkv + row * past->stride,
                   past->qkv + history_row(past, batch.rows[row]) * past->stride, row_bytes);
    ls_rope_store op = {
        .qkv = uploaded(qkv, rows, row_bytes), .qkv_stride = past->stride, .kv = kv};
    ls_batch on_device = uploaded_batch(&batch);
    RUN(rope_store, &on_device, &op);
}

void fill_cache(const kv_history *past, const host_batch *batch, ls_kv kv) {
    store_rows_in_cache(past, history_batch(batch, false), kv);
    store_rows_in_cache(past, *batch, kv);
}
