/* Byte strings with an explicit length, because text may contain NUL. They are not
 * NUL-terminated. */
#ifndef LOCKSTEP_BASE_SPAN_H
#define LOCKSTEP_BASE_SPAN_H

#include <stdbool.h>
#include <string.h>

#include "base/host.h"

/* A read-only view of bytes that something else owns. */
typedef struct {
    const char *text;
    size_t bytes;
} ls_span;

/* A growable byte buffer. Zero-initialise it, and free `text` when done. */
typedef struct {
    char *text;
    size_t bytes, capacity;
} ls_buffer;

static inline ls_span ls_span_of(const char *string) {
    return (ls_span){string, strlen(string)};
}

/* Returns bytes [begin, end) of the span, without checking the bounds. */
static inline ls_span ls_slice(ls_span span, size_t begin, size_t end) {
    return (ls_span){span.text + begin, end - begin};
}

static inline bool ls_begins_with(ls_span span, ls_span prefix) {
    return span.bytes >= prefix.bytes && memcmp(span.text, prefix.text, prefix.bytes) == 0;
}

static inline bool ls_spans_equal(ls_span a, ls_span b) {
    return a.bytes == b.bytes && ls_begins_with(a, b);
}

/* Returns a view of the buffer's bytes, valid until the buffer next grows. Its `text` is never
 * NULL. */
static inline ls_span ls_contents(const ls_buffer *buffer) {
    return (ls_span){buffer->text ? buffer->text : "", buffer->bytes};
}

/* Reserves space for `bytes` more bytes and returns where they go. The caller adds what it writes
 * to buffer->bytes. */
static inline char *ls_buffer_reserve(ls_buffer *buffer, size_t bytes) {
    if (!buffer->text || buffer->bytes + bytes > buffer->capacity)
        buffer->text = ls_reserve(buffer->text, &buffer->capacity, buffer->bytes + bytes, 1);
    return buffer->text + buffer->bytes;
}

static inline void ls_append(ls_buffer *buffer, ls_span span) {
    memcpy(ls_buffer_reserve(buffer, span.bytes), span.text, span.bytes);
    buffer->bytes += span.bytes;
}

#endif
