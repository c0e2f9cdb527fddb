/* What a builder and a grammar hold. Only text/grammar/ and its tests include this. */
#ifndef LOCKSTEP_TEXT_GRAMMAR_GRAMMAR_H
#define LOCKSTEP_TEXT_GRAMMAR_GRAMMAR_H

#include <stdatomic.h>

#include "text/grammar/automaton/mask.h"
#include "text/grammar/matcher.h"

/* A set of characters, with ranges that neither touch nor have surrogates, and its rule. */
typedef struct {
    ls_code_range *ranges;
    int count;
    ls_rule rule;
} ls_known_set;

struct ls_grammar_builder {
    const ls_tokenizer *tokenizer;
    ls_automaton automaton;
    ls_known_set *sets;
    size_t set_count, set_capacity;
    ls_rules escaped; /* by rule: one more than its JSON-escaped form, or 0 until that is needed */
    ls_rule any_escaped_character; /* LS_RULE_NOTHING until it is needed */
    int declared_count, defined_count;
    const char *misuse; /* the first call that broke the builder's contract */
};

struct ls_grammar {
    const ls_tokenizer *tokenizer;
    atomic_int references;
    atomic_size_t heap_bytes; /* as of the latest call of a matcher */
    pthread_mutex_t lock;     /* guards all that follows */
    ls_automaton automaton;
    ls_rule root;
    size_t rule_count;   /* the expressions before this are the rules, and the rest are states */
    size_t kept_count;   /* the expressions that the last collection left */
    int64_t shared_work; /* what is left of it; see ls_grammar_matcher_renew_work */
    int64_t call_work;   /* the limit of the call that is under way */
    ls_mask_cache masks;
    ls_grammar_matcher *matchers; /* a list */
};

/* Returns a grammar that takes over the automaton, all of whose expressions `root` must reach. */
ls_grammar *ls_grammar_create(const ls_tokenizer *tokenizer, ls_automaton automaton, ls_rule root);

/* Fails the builder with this message, unless it has failed already. Returns LS_RULE_NOTHING. */
ls_rule ls_refuse_rule(ls_grammar_builder *builder, const char *misuse);

/* Matches one of the bytes, except for those that no token spells on its own. A match that needed
 * such a byte could come to a dead end. */
ls_rule ls_rule_byte(ls_grammar_builder *builder, ls_byte_set bytes);

/* Sorts the ranges and joins those that touch, in place. Returns how many are left. */
size_t ls_join_ranges(ls_code_range *ranges, size_t count);

#endif
