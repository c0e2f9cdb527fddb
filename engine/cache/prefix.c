/* Prefix caching for one sequence. The cache is a radix tree with a node for each filled page of
 * tokens. For each of a sequence's page tables, a node has an entry that says whether that page is
 * on the device, offloaded to the host, or gone. The full-attention tables come before the
 * sliding-window ones. A `table` is the number of one of them, and a page index is a token position
 * divided by LS_PAGE_TOKENS. */
#include "engine/cache/prefix.h"

/* Returns the lookup key for the sequence's page number `page_index`. `parent` is the node of the
 * page before it. */
static ls_prefix_key page_key(const ls_pool *pool, const ls_pages *pages, ls_prefix_node *parent,
                              const int32_t *tokens, int page_index) {
    return (ls_prefix_key){.name_space = pages->name_space,
                           .parent = parent,
                           .tokens = tokens + page_index * LS_PAGE_TOKENS,
                           .cp_rank = ls_page_cp_rank(pool, pages, page_index)};
}

/* Records that the sequence's first `pages_in_prefix_tree` pages are in the prefix tree and end at
 * `node`. The sequence takes over the caller's reference to `node`. */
static void set_last_node(ls_pool *pool, ls_pages *pages, ls_prefix_node *node,
                          int pages_in_prefix_tree) {
    ls_prefix_tree_release(ls_pool_prefix_tree(pool), pages->last_node);
    pages->last_node = node;
    pages->pages_in_prefix_tree = pages_in_prefix_tree;
}

void ls_prefix_insert(ls_pool *pool, ls_pages *pages, const int32_t *tokens, int token_count) {
    int filled_pages = LS_MIN(token_count, pages->computed_tokens) / LS_PAGE_TOKENS;
    for (int i = pages->pages_in_prefix_tree; i < filled_pages; i++) {
        ls_prefix_key key = page_key(pool, pages, pages->last_node, tokens, i);
        ls_prefix_node *node = ls_prefix_tree_acquire(ls_pool_prefix_tree(pool), key);
        set_last_node(pool, pages, node, i + 1);
        FOR_EACH_TABLE (table, pool)
            if (i >= ls_first_unreleased_page(pool, pages, table))
                ls_pool_cache_page(pool, &node->entries[table], *ls_page_id(pool, pages, i, table));
    }
}

/* A prefix cache hit: the page indices from `first_page` up to `end_page`, which a sequence can
 * skip. */
typedef struct {
    ls_prefix_node *last_node;
    int first_page, end_page;
} prefix_hit;

/* Finds the longest hit within the first `token_count` tokens, going on from the pages that the
 * sequence already has in the prefix tree. A hit needs all its pages in the full-attention tables,
 * but only those of its last window in the sliding-window tables. With `include_host`, offloaded
 * pages count as cached. */
static prefix_hit find_hit(const ls_pool *pool, const ls_pages *pages, const int32_t *tokens,
                           int token_count, bool include_host) {
    const ls_tables *tables = ls_pool_tables(pool);
    prefix_hit hit = {.last_node = pages->last_node,
                      .first_page = pages->pages_in_prefix_tree,
                      .end_page = pages->pages_in_prefix_tree};
    int gapless_from = 0; /* the sliding-window tables have every page from this index on */
    ls_prefix_node *node = pages->last_node;
    for (int i = hit.first_page; i < token_count / LS_PAGE_TOKENS; i++) {
        node =
            ls_prefix_tree_find(ls_pool_prefix_tree(pool), page_key(pool, pages, node, tokens, i));
        if (!node)
            return hit;
        for (int table = 0; table < tables->count; table++) {
            const ls_cache_entry *entry = &node->entries[table];
            if (entry->page != LS_NO_PAGE || (include_host && entry->host_page != LS_NO_PAGE))
                continue;
            if (table < tables->full_attention_tables)
                return hit;
            gapless_from = i + 1;
        }
        if (gapless_from <= ls_first_window_page(tables, (i + 1) * LS_PAGE_TOKENS)) {
            hit.last_node = node;
            hit.end_page = i + 1;
        }
    }
    return hit;
}

/* Whether a page table needs its page number `page_index` to go on from the end of the hit. */
static bool hit_needs_page(const ls_pool *pool, prefix_hit hit, int page_index, int table) {
    return page_index >=
           ls_first_attended_page(ls_pool_tables(pool), table, hit.end_page * LS_PAGE_TOKENS);
}

typedef enum { RETAIN_READABLE, RELEASE_READABLE, SWAP_IN_MISSING, PUT_IN_PAGE_TABLES } hit_action;

/* Applies an action to each page that the hit needs, from the last to the first. Returns whether
 * all of them are readable in this step: on the device, and not still being swapped in. Only
 * SWAP_IN_MISSING uses `swap_ins`, to which it adds the copies from the host. */
static bool apply_to_hit(ls_pool *pool, ls_pages *pages, prefix_hit hit, hit_action action,
                         ls_move_list *swap_ins) {
    bool all_readable = true;
    ls_prefix_node *node = hit.last_node;
    for (int i = hit.end_page - 1; i >= hit.first_page; i--, node = node->parent)
        FOR_EACH_TABLE (table, pool) {
            if (!hit_needs_page(pool, hit, i, table))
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

/* Whether all of the hit's pages fit on the devices beside the pages that are in use. Each
 * context-parallel rank has its own pages, so each is checked. */
static bool hit_fits(const ls_pool *pool, const ls_pages *pages, prefix_hit hit) {
    for (int cp_rank = 0; cp_rank < ls_pool_cp_size(pool); cp_rank++) {
        int available = ls_pool_available_pages(pool, cp_rank);
        const ls_prefix_node *node = hit.last_node;
        for (int i = hit.end_page - 1; i >= hit.first_page; i--, node = node->parent) {
            if (ls_page_cp_rank(pool, pages, i) != cp_rank)
                continue;
            FOR_EACH_TABLE (table, pool) {
                int32_t page = node->entries[table].page;
                bool in_use = page != LS_NO_PAGE && ls_pool_ref_count(pool, page) > 0;
                if (hit_needs_page(pool, hit, i, table) && !in_use)
                    available--;
            }
        }
        if (available < 0)
            return false;
    }
    return true;
}

bool ls_prefix_reuse(ls_pool *pool, ls_pages *pages, const int32_t *tokens, int token_count,
                     ls_move_list *swap_ins) {
    /* The lookup goes on from the sequence's last node, so that must be its last filled page's. */
    if (pages->pages_in_prefix_tree != pages->computed_tokens / LS_PAGE_TOKENS)
        return true;
    bool include_host = swap_ins != NULL;
    prefix_hit hit = find_hit(pool, pages, tokens, token_count, include_host);
    if (include_host && !hit_fits(pool, pages, hit))
        hit = find_hit(pool, pages, tokens, token_count, /* include_host */ false);
    if (hit.end_page == hit.first_page)
        return true;
    /* The pages on the device are retained first, so that swapping in the rest cannot evict them.
     */
    if (!apply_to_hit(pool, pages, hit, RETAIN_READABLE, /* swap_ins */ NULL)) {
        apply_to_hit(pool, pages, hit, SWAP_IN_MISSING, swap_ins);
        apply_to_hit(pool, pages, hit, RELEASE_READABLE, /* swap_ins */ NULL);
        return false;
    }
    /* The hit's filled page replaces a partial one. */
    ls_pages_truncate(pool, pages, hit.first_page);
    ls_pages_slide_window(pool, pages, hit.end_page * LS_PAGE_TOKENS);
    apply_to_hit(pool, pages, hit, PUT_IN_PAGE_TABLES, /* swap_ins */ NULL);
    pages->count = hit.end_page;
    pages->computed_tokens = hit.end_page * LS_PAGE_TOKENS;
    hit.last_node->ref_count++;
    set_last_node(pool, pages, hit.last_node, hit.end_page);
    return true;
}
