#include "launch/api/common/json_writer.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "launch/api/common/memory.h"

enum { FIRST_CAPACITY = 512 }; /* enough for most chunks of a stream */

/* Makes room for `bytes` in all, or sets the status. Unlike ls_reserve, it does not abort. */
static void grow(json_writer *out, size_t bytes) {
    if (bytes > out->max_bytes) {
        out->status = WRITER_OVER_LIMIT;
        return;
    }
    size_t capacity = LS_MIN(LS_MAX(2 * bytes, FIRST_CAPACITY), out->max_bytes);
    bool has_memory = capacity <= SMALL_MESSAGE_BYTES || can_allocate(capacity);
    char *text = has_memory ? realloc(out->buffer.text, capacity) : NULL;
    if (!text) {
        out->status = WRITER_OUT_OF_MEMORY;
        return;
    }
    out->buffer.text = text;
    out->buffer.capacity = capacity;
}

/* Appends bytes to the writer's output. It is also Jansson's dump callback, so 0 means success. */
static int append_bytes(const char *text, size_t bytes, void *writer) {
    json_writer *out = writer;
    if (out->status == WRITER_OK && out->buffer.bytes + bytes > out->buffer.capacity)
        grow(out, out->buffer.bytes + bytes);
    if (out->status != WRITER_OK)
        return -1;
    ls_append(&out->buffer, (ls_span){text, bytes});
    return 0;
}

static void append_text(json_writer *out, const char *text) {
    append_bytes(text, strlen(text), out);
}

/* Writes the comma and the key that go before an item. */
static void start_item(json_writer *out, const char *key) {
    if (out->needs_comma)
        append_text(out, ",");
    if (!key)
        return;
    append_text(out, "\"");
    append_text(out, key);
    append_text(out, "\":");
}

/* Writes a value with Jansson's `flags`, and releases it. */
static void write_value(json_writer *out, const char *key, json_t *value, size_t flags) {
    start_item(out, key);
    /* Nine significant digits are enough for any fp32 value to be read back exactly. */
    int failed =
        json_dump_callback(value, append_bytes, out, flags | JSON_COMPACT | JSON_REAL_PRECISION(9));
    if ((json_allocation_failed() || failed) && out->status == WRITER_OK)
        out->status = WRITER_OUT_OF_MEMORY;
    json_decref(value);
    out->needs_comma = true;
}

void write_json(json_writer *out, const char *key, json_t *value) {
    write_value(out, key, value, JSON_ENCODE_ANY);
}

void write_members(json_writer *out, json_t *object) {
    write_value(out, NULL, object, JSON_EMBED);
}

void write_json_text(json_writer *out, const char *key, ls_span text) {
    start_item(out, key);
    append_bytes(text.text, text.bytes, out);
    out->needs_comma = true;
}

void write_open(json_writer *out, const char *key, const char *bracket) {
    start_item(out, key);
    append_text(out, bracket);
    out->needs_comma = false;
}

void write_close(json_writer *out, const char *bracket) {
    append_text(out, bracket);
    out->needs_comma = true;
}

void write_framing(json_writer *out, const char *text) {
    append_text(out, text);
    out->needs_comma = false;
}

void open_event(json_writer *out, const char *type) {
    write_framing(out, "event: ");
    write_framing(out, type);
    write_framing(out, "\ndata: ");
    write_open(out, NULL, "{");
    write_json(out, "type", json_string_nocheck(type));
}

void close_event(json_writer *out) {
    write_close(out, "}");
    write_framing(out, "\n\n");
}
