/* OpenAI's /v1/responses, without stored state. responses_request.c translates a request into a
 * chat, and responses_reply.c writes the reply. These are the members of its `endpoint`. */
#ifndef LOCKSTEP_LAUNCH_API_ENDPOINTS_RESPONSES_H
#define LOCKSTEP_LAUNCH_API_ENDPOINTS_RESPONSES_H

#include "launch/api/endpoints/endpoints.h"

extern const field_name responses_field_names[];

bool read_responses_call(api_call *call, json_t *body);
void write_responses_reply(json_writer *out, response *self, bool is_finished);
void write_responses_error(json_writer *out, json_t *error, int events);

#endif
