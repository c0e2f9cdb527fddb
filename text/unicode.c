#include "text/unicode.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/numbers.h"

enum { REPLACEMENT_CHARACTER = 0xfffd };

size_t ls_utf8_check_first_character(ls_span text, size_t *expected_bytes) {
    const uint8_t *bytes = (const uint8_t *)text.text;
    uint8_t lead = bytes[0];
    *expected_bytes = 1 + (lead >= 0x80) + (lead >= 0xe0) + (lead >= 0xf0);
    if ((lead >= 0x80 && lead < 0xc2) || lead > 0xf4)
        return 0;
    /* Continuation bytes are 80..BF, but after four lead bytes the first has a narrower range. */
    uint8_t lowest = 0x80, highest = 0xbf;
    if (lead == 0xe0)
        lowest = 0xa0; /* no overlong three-byte forms */
    else if (lead == 0xf0)
        lowest = 0x90; /* no overlong four-byte forms */
    else if (lead == 0xed)
        highest = 0x9f; /* no surrogates */
    else if (lead == 0xf4)
        highest = 0x8f; /* nothing past U+10FFFF */
    size_t count = 1, limit = LS_MIN(*expected_bytes, text.bytes);
    for (; count < limit && bytes[count] >= lowest && bytes[count] <= highest; count++) {
        lowest = 0x80;
        highest = 0xbf;
    }
    return count;
}

size_t ls_utf8_valid_bytes(ls_span text) {
    size_t offset = 0;
    while (offset < text.bytes) {
        size_t expected_bytes = 1;
        if ((uint8_t)text.text[offset] >= 0x80) {
            size_t prefix_bytes =
                ls_utf8_check_first_character(ls_slice(text, offset, text.bytes), &expected_bytes);
            if (prefix_bytes < expected_bytes)
                break;
        }
        offset += expected_bytes;
    }
    return offset;
}

/* Steps back over the continuation bytes, which have the form 10xxxxxx. */
int32_t ls_previous_character(ls_span text, size_t *offset) {
    do
        --*offset;
    while ((text.text[*offset] & 0xc0) == 0x80);
    size_t start = *offset;
    return ls_next_character(text, &start);
}

void ls_append_character(ls_buffer *buffer, int32_t character) {
    uint8_t *end = (uint8_t *)ls_buffer_reserve(buffer, 4);
    buffer->bytes += (size_t)utf8proc_encode_char(character, end);
}

size_t ls_append_complete_utf8(ls_buffer *text, ls_span bytes) {
    for (ls_span rest = bytes;;) {
        size_t valid_bytes = ls_utf8_valid_bytes(rest), expected_bytes;
        ls_append(text, ls_slice(rest, 0, valid_bytes));
        rest = ls_slice(rest, valid_bytes, rest.bytes);
        size_t prefix_bytes = rest.bytes ? ls_utf8_check_first_character(rest, &expected_bytes) : 0;
        if (prefix_bytes == rest.bytes) /* at most an incomplete character is left */
            return bytes.bytes - rest.bytes;
        ls_append_character(text, REPLACEMENT_CHARACTER);
        rest = ls_slice(rest, LS_MAX(prefix_bytes, 1), rest.bytes);
    }
}

void ls_append_valid_utf8(ls_buffer *text, ls_span bytes) {
    if (ls_append_complete_utf8(text, bytes) < bytes.bytes)
        ls_append_character(text, REPLACEMENT_CHARACTER);
}

int ls_compare_with_range(const void *character, const void *range) {
    int32_t key = *(const int32_t *)character;
    const ls_code_range *bounds = range;
    return (key > bounds->last) - (key < bounds->first);
}

bool ls_character_set_contains(ls_character_set set, int32_t character) {
    return bsearch(&character, set.ranges, (size_t)set.count, sizeof *set.ranges,
                   ls_compare_with_range);
}

static const ls_code_range white_space[] = {
    {0x09, 0x0d},     {0x20, 0x20},     {0x85, 0x85},     {0xa0, 0xa0},     {0x1680, 0x1680},
    {0x2000, 0x200a}, {0x2028, 0x2029}, {0x202f, 0x202f}, {0x205f, 0x205f}, {0x3000, 0x3000}};
const ls_character_set ls_white_space = {white_space, LS_COUNT(white_space)};

/* Where the byte-level mapping puts the unprintable bytes 00..20, 7F..A0 and AD. */
enum { MAPPED_00 = 0x100, MAPPED_7F = 0x121, MAPPED_AD = 0x143 };

/* Returns the printable character that GPT-2's byte-level mapping gives a byte. */
static int32_t byte_to_character(uint8_t byte) {
    if (byte <= 0x20)
        return MAPPED_00 + byte;
    if (byte >= 0x7f && byte <= 0xa0)
        return MAPPED_7F + byte - 0x7f;
    return byte == 0xad ? MAPPED_AD : byte;
}

void ls_byte_level_encode(ls_span bytes, ls_buffer *mapped) {
    char *end = ls_buffer_reserve(mapped, 2 * bytes.bytes);
    for (size_t i = 0; i < bytes.bytes; i++) {
        int32_t character = byte_to_character((uint8_t)bytes.text[i]);
        if (character >= 0x80) { /* two bytes of UTF-8 */
            *end++ = (char)(0xc0 | character >> 6);
            character = 0x80 | (character & 0x3f);
        }
        *end++ = (char)character;
    }
    mapped->bytes = (size_t)(end - mapped->text);
}

bool ls_byte_level_decode(ls_span mapped, ls_buffer *bytes) {
    char *end = ls_buffer_reserve(bytes, mapped.bytes);
    for (size_t offset = 0; offset < mapped.bytes;) {
        int32_t character = ls_next_character(mapped, &offset);
        uint8_t byte = (uint8_t)character; /* the cast undoes MAPPED_00 too */
        if (character == MAPPED_AD)
            byte = 0xad;
        else if (character >= MAPPED_7F)
            byte = (uint8_t)(character - MAPPED_7F + 0x7f);
        if (byte_to_character(byte) != character) /* no byte maps to this character */
            return false;
        *end++ = (char)byte;
    }
    bytes->bytes = (size_t)(end - bytes->text);
    return true;
}
