/* Text that remembers which of its bytes were typed in a conversation. */
#ifndef LOCKSTEP_TEXT_MARKED_H
#define LOCKSTEP_TEXT_MARKED_H

#include <stdlib.h>

#include "text/span.h"

/* Start from zeros. */
typedef struct {
    ls_buffer text;
    ls_buffer marks; /* for each byte of the text: 1 if it was typed, else 0 */
} ls_marked;

static inline void ls_marked_free(ls_marked *marked) {
    free(marked->text.text);
    free(marked->marks.text);
}

static inline void ls_append_marks(ls_buffer *marks, bool typed, size_t count) {
    memset(ls_room(marks, count), typed, count);
    marks->bytes += count;
}

static inline bool ls_any_typed(const char *marks, size_t count) {
    return memchr(marks, 1, count);
}

#endif
