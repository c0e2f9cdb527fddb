/* The methods of strings, lists and dictionaries. */
#include <utf8proc.h>

#include "text/jinja/builtins.h"

enum { MUST_FIND = 4 };

static ls_value text_argument(const ls_call *c, int index) {
    return ls_need_string(c->run, c->arguments[index]);
}

static int64_t limit_argument(const ls_call *c, int index) {
    return c->arguments[index].kind == LS_ABSENT ? -1
                                                 : ls_need_integer(c->run, c->arguments[index]);
}

static ls_value strip(const ls_call *c) {
    return ls_strip(c->run, c->self, c->arguments[0], c->variant);
}

static ls_value change_case(const ls_call *c) {
    return ls_change_case(c->run, c->self, (ls_case)c->variant);
}

static ls_value has_case(const ls_call *c) {
    return ls_boolean(ls_has_case(c->run, c->self, (ls_case)c->variant));
}

static ls_value is_space(const ls_call *c) {
    return ls_boolean(c->self.count && !ls_strip(c->run, c->self, ls_none(), LS_LEFT).count);
}

static ls_value is_digit(const ls_call *c) {
    ls_spend(c->run, c->self.count);
    for (size_t offset = 0; offset < c->self.count;) {
        utf8proc_category_t category =
            utf8proc_category(ls_next_character(ls_bytes_of(c->self), &offset));
        if (category == UTF8PROC_CATEGORY_NO)
            ls_raise(c->run, "`isdigit` is not supported for superscripts and the like");
        if (category != UTF8PROC_CATEGORY_ND)
            return ls_boolean(false);
    }
    return ls_boolean(c->self.count);
}

static ls_value replace(const ls_call *c) {
    return ls_replace(c->run, c->self, text_argument(c, 0), text_argument(c, 1),
                      limit_argument(c, 2));
}

static bool has_affix(ls_run *r, ls_value string, ls_value affix, int side) {
    size_t bytes = ls_need_string(r, affix).count,
           begin = side == LS_LEFT ? 0 : string.count - bytes;
    return bytes <= string.count && ls_equal(r, ls_substring(string, begin, begin + bytes), affix);
}

static ls_value has_any_affix(const ls_call *c) {
    ls_value choices = c->arguments[0];
    if (choices.kind != LS_TUPLE)
        return ls_boolean(has_affix(c->run, c->self, choices, c->variant));
    ls_spend(c->run, choices.count);
    for (size_t i = 0; i < choices.count; i++)
        if (has_affix(c->run, c->self, choices.items[i], c->variant))
            return ls_boolean(true);
    return ls_boolean(false);
}

static ls_value without(ls_value string, size_t bytes, int side) {
    return side == LS_LEFT ? ls_substring(string, bytes, string.count)
                           : ls_substring(string, 0, string.count - bytes);
}

static ls_value remove_affix(const ls_call *c) {
    bool present = has_affix(c->run, c->self, c->arguments[0], c->variant);
    return without(c->self, present ? c->arguments[0].count : 0, c->variant);
}

static int64_t find_from_side(ls_run *r, ls_value string, ls_value part, int side) {
    return side & LS_LEFT ? ls_find_first(r, string, 0, part)
                          : ls_find_last(r, string, string.count, part);
}

/* The part between the optional arguments `start` and `end`. False if they cross. */
static bool window_of(const ls_call *c, ls_value *window) {
    ls_value start = c->arguments[1];
    *window = ls_get_slice(c->run, c->self, start, c->arguments[2], ls_none());
    if (window->count || !ls_is_given(start))
        return true;
    ls_value head = ls_get_slice(c->run, c->self, ls_none(), c->arguments[2], ls_none());
    return window->text == head.text + head.count &&
           start.integer <= (int64_t)ls_count_characters(c->run, c->self);
}

static ls_value find(const ls_call *c) {
    ls_value part = text_argument(c, 0), window;
    int64_t offset = window_of(c, &window) ? find_from_side(c->run, window, part, c->variant) : -1;
    if (offset < 0 && c->variant & MUST_FIND)
        ls_raise(c->run, "the string lacks the part that is looked for");
    if (offset < 0)
        return ls_integer(-1);
    ls_value before = ls_substring(c->self, 0, (size_t)(window.text - c->self.text + offset));
    return ls_integer((int64_t)ls_count_characters(c->run, before));
}

static ls_value count_parts(const ls_call *c) {
    ls_value part = text_argument(c, 0), window;
    if (!window_of(c, &window))
        return ls_integer(0);
    if (!part.count)
        return ls_integer((int64_t)ls_count_characters(c->run, window) + 1);
    int64_t count = 0;
    for (int64_t at = 0; (at = ls_find_first(c->run, window, (size_t)at, part)) >= 0;
         at += part.count)
        count++;
    return ls_integer(count);
}

/* Takes the piece on that side of the separator off `rest`. Nothing if there is no separator. */
static ls_value cut_at(ls_run *r, ls_value *rest, ls_value separator, int side) {
    if (!ls_need_string(r, separator).count)
        ls_raise(r, "the separator is empty");
    int64_t offset = find_from_side(r, *rest, separator, side);
    if (offset < 0)
        return (ls_value){0};
    ls_value before = ls_substring(*rest, 0, (size_t)offset);
    ls_value after = ls_substring(*rest, (size_t)offset + separator.count, rest->count);
    *rest = side == LS_LEFT ? after : before;
    return side == LS_LEFT ? before : after;
}

/* The same for white space, with which `rest` does not begin on that side. */
static ls_value cut_word(ls_run *r, ls_value *rest, int side) {
    ls_span text = ls_bytes_of(*rest);
    size_t bytes = 0;
    for (size_t at = side == LS_LEFT ? 0 : text.bytes; bytes < text.bytes;) {
        if (ls_is_blank(side == LS_LEFT ? ls_next_character(text, &at)
                                        : ls_previous_character(text, &at)))
            break;
        bytes = side == LS_LEFT ? at : text.bytes - at;
    }
    ls_spend(r, bytes);
    ls_value word = without(*rest, text.bytes - bytes, side ^ (LS_LEFT | LS_RIGHT));
    *rest = ls_strip(r, without(*rest, bytes, side), ls_none(), side);
    return bytes ? word : (ls_value){0};
}

static ls_value in_reading_order(const ls_call *c, ls_value pieces) {
    return ls_get_slice(c->run, pieces, ls_none(), ls_none(),
                        ls_integer(c->variant == LS_LEFT ? 1 : -1));
}

static ls_value split(const ls_call *c) {
    ls_run *r = c->run;
    bool words = !ls_is_given(c->arguments[0]);
    ls_value rest = words ? ls_strip(r, c->self, ls_none(), c->variant) : c->self,
             pieces = ls_empty(LS_LIST);
    for (int64_t most = limit_argument(c, 1); pieces.count != most;) {
        ls_value piece =
            words ? cut_word(r, &rest, c->variant) : cut_at(r, &rest, c->arguments[0], c->variant);
        if (piece.kind == LS_ABSENT)
            break;
        ls_add_item(r, &pieces, piece);
    }
    if (rest.count || !words)
        ls_add_item(r, &pieces, rest);
    return in_reading_order(c, pieces);
}

static ls_value partition(const ls_call *c) {
    ls_value rest = c->self, pieces = ls_empty(LS_TUPLE), empty = ls_literal("");
    ls_value piece = cut_at(c->run, &rest, c->arguments[0], c->variant);
    bool found = piece.kind != LS_ABSENT;
    size_t begin = c->variant == LS_LEFT ? piece.count : rest.count;
    ls_add_item(c->run, &pieces, found ? piece : rest);
    ls_add_item(c->run, &pieces,
                found ? ls_substring(c->self, begin, begin + c->arguments[0].count) : empty);
    ls_add_item(c->run, &pieces, found ? rest : empty);
    return in_reading_order(c, pieces);
}

static ls_value split_lines(const ls_call *c) {
    return ls_split_lines(c->run, c->self, ls_truth(c->arguments[0]));
}

static ls_value join(const ls_call *c) {
    ls_value parts = ls_items_of(c->run, c->arguments[0]);
    size_t position = ls_written(c->run);
    for (size_t i = 0; i < parts.count; i++) {
        if (i)
            ls_write(c->run, c->self);
        ls_write(c->run, ls_need_string(c->run, ls_item_at(parts, i)));
    }
    return ls_take_written(c->run, position);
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
    {"count", count_parts, "sub ?start ?end", 0},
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

static ls_value search_items(const ls_call *c) {
    int64_t count = 0;
    for (size_t i = 0; i < c->self.count; i++) {
        count += ls_equal(c->run, c->self.items[i], c->arguments[0]);
        if (count && c->variant == MUST_FIND)
            return ls_integer((int64_t)i);
    }
    if (c->variant == MUST_FIND)
        ls_raise(c->run, "the list lacks the item that is looked for");
    return ls_integer(count);
}

/* Nothing can change the original. */
static ls_value copy(const ls_call *c) {
    if (c->self.kind == LS_TUPLE)
        ls_mismatch(c->run, "a list", c->self);
    return c->self;
}

const ls_builtin ls_array_methods[] = {
    {"index", search_items, "value", MUST_FIND},
    {"count", search_items, "value", 0},
    {"copy", copy, "", 0},
    {0},
};

enum { KEYS, VALUES, ITEMS };

static ls_value view(const ls_call *c) {
    const ls_table *table = c->self.table;
    const ls_value *items = c->variant == KEYS     ? table->keys
                            : c->variant == VALUES ? table->values
                                                   : ls_table_pairs(c->run, table).items;
    return (ls_value){.kind = LS_VIEW, .count = table->count, .items = items};
}

static ls_value get(const ls_call *c) {
    ls_value found = ls_table_get(c->run, c->self.table, c->arguments[0]);
    return found.kind != LS_ABSENT             ? found
           : c->arguments[1].kind != LS_ABSENT ? c->arguments[1]
                                               : ls_none();
}

const ls_builtin ls_dict_methods[] = {
    {"get", get, "key ?default", 0},
    {"items", view, "", ITEMS},
    {"keys", view, "", KEYS},
    {"values", view, "", VALUES},
    {"copy", copy, "", 0},
    {.name = "clear"},
    {.name = "pop"},
    {.name = "popitem"},
    {.name = "setdefault"},
    {.name = "update"},
    {0},
};
