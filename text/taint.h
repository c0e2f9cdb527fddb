/* Text with a taint flag for each byte, which guards against control-token injection. A byte is
 * tainted if it came from the request (a message, a tool definition or a template argument) and not
 * from the chat template. The tokenizer never turns tainted bytes into a control token such as
 * <|im_end|>; see tokenizer/guard.h. */
#ifndef LOCKSTEP_TEXT_TAINT_H
#define LOCKSTEP_TEXT_TAINT_H

#include <stdlib.h>

#include "base/span.h"

/* Zero-initialise before use. */
typedef struct {
    ls_buffer text;
    ls_buffer taint; /* one byte for each byte of `text`: 1 if it is tainted, else 0 */
} ls_tainted_text;

static inline void ls_tainted_text_free(ls_tainted_text *text) {
    free(text->text.text);
    free(text->taint.text);
}

/* Appends `count` flags, all equal to `tainted`. */
static inline void ls_append_taint(ls_buffer *taint, bool tainted, size_t count) {
    memset(ls_buffer_reserve(taint, count), tainted, count);
    taint->bytes += count;
}

static inline bool ls_any_tainted(const char *taint, size_t count) {
    return memchr(taint, 1, count);
}

#endif
