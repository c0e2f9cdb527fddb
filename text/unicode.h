/* UTF-8, classes of characters, and the alphabet in which byte-level BPE spells bytes. */
#ifndef LOCKSTEP_TEXT_UNICODE_H
#define LOCKSTEP_TEXT_UNICODE_H

#include <stdint.h>

#include "text/span.h"

/* Counts the bytes at the start of `text` that a well-formed character may begin with: 0 to 4.
 * The character is whole if they come to *whole_bytes. `text` is not empty. */
size_t ls_utf8_prefix(ls_span text, size_t *whole_bytes);

/* The offset of the first character that is not well formed, or the text's length. */
size_t ls_utf8_valid_bytes(ls_span text);

/* Reads the character at *offset of valid UTF-8 and moves past it. */
static inline int32_t ls_next_character(ls_span text, size_t *offset) {
    int32_t character = (uint8_t)text.text[(*offset)++];
    if (character < 0x80)
        return character;
    int more = character < 0xe0 ? 1 : character < 0xf0 ? 2 : 3;
    for (character &= 0x3f >> more; more; more--)
        character = character << 6 | (text.text[(*offset)++] & 0x3f);
    return character;
}

/* Reads the character before *offset of valid UTF-8 and moves to its start. */
int32_t ls_previous_character(ls_span text, size_t *offset);

void ls_append_character(ls_buffer *buffer, int32_t character);

/* Appends bytes, with one U+FFFD for each longest stretch that begins no character. */
void ls_append_valid(ls_buffer *text, ls_span bytes);
/* The same, but leaves a last character that more bytes may complete. Returns the bytes taken. */
size_t ls_append_decided(ls_buffer *text, ls_span bytes);

typedef struct {
    int32_t first, last;
} ls_code_range;

/* For bsearch, with an int32_t as the key. */
int ls_compare_with_range(const void *character, const void *range);

/* Ranges in rising order. */
typedef struct {
    const ls_code_range *ranges;
    int count;
} ls_character_set;

bool ls_set_has(ls_character_set set, int32_t character);

/* Unicode's White_Space. Unlike PCRE2's \s, it lacks U+180E. */
extern const ls_character_set ls_white_space;

/* Appends a printable character for each byte: itself if it is printable in Latin-1, otherwise the
 * next from U+0100 on. */
void ls_spell_bytes(ls_span bytes, ls_buffer *spelling);

/* The reverse. Returns false, with nothing appended, at a character outside that alphabet. */
bool ls_unspell_bytes(ls_span spelling, ls_buffer *bytes);

#endif
