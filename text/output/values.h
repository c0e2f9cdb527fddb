/* Reads one value of a tool call as it is streamed, checks it, and writes it as JSON. What is JSON
 * already is copied as it is, so that numbers keep their digits. */
#ifndef LOCKSTEP_TEXT_OUTPUT_VALUES_H
#define LOCKSTEP_TEXT_OUTPUT_VALUES_H

#include "text/output/forms.h"

enum { LS_MAX_VALUE_DEPTH = 2048 }; /* as in Jansson */

typedef enum {
    LS_BEFORE_VALUE,
    LS_BEFORE_KEY,
    LS_BEFORE_COLON,
    LS_IN_STRING,
    LS_AFTER_VALUE
} ls_value_state;

typedef struct {
    ls_value_syntax syntax;
    ls_value_state state;
    ls_value_state after_string;
    char quote;    /* the open string's, or 0 if that is `syntax.quote` */
    bool is_empty; /* the innermost array or object has nothing in it yet */
    int depth;
    char closing_brackets[LS_MAX_VALUE_DEPTH];
} ls_value_reader;

void ls_start_value(ls_value_reader *reader, ls_value_syntax syntax);

/* Reads on from `*offset`, moves that past what it has read, and appends to `json`. Returns
 * LS_MATCH at the value's end, LS_NO_MATCH where it goes wrong, and otherwise LS_PARTIAL. How the
 * text is cut changes neither the JSON nor where reading stops. */
ls_outcome ls_read_value(ls_value_reader *reader, ls_span text, size_t *offset, ls_buffer *json);

/* Appends UTF-8 text as it is written between the quotes of a JSON string. */
void ls_append_json_escaped(ls_buffer *json, ls_span text);

#endif
