/* A pattern describes a piece of a reply's markup, for the parser and the grammar alike. It is a C
 * string of literal text and the macros below, as in "<function=" LS_NAME ">\n".
 *
 * The grammar demands a pattern's white space exactly. The parser takes any white space there, or
 * none. */
#ifndef LOCKSTEP_TEXT_OUTPUT_MARKUP_H
#define LOCKSTEP_TEXT_OUTPUT_MARKUP_H

#include "base/span.h"

#define LS_NAME "\1"   /* the name of an offered tool */
#define LS_KEY "\2"    /* a parameter's name, which ends before the pattern's next byte */
#define LS_WORD "\3"   /* letters and digits */
#define LS_DIGITS "\4" /* digits */
#define LS_END "\5"    /* the end of the reply */
#define LS_EITHER(first, second) "\16" first "\20" second "\21"
#define LS_OPTIONAL(part) LS_EITHER(part, "")
/* An optional part that the parser accepts, but the grammar does not offer. */
#define LS_TOLERATED(part) "\17" part "\20\21"
/* The part's text is the call's id. */
#define LS_ID(part) "\22" part "\23"

/* The bytes that those macros put in a pattern. */
enum {
    LS_AT_NAME = 1,
    LS_AT_KEY,
    LS_AT_WORD,
    LS_AT_DIGITS,
    LS_AT_END,
    LS_AT_EITHER = 016,
    LS_AT_TOLERATED,
    LS_AT_OR,
    LS_AT_GROUP_END,
    LS_AT_ID,
    LS_AT_ID_END
};

/* The longest name, key or run of white space that the parser takes inside a pattern. It keeps the
 * work of matching again after each push bounded. */
enum { LS_MAX_MARKUP_RUN = 256 };

/* LS_PARTIAL means that the text ran out before the outcome was certain. */
typedef enum { LS_NO_MATCH, LS_MATCH, LS_PARTIAL } ls_outcome;

typedef struct {
    ls_span text;
    bool at_end;             /* no more text will follow */
    char *const *tool_names; /* as in ls_reply_format */
} ls_markup_input;

typedef struct {
    size_t bytes;          /* the length of the match */
    ls_span name, key, id; /* empty if the match has none */
} ls_captures;

/* Matches the start of the text. Only LS_PARTIAL can change when more text is added. */
ls_outcome ls_match_markup(const char *pattern, ls_markup_input input, ls_captures *captures);
/* Tells whether `text` begins with `literal`, or may yet do so. */
ls_outcome ls_match_literal(ls_span literal, ls_span text);

/* Returns the length of the literal text, white space included, that a pattern begins with. */
size_t ls_markup_literal_bytes(const char *pattern);
/* Returns a pattern's marker, which the parser searches text for: its literal start, up to any
 * white space. */
ls_span ls_marker_of(const char *pattern);
/* Takes a position inside a group, and returns the one after the group's next LS_AT_OR or
 * LS_AT_GROUP_END. */
const char *ls_skip_alternative(const char *pattern);

/* The usual text of a pattern: the first of each pair of alternatives, and nothing that is only
 * tolerated. A name or a key is left as its byte, and any other run is "0". */
typedef struct {
    char text[LS_MAX_MARKUP_RUN];
} ls_spelling;

/* A NULL pattern gives the empty text. */
ls_spelling ls_spell_markup(const char *pattern);
/* Ends the spelling where it has `placeholder`, and returns the text after that. */
const char *ls_split_spelling(ls_spelling *spelling, char placeholder);

static inline bool ls_is_one_of(char byte, const char *set) {
    return byte && strchr(set, byte);
}

static inline bool ls_is_json_space(char byte) {
    return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

/* Returns the first offset from `offset` on that is not white space. */
static inline size_t ls_after_spaces(ls_span text, size_t offset) {
    while (offset < text.bytes && ls_is_json_space(text.text[offset]))
        offset++;
    return offset;
}

static inline bool ls_span_contains(ls_span text, ls_span part) {
    return text.bytes && memmem(text.text, text.bytes, part.text, part.bytes);
}

#endif
