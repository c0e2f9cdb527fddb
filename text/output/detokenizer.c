/* Each token's bytes go to `raw`, and move to `text` once they form whole characters. The text is
 * returned in deltas, except for an ending that may yet become a stop string. Stop strings are
 * matched with the Knuth-Morris-Pratt (KMP) algorithm. */
#include "text/output/detokenizer.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "text/tokenizer/decoder.h"
#include "text/unicode.h"

/* A stop string with its KMP automaton, so that no byte is looked at twice. */
typedef struct {
    char *text;
    size_t bytes;
    size_t *fallback; /* [n]: the bytes that stay matched after a mismatch that follows n of them */
} stop_string;

struct ls_detokenizer {
    const ls_tokenizer *tokenizer;
    stop_string *stops;
    int stop_count;
    bool owns_stops;       /* if not, they belong to the detokenizer that it was forked from */
    size_t *matched_bytes; /* [stop]: the length of its prefix that the text ends with */
    ls_buffer raw;         /* between calls, the first bytes of an unfinished character */
    ls_buffer text;        /* whole characters */
    size_t emitted_bytes;  /* how much of `text` has been returned; the rest is held back */
    ls_detokenizer_options options;
    int64_t pushed_tokens;
    bool stopped;
    int matched_stop; /* once it has stopped */
};

/* Returns how many bytes of the stop string are matched after one more byte of text. */
static size_t advance_match(const stop_string *stop, size_t matched_bytes, char byte) {
    if (matched_bytes == stop->bytes) /* a match that did not count */
        matched_bytes = stop->fallback[matched_bytes];
    while (matched_bytes && stop->text[matched_bytes] != byte)
        matched_bytes = stop->fallback[matched_bytes];
    return matched_bytes + (stop->text[matched_bytes] == byte);
}

ls_detokenizer *ls_detokenizer_create(const ls_tokenizer *tokenizer, const char *const *stops,
                                      int stop_count) {
    ls_detokenizer *detokenizer = ls_alloc(1, sizeof *detokenizer);
    detokenizer->tokenizer = tokenizer;
    detokenizer->stops = ls_alloc((size_t)stop_count, sizeof *detokenizer->stops);
    detokenizer->stop_count = stop_count;
    detokenizer->owns_stops = true;
    detokenizer->matched_bytes = ls_alloc((size_t)stop_count, sizeof(size_t));
    for (int i = 0; i < stop_count; i++) {
        stop_string *stop = &detokenizer->stops[i];
        stop->text = ls_format("%s", stops[i]);
        stop->bytes = strlen(stop->text);
        stop->fallback = ls_alloc(stop->bytes + 1, sizeof *stop->fallback);
        /* Build KMP's failure table, by matching the stop string against itself. */
        for (size_t n = 2; n <= stop->bytes; n++)
            stop->fallback[n] = advance_match(stop, stop->fallback[n - 1], stop->text[n - 1]);
    }
    return detokenizer;
}

void ls_detokenizer_set_options(ls_detokenizer *detokenizer, ls_detokenizer_options options) {
    detokenizer->options = options;
}

ls_detokenizer *ls_detokenizer_fork(const ls_detokenizer *parent) {
    ls_detokenizer *detokenizer = ls_alloc(1, sizeof *detokenizer);
    *detokenizer =
        (ls_detokenizer){.tokenizer = parent->tokenizer,
                         .options = parent->options,
                         .stops = parent->stops,
                         .stop_count = parent->stop_count,
                         .matched_bytes = ls_alloc((size_t)parent->stop_count, sizeof(size_t))};
    return detokenizer;
}

void ls_detokenizer_destroy(ls_detokenizer *detokenizer) {
    if (!detokenizer)
        return;
    if (detokenizer->owns_stops) {
        for (int i = 0; i < detokenizer->stop_count; i++) {
            free(detokenizer->stops[i].text);
            free(detokenizer->stops[i].fallback);
        }
        free(detokenizer->stops);
    }
    free(detokenizer->matched_bytes);
    free(detokenizer->raw.text);
    free(detokenizer->text.text);
    free(detokenizer);
}

static void drop_front(ls_buffer *buffer, size_t bytes) {
    buffer->bytes -= bytes;
    if (bytes)
        memmove(buffer->text, buffer->text + bytes, buffer->bytes);
}

/* Moves the whole characters from `raw` to `text`. At the end of the text, an unfinished character
 * is moved too, as U+FFFD. */
static void move_whole_characters(ls_detokenizer *detokenizer, bool at_end) {
    ls_span raw = ls_contents(&detokenizer->raw);
    size_t moved_bytes = raw.bytes;
    if (at_end)
        ls_append_valid_utf8(&detokenizer->text, raw);
    else
        moved_bytes = ls_append_complete_utf8(&detokenizer->text, raw);
    drop_front(&detokenizer->raw, moved_bytes);
}

/* Searches the text from `offset` on, and truncates it at the stop string that is completed
 * first, or the longest of several that end at the same byte. The search goes byte by byte, so
 * token boundaries do not affect the result. */
static void truncate_at_stop(ls_detokenizer *detokenizer, size_t offset) {
    for (; offset < detokenizer->text.bytes; offset++) {
        size_t complete_bytes = 0;
        for (int i = 0; i < detokenizer->stop_count; i++) {
            const stop_string *stop = &detokenizer->stops[i];
            size_t *matched_bytes = &detokenizer->matched_bytes[i];
            *matched_bytes = advance_match(stop, *matched_bytes, detokenizer->text.text[offset]);
            if (*matched_bytes == stop->bytes && stop->bytes > complete_bytes) {
                complete_bytes = stop->bytes;
                detokenizer->matched_stop = i;
            }
        }
        if (complete_bytes && detokenizer->pushed_tokens > detokenizer->options.min_tokens) {
            detokenizer->text.bytes =
                offset + 1 - (detokenizer->options.keeps_stop_string ? 0 : complete_bytes);
            detokenizer->stopped = true;
        }
    }
}

/* Returns the text that has not been returned yet and can no longer be part of a stop string. With
 * `at_end`, no more tokens will come, so nothing is held back. */
static ls_text_delta next_delta(ls_detokenizer *detokenizer, bool at_end) {
    if (detokenizer->stopped)
        return (ls_text_delta){.text = "", .stopped = true};
    /* Compacting the buffer only when half of it has been returned keeps the total cost linear. */
    if (2 * detokenizer->emitted_bytes >= detokenizer->text.bytes) {
        drop_front(&detokenizer->text, detokenizer->emitted_bytes);
        detokenizer->emitted_bytes = 0;
    }
    size_t searched_bytes = detokenizer->text.bytes, held_bytes = 0;
    move_whole_characters(detokenizer, at_end);
    truncate_at_stop(detokenizer, searched_bytes);
    for (int i = 0; i < detokenizer->stop_count; i++) {
        if (at_end || detokenizer->stopped)
            detokenizer->matched_bytes[i] = 0;
        if (!detokenizer->options.keeps_stop_string)
            held_bytes = LS_MAX(held_bytes, detokenizer->matched_bytes[i]);
    }
    ls_span delta = ls_slice(ls_contents(&detokenizer->text), detokenizer->emitted_bytes,
                             detokenizer->text.bytes - held_bytes);
    detokenizer->emitted_bytes += delta.bytes;
    return (ls_text_delta){delta.text, delta.bytes, detokenizer->stopped};
}

ls_text_delta ls_detokenizer_push(ls_detokenizer *detokenizer, int32_t token) {
    if (detokenizer->stopped)
        return next_delta(detokenizer, false);
    detokenizer->pushed_tokens++;
    if (detokenizer->options.keeps_special_tokens)
        ls_tokenizer_token_bytes(detokenizer->tokenizer, token, &detokenizer->raw);
    else
        ls_tokenizer_decode_generated(detokenizer->tokenizer, token, &detokenizer->raw);
    return next_delta(detokenizer, false);
}

int ls_detokenizer_matched_stop(const ls_detokenizer *detokenizer) {
    return detokenizer->stopped ? detokenizer->matched_stop : -1;
}

ls_text_delta ls_detokenizer_finish(ls_detokenizer *detokenizer) {
    return next_delta(detokenizer, true);
}
