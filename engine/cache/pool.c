#include "engine/cache/pool.h"

#include <stdlib.h>

#include "base/host.h"

typedef struct page_state {
    int holders;
    bool stored; /* it is cold and has been sent to the host */
    ls_place *place;
    uint64_t loaded_step;
    TAILQ_ENTRY(page_state) age;
} page_state;

/* A stack, so that memory which has been touched is used again before any that has not. */
typedef struct {
    int32_t *ids;
    int count;
} blanks;

typedef struct {
    blanks blank, host_blank;
    /* Oldest first. A sequence drops its last page first, so a prefix outlives what follows it. */
    TAILQ_HEAD(, page_state) stored, unstored;
    TAILQ_HEAD(, ls_place) on_host;
    int stored_count, unstored_count;
} member_state;

struct ls_pool {
    ls_pool_settings settings;
    member_state *cp_size;
    page_state *pages;
    ls_index *index;
    uint64_t step;
    int64_t evictions;
};

static blanks all_blank(int count, int cp_size, int cp_rank) {
    blanks stack = {ls_alloc(count, sizeof(int32_t)), count};
    for (int i = 0; i < count; i++)
        stack.ids[i] = (count - 1 - i) * cp_size + cp_rank;
    return stack;
}

ls_pool *ls_pool_create(const ls_pool_settings *settings) {
    size_t cp_size = settings->cp_size;
    size_t all_pages = cp_size * ((size_t)settings->pages + settings->host_pages);
    ls_pool *pool = ls_alloc(1, sizeof *pool);
    *pool =
        (ls_pool){.settings = *settings,
                  .cp_size = ls_alloc(cp_size, sizeof(member_state)),
                  .pages = ls_alloc(cp_size * settings->pages, sizeof(page_state)),
                  .index = ls_index_create(all_pages, settings->tables.count, settings->hash_key),
                  .step = 1};
    for (int i = 0; i < settings->cp_size; i++) {
        member_state *cp_rank = &pool->cp_size[i];
        cp_rank->blank = all_blank(settings->pages, settings->cp_size, i);
        cp_rank->host_blank = all_blank(settings->host_pages, settings->cp_size, i);
        TAILQ_INIT(&cp_rank->stored);
        TAILQ_INIT(&cp_rank->unstored);
        TAILQ_INIT(&cp_rank->on_host);
    }
    return pool;
}

void ls_pool_destroy(ls_pool *pool) {
    for (int i = 0; i < pool->settings.cp_size; i++) {
        free(pool->cp_size[i].blank.ids);
        free(pool->cp_size[i].host_blank.ids);
    }
    free(pool->cp_size);
    free(pool->pages);
    ls_index_destroy(pool->index);
    free(pool);
}

int ls_pool_cp_size(const ls_pool *pool) {
    return pool->settings.cp_size;
}

const ls_tables *ls_pool_tables(const ls_pool *pool) {
    return &pool->settings.tables;
}

ls_index *ls_pool_index(const ls_pool *pool) {
    return pool->index;
}

int ls_pool_available(const ls_pool *pool, int cp_rank) {
    const member_state *state = &pool->cp_size[cp_rank];
    return state->blank.count + state->stored_count + state->unstored_count;
}

int ls_pool_ready(const ls_pool *pool, int cp_rank) {
    int safe = pool->cp_size[cp_rank].blank.count + pool->cp_size[cp_rank].stored_count;
    return safe < pool->settings.host_pages ? safe : ls_pool_available(pool, cp_rank);
}

int ls_pool_holders(const ls_pool *pool, int32_t page) {
    return pool->pages[page].holders;
}

int64_t ls_pool_evictions(const ls_pool *pool) {
    return pool->evictions;
}

static member_state *owner_of(const ls_pool *pool, int32_t page) {
    return &pool->cp_size[page % pool->settings.cp_size];
}

/* Each page and host page of a place is a user of its node. */
static void free_host_page(ls_pool *pool, ls_place *place) {
    member_state *cp_rank = &pool->cp_size[place->node->cp_rank];
    cp_rank->host_blank.ids[cp_rank->host_blank.count++] = place->host_page;
    TAILQ_REMOVE(&cp_rank->on_host, place, age);
    place->host_page = LS_NO_PAGE;
    ls_index_leave(pool->index, place->node);
}

void ls_pool_forget(ls_pool *pool, int32_t page) {
    ls_place *place = pool->pages[page].place;
    if (!place)
        return;
    pool->pages[page].place = NULL;
    place->page = LS_NO_PAGE;
    ls_index_leave(pool->index, place->node);
}

void ls_pool_record(ls_pool *pool, ls_place *place, int32_t page) {
    if (place->page != LS_NO_PAGE)
        return;
    place->node->users++;
    ls_pool_forget(pool, page);
    place->page = page;
    pool->pages[page].place = place;
    /* A step's loads run before its stores, so a host page is free as soon as its load is listed.
     */
    if (place->host_page != LS_NO_PAGE)
        free_host_page(pool, place);
}

static void warm(ls_pool *pool, int32_t page) {
    page_state *state = &pool->pages[page];
    member_state *cp_rank = owner_of(pool, page);
    if (state->stored) {
        TAILQ_REMOVE(&cp_rank->stored, state, age);
        cp_rank->stored_count--;
    } else {
        TAILQ_REMOVE(&cp_rank->unstored, state, age);
        cp_rank->unstored_count--;
    }
    state->stored = false;
}

void ls_pool_hold(ls_pool *pool, int32_t page) {
    page_state *state = &pool->pages[page];
    if (state->holders++ > 0)
        return;
    warm(pool, page);
    if (state->place->host_page != LS_NO_PAGE)
        free_host_page(pool, state->place);
}

int32_t ls_pool_take(ls_pool *pool, int cp_rank) {
    member_state *from = &pool->cp_size[cp_rank];
    if (from->blank.count > 0) {
        int32_t page = from->blank.ids[--from->blank.count];
        pool->pages[page].holders = 1;
        return page;
    }
    page_state *oldest =
        from->stored_count > 0 ? TAILQ_FIRST(&from->stored) : TAILQ_FIRST(&from->unstored);
    int32_t page = (int32_t)(oldest - pool->pages);
    oldest->holders = 1;
    warm(pool, page);
    ls_pool_forget(pool, page);
    pool->evictions++;
    return page;
}

void ls_pool_drop(ls_pool *pool, int32_t page) {
    page_state *state = &pool->pages[page];
    member_state *cp_rank = owner_of(pool, page);
    if (--state->holders > 0)
        return;
    if (state->place) {
        TAILQ_INSERT_TAIL(&cp_rank->unstored, state, age);
        cp_rank->unstored_count++;
    } else {
        cp_rank->blank.ids[cp_rank->blank.count++] = page;
    }
}

void ls_pool_load(ls_pool *pool, ls_place *place, ls_moves *loads) {
    if (loads->count == loads->capacity || ls_pool_ready(pool, place->node->cp_rank) == 0)
        return;
    int32_t page = ls_pool_take(pool, place->node->cp_rank);
    loads->moves[loads->count++] = (ls_page_move){place->host_page, page};
    pool->pages[page].loaded_step = pool->step;
    ls_pool_record(pool, place, page);
}

bool ls_pool_is_arriving(const ls_pool *pool, int32_t page) {
    return pool->pages[page].loaded_step == pool->step;
}

static void store_oldest(ls_pool *pool, member_state *cp_rank, ls_moves *stores) {
    page_state *page = TAILQ_FIRST(&cp_rank->unstored);
    TAILQ_REMOVE(&cp_rank->unstored, page, age);
    TAILQ_INSERT_TAIL(&cp_rank->stored, page, age);
    cp_rank->unstored_count--;
    cp_rank->stored_count++;
    page->stored = true;

    if (cp_rank->host_blank.count == 0)
        free_host_page(pool, TAILQ_FIRST(&cp_rank->on_host));
    page->place->host_page = cp_rank->host_blank.ids[--cp_rank->host_blank.count];
    page->place->node->users++;
    TAILQ_INSERT_TAIL(&cp_rank->on_host, page->place, age);
    stores->moves[stores->count++] = (ls_page_move){page->place->page, page->place->host_page};
}

void ls_pool_end_step(ls_pool *pool, const ls_moves *loads, ls_moves *stores) {
    /* Running further ahead than the host has room for would only overwrite what was stored. */
    int wanted = LS_MIN(stores->capacity / pool->settings.cp_size, pool->settings.host_pages);
    for (int i = 0; i < pool->settings.cp_size; i++) {
        member_state *cp_rank = &pool->cp_size[i];
        while (cp_rank->unstored_count > 0 && cp_rank->blank.count + cp_rank->stored_count < wanted)
            store_oldest(pool, cp_rank, stores);
    }
    for (int i = 0; i < loads->count; i++)
        ls_pool_drop(pool, loads->moves[i].to);
    pool->step++;
}
