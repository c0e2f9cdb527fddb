/* A sequence's pages, in all its tables. Sequences share the pages of a common prefix, and one that
 * is about to write to a shared page gets a copy of it first. */
#ifndef LOCKSTEP_ENGINE_CACHE_PAGES_H
#define LOCKSTEP_ENGINE_CACHE_PAGES_H

#include "engine/cache/pool.h"

typedef struct {
    int32_t *ids; /* [page][table]; a table has those from ls_first_page(slid_to) on */
    int count;
    int tokens;      /* that steps have written, or will have before the next one reads them */
    int slid_to;     /* the position for which the windows were last trimmed */
    int page_offset; /* the member that has the first page */
    int sent;        /* pages that the devices' tables have */
    ls_namespace space;
    int indexed;
    ls_node *tip; /* the node of the last of those */
} ls_pages;

/* Readies an empty list for a sequence of these tokens. */
void ls_pages_begin(const ls_pool *pool, ls_pages *pages, ls_namespace space, const int32_t *tokens,
                    int count);
void ls_pages_release(ls_pool *pool, ls_pages *pages);
/* Between steps: lets go of the pages that no window will see again. */
void ls_pages_slide(ls_pool *pool, ls_pages *pages);

/* Subtracts from `spare`, by member, the further pages that the sequence needs to get to `end`. */
void ls_pages_subtract_need(const ls_pool *pool, const ls_pages *pages, int end, int *spare);
/* How far towards `end` the pages that are ready in this step reach. */
int ls_pages_reach(const ls_pool *pool, const ls_pages *pages, int end);
/* Makes the tokens up to `end` writable, and counts them as written. */
void ls_pages_extend(ls_pool *pool, ls_pages *pages, int end, ls_moves *copies);

/* Whether `source` still has all that its first `tokens` need to go on. */
bool ls_pages_can_share(const ls_pool *pool, const ls_pages *source, int tokens);
/* Makes `pages` those tokens, at the cost of the pages in which they differ. */
void ls_pages_share(ls_pool *pool, ls_pages *pages, const ls_pages *source, int tokens);

/* Indexes the full pages among the first `count` tokens. */
void ls_pages_index(ls_pool *pool, ls_pages *pages, const int32_t *tokens, int count);
/* Skips ahead as far as the cache has what is needed, within the first `count` tokens. With `loads`
 * the host counts too, and false says to ask again in the next step, when more has arrived. */
bool ls_pages_catch_up(ls_pool *pool, ls_pages *pages, const int32_t *tokens, int count,
                       ls_moves *loads);

#endif
