/* A recursive-descent parser for regular expressions. The syntax is ECMA-262's with the u flag. It
 * also takes what Python and browsers allow where that cannot change the meaning of a valid
 * expression: any escaped punctuation, a lone brace, {,n}, \A, \Z, (?P<name>, (?i) and (?s). */
#include <ctype.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "text/grammar/grammar.h"
#include "text/grammar/regex/assertions.h"
#include "text/grammar/regex/classes.h"

enum {
    MAX_PATTERN_BYTES = 256 << 10,
    MAX_NESTING = 100,
    MAX_PARTS = 2000,        /* in the tree of the assertions */
    PROPERTY_STEPS = 200000, /* what listing a Unicode property counts for, in the builder's work */
    A_CLASS = -1,            /* in place of a character: an escape such as \d */
};

typedef struct {
    bool ignores_case, dot_matches_all;
} regex_flags;

typedef struct {
    ls_grammar_builder *builder;
    ls_span pattern;
    size_t offset;
    regex_flags flags;
    int nesting;
    bool has_empty_class; /* [] or [^] has been read */
    ls_regex_part *parts; /* [MAX_PARTS] */
    int part_count;
    bool failed;
    ls_error *error;
} regex_parser;

/* Records the first problem, and skips the rest of the pattern, which ends every loop. */
static void fail(regex_parser *parser, const char *problem) {
    if (!parser->failed)
        ls_error_set(parser->error, "%s, at byte %zu of the regular expression", problem,
                     parser->offset);
    parser->failed = true;
    parser->offset = parser->pattern.bytes;
}

static bool at_end(const regex_parser *parser) {
    return parser->offset == parser->pattern.bytes;
}

/* Returns the next byte, or 0 at the end. */
static int peek(const regex_parser *parser) {
    return at_end(parser) ? 0 : (uint8_t)parser->pattern.text[parser->offset];
}

static bool comes_next(const regex_parser *parser, const char *text) {
    return ls_begins_with(ls_slice(parser->pattern, parser->offset, parser->pattern.bytes),
                          ls_span_of(text));
}

static bool accept(regex_parser *parser, const char *text) {
    bool found = comes_next(parser, text);
    parser->offset += found ? strlen(text) : 0;
    return found;
}

static int32_t take_character(regex_parser *parser) {
    if (!at_end(parser))
        return ls_next_character(parser->pattern, &parser->offset);
    fail(parser, "the pattern ends too soon");
    return 0;
}

/* Returns the text up to `closer`, and moves past that. */
static ls_span take_until(regex_parser *parser, const char *closer) {
    size_t begin = parser->offset, end = begin;
    for (; !parser->failed && !accept(parser, closer); end = parser->offset)
        take_character(parser);
    return ls_slice(parser->pattern, begin, end);
}

/* Reads `count` hexadecimal digits, or any number of them in braces. */
static int32_t parse_code_point(regex_parser *parser, int count) {
    bool braced = accept(parser, "{");
    int32_t value = 0;
    int digits = 0;
    for (; isxdigit(peek(parser)) && (braced || digits < count) && value <= 0x10ffff; digits++) {
        int digit = tolower(take_character(parser));
        value = 16 * value + (isdigit(digit) ? digit - '0' : digit - 'a' + 10);
    }
    if (value <= 0x10ffff && (braced ? digits && accept(parser, "}") : digits == count))
        return value;
    fail(parser, "the escape is not a valid hexadecimal code point");
    return 0;
}

/* Reads what follows \u, and joins a surrogate pair. */
static int32_t parse_unicode_escape(regex_parser *parser) {
    int32_t high = parse_code_point(parser, 4);
    size_t after_high = parser->offset;
    if (high < 0xd800 || high > 0xdbff || !accept(parser, "\\u"))
        return high;
    int32_t low = parse_code_point(parser, 4);
    if (low >= 0xdc00 && low <= 0xdfff)
        return 0x10000 + ((high - 0xd800) << 10) + (low - 0xdc00);
    parser->offset = parser->failed ? parser->offset : after_high;
    return high;
}

/* Adds the class of \d, \s, \w or \p to `ranges`, or its complement if `letter` is a capital. */
static void parse_class_escape(regex_parser *parser, int letter, ls_ranges *ranges) {
    ls_ranges class = {0};
    if (tolower(letter) == 'p') {
        size_t begin = parser->offset;
        take_character(parser);
        ls_span name = ls_slice(parser->pattern, begin, parser->offset);
        if (ls_spans_equal(name, ls_span_of("{")))
            name = take_until(parser, "}");
        if (ls_grammar_builder_spend(parser->builder, PROPERTY_STEPS) &&
            !ls_ranges_add_property(&class, name))
            fail(parser, "the Unicode property is unknown");
    } else {
        ls_ranges_add_escape(&class, tolower(letter));
    }
    if (isupper(letter))
        ls_ranges_negate(&class);
    for (size_t i = 0; i < class.count; i++)
        ls_ranges_add(ranges, class.items[i].first, class.items[i].last);
    free(class.items);
}

/* Reads what follows a backslash. Returns the character, or adds a class and returns A_CLASS. */
static int32_t parse_escape(regex_parser *parser, ls_ranges *ranges) {
    static const char names[] = "abfnrtv", controls[] = "\a\b\f\n\r\t\v";
    int32_t letter = take_character(parser);
    if (letter >= 0x80 || !isalnum(letter))
        return letter;
    if (strchr("dDsSwWpP", letter)) {
        parse_class_escape(parser, letter, ranges);
        return A_CLASS;
    }
    if (strchr(names, letter))
        return controls[strchr(names, letter) - names];
    if (letter == 'x')
        return parse_code_point(parser, 2);
    if (letter == 'u')
        return parse_unicode_escape(parser);
    if (letter == 'U')
        return parse_code_point(parser, 8);
    if (letter == 'c' && isalpha(peek(parser)))
        return take_character(parser) % 32;
    if (letter != '0' || isdigit(peek(parser)))
        fail(parser, isdigit(letter) || letter == 'k'
                         ? "back-references and octal escapes are not supported"
                         : "the escape is unknown");
    return 0;
}

static int32_t parse_character(regex_parser *parser, ls_ranges *ranges) {
    return accept(parser, "\\") ? parse_escape(parser, ranges) : take_character(parser);
}

/* Reads the members of a class, after its [ or [^. A dash beside an escape like \w is a member. */
static void parse_class_members(regex_parser *parser, ls_ranges *ranges) {
    while (!parser->failed && !accept(parser, "]")) {
        if (comes_next(parser, "[:") &&
            memmem(parser->pattern.text + parser->offset,
                   LS_MIN(parser->pattern.bytes - parser->offset, sizeof "[:^xdigit:]"), ":]", 2))
            fail(parser, "POSIX classes such as [:alpha:] are not supported");
        int32_t first = parse_character(parser, ranges), last = first;
        if (first != A_CLASS && !comes_next(parser, "-]") && accept(parser, "-")) {
            last = parse_character(parser, ranges);
            if (last == A_CLASS) {
                ls_ranges_add(ranges, '-', '-');
                last = first;
            }
        }
        if (first > last)
            fail(parser, "the range is out of order");
        else if (first != A_CLASS)
            ls_ranges_add(ranges, first, last);
    }
}

/* Reads an atom that matches one character. */
static ls_rule parse_character_set(regex_parser *parser) {
    ls_ranges ranges = {0};
    bool negated = false;
    if (accept(parser, "[")) {
        negated = accept(parser, "^");
        parser->has_empty_class |= peek(parser) == ']';
        parse_class_members(parser, &ranges);
    } else if (peek(parser) == ']' && parser->has_empty_class) {
        /* Python reads [^]a] as one class, and browsers as any character and then "a]". */
        fail(parser, "a ] that begins a class is ambiguous; write it as \\]");
    } else if (accept(parser, ".")) {
        negated = true;
        if (!parser->flags.dot_matches_all) {
            ls_ranges_add(&ranges, '\n', '\n');
            ls_ranges_add(&ranges, '\r', '\r');
            ls_ranges_add(&ranges, 0x2028, 0x2029);
        }
    } else {
        int32_t character = parse_character(parser, &ranges);
        if (character != A_CLASS)
            ls_ranges_add(&ranges, character, character);
    }
    if (parser->flags.ignores_case && ls_grammar_builder_spend(parser->builder, 1))
        ls_grammar_builder_spend(parser->builder, (size_t)ls_ranges_add_other_cases(&ranges) / 4);
    if (negated)
        ls_ranges_negate(&ranges);
    ls_rule rule = ls_rule_characters(parser->builder, ranges.items, ranges.count);
    free(ranges.items);
    return rule;
}

static ls_regex_part plain(ls_rule rule) {
    return (ls_regex_part){.kind = LS_PART_RULE, .rule = rule};
}

static ls_regex_part make_tree(regex_parser *parser, ls_part_kind kind, ls_regex_part left,
                               ls_regex_part right) {
    if (parser->part_count + 2 > MAX_PARTS) {
        fail(parser, "there are too many anchors and lookaheads");
        return plain(LS_RULE_NOTHING);
    }
    ls_regex_part *operands = &parser->parts[parser->part_count];
    parser->part_count += 2;
    operands[0] = left;
    operands[1] = right;
    return (ls_regex_part){.kind = kind, .left = &operands[0], .right = &operands[1]};
}

static ls_regex_part parse_alternatives(regex_parser *parser);

/* Reads flags such as "i" or "-s", up to a colon or a parenthesis. */
static void parse_flags(regex_parser *parser) {
    for (bool on = true; !parser->failed && peek(parser) != ':' && peek(parser) != ')';)
        if (accept(parser, "-"))
            on = false;
        else if (accept(parser, "i"))
            parser->flags.ignores_case = on;
        else if (accept(parser, "s"))
            parser->flags.dot_matches_all = on;
        else
            fail(parser, "this kind of group or flag is not supported");
}

/* Reads what follows an opening parenthesis. */
static ls_regex_part parse_group(regex_parser *parser) {
    regex_flags outer_flags = parser->flags;
    ls_part_kind kind = LS_PART_RULE;
    if (accept(parser, "?=")) {
        kind = LS_PART_LOOKAHEAD;
    } else if (accept(parser, "?!")) {
        kind = LS_PART_NEGATIVE_LOOKAHEAD;
    } else if (comes_next(parser, "?<=") || comes_next(parser, "?<!")) {
        fail(parser, "lookbehind is not supported");
    } else if (accept(parser, "?<") || accept(parser, "?P<")) {
        take_until(parser, ">");
    } else if (accept(parser, "?")) {
        parse_flags(parser);
        if (accept(parser, ")")) /* the flags hold to the end of the enclosing group */
            return plain(LS_RULE_EMPTY);
        accept(parser, ":");
    }
    if (++parser->nesting > MAX_NESTING)
        fail(parser, "groups are nested more than 100 deep");
    ls_regex_part inner = parse_alternatives(parser);
    if (!accept(parser, ")"))
        fail(parser, "a group is not closed");
    parser->nesting--;
    parser->flags = outer_flags;
    return kind == LS_PART_RULE ? inner : make_tree(parser, kind, inner, plain(LS_RULE_NOTHING));
}

/* Reads a decimal count, or returns `fallback` if there is none. */
static int parse_count(regex_parser *parser, int fallback) {
    if (!isdigit(peek(parser)))
        return fallback;
    int64_t count = 0;
    while (isdigit(peek(parser))) {
        count = 10 * count + take_character(parser) - '0';
        count = LS_MIN(count, LS_UNBOUNDED);
    }
    return (int)count;
}

/* Reads a quantifier, if one comes next. A brace that begins none is an ordinary character. */
static bool parse_quantifier(regex_parser *parser, int *least, int *most) {
    size_t start = parser->offset;
    *least = peek(parser) == '+';
    *most = peek(parser) == '?' ? 1 : LS_UNBOUNDED;
    if (accept(parser, "*") || accept(parser, "+") || accept(parser, "?"))
        return true;
    if (!comes_next(parser, "{}") && !comes_next(parser, "{,}") && accept(parser, "{")) {
        *least = parse_count(parser, 0);
        *most = accept(parser, ",") ? parse_count(parser, LS_UNBOUNDED) : *least;
        if (accept(parser, "}"))
            return true;
    }
    parser->offset = start;
    return false;
}

static ls_regex_part parse_atom(regex_parser *parser) {
    int least, most;
    if (accept(parser, "("))
        return parse_group(parser);
    if (accept(parser, "^") || accept(parser, "\\A"))
        return (ls_regex_part){.kind = LS_PART_START};
    if (accept(parser, "$") || accept(parser, "\\Z") || accept(parser, "\\z"))
        return (ls_regex_part){.kind = LS_PART_END};
    if (comes_next(parser, "\\b") || comes_next(parser, "\\B"))
        fail(parser, "word boundaries (\\b and \\B) are not supported");
    if (parse_quantifier(parser, &least, &most))
        fail(parser, "a quantifier has nothing to repeat");
    return plain(parse_character_set(parser));
}

static ls_regex_part parse_quantified(regex_parser *parser) {
    ls_regex_part atom = parse_atom(parser);
    int least, most;
    if (!parse_quantifier(parser, &least, &most))
        return atom;
    if (least > most)
        fail(parser, "the counts are out of order");
    if (peek(parser) == '+')
        fail(parser, "possessive quantifiers are not supported");
    accept(parser, "?"); /* a lazy quantifier matches the same texts */
    if (atom.kind == LS_PART_RULE)
        return plain(ls_rule_repeat(parser->builder, atom.rule, least, most));
    if (most != 1)
        fail(parser, "an anchor or a lookahead inside a repetition is not supported");
    return least ? atom : make_tree(parser, LS_PART_CHOICE, atom, plain(LS_RULE_EMPTY));
}

static bool at_end_of_sequence(const regex_parser *parser) {
    return at_end(parser) || peek(parser) == '|' || peek(parser) == ')';
}

/* Collects the items of a sequence or a choice. Each run of plain rules becomes one rule. */
typedef struct {
    ls_part_kind kind;
    ls_rules run;
    ls_regex_part tree; /* the items before the run; a plain rule while there are none */
} part_list;

static ls_regex_part close_run(regex_parser *parser, part_list *list) {
    ls_regex_part run = plain((list->kind == LS_PART_SEQUENCE ? ls_rule_sequence : ls_rule_choice)(
        parser->builder, list->run.items, list->run.count));
    free(list->run.items);
    list->run = (ls_rules){0};
    return list->tree.kind == LS_PART_RULE ? run : make_tree(parser, list->kind, list->tree, run);
}

static void add_item(regex_parser *parser, part_list *list, ls_regex_part item) {
    if (item.kind == LS_PART_RULE)
        ls_rules_push(&list->run, item.rule);
    else
        list->tree = make_tree(parser, list->kind, close_run(parser, list), item);
}

static ls_regex_part parse_alternatives(regex_parser *parser) {
    part_list choice = {.kind = LS_PART_CHOICE};
    do {
        part_list sequence = {.kind = LS_PART_SEQUENCE};
        while (!at_end_of_sequence(parser))
            add_item(parser, &sequence, parse_quantified(parser));
        add_item(parser, &choice, close_run(parser, &sequence));
    } while (accept(parser, "|"));
    return close_run(parser, &choice);
}

bool ls_rule_regex(ls_grammar_builder *builder, ls_span pattern, ls_regex_mode mode, ls_rule *rule,
                   ls_error *error) {
    *rule = LS_RULE_NOTHING;
    if (pattern.bytes > MAX_PATTERN_BYTES)
        return ls_fail(error, "the regular expression is longer than %s",
                       ls_size(MAX_PATTERN_BYTES).text);
    if (ls_utf8_valid_bytes(pattern) < pattern.bytes)
        return ls_fail(error, "the regular expression is not valid UTF-8");
    regex_parser parser = {.builder = builder,
                           .pattern = pattern,
                           .error = error,
                           .parts = ls_resize(NULL, MAX_PARTS, sizeof *parser.parts)};
    ls_regex_part whole = parse_alternatives(&parser);
    if (!at_end(&parser))
        fail(&parser, "a parenthesis closes no group");
    if (!parser.failed)
        *rule = ls_resolve_assertions(builder, &whole, mode);
    free(parser.parts);
    return !parser.failed && ls_grammar_builder_check(builder, error);
}
