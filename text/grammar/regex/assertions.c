#include "text/grammar/regex/assertions.h"

/* What the rest of the text must be from some point of the expression on. Because of ^, that
 * depends on whether any text has come before. */
typedef struct {
    ls_rule at_start, later;
} continuation;

static ls_rule only_if_empty(ls_grammar_builder *builder, ls_rule rule) {
    return ls_rule_intersection(builder, rule, LS_RULE_EMPTY);
}

static continuation prepend_rule(ls_grammar_builder *builder, ls_rule rule, continuation rest) {
    ls_rule later = LS_SEQUENCE(builder, rule, rest.later);
    if (rest.at_start == rest.later || only_if_empty(builder, rule) == LS_RULE_NOTHING)
        return (continuation){later, later};
    ls_rule not_empty = ls_rule_difference(builder, rule, LS_RULE_EMPTY);
    return (continuation){
        LS_CHOICE(builder, rest.at_start, LS_SEQUENCE(builder, not_empty, rest.later)), later};
}

static continuation prepend(ls_grammar_builder *builder, const ls_regex_part *part,
                            continuation rest) {
    switch (part->kind) {
    case LS_PART_RULE:
        return prepend_rule(builder, part->rule, rest);
    case LS_PART_START:
        return (continuation){rest.at_start, LS_RULE_NOTHING};
    case LS_PART_END:
        return (continuation){only_if_empty(builder, rest.at_start),
                              only_if_empty(builder, rest.later)};
    case LS_PART_SEQUENCE:
        return prepend(builder, part->left, prepend(builder, part->right, rest));
    case LS_PART_CHOICE: {
        continuation left = prepend(builder, part->left, rest),
                     right = prepend(builder, part->right, rest);
        return (continuation){LS_CHOICE(builder, left.at_start, right.at_start),
                              LS_CHOICE(builder, left.later, right.later)};
    }
    default: {
        ls_rule any = ls_rule_any_text(builder, 0, LS_UNBOUNDED);
        continuation ahead = prepend(builder, part->left, (continuation){any, any});
        ls_rule (*combine)(ls_grammar_builder *, ls_rule, ls_rule) =
            part->kind == LS_PART_LOOKAHEAD ? ls_rule_intersection : ls_rule_difference;
        return (continuation){combine(builder, rest.at_start, ahead.at_start),
                              combine(builder, rest.later, ahead.later)};
    }
    }
}

ls_rule ls_resolve_assertions(ls_grammar_builder *builder, const ls_regex_part *whole,
                              ls_regex_mode mode) {
    ls_rule around =
        mode == LS_REGEX_SEARCH ? ls_rule_any_text(builder, 0, LS_UNBOUNDED) : LS_RULE_EMPTY;
    return prepend_rule(builder, around, prepend(builder, whole, (continuation){around, around}))
        .at_start;
}
