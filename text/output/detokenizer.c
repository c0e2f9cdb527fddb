#include "text/output/detokenizer.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "text/tokenizer/decoder.h"
#include "text/unicode.h"

/* A stop string with its Knuth-Morris-Pratt automaton, so that no byte is looked at twice. */
typedef struct {
    char *text;
    size_t bytes;
    size_t *fallback; /* [n]: what stays matched when the byte after n matched ones does not fit */
    size_t matched_bytes;
} stop_string;

struct ls_stream {
    const ls_tokenizer *tokenizer;
    stop_string *stops;
    int stop_count;
    ls_buffer raw;      /* between calls, the start of a character */
    ls_buffer text;     /* whole characters */
    size_t given_bytes; /* of `text`; the rest is held back */
    bool stopped;
};

static size_t advance(const stop_string *stop, size_t matched_bytes, char byte) {
    while (matched_bytes && stop->text[matched_bytes] != byte)
        matched_bytes = stop->fallback[matched_bytes];
    return matched_bytes + (stop->text[matched_bytes] == byte);
}

ls_stream *ls_stream_create(const ls_tokenizer *tokenizer, const char *const *stops,
                            int stop_count) {
    ls_stream *stream = ls_alloc(1, sizeof *stream);
    stream->tokenizer = tokenizer;
    stream->stops = ls_alloc((size_t)stop_count, sizeof *stream->stops);
    stream->stop_count = stop_count;
    for (int i = 0; i < stop_count; i++) {
        stop_string *stop = &stream->stops[i];
        stop->text = ls_format("%s", stops[i]);
        stop->bytes = strlen(stop->text);
        stop->fallback = ls_alloc(stop->bytes, sizeof *stop->fallback);
        for (size_t n = 2; n < stop->bytes; n++)
            stop->fallback[n] = advance(stop, stop->fallback[n - 1], stop->text[n - 1]);
    }
    return stream;
}

void ls_stream_destroy(ls_stream *stream) {
    if (!stream)
        return;
    for (int i = 0; i < stream->stop_count; i++) {
        free(stream->stops[i].text);
        free(stream->stops[i].fallback);
    }
    free(stream->stops);
    free(stream->raw.text);
    free(stream->text.text);
    free(stream);
}

static void drop_front(ls_buffer *buffer, size_t bytes) {
    buffer->bytes -= bytes;
    if (bytes)
        memmove(buffer->text, buffer->text + bytes, buffer->bytes);
}

static void take_characters(ls_stream *stream, bool last) {
    ls_span raw = ls_contents(&stream->raw);
    if (last)
        ls_append_valid(&stream->text, raw);
    drop_front(&stream->raw, last ? raw.bytes : ls_append_decided(&stream->text, raw));
}

/* Goes through the text from `offset` byte by byte, so the cuts between tokens play no part. Ends
 * it before the first stop string to be complete, the longest if several are at once. */
static void find_stop(ls_stream *stream, size_t offset) {
    for (; offset < stream->text.bytes; offset++) {
        size_t complete_bytes = 0;
        for (stop_string *stop = stream->stops; stop < stream->stops + stream->stop_count; stop++) {
            stop->matched_bytes = advance(stop, stop->matched_bytes, stream->text.text[offset]);
            if (stop->matched_bytes == stop->bytes)
                complete_bytes = LS_MAX(complete_bytes, stop->bytes);
        }
        if (complete_bytes) {
            stream->text.bytes = offset + 1 - complete_bytes;
            stream->stopped = true;
        }
    }
}

static ls_piece give(ls_stream *stream, bool last) {
    if (stream->stopped)
        return (ls_piece){.text = "", .stopped = true};
    /* Moving what is held only once as much has been given keeps the cost linear. */
    if (2 * stream->given_bytes >= stream->text.bytes) {
        drop_front(&stream->text, stream->given_bytes);
        stream->given_bytes = 0;
    }
    size_t searched_bytes = stream->text.bytes, held_bytes = 0;
    take_characters(stream, last);
    find_stop(stream, searched_bytes);
    for (int i = 0; i < stream->stop_count; i++) {
        if (last || stream->stopped)
            stream->stops[i].matched_bytes = 0;
        held_bytes = LS_MAX(held_bytes, stream->stops[i].matched_bytes);
    }
    ls_span fresh =
        ls_slice(ls_contents(&stream->text), stream->given_bytes, stream->text.bytes - held_bytes);
    stream->given_bytes += fresh.bytes;
    return (ls_piece){fresh.text, fresh.bytes, stream->stopped};
}

ls_piece ls_stream_push(ls_stream *stream, int32_t token) {
    if (!stream->stopped)
        ls_tokenizer_decode(stream->tokenizer, token, &stream->raw);
    return give(stream, false);
}

ls_piece ls_stream_finish(ls_stream *stream) {
    return give(stream, true);
}
