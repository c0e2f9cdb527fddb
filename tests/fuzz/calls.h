/* The part of the request target that fuzzes the endpoints. */
#ifndef LOCKSTEP_TESTS_FUZZ_CALLS_H
#define LOCKSTEP_TESTS_FUZZ_CALLS_H

#include "launch/api/reader.h"

/* Sends a body to each endpoint, with `reply` as the model's output, which must be UTF-8. Whatever
 * comes back, whole or streamed, must be JSON. */
void check_endpoints(request_reader *reader, ls_span body, ls_span reply);

#endif
