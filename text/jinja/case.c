/* Case conversion as Python does it, including the Unicode rules that change a string's length or
 * depend on neighbouring characters.
 *
 * `run` is the context of one rendering: ls_raise ends it with an error, and ls_charge_* count work
 * against its step limit. What is written between ls_begin_string and ls_end_string becomes a
 * string instead of output. Text is "tainted" if it came from the request, so that it may not
 * become a control token. */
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
    STEPS_PER_BYTE = 4
};

/* Characters that Unicode counts as lower or upper case, although neither their category nor a case
 * mapping shows it. */
static const ls_code_range other_lower[] = {
    {0xaa, 0xaa},     {0xba, 0xba},     {0x2b0, 0x2b8},     {0x2c0, 0x2c1},    {0x2e0, 0x2e4},
    {0x37a, 0x37a},   {0x1d2c, 0x1d6a}, {0x1d78, 0x1d78},   {0x1d9b, 0x1dbf},  {0x2071, 0x2071},
    {0x207f, 0x207f}, {0x2090, 0x209c}, {0x2c7c, 0x2c7d},   {0xa69c, 0xa69d},  {0xa770, 0xa770},
    {0xa7f8, 0xa7f9}, {0xab5c, 0xab5f}, {0x10780, 0x10780}, {0x10783, 0x107ba}};
static const ls_code_range other_upper[] = {
    {0x1f130, 0x1f149}, {0x1f150, 0x1f169}, {0x1f170, 0x1f189}};

static bool is_lower(int32_t character) {
    return utf8proc_category(character) == UTF8PROC_CATEGORY_LL ||
           (utf8proc_tolower(character) == character && utf8proc_toupper(character) != character) ||
           ls_character_set_contains((ls_character_set){other_lower, LS_COUNT(other_lower)},
                                     character);
}

static bool is_upper(int32_t character) {
    utf8proc_category_t category = utf8proc_category(character);
    return category == UTF8PROC_CATEGORY_LU ||
           (category != UTF8PROC_CATEGORY_LT && utf8proc_tolower(character) != character) ||
           ls_character_set_contains((ls_character_set){other_upper, LS_COUNT(other_upper)},
                                     character);
}

/* Returns whether the character is lower, upper or title (category Lt) case. */
static bool is_cased(int32_t character) {
    return is_lower(character) || is_upper(character) ||
           utf8proc_category(character) == UTF8PROC_CATEGORY_LT;
}

/* Approximates Unicode's Case_Ignorable property: marks, modifiers and punctuation that may occur
 * inside a word. */
static bool is_case_ignorable(int32_t character) {
    utf8proc_category_t category = utf8proc_category(character);
    return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_ME ||
           category == UTF8PROC_CATEGORY_CF || category == UTF8PROC_CATEGORY_LM ||
           category == UTF8PROC_CATEGORY_SK || character == '\'' || character == '.' ||
           character == ':' || character == 0xb7 || character == 0x2018 || character == 0x2019;
}

/* Returns whether the nearest character before (or after) `offset` that is not case-ignorable is a
 * cased letter. */
static bool has_cased_neighbour(ls_span text, size_t offset, bool before) {
    while (before ? offset > 0 : offset < text.bytes) {
        int32_t character =
            before ? ls_previous_character(text, &offset) : ls_next_character(text, &offset);
        if (!is_case_ignorable(character))
            return is_cased(character);
    }
    return false;
}

/* Writes the lower case of `character`, which is at bytes [begin, end) of `string`. The rest of the
 * string decides whether a sigma is word-final. */
static void write_lower(ls_run *run, ls_value string, size_t begin, size_t end, int32_t character) {
    ls_span text = ls_bytes_of(string);
    bool tainted = ls_is_tainted_at(string, begin);
    bool final = character == CAPITAL_SIGMA && has_cased_neighbour(text, begin, /*before=*/true) &&
                 !has_cased_neighbour(text, end, /*before=*/false);
    ls_write_character(run, final ? FINAL_SIGMA : utf8proc_tolower(character), tainted);
    if (character == DOTTED_CAPITAL_I)
        ls_write_character(run, DOT_ABOVE, tainted);
}

/* Writes the upper case of `character`, or its title case if `title`. Some letters, such as ß and
 * the ligatures, become several; case folding, which expands the same letters, supplies them. */
static void write_upper(ls_run *run, int32_t character, bool title, bool tainted) {
    int32_t parts[4];
    utf8proc_ssize_t count =
        is_upper(character) ? 1
                            : utf8proc_decompose_char(character, parts, 4, UTF8PROC_CASEFOLD, NULL);
    /* Whether the title case is one character even if the upper case is several. */
    bool has_own_title =
        character != SHARP_S && (utf8proc_totitle(character) != character || !is_lower(character));
    if (count <= 1 || (title && has_own_title)) {
        ls_write_character(run, title ? utf8proc_totitle(character) : utf8proc_toupper(character),
                           tainted);
        return;
    }
    /* In title case only the first letter is capital, and an iota becomes a subscript again. */
    for (int i = 0; i < count; i++) {
        bool stays_lower = title && i > 0 && is_cased(parts[0]);
        int32_t part = parts[i];
        if (!stays_lower)
            part = utf8proc_toupper(part);
        else if (part == IOTA)
            part = IOTA_BELOW;
        ls_write_character(run, part, tainted);
    }
}

/* Returns whether Jinja's `title` filter starts a new word after this character. */
static bool separates_words(int32_t character) {
    return ls_is_python_space(character) || character == '-' || character == '(' ||
           character == '{' || character == '[' || character == '<';
}

ls_value ls_change_case(ls_run *run, ls_value string, ls_case wanted) {
    ls_charge_steps(run, (size_t)string.count * STEPS_PER_BYTE);
    /* The final-sigma rule looks back no further than `context_start`. */
    size_t string_start = ls_begin_string(run), context_start = 0;
    bool next_is_upper = wanted != LS_LOWER;
    for (size_t begin = 0, end = 0; begin < string.count; begin = end) {
        int32_t character = ls_next_character(ls_bytes_of(string), &end);
        if (next_is_upper)
            write_upper(run, character, wanted == LS_CAPITALIZED || wanted == LS_TITLE,
                        ls_is_tainted_at(string, begin));
        else
            write_lower(run, ls_substring(string, context_start, string.count),
                        begin - context_start, end - context_start, character);
        if (next_is_upper && wanted == LS_TITLE_WORDS)
            context_start = end; /* Jinja lower-cases the rest of a word without its first letter */
        next_is_upper = wanted == LS_UPPER || (wanted == LS_TITLE && !is_cased(character)) ||
                        (wanted == LS_TITLE_WORDS && separates_words(character));
    }
    return ls_end_string(run, string_start);
}

bool ls_has_case(ls_run *run, ls_value string, ls_case wanted) {
    ls_charge_steps(run, (size_t)string.count * STEPS_PER_BYTE);
    bool found = false;
    for (size_t offset = 0; offset < string.count;) {
        int32_t character = ls_next_character(ls_bytes_of(string), &offset);
        if (wanted == LS_LOWER ? is_lower(character) : is_upper(character))
            found = true;
        else if (is_cased(character))
            return false;
    }
    return found;
}
