/* Compiles and matches the patterns of a tokenizer.json. Its regular expressions are written for
 * Oniguruma, and are translated for PCRE2 from left to right: `rest` is the source that remains,
 * and `in_class` means inside [...]. Each translate_ function consumes one piece of syntax, or
 * returns false if that is not supported. "Recent" characters are those that Unicode 15 and 16
 * added, which PCRE2 may not know. */
#include "text/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <ctype.h>
#include <pcre2.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "text/tokenizer/recent.h"

enum { LAST_CHARACTER = 0x10ffff, BASE_MATCH_LIMIT = 10000000, MATCH_LIMIT_PER_BYTE = 64 };

struct ls_pattern {
    pcre2_code *code;
};

struct ls_matcher {
    pcre2_match_data *match_data;
    pcre2_match_context *limits;
};

/* The state of translating an Oniguruma expression for PCRE2. */
typedef struct {
    const char *rest; /* the source that is not translated yet */
    bool in_class;    /* inside [...] */
    ls_buffer output;
} translation;

static void emit(translation *state, const char *text) {
    ls_append(&state->output, ls_span_of(text));
}

/* Copies source to the output unchanged. Returns true, so that it can end a chain of checks. */
static bool copy_source(translation *state, size_t bytes) {
    ls_append(&state->output, (ls_span){state->rest, bytes});
    state->rest += bytes;
    return true;
}

static void emit_range(translation *state, int32_t first, int32_t last) {
    char text[32];
    snprintf(text, sizeof text, "\\x{%x}-\\x{%x}", first, last);
    emit(state, text);
}

/* Emits the set, or its complement, as ranges for use inside a character class. */
static void emit_set(translation *state, ls_character_set set, bool negated) {
    int32_t next = 0;
    for (const ls_code_range *range = set.ranges; range < set.ranges + set.count; range++) {
        emit_range(state, negated ? next : range->first, negated ? range->first - 1 : range->last);
        next = range->last + 1;
    }
    if (negated)
        emit_range(state, next, LAST_CHARACTER);
}

/* Emits a class for a Unicode general category such as "L" or "Lu", including the recent characters
 * that PCRE2 may not know. Returns false if that cannot be expressed. */
static bool emit_category(translation *state, ls_span name, bool negated) {
    if (negated && state->in_class)
        return false; /* PCRE2 cannot take the recent characters out of a class */
    if (!state->in_class)
        emit(state, negated ? "[^" : "[");
    emit(state, "\\p{");
    ls_append(&state->output, name);
    emit(state, "}");
    for (int i = 0; i < ls_recent_range_count; i++)
        if (ls_begins_with(ls_span_of(ls_recent_ranges[i].category), name))
            emit_range(state, ls_recent_ranges[i].range.first, ls_recent_ranges[i].range.last);
    emit(state, state->in_class ? "" : "]");
    return true;
}

/* Emits the translation of the backslash escape at `rest`. Returns the escape's length in the
 * source, or 0 if it is not supported. */
static size_t emit_escape(translation *state) {
    uint8_t letter = (uint8_t)state->rest[1];
    bool negated = isupper(letter);
    switch (tolower(letter)) {
    case 's':
        emit(state, state->in_class ? "" : "[");
        emit_set(state, ls_white_space, negated);
        emit(state, state->in_class ? "" : "]");
        return 2;
    case 'd':
        return emit_category(state, ls_span_of("Nd"), negated) ? 2 : 0;
    case 'p': { /* only categories: the two engines disagree on what script names cover */
        const char *name = state->rest + 3;
        if (state->rest[2] != '{' || !*name || !strchr("LMNPSZ", *name))
            return 0;
        size_t bytes = islower((uint8_t)name[1]) ? 2 : 1;
        if (name[bytes] != '}' || !emit_category(state, (ls_span){name, bytes}, negated))
            return 0;
        return strlen("\\p{}") + bytes;
    }
    default:
        if (!letter || !(strchr("fnrt ", letter) || ispunct(letter)))
            return 0;
        ls_append(&state->output, (ls_span){state->rest, 2});
        return 2;
    }
}

static bool translate_escape(translation *state) {
    size_t bytes = emit_escape(state);
    state->rest += bytes;
    return bytes > 0;
}

/* Copies the opening of a plain, non-capturing, case-insensitive, look-around or atomic group. Any
 * other "(?" or "(*" is rejected. */
static bool translate_group(translation *state) {
    static const char *const openings[] = {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"};
    for (int i = 0; i < LS_COUNT(openings); i++)
        if (strncmp(state->rest, openings[i], strlen(openings[i])) == 0)
            return copy_source(state, strlen(openings[i]));
    return state->rest[1] != '?' && state->rest[1] != '*' && copy_source(state, 1);
}

/* Accepts {n}, {n,} and {n,m}. Rejects {,n}, which only Oniguruma reads as a count, and a count
 * followed by + or ?, which Oniguruma may read as a second repetition. */
static bool translate_repeat_count(translation *state) {
    size_t bytes = 1 + strspn(state->rest + 1, "0123456789,");
    return isdigit((uint8_t)state->rest[1]) && state->rest[bytes] == '}' &&
           state->rest[bytes + 1] != '+' && state->rest[bytes + 1] != '?' &&
           copy_source(state, bytes + 1);
}

/* Translates the next piece of syntax. It rejects ^ and $, and a class that starts with ], since
 * the two engines may read those differently. */
static bool translate_next(translation *state) {
    char next = *state->rest;
    if (next == '\\')
        return translate_escape(state);
    if (state->in_class) { /* [ and && are rejected: Oniguruma nests and intersects classes */
        state->in_class = next != ']';
        return next != '[' && strncmp(state->rest, "&&", 2) != 0 && copy_source(state, 1);
    }
    switch (next) {
    case '[': {
        size_t bytes = state->rest[1] == '^' ? 2 : 1;
        state->in_class = true;
        return state->rest[bytes] != ']' && copy_source(state, bytes);
    }
    case '(':
        return translate_group(state);
    case '{':
        return translate_repeat_count(state);
    default:
        return next != '^' && next != '$' && copy_source(state, 1);
    }
}

static pcre2_code *compile_pcre2(ls_span source, uint32_t options, ls_error *error) {
    int problem;
    PCRE2_SIZE offset;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)source.text, source.bytes, PCRE2_UTF | options,
                                     &problem, &offset, NULL);
    if (!code) {
        PCRE2_UCHAR reason[128];
        pcre2_get_error_message(problem, reason, sizeof reason);
        ls_error_set(error, "bad pattern: %s", (const char *)reason);
    }
    return code;
}

static pcre2_code *translate_and_compile(ls_span source, ls_error *error) {
    char *terminated = ls_format("%.*s", (int)source.bytes, source.text);
    translation state = {.rest = terminated};
    emit(&state, "(*LF)"); /* make \n the only character that a dot does not match */
    while (*state.rest && translate_next(&state))
        ;
    pcre2_code *code = NULL;
    if (state.rest == terminated + source.bytes)
        code = compile_pcre2(ls_contents(&state.output), PCRE2_UCP | PCRE2_NO_AUTO_CAPTURE, error);
    else
        ls_error_set(error, "the regular expression's syntax at \"%.12s\" is not supported",
                     state.rest);
    free(state.output.text);
    free(terminated);
    return code;
}

ls_pattern *ls_pattern_create(ls_span source, bool literal, ls_error *error) {
    pcre2_code *code = literal ? compile_pcre2(source, PCRE2_LITERAL, error)
                               : translate_and_compile(source, error);
    if (!code)
        return NULL;
    uint32_t matches_empty;
    pcre2_pattern_info(code, PCRE2_INFO_MATCHEMPTY, &matches_empty);
    if (matches_empty) {
        ls_error_set(error, "a pattern that matches empty text is not supported");
        pcre2_code_free(code);
        return NULL;
    }
    pcre2_jit_compile(code, PCRE2_JIT_COMPLETE); /* without it, pcre2_match interprets */
    ls_pattern *pattern = ls_alloc(1, sizeof *pattern);
    pattern->code = code;
    return pattern;
}

void ls_pattern_destroy(ls_pattern *pattern) {
    if (pattern)
        pcre2_code_free(pattern->code);
    free(pattern);
}

ls_matcher *ls_matcher_create(size_t text_bytes) {
    ls_matcher *matcher = ls_alloc(1, sizeof *matcher);
    matcher->match_data = pcre2_match_data_create(1, NULL);
    matcher->limits = pcre2_match_context_create(NULL);
    /* The limit grows with the text, since even a sound pattern may backtrack over all of it. */
    pcre2_set_match_limit(
        matcher->limits,
        (uint32_t)LS_MIN(BASE_MATCH_LIMIT + MATCH_LIMIT_PER_BYTE * text_bytes, UINT32_MAX));
    return matcher;
}

void ls_matcher_destroy(ls_matcher *matcher) {
    pcre2_match_data_free(matcher->match_data);
    pcre2_match_context_free(matcher->limits);
    free(matcher);
}

bool ls_pattern_find(const ls_pattern *pattern, ls_matcher *matcher, ls_span text, size_t from,
                     ls_match *match, ls_error *error) {
    int status = pcre2_match(pattern->code, (PCRE2_SPTR)text.text, text.bytes, from,
                             PCRE2_NO_UTF_CHECK, matcher->match_data, matcher->limits);
    *match = (ls_match){text.bytes, text.bytes};
    if (status >= 0) {
        const PCRE2_SIZE *offsets = pcre2_get_ovector_pointer(matcher->match_data);
        *match = (ls_match){offsets[0], offsets[1]};
    } else if (status != PCRE2_ERROR_NOMATCH) {
        PCRE2_UCHAR reason[128];
        pcre2_get_error_message(status, reason, sizeof reason);
        return ls_fail(error, "the tokenizer's regular expression gave up on this text: %s",
                       (const char *)reason);
    }
    return true;
}
