/* The bytes that a token stands for in the middle of a text. */
#ifndef LOCKSTEP_TEXT_TOKENIZER_DECODER_H
#define LOCKSTEP_TEXT_TOKENIZER_DECODER_H

#include <jansson.h>

#include "text/span.h"
#include "text/tokenizer/tokenizer.h"

/* Start from zeros. */
typedef struct {
    int stage;               /* of the last component read */
    bool byte_level;         /* tokens are spelled in the byte-level alphabet */
    bool byte_fallback;      /* <0x41> stands for that byte */
    ls_buffer mark, meaning; /* the one stands for the other, as U+2581 does for a space */
    bool drops_first_marks;  /* those in a text's first token stand for nothing */
    ls_buffer stripped;      /* a text loses this from its start, */
    json_int_t strip_count;  /* at most so many times */
} ls_decoder;

/* Reads the file's "decoder". */
bool ls_decoder_read(ls_decoder *decoder, json_t *component, ls_error *error);
void ls_decoder_free(ls_decoder *decoder);

void ls_decode_spelling(const ls_decoder *decoder, ls_span spelling, bool first, ls_buffer *bytes);
/* Takes off what encoding put in front of a whole text. */
ls_span ls_decoder_strip(const ls_decoder *decoder, ls_span text);

/* ls_tokenizer_spell for generated text, from which special tokens are left out. */
void ls_tokenizer_decode(const ls_tokenizer *tokenizer, int32_t id, ls_buffer *bytes);

#endif
