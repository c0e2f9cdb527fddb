/* Builds a grammar from rules. A rule stands for a set of texts, and is a number that is valid in
 * its builder. Rules may be used any number of times, and equal calls give the same number.
 *
 * There is no separate lexer, so nothing is greedy: a text matches if there is any way to divide it
 * among the rules. Alternatives may overlap. Parts that match nothing are never entered.
 *
 * The first failure, such as passing the limit on size or on work, is kept, and
 * ls_grammar_builder_finish reports it. Until then, further calls are cheap and harmless. */
#ifndef LOCKSTEP_TEXT_GRAMMAR_BUILDER_H
#define LOCKSTEP_TEXT_GRAMMAR_BUILDER_H

#include "lockstep/grammar.h"
#include "text/unicode.h"

typedef struct ls_grammar_builder ls_grammar_builder;
typedef int32_t ls_rule;

enum {
    LS_RULE_NOTHING = 0, /* matches no text at all */
    LS_RULE_EMPTY = 1,   /* matches only the empty text */
};
enum { LS_UNBOUNDED = INT32_MAX }; /* as the most repetitions */

ls_grammar_builder *ls_grammar_builder_create(const ls_tokenizer *tokenizer);
/* Frees a builder that will not be finished. Accepts NULL. */
void ls_grammar_builder_destroy(ls_grammar_builder *builder);
/* Returns false, with the error, if a call has failed. Long jobs ask this so as to stop early. */
bool ls_grammar_builder_check(const ls_grammar_builder *builder, ls_error *error);
/* Counts the caller's own work against the builder's limit, in steps of some 50 ns. Returns false
 * if the builder has failed. */
bool ls_grammar_builder_spend(ls_grammar_builder *builder, size_t work);
/* Frees the builder, and returns the grammar of `root`, or NULL. It fails if `root` matches
 * nothing. */
ls_grammar *ls_grammar_builder_finish(ls_grammar_builder *builder, ls_rule root, ls_error *error);

/* Matches this UTF-8 text, in any ordinary tokens. A special token never matches text. */
ls_rule ls_rule_text(ls_grammar_builder *builder, ls_span text);
static inline ls_rule ls_rule_string(ls_grammar_builder *builder, const char *text) {
    return ls_rule_text(builder, ls_span_of(text));
}
/* Matches text as a chat template writes it, such as "<|channel|>final" or "<tool_call>\n". Each
 * special token that it spells out matches only that token, and the rest matches as text. */
ls_rule ls_rule_markup(ls_grammar_builder *builder, const char *markup);
/* Matches any text, even an empty one, that spells out none of the markers and has no special
 * token. Follow it with ls_rule_markup for "any text up to this marker". */
ls_rule ls_rule_text_without(ls_grammar_builder *builder, const char *const *markers, size_t count);
/* Matches one character from the ranges, which may overlap and be in any order. */
ls_rule ls_rule_characters(ls_grammar_builder *builder, const ls_code_range *ranges, size_t count);
/* Matches any text of `least` to `most` characters. Large counts cost no more than small ones. */
ls_rule ls_rule_any_text(ls_grammar_builder *builder, int least, int most);
/* Matches up to `most` spaces, tabs, line feeds and carriage returns. */
ls_rule ls_rule_whitespace(ls_grammar_builder *builder, int most);
/* Matches the empty text, and also one space if the tokenizer puts one before a text, as
 * SentencePiece does. Such a model begins its reply with a token like "▁{". */
ls_rule ls_rule_leading_space(ls_grammar_builder *builder);

typedef enum {
    LS_REGEX_WHOLE,  /* the expression must match the whole text */
    LS_REGEX_SEARCH, /* it may match anywhere, unless it has anchors: JSON Schema's "pattern" */
} ls_regex_mode;

/* Sets *rule to the texts that a regular expression matches. The syntax is ECMA-262's with the u
 * flag, lookahead included, and some of Python's. The error names what is invalid or unsupported,
 * such as a back-reference, and the builder stays usable after it. */
bool ls_rule_regex(ls_grammar_builder *builder, ls_span pattern, ls_regex_mode mode, ls_rule *rule,
                   ls_error *error);

ls_rule ls_rule_sequence(ls_grammar_builder *builder, const ls_rule *rules, size_t count);
ls_rule ls_rule_choice(ls_grammar_builder *builder, const ls_rule *rules, size_t count);
/* These take the rules as arguments, which C evaluates in no fixed order. */
#define LS_SEQUENCE(builder, ...) ls_rule_sequence(builder, LS_RULE_LIST(__VA_ARGS__))
#define LS_CHOICE(builder, ...) ls_rule_choice(builder, LS_RULE_LIST(__VA_ARGS__))
#define LS_RULE_LIST(...) (ls_rule[]){__VA_ARGS__}, sizeof(ls_rule[]){__VA_ARGS__} / sizeof(ls_rule)

/* Matches `least` to `most` repetitions. Large counts cost no more than small ones. */
ls_rule ls_rule_repeat(ls_grammar_builder *builder, ls_rule rule, int least, int most);
static inline ls_rule ls_rule_optional(ls_grammar_builder *builder, ls_rule rule) {
    return ls_rule_repeat(builder, rule, 0, 1);
}

/* For recursion: declares a rule that may be used at once, and must be defined before the builder
 * is finished. Its definition must not match the empty text, and must consume some text before it
 * reaches the rule again (no left recursion). */
ls_rule ls_rule_declare(ls_grammar_builder *builder);
void ls_rule_define(ls_grammar_builder *builder, ls_rule declared, ls_rule definition);

/* These two match the texts that both rules match, and those that only the first one matches. The
 * rules must have no special tokens. Any recursion in them must be at the very end of its rule, as
 * in a finite automaton. */
ls_rule ls_rule_intersection(ls_grammar_builder *builder, ls_rule first, ls_rule second);
ls_rule ls_rule_difference(ls_grammar_builder *builder, ls_rule first, ls_rule second);

/* Matches the rule's texts as they are written between the quotes of a JSON string, with any of
 * JSON's escapes. But printable ASCII may be written by its number, as in \u0041, only in a rule
 * from ls_rule_any_text. Apply lengths, intersections and differences first, and this last and only
 * once. The rule must have no special tokens or declared rules. */
ls_rule ls_rule_json_escaped(ls_grammar_builder *builder, ls_rule rule);

/* These two questions are for rules whose declared parts are all defined, and whose recursion is
 * as in a finite automaton. */
bool ls_rule_matches_nothing(ls_grammar_builder *builder, ls_rule rule);
bool ls_rule_matches(ls_grammar_builder *builder, ls_rule rule, ls_span text);

#endif
