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

bool ls_tokenizer_is_special(const ls_tokenizer *tokenizer, int32_t id);
/* Returns the first special token that the text spells out, the longest if several begin there, and
 * sets its range of bytes. If there is none, it returns -1, and the range is the text's end. */
int32_t ls_tokenizer_find_special(const ls_tokenizer *tokenizer, ls_span text, size_t *begin,
                                  size_t *end);

/* Returns whether the tokenizer puts a space before a text, as SentencePiece does. */
bool ls_tokenizer_adds_space(const ls_tokenizer *tokenizer);
/* Appends the ids of valid UTF-8 that continues a text, and so gets no such space. */
bool ls_tokenizer_encode_continuation(const ls_tokenizer *tokenizer, ls_span text,
                                      ls_tokens *tokens, ls_error *error);

/* Appends the bytes that a token, even a special one, decodes to in the middle of a text. They may
 * be an incomplete UTF-8 character. An unknown id appends nothing. */
void ls_tokenizer_token_bytes(const ls_tokenizer *tokenizer, int32_t id, ls_buffer *bytes);
/* Decodes a whole text, special tokens included, and appends it as valid UTF-8. Fails on an unknown
 * id. */
bool ls_tokenizer_detokenize(const ls_tokenizer *tokenizer, const int32_t *ids, size_t count,
                             ls_buffer *text, ls_error *error);

#endif
