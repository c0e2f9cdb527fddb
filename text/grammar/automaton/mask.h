/* Finds the tokens that a state of the automaton allows. */
#ifndef LOCKSTEP_TEXT_GRAMMAR_AUTOMATON_MASK_H
#define LOCKSTEP_TEXT_GRAMMAR_AUTOMATON_MASK_H

#include "text/grammar/automaton/expression.h"

enum { LS_CACHED_MASKS = 64 };

/* The most recently used of the masks that were costly to work out. Zero-initialise before use. */
typedef struct {
    ls_rule states[LS_CACHED_MASKS]; /* LS_RULE_NOTHING in a free entry */
    uint64_t last_used[LS_CACHED_MASKS], clock;
    uint32_t *masks[LS_CACHED_MASKS];
    uint32_t *scratch;
    size_t bytes; /* of the masks and the scratch */
} ls_mask_cache;

/* Frees the masks, and leaves the cache empty. */
void ls_mask_cache_clear(ls_mask_cache *cache);

/* Returns the bitmap of the tokens after which `state` is still live. It has the trie's word_count,
 * and is valid until the next call. */
const uint32_t *ls_allowed_tokens(ls_automaton *automaton, ls_mask_cache *cache, ls_rule state);

/* Returns whether `state` allows the rest of any token that lies below a node of the trie. */
bool ls_allows_token_below(ls_automaton *automaton, const ls_trie_node *node, ls_rule state);

#endif
