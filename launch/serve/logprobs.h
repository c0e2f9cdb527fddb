/* Log-probabilities in the three shapes that clients know. */
#ifndef LOCKSTEP_LAUNCH_SERVE_LOGPROBS_H
#define LOCKSTEP_LAUNCH_SERVE_LOGPROBS_H

#include "launch/serve/openai.h"

/* Of a choice's tokens, which a completion's first ones follow those of an echoed prompt. */
json_t *completion_logprobs(const output *self, int index, progress *sent);
json_t *chat_logprobs(const output *self, int index);
/* vLLM's: for each token of a prompt, an object keyed by ids. */
json_t *prompt_logprobs(const output *self, int prompt);

#endif
