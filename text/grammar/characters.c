/* Turns sets of characters into rules over bytes: in UTF-8, and with the escapes of a JSON string.
 * Each is a positional notation, in which every byte is a digit of the code point. */
#include <stdlib.h>

#include "base/numbers.h"
#include "text/grammar/grammar.h"

/* One digit of a notation. Its value is written as `base` plus that value: as a byte, or as a
 * hexadecimal digit that follows the text `before`. */
typedef struct {
    int bits, base;
    const char *before; /* NULL for a byte */
} digit_place;

/* How the characters from `first` to `last` are written. The digits spell their distance from
 * `origin`. A place of no bits ends the list. */
typedef struct {
    int32_t first, last, origin;
    digit_place places[7];
} notation;

/* All characters: the code points but for the surrogates. */
static const ls_code_range scalar_values[] = {{0, 0xd7ff}, {0xe000, 0x10ffff}};

static const notation utf8[] = {
    {0, 0x7f, 0, {{7, 0, NULL}}},
    {0x80, 0x7ff, 0, {{5, 0xc0, NULL}, {6, 0x80, NULL}}},
    {0x800, 0xffff, 0, {{4, 0xe0, NULL}, {6, 0x80, NULL}, {6, 0x80, NULL}}},
    {0x10000, 0x10ffff, 0, {{3, 0xf0, NULL}, {6, 0x80, NULL}, {6, 0x80, NULL}, {6, 0x80, NULL}}},
};
/* What follows the first "\u" of an escape. The second one is a surrogate pair. */
static const notation hexadecimal[] = {
    {0, 0xffff, 0, {{4, 0, ""}, {4, 0, ""}, {4, 0, ""}, {4, 0, ""}}},
    {0x10000,
     0x10ffff,
     0x10000,
     {{2, 8, "d"}, {4, 0, ""}, {4, 0, ""}, {2, 12, "\\ud"}, {4, 0, ""}, {4, 0, ""}}},
};

/* Matches the byte, and also its capital if it is a hexadecimal letter. */
static void add_either_case(ls_byte_set *bytes, int byte) {
    ls_bytes_add(bytes, byte);
    if (byte >= 'a' && byte <= 'f')
        ls_bytes_add(bytes, byte - 'a' + 'A');
}

static void add_digit(ls_byte_set *bytes, const digit_place *place, int value) {
    if (place->before)
        add_either_case(bytes, "0123456789abcdef"[place->base + value]);
    else
        ls_bytes_add(bytes, place->base + value);
}

/* Returns the first of the set's ranges that ends at or after a character, or NULL. */
static const ls_code_range *range_from(ls_character_set set, int32_t character) {
    int low = 0, high = set.count;
    while (low < high) {
        int middle = (low + high) / 2;
        if (set.ranges[middle].last < character)
            low = middle + 1;
        else
            high = middle;
    }
    return low < set.count ? &set.ranges[low] : NULL;
}

/* Matches the digits from `place` on, of the set's characters in the block that begins at `start`.
 * Digits that leave the same choice for the rest share one alternative. */
static ls_rule spell_digits(ls_grammar_builder *builder, ls_character_set set, const notation *form,
                            const digit_place *place, int32_t start) {
    if (!place->bits)
        return LS_RULE_EMPTY;
    int32_t step = 1;
    for (const digit_place *lower = place + 1; lower->bits; lower++)
        step <<= lower->bits;
    ls_rule rests[128], after_full_block = LS_RULE_NOTHING;
    ls_byte_set digits[128];
    int count = 0;
    ls_grammar_builder_spend(builder, (1U << place->bits) / 4);
    for (int value = 0; value < 1 << place->bits && !ls_out_of_work(&builder->automaton); value++) {
        int32_t block = start + value * step;
        int32_t first = LS_MAX(block, form->first), last = LS_MIN(block + step - 1, form->last);
        const ls_code_range *range = range_from(set, first);
        if (first > last || !range || range->first > last)
            continue;
        bool is_full = LS_MIN(range->last, last) - LS_MAX(range->first, first) + 1 == step;
        ls_rule rest = is_full && after_full_block != LS_RULE_NOTHING
                           ? after_full_block
                           : spell_digits(builder, set, form, place + 1, block);
        after_full_block = is_full ? rest : after_full_block;
        int index = 0;
        while (index < count && rests[index] != rest)
            index++;
        if (index == count) {
            rests[count] = rest;
            digits[count++] = (ls_byte_set){0};
        }
        add_digit(&digits[index], place, value);
    }
    for (int i = 0; i < count; i++)
        rests[i] = LS_SEQUENCE(builder, ls_rule_byte(builder, digits[i]), rests[i]);
    ls_rule rule = ls_rule_choice(builder, rests, (size_t)count);
    for (size_t i = place->before ? strlen(place->before) : 0; i--;) {
        ls_byte_set bytes = {0};
        add_either_case(&bytes, place->before[i]);
        rule = LS_SEQUENCE(builder, ls_rule_byte(builder, bytes), rule);
    }
    return rule;
}

static ls_rule spell(ls_grammar_builder *builder, ls_character_set set, const notation *forms,
                     int count) {
    ls_rule rule = LS_RULE_NOTHING;
    for (const notation *form = forms; form < forms + count; form++) {
        const ls_code_range *range = range_from(set, form->first);
        if (range && range->first <= form->last)
            rule = LS_CHOICE(builder, rule,
                             spell_digits(builder, set, form, form->places, form->origin));
    }
    return rule;
}

static int compare_ranges(const void *a, const void *b) {
    return ((const ls_code_range *)a)->first - ((const ls_code_range *)b)->first;
}

size_t ls_join_ranges(ls_code_range *ranges, size_t count) {
    if (count > 1)
        qsort(ranges, count, sizeof *ranges, compare_ranges);
    size_t kept = 0;
    for (size_t i = 0; i < count; i++)
        if (kept && ranges[i].first <= ranges[kept - 1].last + 1)
            ranges[kept - 1].last = LS_MAX(ranges[kept - 1].last, ranges[i].last);
        else
            ranges[kept++] = ranges[i];
    return kept;
}

/* Returns the characters of the ranges that are also in `bounds`. The caller frees its ranges. */
static ls_known_set clip(const ls_code_range *ranges, size_t count, const ls_code_range *bounds,
                         int bound_count) {
    ls_code_range *clipped = ls_alloc(count * (size_t)bound_count, sizeof *clipped), *end = clipped;
    for (size_t i = 0; i < count; i++)
        for (int j = 0; j < bound_count; j++) {
            ls_code_range both = {LS_MAX(ranges[i].first, bounds[j].first),
                                  LS_MIN(ranges[i].last, bounds[j].last)};
            if (both.first <= both.last)
                *end++ = both;
        }
    return (ls_known_set){.ranges = clipped,
                          .count = (int)ls_join_ranges(clipped, (size_t)(end - clipped))};
}

/* Matches one character, without a record of its set. */
static ls_rule single_character(ls_grammar_builder *builder, int32_t character) {
    ls_buffer text = {0};
    ls_append_character(&text, character);
    ls_rule spelling = LS_RULE_EMPTY;
    while (text.bytes) {
        ls_byte_set byte = {0};
        ls_bytes_add(&byte, (uint8_t)text.text[--text.bytes]);
        spelling = LS_SEQUENCE(builder, ls_rule_byte(builder, byte), spelling);
    }
    free(text.text);
    return ls_make_character(&builder->automaton, spelling, ~character, 0);
}

static void mark_any_character(ls_grammar_builder *builder, ls_rule rule) {
    if (rule != LS_RULE_NOTHING)
        builder->automaton.expressions[rule].is_any_character = true;
}

ls_rule ls_rule_characters(ls_grammar_builder *builder, const ls_code_range *ranges, size_t count) {
    if (!ls_grammar_builder_spend(builder, count))
        return LS_RULE_NOTHING;
    ls_known_set new = clip(ranges, count, scalar_values, LS_COUNT(scalar_values));
    if (new.count == 1 && new.ranges->first == new.ranges->last) {
        ls_rule rule = single_character(builder, new.ranges->first);
        free(new.ranges);
        return rule;
    }
    ls_grammar_builder_spend(builder, builder->set_count / 8);
    for (const ls_known_set *known = builder->sets;
         known && known < builder->sets + builder->set_count; known++)
        if (known->count == new.count &&
            memcmp(known->ranges, new.ranges, (size_t) new.count * sizeof *new.ranges) == 0) {
            free(new.ranges);
            return known->rule;
        }
    ls_character_set set = {new.ranges, new.count};
    new.rule = ls_make_character(&builder->automaton, spell(builder, set, utf8, LS_COUNT(utf8)),
                                 (int)builder->set_count, ls_classes_within(set));
    if (new.count == LS_COUNT(scalar_values) &&
        memcmp(new.ranges, scalar_values, sizeof scalar_values) == 0)
        mark_any_character(builder, new.rule);
    builder->sets =
        ls_reserve(builder->sets, &builder->set_capacity, builder->set_count + 1, sizeof new);
    builder->sets[builder->set_count++] = new;
    return new.rule;
}

/* Matches one of the set's characters in a JSON string. Printable ASCII may be written by its
 * number only with `numbers_all`. */
static ls_rule escape_set(ls_grammar_builder *builder, ls_character_set set, bool numbers_all) {
    const ls_code_range numbered[] = {{0, numbers_all ? 0x7e : 0x1f}, {0x7f, 0x10ffff}};
    static const ls_code_range unescaped[] = {{' ', '!'}, {'#', '['}, {']', 0x10ffff}};
    static const char named[] = "\"\\/\b\f\n\r\t", names[] = "\"\\/bfnrt";
    ls_byte_set letters = {0};
    for (int i = 0; named[i]; i++)
        if (ls_character_set_contains(set, named[i]))
            ls_bytes_add(&letters, names[i]);
    ls_known_set plain = clip(set.ranges, (size_t)set.count, unescaped, LS_COUNT(unescaped));
    ls_known_set coded = clip(set.ranges, (size_t)set.count, numbered, LS_COUNT(numbered));
    ls_rule digits = spell(builder, (ls_character_set){coded.ranges, coded.count}, hexadecimal,
                           LS_COUNT(hexadecimal));
    ls_rule escape = LS_CHOICE(builder, ls_rule_byte(builder, letters),
                               LS_SEQUENCE(builder, ls_rule_string(builder, "u"), digits));
    ls_rule rule =
        LS_CHOICE(builder, ls_rule_characters(builder, plain.ranges, (size_t)plain.count),
                  LS_SEQUENCE(builder, ls_rule_string(builder, "\\"), escape));
    free(plain.ranges);
    free(coded.ranges);
    return ls_make_character(&builder->automaton, rule, LS_ESCAPED_SET,
                             builder->automaton.expressions[rule].classes);
}

/* Returns the escaped form of a byte of ASCII text, or of a character. */
static ls_rule escape_leaf(ls_grammar_builder *builder, ls_rule rule) {
    const ls_expression *leaf = &builder->automaton.expressions[rule];
    int32_t character =
        leaf->kind == LS_EXPRESSION_BYTE ? ls_bytes_lowest(leaf->first) : ~leaf->label;
    if (character >= ' ' && character < 0x7f && !strchr("\"\\/", character))
        return rule;
    ls_character_set set = {&(ls_code_range){character, character}, 1};
    if (character < 0)
        set =
            (ls_character_set){builder->sets[leaf->label].ranges, builder->sets[leaf->label].count};
    bool is_any_character = leaf->is_any_character;
    ls_rule escaped = escape_set(builder, set, false);
    if (is_any_character)
        mark_any_character(builder, escaped);
    return escaped;
}

/* Returns the escaped form of a rule, given those of its operands. Every character has the same
 * spellings wherever it occurs, so escaping commutes with intersection and difference. */
static ls_rule escape_operator(ls_automaton *automaton, ls_expression expression, ls_rule left,
                               ls_rule right) {
    switch (expression.kind) {
    case LS_EXPRESSION_SEQUENCE:
        return ls_make_sequence(automaton, left, right);
    case LS_EXPRESSION_CHOICE:
        return ls_make_choice(automaton, left, right);
    case LS_EXPRESSION_REPEAT:
        return ls_make_repeat(automaton, left, expression.least, expression.most);
    case LS_EXPRESSION_INTERSECTION:
        return ls_make_intersection(automaton, left, right);
    default:
        return ls_make_difference(automaton, left, right);
    }
}

/* Returns the escaped form of a rule that limits only the length. It has every escape, since some
 * models have learnt to write an apostrophe or an angle bracket by its number. */
static ls_rule escape_any_text(ls_grammar_builder *builder, ls_expression repeat) {
    if (builder->any_escaped_character == LS_RULE_NOTHING) {
        builder->any_escaped_character =
            escape_set(builder, (ls_character_set){scalar_values, LS_COUNT(scalar_values)}, true);
        mark_any_character(builder, builder->any_escaped_character);
    }
    return ls_rule_repeat(builder, builder->any_escaped_character, repeat.least, repeat.most);
}

ls_rule ls_rule_json_escaped(ls_grammar_builder *builder, ls_rule rule) {
    ls_automaton *automaton = &builder->automaton;
    if (ls_limits_only_length(automaton, rule))
        return escape_any_text(builder, automaton->expressions[rule]);
    while (builder->escaped.count < automaton->count)
        ls_rules_push(&builder->escaped, 0);
    ls_rule *escaped = builder->escaped.items;
    escaped[LS_RULE_NOTHING] = 1 + LS_RULE_NOTHING;
    escaped[LS_RULE_EMPTY] = 1 + LS_RULE_EMPTY;
    /* A post-order traversal with its own stack, since a long text is a long chain. */
    ls_rules stack = {0};
    ls_rules_push(&stack, rule);
    while (stack.count) {
        ls_rule top = stack.items[stack.count - 1];
        ls_expression expression = automaton->expressions[top];
        if (escaped[top])
            stack.count--;
        else if (expression.kind == LS_EXPRESSION_REFERENCE ||
                 (expression.kind == LS_EXPRESSION_CHARACTER && expression.label == LS_ESCAPED_SET))
            escaped[top] =
                1 +
                ls_refuse_rule(builder, "a recursive or escaped rule cannot be escaped for JSON");
        else if (expression.kind == LS_EXPRESSION_BYTE ||
                 expression.kind == LS_EXPRESSION_CHARACTER)
            escaped[top] = 1 + escape_leaf(builder, top);
        else if (!escaped[expression.left] || !escaped[expression.right])
            ls_rules_push(&stack, escaped[expression.left] ? expression.right : expression.left);
        else
            escaped[top] = 1 + escape_operator(automaton, expression, escaped[expression.left] - 1,
                                               escaped[expression.right] - 1);
    }
    free(stack.items);
    return escaped[rule] - 1;
}
