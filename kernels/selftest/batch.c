/* A row is one new token of a batch, a span is one sequence's consecutive rows, and a slot is a
 * sequence's index in the page table. With context parallelism (CP), page j of a sequence is stored
 * on CP rank (page_offset + j) % cp_size. */
#include "kernels/selftest/batch.h"

enum { SPARE_SLOTS = 2, SPARE_PAGES = 3 };

static void append_span(host_batch *batch, int slot, int position, int rows, int page_offset) {
    batch->spans[batch->span_count++] = (ls_row_span){.slot = slot,
                                                      .first_row = batch->row_count,
                                                      .rows = rows,
                                                      .position = position,
                                                      .page_offset = page_offset};
    batch->row_count += rows;
}

/* Derives the batch's rows from its spans. A row that no span owns is padding. */
static void derive_rows(host_batch *batch) {
    batch->rows = host_array(batch->row_count, sizeof(ls_row));
    for (int row = 0; row < batch->row_count; row++)
        batch->rows[row].slot = LS_PADDING;
    for (const ls_row_span *span = batch->spans; span < batch->spans + batch->span_count; span++)
        for (int i = 0; i < span->rows; i++)
            batch->rows[span->first_row + i] = (ls_row){.slot = span->slot,
                                                        .position = span->position + i,
                                                        .page_offset = span->page_offset};
}

/* Returns the first page that the span's first row can see through the sliding window. */
static int first_live_page(const ls_row_span *span, int window) {
    return window ? LS_MAX(span->position - window + 1, 0) / LS_PAGE_TOKENS : 0;
}

/* Returns the number of pages up to and including the span's last token. */
static int end_page(const ls_row_span *span) {
    return span->slot == LS_PADDING ? 0 : LS_CEIL_DIV(span->position + span->rows, LS_PAGE_TOKENS);
}

static bool page_is_on_rank(const host_batch *batch, int page_offset, int page) {
    return (page_offset + page) % batch->stripe.cp_size == batch->stripe.cp_rank;
}

bool row_is_on_rank(const host_batch *batch, ls_row row) {
    return row.slot != LS_PADDING &&
           page_is_on_rank(batch, row.page_offset, row.position / LS_PAGE_TOKENS);
}

/* A CP rank has one of every `cp_size` consecutive pages. */
int32_t *page_table_entry(const host_batch *batch, int slot, int page) {
    return &batch->page_table[slot * batch->table_width + page / batch->stripe.cp_size];
}

host_batch batch_on_cp_rank(host_batch batch, const batch_shape *shape, int cp_rank) {
    const ls_row_span *end = batch.spans + batch.span_count;
    int pages = SPARE_PAGES;
    batch.stripe.cp_rank = cp_rank;
    batch.table_width = LS_MAX(shape->table_width, 1);
    for (const ls_row_span *span = batch.spans; span < end; span++) {
        pages += end_page(span) - first_live_page(span, batch.window);
        batch.table_width =
            LS_MAX(batch.table_width, LS_CEIL_DIV(end_page(span), batch.stripe.cp_size));
    }
    batch.pages = shape->first_page + pages;

    /* Unused entries point far outside the cache, in both directions. */
    int entries = batch.slots * batch.table_width;
    batch.page_table = host_array(entries, sizeof(int32_t));
    for (int i = 0; i < entries; i++)
        batch.page_table[i] = random_between(1 << 28, 1 << 30) * (i % 2 ? 1 : -1);

    const int32_t *next_free_page = random_permutation(pages);
    for (const ls_row_span *span = batch.spans; span < end; span++)
        for (int page = first_live_page(span, batch.window); page < end_page(span); page++)
            if (page_is_on_rank(&batch, span->page_offset, page))
                *page_table_entry(&batch, span->slot, page) = shape->first_page + *next_free_page++;
    return batch;
}

/* Marks the spans of each prefix group: decoding sequences that share their first `tokens` tokens,
 * for cascade attention. */
static void mark_prefix_groups(host_batch *batch, const batch_shape *shape) {
    for (int group = 0; group < MAX_PREFIX_GROUPS && shape->prefix_groups[group].size; group++) {
        int size = shape->prefix_groups[group].size, tokens = shape->prefix_groups[group].tokens;
        ls_row_span *spans = batch->spans + shape->prefix_groups[group].first_span;
        for (int i = 0; i < size; i++) {
            spans[i].page_offset = spans[0].page_offset;
            spans[i].prefix_group = (ls_prefix_group){.tokens = tokens, .index = i, .size = size};
        }
    }
}

/* Appends the decode spans with their drafts, and then any rows of padding. */
static void append_decode_spans(host_batch *batch, const batch_shape *shape, const int32_t *slots) {
    for (int i = 0; i < batch->decode_spans; i++) {
        batch->draft_rows += shape->drafts[i];
        batch->most_drafts = LS_MAX(batch->most_drafts, shape->drafts[i]);
    }
    batch->draft_rows = shape->draft_rows ? shape->draft_rows : batch->draft_rows;
    batch->most_drafts = shape->most_drafts ? shape->most_drafts : batch->most_drafts;
    for (int i = 0; i < batch->decode_spans; i++) {
        int page_offset = (shape->page_offset + i) % batch->stripe.cp_size;
        if (shape->contexts[i] == LS_PADDING)
            append_span(batch, LS_PADDING, 0, batch->most_drafts ? 0 : 1, page_offset);
        else
            append_span(batch, slots[i], shape->contexts[i] - 1, 1 + shape->drafts[i], page_offset);
    }
    batch->row_count = batch->decode_spans + batch->draft_rows;
}

host_batch make_batch(const batch_shape *shape) {
    int decodes = 0, chunks = 0;
    while (decodes < MAX_DECODES && shape->contexts[decodes])
        decodes++;
    while (chunks < MAX_CHUNKS && shape->chunks[chunks].rows)
        chunks++;
    int cp_size = LS_MAX(shape->cp_size, 1);
    host_batch batch = {
        .decode_spans = decodes,
        .spans = host_array(decodes + chunks, sizeof(ls_row_span)),
        .window = shape->window,
        .stripe = {cp_size, 0},
        .slots = decodes + chunks + SPARE_SLOTS,
    };
    const int32_t *slots = random_permutation(batch.slots);
    append_decode_spans(&batch, shape, slots);
    for (int i = 0; i < chunks; i++)
        append_span(&batch, slots[decodes + i], shape->chunks[i].position, shape->chunks[i].rows,
                    (shape->page_offset + decodes + i) % cp_size);
    mark_prefix_groups(&batch, shape);
    derive_rows(&batch);
    return batch_on_cp_rank(batch, shape, 0);
}

host_batch history_batch(const host_batch *batch, bool with_new) {
    host_batch prefill = *batch;
    prefill.row_count = prefill.span_count = prefill.decode_spans = 0;
    prefill.draft_rows = prefill.most_drafts = 0;
    prefill.spans = host_array(batch->span_count, sizeof(ls_row_span));
    for (const ls_row_span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        int first = first_live_page(span, batch->window) * LS_PAGE_TOKENS;
        int end = span->position + (with_new ? span->rows : 0);
        if (span->slot != LS_PADDING && end > first)
            append_span(&prefill, span->slot, first, end - first, span->page_offset);
    }
    derive_rows(&prefill);
    return prefill;
}

ls_batch uploaded_batch(const host_batch *batch) {
    int entries = batch->table_width ? batch->slots * batch->table_width : batch->pages;
    return (ls_batch){
        .row_count = batch->row_count,
        .span_count = batch->span_count,
        .decode_spans = batch->decode_spans,
        .draft_rows = batch->draft_rows,
        .most_drafts = batch->most_drafts,
        .rows = uploaded(batch->rows, batch->row_count, sizeof(ls_row)),
        .spans = uploaded(batch->spans, batch->span_count, sizeof(ls_row_span)),
        .host_spans = batch->spans,
        .page_table = uploaded(batch->page_table, entries, sizeof(int32_t)),
        .table_width = batch->table_width,
        .stripe = batch->stripe,
    };
}

ls_limits batch_limits(const host_batch *batch, int query_heads, ls_kv kv) {
    return (ls_limits){
        .rows = batch->row_count,
        .spans = batch->span_count + batch->draft_rows,
        .query_heads = query_heads,
        .head_width = LS_MAX(kv.key_width, kv.value_width),
    };
}

ls_kv poisoned_cache(ls_kv shape, int pages) {
    shape.page_stride_bytes = ls_head_page_bytes(shape) + 96 * (size_t)random_between(0, 2);
    shape.head_stride_bytes = shape.page_stride_bytes * pages;
    shape.data = poisoned_device_array(kv_cache_bytes(shape), 1);
    return shape;
}

ls_page_pool page_pool_of(ls_kv kv) {
    return (ls_page_pool){kv.data, kv.heads, (int)(kv.head_stride_bytes / kv.page_stride_bytes),
                          kv.page_stride_bytes};
}

size_t kv_cache_bytes(ls_kv kv) {
    return kv.head_stride_bytes * kv.heads;
}
