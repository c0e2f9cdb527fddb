/* Prefix caching for one sequence: offering its filled pages to others, and skipping the tokens
 * whose pages the cache already has. */
#ifndef LOCKSTEP_ENGINE_CACHE_PREFIX_H
#define LOCKSTEP_ENGINE_CACHE_PREFIX_H

#include "engine/cache/pages.h"

/* Enters the filled, computed pages among the first `token_count` tokens into the prefix cache. */
void ls_prefix_insert(ls_pool *pool, ls_pages *pages, const int32_t *tokens, int token_count);

/* Extends the sequence with the longest cached prefix of its first `token_count` tokens. If
 * `swap_ins` is not NULL, pages on the host count too. Returns false if some of those are still to
 * be swapped in; the sequence is then unchanged, and should try again in the next step. */
bool ls_prefix_reuse(ls_pool *pool, ls_pages *pages, const int32_t *tokens, int token_count,
                     ls_move_list *swap_ins);

#endif
