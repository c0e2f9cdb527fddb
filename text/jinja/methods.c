/* The Python methods of strings, lists and dictionaries. call->self is the object. call->arguments
 * follow the signature in each function's comment, with LS_ABSENT for an omitted one, and
 * call->variant is the last column of the function's row in the table. For string methods that come
 * in pairs, such as find and rfind, it is the side that they work from: LS_LEFT or LS_RIGHT.
 *
 * `run` is the context of one rendering: ls_raise ends it with an error, and ls_charge_* count work
 * against its step limit. A value is "given" if it is neither None nor LS_ABSENT (omitted or
 * missing). A string's `count` is its length in bytes. What is written between ls_begin_string and
 * ls_end_string becomes a string instead of output. */
#include <utf8proc.h>

#include "text/jinja/builtins.h"

/* A flag in the variant of `index` and `rindex`, which raise where `find` returns -1. */
enum { MUST_FIND = 4 };

static ls_value string_argument(const ls_call *call, int index) {
    return ls_require_string(call->run, call->arguments[index]);
}

/* Returns an optional count argument, or -1 (no limit) if it is omitted. */
static int64_t limit_argument(const ls_call *call, int index) {
    return call->arguments[index].kind == LS_ABSENT
               ? -1
               : ls_require_integer(call->run, call->arguments[index]);
}

/* strip(chars), lstrip and rstrip. */
static ls_value strip(const ls_call *call) {
    return ls_strip(call->run, call->self, call->arguments[0], call->variant);
}

/* Implements lower, upper, capitalize and title; the variant is the ls_case. */
static ls_value change_case(const ls_call *call) {
    return ls_change_case(call->run, call->self, (ls_case)call->variant);
}

/* Implements islower and isupper; the variant is the ls_case. */
static ls_value has_case(const ls_call *call) {
    return ls_boolean(ls_has_case(call->run, call->self, (ls_case)call->variant));
}

/* isspace(): the string is not empty, and stripping white space leaves nothing. */
static ls_value is_space(const ls_call *call) {
    return ls_boolean(call->self.count &&
                      !ls_strip(call->run, call->self, ls_none(), LS_LEFT).count);
}

/* isdigit(): the string is not empty, and has only decimal digits (Unicode's Nd). Python accepts
 * some other numerals (No) and not others, so those raise. */
static ls_value is_digit(const ls_call *call) {
    ls_charge_steps(call->run, call->self.count);
    for (size_t offset = 0; offset < call->self.count;) {
        utf8proc_category_t category =
            utf8proc_category(ls_next_character(ls_bytes_of(call->self), &offset));
        if (category == UTF8PROC_CATEGORY_NO)
            ls_raise(call->run, "`isdigit` is not supported for superscripts and the like");
        if (category != UTF8PROC_CATEGORY_ND)
            return ls_boolean(false);
    }
    return ls_boolean(call->self.count);
}

/* replace(old, new, count). */
static ls_value replace(const ls_call *call) {
    return ls_replace(call->run, call->self, string_argument(call, 0), string_argument(call, 1),
                      limit_argument(call, 2));
}

/* Returns whether `string` starts (LS_LEFT) or ends (LS_RIGHT) with `affix`. */
static bool has_affix(ls_run *run, ls_value string, ls_value affix, int side) {
    size_t bytes = ls_require_string(run, affix).count;
    if (bytes > string.count)
        return false;
    size_t begin = side == LS_LEFT ? 0 : string.count - bytes;
    return ls_equal(run, ls_substring(string, begin, begin + bytes), affix);
}

/* startswith(prefix) and endswith(suffix), which take a string or a tuple of strings. */
static ls_value has_any_affix(const ls_call *call) {
    ls_value choices = call->arguments[0];
    if (choices.kind != LS_TUPLE)
        return ls_boolean(has_affix(call->run, call->self, choices, call->variant));
    ls_charge_steps(call->run, choices.count);
    for (size_t i = 0; i < choices.count; i++)
        if (has_affix(call->run, call->self, choices.items[i], call->variant))
            return ls_boolean(true);
    return ls_boolean(false);
}

/* Returns the string without its first (LS_LEFT) or last (LS_RIGHT) `bytes` bytes. */
static ls_value drop_bytes(ls_value string, size_t bytes, int side) {
    return side == LS_LEFT ? ls_substring(string, bytes, string.count)
                           : ls_substring(string, 0, string.count - bytes);
}

/* removeprefix(prefix) and removesuffix(suffix). */
static ls_value remove_affix(const ls_call *call) {
    bool present = has_affix(call->run, call->self, call->arguments[0], call->variant);
    return drop_bytes(call->self, present ? call->arguments[0].count : 0, call->variant);
}

/* Returns the byte offset of the first occurrence of `part` if `side` has the LS_LEFT bit, or else
 * of the last. Returns -1 if there is none. */
static int64_t find_from_side(ls_run *run, ls_value string, ls_value part, int side) {
    return side & LS_LEFT ? ls_find_first(run, string, 0, part)
                          : ls_find_last(run, string, string.count, part);
}

/* Sets *window to self[start:end], for a method with the signature (sub, start, end). Returns false
 * if `start` is past `end` or past the string's end, where Python finds not even the empty
 * string. */
static bool get_search_window(const ls_call *call, ls_value *window) {
    ls_value start = call->arguments[1];
    *window = ls_get_slice(call->run, call->self, start, call->arguments[2], ls_none());
    if (window->count || !ls_is_given(start))
        return true;
    /* The window is empty, so check that it lies exactly at the end of self[:end]. */
    ls_value head = ls_get_slice(call->run, call->self, ls_none(), call->arguments[2], ls_none());
    return window->text == head.text + head.count &&
           start.integer <= (int64_t)ls_count_characters(call->run, call->self);
}

/* find(sub, start, end) and rfind, which return a character index or -1; and index and rindex
 * (MUST_FIND), which raise instead of returning -1. */
static ls_value find(const ls_call *call) {
    ls_value part = string_argument(call, 0), window;
    int64_t offset = get_search_window(call, &window)
                         ? find_from_side(call->run, window, part, call->variant)
                         : -1;
    if (offset < 0 && call->variant & MUST_FIND)
        ls_raise(call->run, "the substring was not found");
    if (offset < 0)
        return ls_integer(-1);
    ls_value before = ls_substring(call->self, 0, (size_t)(window.text - call->self.text + offset));
    return ls_integer((int64_t)ls_count_characters(call->run, before));
}

/* count(sub, start, end): counts the occurrences that do not overlap. The empty string occurs
 * before each character and at the end. */
static ls_value count_substrings(const ls_call *call) {
    ls_value part = string_argument(call, 0), window;
    if (!get_search_window(call, &window))
        return ls_integer(0);
    if (!part.count)
        return ls_integer((int64_t)ls_count_characters(call->run, window) + 1);
    int64_t count = 0;
    for (int64_t at = 0; (at = ls_find_first(call->run, window, (size_t)at, part)) >= 0;
         at += part.count)
        count++;
    return ls_integer(count);
}

/* Splits `rest` at the separator nearest to `side`. Returns the piece on that side, and leaves the
 * other in `rest`. Returns LS_ABSENT if the separator does not occur. */
static ls_value split_off_piece(ls_run *run, ls_value *rest, ls_value separator, int side) {
    if (!ls_require_string(run, separator).count)
        ls_raise(run, "the separator is empty");
    int64_t offset = find_from_side(run, *rest, separator, side);
    if (offset < 0)
        return ls_absent();
    ls_value before = ls_substring(*rest, 0, (size_t)offset);
    ls_value after = ls_substring(*rest, (size_t)offset + separator.count, rest->count);
    *rest = side == LS_LEFT ? after : before;
    return side == LS_LEFT ? before : after;
}

/* Removes and returns the word at `side` of `rest`, and strips the white space next to it. `rest`
 * must already be stripped on that side. Returns LS_ABSENT if no word is left. */
static ls_value split_off_word(ls_run *run, ls_value *rest, int side) {
    ls_span text = ls_bytes_of(*rest);
    size_t bytes = 0;
    for (size_t at = side == LS_LEFT ? 0 : text.bytes; bytes < text.bytes;) {
        if (ls_is_python_space(side == LS_LEFT ? ls_next_character(text, &at)
                                               : ls_previous_character(text, &at)))
            break;
        bytes = side == LS_LEFT ? at : text.bytes - at;
    }
    ls_charge_steps(run, bytes);
    int other_side = side == LS_LEFT ? LS_RIGHT : LS_LEFT;
    ls_value word = drop_bytes(*rest, text.bytes - bytes, other_side);
    *rest = ls_strip(run, drop_bytes(*rest, bytes, side), ls_none(), side);
    return bytes ? word : ls_absent();
}

/* Reverses the pieces if they were collected from the right. */
static ls_value in_reading_order(const ls_call *call, ls_value pieces) {
    return ls_get_slice(call->run, pieces, ls_none(), ls_none(),
                        ls_integer(call->variant == LS_LEFT ? 1 : -1));
}

/* split(sep, maxsplit) and rsplit. Without `sep`, they split at runs of white space and give no
 * empty pieces. */
static ls_value split(const ls_call *call) {
    ls_run *run = call->run;
    bool by_white_space = !ls_is_given(call->arguments[0]);
    ls_value rest =
        by_white_space ? ls_strip(run, call->self, ls_none(), call->variant) : call->self;
    ls_value pieces = ls_empty_sequence(LS_LIST);
    for (int64_t max_splits = limit_argument(call, 1); pieces.count != max_splits;) {
        ls_value piece = by_white_space
                             ? split_off_word(run, &rest, call->variant)
                             : split_off_piece(run, &rest, call->arguments[0], call->variant);
        if (piece.kind == LS_ABSENT)
            break;
        ls_list_append(run, &pieces, piece);
    }
    if (rest.count || !by_white_space)
        ls_list_append(run, &pieces, rest);
    return in_reading_order(call, pieces);
}

/* partition(sep) and rpartition: return (before, sep, after). The separator is cut from the string
 * itself, so it keeps the taint flags that mark text from the request. */
static ls_value partition(const ls_call *call) {
    ls_value rest = call->self, pieces = ls_empty_sequence(LS_TUPLE), empty = ls_literal_string("");
    ls_value piece = split_off_piece(call->run, &rest, call->arguments[0], call->variant);
    bool found = piece.kind != LS_ABSENT;
    size_t begin = call->variant == LS_LEFT ? piece.count : rest.count;
    ls_list_append(call->run, &pieces, found ? piece : rest);
    ls_list_append(call->run, &pieces,
                   found ? ls_substring(call->self, begin, begin + call->arguments[0].count)
                         : empty);
    ls_list_append(call->run, &pieces, found ? rest : empty);
    return in_reading_order(call, pieces);
}

/* splitlines(keepends). */
static ls_value split_lines(const ls_call *call) {
    return ls_split_lines(call->run, call->self, ls_is_truthy(call->arguments[0]));
}

/* join(iterable): concatenates the strings, with call->self between them. */
static ls_value join(const ls_call *call) {
    ls_value parts = ls_items_of(call->run, call->arguments[0]);
    size_t string_start = ls_begin_string(call->run);
    for (size_t i = 0; i < parts.count; i++) {
        if (i)
            ls_write(call->run, call->self);
        ls_write(call->run, ls_require_string(call->run, ls_item_at(parts, i)));
    }
    return ls_end_string(call->run, string_start);
}

const ls_builtin ls_string_methods[] = {
    {"strip", strip, "?chars", LS_LEFT | LS_RIGHT},
    {"lstrip", strip, "?chars", LS_LEFT},
    {"rstrip", strip, "?chars", LS_RIGHT},
    {"startswith", has_any_affix, "prefix", LS_LEFT},
    {"endswith", has_any_affix, "suffix", LS_RIGHT},
    {"removeprefix", remove_affix, "prefix", LS_LEFT},
    {"removesuffix", remove_affix, "suffix", LS_RIGHT},
    {"split", split, "?sep ?maxsplit", LS_LEFT},
    {"rsplit", split, "?sep ?maxsplit", LS_RIGHT},
    {"partition", partition, "sep", LS_LEFT},
    {"rpartition", partition, "sep", LS_RIGHT},
    {"splitlines", split_lines, "?keepends", 0},
    {"replace", replace, "old new ?count", 0},
    {"find", find, "sub ?start ?end", LS_LEFT},
    {"rfind", find, "sub ?start ?end", LS_RIGHT},
    {"index", find, "sub ?start ?end", LS_LEFT | MUST_FIND},
    {"rindex", find, "sub ?start ?end", LS_RIGHT | MUST_FIND},
    {"count", count_substrings, "sub ?start ?end", 0},
    {"lower", change_case, "", LS_LOWER},
    {"upper", change_case, "", LS_UPPER},
    {"capitalize", change_case, "", LS_CAPITALIZED},
    {"title", change_case, "", LS_TITLE},
    {"islower", has_case, "", LS_LOWER},
    {"isupper", has_case, "", LS_UPPER},
    {"isspace", is_space, "", 0},
    {"isdigit", is_digit, "", 0},
    {"join", join, "iterable", 0},
    {"format", ls_format_braces, NULL, 0},
    {0},
};

/* A list's index(value), whose variant is MUST_FIND, and count(value). */
static ls_value search_items(const ls_call *call) {
    int64_t count = 0;
    for (size_t i = 0; i < call->self.count; i++) {
        count += ls_equal(call->run, call->self.items[i], call->arguments[0]);
        if (count && call->variant == MUST_FIND)
            return ls_integer((int64_t)i);
    }
    if (call->variant == MUST_FIND)
        ls_raise(call->run, "the item is not in the list");
    return ls_integer(count);
}

/* Lists and dictionaries are immutable here, so a copy can be the value itself. */
static ls_value copy(const ls_call *call) {
    if (call->self.kind == LS_TUPLE)
        ls_raise_type_error(call->run, "a list", call->self);
    return call->self;
}

const ls_builtin ls_list_methods[] = {
    {"index", search_items, "value", MUST_FIND},
    {"count", search_items, "value", 0},
    {"copy", copy, "", 0},
    {0},
};

enum { KEYS, VALUES, ITEMS };

/* Implements keys(), values() and items(). */
static ls_value dict_view(const ls_call *call) {
    const ls_table *table = call->self.table;
    const ls_value *items = table->keys;
    if (call->variant == VALUES)
        items = table->values;
    else if (call->variant == ITEMS)
        items = ls_table_pairs(call->run, table).items;
    return (ls_value){.kind = LS_VIEW, .count = table->count, .items = items};
}

/* get(key, default). */
static ls_value dict_get(const ls_call *call) {
    ls_value found = ls_table_get(call->run, call->self.table, call->arguments[0]);
    if (found.kind != LS_ABSENT)
        return found;
    return call->arguments[1].kind != LS_ABSENT ? call->arguments[1] : ls_none();
}

const ls_builtin ls_dict_methods[] = {
    {"get", dict_get, "key ?default", 0},
    {"items", dict_view, "", ITEMS},
    {"keys", dict_view, "", KEYS},
    {"values", dict_view, "", VALUES},
    {"copy", copy, "", 0},
    /* Jinja's sandbox makes the mutating methods undefined. */
    {.name = "clear"},
    {.name = "pop"},
    {.name = "popitem"},
    {.name = "setdefault"},
    {.name = "update"},
    {0},
};
