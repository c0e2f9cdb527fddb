/* Formats logprobs in the three JSON shapes that clients expect. Each function returns a new value.
 */
#ifndef LOCKSTEP_LAUNCH_SERVE_LOGPROBS_H
#define LOCKSTEP_LAUNCH_SERVE_LOGPROBS_H

#include "launch/serve/openai.h"

/* Returns OpenAI's completion `logprobs` for the unsent tokens of the choice `choice_index`, and
 * advances `sent->text_offset`. With `echo`, a choice's first result starts with the prompt's
 * tokens. */
json_t *completion_logprobs(const response *self, int choice_index, choice_progress *sent);
/* Returns OpenAI's chat `logprobs` for the unsent tokens of the choice `choice_index`. */
json_t *chat_logprobs(const response *self, int choice_index);
/* Returns vLLM's `prompt_logprobs`: null for the first token, and for each later one an object that
 * is keyed by token id. */
json_t *prompt_logprobs_json(const response *self, int prompt);

#endif
