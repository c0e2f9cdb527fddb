/* Writes a JSON response piece by piece. A tree of Jansson values takes some ten times the memory
 * of its text, so only the small parts of a response are built as trees.
 *
 * After a failure a writer ignores everything, so write it all and then test `status`. */
#ifndef LOCKSTEP_LAUNCH_API_COMMON_JSON_WRITER_H
#define LOCKSTEP_LAUNCH_API_COMMON_JSON_WRITER_H

#include <jansson.h>

#include "base/span.h"

typedef enum { WRITER_OK, WRITER_OVER_LIMIT, WRITER_OUT_OF_MEMORY } writer_status;

/* Set `max_bytes`, zero the rest, and free `buffer.text` when done. */
typedef struct {
    size_t max_bytes;
    ls_buffer buffer;
    writer_status status;
    bool needs_comma; /* the innermost open list or object already has an item */
} json_writer;

/* In the next two, `key` is NULL for anything but a member of an object. */

/* Writes a value, and releases it. */
void write_json(json_writer *out, const char *key, json_t *value);
/* Opens an object with "{", or a list with "[". */
void write_open(json_writer *out, const char *key, const char *bracket);
void write_close(json_writer *out, const char *bracket);
/* Writes text that stands between two JSON documents, such as the framing of an event. */
void write_framing(json_writer *out, const char *text);

#endif
