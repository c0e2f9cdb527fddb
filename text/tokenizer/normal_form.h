/* Unicode's composed normal form, NFC. */
#ifndef LOCKSTEP_TEXT_TOKENIZER_NORMAL_FORM_H
#define LOCKSTEP_TEXT_TOKENIZER_NORMAL_FORM_H

#include "text/span.h"

/* Appends the NFC of valid UTF-8, in near-linear time whatever marks it piles up. */
void ls_compose(ls_span text, ls_buffer *composed);

#endif
