/* Parsed JSON can take some 80 times the memory of its text. So whoever parses a request's JSON,
 * also JSON that is inside one of its strings, checks this estimate first. */
#ifndef LOCKSTEP_TEXT_JSON_MEMORY_H
#define LOCKSTEP_TEXT_JSON_MEMORY_H

#include "base/span.h"

/* Estimates the heap that Jansson takes for the values of a JSON text, apart from the bytes of its
 * strings. The text need not be valid. */
size_t ls_estimate_json_memory(ls_span text);

#endif
