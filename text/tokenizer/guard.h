/* Encoding that guards against control-token injection: text from the request (see text/taint.h)
 * cannot become a control token such as <|im_end|>. */
#ifndef LOCKSTEP_TEXT_TOKENIZER_GUARD_H
#define LOCKSTEP_TEXT_TOKENIZER_GUARD_H

#include "text/taint.h"
#include "text/tokenizer/tokenizer.h"

/* Returns an array with a flag for each token id that says whether it is a control token. Control
 * tokens are the special tokens, and the added tokens that look like a tag and occur in `markup`,
 * which is the text that the chat template can write. Free the result. */
bool *ls_tokenizer_find_controls(const ls_tokenizer *tokenizer, ls_span markup);

/* Like ls_tokenizer_encode_no_special, but a control token is produced only from bytes that are all
 * untainted, which means that the chat template wrote them. Elsewhere its text is encoded as
 * ordinary text. `is_control` comes from ls_tokenizer_find_controls. */
bool ls_tokenizer_encode_guarded(const ls_tokenizer *tokenizer, const ls_tainted_text *text,
                                 const bool *is_control, ls_tokens *tokens, ls_error *error);

#endif
