/* Writing a command's results. */
#ifndef LOCKSTEP_LAUNCH_CLI_OUTPUT_H
#define LOCKSTEP_LAUNCH_CLI_OUTPUT_H

#include <jansson.h>

#include "lockstep/error.h"

/* Writes an object as one line of JSON Lines, and releases the caller's reference to it. */
void write_json_line(FILE *file, json_t *object);

/* Flushes the file. Fails if this or any earlier write to it has failed. */
bool flush_output(FILE *file, ls_error *error);

#endif
