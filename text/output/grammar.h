/* Builds the grammar of a chat reply from the same descriptions of forms that its parser reads. */
#ifndef LOCKSTEP_TEXT_OUTPUT_GRAMMAR_H
#define LOCKSTEP_TEXT_OUTPUT_GRAMMAR_H

#include "lockstep/chat.h"

/* This is ls_reply_grammar, for the chat's tokenizer. */
bool ls_build_reply_grammar(const ls_tokenizer *tokenizer, const ls_reply_format *format,
                            const ls_reply_constraint *constraint, ls_grammar **grammar,
                            ls_error *error);

#endif
