/* The KV cache's page allocator (vLLM's block pool). It runs on rank 0 and only keeps the books.
 *
 * With a striped cache, the ranks of a context-parallel (CP) group each store a part of the pages:
 * page p is on CP rank p % cp_size, where it is the local page p / cp_size. Host pages are numbered
 * in the same way. Without striping, cp_size is 1.
 *
 * A page is in use, free, or evictable: no sequence references it, but the prefix cache can still
 * find it. Allocation takes free pages first, and then evicts the least recently used page.
 * Pages that are marked as expendable are evicted before all others.
 *
 * With offload, evictable pages are copied to host memory shortly before their eviction. So an
 * allocation seldom waits for a copy, and then only for one step. */
#ifndef LOCKSTEP_ENGINE_CACHE_POOL_H
#define LOCKSTEP_ENGINE_CACHE_POOL_H

#include "engine/cache/prefix_tree.h"
#include "engine/cache/tables.h"

typedef struct ls_pool ls_pool;

/* A bounded list of page copies for the devices to make in this step. */
typedef struct {
    ls_page_move *moves;
    int count, capacity;
} ls_move_list;

typedef struct {
    int cp_size;
    int pages, host_pages; /* on each CP rank */
    ls_tables tables;
    uint64_t hash_key; /* see ls_prefix_tree_create */
} ls_pool_settings;

ls_pool *ls_pool_create(const ls_pool_settings *settings);
void ls_pool_destroy(ls_pool *pool);

int ls_pool_cp_size(const ls_pool *pool);
const ls_tables *ls_pool_tables(const ls_pool *pool);
ls_prefix_tree *ls_pool_prefix_tree(const ls_pool *pool);
/* The number of free and evictable pages on a CP rank. */
int ls_pool_available_pages(const ls_pool *pool, int cp_rank);
/* The same for the CP rank that has the fewest. */
int ls_pool_fewest_available(const ls_pool *pool);
/* Returns how many of a CP rank's available pages may be allocated in this step. The others should
 * be offloaded to the host first, so that their contents are not lost. */
int ls_pool_allocatable_this_step(const ls_pool *pool, int cp_rank);
int ls_pool_ref_count(const ls_pool *pool, int32_t page);
/* Whether an entry of the prefix cache points to the page. */
bool ls_pool_is_cached(const ls_pool *pool, int32_t page);
/* The number of evictions so far. */
int64_t ls_pool_evictions(const ls_pool *pool);

/* Returns a page with one reference. The CP rank must have one available. */
int32_t ls_pool_allocate(ls_pool *pool, int cp_rank);
/* Returns a page that this step will fill, and that the caller must put into the prefix cache. The
 * pool holds it until the step ends. */
int32_t ls_pool_allocate_to_fill(ls_pool *pool, int cp_rank);
/* Whether the page is being filled during this step, and so must not be read yet. */
bool ls_pool_is_being_filled(const ls_pool *pool, int32_t page);
/* Adds a reference to a page that is in use or evictable. */
void ls_pool_retain(ls_pool *pool, int32_t page);
/* Drops a reference. After the last one, a page in the prefix cache is evictable, any other free.
 */
void ls_pool_release(ls_pool *pool, int32_t page);

/* Puts a filled page into the prefix cache at `entry`, unless the entry has a page already. */
void ls_pool_cache_page(ls_pool *pool, ls_cache_entry *entry, int32_t page);
/* Takes a page out of the prefix cache, if it is there, because it is about to be overwritten. */
void ls_pool_uncache_page(ls_pool *pool, int32_t page);
/* Takes an entry's pages out of the prefix cache, and frees those that are not in use. The caller
 * must hold a reference to its node. */
void ls_pool_clear_entry(ls_pool *pool, ls_cache_entry *entry);
/* Marks a page, which is cached and in use, to be evicted first and never to be offloaded. */
void ls_pool_mark_expendable(ls_pool *pool, int32_t page);

/* Allocates a page for an entry that is only on the host, and adds the copy to `swap_ins`. The page
 * is evictable from the next step on. Does nothing if `swap_ins` is full or no page can be
 * allocated in this step. */
void ls_pool_swap_in(ls_pool *pool, ls_cache_entry *entry, ls_move_list *swap_ins);

/* Ends a step. It adds evictable pages to `swap_outs`, oldest first, so that the next step can
 * allocate up to that list's capacity without losing cached contents. It then makes the pages that
 * this step fills evictable. */
void ls_pool_end_step(ls_pool *pool, ls_move_list *swap_outs);

#endif
