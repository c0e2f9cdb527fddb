/* Checks what each type of KV cache holds after `rope_store`, element by element. A history holds
 * random keys and values on the host, with what the cache should hold for them. A latent cache is
 * MLA's. */
#include "kernels/selftest/checks.h"
#include "kernels/selftest/history.h"
#include "kernels/selftest/probe.h"

/* Reads the cache back and compares it with the history. `batch` has the same rows as the history,
 * and its page table says where they are stored. */
static void check_contents(const kv_history *past, host_batch batch, ls_kv kv) {
    cache_contents contents = read_cache_back(&batch, kv);
    for (int i = 0; i < batch.row_count * kv.heads; i++) {
        int row = i / kv.heads, head = i % kv.heads;
        const cached_element *key = past->cached + key_index(past, row, head);
        const cached_element *value = past->cached + value_index(past, row, head);
        /* Keys are read back through a log-sum-exp (probe.h), whose error near zero is absolute,
         * not relative. */
        for (int j = 0; j < kv.key_width; j++)
            expect_near("keys", row, head * kv.key_width + j, contents.keys[i * kv.key_width + j],
                        key[j].value, key[j].error + FP32_SLACK * (fabsf(key[j].value) + 4));
        for (int j = 0; j < kv.value_width; j++)
            expect_near("values", row, head * kv.value_width + j,
                        contents.values[i * kv.value_width + j], value[j].value, value[j].error);
    }
}

/* Stores keys and values of the given pattern in a cache of the shape and type of `kv`, and checks
 * what it then holds. */
static void check_quantising(ls_kv kv, kv_pattern pattern) {
    /* Two decoding sequences of 2 and 1 tokens, with a padding row between them; then a prefill of
     * 14 tokens from position 5. */
    static const batch_shape shape = {.contexts = {2, LS_PADDING, 1}, .chunks = {{5, 14}}};
    begin_case("%s%s cache: %d heads, key width %d, value width %d, %s tokens",
               kv.latent ? "latent " : "", kv_type_names[kv.type], kv.heads, kv.key_width,
               kv.value_width, kv_pattern_names[pattern]);
    host_batch batch = make_batch(&shape);
    kv = poisoned_cache(kv, batch.pages);
    kv_history past = random_history(&batch, kv, pattern);
    /* Reading the cache back runs attention with PROBE_GROUP query heads for each KV head. */
    set_up_workspace(batch_limits(&past.batch, kv.heads * PROBE_GROUP, kv));
    fill_cache(&past, &batch, kv);
    check_other_pages_untouched(&past.batch, kv);
    check_contents(&past, past.batch, kv);
    end_case();
}

void cache_quantises_keys_and_values(void) {
    /* Heads, key width, value width. The first two shapes run with every kind of token. */
    static const int shapes[][3] = {{3, 16, 16}, {2, 32, 48},   {1, 48, 16},  {1, 64, 64},
                                    {1, 80, 96}, {1, 128, 128}, {1, 16, 256}, {1, 256, 32}};
    for (ls_kv_type type = LS_KV_FP8; type <= LS_KV_INT8; type++)
        for (int i = 0; i < LS_COUNT(shapes); i++)
            for (kv_pattern pattern = 0; pattern < KV_PATTERNS; pattern++)
                if (i < 2 || pattern == (i + type) % KV_PATTERNS)
                    check_quantising((ls_kv){.heads = shapes[i][0],
                                             .key_width = shapes[i][1],
                                             .value_width = shapes[i][2],
                                             .type = type},
                                     pattern);

    for (ls_kv_type type = 0; type <= LS_KV_INT8; type++)
        for (int width = 32; width <= 128; width *= 4)
            check_quantising((ls_kv){.heads = 1,
                                     .key_width = width + 16,
                                     .value_width = width,
                                     .type = type,
                                     .latent = true},
                             width == 32 ? MANY_ZEROS : DRIFTING_CHANNEL);
}

/* Copies the lower half of the cache to the upper half, and points the batch at the copies. */
static void move_batch_to_copied_pages(host_batch *batch, ls_kv kv) {
    int half = page_pool_of(kv).pages / 2, entries = batch->slots * batch->table_width;
    ls_page_move *moves = host_array(half, sizeof *moves);
    for (int page = 0; page < half; page++)
        moves[page] = (ls_page_move){page, half + page};
    RUN(copy_pages, page_pool_of(kv), uploaded(moves, half, sizeof *moves), half);
    int32_t *table = host_array(entries, sizeof *table);
    for (int i = 0; i < entries; i++)
        table[i] = batch->page_table[i] + half;
    batch->page_table = table;
}

/* Copy-on-write. Two sequences share their earlier tokens. The first is stored and its pages are
 * copied. The second is then written into the copies from where the two diverge, which must leave
 * the originals unchanged. */
void cache_copy_on_write(void) {
    static const batch_shape shape = {.contexts = {1, 2, 7},
                                      .chunks = {{0, 3}, {1, 4}, {3, 2}, {8, 1}, {15, 3}}};
    for (ls_kv_type type = 0; type <= LS_KV_INT8; type++) {
        begin_case("copy-on-write in a %s cache", kv_type_names[type]);
        host_batch batch = make_batch(&shape);
        ls_kv kv = poisoned_cache(
            (ls_kv){.heads = 2, .key_width = 32, .value_width = 16, .type = type}, 2 * batch.pages);
        kv_history second = random_history(&batch, kv, DRIFTING_CHANNEL);
        kv_history first = random_history(&batch, kv, DRIFTING_CHANNEL);
        host_batch shared = history_batch(&batch, false);
        for (int i = 0; i < shared.row_count; i++) {
            size_t start = (size_t)history_row(&first, shared.rows[i]) * first.stride;
            memcpy(first.qkv + start, second.qkv + start, first.stride * sizeof *first.qkv);
        }
        set_up_workspace(batch_limits(&first.batch, kv.heads * PROBE_GROUP, kv));
        store_rows_in_cache(&first, first.batch, kv);
        const char *originals = downloaded(kv.data, kv_cache_bytes(kv), 1);

        move_batch_to_copied_pages(&batch, kv);
        store_rows_in_cache(&second, batch, kv);
        check_contents(&second, history_batch(&batch, true), kv);
        const char *pool = downloaded(kv.data, kv_cache_bytes(kv), 1);
        for (size_t head = 0, bytes = kv_cache_bytes(kv) / kv.heads; head < (size_t)kv.heads;
             head++)
            expect(memcmp(pool + head * bytes, originals + head * bytes, bytes / 2) == 0,
                   "writing to a copy changed an original page of head %zu", head);
        end_case();
    }
}
