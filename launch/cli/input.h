/* A user's file: JSON Lines, or plain text. A byte-order mark and any line ends are fine. */
#ifndef LOCKSTEP_LAUNCH_CLI_INPUT_H
#define LOCKSTEP_LAUNCH_CLI_INPUT_H

#include <jansson.h>

#include "lockstep/error.h"
#include "text/span.h"

typedef struct {
    const char *text;
    size_t bytes;
    size_t number; /* in the file, from 1 */
} input_line;

typedef struct {
    char *text;
    input_line *lines; /* those that are not empty */
    size_t count;
} input;

/* "-" is standard input. Free the result also after a failure. */
bool read_input(const char *path, input *file, ls_error *error);
void free_input(input *file);

json_t *parse_line(input_line line, ls_error *error);

/* Valid UTF-8 without the mark, whose lines end with "\n", up to `most_bytes` unless that is 0.
 * Free text->text, also after a failure. */
bool read_text(const char *path, size_t most_bytes, ls_buffer *text, ls_error *error);

#endif
