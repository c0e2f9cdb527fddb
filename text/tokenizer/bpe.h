/* Byte-pair encoding: a word starts as characters, and the neighbours whose merge ranks first are
 * joined, leftmost first, until no merge applies. */
#ifndef LOCKSTEP_TEXT_TOKENIZER_BPE_H
#define LOCKSTEP_TEXT_TOKENIZER_BPE_H

#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/vocabulary.h"

typedef struct ls_bpe ls_bpe;

/* Reads the file's "model" and fills the vocabulary, which outlives the result. */
ls_bpe *ls_bpe_create(json_t *model, ls_vocabulary *vocabulary, ls_error *error);
void ls_bpe_destroy(ls_bpe *bpe);

/* Appends the ids of a word of valid UTF-8, in O(n log n) time. `scratch` is working memory. */
void ls_bpe_encode(const ls_bpe *bpe, ls_span word, ls_buffer *scratch, ls_tokens *tokens);

/* Merges can reach a control token. This turns each one from `first` on into its characters. */
void ls_bpe_undo_controls(const ls_bpe *bpe, const bool *controls, size_t first, ls_buffer *scratch,
                          ls_tokens *tokens);

#endif
