/* One sequence's page tables (vLLM's block tables). Sequences share the pages of a common prefix,
 * with copy-on-write: a sequence that is about to write to a shared page gets its own copy. A page
 * index is a token position divided by LS_PAGE_TOKENS; each table maps it to a page id. */
#ifndef LOCKSTEP_ENGINE_CACHE_PAGES_H
#define LOCKSTEP_ENGINE_CACHE_PAGES_H

#include "engine/cache/recurrent_state.h"

typedef struct {
    /* [page index][table]. A sliding-window table has released the pages before
     * ls_first_attended_page(window_position), and its ids for them are stale. */
    int32_t *ids;
    int count; /* page indices in use, including those for drafts that are being verified */
    /* Tokens whose keys and values are cached, or will be before the next step reads them. */
    int computed_tokens;
    int window_position; /* the token position to which the sliding windows were last moved */
    int first_cp_rank;   /* the context-parallel rank that stores the first page */
    int uploaded_pages;  /* page indices that the devices' copies of the tables already have */
    ls_namespace name_space;
    int pages_in_prefix_tree;  /* page indices that have been entered into the prefix cache */
    ls_prefix_node *last_node; /* of those pages; the sequence holds a reference to it */
    ls_recurrent_state state;  /* after `computed_tokens` tokens */
} ls_pages;

/* Returns where the page table number `table` stores the id of the sequence's page number
 * `page_index`. */
static inline int32_t *ls_page_id(const ls_pool *pool, const ls_pages *pages, int page_index,
                                  int table) {
    return &pages->ids[page_index * ls_pool_tables(pool)->count + table];
}

/* The context-parallel rank that stores the sequence's page number `page_index`. */
static inline int ls_page_cp_rank(const ls_pool *pool, const ls_pages *pages, int page_index) {
    return (pages->first_cp_rank + page_index) % ls_pool_cp_size(pool);
}

/* The first page index that a page table has not released: 0, unless its sliding window has moved
 * on. */
static inline int ls_first_unreleased_page(const ls_pool *pool, const ls_pages *pages, int table) {
    return ls_first_attended_page(ls_pool_tables(pool), table, pages->window_position);
}

/* NOLINTBEGIN(bugprone-macro-parentheses): it declares `table` */
#define FOR_EACH_TABLE(table, pool)                                                                \
    for (int table = 0; (table) < ls_pool_tables(pool)->count; (table)++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Prepares empty tables for a sequence of these `token_count` tokens, which only decide the
 * context-parallel rank of its first page. The caller allocates and owns `pages->ids` and
 * `pages->state.ids`. */
void ls_pages_init(const ls_pool *pool, ls_pages *pages, ls_namespace name_space,
                   const int32_t *tokens, int token_count);
/* Releases all pages, and leaves the tables empty. */
void ls_pages_release(ls_pool *pool, ls_pages *pages);
/* Keeps the sequence's first `kept_pages` pages in each page table, and releases the rest. The
 * caller updates `computed_tokens`. */
void ls_pages_truncate(ls_pool *pool, ls_pages *pages, int kept_pages);
/* Releases the pages that no sliding window needs for the tokens from `position` on. */
void ls_pages_slide_window(ls_pool *pool, ls_pages *pages, int position);

/* Subtracts from spare_pages[cp_rank] the further pages that the sequence needs on that
 * context-parallel rank to grow to `target_tokens` tokens. A result below 0 is a shortage. */
void ls_pages_subtract_needed(const ls_pool *pool, const ls_pages *pages, int target_tokens,
                              int *spare_pages);
/* Returns the length in tokens, at most `target_tokens`, to which the sequence can grow with the
 * pages that the pool can allocate in this step. */
int ls_pages_reachable_length(const ls_pool *pool, const ls_pages *pages, int target_tokens);
/* Allocates the pages that the sequence lacks for its first `target_tokens` tokens. A partly filled
 * last page must already be its own, as it is after ls_pages_extend. */
void ls_pages_allocate(ls_pool *pool, ls_pages *pages, int target_tokens);
/* Allocates pages for the sequence's first `target_tokens` tokens, and counts those tokens as
 * computed. If a shared last page or state has to be copied first, the copies are added to
 * `copies`. */
void ls_pages_extend(ls_pool *pool, ls_pages *pages, int target_tokens, ls_move_list *copies);

/* Returns whether `source` has computed its first `shared_tokens` tokens, and its sliding windows
 * still hold the pages needed to go on from there. A recurrent state must be exactly there. */
bool ls_pages_can_fork(const ls_pool *pool, const ls_pages *source, int shared_tokens);
/* Makes `pages` share the pages of `source`'s first `shared_tokens` tokens. It touches only the
 * pages that differ. */
void ls_pages_fork(ls_pool *pool, ls_pages *pages, const ls_pages *source, int shared_tokens);

#endif
