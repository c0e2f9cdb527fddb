#include "text/grammar/regex/classes.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "base/numbers.h"
#include "text/grammar/grammar.h"

enum { LAST_CHARACTER = 0x10ffff, LAST_CASED_LETTER = 0x1e943 };

void ls_ranges_add(ls_ranges *ranges, int32_t first, int32_t last) {
    ranges->items =
        ls_reserve(ranges->items, &ranges->capacity, ranges->count + 1, sizeof *ranges->items);
    ranges->items[ranges->count++] = (ls_code_range){first, last};
}

void ls_ranges_negate(ls_ranges *ranges) {
    ls_ranges gaps = {0};
    int32_t next = 0;
    ranges->count = ls_join_ranges(ranges->items, ranges->count);
    for (size_t i = 0; i < ranges->count; next = ranges->items[i++].last + 1)
        if (next < ranges->items[i].first)
            ls_ranges_add(&gaps, next, ranges->items[i].first - 1);
    if (next <= LAST_CHARACTER)
        ls_ranges_add(&gaps, next, LAST_CHARACTER);
    free(ranges->items);
    *ranges = gaps;
}

int ls_ranges_add_other_cases(ls_ranges *ranges) {
    int looked_at = 0;
    ranges->count = ls_join_ranges(ranges->items, ranges->count);
    for (size_t i = 0, count = ranges->count; i < count; i++) {
        ls_code_range range = ranges->items[i];
        for (int32_t letter = range.first; letter <= LS_MIN(range.last, LAST_CASED_LETTER);
             letter++, looked_at++) {
            int32_t cases[] = {utf8proc_tolower(letter), utf8proc_toupper(letter)};
            /* A few letters, such as the dotless i, have a case in ASCII, which does not count. */
            for (int j = 0; j < LS_COUNT(cases); j++)
                if (cases[j] != letter && (cases[j] < 0x80) == (letter < 0x80))
                    ls_ranges_add(ranges, cases[j], cases[j]);
        }
    }
    return looked_at;
}

void ls_ranges_add_escape(ls_ranges *ranges, int letter) {
    if (letter == 's') {
        /* ECMA-262 differs from Unicode's White_Space in two characters. */
        for (int i = 0; i < ls_white_space.count; i++)
            if (ls_white_space.ranges[i].first != 0x85)
                ls_ranges_add(ranges, ls_white_space.ranges[i].first,
                              ls_white_space.ranges[i].last);
        ls_ranges_add(ranges, 0xfeff, 0xfeff);
        return;
    }
    ls_ranges_add(ranges, '0', '9');
    if (letter == 'w') {
        ls_ranges_add(ranges, 'A', 'Z');
        ls_ranges_add(ranges, '_', '_');
        ls_ranges_add(ranges, 'a', 'z');
    }
}

/* Returns PCRE2's name for a property. It knows the general categories only by their short names.
 */
static ls_span pcre2_name(ls_span name) {
    static const char *const prefixes[] = {"General_Category=", "gc="};
    static const char *const categories[][2] = {{"Letter", "L"},
                                                {"Uppercase_Letter", "Lu"},
                                                {"Lowercase_Letter", "Ll"},
                                                {"Titlecase_Letter", "Lt"},
                                                {"Modifier_Letter", "Lm"},
                                                {"Other_Letter", "Lo"},
                                                {"Mark", "M"},
                                                {"Nonspacing_Mark", "Mn"},
                                                {"Number", "N"},
                                                {"Decimal_Number", "Nd"},
                                                {"digit", "Nd"},
                                                {"Punctuation", "P"},
                                                {"punct", "P"},
                                                {"Symbol", "S"},
                                                {"Currency_Symbol", "Sc"},
                                                {"Math_Symbol", "Sm"},
                                                {"Separator", "Z"},
                                                {"Space_Separator", "Zs"},
                                                {"Other", "C"},
                                                {"Control", "Cc"}};
    for (int i = 0; i < LS_COUNT(prefixes); i++)
        if (ls_begins_with(name, ls_span_of(prefixes[i])))
            name = ls_slice(name, strlen(prefixes[i]), name.bytes);
    for (int i = 0; i < LS_COUNT(categories); i++)
        if (ls_spans_equal(name, ls_span_of(categories[i][0])))
            return ls_span_of(categories[i][1]);
    return name;
}

/* Adds the runs that `code` matches in a text of all the characters from `first` to `last`. */
static void add_matching_runs(ls_ranges *ranges, const pcre2_code *code, int32_t first,
                              int32_t last) {
    ls_buffer text = {0};
    for (int32_t character = first; character <= last; character++)
        ls_append_character(&text, character);
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    for (size_t end = 0; pcre2_match(code, (PCRE2_SPTR)text.text, text.bytes, end,
                                     PCRE2_NO_UTF_CHECK, match, NULL) >= 0;) {
        size_t begin = pcre2_get_ovector_pointer(match)[0],
               before_end = end = pcre2_get_ovector_pointer(match)[1];
        int32_t run_first = ls_next_character(ls_contents(&text), &begin);
        ls_ranges_add(ranges, run_first, ls_previous_character(ls_contents(&text), &before_end));
    }
    pcre2_match_data_free(match);
    free(text.text);
}

/* PCRE2 has Unicode's tables, but no call that lists a property's characters. */
bool ls_ranges_add_property(ls_ranges *ranges, ls_span name) {
    name = pcre2_name(name);
    char *pattern = ls_format("\\p{%.*s}++", (int)name.bytes, name.text);
    int problem;
    PCRE2_SIZE offset;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_UTF,
                                     &problem, &offset, NULL);
    free(pattern);
    if (!code)
        return false;
    pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
    add_matching_runs(ranges, code, 0, 0xd7ff);
    add_matching_runs(ranges, code, 0xe000, LAST_CHARACTER);
    pcre2_code_free(code);
    return true;
}
