/* Notices that memory has run out, so that a request can get a 503. Small allocations abort the
 * process if they fail (base/host.h), so large ones are tried first, and must leave some room. */
#ifndef LOCKSTEP_LAUNCH_SERVE_MEMORY_H
#define LOCKSTEP_LAUNCH_SERVE_MEMORY_H

#include <stdbool.h>
#include <stddef.h>

/* A body or a response of at most this size is not refused for the sake of memory. */
enum { SMALL_MESSAGE_BYTES = 64 << 10 };

#define OUT_OF_MEMORY_MESSAGE "the server is out of memory; try again later"

/* Tells whether the system would grant this much memory now, and leave some for small allocations.
 */
bool can_allocate(size_t bytes);

/* Makes Jansson report failed allocations to json_allocation_failed. Jansson itself would only
 * leave out the value that it could not allocate. Call this before the server's threads start. */
void watch_json_allocations(void);
/* Tells whether Jansson has run out of memory on this thread since the last call. */
bool json_allocation_failed(void);

#endif
