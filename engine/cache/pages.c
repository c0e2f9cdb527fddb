#include "engine/cache/pages.h"

/* Chooses the context-parallel rank for a sequence's first page. A hash of the first tokens spreads
 * sequences over the ranks, and gives those that begin alike the same rank, which they need in
 * order to share pages. If the prefix cache has the first page already, its rank is taken instead.
 */
static int choose_page_offset(const ls_pool *pool, ls_namespace space, const int32_t *tokens,
                              int count) {
    int cp_size = ls_pool_cp_size(pool);
    uint64_t hash = space.words[0];
    for (int i = 0; i < LS_MIN(count, LS_PAGE_TOKENS); i++)
        hash = ls_mix(hash + (uint32_t)tokens[i]);
    int page_offset = (int)(hash % cp_size);
    for (int cp_rank = 0; count >= LS_PAGE_TOKENS && cp_rank < cp_size; cp_rank++) {
        ls_prefix_key first_page = {.space = space, .tokens = tokens, .cp_rank = cp_rank};
        if (ls_index_find(ls_pool_index(pool), first_page))
            page_offset = cp_rank;
    }
    return page_offset;
}

void ls_pages_init(const ls_pool *pool, ls_pages *pages, ls_namespace space, const int32_t *tokens,
                   int count) {
    *pages = (ls_pages){.ids = pages->ids,
                        .page_offset = choose_page_offset(pool, space, tokens, count),
                        .space = space};
}

/* The last page is released first, so that LRU eviction takes a prefix after what follows it. */
void ls_pages_truncate(ls_pool *pool, ls_pages *pages, int count) {
    for (; pages->count > count; pages->count--)
        FOR_EACH_TABLE (table, pool)
            if (pages->count > ls_first_held_page(pool, pages, table))
                ls_pool_release(pool, *ls_page_id(pool, pages, pages->count - 1, table));
    pages->synced_count = LS_MIN(pages->synced_count, count);
}

void ls_pages_release(ls_pool *pool, ls_pages *pages) {
    ls_pages_truncate(pool, pages, 0);
    ls_index_release(ls_pool_index(pool), pages->last_node);
    *pages = (ls_pages){.ids = pages->ids};
}

void ls_pages_slide_window(ls_pool *pool, ls_pages *pages, int position) {
    const ls_tables *tables = ls_pool_tables(pool);
    int end = LS_MIN(ls_first_window_page(tables, position), pages->count);
    for (int i = ls_first_window_page(tables, pages->window_position); i < end; i++)
        for (int table = tables->full_tables; table < tables->count; table++)
            ls_pool_release(pool, *ls_page_id(pool, pages, i, table));
    pages->window_position = position;
}

static bool has_partial_page(const ls_pages *pages) {
    return pages->computed_tokens % LS_PAGE_TOKENS != 0;
}

/* The first page index for which growing the sequence needs new pages. That is its last page if it
 * is partial and shared, since copy-on-write then replaces it. */
static int first_page_to_allocate(const ls_pool *pool, const ls_pages *pages) {
    int last = pages->count - 1;
    if (has_partial_page(pages))
        FOR_EACH_TABLE (table, pool)
            if (ls_pool_ref_count(pool, *ls_page_id(pool, pages, last, table)) > 1)
                return last;
    return pages->count;
}

/* Counts a table's pages that only this sequence holds, which a sliding window will free. */
static int unshared_pages(const ls_pool *pool, const ls_pages *pages, int table) {
    int count = 0;
    for (int i = ls_first_held_page(pool, pages, table); i < pages->count; i++)
        count += ls_pool_ref_count(pool, *ls_page_id(pool, pages, i, table)) == 1;
    return count;
}

void ls_pages_subtract_need(const ls_pool *pool, const ls_pages *pages, int end, int *spare) {
    const ls_tables *tables = ls_pool_tables(pool);
    int cp_size = ls_pool_cp_size(pool);
    if (end <= pages->computed_tokens)
        return;
    int first = first_page_to_allocate(pool, pages);
    int new_pages = ls_pages_for(end) - first;
    for (int table = 0; new_pages > 0 && table < tables->count; table++) {
        int needed = new_pages;
        /* A sliding window frees pages as it goes, so it only has to be filled up. The pages are
         * not counted for the one or two new pages of a decoding sequence. */
        if (table >= tables->full_tables && new_pages > 2) {
            int missing = ls_window_pages(tables) - unshared_pages(pool, pages, table);
            needed = LS_MIN(new_pages, LS_MAX(missing, 1));
        }
        /* The pages go round the context-parallel ranks in turn. */
        for (int i = 0; i < needed && i < cp_size; i++)
            spare[ls_page_cp_rank(pool, pages, first + i)] -= LS_CEIL_DIV(needed - i, cp_size);
    }
}

int ls_pages_reachable_end(const ls_pool *pool, const ls_pages *pages, int end) {
    int first = first_page_to_allocate(pool, pages);
    for (int i = first; i < ls_pages_for(end); i++) {
        int indices_on_rank = (i - first) / ls_pool_cp_size(pool) + 1;
        int needed_on_rank = indices_on_rank * ls_pool_tables(pool)->count;
        if (needed_on_rank > ls_pool_allocatable(pool, ls_page_cp_rank(pool, pages, i)))
            return LS_MAX(i * LS_PAGE_TOKENS, pages->computed_tokens);
    }
    return end;
}

/* Copy-on-write: gives the sequence a last page of its own in each table. */
static void make_last_page_writable(ls_pool *pool, ls_pages *pages, ls_move_list *copies) {
    int last = pages->count - 1;
    FOR_EACH_TABLE (table, pool) {
        int32_t *id = ls_page_id(pool, pages, last, table);
        int32_t old_page = *id;
        if (ls_pool_ref_count(pool, old_page) == 1) {
            /* A sequence that shared the page before may have filled and cached it. */
            ls_pool_uncache_page(pool, old_page);
            continue;
        }
        ls_pool_release(pool, old_page);
        *id = ls_pool_allocate(pool, ls_page_cp_rank(pool, pages, last));
        copies->moves[copies->count++] = (ls_page_move){.from = old_page, .to = *id};
        pages->synced_count = LS_MIN(pages->synced_count, last);
    }
}

void ls_pages_extend(ls_pool *pool, ls_pages *pages, int end, ls_move_list *copies) {
    if (has_partial_page(pages))
        make_last_page_writable(pool, pages, copies);
    for (; pages->count < ls_pages_for(end); pages->count++)
        FOR_EACH_TABLE (table, pool)
            *ls_page_id(pool, pages, pages->count, table) =
                ls_pool_allocate(pool, ls_page_cp_rank(pool, pages, pages->count));
    pages->computed_tokens = end;
}

bool ls_pages_can_fork(const ls_pool *pool, const ls_pages *source, int tokens) {
    const ls_tables *tables = ls_pool_tables(pool);
    return tokens <= source->computed_tokens &&
           ls_first_window_page(tables, source->window_position) <=
               ls_first_window_page(tables, tokens);
}

/* Whether `b` has the same page at `index` in every table in which `a` still holds one. */
static bool have_same_page(const ls_pool *pool, const ls_pages *a, const ls_pages *b, int index) {
    FOR_EACH_TABLE (table, pool)
        if (index >= ls_first_held_page(pool, a, table) &&
            *ls_page_id(pool, a, index, table) != *ls_page_id(pool, b, index, table))
            return false;
    return true;
}

void ls_pages_fork(ls_pool *pool, ls_pages *pages, const ls_pages *source, int tokens) {
    ls_pages_slide_window(pool, pages, tokens);
    int count = ls_pages_for(tokens);
    int common = LS_MIN(pages->count, count);
    while (common > 0 && !have_same_page(pool, pages, source, common - 1))
        common--;
    ls_pages_truncate(pool, pages, pages->page_offset == source->page_offset ? common : 0);
    for (; pages->count < count; pages->count++)
        FOR_EACH_TABLE (table, pool) {
            if (pages->count < ls_first_held_page(pool, pages, table))
                continue;
            int32_t page = *ls_page_id(pool, source, pages->count, table);
            *ls_page_id(pool, pages, pages->count, table) = page;
            ls_pool_retain(pool, page);
        }
    pages->computed_tokens = tokens;
    pages->page_offset = source->page_offset;
}
