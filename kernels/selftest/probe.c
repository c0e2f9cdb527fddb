/* Reads a KV cache back through attention, since its layout is private to the back end. With a
 * sliding window of one token, a row's output is its own value; and with a one-hot query, the
 * log-sum-exp is one element of its key. Each KV head gets PROBE_GROUP query heads, so one run
 * reads that many elements of every key. */
#include "kernels/selftest/probe.h"

#include "kernels/selftest/vectors.h"

/* Has each row attend only to itself. Query head h is one-hot, and selects element first_element +
 * h % PROBE_GROUP of the key. Returns the outputs, each followed by its log-sum-exp. */
static host_vectors attend_to_own_key(const ls_batch *batch, ls_kv kv, int first_element) {
    int heads = kv.heads * PROBE_GROUP;
    host_vectors queries =
        poisoned_vectors(batch->row_count, heads, kv.key_width, /* with_log_sum_exp */ false);
    host_vectors output =
        poisoned_vectors(batch->row_count, heads, kv.value_width, /* with_log_sum_exp */ true);
    for (int row = 0; row < batch->row_count; row++)
        for (int head = 0; head < heads; head++) {
            ls_bf16 *query = ls_vector_at(queries.host, row, head);
            memset(query, 0, kv.key_width * sizeof *query);
            query[first_element + head % PROBE_GROUP] = ls_to_bf16(1);
        }
    ls_attention op = {
        .queries = uploaded_vectors(&queries),
        .query_heads = heads,
        .group = PROBE_GROUP,
        .kv = kv,
        .window = 1,
        .scale = 1,
        .output = uploaded_vectors(&output),
        .with_log_sum_exp = true,
    };
    RUN(attention, batch, &op);
    return downloaded_vectors(output, op.output);
}

cache_contents read_cache_back(const host_batch *batch, ls_kv kv) {
    int count = batch->row_count * kv.heads;
    cache_contents contents = {host_array(count * kv.key_width, sizeof(float)),
                               host_array(count * kv.value_width, sizeof(float))};
    ls_batch on_device = uploaded_batch(batch);
    for (int first_element = 0; first_element < kv.key_width; first_element += PROBE_GROUP) {
        host_vectors output = attend_to_own_key(&on_device, kv, first_element);
        for (int i = 0; i < count; i++) {
            int row = i / kv.heads, first_query_head = i % kv.heads * PROBE_GROUP;
            for (int j = 0; j < PROBE_GROUP; j++)
                contents.keys[i * kv.key_width + first_element + j] =
                    log_sum_exp_of(&output, row, first_query_head + j);
            for (int j = 0; first_element == 0 && j < kv.value_width; j++)
                contents.values[i * kv.value_width + j] =
                    (float)element_of(&output, row, first_query_head, j);
        }
    }
    return contents;
}

/* The cache is an array of [head][page] blocks, each followed by a gap, and starts out filled with
 * POISON. Checks that only the blocks that hold the batch's rows on this rank have changed. */
void check_other_pages_untouched(const host_batch *batch, ls_kv kv) {
    int pages = page_pool_of(kv).pages;
    bool *written = host_array(pages, sizeof *written);
    for (const ls_row *row = batch->rows; row < batch->rows + batch->row_count; row++)
        if (row_is_on_rank(batch, *row))
            written[*page_table_entry(batch, row->slot, row->position / LS_PAGE_TOKENS)] = true;
    const char *block = downloaded(kv.data, kv_cache_bytes(kv), 1);
    for (int i = 0; i < kv.heads * pages; i++, block += kv.page_stride_bytes) {
        size_t writable_bytes = written[i % pages] ? ls_head_page_bytes(kv) : 0;
        expect(is_poison(block + writable_bytes, kv.page_stride_bytes - writable_bytes, 1),
               "page %d of head %d was written past byte %zu", i % pages, i / pages,
               writable_bytes);
    }
}
