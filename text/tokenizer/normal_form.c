#include "text/tokenizer/normal_form.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/numbers.h"
#include "text/tokenizer/recent.h"

enum {
    FIRST_COMBINING_MARK = 0x300, /* the first combining mark; text below it is already in NFC */
    LONGEST_DECOMPOSITION = 4,
    CHARACTER_BITS = 21,
};

/* Decomposed characters that are waiting to be reordered and composed. */
typedef struct {
    int32_t *characters;
    size_t count, capacity;
} character_list;

static uint64_t combining_class(int32_t character) {
    return (uint64_t)utf8proc_get_property(character)->combining_class;
}

static int compare_keys(const void *a, const void *b) {
    uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

/* Sorts combining marks by combining class, stably; utf8proc's own sort takes quadratic time. Each
 * sort key packs the class, the original index and the character, in that order. */
static void sort_marks(int32_t *marks, size_t count) {
    uint64_t *keys = ls_alloc(count, sizeof *keys);
    for (size_t i = 0; i < count; i++)
        keys[i] = combining_class(marks[i]) << 56 | i << CHARACTER_BITS | (uint64_t)marks[i];
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 0; i < count; i++)
        marks[i] = (int32_t)(keys[i] & ((1U << CHARACTER_BITS) - 1));
    free(keys);
}

/* Appends the character's canonical decomposition to `pending`. */
static void append_decomposed(character_list *pending, int32_t character) {
    pending->characters = ls_reserve(pending->characters, &pending->capacity,
                                     pending->count + LONGEST_DECOMPOSITION, sizeof character);
    pending->count +=
        (size_t)utf8proc_decompose_char(character, pending->characters + pending->count,
                                        LONGEST_DECOMPOSITION, UTF8PROC_DECOMPOSE, NULL);
}

/* Puts the pending characters in canonical order, composes them, and moves them to `composed`. */
static void compose_pending(character_list *pending, ls_buffer *composed) {
    if (pending->count == 0)
        return;
    int32_t *characters = pending->characters;
    for (size_t begin = 0, end; begin < pending->count; begin = end + 1) {
        for (end = begin; end < pending->count && combining_class(characters[end]);)
            end++;
        if (end - begin > 1)
            sort_marks(characters + begin, end - begin);
    }
    utf8proc_ssize_t count = utf8proc_normalize_utf32(characters, (utf8proc_ssize_t)pending->count,
                                                      UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    for (utf8proc_ssize_t i = 0; i < count; i++)
        ls_append_character(composed, characters[i]);
    pending->count = 0;
}

/* Returns whether NFC leaves the character unchanged and combines nothing with it or across it. The
 * tokenizers library normalizes by Unicode 9, so it treats every later character that way. */
static bool nfc_ignores(int32_t character) {
    /* The combining characters that Unicode 10 to 14 added, and U+11A7, which utf8proc would drop
     * after a Hangul syllable. */
    static const ls_code_range ranges[] = {
        {0x7fd, 0x7fd},     {0x898, 0x89f},     {0x8ca, 0x8d3},     {0x9fe, 0x9fe},
        {0xc3c, 0xc3c},     {0xd3b, 0xd3c},     {0xeba, 0xeba},     {0x11a7, 0x11a7},
        {0x1715, 0x1715},   {0x1abf, 0x1ace},   {0x1df6, 0x1dfa},   {0xa82c, 0xa82c},
        {0x10d24, 0x10d27}, {0x10eab, 0x10eac}, {0x10f46, 0x10f50}, {0x10f82, 0x10f85},
        {0x11070, 0x11070}, {0x1133b, 0x1133b}, {0x1145e, 0x1145e}, {0x11839, 0x1183a},
        {0x11930, 0x11943}, {0x119e0, 0x119e0}, {0x11a34, 0x11a34}, {0x11a47, 0x11a47},
        {0x11a99, 0x11a99}, {0x11d42, 0x11d45}, {0x11d97, 0x11d97}, {0x16ff0, 0x16ff1},
        {0x1e130, 0x1e136}, {0x1e2ae, 0x1e2ae}, {0x1e2ec, 0x1e2ef}};
    bool is_ideograph = character >= 0x3400 && character <= 0x9fff; /* a fast path for CJK */
    return is_ideograph ||
           ls_character_set_contains((ls_character_set){ranges, LS_COUNT(ranges)}, character) ||
           ls_recent_category(character);
}

/* Most text is already in NFC and is copied as it is. Only the characters that NFC may affect, and
 * the one before each run of them, are decomposed into `pending` and composed again. */
void ls_append_nfc(ls_span text, ls_buffer *composed) {
    character_list pending = {0};
    size_t copied = 0; /* the text before this offset is in `composed` or `pending` */
    for (size_t offset = 0, previous_start = 0; offset < text.bytes;) {
        size_t start = offset;
        int32_t character = ls_next_character(text, &offset);
        if (character >= FIRST_COMBINING_MARK && !nfc_ignores(character)) {
            if (copied < start) {
                /* The text since `copied` needs no work, except that its last character may combine
                 * with this one. */
                size_t after = previous_start;
                int32_t base = ls_next_character(text, &after);
                compose_pending(&pending, composed);
                ls_append(composed,
                          ls_slice(text, copied, nfc_ignores(base) ? start : previous_start));
                if (!nfc_ignores(base))
                    append_decomposed(&pending, base);
            }
            append_decomposed(&pending, character);
            copied = offset;
        }
        previous_start = start;
    }
    compose_pending(&pending, composed);
    ls_append(composed, ls_slice(text, copied, text.bytes));
    free(pending.characters);
}
