#include <stdlib.h>

#include "base/numbers.h"
#include "text/grammar/automaton/derivative.h"
#include "text/grammar/automaton/liveness.h"
#include "text/grammar/grammar.h"

/* A step makes an expression, or looks at one. */
enum { MAX_COMPILE_STEPS = 10 * 1000 * 1000, MAX_RULES = 500 * 1000 };

ls_grammar_builder *ls_grammar_builder_create(const ls_tokenizer *tokenizer) {
    ls_grammar_builder *builder = ls_alloc(1, sizeof *builder);
    builder->tokenizer = tokenizer;
    ls_automaton_init(&builder->automaton, ls_tokenizer_trie(tokenizer), NULL, 0);
    builder->automaton.work_left = MAX_COMPILE_STEPS;
    return builder;
}

void ls_grammar_builder_destroy(ls_grammar_builder *builder) {
    if (!builder)
        return;
    ls_automaton_free(&builder->automaton);
    for (size_t i = 0; i < builder->set_count; i++)
        free(builder->sets[i].ranges);
    free(builder->sets);
    free(builder->escaped.items);
    free(builder);
}

ls_rule ls_refuse_rule(ls_grammar_builder *builder, const char *misuse) {
    if (!ls_out_of_work(&builder->automaton))
        builder->misuse = misuse;
    builder->automaton.work_left = -1;
    return LS_RULE_NOTHING;
}

bool ls_grammar_builder_check(const ls_grammar_builder *builder, ls_error *error) {
    if (builder->misuse)
        return ls_fail(error, "%s", builder->misuse);
    return !ls_out_of_work(&builder->automaton) ||
           ls_fail(error,
                   "the grammar is too large or too complex to compile; use fewer alternatives, "
                   "simpler patterns or smaller minimum lengths");
}

bool ls_grammar_builder_spend(ls_grammar_builder *builder, size_t work) {
    builder->automaton.work_left -= (int64_t)LS_MIN(work, MAX_COMPILE_STEPS + 1);
    return !ls_out_of_work(&builder->automaton);
}

/* Leaves in the automaton only what the root needs, with the liveness of all of it known. */
static bool compile(ls_grammar_builder *builder, ls_rule *root, ls_error *error) {
    ls_automaton *automaton = &builder->automaton;
    if (builder->defined_count != builder->declared_count)
        ls_refuse_rule(builder, "the grammar has a rule that is declared but not defined");
    if (!ls_grammar_builder_check(builder, error))
        return false;
    ls_automaton_collect(automaton, &root, 1);
    size_t rule_count = automaton->count;
    if (rule_count > MAX_RULES)
        automaton->work_left = -1;
    ls_settle_liveness(automaton);
    if (!ls_grammar_builder_check(builder, error))
        return false;
    if (automaton->count > rule_count || automaton->edge_count > 1)
        ls_automaton_collect(automaton, &root, 1);
    return automaton->expressions[*root].liveness == LS_LIVE ||
           ls_fail(error, "no text can match the grammar");
}

ls_grammar *ls_grammar_builder_finish(ls_grammar_builder *builder, ls_rule root, ls_error *error) {
    ls_grammar *grammar = NULL;
    if (compile(builder, &root, error)) {
        grammar = ls_grammar_create(builder->tokenizer, builder->automaton, root);
        builder->automaton = (ls_automaton){0};
    }
    ls_grammar_builder_destroy(builder);
    return grammar;
}

ls_rule ls_rule_byte(ls_grammar_builder *builder, ls_byte_set bytes) {
    return ls_make_byte(&builder->automaton,
                        ls_bytes_and(bytes, builder->automaton.trie->single_bytes));
}

static ls_byte_set only_byte(int byte) {
    ls_byte_set set = {0};
    ls_bytes_add(&set, byte);
    return set;
}

/* Matches the text, and then `rest`. */
static ls_rule prepend_text(ls_grammar_builder *builder, ls_span text, ls_rule rest) {
    if (ls_utf8_valid_bytes(text) < text.bytes)
        return ls_refuse_rule(builder, "the grammar has text that is not valid UTF-8");
    for (size_t offset = text.bytes; offset && rest != LS_RULE_NOTHING;) {
        int32_t character = ls_previous_character(text, &offset);
        ls_rule head = character < 0x80
                           ? ls_rule_byte(builder, only_byte(character))
                           : ls_rule_characters(builder, &(ls_code_range){character, character}, 1);
        rest = ls_make_sequence(&builder->automaton, head, rest);
    }
    return rest;
}

ls_rule ls_rule_text(ls_grammar_builder *builder, ls_span text) {
    return prepend_text(builder, text, LS_RULE_EMPTY);
}

static ls_rule special_token(ls_automaton *automaton, int32_t id) {
    ls_span spelling = ls_token_spelling(automaton->trie, id);
    ls_rule rule = LS_RULE_EMPTY;
    for (size_t i = spelling.bytes; i--;)
        rule = ls_make_sequence(
            automaton, ls_make_byte(automaton, only_byte((uint8_t)spelling.text[i])), rule);
    return rule;
}

ls_rule ls_rule_markup(ls_grammar_builder *builder, const char *markup) {
    ls_span rest = ls_span_of(markup);
    ls_rules parts = {0};
    while (rest.bytes) {
        size_t begin, end;
        int32_t id = ls_tokenizer_find_special(builder->tokenizer, rest, &begin, &end);
        ls_rules_push(&parts, ls_rule_text(builder, ls_slice(rest, 0, begin)));
        ls_rules_push(&parts, special_token(&builder->automaton, id));
        rest = ls_slice(rest, end, rest.bytes);
    }
    ls_rule rule = ls_rule_sequence(builder, parts.items, parts.count);
    free(parts.items);
    return rule;
}

ls_rule ls_rule_text_without(ls_grammar_builder *builder, const char *const *markers,
                             size_t count) {
    ls_rule any = ls_rule_any_text(builder, 0, LS_UNBOUNDED), marked = LS_RULE_NOTHING;
    for (size_t i = 0; i < count; i++)
        marked = LS_CHOICE(builder, prepend_text(builder, ls_span_of(markers[i]), any), marked);
    return ls_rule_difference(builder, any, LS_SEQUENCE(builder, any, marked));
}

ls_rule ls_rule_any_text(ls_grammar_builder *builder, int least, int most) {
    return ls_rule_repeat(builder, ls_rule_characters(builder, &(ls_code_range){0, 0x10ffff}, 1),
                          least, most);
}

ls_rule ls_rule_whitespace(ls_grammar_builder *builder, int most) {
    static const ls_code_range ranges[] = {{'\t', '\n'}, {'\r', '\r'}, {' ', ' '}};
    return ls_rule_repeat(builder, ls_rule_characters(builder, ranges, LS_COUNT(ranges)), 0, most);
}

ls_rule ls_rule_leading_space(ls_grammar_builder *builder) {
    return ls_rule_optional(
        builder, ls_rule_string(builder, ls_tokenizer_adds_space(builder->tokenizer) ? " " : ""));
}

ls_rule ls_rule_sequence(ls_grammar_builder *builder, const ls_rule *rules, size_t count) {
    ls_rule sequence = LS_RULE_EMPTY;
    while (count)
        sequence = ls_make_sequence(&builder->automaton, rules[--count], sequence);
    return sequence;
}

/* The choice is a balanced tree, so a derivative can skip the halves that cannot take its byte. */
ls_rule ls_rule_choice(ls_grammar_builder *builder, const ls_rule *rules, size_t count) {
    if (count < 2)
        return count ? rules[0] : LS_RULE_NOTHING;
    ls_rule left = ls_rule_choice(builder, rules, count / 2);
    ls_rule right = ls_rule_choice(builder, rules + count / 2, count - count / 2);
    return ls_make_choice(&builder->automaton, left, right);
}

ls_rule ls_rule_repeat(ls_grammar_builder *builder, ls_rule rule, int least, int most) {
    return ls_make_repeat(&builder->automaton, rule, LS_MAX(least, 0), most);
}

ls_rule ls_rule_declare(ls_grammar_builder *builder) {
    return ls_make_reference(&builder->automaton, builder->declared_count++);
}

void ls_rule_define(ls_grammar_builder *builder, ls_rule declared, ls_rule definition) {
    ls_expression *all = builder->automaton.expressions;
    if (all[declared].kind != LS_EXPRESSION_REFERENCE || all[definition].nullable) {
        ls_refuse_rule(builder,
                       "a recursive rule must be declared, and must not match the empty text");
        return;
    }
    all[declared].left = definition;
    all[declared].first = all[definition].first;
    builder->defined_count++;
}

/* The texts that match `pattern`, have `least` to `most` characters, and do not match `excluded`.
 * Intersections are kept in this form, in which their liveness and slices are easy to see. */
typedef struct {
    ls_rule pattern, excluded;
    int least, most;
} text_constraints;

static void add_constraint(ls_automaton *automaton, ls_rule any, text_constraints *all,
                           ls_rule rule) {
    ls_expression expression = automaton->expressions[rule];
    if (expression.kind == LS_EXPRESSION_DIFFERENCE) {
        all->excluded = ls_make_choice(automaton, all->excluded, expression.right);
        rule = expression.left;
        expression = automaton->expressions[rule];
    }
    bool has_both = expression.kind == LS_EXPRESSION_INTERSECTION;
    const ls_expression *limit = &automaton->expressions[has_both ? expression.right : rule];
    if (limit->kind == LS_EXPRESSION_REPEAT && limit->left == automaton->expressions[any].left) {
        all->least = LS_MAX(all->least, limit->least);
        all->most = LS_MIN(all->most, limit->most);
        rule = has_both ? expression.left : any;
    }
    all->pattern = ls_make_intersection(automaton, all->pattern, rule);
}

ls_rule ls_rule_intersection(ls_grammar_builder *builder, ls_rule first, ls_rule second) {
    ls_automaton *automaton = &builder->automaton;
    ls_rule any = ls_rule_any_text(builder, 0, LS_UNBOUNDED);
    text_constraints all = {any, LS_RULE_NOTHING, 0, LS_UNBOUNDED};
    add_constraint(automaton, any, &all, first);
    add_constraint(automaton, any, &all, second);
    ls_rule length = ls_rule_any_text(builder, all.least, all.most);
    return ls_make_difference(automaton, ls_make_intersection(automaton, all.pattern, length),
                              all.excluded);
}

ls_rule ls_rule_difference(ls_grammar_builder *builder, ls_rule first, ls_rule second) {
    ls_automaton *automaton = &builder->automaton;
    ls_expression earlier = automaton->expressions[first];
    if (earlier.kind != LS_EXPRESSION_DIFFERENCE)
        return ls_make_difference(automaton, first, second);
    return ls_make_difference(automaton, earlier.left,
                              ls_make_choice(automaton, earlier.right, second));
}

bool ls_rule_matches_nothing(ls_grammar_builder *builder, ls_rule rule) {
    return !ls_is_live(&builder->automaton, rule);
}

bool ls_rule_matches(ls_grammar_builder *builder, ls_rule rule, ls_span text) {
    ls_byte_set alike = LS_ALL_BYTES;
    for (size_t i = 0; i < text.bytes && rule != LS_RULE_NOTHING;
         i++, builder->automaton.work_left--)
        rule = ls_derive(&builder->automaton, rule, (uint8_t)text.text[i], &alike);
    return builder->automaton.expressions[rule].nullable;
}
