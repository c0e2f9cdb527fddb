/* Anchors and lookahead. They depend on the text around them, so a part of a regular expression
 * that has them is kept as a tree, and becomes a rule only when all that follows it is known. */
#ifndef LOCKSTEP_TEXT_GRAMMAR_REGEX_ASSERTIONS_H
#define LOCKSTEP_TEXT_GRAMMAR_REGEX_ASSERTIONS_H

#include "text/grammar/builder.h"

typedef enum {
    LS_PART_RULE, /* has no assertion */
    LS_PART_START,
    LS_PART_END,
    LS_PART_LOOKAHEAD,
    LS_PART_NEGATIVE_LOOKAHEAD,
    LS_PART_SEQUENCE,
    LS_PART_CHOICE,
} ls_part_kind;

typedef struct ls_regex_part {
    ls_part_kind kind;
    ls_rule rule;
    const struct ls_regex_part *left, *right;
} ls_regex_part;

/* Returns the rule of a whole regular expression. */
ls_rule ls_resolve_assertions(ls_grammar_builder *builder, const ls_regex_part *whole,
                              ls_regex_mode mode);

#endif
