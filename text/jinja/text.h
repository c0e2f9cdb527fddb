/* String operations for templates. Each one preserves taint: a byte of a result is tainted if the
 * byte that it came from was (see text/taint.h). */
#ifndef LOCKSTEP_TEXT_JINJA_TEXT_H
#define LOCKSTEP_TEXT_JINJA_TEXT_H

#include "text/jinja/value.h"
#include "text/unicode.h"

/* text.c */

/* Allocates an empty backing buffer, with room for taint flags if `with_taint` is set. */
ls_backing_buffer *ls_new_backing_buffer(ls_run *run, size_t capacity_bytes, bool with_taint);
/* Returns whether the value at [start, start + bytes) can grow by `more_bytes` in place: it ends
 * where the used part of its backing buffer ends, and the buffer has room. `backing` may be
 * NULL. */
bool ls_can_grow_in_place(const ls_backing_buffer *backing, const void *start, size_t bytes,
                          size_t more_bytes);

/* The ls_write* functions append to the rendering's output. To build a string instead, call
 * ls_begin_string, write, and pass its result, the output's length at the time, to
 * ls_end_string. */
static inline size_t ls_begin_string(const ls_run *run) {
    return run->output.text.bytes;
}
void ls_write(ls_run *run, ls_value string);
void ls_write_text(ls_run *run, const char *text, bool tainted);
void ls_write_character(ls_run *run, int32_t character, bool tainted);
/* Removes everything written since offset `string_start` from the output, and returns it as a
 * string. */
ls_value ls_end_string(ls_run *run, size_t string_start);

/* Returns a + b as a plain (not Markup) string. Where it can, it appends to the backing buffer of
 * `a` instead of copying `a`. */
ls_value ls_concatenate(ls_run *run, ls_value a, ls_value b);
/* Returns bytes [begin, end) of the string, without copying. */
ls_value ls_substring(ls_value string, size_t begin, size_t end);
bool ls_is_tainted_at(ls_value string, size_t offset);
/* Returns whether the value is tainted or, for a string, whether any of its bytes is. */
bool ls_has_taint(ls_value value);

size_t ls_count_characters(ls_run *run, ls_value string);
/* Returns the byte offset of character `index`, which counts from the end if it is negative. An
 * index out of range is clamped. */
size_t ls_character_offset(ls_run *run, ls_value string, int64_t index);

/* These return the byte offset of `part` in `string`, or -1. The first searches from offset `from`;
 * the second searches backwards for a match that ends by offset `end`. */
int64_t ls_find_first(ls_run *run, ls_value string, size_t from, ls_value part);
int64_t ls_find_last(ls_run *run, ls_value string, size_t end, ls_value part);

/* Python's str.isspace, which accepts U+001C to U+001F besides Unicode's white space. */
bool ls_is_python_space(int32_t character);
enum { LS_LEFT = 1, LS_RIGHT = 2 };
/* Python's strip, on the `sides` (LS_LEFT, LS_RIGHT or both). Strips white space unless
 * `characters` is given. */
ls_value ls_strip(ls_run *run, ls_value string, ls_value characters, int sides);
/* Python's splitlines. */
ls_value ls_split_lines(ls_run *run, ls_value string, bool keep_ends);
/* Python's replace. A negative `max_count` replaces every occurrence. */
ls_value ls_replace(ls_run *run, ls_value string, ls_value old, ls_value new, int64_t max_count);

/* case.c */

typedef enum {
    LS_LOWER,
    LS_UPPER,
    LS_CAPITALIZED,
    LS_TITLE,       /* str.title(): a word is a run of cased letters */
    LS_TITLE_WORDS, /* the `title` filter: a word follows a space, hyphen or opening bracket */
} ls_case;
ls_value ls_change_case(ls_run *run, ls_value string, ls_case wanted);
/* Python's islower (for LS_LOWER) or isupper (for LS_UPPER): the string has cased letters, and all
 * of them have that case. */
bool ls_has_case(ls_run *run, ls_value string, ls_case wanted);

/* print.c */

/* These implement Python's str (written or returned) and repr. */
void ls_write_value(ls_run *run, ls_value value);
ls_value ls_to_string(ls_run *run, ls_value value);
void ls_write_repr(ls_run *run, ls_value value);

/* The options of Python's json.dumps. */
typedef struct {
    bool ascii, sorted;    /* ensure_ascii and sort_keys */
    ls_value indent;       /* a string, or absent for one line */
    ls_value comma, colon; /* the separators */
} ls_json_style;
/* Returns the style of transformers' `tojson`: one line, unsorted, with non-ASCII text
 * unescaped. */
ls_json_style ls_default_json_style(void);
/* Python's json.dumps. */
ls_value ls_to_json(ls_run *run, ls_value value, ls_json_style style);

/* Escapes a value for HTML and returns it as a Markup string. A Markup string is returned
 * unchanged. */
ls_value ls_escape_html(ls_run *run, ls_value value);

#endif
