/* The "decoder" section of tokenizer.json, which turns vocabulary strings back into bytes. */
#ifndef LOCKSTEP_TEXT_TOKENIZER_DECODER_H
#define LOCKSTEP_TEXT_TOKENIZER_DECODER_H

#include <jansson.h>

#include "base/span.h"
#include "text/tokenizer/tokenizer.h"

/* Zero-initialise before use. */
typedef struct {
    int stage;                      /* while loading: the stage of the last component read */
    bool byte_level;                /* tokens use GPT-2's byte-to-character mapping */
    bool byte_fallback;             /* a token such as <0x41> decodes to that byte */
    ls_buffer marker, replacement;  /* each marker decodes to the replacement: U+2581 to a space */
    bool drops_first_token_markers; /* markers in a text's first token decode to nothing */
    ls_buffer strip_prefix;         /* removed from the start of a whole text */
    int strip_count;                /* the most copies of strip_prefix to remove */
} ls_decoder;

/* Reads the file's "decoder" section. */
bool ls_decoder_read(ls_decoder *decoder, json_t *component, ls_error *error);
void ls_decoder_free(ls_decoder *decoder);

/* Appends the bytes that one vocabulary string decodes to. `first` says whether the token is the
 * first of a whole text. */
void ls_decode_token_string(const ls_decoder *decoder, ls_span token_string, bool first,
                            ls_buffer *bytes);
/* Removes from a whole decoded text the prefix that encoding added, usually one space. */
ls_span ls_decoder_strip(const ls_decoder *decoder, ls_span text);

/* Appends a generated token's bytes. Like ls_tokenizer_token_bytes, but special tokens give none,
 * except for the reasoning and tool-call tags. */
void ls_tokenizer_decode_generated(const ls_tokenizer *tokenizer, int32_t id, ls_buffer *bytes);

#endif
