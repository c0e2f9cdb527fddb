/* Notices that memory has run out, so that a request can get a 503. Small allocations abort the
 * process if they fail (base/host.h), so large ones are tried first, and must leave some room. */
#ifndef LOCKSTEP_LAUNCH_API_COMMON_MEMORY_H
#define LOCKSTEP_LAUNCH_API_COMMON_MEMORY_H

#include <stdbool.h>
#include <stddef.h>

#include "launch/api/request.h"

/* This much memory for a body, a response or other work is granted without a check. */
enum { SMALL_MESSAGE_BYTES = 64 << 10 };

/* Parsing and tokenizing a body takes at most this multiple of its size in memory. */
enum { WORKING_MEMORY_MULTIPLE = 40 };

#define OUT_OF_MEMORY_MESSAGE "the server is out of memory; try again later"

/* Tells whether the system would grant this much memory now, and leave some for small allocations.
 */
bool can_allocate(size_t bytes);

/* Estimates the engine's copies of `stop`, `stop_token_ids`, `bad_words` and `logit_bias`. Each
 * prompt has its own, which its choices share. */
size_t estimate_copied_bytes(const parsed_request *request);
/* Estimates the most host memory that the engine takes for a request: those copies, and the token
 * ids of its sequences. */
size_t estimate_engine_bytes(const parsed_request *request);

/* Makes Jansson report failed allocations to json_allocation_failed. Jansson itself would only
 * leave out the value that it could not allocate. Call this before the server's threads start. */
void watch_json_allocations(void);
/* Tells whether Jansson has run out of memory on this thread since the last call. */
bool json_allocation_failed(void);

#endif
