/* The incremental detokenizer. It turns generated tokens into text as they come, and holds back
 * partial UTF-8 characters and text that may yet turn out to begin a stop string. The text
 * continues a prompt, so a leading space is kept. */
#ifndef LOCKSTEP_TEXT_OUTPUT_DETOKENIZER_H
#define LOCKSTEP_TEXT_OUTPUT_DETOKENIZER_H

#include "text/tokenizer/tokenizer.h"

typedef struct ls_detokenizer ls_detokenizer;

/* The text that one call releases: valid UTF-8, which may hold NUL and is not terminated. It lives
 * until the next call on its detokenizer. */
typedef struct {
    const char *text;
    size_t bytes;
    bool stopped; /* a stop string came next, so no more text will follow */
} ls_text_delta;

/* Copies the stop strings, which must be UTF-8 and not empty. The tokenizer must outlive the
 * detokenizer. */
ls_detokenizer *ls_detokenizer_create(const ls_tokenizer *tokenizer, const char *const *stops,
                                      int stop_count);
/* A zero selects the default of each. */
typedef struct {
    bool keeps_stop_string;    /* the text includes the stop string that ends it */
    bool keeps_special_tokens; /* the text spells out all special tokens */
    int min_tokens;            /* a stop string that ends within this many tokens does not count */
} ls_detokenizer_options;

/* Call it before the first token and the first fork. */
void ls_detokenizer_set_options(ls_detokenizer *detokenizer, ls_detokenizer_options options);
/* Returns a detokenizer for another choice of the same request. It starts with no text, and shares
 * the options and stop strings of `parent`, which must live for as long as it is given tokens. */
ls_detokenizer *ls_detokenizer_fork(const ls_detokenizer *parent);
void ls_detokenizer_destroy(ls_detokenizer *detokenizer);

/* Adds a token, and returns the text that is now final. By default, special tokens have no text,
 * except for the tags around reasoning and tool calls, and neither have ids that the tokenizer
 * lacks. Bytes that are not UTF-8 become U+FFFD. */
ls_text_delta ls_detokenizer_push(ls_detokenizer *detokenizer, int32_t token);
/* Returns the index of the stop string that has ended the text, or -1. */
int ls_detokenizer_matched_stop(const ls_detokenizer *detokenizer);
/* Ends the text, and returns what was still held back. */
ls_text_delta ls_detokenizer_finish(ls_detokenizer *detokenizer);

#endif
