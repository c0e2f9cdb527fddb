/* The pages of a state are always retained, released and cached together, so the first of them
 * tells whether the state is shared or a snapshot. */
#include "engine/cache/recurrent_state.h"

void ls_state_release(ls_pool *pool, ls_recurrent_state *state) {
    for (int i = 0; state->has_pages && i < ls_state_page_count(pool); i++)
        ls_pool_release(pool, state->ids[i]);
    *state = (ls_recurrent_state){.ids = state->ids};
}

void ls_state_share(ls_pool *pool, ls_recurrent_state *state, const ls_recurrent_state *source) {
    ls_state_release(pool, state);
    state->has_pages = source->has_pages;
    for (int i = 0; state->has_pages && i < ls_state_page_count(pool); i++) {
        state->ids[i] = source->ids[i];
        ls_pool_retain(pool, state->ids[i]);
    }
}

bool ls_state_is_lasting_snapshot(const ls_pool *pool, const ls_recurrent_state *state,
                                  int position) {
    return state->has_pages && position % LS_PAGE_TOKENS == 0 &&
           ls_pool_is_cached(pool, state->ids[0]);
}

int ls_state_reserved_pages(const ls_pool *pool, const ls_recurrent_state *state) {
    int state_pages = ls_pool_tables(pool)->state_pages;
    if (!state->has_pages)
        return state_pages;
    /* All but the last of the sequences that share a state need a copy. Each reserves its part. */
    int sharers = ls_pool_ref_count(pool, state->ids[0]);
    return state_pages - state_pages / sharers;
}

int ls_state_pages_to_allocate(const ls_pool *pool, const ls_recurrent_state *state, int position) {
    const ls_tables *tables = ls_pool_tables(pool);
    if (!state->has_pages || ls_pool_ref_count(pool, state->ids[0]) > 1)
        return tables->state_pages;
    /* A snapshot is copied only if that leaves room for the sequence's next keys and values. It
     * then becomes evictable, so the copy takes nothing from other sequences' reservations. */
    bool keeps_snapshot = ls_state_is_lasting_snapshot(pool, state, position) &&
                          ls_pool_fewest_available(pool) >= tables->state_pages + tables->count;
    return keeps_snapshot ? tables->state_pages : 0;
}

void ls_state_make_writable(ls_pool *pool, ls_recurrent_state *state, int position,
                            ls_move_list *copies) {
    int page_count = ls_state_page_count(pool);
    if (page_count == 0)
        return;
    if (ls_state_pages_to_allocate(pool, state, position) == 0) {
        bool is_snapshot = ls_pool_is_cached(pool, state->ids[0]);
        for (int i = 0; is_snapshot && i < page_count; i++)
            ls_pool_uncache_page(pool, state->ids[i]);
        return;
    }
    /* The old pages are released last, so that the new ones cannot evict them. */
    int first_copy = copies->count;
    for (int i = 0; i < page_count; i++) {
        int32_t page = ls_pool_allocate(pool, i % ls_pool_cp_size(pool));
        if (state->has_pages)
            copies->moves[copies->count++] = (ls_page_move){.from = state->ids[i], .to = page};
        state->ids[i] = page;
    }
    for (int i = first_copy; i < copies->count; i++)
        ls_pool_release(pool, copies->moves[i].from);
    state->has_pages = true;
    state->is_uploaded = false;
}
