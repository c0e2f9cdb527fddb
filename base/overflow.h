/* The rule for a request that is too long. The engine refuses by it, and the server chooses
 * OpenAI's error code and wording by it. */
#ifndef LOCKSTEP_BASE_OVERFLOW_H
#define LOCKSTEP_BASE_OVERFLOW_H

#include <stddef.h>

typedef enum {
    LS_NO_OVERFLOW,
    LS_INPUT_OVERFLOW,  /* the prompt is longer than --max-input-tokens */
    LS_CONTEXT_OVERFLOW /* the prompt and max_tokens together are longer than the context */
} ls_overflow;

/* `max_input_tokens` is 0 if there is no such limit. No argument may be negative. */
static inline ls_overflow ls_find_overflow(size_t prompt_tokens, int max_tokens,
                                           int max_input_tokens, int max_context) {
    if (max_input_tokens > 0 && prompt_tokens > (size_t)max_input_tokens)
        return LS_INPUT_OVERFLOW;
    return prompt_tokens + (size_t)max_tokens > (size_t)max_context ? LS_CONTEXT_OVERFLOW
                                                                    : LS_NO_OVERFLOW;
}

#endif
