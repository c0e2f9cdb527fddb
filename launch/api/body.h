/* Parsing the JSON of a request. */
#ifndef LOCKSTEP_LAUNCH_API_BODY_H
#define LOCKSTEP_LAUNCH_API_BODY_H

#include <jansson.h>

#include "base/span.h"
#include "lockstep/error.h"

/* Parses text that must be a JSON object. Returns a new reference, or NULL. */
json_t *parse_body(ls_span text, ls_error *error);

#endif
