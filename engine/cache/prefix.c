/* Prefix caching for one sequence. The cache is a radix tree with a node for each filled page of
 * tokens. For each of a sequence's page tables, a node has an entry that says whether that page is
 * on the device, offloaded to the host, or gone. The full-attention tables come before the
 * sliding-window ones. A `table` is the number of one of them, and a page index is a token position
 * divided by LS_PAGE_TOKENS. */
#include "engine/cache/prefix.h"

#include "engine/cache/snapshots.h"

/* Returns the lookup key for the sequence's page number `page_index`. `parent` is the node of the
 * page before it. */
static ls_prefix_key page_key(const ls_pool *pool, const ls_pages *pages, ls_prefix_node *parent,
                              const int32_t *tokens, int page_index) {
    return (ls_prefix_key){.name_space = pages->name_space,
                           .parent = parent,
                           .tokens = tokens + page_index * LS_PAGE_TOKENS,
                           .token_count = LS_PAGE_TOKENS,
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

/* A prefix cache hit: the pages from index `first_page` on, with which a sequence can skip to the
 * position `end_tokens`. The last of them is `last_node`'s. */
typedef struct {
    ls_prefix_node *last_node;
    int first_page, end_tokens;
} prefix_hit;

/* A walk down the prefix tree along a sequence's tokens. */
typedef struct {
    ls_prefix_node *node; /* the last that matched */
    int position;         /* at the end of that node */
    int gapless_from;     /* the sliding-window tables have every page from this index on */
} tree_walk;

/* Moves the walk on to the node of its next `key.token_count` tokens. Returns false if there is
 * none, or if a full-attention table lacks its page. */
static bool walk_to_child(const ls_pool *pool, tree_walk *walk, ls_prefix_key key,
                          bool include_host) {
    walk->node = ls_prefix_tree_find(ls_pool_prefix_tree(pool), key);
    if (!walk->node)
        return false;
    walk->position += key.token_count;
    FOR_EACH_TABLE (table, pool) {
        if (ls_entry_is_cached(&walk->node->entries[table], include_host))
            continue;
        if (table < ls_pool_tables(pool)->full_attention_tables)
            return false;
        walk->gapless_from = ls_pages_for_tokens(walk->position);
    }
    return true;
}

/* Extends the hit to where the walk is, if a sequence can go on from there. That takes the pages of
 * the last window in the sliding-window tables, and a snapshot of any recurrent state. */
static void extend_hit(const ls_pool *pool, prefix_hit *hit, tree_walk walk, bool include_host) {
    const ls_tables *tables = ls_pool_tables(pool);
    if (walk.gapless_from <= ls_first_window_page(tables, walk.position) &&
        (tables->state_pages == 0 || ls_has_snapshot(pool, walk.node, include_host))) {
        hit->last_node = walk.node;
        hit->end_tokens = walk.position;
    }
}

/* Finds the longest hit within the first `token_count` tokens, going on from the pages that the
 * sequence already has in the prefix tree. With `include_host`, offloaded pages count as cached. */
static prefix_hit find_hit(const ls_pool *pool, const ls_pages *pages, const int32_t *tokens,
                           int token_count, bool include_host) {
    prefix_hit hit = {.first_page = pages->pages_in_prefix_tree};
    tree_walk walk = {.node = pages->last_node, .position = hit.first_page * LS_PAGE_TOKENS};
    for (;;) {
        ls_prefix_key key =
            page_key(pool, pages, walk.node, tokens, walk.position / LS_PAGE_TOKENS);
        int tokens_left = token_count - walk.position;
        /* Sequences that stopped within the next page may have left their states there. */
        unsigned partial_lengths = walk.node ? walk.node->partial_child_lengths : 0;
        for (int length = 1; length <= tokens_left && partial_lengths >> length; length++) {
            tree_walk partial = walk;
            key.token_count = length;
            if (partial_lengths >> length & 1 && walk_to_child(pool, &partial, key, include_host))
                extend_hit(pool, &hit, partial, include_host);
        }
        key.token_count = LS_PAGE_TOKENS;
        if (tokens_left < LS_PAGE_TOKENS || !walk_to_child(pool, &walk, key, include_host))
            return hit;
        extend_hit(pool, &hit, walk, include_host);
    }
}

/* Whether a page table needs its page number `page_index` to go on from the end of the hit. */
static bool hit_needs_page(const ls_pool *pool, prefix_hit hit, int page_index, int table) {
    return page_index >= ls_first_attended_page(ls_pool_tables(pool), table, hit.end_tokens);
}

typedef enum { RETAIN_READABLE, RELEASE_READABLE, SWAP_IN_MISSING, PUT_IN_PAGE_TABLES } hit_action;

/* Applies an action to one of a hit's pages, whose place in the sequence's tables is `id`. Returns
 * whether the page is readable in this step: on the device, and not still being filled. Only
 * SWAP_IN_MISSING uses `swap_ins`, to which it adds the copy from the host. */
static bool apply_to_entry(ls_pool *pool, ls_cache_entry *entry, int32_t *id, hit_action action,
                           ls_move_list *swap_ins) {
    bool readable = entry->page != LS_NO_PAGE && !ls_pool_is_being_filled(pool, entry->page);
    if (action == RETAIN_READABLE && readable)
        ls_pool_retain(pool, entry->page);
    else if (action == RELEASE_READABLE && readable)
        ls_pool_release(pool, entry->page);
    else if (action == SWAP_IN_MISSING && entry->page == LS_NO_PAGE)
        ls_pool_swap_in(pool, entry, swap_ins);
    else if (action == PUT_IN_PAGE_TABLES)
        *id = entry->page;
    return readable;
}

/* Applies an action to each page that the hit needs, from the last to the first. Returns whether
 * all of them are readable in this step. */
static bool apply_to_hit(ls_pool *pool, ls_pages *pages, prefix_hit hit, hit_action action,
                         ls_move_list *swap_ins) {
    bool all_readable = true;
    ls_prefix_node *node = hit.last_node;
    for (int i = 0; i < ls_state_page_count(pool); i++)
        all_readable &=
            apply_to_entry(pool, &node->snapshot[i], &pages->state.ids[i], action, swap_ins);
    for (int i = ls_pages_for_tokens(hit.end_tokens) - 1; i >= hit.first_page;
         i--, node = node->parent)
        FOR_EACH_TABLE (table, pool)
            if (hit_needs_page(pool, hit, i, table))
                all_readable &= apply_to_entry(pool, &node->entries[table],
                                               ls_page_id(pool, pages, i, table), action, swap_ins);
    return all_readable;
}

static bool is_in_use(const ls_pool *pool, const ls_cache_entry *entry) {
    return entry->page != LS_NO_PAGE && ls_pool_ref_count(pool, entry->page) > 0;
}

/* Whether all of the hit's pages fit on the devices beside the pages that are in use. Each
 * context-parallel rank has its own pages, so each is checked. */
static bool hit_fits(const ls_pool *pool, const ls_pages *pages, prefix_hit hit) {
    int cp_size = ls_pool_cp_size(pool);
    for (int cp_rank = 0; hit.last_node && cp_rank < cp_size; cp_rank++) {
        int available = ls_pool_available_pages(pool, cp_rank);
        const ls_prefix_node *node = hit.last_node;
        for (int i = cp_rank; i < ls_state_page_count(pool); i += cp_size)
            available -= !is_in_use(pool, &node->snapshot[i]);
        for (int i = ls_pages_for_tokens(hit.end_tokens) - 1; i >= hit.first_page;
             i--, node = node->parent) {
            if (ls_page_cp_rank(pool, pages, i) != cp_rank)
                continue;
            FOR_EACH_TABLE (table, pool)
                if (hit_needs_page(pool, hit, i, table) && !is_in_use(pool, &node->entries[table]))
                    available--;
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
    if (!hit.last_node || hit.end_tokens <= pages->computed_tokens)
        return true;
    /* The pages on the device are retained first, so that swapping in the rest cannot evict them.
     */
    if (!apply_to_hit(pool, pages, hit, RETAIN_READABLE, /* swap_ins */ NULL)) {
        apply_to_hit(pool, pages, hit, SWAP_IN_MISSING, swap_ins);
        apply_to_hit(pool, pages, hit, RELEASE_READABLE, /* swap_ins */ NULL);
        return false;
    }
    /* The hit replaces the sequence's state, and its partly filled page. */
    ls_state_release(pool, &pages->state);
    ls_pages_truncate(pool, pages, hit.first_page);
    ls_pages_slide_window(pool, pages, hit.end_tokens);
    apply_to_hit(pool, pages, hit, PUT_IN_PAGE_TABLES, /* swap_ins */ NULL);
    pages->state.has_pages = ls_state_page_count(pool) > 0;
    pages->count = ls_pages_for_tokens(hit.end_tokens);
    pages->computed_tokens = hit.end_tokens;
    ls_prefix_node *last_filled =
        hit.last_node->token_count == LS_PAGE_TOKENS ? hit.last_node : hit.last_node->parent;
    last_filled->ref_count++;
    set_last_node(pool, pages, last_filled, hit.end_tokens / LS_PAGE_TOKENS);
    return true;
}

int ls_prefix_branch_point(const ls_pool *pool, const ls_pages *pages, const int32_t *tokens,
                           int token_count, int spacing_tokens) {
    ls_prefix_node *node = pages->last_node;
    int matched_pages = pages->pages_in_prefix_tree;
    for (; matched_pages < token_count / LS_PAGE_TOKENS; matched_pages++) {
        ls_prefix_node *child = ls_prefix_tree_find(
            ls_pool_prefix_tree(pool), page_key(pool, pages, node, tokens, matched_pages));
        if (!child)
            break;
        node = child;
    }
    /* A node without children may be only how far another prefill of the same tokens has got. */
    bool is_branch = node != pages->last_node && node->child_count > 0 &&
                     !ls_is_near_snapshot(pool, node, spacing_tokens, /* only_valuable */ false);
    return is_branch ? matched_pages * LS_PAGE_TOKENS : 0;
}

bool ls_prefix_add_snapshot(ls_pool *pool, const ls_pages *pages, int position, bool expects_reuse,
                            int32_t *ids) {
    ls_prefix_node *node = pages->last_node;
    for (int i = pages->pages_in_prefix_tree; i > position / LS_PAGE_TOKENS; i--)
        node = node->parent;
    if (ls_has_snapshot(pool, node, /* include_host */ false))
        return false;
    for (int i = 0; i < ls_state_page_count(pool); i++)
        ids[i] = ls_pool_allocate_to_fill(pool, i % ls_pool_cp_size(pool));
    ls_set_snapshot(pool, node, ids, expects_reuse);
    return true;
}

/* Makes the sequence's page number `page_index` the node's, unless another sequence is using the
 * node's own. Tokens after a snapshot are computed even if their pages are cached, and those older
 * pages would otherwise be evicted first, which would cut off all that follows them. */
static void recache_page(ls_pool *pool, const ls_pages *pages, int page_index,
                         ls_prefix_node *node) {
    FOR_EACH_TABLE (table, pool) {
        ls_cache_entry *entry = &node->entries[table];
        if (page_index < ls_first_unreleased_page(pool, pages, table) || is_in_use(pool, entry))
            continue;
        ls_pool_clear_entry(pool, entry);
        ls_pool_cache_page(pool, entry, *ls_page_id(pool, pages, page_index, table));
    }
}

/* Makes the sequence's state a snapshot. Within a page, that needs a node for the page so far. */
static void cache_state(ls_pool *pool, const ls_pages *pages, const int32_t *tokens,
                        bool expects_reuse) {
    if (pages->computed_tokens % LS_PAGE_TOKENS == 0) {
        ls_set_snapshot(pool, pages->last_node, pages->state.ids, expects_reuse);
        return;
    }
    int page_index = pages->pages_in_prefix_tree;
    ls_prefix_key key = page_key(pool, pages, pages->last_node, tokens, page_index);
    key.token_count = pages->computed_tokens % LS_PAGE_TOKENS;
    ls_prefix_node *node = ls_prefix_tree_acquire(ls_pool_prefix_tree(pool), key);
    recache_page(pool, pages, page_index, node);
    ls_set_snapshot(pool, node, pages->state.ids, expects_reuse);
    ls_prefix_tree_release(ls_pool_prefix_tree(pool), node);
}

/* A snapshot is useless without all the pages before it. So everything is released from the end
 * backwards, which is then the order of eviction. The last valuable snapshot on the way takes its
 * place in that order, and earlier ones are left to age. */
void ls_prefix_keep_state(ls_pool *pool, ls_pages *pages, const int32_t *tokens, int token_count,
                          bool expects_reuse) {
    if (pages->last_node && pages->computed_tokens <= token_count)
        cache_state(pool, pages, tokens, expects_reuse);
    ls_state_release(pool, &pages->state);
    bool has_touched_snapshot = false;
    ls_prefix_node *node = pages->last_node;
    for (int i = pages->pages_in_prefix_tree - 1; i >= 0; i--, node = node->parent) {
        ls_pages_truncate(pool, pages, i + 1);
        bool is_before_end = (i + 1) * LS_PAGE_TOKENS < pages->computed_tokens;
        if (!has_touched_snapshot && is_before_end && ls_has_valuable_snapshot(pool, node)) {
            ls_touch_snapshot(pool, node);
            has_touched_snapshot = true;
        }
        recache_page(pool, pages, i, node);
    }
    ls_pages_release(pool, pages);
}
