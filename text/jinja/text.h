/* Strings. Whatever is cut, copied or rewritten keeps the marks of the bytes that it came from. */
#ifndef LOCKSTEP_TEXT_JINJA_TEXT_H
#define LOCKSTEP_TEXT_JINJA_TEXT_H

#include "text/jinja/value.h"
#include "text/unicode.h"

/* text.c */

ls_store *ls_new_store(ls_run *r, size_t capacity_bytes, bool with_marks);
/* Accepts NULL for the store. */
bool ls_can_grow(const ls_store *store, const void *start, size_t bytes, size_t more_bytes);

/* Writing goes to the output. To build a string, note the position, write, and take it back. */
static inline size_t ls_written(const ls_run *r) {
    return r->written.text.bytes;
}
void ls_write(ls_run *r, ls_value string);
void ls_write_text(ls_run *r, const char *text, bool typed);
void ls_write_character(ls_run *r, int32_t character, bool typed);
ls_value ls_take_written(ls_run *r, size_t position);

ls_value ls_concatenate(ls_run *r, ls_value a, ls_value b);
/* In bytes. */
ls_value ls_substring(ls_value string, size_t begin, size_t end);
bool ls_typed_at(ls_value string, size_t offset);
bool ls_holds_typed(ls_value v);

size_t ls_count_characters(ls_run *r, ls_value string);
/* Where a character begins, counted from the end if the index is negative. Stops at either end. */
size_t ls_offset_of(ls_run *r, ls_value string, int64_t index);

/* Offsets, or -1. */
int64_t ls_find_first(ls_run *r, ls_value string, size_t from, ls_value part);
int64_t ls_find_last(ls_run *r, ls_value string, size_t end, ls_value part);

/* Python's white space has four more characters than Unicode's. */
bool ls_is_blank(int32_t character);
enum { LS_LEFT = 1, LS_RIGHT = 2 };
/* Strips white space unless `characters` is given. */
ls_value ls_strip(ls_run *r, ls_value string, ls_value characters, int sides);
ls_value ls_split_lines(ls_run *r, ls_value string, bool keep_ends);
/* A negative `most` is no limit. */
ls_value ls_replace(ls_run *r, ls_value string, ls_value old, ls_value new, int64_t most);

/* case.c */

typedef enum {
    LS_LOWER,
    LS_UPPER,
    LS_CAPITALIZED,
    LS_TITLE,       /* Python's: a word is a run of letters */
    LS_TITLE_WORDS, /* Jinja's: a word follows a space, a hyphen or an opening bracket */
} ls_case;
ls_value ls_change_case(ls_run *r, ls_value string, ls_case wanted);
/* It has letters, and all are LS_LOWER or all LS_UPPER. */
bool ls_has_case(ls_run *r, ls_value string, ls_case wanted);

/* print.c */

/* Python's str, repr and json.dumps. */
void ls_write_value(ls_run *r, ls_value v);
ls_value ls_string_of(ls_run *r, ls_value v);
void ls_write_repr(ls_run *r, ls_value v);

typedef struct {
    bool ascii, sorted;
    ls_value indent; /* a string, or absent for one line */
    ls_value comma, colon;
} ls_json_style;
ls_json_style ls_default_json_style(void);
ls_value ls_to_json(ls_run *r, ls_value v, ls_json_style style);

/* For HTML; the result is safe. */
ls_value ls_escape(ls_run *r, ls_value v);

#endif
