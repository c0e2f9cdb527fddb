/* Reads a call's body as a request, within the limits on memory and context. */
#ifndef LOCKSTEP_LAUNCH_API_ENDPOINTS_ADMISSION_H
#define LOCKSTEP_LAUNCH_API_ENDPOINTS_ADMISSION_H

#include "launch/api/call.h"

/* Refuses to detokenize a list of token ids, or a list of such lists, whose text is too large for
 * the limit or for the memory that is left. */
bool check_decoded_size(api_call *call, const json_t *ids);

/* Reads a completion or a chat into `call->parsed`, if there is memory to tokenize it. */
bool read_within_limits(api_call *call, json_t *body, request_purpose purpose);
/* Checks that the engine can run the request that has been read, and gives it its tenant and, if
 * that is cached, its grammar.
 * `input_name` is what the client calls the prompt. */
bool admit_request(api_call *call, const char *input_name);

#endif
