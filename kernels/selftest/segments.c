/* Checks prefill attention over a cache that holds only one segment of the keys at a time
 * (ls_attention.segment_first). Each segment's result is merged in place into the first one's. Such
 * a partial result is called a part. A span is one sequence's rows in a batch, and a history holds
 * all its keys and values on the host. */
#include "kernels/selftest/attention_reference.h"
#include "kernels/selftest/checks.h"

typedef struct {
    int heads, group, key_width, value_width, segment_keys;
    float cap;
    batch_shape batch; /* only its first prefill span is run */
} segments_case;

/* Gives all slots one shared page table, in which page i maps to page i. */
static host_batch with_identity_table(host_batch batch, int keys) {
    batch.table_width = 0;
    batch.pages = LS_CEIL_DIV(keys, LS_PAGE_TOKENS);
    batch.page_table = host_array(batch.pages, sizeof(int32_t));
    for (int page = 0; page < batch.pages; page++)
        batch.page_table[page] = page;
    return batch;
}

/* Stores the operation's segment of the span's keys and values in the cache, as a sequence that
 * starts at position 0. It overwrites the previous segment. */
static void store_segment(kv_history past, const ls_row_span *span, const ls_attention *op) {
    ls_row first = {.slot = span->slot, .position = op->segment_first};
    host_batch batch = make_batch(&(batch_shape){.chunks = {{0, op->segment_keys}}});
    /* This copy of the history is renumbered, so that its position 0 is the segment's start. */
    ls_row_span renumbered = batch.spans[0];
    renumbered.first_row = history_row(&past, first);
    past.batch.spans = &renumbered;
    store_rows_in_cache(&past, with_identity_table(batch, op->segment_keys), op->kv);
}

/* Checks the output of the batch's only span, and that no other span's rows were written. */
static void check_span_output(attention_result result, const host_batch *one_span,
                              ls_vectors on_device) {
    const ls_row_span *span = one_span->spans;
    result.output = downloaded_vectors(result.output, on_device);
    check_attention_result(&result, one_span);
    for (int row = 0; row < one_span->row_count; row++)
        for (int head = 0; head < result.output.heads; head++)
            expect((row >= span->first_row && row < span->first_row + span->rows) ||
                       is_poison(ls_vector_at(result.output.host, row, head), result.output.width,
                                 sizeof(ls_bf16)),
                   "row %d of another span was written", row);
}

/* Merges the second of two parts, which are `part_stride` elements apart, into the first, for the
 * span's rows. `like` gives their heads and width. */
static void merge_in_place(const host_vectors *like, ls_vectors parts, size_t part_stride,
                           const ls_row_span *span) {
    parts.data = ls_vector_at(parts, span->first_row, 0);
    RUN(merge,
        &(ls_merge){parts, part_stride, 2, span->rows, like->heads, like->width, parts, true});
}

/* Runs attention for the case's first prefill span over one segment of keys after another. It
 * checks each segment's own output, and at the end the merged one. */
static void check_segments(const segments_case *c) {
    begin_case("attention in segments of %d keys: %d heads, key width %d, value width %d",
               c->segment_keys, c->heads, c->key_width, c->value_width);
    host_batch step = make_batch(&c->batch), one_span = with_identity_table(step, c->segment_keys);
    ls_kv kv = poisoned_cache((ls_kv){.heads = c->heads / c->group,
                                      .key_width = c->key_width,
                                      .value_width = c->value_width},
                              one_span.pages);
    kv_history past = random_history(&step, kv, ORDINARY);
    ls_limits limits = batch_limits(&step, c->heads, kv);
    limits.rows = LS_MAX(limits.rows, c->segment_keys);
    set_up_workspace(limits);

    one_span.spans += step.decode_spans;
    one_span.span_count = 1;
    one_span.decode_spans = 0;
    ls_batch on_device = uploaded_batch(&one_span);
    attention_result result = {
        .op = {.query_heads = c->heads,
               .group = c->group,
               .kv = kv,
               .scale = (float)(6 / sqrt(c->key_width)),
               .cap = c->cap,
               .with_log_sum_exp = true},
        .past = &past,
        .queries = random_queries(&step, c->heads, c->key_width),
        .output = poisoned_vectors(step.row_count, c->heads, c->value_width, true),
    };
    /* There are two parts: the result so far, and the latest segment's. */
    size_t part_stride = LS_ROUND_UP(result.output.elements, LS_TILE);
    ls_vectors parts = result.output.host;
    parts.data = poisoned_device_array(2 * part_stride, sizeof(ls_bf16));
    ls_attention *op = &result.op;
    op->queries = uploaded_vectors(&result.queries);
    op->output = parts;

    int keys = one_span.spans->position + one_span.spans->rows;
    for (int first = 0; first < keys; first += c->segment_keys) {
        op->segment_first = first;
        op->segment_keys = LS_MIN(c->segment_keys, keys - first);
        op->output.data = parts.data + (first ? part_stride : 0);
        store_segment(past, one_span.spans, op);
        RUN(attention, &on_device, op);
        check_span_output(result, &one_span, op->output);
        if (first)
            merge_in_place(&result.output, parts, part_stride, one_span.spans);
    }
    op->segment_first = op->segment_keys = 0;
    result.merges = (keys - 1) / c->segment_keys;
    check_span_output(result, &one_span, parts);
    end_case();
}

/* Segments end before the span, inside it, and at its end. A row that comes before a segment sees
 * none of its keys. */
void attention_in_segments(void) {
    static const segments_case cases[] = {
        /* Query heads, GQA group size, key width, value width, segment keys, soft cap, batch. */
        {3, 1, 48, 32, 32, 0, {.contexts = {5, 9}, .chunks = {{45, 40}, {0, 3}}}},
        {2, 1, 192, 128, 64, 0, {.contexts = {2}, .chunks = {{121, 9}}}},
        {1, 1, 32, 16, 16, 0, {.contexts = {1, 3, LS_PADDING}, .chunks = {{0, 67}}}},
        {4, 2, 16, 16, 272, 3, {.contexts = {7}, .chunks = {{540, 1}}}},
        {2, 1, 96, 64, 48, 0, {.chunks = {{3, 20}, {1, 2}}}},
        {1, 1, 16, 32, 144, 0, {.contexts = {20, 1}, .chunks = {{157, 131}}}},
    };
    for (int i = 0; i < LS_COUNT(cases); i++)
        check_segments(&cases[i]);
}
