/* String operations for templates. A string's `count` is its length in bytes. Text is "tainted" if
 * it came from the request, so that it may not become a control token. A string either has one
 * `tainted` flag, or lies in a shared "backing buffer", which has a flag for each byte and may have
 * room to grow.
 *
 * `run` is the context of one rendering: ls_raise ends it with an error, and ls_charge_* count work
 * against its step limit. The ls_write* functions append to its output. What is written between
 * ls_begin_string and ls_end_string becomes a string instead of output. */
#include "text/jinja/text.h"

#include <utf8proc.h>

/* Extra capacity for the short pieces that often follow a concatenation. */
enum { SPARE_BYTES = 32 };

ls_backing_buffer *ls_new_backing_buffer(ls_run *run, size_t capacity_bytes, bool with_taint) {
    /* One allocation holds the struct, the contents and then any taint flags. */
    ls_backing_buffer *backing =
        ls_run_alloc(run, 1, sizeof *backing + capacity_bytes * (1 + with_taint));
    backing->start = (char *)(backing + 1);
    backing->taint = backing->start + capacity_bytes;
    backing->capacity_bytes = capacity_bytes;
    return backing;
}

bool ls_can_grow_in_place(const ls_backing_buffer *backing, const void *start, size_t bytes,
                          size_t more_bytes) {
    return backing && (const char *)start + bytes == backing->start + backing->used_bytes &&
           more_bytes <= backing->capacity_bytes - backing->used_bytes;
}

/* Returns the taint flags of a string that has a backing buffer. */
static const char *taint_of(ls_value string) {
    return string.backing->taint + (string.text - string.backing->start);
}

static void raise_if_too_long(ls_run *run, size_t bytes) {
    if (bytes > run->limits.text_bytes)
        ls_raise(run, "a string or the output grows longer than %s, which is the limit",
                 ls_size(run->limits.text_bytes).text);
}

/* Copies the string's bytes to `text`, and a taint flag for each byte to `taint`. */
static void copy_with_taint(ls_run *run, ls_value string, char *text, char *taint) {
    ls_charge_bytes(run, string.count);
    memcpy(text, string.text, string.count);
    if (string.backing)
        memcpy(taint, taint_of(string), string.count);
    else
        memset(taint, string.tainted, string.count);
}

void ls_write(ls_run *run, ls_value string) {
    ls_tainted_text *out = &run->output;
    raise_if_too_long(run, out->text.bytes + string.count);
    copy_with_taint(run, string, ls_buffer_reserve(&out->text, string.count),
                    ls_buffer_reserve(&out->taint, string.count));
    out->text.bytes += string.count;
    out->taint.bytes = out->text.bytes;
}

void ls_write_text(ls_run *run, const char *text, bool tainted) {
    ls_write(run, ls_string(ls_span_of(text), tainted));
}

void ls_write_character(ls_run *run, int32_t character, bool tainted) {
    char text[4];
    size_t bytes = (size_t)utf8proc_encode_char(character, (uint8_t *)text);
    ls_write(run, ls_string((ls_span){text, bytes}, tainted));
}

static ls_value new_string_with_capacity(ls_run *run, size_t bytes) {
    ls_backing_buffer *backing = ls_new_backing_buffer(run, bytes, /*with_taint=*/true);
    return (ls_value){.kind = LS_STRING, .text = backing->start, .backing = backing};
}

/* Appends `more` to a string that ends where the used part of its backing buffer ends. The buffer
 * must have room. */
static void grow_in_place(ls_run *run, ls_value *string, ls_value more) {
    ls_backing_buffer *backing = string->backing;
    copy_with_taint(run, more, backing->start + backing->used_bytes,
                    backing->taint + backing->used_bytes);
    backing->used_bytes += more.count;
    string->count += more.count;
}

ls_value ls_end_string(ls_run *run, size_t string_start) {
    /* ls_begin_string changes nothing: it returns the output's current length. */
    size_t bytes = ls_begin_string(run) - string_start;
    if (!bytes)
        return ls_literal_string("");
    /* View the end of the output as a string, to copy it with its taint flags. */
    ls_backing_buffer output = {.start = run->output.text.text, .taint = run->output.taint.text};
    ls_value tail = {
        .count = (uint32_t)bytes, .text = output.start + string_start, .backing = &output};
    ls_value string = new_string_with_capacity(run, bytes);
    grow_in_place(run, &string, tail);
    run->output.text.bytes = run->output.taint.bytes = string_start;
    return string;
}

ls_value ls_concatenate(ls_run *run, ls_value a, ls_value b) {
    a.is_markup = b.is_markup = false;
    if (!a.count || !b.count)
        return a.count ? a : b;
    size_t bytes = (size_t)a.count + b.count;
    raise_if_too_long(run, bytes);
    if (!ls_can_grow_in_place(a.backing, a.text, a.count, b.count)) {
        /* A string that has filled its buffer is probably being built piece by piece, so double
         * it. */
        bool outgrown = ls_can_grow_in_place(a.backing, a.text, a.count, 0);
        ls_value moved =
            new_string_with_capacity(run, bytes + (outgrown ? a.count : 0) + SPARE_BYTES);
        grow_in_place(run, &moved, a);
        a = moved;
    }
    grow_in_place(run, &a, b);
    return a;
}

ls_value ls_substring(ls_value string, size_t begin, size_t end) {
    string.text += begin;
    string.count = (uint32_t)(end - begin);
    return string;
}

bool ls_is_tainted_at(ls_value string, size_t offset) {
    return string.backing ? taint_of(string)[offset] : string.tainted;
}

bool ls_has_taint(ls_value value) {
    return value.kind == LS_STRING && value.backing ? ls_any_tainted(taint_of(value), value.count)
                                                    : value.tainted;
}

size_t ls_count_characters(ls_run *run, ls_value string) {
    ls_charge_bytes(run, string.count);
    size_t count = 0;
    for (size_t i = 0; i < string.count; i++)
        count += (string.text[i] & 0xc0) != 0x80; /* not a UTF-8 continuation byte */
    return count;
}

size_t ls_character_offset(ls_run *run, ls_value string, int64_t index) {
    size_t start = index < 0 ? string.count : 0, offset = start;
    for (; index > 0 && offset < string.count; index--)
        ls_next_character(ls_bytes_of(string), &offset);
    for (; index < 0 && offset > 0; index++)
        ls_previous_character(ls_bytes_of(string), &offset);
    ls_charge_bytes(run, start ? start - offset : offset);
    return offset;
}

int64_t ls_find_first(ls_run *run, ls_value string, size_t from, ls_value part) {
    const char *start = string.text + from;
    const char *found = memmem(start, string.count - from, part.text, part.count);
    ls_charge_bytes(run, found ? (size_t)(found - start) + part.count : string.count - from);
    return found ? found - string.text : -1;
}

int64_t ls_find_last(ls_run *run, ls_value string, size_t end, ls_value part) {
    int64_t offset = (int64_t)end - part.count;
    for (; offset >= 0 && part.count; offset--) {
        if (string.text[offset] != part.text[0])
            continue;
        ls_charge_bytes(run, part.count);
        if (memcmp(string.text + offset, part.text, part.count) == 0)
            break;
    }
    ls_charge_bytes(run, offset < 0 ? end : end - (size_t)offset);
    return offset < 0 ? -1 : offset;
}

bool ls_is_python_space(int32_t character) {
    if (character < 0x80)
        return (character >= 0x1c && character <= ' ') || (character >= '\t' && character <= '\r');
    return ls_character_set_contains(ls_white_space, character);
}

/* Returns whether the one-character string `character` occurs in `characters` or, if that is
 * omitted or None, is white space. */
static bool should_strip(ls_run *run, ls_value character, ls_value characters) {
    ls_charge_steps(run, 1);
    if (ls_is_given(characters))
        return ls_find_first(run, characters, 0, character) >= 0;
    return ls_is_python_space(ls_next_character(ls_bytes_of(character), &(size_t){0}));
}

ls_value ls_strip(ls_run *run, ls_value string, ls_value characters, int sides) {
    if (ls_is_given(characters))
        ls_require_string(run, characters);
    size_t begin = 0, end = string.count;
    for (size_t next = begin; sides & LS_LEFT && begin < end; begin = next) {
        ls_next_character(ls_bytes_of(string), &next);
        if (!should_strip(run, ls_substring(string, begin, next), characters))
            break;
    }
    for (size_t next = end; sides & LS_RIGHT && begin < end; end = next) {
        ls_previous_character(ls_bytes_of(string), &next);
        if (!should_strip(run, ls_substring(string, next, end), characters))
            break;
    }
    return ls_substring(string, begin, end);
}

/* Returns whether Python's splitlines breaks at this character. */
static bool ends_line(int32_t c) {
    return (c >= '\n' && c <= '\r') || (c >= 0x1c && c <= 0x1e) || c == 0x85 || c == 0x2028 ||
           c == 0x2029;
}

ls_value ls_split_lines(ls_run *run, ls_value string, bool keep_ends) {
    ls_charge_steps(run, string.count);
    ls_value lines = ls_empty_sequence(LS_LIST);
    size_t begin = 0;
    for (size_t next = 0; next < string.count;) {
        size_t end = next;
        int32_t character = ls_next_character(ls_bytes_of(string), &next);
        if (!ends_line(character))
            continue;
        if (character == '\r' && next < string.count && string.text[next] == '\n')
            next++;
        ls_list_append(run, &lines, ls_substring(string, begin, keep_ends ? next : end));
        begin = next;
    }
    if (begin < string.count)
        ls_list_append(run, &lines, ls_substring(string, begin, string.count));
    return lines;
}

ls_value ls_replace(ls_run *run, ls_value string, ls_value old, ls_value new, int64_t max_count) {
    /* Bytes before `copied` have been written, and the next search starts at `from`. */
    size_t string_start = ls_begin_string(run), copied = 0, from = 0;
    int64_t replaced = 0;
    for (; replaced != max_count && from <= string.count; replaced++) {
        int64_t found = ls_find_first(run, string, from, old);
        if (found < 0)
            break;
        ls_write(run, ls_substring(string, copied, (size_t)found));
        ls_write(run, new);
        from = copied = (size_t)found + old.count;
        /* The empty string is found before each character, and at the end. */
        if (!old.count && from < string.count)
            ls_next_character(ls_bytes_of(string), &from);
        else if (!old.count)
            from++;
    }
    if (!replaced)
        return string;
    ls_write(run, ls_substring(string, copied, string.count));
    return ls_end_string(run, string_start);
}
