#include "engine/cache/snapshots.h"

#include "base/host.h"

/* A snapshot is expendable if it is more than this many times as large as the keys and values of
 * the tokens that it saves. That bounds the share of the cache that snapshots can take. */
enum { MOST_SNAPSHOT_TO_KV_RATIO = 8 };

bool ls_has_snapshot(const ls_pool *pool, const ls_prefix_node *node, bool include_host) {
    if (!node->snapshot)
        return false;
    for (int i = 0; i < ls_state_page_count(pool); i++)
        if (!ls_entry_is_cached(&node->snapshot[i], include_host))
            return false;
    return true;
}

bool ls_has_valuable_snapshot(const ls_pool *pool, const ls_prefix_node *node) {
    return !node->snapshot_is_expendable && ls_has_snapshot(pool, node, /* include_host */ true);
}

bool ls_is_near_snapshot(const ls_pool *pool, const ls_prefix_node *node, int tokens,
                         bool only_valuable) {
    for (int distance = 0; distance < tokens; distance += node->token_count, node = node->parent)
        if (!node || (only_valuable ? ls_has_valuable_snapshot(pool, node)
                                    : ls_has_snapshot(pool, node, /* include_host */ true)))
            return true;
    return false;
}

static bool saves_few_tokens(const ls_pool *pool, const ls_prefix_node *node) {
    int tokens_of_equal_size =
        ls_state_page_count(pool) * LS_PAGE_TOKENS / ls_pool_tables(pool)->count;
    return ls_is_near_snapshot(pool, node, tokens_of_equal_size / MOST_SNAPSHOT_TO_KV_RATIO,
                               /* only_valuable */ true);
}

void ls_set_snapshot(ls_pool *pool, ls_prefix_node *node, const int32_t *ids, bool expects_reuse) {
    int page_count = ls_state_page_count(pool);
    node->snapshot_is_expendable =
        !expects_reuse && !ls_has_valuable_snapshot(pool, node) && saves_few_tokens(pool, node);
    /* What is left of an earlier snapshot must go, because two states after the same tokens need
     * not have the same bytes. Clearing its last page frees the array. */
    for (int i = 0; node->snapshot; i++)
        ls_pool_clear_entry(pool, &node->snapshot[i]);
    node->snapshot = ls_alloc(page_count, sizeof *node->snapshot);
    for (int i = 0; i < page_count; i++) {
        node->snapshot[i] = ls_empty_entry(node);
        ls_pool_cache_page(pool, &node->snapshot[i], ids[i]);
        if (node->snapshot_is_expendable)
            ls_pool_mark_expendable(pool, ids[i]);
    }
}

void ls_touch_snapshot(ls_pool *pool, const ls_prefix_node *node) {
    for (int i = 0; i < ls_state_page_count(pool); i++) {
        int32_t page = node->snapshot[i].page;
        if (page == LS_NO_PAGE)
            continue;
        ls_pool_retain(pool, page);
        ls_pool_release(pool, page);
    }
}
