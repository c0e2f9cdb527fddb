/* Reading the user's input files: JSON Lines, or plain text. A UTF-8 byte-order mark and any kind
 * of line end are accepted. A compressed or binary file is refused with the name of its format. */
#ifndef LOCKSTEP_LAUNCH_CLI_INPUT_H
#define LOCKSTEP_LAUNCH_CLI_INPUT_H

#include <jansson.h>

#include "base/span.h"
#include "lockstep/error.h"

typedef struct {
    const char *text;
    size_t bytes;
    size_t number; /* the line number, from 1 */
} input_line;

typedef struct {
    char *text;
    input_line *lines; /* pointing into `text`; blank lines are left out */
    size_t count;
} input;

/* Reads a file, or standard input for "-", and splits it into lines. Call free_input afterwards,
 * even after a failure. */
bool read_input(const char *path, input *file, ls_error *error);
void free_input(input *file);

/* Parses a line as a JSON object. Returns NULL if it is not one. */
json_t *parse_line(input_line line, ls_error *error);

/* Reads a text file as valid UTF-8, without a byte-order mark and with "\n" for every line end. It
 * keeps the first `max_bytes`. With 0, which is --max-text's default, a file of more than 64 MiB is
 * an error. Free text->text, even after a failure. */
bool read_text(const char *path, size_t max_bytes, ls_buffer *text, ls_error *error);

/* Returns a new request body for the value of --prompt, which is read from standard input if it is
 * "-". A line end at the very end of that input is not part of the prompt. */
json_t *read_prompt_option(const char *prompt, bool as_chat, ls_error *error);

#endif
