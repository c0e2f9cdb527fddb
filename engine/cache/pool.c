/* The KV cache's page allocator. A page is in use, free, or evictable: no sequence references it,
 * but an entry of the prefix cache still points to it. An evictable page is offloaded once it has a
 * copy in a host page, so that evicting it loses nothing.
 *
 * Each context-parallel (CP) rank has its own lists, and page p is on CP rank p % cp_size. The pool
 * moves no data: it lists the copies (moves) that the devices are to make. An entry belongs to a
 * node of the prefix tree, and each page or host page that it points to holds a reference to that
 * node. */
#include "engine/cache/pool.h"

#include <stdlib.h>

#include "base/host.h"

/* The kinds of evictable pages, in the order of their eviction. Pages are offloaded oldest first,
 * so any offloaded page is older than those that are not. */
typedef enum { EXPENDABLE, OFFLOADED, NOT_OFFLOADED, EVICTABLE_KINDS } evictable_kind;

typedef struct page_state {
    int ref_count;
    evictable_kind kind;         /* only while it has a `cache_entry` */
    ls_cache_entry *cache_entry; /* where the prefix cache lists it, or NULL */
    bool is_being_filled;
    TAILQ_ENTRY(page_state) link; /* among the evictable pages, or those being filled */
} page_state;

TAILQ_HEAD(page_queue, page_state);

/* A stack, so that memory which has been touched is used again before any that has not. */
typedef struct {
    int32_t *ids;
    int count;
} free_list;

/* The unreferenced pages of one context-parallel rank. All lists have their oldest item first. */
typedef struct {
    free_list free_pages, free_host_pages;
    struct page_queue evictable[EVICTABLE_KINDS];
    int evictable_count[EVICTABLE_KINDS];
    TAILQ_HEAD(, ls_cache_entry) host_entries_lru;
} cp_rank_pool;

struct ls_pool {
    ls_pool_settings settings;
    cp_rank_pool *ranks;     /* [cp_rank] */
    page_state *page_states; /* [page] */
    ls_prefix_tree *prefix_tree;
    struct page_queue being_filled;
    int64_t evictions;
};

/* Returns a free list of all `count` pages of a CP rank, with the lowest id on top. */
static free_list create_free_list(int count, int cp_size, int cp_rank) {
    free_list stack = {.ids = ls_alloc(count, sizeof(int32_t)), .count = count};
    for (int i = 0; i < count; i++)
        stack.ids[i] = (count - 1 - i) * cp_size + cp_rank;
    return stack;
}

static void push_free(free_list *list, int32_t page) {
    list->ids[list->count++] = page;
}

static int32_t pop_free(free_list *list) {
    return list->ids[--list->count];
}

ls_pool *ls_pool_create(const ls_pool_settings *settings) {
    size_t cp_size = settings->cp_size;
    size_t device_and_host_pages = cp_size * ((size_t)settings->pages + settings->host_pages);
    ls_pool *pool = ls_alloc(1, sizeof *pool);
    *pool = (ls_pool){.settings = *settings,
                      .ranks = ls_alloc(cp_size, sizeof(cp_rank_pool)),
                      .page_states = ls_alloc(cp_size * settings->pages, sizeof(page_state)),
                      .prefix_tree = ls_prefix_tree_create(
                          device_and_host_pages, settings->tables.count, settings->hash_key)};
    TAILQ_INIT(&pool->being_filled);
    for (int cp_rank = 0; cp_rank < settings->cp_size; cp_rank++) {
        cp_rank_pool *rank = &pool->ranks[cp_rank];
        rank->free_pages = create_free_list(settings->pages, settings->cp_size, cp_rank);
        rank->free_host_pages = create_free_list(settings->host_pages, settings->cp_size, cp_rank);
        for (int kind = 0; kind < EVICTABLE_KINDS; kind++)
            TAILQ_INIT(&rank->evictable[kind]);
        TAILQ_INIT(&rank->host_entries_lru);
    }
    return pool;
}

void ls_pool_destroy(ls_pool *pool) {
    for (int cp_rank = 0; cp_rank < pool->settings.cp_size; cp_rank++) {
        free(pool->ranks[cp_rank].free_pages.ids);
        free(pool->ranks[cp_rank].free_host_pages.ids);
    }
    free(pool->ranks);
    free(pool->page_states);
    ls_prefix_tree_destroy(pool->prefix_tree);
    free(pool);
}

int ls_pool_cp_size(const ls_pool *pool) {
    return pool->settings.cp_size;
}

const ls_tables *ls_pool_tables(const ls_pool *pool) {
    return &pool->settings.tables;
}

ls_prefix_tree *ls_pool_prefix_tree(const ls_pool *pool) {
    return pool->prefix_tree;
}

/* The pages that can be allocated without losing any cached contents that are worth offloading. */
static int free_or_offloaded_pages(const cp_rank_pool *rank) {
    return rank->free_pages.count + rank->evictable_count[EXPENDABLE] +
           rank->evictable_count[OFFLOADED];
}

int ls_pool_available_pages(const ls_pool *pool, int cp_rank) {
    const cp_rank_pool *rank = &pool->ranks[cp_rank];
    return free_or_offloaded_pages(rank) + rank->evictable_count[NOT_OFFLOADED];
}

int ls_pool_fewest_available(const ls_pool *pool) {
    int fewest = pool->settings.pages;
    for (int cp_rank = 0; cp_rank < pool->settings.cp_size; cp_rank++)
        fewest = LS_MIN(fewest, ls_pool_available_pages(pool, cp_rank));
    return fewest;
}

int ls_pool_allocatable_this_step(const ls_pool *pool, int cp_rank) {
    /* Pages that are not offloaded yet are held back, unless waiting would gain nothing: offload
     * stops once as many pages are free or offloaded as the host holds, which may be none. */
    int free_or_offloaded = free_or_offloaded_pages(&pool->ranks[cp_rank]);
    return free_or_offloaded < pool->settings.host_pages ? free_or_offloaded
                                                         : ls_pool_available_pages(pool, cp_rank);
}

int ls_pool_ref_count(const ls_pool *pool, int32_t page) {
    return pool->page_states[page].ref_count;
}

bool ls_pool_is_cached(const ls_pool *pool, int32_t page) {
    return pool->page_states[page].cache_entry != NULL;
}

int64_t ls_pool_evictions(const ls_pool *pool) {
    return pool->evictions;
}

static cp_rank_pool *cp_rank_pool_of_page(const ls_pool *pool, int32_t page) {
    return &pool->ranks[page % pool->settings.cp_size];
}

/* Frees the entry's copy on the host, and drops the reference that the copy held to the entry's
 * node in the prefix tree. */
static void free_host_page(ls_pool *pool, ls_cache_entry *entry) {
    cp_rank_pool *rank = cp_rank_pool_of_page(pool, entry->host_page);
    push_free(&rank->free_host_pages, entry->host_page);
    TAILQ_REMOVE(&rank->host_entries_lru, entry, host_lru);
    entry->host_page = LS_NO_PAGE;
    ls_prefix_tree_release_page(pool->prefix_tree, entry);
}

void ls_pool_uncache_page(ls_pool *pool, int32_t page) {
    ls_cache_entry *entry = pool->page_states[page].cache_entry;
    if (!entry)
        return;
    pool->page_states[page].cache_entry = NULL;
    entry->page = LS_NO_PAGE;
    ls_prefix_tree_release_page(pool->prefix_tree, entry);
}

void ls_pool_cache_page(ls_pool *pool, ls_cache_entry *entry, int32_t page) {
    if (entry->page != LS_NO_PAGE)
        return;
    ls_prefix_tree_retain_page(pool->prefix_tree, entry);
    ls_pool_uncache_page(pool, page);
    entry->page = page;
    pool->page_states[page].cache_entry = entry;
    pool->page_states[page].kind = NOT_OFFLOADED;
    /* The host's copy can be freed even if this step is still to swap it in, because a step's
     * swap-ins run before its swap-outs. */
    if (entry->host_page != LS_NO_PAGE)
        free_host_page(pool, entry);
}

void ls_pool_mark_expendable(ls_pool *pool, int32_t page) {
    pool->page_states[page].kind = EXPENDABLE;
}

static void add_to_evictable(ls_pool *pool, int32_t page) {
    page_state *state = &pool->page_states[page];
    cp_rank_pool *rank = cp_rank_pool_of_page(pool, page);
    TAILQ_INSERT_TAIL(&rank->evictable[state->kind], state, link);
    rank->evictable_count[state->kind]++;
}

static void remove_from_evictable(ls_pool *pool, int32_t page) {
    page_state *state = &pool->page_states[page];
    cp_rank_pool *rank = cp_rank_pool_of_page(pool, page);
    TAILQ_REMOVE(&rank->evictable[state->kind], state, link);
    rank->evictable_count[state->kind]--;
    if (state->kind == OFFLOADED)
        state->kind = NOT_OFFLOADED;
}

static int32_t first_page_in(const ls_pool *pool, const struct page_queue *queue) {
    return (int32_t)(TAILQ_FIRST(queue) - pool->page_states);
}

void ls_pool_retain(ls_pool *pool, int32_t page) {
    page_state *state = &pool->page_states[page];
    state->ref_count++;
    if (state->ref_count > 1)
        return;
    /* The page was evictable. While it is in use, it needs no copy on the host. */
    remove_from_evictable(pool, page);
    if (state->cache_entry->host_page != LS_NO_PAGE)
        free_host_page(pool, state->cache_entry);
}

/* Takes the rank's next evictable page out of the prefix cache, and returns it. */
static int32_t evict_oldest(ls_pool *pool, cp_rank_pool *rank) {
    const struct page_queue *queue = rank->evictable;
    while (TAILQ_EMPTY(queue))
        queue++;
    int32_t page = first_page_in(pool, queue);
    remove_from_evictable(pool, page);
    ls_pool_uncache_page(pool, page);
    pool->evictions++;
    return page;
}

int32_t ls_pool_allocate(ls_pool *pool, int cp_rank) {
    cp_rank_pool *rank = &pool->ranks[cp_rank];
    int32_t page =
        rank->free_pages.count > 0 ? pop_free(&rank->free_pages) : evict_oldest(pool, rank);
    pool->page_states[page].ref_count = 1;
    return page;
}

int32_t ls_pool_allocate_to_fill(ls_pool *pool, int cp_rank) {
    int32_t page = ls_pool_allocate(pool, cp_rank); /* ls_pool_end_step releases it */
    page_state *state = &pool->page_states[page];
    state->is_being_filled = true;
    TAILQ_INSERT_TAIL(&pool->being_filled, state, link);
    return page;
}

bool ls_pool_is_being_filled(const ls_pool *pool, int32_t page) {
    return pool->page_states[page].is_being_filled;
}

void ls_pool_release(ls_pool *pool, int32_t page) {
    page_state *state = &pool->page_states[page];
    state->ref_count--;
    if (state->ref_count > 0)
        return;
    if (state->cache_entry)
        add_to_evictable(pool, page);
    else
        push_free(&cp_rank_pool_of_page(pool, page)->free_pages, page);
}

void ls_pool_clear_entry(ls_pool *pool, ls_cache_entry *entry) {
    int32_t page = entry->page;
    if (entry->host_page != LS_NO_PAGE)
        free_host_page(pool, entry);
    if (page != LS_NO_PAGE) {
        ls_pool_retain(pool, page);
        ls_pool_uncache_page(pool, page);
        ls_pool_release(pool, page);
    }
}

void ls_pool_swap_in(ls_pool *pool, ls_cache_entry *entry, ls_move_list *swap_ins) {
    int cp_rank = entry->host_page % pool->settings.cp_size;
    if (swap_ins->count == swap_ins->capacity || ls_pool_allocatable_this_step(pool, cp_rank) == 0)
        return;
    int32_t page = ls_pool_allocate_to_fill(pool, cp_rank);
    swap_ins->moves[swap_ins->count++] = (ls_page_move){.from = entry->host_page, .to = page};
    ls_pool_cache_page(pool, entry, page);
}

/* Adds to `swap_outs` a copy to the host of the oldest evictable page that has none. If the host is
 * full, its oldest page is dropped to make room. */
static void offload_oldest(ls_pool *pool, cp_rank_pool *rank, ls_move_list *swap_outs) {
    int32_t page = first_page_in(pool, &rank->evictable[NOT_OFFLOADED]);
    page_state *state = &pool->page_states[page];
    remove_from_evictable(pool, page);
    state->kind = OFFLOADED;
    add_to_evictable(pool, page);

    if (rank->free_host_pages.count == 0)
        free_host_page(pool, TAILQ_FIRST(&rank->host_entries_lru));
    ls_cache_entry *entry = state->cache_entry;
    entry->host_page = pop_free(&rank->free_host_pages);
    ls_prefix_tree_retain_page(pool->prefix_tree, entry);
    TAILQ_INSERT_TAIL(&rank->host_entries_lru, entry, host_lru);
    swap_outs->moves[swap_outs->count++] =
        (ls_page_move){.from = entry->page, .to = entry->host_page};
}

void ls_pool_end_step(ls_pool *pool, ls_move_list *swap_outs) {
    /* Offloading further ahead than the host has room for would only overwrite earlier copies. */
    int wanted_free_or_offloaded =
        LS_MIN(swap_outs->capacity / pool->settings.cp_size, pool->settings.host_pages);
    for (int cp_rank = 0; cp_rank < pool->settings.cp_size; cp_rank++) {
        cp_rank_pool *rank = &pool->ranks[cp_rank];
        while (rank->evictable_count[NOT_OFFLOADED] > 0 &&
               free_or_offloaded_pages(rank) < wanted_free_or_offloaded)
            offload_oldest(pool, rank, swap_outs);
    }
    while (!TAILQ_EMPTY(&pool->being_filled)) {
        int32_t page = first_page_in(pool, &pool->being_filled);
        page_state *state = &pool->page_states[page];
        TAILQ_REMOVE(&pool->being_filled, state, link);
        state->is_being_filled = false;
        ls_pool_release(pool, page);
    }
}
