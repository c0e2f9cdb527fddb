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

/* In the next three, `key` is NULL for anything but a member of an object. */

/* Writes a value, and releases it. */
void write_json(json_writer *out, const char *key, json_t *value);
/* Writes text that already is JSON: a value or, without a key, also members of the open object. */
void write_json_text(json_writer *out, const char *key, ls_span text);
/* Opens an object with "{", or a list with "[". */
void write_open(json_writer *out, const char *key, const char *bracket);
void write_close(json_writer *out, const char *bracket);
/* Adds the members of an object, which has at least one, to the open object, and releases it. */
void write_members(json_writer *out, json_t *object);
/* Writes text that stands between two JSON documents, such as the framing of an event. */
void write_framing(json_writer *out, const char *text);

/* Opens a named server-sent event, whose data is an object with the name as its `type`. */
void open_event(json_writer *out, const char *type);
void close_event(json_writer *out);

#endif
