/* Byte-pair encoding (BPE). A word starts as one token for each character. The adjacent pair with
 * the lowest merge rank, the leftmost on a tie, is merged repeatedly until no merge applies. */
#ifndef LOCKSTEP_TEXT_TOKENIZER_BPE_H
#define LOCKSTEP_TEXT_TOKENIZER_BPE_H

#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/vocabulary.h"

typedef struct ls_bpe ls_bpe;

/* Reads the "model" section of tokenizer.json and fills `vocabulary`, which must outlive the
 * result. */
ls_bpe *ls_bpe_create(json_t *model, ls_vocabulary *vocabulary, ls_error *error);
void ls_bpe_destroy(ls_bpe *bpe);

/* Appends the ids of a word of valid UTF-8, in O(n log n) time. `scratch` is working memory. */
void ls_bpe_encode(const ls_bpe *bpe, ls_span word, ls_buffer *scratch, ls_tokens *tokens);

/* Replaces each control token (such as <|im_end|>) in tokens->ids[first..] with the tokens of its
 * single characters. Merges can produce a control token from plain text, which would let a message
 * inject one. `is_control` is indexed by token id. */
void ls_bpe_split_control_tokens(const ls_bpe *bpe, const bool *is_control, size_t first,
                                 ls_buffer *scratch, ls_tokens *tokens);

#endif
