/* Writes logprobs in the three JSON shapes that clients expect, each as a member of an open object.
 */
#ifndef LOCKSTEP_LAUNCH_API_ENDPOINTS_LOGPROBS_H
#define LOCKSTEP_LAUNCH_API_ENDPOINTS_LOGPROBS_H

#include "launch/api/endpoints/response.h"

/* Writes OpenAI's completion `logprobs` for the unsent tokens of the choice `choice_index`, and
 * advances `sent->text_offset`. With `echo`, a choice's first result starts with the prompt's
 * tokens. */
void write_completion_logprobs(json_writer *out, const response *self, int choice_index,
                               choice_progress *sent);
/* Writes OpenAI's chat `logprobs` for the unsent tokens of the choice `choice_index`. */
void write_chat_logprobs(json_writer *out, const response *self, int choice_index);
/* Writes vLLM's `prompt_logprobs`: null for the first token, and for each later one an object that
 * is keyed by token id. */
void write_prompt_logprobs(json_writer *out, const response *self, int prompt);

#endif
