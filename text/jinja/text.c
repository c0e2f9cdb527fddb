#include "text/jinja/text.h"

#include <utf8proc.h>

/* Room for the short pieces that usually follow a concatenation. */
enum { SPARE_BYTES = 32 };

ls_store *ls_new_store(ls_run *r, size_t capacity_bytes, bool with_marks) {
    ls_store *store = ls_run_alloc(r, 1, sizeof *store + capacity_bytes * (1 + with_marks));
    store->start = (char *)(store + 1);
    store->marks = store->start + capacity_bytes;
    store->capacity_bytes = capacity_bytes;
    return store;
}

bool ls_can_grow(const ls_store *store, const void *start, size_t bytes, size_t more_bytes) {
    return store && (const char *)start + bytes == store->start + store->used_bytes &&
           more_bytes <= store->capacity_bytes - store->used_bytes;
}

static const char *marks_of(ls_value string) {
    return string.store->marks + (string.text - string.store->start);
}

static void check_length(ls_run *r, size_t bytes) {
    if (bytes > r->bounds.text_bytes)
        ls_raise(r, "a text grows longer than %s", ls_size(r->bounds.text_bytes).text);
}

static void copy_out(ls_run *r, ls_value string, char *text, char *marks) {
    ls_spend_on_bytes(r, string.count);
    memcpy(text, string.text, string.count);
    if (string.store)
        memcpy(marks, marks_of(string), string.count);
    else
        memset(marks, string.typed, string.count);
}

void ls_write(ls_run *r, ls_value string) {
    ls_marked *out = &r->written;
    check_length(r, out->text.bytes + string.count);
    copy_out(r, string, ls_room(&out->text, string.count), ls_room(&out->marks, string.count));
    out->marks.bytes = out->text.bytes += string.count;
}

void ls_write_text(ls_run *r, const char *text, bool typed) {
    ls_write(r, ls_string(ls_span_of(text), typed));
}

void ls_write_character(ls_run *r, int32_t character, bool typed) {
    char text[4];
    size_t bytes = (size_t)utf8proc_encode_char(character, (uint8_t *)text);
    ls_write(r, ls_string((ls_span){text, bytes}, typed));
}

static ls_value empty_with_room(ls_run *r, size_t bytes) {
    ls_store *store = ls_new_store(r, bytes, true);
    return (ls_value){.kind = LS_STRING, .text = store->start, .store = store};
}

static void grow_in_place(ls_run *r, ls_value *string, ls_value more) {
    ls_store *store = string->store;
    copy_out(r, more, store->start + store->used_bytes, store->marks + store->used_bytes);
    store->used_bytes += more.count;
    string->count += more.count;
}

ls_value ls_take_written(ls_run *r, size_t position) {
    size_t bytes = ls_written(r) - position;
    if (!bytes)
        return ls_literal("");
    ls_store output = {.start = r->written.text.text, .marks = r->written.marks.text};
    ls_value string = empty_with_room(r, bytes);
    grow_in_place(
        r, &string,
        (ls_value){.count = (uint32_t)bytes, .text = output.start + position, .store = &output});
    r->written.text.bytes = r->written.marks.bytes = position;
    return string;
}

ls_value ls_concatenate(ls_run *r, ls_value a, ls_value b) {
    a.safe = b.safe = false;
    if (!a.count || !b.count)
        return a.count ? a : b;
    size_t bytes = (size_t)a.count + b.count;
    check_length(r, bytes);
    if (!ls_can_grow(a.store, a.text, a.count, b.count)) {
        bool outgrown = ls_can_grow(a.store, a.text, a.count, 0);
        ls_value moved = empty_with_room(r, bytes + (outgrown ? a.count : 0) + SPARE_BYTES);
        grow_in_place(r, &moved, a);
        a = moved;
    }
    grow_in_place(r, &a, b);
    return a;
}

ls_value ls_substring(ls_value string, size_t begin, size_t end) {
    string.text += begin;
    string.count = (uint32_t)(end - begin);
    return string;
}

bool ls_typed_at(ls_value string, size_t offset) {
    return string.store ? marks_of(string)[offset] : string.typed;
}

bool ls_holds_typed(ls_value v) {
    return v.kind == LS_STRING && v.store ? ls_any_typed(marks_of(v), v.count) : v.typed;
}

size_t ls_count_characters(ls_run *r, ls_value string) {
    ls_spend_on_bytes(r, string.count);
    size_t count = 0;
    for (size_t i = 0; i < string.count; i++)
        count += (string.text[i] & 0xc0) != 0x80;
    return count;
}

size_t ls_offset_of(ls_run *r, ls_value string, int64_t index) {
    size_t start = index < 0 ? string.count : 0, offset = start;
    for (; index > 0 && offset < string.count; index--)
        ls_next_character(ls_bytes_of(string), &offset);
    for (; index < 0 && offset > 0; index++)
        ls_previous_character(ls_bytes_of(string), &offset);
    ls_spend_on_bytes(r, start ? start - offset : offset);
    return offset;
}

int64_t ls_find_first(ls_run *r, ls_value string, size_t from, ls_value part) {
    const char *start = string.text + from;
    const char *found = memmem(start, string.count - from, part.text, part.count);
    ls_spend_on_bytes(r, found ? (size_t)(found - start) + part.count : string.count - from);
    return found ? found - string.text : -1;
}

int64_t ls_find_last(ls_run *r, ls_value string, size_t end, ls_value part) {
    int64_t offset = (int64_t)end - part.count;
    for (; offset >= 0 && part.count; offset--) {
        if (string.text[offset] != part.text[0])
            continue;
        ls_spend_on_bytes(r, part.count);
        if (memcmp(string.text + offset, part.text, part.count) == 0)
            break;
    }
    ls_spend_on_bytes(r, offset < 0 ? end : end - (size_t)offset);
    return offset < 0 ? -1 : offset;
}

bool ls_is_blank(int32_t character) {
    if (character < 0x80)
        return (character >= 0x1c && character <= ' ') || (character >= '\t' && character <= '\r');
    return ls_set_has(ls_white_space, character);
}

static bool is_stripped(ls_run *r, ls_value character, ls_value characters) {
    ls_spend(r, 1);
    if (ls_is_given(characters))
        return ls_find_first(r, characters, 0, character) >= 0;
    return ls_is_blank(ls_next_character(ls_bytes_of(character), &(size_t){0}));
}

ls_value ls_strip(ls_run *r, ls_value string, ls_value characters, int sides) {
    if (ls_is_given(characters))
        ls_need_string(r, characters);
    size_t begin = 0, end = string.count;
    for (size_t next = begin; sides & LS_LEFT && begin < end; begin = next) {
        ls_next_character(ls_bytes_of(string), &next);
        if (!is_stripped(r, ls_substring(string, begin, next), characters))
            break;
    }
    for (size_t next = end; sides & LS_RIGHT && begin < end; end = next) {
        ls_previous_character(ls_bytes_of(string), &next);
        if (!is_stripped(r, ls_substring(string, next, end), characters))
            break;
    }
    return ls_substring(string, begin, end);
}

static bool ends_line(int32_t c) {
    return (c >= '\n' && c <= '\r') || (c >= 0x1c && c <= 0x1e) || c == 0x85 || c == 0x2028 ||
           c == 0x2029;
}

ls_value ls_split_lines(ls_run *r, ls_value string, bool keep_ends) {
    ls_spend(r, string.count);
    ls_value lines = ls_empty(LS_LIST);
    size_t begin = 0;
    for (size_t next = 0; next < string.count;) {
        size_t end = next;
        int32_t character = ls_next_character(ls_bytes_of(string), &next);
        if (!ends_line(character))
            continue;
        next += character == '\r' && next < string.count && string.text[next] == '\n';
        ls_add_item(r, &lines, ls_substring(string, begin, keep_ends ? next : end));
        begin = next;
    }
    if (begin < string.count)
        ls_add_item(r, &lines, ls_substring(string, begin, string.count));
    return lines;
}

ls_value ls_replace(ls_run *r, ls_value string, ls_value old, ls_value new, int64_t most) {
    size_t position = ls_written(r), copied = 0, from = 0;
    int64_t done = 0;
    for (int64_t found;
         done != most && from <= string.count && (found = ls_find_first(r, string, from, old)) >= 0;
         done++) {
        ls_write(r, ls_substring(string, copied, (size_t)found));
        ls_write(r, new);
        from = copied = (size_t)found + old.count;
        /* The empty string is found before each character, and at the end. */
        if (!old.count && from < string.count)
            ls_next_character(ls_bytes_of(string), &from);
        else if (!old.count)
            from++;
    }
    if (!done)
        return string;
    ls_write(r, ls_substring(string, copied, string.count));
    return ls_take_written(r, position);
}
