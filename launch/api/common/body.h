/* Parsing the JSON of a request. */
#ifndef LOCKSTEP_LAUNCH_API_COMMON_BODY_H
#define LOCKSTEP_LAUNCH_API_COMMON_BODY_H

#include <jansson.h>

#include "base/span.h"
#include "lockstep/error.h"

/* A body's parsed values may take this multiple of its size in memory, plus the extra bytes. That
 * is enough for lists of token ids, but not for millions of empty objects. */
enum { PARSED_BODY_MULTIPLE = 8, PARSED_BODY_EXTRA_BYTES = 32 << 20 };

/* Parses text that must be a JSON object, unless its values would exceed that limit. Returns a new
 * reference, or NULL. */
json_t *parse_body(ls_span text, ls_error *error);

#endif
