/* The two ways of context-parallel (CP) attention, and the choice between them; context_parallel.h
 * describes both.
 *
 * A span is one sequence's consecutive rows (tokens), and its `position` counts the tokens cached
 * before them. Page j of its sequence is on CP rank (page_offset + j) % cp_size. An ls_vectors is a
 * strided view of a [row][head][width] tensor. `pass->cp_query_heads[i]` is the range of the
 * group's query heads that belongs to CP rank i. `pass->collectives` is NULL with --shard-of, where
 * one rank runs alone to be timed. */
#include "engine/model/context_parallel.h"

#include "engine/model/segments.h"

/* The gathered cache holds this many keys for each token of the largest step, up to a limit. */
enum { GATHERED_KEYS_PER_ROW = 4, MAX_GATHERED_KEYS = 16384 };

/* A span that moves the cache needs an exchange and kernel launches of its own, whereas spans that
 * move their queries share theirs. So in a step with more than FEW_PREFILL_SPANS, a span must save
 * each rank about as many bytes as a link between GPUs carries in the time that those take. */
enum { FEW_PREFILL_SPANS = 4, WORTHWHILE_BYTES = 1 << 20 };

/* Sends and receives the first `count` of `pass->messages`. */
static void exchange_messages(const ls_pass *pass, int count) {
    if (!pass->collectives)
        return;
    ls_end_phase(pass, LS_ATTENTION);
    pass->collectives->exchange(pass->collectives, pass->messages, count);
    ls_end_phase(pass, LS_COLLECTIVES);
}

/* Returns the tensor-parallel rank of a rank of this CP group. */
static int rank_of(const ls_pass *pass, int cp_rank) {
    return pass->model->rank - pass->model->heads.cp_rank + cp_rank;
}

/* Returns the size of a range of heads in an ls_head_major_view. */
static size_t head_range_bytes(ls_vectors vectors, ls_range heads) {
    return heads.count * vectors.head_stride * sizeof *vectors.data;
}

/* An all-gather in the CP group: afterwards `queries` has the query heads of all its ranks. */
static void gather_queries(const ls_pass *pass, ls_vectors queries) {
    ls_heads heads = pass->model->heads;
    ls_range own = pass->cp_query_heads[heads.cp_rank];
    int count = 0;
    for (int peer = 0; peer < heads.cp_size; peer++) {
        if (peer == heads.cp_rank)
            continue;
        ls_range theirs = pass->cp_query_heads[peer];
        pass->messages[count++] = (ls_sendrecv){.rank = rank_of(pass, peer),
                                                .send = ls_vector_at(queries, 0, own.first),
                                                .send_bytes = head_range_bytes(queries, own),
                                                .receive = ls_vector_at(queries, 0, theirs.first),
                                                .receive_bytes = head_range_bytes(queries, theirs)};
    }
    exchange_messages(pass, count);
}

/* An all-to-all in the CP group: each rank is sent the partial outputs of its own query heads. What
 * comes from CP rank i becomes part i of `merge`. */
static void exchange_partial_outputs(const ls_pass *pass, ls_vectors outputs,
                                     const ls_merge *merge) {
    ls_heads heads = pass->model->heads;
    ls_range own = pass->cp_query_heads[heads.cp_rank];
    for (int peer = 0; peer < heads.cp_size; peer++) {
        ls_range theirs = pass->cp_query_heads[peer];
        pass->messages[peer] =
            (ls_sendrecv){.rank = rank_of(pass, peer),
                          .send = ls_vector_at(outputs, 0, theirs.first),
                          .send_bytes = head_range_bytes(outputs, theirs),
                          .receive = merge->parts.data + peer * merge->part_stride,
                          .receive_bytes = head_range_bytes(merge->parts, own)};
    }
    exchange_messages(pass, heads.cp_size);
}

/* Attends with all the group's queries to this rank's pages. Then merges, by their log-sum-exps,
 * the partial outputs that all ranks computed for this rank's query heads. */
static void attend_moving_queries(const ls_pass *pass, const ls_sub_batch *spans, ls_attention op) {
    ls_heads heads = pass->model->heads;
    ls_range rows = spans->rows, own = pass->cp_query_heads[heads.cp_rank];
    size_t output_elements = op.kv.value_width + LS_LOG_SUM_EXP_ELEMENTS;
    ls_merge merge = {.parts = ls_head_major_view(pass->received_outputs, rows, output_elements),
                      .part_stride = own.count * rows.count * output_elements,
                      .part_count = heads.cp_size,
                      .rows = rows.count,
                      .heads = own.count,
                      .width = op.kv.value_width,
                      .output = ls_from_row(op.output, rows.first)};

    gather_queries(pass, ls_from_row(op.queries, rows.first));
    op.output = ls_head_major_view(pass->partial_outputs, rows, output_elements);
    op.with_log_sum_exp = true;
    op.sinks = heads.cp_rank == 0 ? op.sinks : NULL; /* so that the merge counts them once */
    pass->device->kernels->attention(pass->device, &spans->batch, &op);
    exchange_partial_outputs(pass, ls_from_row(op.output, rows.first), &merge);
    if (!pass->collectives) {
        /* With --shard-of nothing was received. Merging copies of this rank's own part takes the
         * same work. */
        merge.parts.data = ls_vector_at(op.output, rows.first, own.first);
        merge.part_stride = 0;
    }
    pass->device->kernels->merge(pass->device, &merge);
}

/* Returns which of the CP group's KV heads the query heads of one of its ranks use. */
static ls_range used_kv_heads(const ls_pass *pass, int kind, int cp_rank) {
    return ls_kv_heads_for(pass->model->config, kind, pass->cp_query_heads[cp_rank]);
}

/* The gathered cache consists of `cp_size` shares. Share s has the gathered pages s, s + cp_size,
 * s + 2 cp_size and so on, which all come from one rank, as [KV head][page]. Returns the distance
 * from one share to the next, in head pages (one KV head's part of a page). */
static int share_stride(const ls_pass *pass) {
    int most_kv_heads = ls_own_kv_heads(pass->model, LS_SLIDING_WINDOW).count;
    return pass->gathered_keys / LS_PAGE_TOKENS / pass->model->heads.cp_size * most_kv_heads;
}

void ls_lay_out_gathered_cache(ls_pass *pass, size_t rows, ls_arena *arena) {
    const ls_model *model = pass->model;
    int cp_size = model->heads.cp_size;
    if (cp_size == 1)
        return;
    int keys = (int)LS_MIN(GATHERED_KEYS_PER_ROW * rows, MAX_GATHERED_KEYS);
    pass->gathered_keys = LS_ROUND_UP(keys, cp_size * LS_PAGE_TOKENS);
    size_t head_page_bytes =
        LS_MAX(ls_head_page_bytes(ls_kv_shape_of_class(model, LS_FULL_ATTENTION)),
               ls_head_page_bytes(ls_kv_shape_of_class(model, LS_SLIDING_WINDOW)));
    pass->gathered_pages = ls_arena_alloc(arena, cp_size * share_stride(pass), head_page_bytes);
    LS_ARENA_ALLOC(arena, pass->gathered_table, pass->gathered_keys / LS_PAGE_TOKENS);
}

void *ls_prepare_gathered_cache(const ls_pass *pass, void *staging) {
    int cp_size = pass->model->heads.cp_size, pages = pass->gathered_keys / LS_PAGE_TOKENS;
    if (cp_size == 1)
        return staging;
    int32_t *table = staging;
    for (int page = 0; page < pages; page++)
        table[page] = page % cp_size * share_stride(pass) + page / cp_size;
    pass->device->kernels->upload(pass->device, pass->gathered_table, table, pages * sizeof *table);
    return table + pages;
}

/* An all-gather in the CP group, which fills the other ranks' shares of the gathered cache. A rank
 * is sent only the KV heads that it uses. This rank has packed share `own_share`, the next rank the
 * next share, and so on round the group. */
static void exchange_shares(const ls_pass *pass, int kind, ls_kv gathered, int own_share) {
    ls_heads heads = pass->model->heads;
    ls_range own = used_kv_heads(pass, kind, heads.cp_rank);
    int count = 0;
    for (int distance = 1; distance < heads.cp_size; distance++) {
        int peer = (heads.cp_rank + distance) % heads.cp_size;
        int their_share = (own_share + distance) % heads.cp_size;
        ls_range theirs = used_kv_heads(pass, kind, peer);
        ls_sendrecv message = {
            .rank = rank_of(pass, peer),
            .send = ls_head_page_at(gathered, theirs.first, own_share * share_stride(pass)),
            .send_bytes = theirs.count * gathered.head_stride_bytes,
            .receive = ls_head_page_at(gathered, own.first, their_share * share_stride(pass)),
            .receive_bytes = own.count * gathered.head_stride_bytes};
        pass->messages[count++] = message;
        if (!pass->collectives) /* --shard-of receives nothing, and attends to zeros instead */
            pass->device->kernels->zero(pass->device, message.receive, message.receive_bytes);
    }
    exchange_messages(pass, count);
}

ls_local_keys ls_gather_keys(const ls_pass *pass, const ls_batch *batch, int kind, ls_kv cache,
                             int first_key) {
    int cp_size = batch->stripe.cp_size, cp_rank = batch->stripe.cp_rank;
    ls_row_span span = batch->host_spans[0];
    ls_range keys = {first_key, LS_MIN(span.position + span.rows - first_key, pass->gathered_keys)};
    int first_page = first_key / LS_PAGE_TOKENS, pages = ls_pages_for_tokens(keys.count);
    int first_page_rank = (span.page_offset + first_page) % cp_size;
    int own_share = (cp_rank + cp_size - first_page_rank) % cp_size;

    /* Every share has room for as many pages as the largest, so that all have the same strides. */
    ls_kv gathered = cache;
    gathered.data = pass->gathered_pages;
    gathered.page_stride_bytes = ls_head_page_bytes(cache);
    gathered.head_stride_bytes = LS_CEIL_DIV(pages, cp_size) * gathered.page_stride_bytes;

    /* This rank's page table lists only its own pages, so page j is its entry j / cp_size. */
    const int32_t *table = batch->page_table + (size_t)span.slot * batch->table_width;
    ls_pack_pages pack = {.from = cache,
                          .pages = table + (first_page + own_share) / cp_size,
                          .count = LS_CEIL_DIV(pages - own_share, cp_size),
                          .to = gathered};
    pack.to.data = ls_head_page_at(gathered, 0, own_share * share_stride(pass));
    pass->device->kernels->pack_pages(pass->device, &pack);
    exchange_shares(pass, kind, gathered, own_share);

    ls_range used = used_kv_heads(pass, kind, cp_rank);
    gathered.data = ls_head_page_at(gathered, used.first, 0);
    gathered.heads = used.count;
    return (ls_local_keys){keys, gathered, ls_scratch_cache_batch(*batch, pass->gathered_table)};
}

/* Returns the positions that a span attends to, from the start of the page that has the first of
 * them. `window` is the sliding window, or 0 for none. */
static ls_range attended_keys(ls_row_span span, int window) {
    int first = window ? LS_MAX(span.position - window + 1, 0) : 0;
    first -= first % LS_PAGE_TOKENS;
    return (ls_range){first, span.position + span.rows - first};
}

/* Attends with this rank's query heads to the span's pages, as they are gathered one segment after
 * another. No partial outputs are received, so their buffer holds the segments' results. */
static void attend_moving_cache(const ls_pass *pass, const ls_batch *batch, int kind,
                                ls_attention op) {
    ls_heads heads = pass->model->heads;
    ls_range own = pass->cp_query_heads[heads.cp_rank];
    op.queries.data = ls_vector_at(op.queries, 0, own.first);
    op.sinks = op.sinks ? op.sinks + own.first : NULL;
    op.query_heads = own.count;
    op.group_offset = heads.query.first % op.group;
    ls_range keys = attended_keys(batch->host_spans[0], op.window);
    ls_segmented_attention attention = {.device = pass->device,
                                        .batch =
                                            ls_scratch_cache_batch(*batch, pass->gathered_table),
                                        .op = op,
                                        .keys = keys,
                                        .parts = pass->received_outputs,
                                        .max_parts = heads.cp_size};
    for (int first = keys.first; first < keys.first + keys.count; first += pass->gathered_keys) {
        ls_local_keys segment = ls_gather_keys(pass, batch, kind, op.kv, first);
        ls_attend_to_segment(&attention, segment.kv, segment.keys);
    }
}

void ls_attend_context_parallel(const ls_pass *pass, const ls_sub_batch *spans, int kind,
                                ls_attention op) {
    if (spans->transfer == LS_MOVE_CACHE)
        attend_moving_cache(pass, &spans->batch, kind, op);
    else
        attend_moving_queries(pass, spans, op);
}

/* Returns the bytes that the CP group's ranks send in all, if a span moves its queries. Every query
 * goes to each other rank, which returns a partial output with its log-sum-exp. */
static size_t query_transfer_bytes(const ls_pass *pass, const ls_layer *layer, ls_row_span span) {
    ls_heads heads = pass->model->heads;
    ls_kv kv = ls_kv_shape_of_class(pass->model, layer->config->kind);
    size_t elements = ls_query_width(kv) + kv.value_width + LS_LOG_SUM_EXP_ELEMENTS;
    return elements * sizeof(ls_bf16) * span.rows * heads.cp_query.count * (heads.cp_size - 1);
}

/* The same if it moves the cache. Every rank gets a share of its KV heads from each other rank. */
static size_t cache_transfer_bytes(const ls_pass *pass, const ls_layer *layer, ls_row_span span) {
    int cp_size = pass->model->heads.cp_size, kv_heads = 0;
    for (int cp_rank = 0; cp_rank < cp_size; cp_rank++)
        kv_heads += used_kv_heads(pass, layer->config->kind, cp_rank).count;
    ls_range keys = attended_keys(span, ls_layer_window(pass->model, layer));
    int share_pages = LS_CEIL_DIV(ls_pages_for_tokens(keys.count), cp_size);
    ls_kv kv = ls_kv_shape_of_class(pass->model, layer->config->kind);
    return ls_head_page_bytes(kv) * share_pages * kv_heads * (cp_size - 1);
}

/* Returns whether a span moves the cache rather than its queries. Nothing that goes into the choice
 * differs between ranks. */
static bool moves_cache(const ls_pass *pass, const ls_batch *batch, const ls_layer *layer,
                        int span_index) {
    if (span_index < batch->decode_spans)
        return false;
    ls_row_span span = batch->host_spans[span_index];
    bool has_few_spans = batch->span_count - batch->decode_spans <= FEW_PREFILL_SPANS;
    size_t least_saving = has_few_spans ? 0 : (size_t)WORTHWHILE_BYTES * batch->stripe.cp_size;
    return cache_transfer_bytes(pass, layer, span) + least_saving <
           query_transfer_bytes(pass, layer, span);
}

ls_sub_batch ls_select_spans(const ls_batch *batch, int first_span, int count,
                             ls_cp_transfer transfer) {
    /* A graph is replayed with other decode spans, so their entries in `host_spans` must not be
     * read. */
    int end_span = first_span + count, end_row = ls_decode_rows(batch);
    if (end_span > batch->decode_spans)
        end_row = batch->host_spans[end_span - 1].first_row + batch->host_spans[end_span - 1].rows;
    int first_row = first_span < batch->decode_spans ? 0 : batch->host_spans[first_span].first_row;
    ls_sub_batch spans = {*batch, {first_row, end_row - first_row}, transfer};
    spans.batch.row_count = end_row;
    spans.batch.span_count = count;
    if (first_span > 0)
        spans.batch.decode_spans = spans.batch.draft_rows = spans.batch.most_drafts = 0;
    spans.batch.spans += first_span;
    spans.batch.host_spans += first_span;
    return spans;
}

ls_sub_batch ls_sub_batch_at(const ls_pass *pass, const ls_batch *batch, const ls_layer *layer,
                             int first_span) {
    if (pass->model->heads.cp_size == 1)
        return ls_select_spans(batch, 0, batch->span_count, LS_MOVE_NOTHING);
    if (moves_cache(pass, batch, layer, first_span))
        return ls_select_spans(batch, first_span, 1, LS_MOVE_CACHE);
    int end_span = first_span + 1;
    while (end_span < batch->span_count && !moves_cache(pass, batch, layer, end_span))
        end_span++;
    return ls_select_spans(batch, first_span, end_span - first_span, LS_MOVE_QUERIES);
}
