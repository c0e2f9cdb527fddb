/* Counted bytes, since text may hold NUL. */
#ifndef LOCKSTEP_TEXT_SPAN_H
#define LOCKSTEP_TEXT_SPAN_H

#include <stdbool.h>
#include <string.h>

#include "base/host.h"

typedef struct {
    const char *text;
    size_t bytes;
} ls_span;

/* Start from zeros and free `text`. */
typedef struct {
    char *text;
    size_t bytes, capacity;
} ls_buffer;

static inline ls_span ls_span_of(const char *string) {
    return (ls_span){string, strlen(string)};
}

static inline ls_span ls_slice(ls_span span, size_t begin, size_t end) {
    return (ls_span){span.text + begin, end - begin};
}

static inline bool ls_begins_with(ls_span span, ls_span prefix) {
    return span.bytes >= prefix.bytes && memcmp(span.text, prefix.text, prefix.bytes) == 0;
}

static inline bool ls_spans_equal(ls_span a, ls_span b) {
    return a.bytes == b.bytes && ls_begins_with(a, b);
}

static inline ls_span ls_contents(const ls_buffer *buffer) {
    return (ls_span){buffer->text ? buffer->text : "", buffer->bytes};
}

/* Returns the buffer's end, with room for `bytes` more. */
static inline char *ls_room(ls_buffer *buffer, size_t bytes) {
    if (!buffer->text || buffer->bytes + bytes > buffer->capacity)
        buffer->text = ls_reserve(buffer->text, &buffer->capacity, buffer->bytes + bytes, 1);
    return buffer->text + buffer->bytes;
}

static inline void ls_append(ls_buffer *buffer, ls_span span) {
    memcpy(ls_room(buffer, span.bytes), span.text, span.bytes);
    buffer->bytes += span.bytes;
}

#endif
