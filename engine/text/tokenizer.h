/* BPE as a tokenizer.json describes it, with the ids of the tokenizers library. A loaded tokenizer
 * is constant, so threads may share it. */
#ifndef LOCKSTEP_ENGINE_TEXT_TOKENIZER_H
#define LOCKSTEP_ENGINE_TEXT_TOKENIZER_H

#include <stddef.h>
#include <stdint.h>

#include "engine/text/span.h"
#include "lockstep/error.h"

typedef struct ls_tokenizer ls_tokenizer;

/* A growing list; start from zeros and free `ids`. */
typedef struct {
    int32_t *ids;
    size_t count, capacity;
} ls_tokens;

/* Refuses, by name, a component that it does not implement. */
ls_tokenizer *ls_tokenizer_load(const char *path, ls_error *error);
void ls_tokenizer_destroy(ls_tokenizer *tokenizer);

/* Appends the ids of UTF-8 text, with the post-processor's (BOS) around them. Added tokens that
 * stand in the text are recognised. */
bool ls_tokenizer_encode(const ls_tokenizer *tokenizer, const char *text, size_t bytes,
                         ls_tokens *tokens, ls_error *error);
/* The same without the post-processor's ids. */
bool ls_tokenizer_encode_bare(const ls_tokenizer *tokenizer, const char *text, size_t bytes,
                              ls_tokens *tokens, ls_error *error);

/* Appends the bytes of any token, a special one too, as they are in the middle of a text. They need
 * not be whole characters. An id that the tokenizer lacks has none. */
void ls_tokenizer_spell(const ls_tokenizer *tokenizer, int32_t id, ls_buffer *bytes);
/* Appends the valid UTF-8 of a whole text, special tokens included, or refuses an unknown id. */
bool ls_tokenizer_detokenize(const ls_tokenizer *tokenizer, const int32_t *ids, size_t count,
                             ls_buffer *text, ls_error *error);

#endif
