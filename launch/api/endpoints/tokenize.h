/* vLLM's /tokenize and /detokenize. Each function is the `read` of an `endpoint`. */
#ifndef LOCKSTEP_LAUNCH_API_ENDPOINTS_TOKENIZE_H
#define LOCKSTEP_LAUNCH_API_ENDPOINTS_TOKENIZE_H

#include "launch/api/endpoints/endpoints.h"

bool answer_tokenize(api_call *call, json_t *body);
bool answer_detokenize(api_call *call, json_t *body);

#endif
