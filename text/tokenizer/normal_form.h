/* Unicode's composed normal form, NFC. */
#ifndef LOCKSTEP_TEXT_TOKENIZER_NORMAL_FORM_H
#define LOCKSTEP_TEXT_TOKENIZER_NORMAL_FORM_H

#include "base/span.h"

/* Appends the NFC form of `text`, which must be valid UTF-8. Takes near-linear time, even on long
 * runs of combining marks. */
void ls_append_nfc(ls_span text, ls_buffer *composed);

#endif
