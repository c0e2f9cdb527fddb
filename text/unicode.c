#include "text/unicode.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/numbers.h"

enum { REPLACEMENT_CHARACTER = 0xfffd };

size_t ls_utf8_prefix(ls_span text, size_t *whole_bytes) {
    const uint8_t *bytes = (const uint8_t *)text.text;
    uint8_t lead = bytes[0];
    *whole_bytes = lead < 0x80 ? 1 : lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    if ((lead >= 0x80 && lead < 0xc2) || lead > 0xf4)
        return 0;
    /* The second byte's range rules out overlong forms, surrogates and what lies past U+10FFFF. */
    uint8_t lowest = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    uint8_t highest = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    size_t count = 1, limit = LS_MIN(*whole_bytes, text.bytes);
    for (; count < limit && bytes[count] >= lowest && bytes[count] <= highest; count++) {
        lowest = 0x80;
        highest = 0xbf;
    }
    return count;
}

size_t ls_utf8_valid_bytes(ls_span text) {
    size_t offset = 0;
    while (offset < text.bytes) {
        size_t whole_bytes = 1;
        if ((uint8_t)text.text[offset] >= 0x80) {
            size_t good_bytes = ls_utf8_prefix(ls_slice(text, offset, text.bytes), &whole_bytes);
            if (good_bytes < whole_bytes)
                break;
        }
        offset += whole_bytes;
    }
    return offset;
}

int32_t ls_previous_character(ls_span text, size_t *offset) {
    do
        --*offset;
    while ((text.text[*offset] & 0xc0) == 0x80);
    size_t start = *offset;
    return ls_next_character(text, &start);
}

void ls_append_character(ls_buffer *buffer, int32_t character) {
    uint8_t *end = (uint8_t *)ls_room(buffer, 4);
    buffer->bytes += (size_t)utf8proc_encode_char(character, end);
}

size_t ls_append_decided(ls_buffer *text, ls_span bytes) {
    for (ls_span rest = bytes;;) {
        size_t valid_bytes = ls_utf8_valid_bytes(rest), whole_bytes;
        ls_append(text, ls_slice(rest, 0, valid_bytes));
        rest = ls_slice(rest, valid_bytes, rest.bytes);
        size_t good_bytes = rest.bytes ? ls_utf8_prefix(rest, &whole_bytes) : 0;
        if (good_bytes == rest.bytes)
            return bytes.bytes - rest.bytes;
        ls_append_character(text, REPLACEMENT_CHARACTER);
        rest = ls_slice(rest, LS_MAX(good_bytes, 1), rest.bytes);
    }
}

void ls_append_valid(ls_buffer *text, ls_span bytes) {
    if (ls_append_decided(text, bytes) < bytes.bytes)
        ls_append_character(text, REPLACEMENT_CHARACTER);
}

int ls_compare_with_range(const void *character, const void *range) {
    int32_t key = *(const int32_t *)character;
    const ls_code_range *bounds = range;
    return (key > bounds->last) - (key < bounds->first);
}

bool ls_set_has(ls_character_set set, int32_t character) {
    return bsearch(&character, set.ranges, (size_t)set.count, sizeof *set.ranges,
                   ls_compare_with_range);
}

static const ls_code_range white_space[] = {
    {0x09, 0x0d},     {0x20, 0x20},     {0x85, 0x85},     {0xa0, 0xa0},     {0x1680, 0x1680},
    {0x2000, 0x200a}, {0x2028, 0x2029}, {0x202f, 0x202f}, {0x205f, 0x205f}, {0x3000, 0x3000}};
const ls_character_set ls_white_space = {white_space, LS_COUNT(white_space)};

/* The bytes that are not printable: 00..20, 7F..A0 and AD. */
enum { LOW_STAND_INS = 0x100, HIGH_STAND_INS = 0x121, SOFT_HYPHEN_STAND_IN = 0x143 };

static int32_t letter_of(uint8_t byte) {
    if (byte <= 0x20)
        return LOW_STAND_INS + byte;
    if (byte >= 0x7f && byte <= 0xa0)
        return HIGH_STAND_INS + byte - 0x7f;
    return byte == 0xad ? SOFT_HYPHEN_STAND_IN : byte;
}

void ls_spell_bytes(ls_span bytes, ls_buffer *spelling) {
    char *end = ls_room(spelling, 2 * bytes.bytes);
    for (size_t i = 0; i < bytes.bytes; i++) {
        int32_t letter = letter_of((uint8_t)bytes.text[i]);
        if (letter >= 0x80) {
            *end++ = (char)(0xc0 | letter >> 6);
            letter = 0x80 | (letter & 0x3f);
        }
        *end++ = (char)letter;
    }
    spelling->bytes = (size_t)(end - spelling->text);
}

bool ls_unspell_bytes(ls_span spelling, ls_buffer *bytes) {
    char *end = ls_room(bytes, spelling.bytes);
    for (size_t offset = 0; offset < spelling.bytes;) {
        int32_t letter = ls_next_character(spelling, &offset);
        uint8_t byte = letter == SOFT_HYPHEN_STAND_IN ? 0xad
                       : letter >= HIGH_STAND_INS     ? letter - HIGH_STAND_INS + 0x7f
                                                      : letter;
        if (letter_of(byte) != letter)
            return false;
        *end++ = (char)byte;
    }
    bytes->bytes = (size_t)(end - bytes->text);
    return true;
}
