/* UTF-8 decoding and validation, character sets, and GPT-2's byte-to-character mapping, which
 * byte-level BPE uses. A "character" is a Unicode code point. */
#ifndef LOCKSTEP_TEXT_UNICODE_H
#define LOCKSTEP_TEXT_UNICODE_H

#include <stdint.h>

#include "base/span.h"

/* Examines the first character of `text`, which must not be empty. Sets *expected_bytes to the
 * length that its lead byte announces, and returns how many of those bytes are present and valid (0
 * to 4). The character is complete if the two are equal. */
size_t ls_utf8_check_first_character(ls_span text, size_t *expected_bytes);

/* Returns the length of the longest prefix that is valid UTF-8. */
size_t ls_utf8_valid_bytes(ls_span text);

/* Decodes the character at *offset and advances *offset past it. `text` must be valid UTF-8. */
static inline int32_t ls_next_character(ls_span text, size_t *offset) {
    int32_t character = (uint8_t)text.text[(*offset)++];
    if (character < 0x80)
        return character;
    int continuation_bytes = 1 + (character >= 0xe0) + (character >= 0xf0);
    character &= 0x3f >> continuation_bytes;
    for (int i = 0; i < continuation_bytes; i++)
        character = character << 6 | (text.text[(*offset)++] & 0x3f);
    return character;
}

/* Decodes the character that ends at *offset and moves *offset to its start. `text` must be valid
 * UTF-8. */
int32_t ls_previous_character(ls_span text, size_t *offset);

void ls_append_character(ls_buffer *buffer, int32_t character);

/* Appends arbitrary bytes as valid UTF-8: each maximal invalid sequence becomes one U+FFFD. */
void ls_append_valid_utf8(ls_buffer *text, ls_span bytes);
/* Like ls_append_valid_utf8, for streaming: it stops before an incomplete last character, which
 * later bytes may complete. Returns the number of bytes consumed. */
size_t ls_append_complete_utf8(ls_buffer *text, ls_span bytes);

/* An inclusive range of code points. */
typedef struct {
    int32_t first, last;
} ls_code_range;

/* A bsearch comparator for an int32_t character and an ls_code_range. */
int ls_compare_with_range(const void *character, const void *range);

/* A set of characters, as ranges in ascending order. */
typedef struct {
    const ls_code_range *ranges;
    int count;
} ls_character_set;

bool ls_character_set_contains(ls_character_set set, int32_t character);

/* Unicode's White_Space. Unlike PCRE2's \s, it lacks U+180E. */
extern const ls_character_set ls_white_space;

/* Appends one printable character for each byte, as GPT-2's bytes_to_unicode maps them. A byte that
 * is printable in Latin-1 maps to itself; the others map, in order, to U+0100 and up. */
void ls_byte_level_encode(ls_span bytes, ls_buffer *mapped);

/* Reverses ls_byte_level_encode. Returns false, and appends nothing, if a character is not in the
 * mapping. */
bool ls_byte_level_decode(ls_span mapped, ls_buffer *bytes);

#endif
