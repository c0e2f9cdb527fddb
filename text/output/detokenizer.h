/* Turns generated tokens into text as they come: whole characters only, and nothing that may yet
 * turn out to begin a stop string. The text continues a prompt, so a leading space stays. */
#ifndef LOCKSTEP_TEXT_OUTPUT_DETOKENIZER_H
#define LOCKSTEP_TEXT_OUTPUT_DETOKENIZER_H

#include "text/tokenizer/tokenizer.h"

typedef struct ls_stream ls_stream;

/* Valid UTF-8, which may hold NUL and is not terminated. It lives until the stream's next call. */
typedef struct {
    const char *text;
    size_t bytes;
    bool stopped; /* a stop string came next; the stream gives no more text */
} ls_piece;

/* Copies the stop strings, which are UTF-8 and not empty. The tokenizer outlives the stream. */
ls_stream *ls_stream_create(const ls_tokenizer *tokenizer, const char *const *stops,
                            int stop_count);
void ls_stream_destroy(ls_stream *stream);

/* Special tokens give no text, but for the tags around reasoning and tool calls. Nor do ids that
 * the tokenizer lacks. Bad bytes give U+FFFD. */
ls_piece ls_stream_push(ls_stream *stream, int32_t token);
/* Gives what was held back. */
ls_piece ls_stream_finish(ls_stream *stream);

#endif
