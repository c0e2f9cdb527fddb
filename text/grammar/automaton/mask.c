/* A mask comes from walking the token trie and the automaton together, which skips every subtree
 * that the state refuses. Where the state allows most tokens, as inside a string, that alone is
 * slow. There a "slice" of the vocabulary is taken from the trie's bitmaps, and the walk also skips
 * the subtrees that lie within the slice. */
#include "text/grammar/automaton/mask.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "text/grammar/automaton/derivative.h"
#include "text/grammar/automaton/slice.h"

/* A walk of fewer nodes is not worth an entry of the cache. */
enum { COSTLY_NODES = 1000 };
/* How deep into a state the search for long counts goes. */
enum { COUNT_SEARCH_DEPTH = 24 };

/* Sets the mask to the tokens of a slice. Returns a slice of the tokens that this has decided. */
static ls_token_slice begin_with_slice(const ls_token_trie *trie, ls_token_slice slice,
                                       uint32_t *restrict mask) {
    size_t words = (size_t)trie->word_count;
    if (!slice.classes) {
        memset(mask, 0, words * sizeof *mask);
        return slice;
    }
    int length = LS_MIN(slice.characters, LS_LENGTH_BITMAPS - 1);
    if (slice.characters >= trie->longest_bytes)
        length = LS_LENGTH_BITMAPS;
    bool decides_all_lengths =
        length == LS_LENGTH_BITMAPS || (slice.is_maximal && length == slice.characters);
    slice.characters = decides_all_lengths ? LS_UNBOUNDED : length;
    memcpy(mask, trie->up_to_length + length * words, words * sizeof *mask);
    for (ls_classes others = ~slice.classes; others; others &= others - 1) {
        const uint32_t *restrict outside = trie->with_class + __builtin_ctz(others) * words;
        for (size_t i = 0; i < words; i++)
            mask[i] &= ~outside[i];
    }
    return slice;
}

/* Lifts the bound of each leading repeat that no token can use up. The mask stays the same, so all
 * but the last positions in a string of bounded length share one. */
static ls_rule without_long_counts(ls_automaton *automaton, ls_rule rule, int depth) {
    ls_expression expression = automaton->expressions[rule];
    if (!expression.has_long_count || depth > COUNT_SEARCH_DEPTH)
        return rule;
    if (expression.kind == LS_EXPRESSION_REPEAT)
        return ls_make_repeat(automaton, expression.left,
                              LS_MIN(expression.least, automaton->trie->longest_bytes),
                              LS_UNBOUNDED);
    ls_rule left = without_long_counts(automaton, expression.left, depth + 1);
    if (expression.kind == LS_EXPRESSION_SEQUENCE)
        return ls_make_sequence(automaton, left, expression.right);
    return ls_make_choice(automaton, left,
                          without_long_counts(automaton, expression.right, depth + 1));
}

typedef struct {
    ls_automaton *automaton;
    const ls_trie_node *nodes;
    ls_token_slice slice; /* the mask is already right for its tokens */
    uint32_t *mask;
    size_t visited_nodes;
} trie_walk;

/* Adds to the mask the allowed tokens below a node, at which the automaton is in `state`. */
static void walk_children(trie_walk *walk, const ls_trie_node *node, ls_rule state) {
    const ls_trie_node *child = walk->nodes + node->first_child, *end = child + node->child_count;
    ls_token_slice slice = walk->slice;
    walk->visited_nodes += node->child_count;
    for (; child < end; child++) {
        if (!(child->classes & ~slice.classes) && child->characters <= slice.characters)
            continue;
        ls_rule next = ls_step_byte(walk->automaton, state, child->byte);
        if (next == LS_RULE_NOTHING)
            continue;
        if (child->token >= 0)
            walk->mask[(uint32_t)child->token / 32] |= 1U << (uint32_t)child->token % 32;
        if (child->child_count)
            walk_children(walk, child, next);
    }
}

void ls_mask_cache_clear(ls_mask_cache *cache) {
    for (int i = 0; i < LS_CACHED_MASKS; i++)
        free(cache->masks[i]);
    free(cache->scratch);
    *cache = (ls_mask_cache){0};
}

/* Moves the scratch mask into the least recently used entry. */
static void keep_scratch(ls_mask_cache *cache, ls_rule state) {
    int oldest = 0;
    for (int i = 1; i < LS_CACHED_MASKS; i++)
        if (cache->last_used[i] < cache->last_used[oldest])
            oldest = i;
    uint32_t *evicted = cache->masks[oldest];
    cache->masks[oldest] = cache->scratch;
    cache->scratch = evicted;
    cache->states[oldest] = state;
    cache->last_used[oldest] = ++cache->clock;
}

const uint32_t *ls_allowed_tokens(ls_automaton *automaton, ls_mask_cache *cache, ls_rule state) {
    const ls_token_trie *trie = automaton->trie;
    state = without_long_counts(automaton, state, 0);
    for (int i = 0; i < LS_CACHED_MASKS; i++)
        if (cache->states[i] == state && cache->masks[i]) {
            cache->last_used[i] = ++cache->clock;
            return cache->masks[i];
        }
    if (!cache->scratch) {
        cache->scratch = ls_resize(NULL, (size_t)trie->word_count, sizeof *cache->scratch);
        cache->bytes += (size_t)trie->word_count * sizeof *cache->scratch;
    }
    trie_walk walk = {.automaton = automaton, .nodes = trie->nodes, .mask = cache->scratch};
    walk.slice = begin_with_slice(trie, ls_find_slice(automaton, state), walk.mask);
    walk_children(&walk, trie->nodes, state);
    if ((walk.slice.classes || walk.visited_nodes >= COSTLY_NODES) && !ls_out_of_work(automaton))
        keep_scratch(cache, state);
    return walk.mask;
}

bool ls_allows_token_below(ls_automaton *automaton, const ls_trie_node *node, ls_rule state) {
    const ls_trie_node *children = automaton->trie->nodes + node->first_child;
    for (const ls_trie_node *child = children; child < children + node->child_count; child++) {
        ls_rule next = ls_step_byte(automaton, state, child->byte);
        if (next != LS_RULE_NOTHING &&
            (child->token >= 0 || ls_allows_token_below(automaton, child, next)))
            return true;
    }
    return false;
}
