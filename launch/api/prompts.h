/* The part of a body that becomes tokens: texts, ids, or a conversation with its tools. */
#ifndef LOCKSTEP_LAUNCH_API_PROMPTS_H
#define LOCKSTEP_LAUNCH_API_PROMPTS_H

#include "launch/api/request.h"

/* Fills `prompts` but for their max_tokens, and for a chat the form of its reply. */
bool read_prompts(request_reader *reader, ls_fields *fields, request_purpose purpose,
                  parsed_request *parsed);

#endif
