/* Appends to a growable list of token ids. */
#ifndef LOCKSTEP_TEXT_TOKENIZER_TOKENS_H
#define LOCKSTEP_TEXT_TOKENIZER_TOKENS_H

#include "base/host.h"
#include "text/tokenizer/tokenizer.h"

static inline void ls_tokens_push(ls_tokens *tokens, int32_t id) {
    if (tokens->count == tokens->capacity)
        tokens->ids = ls_reserve(tokens->ids, &tokens->capacity, tokens->count + 1, sizeof id);
    tokens->ids[tokens->count++] = id;
}

#endif
