/* BPE as a tokenizer.json describes it, with the ids of the tokenizers library. A loaded tokenizer
 * is constant, so threads may share it. */
#ifndef LOCKSTEP_TEXT_TOKENIZER_TOKENIZER_H
#define LOCKSTEP_TEXT_TOKENIZER_TOKENIZER_H

#include "lockstep/text.h"
#include "text/span.h"

/* Refuses, by name, a component that it does not implement. */
ls_tokenizer *ls_tokenizer_load(const char *path, ls_error *error);

/* ls_tokenizer_encode without the post-processor's ids. */
bool ls_tokenizer_encode_bare(const ls_tokenizer *tokenizer, const char *text, size_t bytes,
                              ls_tokens *tokens, ls_error *error);

/* Appends the bytes of any token, a special one too, as they are in the middle of a text. They need
 * not be whole characters. An id that the tokenizer lacks has none. */
void ls_tokenizer_spell(const ls_tokenizer *tokenizer, int32_t id, ls_buffer *bytes);
/* Appends the valid UTF-8 of a whole text, special tokens included, or refuses an unknown id. */
bool ls_tokenizer_detokenize(const ls_tokenizer *tokenizer, const int32_t *ids, size_t count,
                             ls_buffer *text, ls_error *error);

#endif
