/* Reads the part of a request body that becomes tokens: texts, token ids, or a conversation with
 * its tools. */
#ifndef LOCKSTEP_LAUNCH_API_FIELDS_PROMPTS_H
#define LOCKSTEP_LAUNCH_API_FIELDS_PROMPTS_H

#include "launch/api/request.h"

/* Fills in `parsed->prompts`, except for their max_tokens. For a chat, it also sets `reply_format`,
 * `single_tool_call` and the tools of `constraint`. The body's other fields must have been read
 * into `parsed` already. */
bool read_prompts(request_reader *reader, ls_fields *fields, request_purpose purpose,
                  parsed_request *parsed);

#endif
