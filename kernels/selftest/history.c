/* A history holds on the host the keys and values of all the tokens in a test's KV cache, one token
 * to a row: `qkv` as they are given to `rope_store`, and `cached` as the cache should hold them. A
 * span is one sequence's consecutive rows, and its slot identifies the sequence. A cached_element
 * is an expected value with the error that quantisation may add. In a latent (MLA) cache, a value
 * is the start of its key. */
#include "kernels/selftest/history.h"

const char *const kv_pattern_names[KV_PATTERNS] = {"ordinary", "constant-outlier",
                                                   "drifting-outlier", "partly zero"};

size_t key_index(const kv_history *history, int row, int head) {
    return (size_t)row * history->stride + head * history->kv.key_width;
}

size_t value_index(const kv_history *history, int row, int head) {
    return history->kv.latent
               ? key_index(history, row, head)
               : key_index(history, row, history->kv.heads) + head * history->kv.value_width;
}

/* Fills in one head's key and value for a token, following `pattern`. They differ in magnitude, so
 * that using the wrong scale is detected. Each value has one large element, so that dropping it
 * shows even among thousands of tokens. */
static void randomise_key_and_value(kv_history *history, int row, int head, kv_pattern pattern) {
    ls_kv kv = history->kv;
    float *key = history->qkv + key_index(history, row, head);
    float *value = history->qkv + value_index(history, row, head);
    /* MANY_ZEROS leaves every third page zero, and elsewhere every third key and fourth value. */
    bool zero_page = (row / LS_PAGE_TOKENS + head) % 3 == 2;
    if (pattern != MANY_ZEROS || (!zero_page && row % 3 != 1)) {
        double bound = 1 + random_float(0.4);
        for (int i = 0; i < kv.key_width; i++)
            key[i] = round_to_bf16(random_float(bound));
    }
    /* One channel of the key is an outlier, at or near 600. */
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
static void compute_cached_token(kv_history *history, int row, int head) {
    ls_kv kv = history->kv;
    size_t key_start = key_index(history, row, head), value_start = value_index(history, row, head);
    size_t zero_point_start =
        key_index(history, row - history->batch.rows[row].position % LS_PAGE_TOKENS, head);
    quantise(history->cached + key_start, kv.type, history->qkv + key_start,
             history->qkv + zero_point_start, kv.key_width);
    if (!kv.latent)
        quantise(history->cached + value_start, kv.type, history->qkv + value_start,
                 /* zero_point */ NULL, kv.value_width);
}

/* Gives every span of a prefix group (sequences that share a prefix, for cascade attention) the
 * same prefix as the group's first span. With a sliding window the spans share nothing. */
static void copy_shared_prefixes(kv_history *history, const host_batch *batch) {
    for (int i = 0; batch->window == 0 && i < batch->decode_spans; i++) {
        ls_prefix_group group = batch->spans[i].prefix_group;
        if (group.index == 0) /* this span is its group's first, or is in no group */
            continue;
        ls_row leader_start = {.slot = batch->spans[i - group.index].slot};
        ls_row own_start = {.slot = batch->spans[i].slot};
        size_t from = key_index(history, history_row(history, leader_start), /* head */ 0);
        size_t to = key_index(history, history_row(history, own_start), /* head */ 0);
        size_t count = (size_t)group.tokens * history->stride;
        memcpy(history->qkv + to, history->qkv + from, count * sizeof *history->qkv);
        memcpy(history->cached + to, history->cached + from, count * sizeof *history->cached);
    }
}

kv_history random_history(const host_batch *batch, ls_kv kv, kv_pattern pattern) {
    kv_history history = {.batch = history_batch(batch, /* with_new */ true), .kv = kv};
    history.stride =
        LS_ROUND_UP(kv.heads * (kv.key_width + (kv.latent ? 0 : kv.value_width)), LS_TILE);
    history.qkv = host_array((size_t)history.batch.row_count * history.stride, sizeof *history.qkv);
    history.cached =
        host_array((size_t)history.batch.row_count * history.stride, sizeof *history.cached);
    for (int row = 0; row < history.batch.row_count; row++)
        for (int head = 0; head < kv.heads; head++) {
            randomise_key_and_value(&history, row, head, pattern);
            compute_cached_token(&history, row, head);
        }
    copy_shared_prefixes(&history, batch);
    return history;
}

/* Puts `bad.number`, which no cache can store, near the end of the last KV head's key or value, in
 * every sequence's token at `bad.position`. The expected key then starts with NaN, which marks the
 * token as invalid. A number of 0 plants nothing. */
void plant_bad_token(kv_history *history, bad_token bad) {
    int head = history->kv.heads - 1;
    for (int row = 0; bad.number != 0 && row < history->batch.row_count; row++) {
        ls_row token = history->batch.rows[row];
        if (token.position != bad.position)
            continue;
        float *element =
            history->qkv + (bad.in_value
                                ? value_index(history, row, head) + history->kv.value_width - 5
                                : key_index(history, row, head) + history->kv.key_width - 2);
        /* The cache stores the element as 0. The key may be the zero point of later tokens, so
         * their expected contents are recomputed with that 0. */
        *element = 0;
        for (int later = row;
             later < history->batch.row_count && history->batch.rows[later].slot == token.slot;
             later++)
            compute_cached_token(history, later, head);
        *element = bad.number;
        history->cached[key_index(history, row, head)].value = NAN;
    }
}

int history_row(const kv_history *history, ls_row row) {
    const ls_row_span *span = history->batch.spans;
    while (span->slot != row.slot)
        span++;
    return span->first_row + row.position - span->position;
}

const float *history_rows(const kv_history *history, const host_batch *batch) {
    size_t row_bytes = history->stride * sizeof(float);
    float *qkv = host_array(batch->row_count, row_bytes);
    for (int row = 0; row < batch->row_count; row++)
        if (batch->rows[row].slot != LS_PADDING)
            memcpy(qkv + row * history->stride,
                   history->qkv + history_row(history, batch->rows[row]) * history->stride,
                   row_bytes);
    return qkv;
}

void store_rows_in_cache(const kv_history *history, host_batch batch, ls_kv kv) {
    if (batch.row_count == 0)
        return;
    const float *qkv = history_rows(history, &batch);
    ls_rope_store op = {.qkv = uploaded(qkv, batch.row_count, history->stride * sizeof *qkv),
                        .qkv_stride = history->stride,
                        .kv = kv};
    ls_batch on_device = uploaded_batch(&batch);
    RUN(rope_store, &on_device, &op);
}

void fill_cache(const kv_history *history, const host_batch *batch, ls_kv kv) {
    store_rows_in_cache(history, history_batch(batch, /* with_new */ false), kv);
    store_rows_in_cache(history, *batch, kv);
}
