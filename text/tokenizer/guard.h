/* Encoding in which typed text cannot become a control token. */
#ifndef LOCKSTEP_TEXT_TOKENIZER_GUARD_H
#define LOCKSTEP_TEXT_TOKENIZER_GUARD_H

#include "text/marked.h"
#include "text/tokenizer/tokenizer.h"

/* Returns, by id, whether a token is special, or is an added one that looks like a tag and stands
 * in `markup`. Free the result. */
bool *ls_tokenizer_find_controls(const ls_tokenizer *tokenizer, ls_span markup);

/* As ls_tokenizer_encode_bare, but a control token counts only where none of its bytes is typed. */
bool ls_tokenizer_encode_guarded(const ls_tokenizer *tokenizer, const ls_marked *text,
                                 const bool *controls, ls_tokens *tokens, ls_error *error);

#endif
