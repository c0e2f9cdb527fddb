/* The pages of the KV cache, as rank 0 accounts for them.
 *
 * Page p belongs to member p % members of each team, and is that member's page p / members; host
 * pages are numbered alike. A page is held, or blank, or cold: nobody holds it, but the index still
 * finds it. Blank pages are taken first, then the cold one that has been unused the longest.
 *
 * With host pages, cold ones are stored there shortly before their turn comes, so taking a page
 * seldom waits for a copy, and then for one step. */
#ifndef LOCKSTEP_ENGINE_CACHE_POOL_H
#define LOCKSTEP_ENGINE_CACHE_POOL_H

#include "engine/cache/index.h"
#include "engine/cache/tables.h"

typedef struct ls_pool ls_pool;

typedef struct {
    ls_page_move *moves;
    int count, capacity;
} ls_moves;

typedef struct {
    int cp_size;
    int pages, host_pages; /* of each member */
    ls_tables tables;
    uint64_t hash_key;
} ls_pool_settings;

ls_pool *ls_pool_create(const ls_pool_settings *settings);
void ls_pool_destroy(ls_pool *pool);

int ls_pool_cp_size(const ls_pool *pool);
const ls_tables *ls_pool_tables(const ls_pool *pool);
ls_index *ls_pool_index(const ls_pool *pool);
/* Blank or cold. */
int ls_pool_available(const ls_pool *pool, int cp_rank);
/* Of those, how many to take in this step: the others are better stored first. */
int ls_pool_ready(const ls_pool *pool, int cp_rank);
int ls_pool_holders(const ls_pool *pool, int32_t page);
/* Cold pages that have been taken so far. */
int64_t ls_pool_evictions(const ls_pool *pool);

/* The member has one available. */
int32_t ls_pool_take(ls_pool *pool, int cp_rank);
void ls_pool_hold(ls_pool *pool, int32_t page);
void ls_pool_drop(ls_pool *pool, int32_t page);

/* Lets a full page be found at a place, unless another one is already. */
void ls_pool_record(ls_pool *pool, ls_place *place, int32_t page);
/* For a page that is about to change. */
void ls_pool_forget(ls_pool *pool, int32_t page);

/* For a place that is only on the host: loads it into a page that is cold from the next step on. It
 * does nothing without room in `loads` or a page that is ready. */
void ls_pool_load(ls_pool *pool, ls_place *place, ls_moves *loads);
/* Whether the page is the target of one of this step's loads, and so not to be read yet. */
bool ls_pool_is_arriving(const ls_pool *pool, int32_t page);

/* Ends a step. Adds stores until as many pages as `stores` has room for can be taken without loss.
 */
void ls_pool_end_step(ls_pool *pool, const ls_moves *loads, ls_moves *stores);

#endif
