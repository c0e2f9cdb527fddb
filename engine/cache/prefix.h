/* Prefix caching for one sequence: offering its filled pages to others, and skipping the tokens
 * whose pages the cache already has. */
#ifndef LOCKSTEP_ENGINE_CACHE_PREFIX_H
#define LOCKSTEP_ENGINE_CACHE_PREFIX_H

#include "engine/cache/pages.h"

/* Enters the filled, computed pages among the first `token_count` tokens into the prefix cache. */
void ls_prefix_insert(ls_pool *pool, ls_pages *pages, const int32_t *tokens, int token_count);

/* Extends the sequence with the longest cached prefix of its first `token_count` tokens. With
 * recurrent states, the prefix must end at a snapshot. If `swap_ins` is not NULL, pages on the host
 * count too. Returns false if some pages are still to be swapped in, or if this step writes the
 * snapshot; the sequence is then unchanged, and should try again in the next step. */
bool ls_prefix_reuse(ls_pool *pool, ls_pages *pages, const int32_t *tokens, int token_count,
                     ls_move_list *swap_ins);

/* The other functions are only for models with recurrent states. */

/* Returns the page boundary within the first `token_count` tokens at which the sequence parts from
 * all others in the cache. Returns 0 if it has passed that, if no other sequence goes on from
 * there, or if there is a snapshot less than `spacing_tokens` before it. */
int ls_prefix_branch_point(const ls_pool *pool, const ls_pages *pages, const int32_t *tokens,
                           int token_count, int spacing_tokens);
/* Allocates and caches a snapshot at `position`, the end of an inserted page, for this step to
 * write. The pages must be available, and are stored in `ids`. Returns false if there is a snapshot
 * already. `expects_reuse` is as in ls_set_snapshot. */
bool ls_prefix_add_snapshot(ls_pool *pool, const ls_pages *pages, int position, bool expects_reuse,
                            int32_t *ids);
/* Releases the pages of a sequence that stops, after ls_prefix_insert with the same tokens. Its
 * state becomes a snapshot, with no copy, unless it is past the first `token_count` tokens. */
void ls_prefix_keep_state(ls_pool *pool, ls_pages *pages, const int32_t *tokens, int token_count,
                          bool expects_reuse);

#endif
