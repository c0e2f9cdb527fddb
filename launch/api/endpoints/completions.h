/* OpenAI's /v1/completions and /v1/chat/completions. The functions are members of an `endpoint`. */
#ifndef LOCKSTEP_LAUNCH_API_ENDPOINTS_COMPLETIONS_H
#define LOCKSTEP_LAUNCH_API_ENDPOINTS_COMPLETIONS_H

#include "launch/api/endpoints/endpoints.h"

bool read_completion_call(api_call *call, json_t *body);
bool read_chat_call(api_call *call, json_t *body);

/* Writes a whole completion or chat completion. For a stream, it writes one chunk for each choice
 * that has unsent output and, once the request `is_finished`, the usage and "[DONE]". */
void write_completion(json_writer *out, response *self, bool is_finished);
void write_completion_error(json_writer *out, json_t *error, int events);

/* Writes a prompt's token ids as the member `key` of an open object. */
void write_prompt_ids(json_writer *out, const char *key, const parsed_prompt *prompt);

#endif
