/* Anthropic's /v1/messages and /v1/messages/count_tokens. anthropic_request.c translates a request
 * into a chat, and anthropic_reply.c writes the reply. These are the members of their `endpoint`s.
 */
#ifndef LOCKSTEP_LAUNCH_API_ENDPOINTS_ANTHROPIC_H
#define LOCKSTEP_LAUNCH_API_ENDPOINTS_ANTHROPIC_H

#include "launch/api/endpoints/endpoints.h"

/* A thinking block must have a signature, which clients send back unchanged. Nothing is signed
 * here. If the client has asked for the thinking to be omitted, its text follows this prefix. */
#define SIGNATURE_PREFIX "lockstep:"

extern const field_name anthropic_field_names[];

bool read_anthropic_call(api_call *call, json_t *body);
bool answer_count_tokens(api_call *call, json_t *body);
void write_anthropic_reply(json_writer *out, response *self, bool is_finished);
json_t *anthropic_error(int status, const char *message);
void write_anthropic_error(json_writer *out, json_t *error, int events);

#endif
