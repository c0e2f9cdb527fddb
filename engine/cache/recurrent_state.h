/* The pages of one sequence's recurrent state, for a model with linear-attention layers.
 *
 * A step updates a state in place. Forks and hits on a snapshot share a state with copy-on-write:
 * just before a sequence's next span, it copies the state unless nobody else needs it. */
#ifndef LOCKSTEP_ENGINE_CACHE_RECURRENT_STATE_H
#define LOCKSTEP_ENGINE_CACHE_RECURRENT_STATE_H

#include "engine/cache/pool.h"

typedef struct {
    int32_t *ids;     /* [state page][context-parallel rank]; valid if `has_pages` */
    bool has_pages;   /* false until the first token, and in a model without states */
    bool is_uploaded; /* the devices' table has these ids */
} ls_recurrent_state;

/* The pages of one state on all context-parallel ranks together. Page i is on rank i % cp_size. */
static inline int ls_state_page_count(const ls_pool *pool) {
    return ls_pool_tables(pool)->state_pages * ls_pool_cp_size(pool);
}

void ls_state_release(ls_pool *pool, ls_recurrent_state *state);
/* Releases `state`, and makes it share the pages of `source`. */
void ls_state_share(ls_pool *pool, ls_recurrent_state *state, const ls_recurrent_state *source);

/* Returns whether the state, which is that after `position` tokens, is a snapshot that should stay
 * in the prefix cache when the sequence goes on. One from within a page should not, because the
 * sequence also overwrites the partly filled page that belongs to it. */
bool ls_state_is_lasting_snapshot(const ls_pool *pool, const ls_recurrent_state *state,
                                  int position);
/* Returns the pages that must be reserved on each rank for the sequence to go on. A snapshot needs
 * none, because the sequence can take its pages over. */
int ls_state_reserved_pages(const ls_pool *pool, const ls_recurrent_state *state);
/* Returns the pages that ls_state_make_writable would now allocate on each rank. */
int ls_state_pages_to_allocate(const ls_pool *pool, const ls_recurrent_state *state, int position);
/* Gives the sequence pages of its own for a span at `position`, and adds any copies that the
 * devices must make to `copies`. */
void ls_state_make_writable(ls_pool *pool, ls_recurrent_state *state, int position,
                            ls_move_list *copies);

#endif
