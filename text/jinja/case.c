/* Upper and lower case, with the rules that change a text's length or depend on the neighbours. */
#include <utf8proc.h>

#include "base/numbers.h"
#include "text/jinja/text.h"

enum {
    SHARP_S = 0xdf,
    DOTTED_CAPITAL_I = 0x130,
    DOT_ABOVE = 0x307,
    IOTA_BELOW = 0x345,
    IOTA = 0x3b9,
    CAPITAL_SIGMA = 0x3a3,
    FINAL_SIGMA = 0x3c2,
    STEPS_A_BYTE = 4
};

/* Characters that have a case, though they are no such letter and have no counterpart. */
static const ls_code_range other_lower[] = {
    {0xaa, 0xaa},     {0xba, 0xba},     {0x2b0, 0x2b8},     {0x2c0, 0x2c1},    {0x2e0, 0x2e4},
    {0x37a, 0x37a},   {0x1d2c, 0x1d6a}, {0x1d78, 0x1d78},   {0x1d9b, 0x1dbf},  {0x2071, 0x2071},
    {0x207f, 0x207f}, {0x2090, 0x209c}, {0x2c7c, 0x2c7d},   {0xa69c, 0xa69d},  {0xa770, 0xa770},
    {0xa7f8, 0xa7f9}, {0xab5c, 0xab5f}, {0x10780, 0x10780}, {0x10783, 0x107ba}};
static const ls_code_range other_upper[] = {
    {0x1f130, 0x1f149}, {0x1f150, 0x1f169}, {0x1f170, 0x1f189}};

static bool is_lower(int32_t c) {
    return utf8proc_category(c) == UTF8PROC_CATEGORY_LL ||
           (utf8proc_tolower(c) == c && utf8proc_toupper(c) != c) ||
           ls_set_has((ls_character_set){other_lower, LS_COUNT(other_lower)}, c);
}

static bool is_upper(int32_t c) {
    utf8proc_category_t category = utf8proc_category(c);
    return category == UTF8PROC_CATEGORY_LU ||
           (category != UTF8PROC_CATEGORY_LT && utf8proc_tolower(c) != c) ||
           ls_set_has((ls_character_set){other_upper, LS_COUNT(other_upper)}, c);
}

static bool is_cased(int32_t c) {
    return is_lower(c) || is_upper(c) || utf8proc_category(c) == UTF8PROC_CATEGORY_LT;
}

static bool is_case_ignorable(int32_t c) {
    utf8proc_category_t category = utf8proc_category(c);
    return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_ME ||
           category == UTF8PROC_CATEGORY_CF || category == UTF8PROC_CATEGORY_LM ||
           category == UTF8PROC_CATEGORY_SK || c == '\'' || c == '.' || c == ':' || c == 0xb7 ||
           c == 0x2018 || c == 0x2019;
}

static bool has_cased_neighbour(ls_span text, size_t offset, bool before) {
    while (before ? offset > 0 : offset < text.bytes) {
        int32_t c =
            before ? ls_previous_character(text, &offset) : ls_next_character(text, &offset);
        if (!is_case_ignorable(c))
            return is_cased(c);
    }
    return false;
}

static void write_lower(ls_run *r, ls_value string, size_t begin, size_t end, int32_t c) {
    ls_span text = ls_bytes_of(string);
    bool typed = ls_typed_at(string, begin);
    bool final = c == CAPITAL_SIGMA && has_cased_neighbour(text, begin, true) &&
                 !has_cased_neighbour(text, end, false);
    ls_write_character(r, final ? FINAL_SIGMA : utf8proc_tolower(c), typed);
    if (c == DOTTED_CAPITAL_I)
        ls_write_character(r, DOT_ABOVE, typed);
}

/* A letter whose capital is several letters, as with the ligatures, is also folded to several. */
static void write_capital(ls_run *r, int32_t c, bool title, bool typed) {
    int32_t parts[4];
    utf8proc_ssize_t count =
        is_upper(c) ? 1 : utf8proc_decompose_char(c, parts, 4, UTF8PROC_CASEFOLD, NULL);
    bool has_own_title = c != SHARP_S && (utf8proc_totitle(c) != c || !is_lower(c));
    if (count <= 1 || (title && has_own_title)) {
        ls_write_character(r, title ? utf8proc_totitle(c) : utf8proc_toupper(c), typed);
        return;
    }
    for (int i = 0; i < count; i++) {
        bool stays_small = title && i && is_cased(parts[0]);
        ls_write_character(r,
                           !stays_small       ? utf8proc_toupper(parts[i])
                           : parts[i] == IOTA ? IOTA_BELOW
                                              : parts[i],
                           typed);
    }
}

static bool separates_words(int32_t c) {
    return ls_is_blank(c) || c == '-' || c == '(' || c == '{' || c == '[' || c == '<';
}

ls_value ls_change_case(ls_run *r, ls_value string, ls_case wanted) {
    ls_spend(r, (size_t)string.count * STEPS_A_BYTE);
    size_t position = ls_written(r), word = 0;
    bool capital = wanted != LS_LOWER;
    for (size_t begin = 0, end = 0; begin < string.count; begin = end) {
        int32_t c = ls_next_character(ls_bytes_of(string), &end);
        if (capital)
            write_capital(r, c, wanted == LS_CAPITALIZED || wanted == LS_TITLE,
                          ls_typed_at(string, begin));
        else
            write_lower(r, ls_substring(string, word, string.count), begin - word, end - word, c);
        if (capital && wanted == LS_TITLE_WORDS)
            word = end; /* Jinja lowers the rest of a word by itself */
        capital = wanted == LS_UPPER || (wanted == LS_TITLE && !is_cased(c)) ||
                  (wanted == LS_TITLE_WORDS && separates_words(c));
    }
    return ls_take_written(r, position);
}

bool ls_has_case(ls_run *r, ls_value string, ls_case wanted) {
    ls_spend(r, (size_t)string.count * STEPS_A_BYTE);
    bool found = false;
    for (size_t offset = 0; offset < string.count;) {
        int32_t c = ls_next_character(ls_bytes_of(string), &offset);
        if (wanted == LS_LOWER ? is_lower(c) : is_upper(c))
            found = true;
        else if (is_cased(c))
            return false;
    }
    return found;
}
