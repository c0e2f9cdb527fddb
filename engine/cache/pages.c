/* One sequence's page tables (vLLM's block tables): one or more for the full-attention layers,
 * followed by those for the sliding-window layers. A `table` is the number of one of them. Page
 * index i covers the same LS_PAGE_TOKENS tokens in every table, and each table maps it to the id of
 * a page in the pool. The sequence has `pages->count` page indices. With context parallelism (CP),
 * consecutive page indices are stored on consecutive CP ranks. */
#include "engine/cache/pages.h"

/* Chooses the CP rank for a sequence's first page: the rank on which the prefix cache has that page
 * already, or else one given by a hash of the page's tokens. The hash spreads sequences over the
 * ranks, but gives those that begin alike the same rank, which they need in order to share pages.
 */
static int choose_first_cp_rank(const ls_pool *pool, ls_namespace name_space, const int32_t *tokens,
                                int token_count) {
    int cp_size = ls_pool_cp_size(pool);
    uint64_t hash = name_space.words[0];
    for (int i = 0; i < LS_MIN(token_count, LS_PAGE_TOKENS); i++)
        hash = ls_mix(hash + (uint32_t)tokens[i]);
    int first_cp_rank = (int)(hash % cp_size);
    for (int cp_rank = 0; token_count >= LS_PAGE_TOKENS && cp_rank < cp_size; cp_rank++) {
        ls_prefix_key first_page_key = {.name_space = name_space,
                                        .tokens = tokens,
                                        .token_count = LS_PAGE_TOKENS,
                                        .cp_rank = cp_rank};
        if (ls_prefix_tree_find(ls_pool_prefix_tree(pool), first_page_key))
            first_cp_rank = cp_rank;
    }
    return first_cp_rank;
}

void ls_pages_init(const ls_pool *pool, ls_pages *pages, ls_namespace name_space,
                   const int32_t *tokens, int token_count) {
    *pages =
        (ls_pages){.ids = pages->ids,
                   .first_cp_rank = choose_first_cp_rank(pool, name_space, tokens, token_count),
                   .name_space = name_space,
                   .state.ids = pages->state.ids};
}

/* The last page is released first, so that LRU eviction takes a prefix after what follows it. */
void ls_pages_truncate(ls_pool *pool, ls_pages *pages, int kept_pages) {
    for (; pages->count > kept_pages; pages->count--)
        FOR_EACH_TABLE (table, pool)
            if (pages->count > ls_first_unreleased_page(pool, pages, table))
                ls_pool_release(pool, *ls_page_id(pool, pages, pages->count - 1, table));
    pages->uploaded_pages = LS_MIN(pages->uploaded_pages, kept_pages);
}

void ls_pages_release(ls_pool *pool, ls_pages *pages) {
    ls_state_release(pool, &pages->state);
    ls_pages_truncate(pool, pages, 0);
    ls_prefix_tree_release(ls_pool_prefix_tree(pool), pages->last_node);
    *pages = (ls_pages){.ids = pages->ids, .state = pages->state};
}

void ls_pages_slide_window(ls_pool *pool, ls_pages *pages, int position) {
    const ls_tables *tables = ls_pool_tables(pool);
    int first_kept_index = LS_MIN(ls_first_window_page(tables, position), pages->count);
    for (int i = ls_first_window_page(tables, pages->window_position); i < first_kept_index; i++)
        for (int table = tables->full_attention_tables; table < tables->count; table++)
            ls_pool_release(pool, *ls_page_id(pool, pages, i, table));
    pages->window_position = position;
}

static bool has_partial_page(const ls_pages *pages) {
    return pages->computed_tokens % LS_PAGE_TOKENS != 0;
}

/* Returns the first page index at which growing the sequence needs new pages. That is the index
 * after its last page, or the last page's own if that is partly filled and shared, since
 * copy-on-write then replaces it. */
static int first_page_to_allocate(const ls_pool *pool, const ls_pages *pages) {
    int last_index = pages->count - 1;
    if (has_partial_page(pages))
        FOR_EACH_TABLE (table, pool)
            if (ls_pool_ref_count(pool, *ls_page_id(pool, pages, last_index, table)) > 1)
                return last_index;
    return pages->count;
}

/* Counts a table's pages that only this sequence holds, which a sliding window will free. */
static int unshared_pages(const ls_pool *pool, const ls_pages *pages, int table) {
    int count = 0;
    for (int i = ls_first_unreleased_page(pool, pages, table); i < pages->count; i++)
        count += ls_pool_ref_count(pool, *ls_page_id(pool, pages, i, table)) == 1;
    return count;
}

void ls_pages_subtract_needed(const ls_pool *pool, const ls_pages *pages, int target_tokens,
                              int *spare_pages) {
    const ls_tables *tables = ls_pool_tables(pool);
    int cp_size = ls_pool_cp_size(pool);
    if (target_tokens <= pages->computed_tokens)
        return;
    for (int cp_rank = 0; tables->state_pages > 0 && cp_rank < cp_size; cp_rank++)
        spare_pages[cp_rank] -= ls_state_reserved_pages(pool, &pages->state);
    int first_new_index = first_page_to_allocate(pool, pages);
    int new_pages = ls_pages_for_tokens(target_tokens) - first_new_index;
    for (int table = 0; new_pages > 0 && table < tables->count; table++) {
        int needed = new_pages;
        /* A sliding window frees old pages as it takes new ones, so it needs only enough to own a
         * whole window. Counting what it owns is slow, so that is skipped for a decoding sequence,
         * which needs at most two new pages. */
        if (table >= tables->full_attention_tables && new_pages > 2) {
            int missing_from_window =
                ls_pages_per_window(tables) - unshared_pages(pool, pages, table);
            needed = LS_MIN(new_pages, LS_MAX(missing_from_window, 1));
        }
        /* The pages go round the context-parallel ranks in turn. */
        for (int i = 0; i < needed && i < cp_size; i++)
            spare_pages[ls_page_cp_rank(pool, pages, first_new_index + i)] -=
                LS_CEIL_DIV(needed - i, cp_size);
    }
}

int ls_pages_reachable_length(const ls_pool *pool, const ls_pages *pages, int target_tokens) {
    int state_pages = ls_state_pages_to_allocate(pool, &pages->state, pages->computed_tokens);
    for (int cp_rank = 0; state_pages > 0 && cp_rank < ls_pool_cp_size(pool); cp_rank++)
        if (state_pages > ls_pool_allocatable_this_step(pool, cp_rank))
            return pages->computed_tokens;
    int first_new_index = first_page_to_allocate(pool, pages);
    for (int i = first_new_index; i < ls_pages_for_tokens(target_tokens); i++) {
        int indices_on_rank = (i - first_new_index) / ls_pool_cp_size(pool) + 1;
        int needed_on_rank = state_pages + indices_on_rank * ls_pool_tables(pool)->count;
        if (needed_on_rank > ls_pool_allocatable_this_step(pool, ls_page_cp_rank(pool, pages, i)))
            return LS_MAX(i * LS_PAGE_TOKENS, pages->computed_tokens);
    }
    return target_tokens;
}

/* Copy-on-write: gives the sequence a last page of its own in each table, and adds the page copies
 * that the devices must make to `copies`. */
static void make_last_page_writable(ls_pool *pool, ls_pages *pages, ls_move_list *copies) {
    int last_index = pages->count - 1;
    FOR_EACH_TABLE (table, pool) {
        int32_t *id = ls_page_id(pool, pages, last_index, table);
        int32_t old_page = *id;
        if (ls_pool_ref_count(pool, old_page) == 1) {
            /* A sequence that shared the page before may have filled and cached it. */
            ls_pool_uncache_page(pool, old_page);
            continue;
        }
        ls_pool_release(pool, old_page);
        *id = ls_pool_allocate(pool, ls_page_cp_rank(pool, pages, last_index));
        copies->moves[copies->count++] = (ls_page_move){.from = old_page, .to = *id};
        pages->uploaded_pages = LS_MIN(pages->uploaded_pages, last_index);
    }
}

void ls_pages_allocate(ls_pool *pool, ls_pages *pages, int target_tokens) {
    for (; pages->count < ls_pages_for_tokens(target_tokens); pages->count++)
        FOR_EACH_TABLE (table, pool)
            *ls_page_id(pool, pages, pages->count, table) =
                ls_pool_allocate(pool, ls_page_cp_rank(pool, pages, pages->count));
}

void ls_pages_extend(ls_pool *pool, ls_pages *pages, int target_tokens, ls_move_list *copies) {
    ls_state_make_writable(pool, &pages->state, pages->computed_tokens, copies);
    if (has_partial_page(pages))
        make_last_page_writable(pool, pages, copies);
    ls_pages_allocate(pool, pages, target_tokens);
    pages->computed_tokens = target_tokens;
}

bool ls_pages_can_fork(const ls_pool *pool, const ls_pages *source, int shared_tokens) {
    const ls_tables *tables = ls_pool_tables(pool);
    if (tables->state_pages > 0 && shared_tokens != source->computed_tokens)
        return false;
    return shared_tokens <= source->computed_tokens &&
           ls_first_window_page(tables, source->window_position) <=
               ls_first_window_page(tables, shared_tokens);
}

/* Whether `b` has the same page at `page_index` in every table in which `a` still holds one. */
static bool have_same_page(const ls_pool *pool, const ls_pages *a, const ls_pages *b,
                           int page_index) {
    FOR_EACH_TABLE (table, pool)
        if (page_index >= ls_first_unreleased_page(pool, a, table) &&
            *ls_page_id(pool, a, page_index, table) != *ls_page_id(pool, b, page_index, table))
            return false;
    return true;
}

void ls_pages_fork(ls_pool *pool, ls_pages *pages, const ls_pages *source, int shared_tokens) {
    ls_pages_slide_window(pool, pages, shared_tokens);
    int shared_pages = ls_pages_for_tokens(shared_tokens);
    /* Keep the leading pages that the two already have in common, and replace the others. */
    int common_pages = LS_MIN(pages->count, shared_pages);
    while (common_pages > 0 && !have_same_page(pool, pages, source, common_pages - 1))
        common_pages--;
    ls_pages_truncate(pool, pages,
                      pages->first_cp_rank == source->first_cp_rank ? common_pages : 0);
    for (; pages->count < shared_pages; pages->count++)
        FOR_EACH_TABLE (table, pool) {
            if (pages->count < ls_first_unreleased_page(pool, pages, table))
                continue;
            int32_t page = *ls_page_id(pool, source, pages->count, table);
            *ls_page_id(pool, pages, pages->count, table) = page;
            ls_pool_retain(pool, page);
        }
    ls_state_share(pool, &pages->state, &source->state);
    pages->computed_tokens = shared_tokens;
    pages->first_cp_rank = source->first_cp_rank;
}
