/* A BPE tokenizer that loads a Hugging Face tokenizer.json and gives the same ids as the tokenizers
 * library. A loaded tokenizer is immutable, so threads may share it. */
#ifndef LOCKSTEP_TEXT_TOKENIZER_TOKENIZER_H
#define LOCKSTEP_TEXT_TOKENIZER_TOKENIZER_H

#include "base/span.h"
#include "lockstep/text.h"

/* Loads a tokenizer.json alone, without the added tokens that ls_tokenizer_open takes from the
 * files beside it. If the file uses an unsupported component, the error names it. */
ls_tokenizer *ls_tokenizer_load(const char *path, ls_error *error);

/* Returns the id of a token as tokenizer.json spells it, or -1. It scans the whole vocabulary. */
int32_t ls_tokenizer_find(const ls_tokenizer *tokenizer, ls_span token_string);

/* Appends the bytes that a token, even a special one, decodes to in the middle of a text. They may
 * be an incomplete UTF-8 character. An unknown id appends nothing. */
void ls_tokenizer_token_bytes(const ls_tokenizer *tokenizer, int32_t id, ls_buffer *bytes);
/* Decodes a whole text, special tokens included, and appends it as valid UTF-8. Fails on an unknown
 * id. */
bool ls_tokenizer_detokenize(const ls_tokenizer *tokenizer, const int32_t *ids, size_t count,
                             ls_buffer *text, ls_error *error);

#endif
