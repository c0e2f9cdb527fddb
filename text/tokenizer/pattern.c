#include "text/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <ctype.h>
#include <pcre2.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "text/tokenizer/recent.h"

enum { LAST_CHARACTER = 0x10ffff, BASE_STEPS = 10000000, STEPS_PER_BYTE = 64 };

struct ls_pattern {
    pcre2_code *code;
};

struct ls_matcher {
    pcre2_match_data *found;
    pcre2_match_context *limits;
};

/* Each function that takes one moves past the syntax at `rest`, or returns false to refuse it. */
typedef struct {
    const char *rest;
    bool in_class;
    ls_buffer output;
} translation;

static void emit(translation *t, const char *text) {
    ls_append(&t->output, ls_span_of(text));
}

static bool copy(translation *t, size_t bytes) {
    ls_append(&t->output, (ls_span){t->rest, bytes});
    t->rest += bytes;
    return true;
}

static void emit_range(translation *t, int32_t first, int32_t last) {
    char text[32];
    snprintf(text, sizeof text, "\\x{%x}-\\x{%x}", first, last);
    emit(t, text);
}

static void emit_set(translation *t, ls_character_set set, bool negated) {
    int32_t next = 0;
    for (const ls_code_range *range = set.ranges; range < set.ranges + set.count; range++) {
        emit_range(t, negated ? next : range->first, negated ? range->first - 1 : range->last);
        next = range->last + 1;
    }
    if (negated)
        emit_range(t, next, LAST_CHARACTER);
}

/* `name` is a general category, as "L" or "Lu". */
static bool emit_category(translation *t, ls_span name, bool negated) {
    if (negated && t->in_class)
        return false; /* PCRE2 cannot take the recent characters out of a class */
    emit(t, t->in_class ? "\\p{" : negated ? "[^\\p{" : "[\\p{");
    ls_append(&t->output, name);
    emit(t, "}");
    for (int i = 0; i < ls_recent_range_count; i++)
        if (ls_begins_with(ls_span_of(ls_recent_ranges[i].category), name))
            emit_range(t, ls_recent_ranges[i].range.first, ls_recent_ranges[i].range.last);
    emit(t, t->in_class ? "" : "]");
    return true;
}

/* The bytes of the escape at `rest`, which it emits; 0 if it is refused. */
static size_t emit_escape(translation *t) {
    uint8_t letter = (uint8_t)t->rest[1];
    bool negated = isupper(letter);
    switch (tolower(letter)) {
    case 's':
        emit(t, t->in_class ? "" : "[");
        emit_set(t, ls_white_space, negated);
        emit(t, t->in_class ? "" : "]");
        return 2;
    case 'd':
        return emit_category(t, ls_span_of("Nd"), negated) ? 2 : 0;
    case 'p': { /* no scripts: what their names cover differs between the dialects */
        const char *name = t->rest + 3;
        if (t->rest[2] != '{' || !*name || !strchr("LMNPSZ", *name))
            return 0;
        size_t bytes = islower((uint8_t)name[1]) ? 2 : 1;
        return name[bytes] == '}' && emit_category(t, (ls_span){name, bytes}, negated) ? 4 + bytes
                                                                                       : 0;
    }
    default:
        if (!letter || !(strchr("fnrt ", letter) || ispunct(letter)))
            return 0;
        ls_append(&t->output, (ls_span){t->rest, 2});
        return 2;
    }
}

static bool translate_escape(translation *t) {
    size_t bytes = emit_escape(t);
    t->rest += bytes;
    return bytes > 0;
}

static bool translate_group(translation *t) {
    static const char *const openings[] = {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"};
    for (int i = 0; i < LS_COUNT(openings); i++)
        if (strncmp(t->rest, openings[i], strlen(openings[i])) == 0)
            return copy(t, strlen(openings[i]));
    return t->rest[1] != '?' && t->rest[1] != '*' && copy(t, 1);
}

/* To Oniguruma, {,n} is a count, and a + or ? after a count may be a second repetition. */
static bool translate_count(translation *t) {
    size_t bytes = 1 + strspn(t->rest + 1, "0123456789,");
    return isdigit((uint8_t)t->rest[1]) && t->rest[bytes] == '}' && t->rest[bytes + 1] != '+' &&
           t->rest[bytes + 1] != '?' && copy(t, bytes + 1);
}

static bool translate_next(translation *t) {
    char next = *t->rest;
    if (next == '\\')
        return translate_escape(t);
    if (t->in_class) { /* Oniguruma nests and intersects classes */
        t->in_class = next != ']';
        return next != '[' && strncmp(t->rest, "&&", 2) != 0 && copy(t, 1);
    }
    switch (next) {
    case '[': {
        size_t bytes = t->rest[1] == '^' ? 2 : 1;
        t->in_class = true;
        return t->rest[bytes] != ']' && copy(t, bytes);
    }
    case '(':
        return translate_group(t);
    case '{':
        return translate_count(t);
    default:
        return next != '^' && next != '$' && copy(t, 1);
    }
}

static pcre2_code *compile(ls_span source, uint32_t options, ls_error *error) {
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

static pcre2_code *compile_regex(ls_span source, ls_error *error) {
    char *terminated = ls_format("%.*s", (int)source.bytes, source.text);
    translation t = {.rest = terminated};
    emit(&t, "(*LF)"); /* the one character that a dot does not match */
    while (*t.rest && translate_next(&t))
        ;
    pcre2_code *code = NULL;
    if (t.rest == terminated + source.bytes)
        code = compile(ls_contents(&t.output), PCRE2_UCP | PCRE2_NO_AUTO_CAPTURE, error);
    else
        ls_error_set(error, "the regular expression's syntax at \"%.12s\" is not supported",
                     t.rest);
    free(t.output.text);
    free(terminated);
    return code;
}

ls_pattern *ls_pattern_create(ls_span source, bool literal, ls_error *error) {
    pcre2_code *code =
        literal ? compile(source, PCRE2_LITERAL, error) : compile_regex(source, error);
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
    matcher->found = pcre2_match_data_create(1, NULL);
    matcher->limits = pcre2_match_context_create(NULL);
    /* A sound pattern may still walk back over a run as long as the text. */
    pcre2_set_match_limit(matcher->limits,
                          (uint32_t)LS_MIN(BASE_STEPS + STEPS_PER_BYTE * text_bytes, UINT32_MAX));
    return matcher;
}

void ls_matcher_destroy(ls_matcher *matcher) {
    pcre2_match_data_free(matcher->found);
    pcre2_match_context_free(matcher->limits);
    free(matcher);
}

bool ls_pattern_find(const ls_pattern *pattern, ls_matcher *matcher, ls_span text, size_t from,
                     ls_match *match, ls_error *error) {
    int status = pcre2_match(pattern->code, (PCRE2_SPTR)text.text, text.bytes, from,
                             PCRE2_NO_UTF_CHECK, matcher->found, matcher->limits);
    *match = (ls_match){text.bytes, text.bytes};
    if (status >= 0) {
        const PCRE2_SIZE *offsets = pcre2_get_ovector_pointer(matcher->found);
        *match = (ls_match){offsets[0], offsets[1]};
    } else if (status != PCRE2_ERROR_NOMATCH) {
        PCRE2_UCHAR reason[128];
        pcre2_get_error_message(status, reason, sizeof reason);
        return ls_fail(error, "the tokenizer's regular expression gave up on this text: %s",
                       (const char *)reason);
    }
    return true;
}
