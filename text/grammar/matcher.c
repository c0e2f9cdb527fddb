#include "text/grammar/matcher.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "text/grammar/automaton/derivative.h"
#include "text/grammar/grammar.h"
#include "text/tokenizer/tokens.h"

enum {
    /* Work is counted in steps, each of which makes an expression or looks at one. A call may
     * always take FREE_CALL_STEPS, and draws any more from its grammar's SHARED_STEPS. */
    MAX_CALL_STEPS = 1000 * 1000,
    FREE_CALL_STEPS = 100 * 1000,
    SHARED_STEPS = 4000 * 1000,
    /* The expressions and edges that may be added between collections. */
    CACHE_ENTRIES = 200 * 1000,
    HISTORY = LS_MAX_ROLLBACK + 1,
    MAX_FORCED_BYTES = 256,
};

struct ls_grammar_matcher {
    ls_grammar *grammar;
    ls_grammar_matcher *previous, *next; /* in the grammar's list */
    ls_rule states[HISTORY];             /* a ring, by the number of advances */
    size_t advances;
    int32_t *end_tokens;
    int end_token_count;
    bool failed; /* a call has run out of work */
};

static ls_rule current_state(const ls_grammar_matcher *matcher) {
    return matcher->states[matcher->advances % HISTORY];
}

/* Drops the cached states that no matcher is in, and all edges and masks. */
static void collect_garbage(ls_grammar *grammar) {
    ls_rule **roots = NULL;
    size_t count = 0, capacity = 0;
    for (ls_grammar_matcher *matcher = grammar->matchers; matcher; matcher = matcher->next) {
        roots = ls_reserve(roots, &capacity, count + HISTORY + 1, sizeof *roots);
        for (int i = 0; i < HISTORY; i++)
            roots[count++] = &matcher->states[i];
    }
    roots = ls_reserve(roots, &capacity, count + 1, sizeof *roots);
    roots[count++] = &grammar->root;
    ls_automaton_collect(&grammar->automaton, roots, count);
    free(roots);
    ls_mask_cache_clear(&grammar->masks);
    grammar->kept_count = grammar->automaton.count;
}

/* Locks the grammar for one call, and returns its automaton with a new budget of work. */
static ls_automaton *begin_call(ls_grammar_matcher *matcher) {
    ls_grammar *grammar = matcher->grammar;
    ls_automaton *automaton = &grammar->automaton;
    pthread_mutex_lock(&grammar->lock);
    int64_t drawn = LS_MIN(grammar->shared_work, MAX_CALL_STEPS - FREE_CALL_STEPS);
    automaton->work_left = grammar->call_work = matcher->failed ? -1 : FREE_CALL_STEPS + drawn;
    return automaton;
}

/* Trims the caches, unlocks the grammar, and returns whether the call's results are valid. */
static bool end_call(ls_grammar_matcher *matcher) {
    ls_grammar *grammar = matcher->grammar;
    const ls_automaton *automaton = &grammar->automaton;
    matcher->failed = ls_out_of_work(automaton);
    int64_t spent = grammar->call_work - LS_MAX(automaton->work_left, 0);
    grammar->shared_work -= LS_MAX(spent - FREE_CALL_STEPS, 0);
    if (automaton->count + automaton->edge_count > grammar->kept_count + CACHE_ENTRIES ||
        automaton->last_visit > INT32_MAX)
        collect_garbage(grammar);
    grammar->heap_bytes = ls_automaton_bytes(automaton) + grammar->masks.bytes;
    pthread_mutex_unlock(&grammar->lock);
    return !matcher->failed;
}

/* Returns a new matcher of the grammar: a copy of `model`, or one at the start if that is NULL. */
static ls_grammar_matcher *add_matcher(const ls_grammar *shared, const ls_grammar_matcher *model,
                                       const int32_t *end_tokens, int end_token_count) {
    ls_grammar *grammar = ls_grammar_retain(shared);
    ls_grammar_matcher *matcher = ls_alloc(1, sizeof *matcher);
    pthread_mutex_lock(&grammar->lock);
    *matcher = model ? *model : (ls_grammar_matcher){.grammar = grammar, .states = {grammar->root}};
    matcher->previous = NULL;
    matcher->next = grammar->matchers;
    if (matcher->next)
        matcher->next->previous = matcher;
    grammar->matchers = matcher;
    pthread_mutex_unlock(&grammar->lock);
    matcher->end_tokens = ls_copy(end_tokens, (size_t)end_token_count, sizeof *end_tokens);
    matcher->end_token_count = end_token_count;
    return matcher;
}

ls_grammar_matcher *ls_grammar_matcher_create(const ls_grammar *grammar, const int32_t *end_tokens,
                                              int end_token_count) {
    return add_matcher(grammar, NULL, end_tokens, end_token_count);
}

ls_grammar_matcher *ls_grammar_matcher_copy(const ls_grammar_matcher *matcher) {
    return add_matcher(matcher->grammar, matcher, matcher->end_tokens, matcher->end_token_count);
}

void ls_grammar_matcher_destroy(ls_grammar_matcher *matcher) {
    if (!matcher)
        return;
    ls_grammar *grammar = matcher->grammar;
    pthread_mutex_lock(&grammar->lock);
    *(matcher->previous ? &matcher->previous->next : &grammar->matchers) = matcher->next;
    if (matcher->next)
        matcher->next->previous = matcher->previous;
    pthread_mutex_unlock(&grammar->lock);
    ls_grammar_release(grammar);
    free(matcher->end_tokens);
    free(matcher);
}

void ls_grammar_matcher_renew_work(ls_grammar_matcher *matcher) {
    pthread_mutex_lock(&matcher->grammar->lock);
    matcher->grammar->shared_work = SHARED_STEPS;
    pthread_mutex_unlock(&matcher->grammar->lock);
}

static bool is_end_token(const ls_grammar_matcher *matcher, int32_t token) {
    for (int i = 0; i < matcher->end_token_count; i++)
        if (matcher->end_tokens[i] == token)
            return true;
    return false;
}

static bool is_special(ls_span spelling) {
    return spelling.bytes && (uint8_t)spelling.text[0] == LS_SPECIAL_PREFIX;
}

/* Returns whether the grammar may consume an end token before the text is complete. An ordinary one
 * would cut the reply short, so its text has to come in other tokens, unless it is a single byte.
 */
static bool is_usable_before_end(ls_span spelling) {
    return is_special(spelling) || spelling.bytes == 1;
}

/* Ends a call that advances to `next`, and returns whether it could. */
static bool end_advance(ls_grammar_matcher *matcher, ls_rule next) {
    if (next != LS_RULE_NOTHING && !ls_out_of_work(&matcher->grammar->automaton))
        matcher->states[++matcher->advances % HISTORY] = next;
    return end_call(matcher) && next != LS_RULE_NOTHING;
}

bool ls_grammar_matcher_advance(ls_grammar_matcher *matcher, int32_t token) {
    ls_automaton *automaton = begin_call(matcher);
    ls_rule state = current_state(matcher), next = LS_RULE_NOTHING;
    ls_span spelling = ls_token_spelling(automaton->trie, token);
    bool ends = is_end_token(matcher, token);
    if (ends ? is_usable_before_end(spelling) : spelling.bytes > 0)
        next = ls_step_bytes(automaton, state, spelling);
    if (ends && next == LS_RULE_NOTHING && automaton->expressions[state].nullable)
        next = LS_RULE_EMPTY;
    return end_advance(matcher, next);
}

bool ls_grammar_matcher_advance_text(ls_grammar_matcher *matcher, ls_span text) {
    if (memchr(text.text, LS_SPECIAL_PREFIX, text.bytes))
        return false;
    ls_automaton *automaton = begin_call(matcher);
    return end_advance(matcher, ls_step_bytes(automaton, current_state(matcher), text));
}

void ls_grammar_matcher_roll_back(ls_grammar_matcher *matcher, int count) {
    matcher->advances -= (size_t)count;
}

bool ls_grammar_matcher_may_end(ls_grammar_matcher *matcher) {
    ls_automaton *automaton = begin_call(matcher);
    bool may_end = automaton->expressions[current_state(matcher)].nullable;
    return end_call(matcher) && may_end;
}

/* Counts the bytes that a state can take, up to two, and stores one of them. */
static int count_next_bytes(ls_automaton *automaton, ls_rule state, int *next_byte) {
    int count = 0;
    ls_byte_set untried = automaton->expressions[state].first;
    for (int byte; count < 2 && (byte = ls_bytes_lowest(untried)) >= 0;) {
        untried.words[byte / 64] &= untried.words[byte / 64] - 1;
        if (ls_step_byte(automaton, state, byte) != LS_RULE_NOTHING) {
            *next_byte = byte;
            count++;
        }
    }
    return count;
}

bool ls_grammar_matcher_must_end(ls_grammar_matcher *matcher) {
    ls_automaton *automaton = begin_call(matcher);
    int byte, count = count_next_bytes(automaton, current_state(matcher), &byte);
    return end_call(matcher) && count == 0;
}

bool ls_grammar_matcher_fill_mask(ls_grammar_matcher *matcher, uint32_t *mask, int vocabulary_size,
                                  ls_error *error) {
    ls_automaton *automaton = begin_call(matcher);
    const ls_token_trie *trie = automaton->trie;
    ls_rule state = current_state(matcher);
    size_t words = (size_t)LS_CEIL_DIV(vocabulary_size, 32),
           known = LS_MIN(words, (size_t)trie->word_count);
    memcpy(mask, ls_allowed_tokens(automaton, &matcher->grammar->masks, state),
           known * sizeof *mask);
    bool may_end = automaton->expressions[state].nullable;
    if (!end_call(matcher))
        return ls_fail(error,
                       "the grammar takes too much work to follow at this point of the output; "
                       "use fewer overlapping alternatives, or simpler patterns");
    memset(mask + known, 0, (words - known) * sizeof *mask);
    if (vocabulary_size % 32)
        mask[words - 1] &= (1U << vocabulary_size % 32) - 1;
    for (int i = 0; i < matcher->end_token_count; i++) {
        int32_t token = matcher->end_tokens[i];
        if (token < 0 || token >= vocabulary_size)
            continue;
        if (may_end)
            mask[token / 32] |= 1U << token % 32;
        else if (!is_usable_before_end(ls_token_spelling(trie, token)))
            mask[token / 32] &= ~(1U << token % 32);
    }
    return true;
}

/* Appends the bytes that are the only way on from *state, and moves *state past them. */
static void follow_forced_bytes(ls_automaton *automaton, ls_rule *state, ls_buffer *forced) {
    int byte;
    while (forced->bytes < MAX_FORCED_BYTES && !automaton->expressions[*state].nullable &&
           count_next_bytes(automaton, *state, &byte) == 1) {
        ls_append(forced, (ls_span){&(char){(char)byte}, 1});
        *state = ls_step_byte(automaton, *state, byte);
    }
}

/* Tokenizes as much of the forced bytes as is whole characters and whole special tokens. */
static void tokenize_forced(const ls_tokenizer *tokenizer, ls_span forced, ls_tokens *tokens) {
    ls_error ignored; /* forced tokens only save time */
    while (forced.bytes) {
        size_t taken = ls_utf8_valid_bytes(forced);
        if (is_special(forced) && forced.bytes >= LS_SPECIAL_BYTES) {
            const uint8_t *id = (const uint8_t *)forced.text + 1;
            ls_tokens_push(tokens, id[0] << 16 | id[1] << 8 | id[2]);
            taken = LS_SPECIAL_BYTES;
        } else if (!taken || !ls_tokenizer_encode_continuation(
                                 tokenizer, ls_slice(forced, 0, taken), tokens, &ignored)) {
            return;
        }
        forced = ls_slice(forced, taken, forced.bytes);
    }
}

int ls_grammar_matcher_forced_tokens(ls_grammar_matcher *matcher, int32_t *tokens, int most) {
    ls_automaton *automaton = begin_call(matcher);
    ls_rule state = current_state(matcher);
    ls_buffer forced = {0};
    ls_tokens split = {0};
    follow_forced_bytes(automaton, &state, &forced);
    ls_span rest = ls_contents(&forced);
    tokenize_forced(matcher->grammar->tokenizer, rest, &split);
    int count = 0;
    for (; count < most && (size_t)count < split.count; count++) {
        /* A token need not spell the text that it came from, since a tokenizer may normalize. */
        ls_span spelling = ls_token_spelling(automaton->trie, split.ids[count]);
        if (!spelling.bytes || !ls_begins_with(rest, spelling) ||
            is_end_token(matcher, split.ids[count]))
            break;
        /* The model might rather take one token that runs past the end of the forced text. */
        const ls_trie_node *node = ls_token_trie_find(automaton->trie, rest);
        if (node && ls_allows_token_below(automaton, node, state))
            break;
        tokens[count] = split.ids[count];
        rest = ls_slice(rest, spelling.bytes, rest.bytes);
    }
    free(forced.text);
    free(split.ids);
    return end_call(matcher) ? count : 0;
}
