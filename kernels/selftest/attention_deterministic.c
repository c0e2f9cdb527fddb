/* Checks that on a deterministic device, a query's result depends on nothing but its own sequence.
 *
 * Each case attends one chunk of a sequence, and then attends rows of that chunk again in other
 * batches, whose spans all have that sequence's pages. The fp32 log-sum-exp is compared too,
 * because rounding to bf16 hides most differences in a sum's last bit. */
#include "kernels/selftest/attention_case.h"
#include "kernels/selftest/checks.h"

enum { REPEATED_ROWS = 40 }; /* the other batches take their rows from the chunk's last ones */

typedef struct {
    int query_heads, group, key_width, value_width;
    int context, rows; /* the sequence's length, and how much of that the chunk is */
    int window;
    attention_variant variant;
} deterministic_case;

/* A sequence in the cache, with the result of its chunk. */
typedef struct {
    host_batch batch;
    attention_result chunk;
} cached_sequence;

static host_vectors run_attention(ls_attention op, const host_batch *batch,
                                  const host_vectors *queries) {
    host_vectors output =
        poisoned_vectors(batch->row_count, op.query_heads, op.kv.value_width, op.with_log_sum_exp);
    op.queries = uploaded_vectors(queries);
    op.output = uploaded_vectors(&output);
    ls_batch on_device = uploaded_batch(batch);
    RUN(attention, &on_device, &op);
    return downloaded_vectors(output, op.output);
}

/* Returns the batch that `shape` describes, with the sequence's pages in every span. */
static host_batch batch_over(const cached_sequence *sequence, const batch_shape *shape) {
    host_batch batch = make_batch(shape);
    int sequence_slot = sequence->batch.spans[0].slot;
    for (const ls_row_span *span = batch.spans; span < batch.spans + batch.span_count; span++) {
        int pages = LS_CEIL_DIV(span->position + span->rows, LS_PAGE_TOKENS);
        for (int page = 0; span->slot != LS_PADDING && page < pages; page++)
            *page_table_entry(&batch, span->slot, page) =
                *page_table_entry(&sequence->batch, sequence_slot, page);
    }
    return batch;
}

/* Attends a batch as a rank would that has only the query heads from `first_head` on, and expects
 * the chunk's bits. */
static void check_batch(const cached_sequence *sequence, const char *name, const batch_shape *shape,
                        int first_head) {
    const attention_result *chunk = &sequence->chunk;
    int chunk_position = sequence->batch.spans[0].position;
    ls_attention op = chunk->op;
    op.query_heads -= first_head;
    op.group_offset = first_head % op.group;
    op.sinks = op.sinks ? op.sinks + first_head : NULL;
    op.kv.data = ls_head_page_at(op.kv, first_head / op.group, /* page */ 0);
    op.kv.heads -= first_head / op.group;

    host_batch batch = batch_over(sequence, shape);
    host_vectors queries =
        poisoned_vectors(batch.row_count, op.query_heads, op.kv.key_width, false);
    for (int row = 0; row < batch.row_count; row++)
        for (int head = 0; batch.rows[row].slot != LS_PADDING && head < op.query_heads; head++)
            memcpy(ls_vector_at(queries.host, row, head),
                   ls_vector_at(chunk->queries.host, batch.rows[row].position - chunk_position,
                                first_head + head),
                   op.kv.key_width * sizeof(ls_bf16));
    host_vectors output = run_attention(op, &batch, &queries);
    for (int row = 0; row < batch.row_count; row++)
        for (int head = 0; batch.rows[row].slot != LS_PADDING && head < op.query_heads; head++)
            expect_same_bits(name, ls_vector_at(output.host, row, head),
                             ls_vector_at(chunk->output.host,
                                          batch.rows[row].position - chunk_position,
                                          first_head + head),
                             op.kv.value_width * sizeof(ls_bf16) + sizeof(float));
}

static void check_case(deterministic_case c) {
    begin_case("deterministic attention: %d query heads in groups of %d, key width %d, %s, "
               "context %d, window %d",
               c.query_heads, c.group, c.key_width, kv_type_names[c.variant.type], c.context,
               c.window);
    ls_kv kv = {.heads = c.query_heads / c.group,
                .key_width = c.key_width,
                .value_width = c.value_width,
                .type = c.variant.type,
                .latent = c.variant.latent};
    host_batch batch = make_batch(&(batch_shape){.chunks = {{c.context - c.rows, c.rows}}});
    kv_history past = random_history(&batch, kv, ORDINARY);
    ls_limits limits = batch_limits(&batch, c.query_heads, kv);
    limits.rows = c.context;
    limits.spans = REPEATED_ROWS;
    limits.deterministic = true;
    set_up_workspace(limits);
    attention_result chunk = {.op = {.query_heads = c.query_heads,
                                     .group = c.group,
                                     .kv = poisoned_cache(kv, batch.pages),
                                     .window = c.window,
                                     .scale = 3 / sqrtf((float)c.key_width),
                                     .cap = c.variant.cap,
                                     .with_log_sum_exp = true},
                              .past = &past,
                              .queries = random_queries(&batch, c.query_heads, c.key_width)};
    if (c.variant.has_sinks)
        add_random_sinks(&chunk);
    fill_cache(&past, &batch, chunk.op.kv);
    chunk.output = run_attention(chunk.op, &batch, &chunk.queries);
    /* The other checks cover the arithmetic, so two rows are enough for the slow reference. */
    host_batch last_rows = batch;
    last_rows.spans = &(ls_row_span){.first_row = c.rows - 2, .rows = 2};
    check_attention_result(&chunk, &last_rows);

    const cached_sequence sequence = {batch, chunk};
    int start = c.context - REPEATED_ROWS, prefix = start - start % LS_PAGE_TOKENS;
    batch_shape alone = {.contexts = {c.context}};
    batch_shape mixed = {.contexts = {start + 1, LS_PADDING, start + 18, start + 19},
                         .chunks = {{start + 3, 2}, {start + 13, 13}}};
    batch_shape shared = {.contexts = {start + 2, start + 30, start + 7, start + 25},
                          .prefix_groups = {{.size = 3, .first_span = 1, .tokens = prefix}}};
    batch_shape drafts = {.contexts = {start + 10, start + 2, start + 21, LS_PADDING},
                          .drafts = {15, 0, 2},
                          .prefix_groups = {{.size = 2, .first_span = 1, .tokens = prefix}}};
    check_batch(&sequence, "the outputs of a single decode", &alone, 0);
    check_batch(&sequence, "the outputs of a single head", &alone, c.query_heads - 1);
    check_batch(&sequence, "the outputs of a mixed batch", &mixed, 1);
    check_batch(&sequence, "the outputs of a prefix group", &shared, 0);
    check_batch(&sequence, "the outputs of spans with drafts", &drafts, 0);
    end_case();
}

/* The repeated rows lie around a multiple of 256 or 512, where back ends split the keys. */
void deterministic_attention_ignores_the_batch(void) {
    static const deterministic_case cases[] = {
        /* Query heads, group, key width, value width, context, rows, window, variant. */
        {4, 2, 64, 64, 790, 70, 0, {.type = LS_KV_BF16}},
        {4, 4, 128, 128, 790, 40, 410, {.type = LS_KV_BF16, .cap = 2}},
        {4, 2, 32, 32, 534, 40, 0, {.type = LS_KV_BF16, .has_sinks = true}},
        {3, 3, 32, 32, 534, 40, 20, {.type = LS_KV_FP8, .has_sinks = true}},
        {2, 2, 256, 256, 278, 40, 0, {.type = LS_KV_BF16}},
        {3, 3, 16, 16, 9238, 40, 0, {.type = LS_KV_BF16}},
        {3, 3, 64, 64, 534, 40, 0, {.type = LS_KV_FP8}},
        {2, 2, 128, 128, 534, 40, 25, {.type = LS_KV_INT8}},
        {2, 2, 576, 512, 278, 40, 0, {.type = LS_KV_BF16, .latent = true}},
        {5, 5, 48, 32, 534, 40, 0, {.type = LS_KV_INT8, .latent = true, .has_sinks = true}},
    };
    for (int i = 0; i < LS_COUNT(cases); i++)
        check_case(cases[i]);
}
