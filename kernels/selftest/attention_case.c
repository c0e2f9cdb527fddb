/* A history (`past`) holds the keys and values of all the batch's sequences on the host. With
 * context parallelism (CP), their pages are spread round-robin over CP ranks. */
#include "kernels/selftest/attention_case.h"

#include "kernels/selftest/merge.h"
#include "kernels/selftest/probe.h"

/* Fills the cache of the batch's CP rank, runs attention on it, checks the output and returns it.
 * If the operation has no cache yet, a poisoned one just large enough for the batch is
 * allocated. */
static host_vectors check_on_cp_rank(attention_result result, const host_batch *batch) {
    if (batch->stripe.cp_rank > 0) /* the merge must count the sinks once */
        result.sinks = result.op.sinks = NULL;
    ls_attention op = result.op;
    if (!op.kv.data)
        op.kv = poisoned_cache(op.kv, batch->pages);
    fill_cache(result.past, batch, op.kv);
    if (batch->stripe.cp_size > 1) {
        host_batch stored = history_batch(batch, true);
        check_other_pages_untouched(&stored, op.kv);
    }
    result.output =
        poisoned_vectors(batch->row_count, op.query_heads, op.kv.value_width, op.with_log_sum_exp);
    op.queries = uploaded_vectors(&result.queries);
    op.output = uploaded_vectors(&result.output);
    ls_batch on_device = uploaded_batch(batch);
    RUN(attention, &on_device, &op);
    result.output = downloaded_vectors(result.output, op.output);
    check_attention_result(&result, batch);
    return result.output;
}

void check_on_all_cp_ranks(head_shape heads, const batch_shape *shape, ls_kv kv,
                           attention_variant variant, bool with_log_sum_exp) {
    host_batch batch = make_batch(shape);
    kv_history past = random_history(&batch, kv, variant.pattern);
    plant_bad_token(&past, variant.bad);
    ls_limits limits = batch_limits(&batch, heads.query_heads, kv);
    limits.rows = LS_MAX(limits.rows, past.batch.row_count);
    set_up_workspace(limits);
    int cp_size = batch.stripe.cp_size;
    attention_result result = {
        .op = {.query_heads = heads.query_heads,
               .group = heads.group,
               .group_offset = heads.group_offset,
               .kv = kv,
               .window = shape->window,
               /* A product of a query's and a key's elements has a standard deviation of 1/3. */
               .scale = (float)(3 * heads.score_deviation / sqrt(kv.key_width)),
               .cap = variant.cap,
               .with_log_sum_exp = with_log_sum_exp || cp_size > 1},
        .past = &past,
        .queries = random_queries(&batch, heads.query_heads, kv.key_width),
    };
    if (variant.has_sinks)
        add_random_sinks(&result);
    host_vectors parts[MAX_CP_SIZE] = {0};
    for (int cp_rank = 0; cp_rank < cp_size; cp_rank++) {
        batch = batch_on_cp_rank(batch, shape, cp_rank);
        parts[cp_rank] = check_on_cp_rank(result, &batch);
    }
    if (cp_size > 1) {
        result.output = run_merge(parts, cp_size, false, false);
        result.merges = 1;
        check_attention_result(&result, &batch);
    }
}

void check_attention(const char *table, int index, head_shape heads, attention_variant variant,
                     const batch_shape *shape) {
    begin_case("attention, %s case %d: %d query heads at offset %d in groups of %d, key width %d, "
               "value width %d, %s, %s tokens, window %d, spread %g, %d CP ranks, page offset %d",
               table, index, heads.query_heads, heads.group_offset, heads.group, heads.key_width,
               heads.value_width, kv_type_names[variant.type], kv_pattern_names[variant.pattern],
               shape->window, heads.score_deviation, LS_MAX(shape->cp_size, 1), shape->page_offset);
    ls_kv kv = {.heads = LS_CEIL_DIV(heads.group_offset + heads.query_heads, heads.group),
                .key_width = heads.key_width,
                .value_width = heads.value_width,
                .type = variant.type,
                .latent = variant.latent};
    check_on_all_cp_ranks(heads, shape, kv, variant, index % 3 != 2);
    end_case();
}
