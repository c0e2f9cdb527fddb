/* Prefix caching for one sequence. The cache is a radix tree (the index) with a node for each full
 * page of tokens. For each of a sequence's page tables, a node has an entry that says whether that
 * page is on the device, offloaded to the host, or gone. The full-attention tables come before the
 * sliding-window ones. */
#include "engine/cache/prefix.h"

/* Returns the lookup key for the sequence's page number `index`. `parent` is the node of the page
 * before it. */
static ls_prefix_key page_key(const ls_pool *pool, const ls_pages *pages, ls_prefix_node *parent,
                              const int32_t *tokens, int index) {
    return (ls_prefix_key){.name_space = pages->name_space,
                           .parent = parent,
                           .tokens = tokens + index * LS_PAGE_TOKENS,
                           .cp_rank = ls_page_cp_rank(pool, pages, index)};
}

/* Records that the sequence's first `prefix_cached_count` pages are in the prefix tree and end at
 * `node`. The sequence takes over the caller's reference to `node`. */
static void set_last_node(ls_pool *pool, ls_pages *pages, ls_prefix_node *node,
                          int prefix_cached_count) {
    ls_index_release(ls_pool_index(pool), pages->last_node);
    pages->last_node = node;
    pages->prefix_cached_count = prefix_cached_count;
}

void ls_prefix_insert(ls_pool *pool, ls_pages *pages, const int32_t *tokens, int count) {
    int full_pages = LS_MIN(count, pages->computed_tokens) / LS_PAGE_TOKENS;
    for (int i = pages->prefix_cached_count; i < full_pages; i++) {
        ls_prefix_key key = page_key(pool, pages, pages->last_node, tokens, i);
        ls_prefix_node *node = ls_index_acquire(ls_pool_index(pool), key);
        set_last_node(pool, pages, node, i + 1);
        FOR_EACH_TABLE (table, pool)
            if (i >= ls_first_held_page(pool, pages, table))
                ls_pool_cache_page(pool, &node->entries[table], *ls_page_id(pool, pages, i, table));
    }
}

/* A prefix cache hit: the page indices from `first` up to `end`, which a sequence can skip. */
typedef struct {
    ls_prefix_node *last_node;
    int first, end;
} prefix_hit;

/* Finds the longest hit within the first `count` tokens, going on from the pages that the sequence
 * already has in the prefix tree. A hit needs all its pages in the full-attention tables, but only
 * those of its last window in the sliding-window tables. With `include_host`, offloaded pages count
 * as cached. */
static prefix_hit find_hit(const ls_pool *pool, const ls_pages *pages, const int32_t *tokens,
                           int count, bool include_host) {
    const ls_tables *tables = ls_pool_tables(pool);
    prefix_hit hit = {pages->last_node, pages->prefix_cached_count, pages->prefix_cached_count};
    int gapless_from = 0; /* the sliding-window tables have every page from this index on */
    ls_prefix_node *node = pages->last_node;
    for (int i = hit.first; i < count / LS_PAGE_TOKENS; i++) {
        node = ls_index_find(ls_pool_index(pool), page_key(pool, pages, node, tokens, i));
        if (!node)
            return hit;
        for (int table = 0; table < tables->count; table++) {
            const ls_cache_entry *entry = &node->entries[table];
            if (entry->page != LS_NO_PAGE || (include_host && entry->host_page != LS_NO_PAGE))
                continue;
            if (table < tables->full_tables)
                return hit;
            gapless_from = i + 1;
        }
        if (gapless_from <= ls_first_window_page(tables, (i + 1) * LS_PAGE_TOKENS)) {
            hit.last_node = node;
            hit.end = i + 1;
        }
    }
    return hit;
}

/* Whether a table needs its page number `index` to go on from the end of the hit. */
static bool is_needed(const ls_pool *pool, prefix_hit hit, int index, int table) {
    return index >= ls_first_attended_page(ls_pool_tables(pool), table, hit.end * LS_PAGE_TOKENS);
}

typedef enum { RETAIN_READABLE, RELEASE_READABLE, SWAP_IN_MISSING, PUT_IN_PAGE_TABLES } hit_action;

/* Applies an action to each page that the hit needs, from the last to the first. Returns whether
 * all of them are readable in this step: on the device, and not still being swapped in. */
static bool apply_to_hit(ls_pool *pool, ls_pages *pages, prefix_hit hit, hit_action action,
                         ls_move_list *swap_ins) {
    bool all_readable = true;
    ls_prefix_node *node = hit.last_node;
    for (int i = hit.end - 1; i >= hit.first; i--, node = node->parent)
        FOR_EACH_TABLE (table, pool) {
            if (!is_needed(pool, hit, i, table))
                continue;
            ls_cache_entry *entry = &node->entries[table];
            bool readable = entry->page != LS_NO_PAGE && !ls_pool_is_swapping_in(pool, entry->page);
            all_readable &= readable;
            if (action == RETAIN_READABLE && readable)
                ls_pool_retain(pool, entry->page);
            else if (action == RELEASE_READABLE && readable)
                ls_pool_release(pool, entry->page);
            else if (action == SWAP_IN_MISSING && entry->page == LS_NO_PAGE)
                ls_pool_swap_in(pool, entry, swap_ins);
            else if (action == PUT_IN_PAGE_TABLES)
                *ls_page_id(pool, pages, i, table) = entry->page;
        }
    return all_readable;
}

/* Whether all of the hit's pages fit on the devices beside the pages that are in use. */
static bool hit_fits(const ls_pool *pool, const ls_pages *pages, prefix_hit hit) {
    for (int cp_rank = 0; cp_rank < ls_pool_cp_size(pool); cp_rank++) {
        int available = ls_pool_available(pool, cp_rank);
        const ls_prefix_node *node = hit.last_node;
        for (int i = hit.end - 1; i >= hit.first; i--, node = node->parent) {
            if (ls_page_cp_rank(pool, pages, i) != cp_rank)
                continue;
            FOR_EACH_TABLE (table, pool) {
                int32_t page = node->entries[table].page;
                bool in_use = page != LS_NO_PAGE && ls_pool_ref_count(pool, page) > 0;
                if (is_needed(pool, hit, i, table) && !in_use)
                    available--;
            }
        }
        if (available < 0)
            return false;
    }
    return true;
}

bool ls_prefix_reuse(ls_pool *pool, ls_pages *pages, const int32_t *tokens, int count,
                     ls_move_list *swap_ins) {
    /* The lookup goes on from the sequence's last node, so that must be its last full page's. */
    if (pages->prefix_cached_count != pages->computed_tokens / LS_PAGE_TOKENS)
        return true;
    bool include_host = swap_ins != NULL;
    prefix_hit hit = find_hit(pool, pages, tokens, count, include_host);
    if (include_host && !hit_fits(pool, pages, hit))
        hit = find_hit(pool, pages, tokens, count, false);
    if (hit.end == hit.first)
        return true;
    /* The pages on the device are retained first, so that swapping in the rest cannot evict them.
     */
    if (!apply_to_hit(pool, pages, hit, RETAIN_READABLE, NULL)) {
        apply_to_hit(pool, pages, hit, SWAP_IN_MISSING, swap_ins);
        apply_to_hit(pool, pages, hit, RELEASE_READABLE, NULL);
        return false;
    }
    ls_pages_truncate(pool, pages, hit.first); /* the hit's full page replaces a partial one */
    ls_pages_slide_window(pool, pages, hit.end * LS_PAGE_TOKENS);
    apply_to_hit(pool, pages, hit, PUT_IN_PAGE_TABLES, NULL);
    pages->count = hit.end;
    pages->computed_tokens = hit.end * LS_PAGE_TOKENS;
    hit.last_node->ref_count++;
    set_last_node(pool, pages, hit.last_node, hit.end);
    return true;
}
