/* The filters that go through items. */
#include "base/numbers.h"
#include "text/jinja/builtins.h"

enum { REJECTS = 1, BY_ATTRIBUTE = 2 };

static ls_value length(const ls_call *c) {
    if (c->self.kind == LS_STRING)
        return ls_integer((int64_t)ls_count_characters(c->run, c->self));
    if (c->self.kind == LS_ITERATOR)
        ls_mismatch(c->run, "something with a length", c->self);
    return ls_integer(ls_items_of(c->run, c->self).count);
}

static ls_value to_list(const ls_call *c) {
    return ls_list_of(c->run, c->self);
}

static ls_value first(const ls_call *c) {
    ls_value whole = c->self;
    if (whole.kind == LS_STRING)
        whole = ls_substring(whole, 0, ls_offset_of(c->run, whole, 1));
    ls_value items = ls_items_of(c->run, whole);
    if (items.count && whole.kind == LS_ITERATOR)
        *whole.rest = ls_items_between(items, 1, items.count);
    return items.count ? ls_item_at(items, 0) : ls_undefined(ls_span_of(""));
}

static ls_value last(const ls_call *c) {
    if (c->self.kind == LS_ITERATOR)
        ls_mismatch(c->run, "something with an end", c->self);
    ls_value whole = c->self.kind == LS_STRING ? c->self : ls_list_of(c->run, c->self);
    return ls_get_item(c->run, whole, ls_integer(-1));
}

static ls_value reverse(const ls_call *c) {
    ls_value whole = c->self.kind == LS_STRING ? c->self : ls_list_of(c->run, c->self);
    ls_value reversed = ls_get_slice(c->run, whole, ls_none(), ls_none(), ls_integer(-1));
    return c->self.kind == LS_STRING || c->self.kind == LS_ITERATOR ? reversed
                                                                    : ls_iterator(c->run, reversed);
}

static ls_value pairs_of(ls_run *r, ls_value dict) {
    if (dict.kind != LS_DICT)
        ls_mismatch(r, "a dictionary", dict);
    return ls_table_pairs(r, dict.table);
}

static ls_value entries(const ls_call *c) {
    return ls_iterator(c->run, c->self.kind == LS_UNDEFINED ? ls_empty(LS_LIST)
                                                            : pairs_of(c->run, c->self));
}

/* Follows a path such as "function.name" or "calls.0". */
static ls_value follow(ls_run *r, ls_value item, ls_value path, ls_value fallback) {
    if (!ls_is_given(path))
        return item;
    for (bool more = true; more;) {
        int64_t dot = path.kind == LS_STRING ? ls_find_first(r, path, 0, ls_literal(".")) : -1;
        ls_value key = (more = dot >= 0) ? ls_substring(path, 0, (size_t)dot) : path;
        if (key.kind == LS_STRING && key.count &&
            !ls_strip(r, key, ls_literal("0123456789"), LS_LEFT).count)
            key = ls_read_number(r, key, LS_INTEGER);
        item = ls_get_item(r, item, key);
        if (item.kind == LS_UNDEFINED && ls_is_given(fallback))
            item = fallback;
        if (more)
            path = ls_substring(path, (size_t)dot + 1, path.count);
    }
    return item;
}

/* What each item has at the path, in lower case if case is to be ignored. */
static ls_value keys_of(ls_run *r, ls_value items, ls_value path, bool keep_case) {
    ls_value keys = ls_empty(LS_LIST);
    for (size_t i = 0; i < items.count; i++) {
        ls_value key = follow(r, items.items[i], path, ls_none());
        ls_add_item(r, &keys,
                    key.kind == LS_STRING && !keep_case ? ls_change_case(r, key, LS_LOWER) : key);
    }
    return keys;
}

static ls_value join(const ls_call *c) {
    ls_run *r = c->run;
    ls_value parts = keys_of(r, ls_list_of(r, c->self), c->arguments[1], true);
    ls_value separator =
        c->arguments[0].kind == LS_ABSENT ? ls_literal("") : ls_string_of(r, c->arguments[0]);
    size_t position = ls_written(r);
    for (size_t i = 0; i < parts.count; i++) {
        if (i)
            ls_write(r, separator);
        ls_write_value(r, parts.items[i]);
    }
    return ls_take_written(r, position);
}

static ls_value sum(const ls_call *c) {
    ls_value terms = keys_of(c->run, ls_list_of(c->run, c->self), c->arguments[0], true);
    ls_value total = c->arguments[1].kind == LS_ABSENT ? ls_integer(0) : c->arguments[1];
    if (total.kind == LS_STRING)
        ls_mismatch(c->run, "a number or a list", total);
    for (size_t i = 0; i < terms.count; i++)
        total = ls_calculate(c->run, LS_ADD, total, terms.items[i]);
    return total;
}

static ls_value extreme(const ls_call *c) {
    ls_value items = ls_list_of(c->run, c->self);
    ls_value keys = keys_of(c->run, items, c->arguments[1], ls_truth(c->arguments[0]));
    size_t best = 0;
    for (size_t i = 1; i < items.count; i++)
        if (ls_holds(c->run, (ls_operator)c->variant, keys.items[i], keys.items[best]))
            best = i;
    return items.count ? items.items[best] : ls_undefined(ls_span_of(""));
}

static ls_value unique(const ls_call *c) {
    ls_run *r = c->run;
    ls_value items = ls_list_of(r, c->self), kept = ls_empty(LS_LIST);
    ls_value keys = keys_of(r, items, c->arguments[1], ls_truth(c->arguments[0]));
    ls_table *seen = ls_dict(r, 0).table;
    for (size_t i = 0; i < items.count; i++) {
        ls_table_set(r, seen, keys.items[i], ls_none());
        if (seen->count > kept.count)
            ls_add_item(r, &kept, items.items[i]);
    }
    return ls_iterator(r, kept);
}

/* A merge sort of indices, since qsort is not stable and a comparison may raise. */
ls_value ls_sort(ls_run *r, ls_value items, ls_value keys, bool descending) {
    size_t count = items.count;
    uint32_t *order = ls_run_alloc(r, count, 2 * sizeof *order), *merged = order + count;
    for (size_t i = 0; i < count; i++)
        order[i] = (uint32_t)i;
    for (size_t width = 1; width < count; width *= 2) {
        for (size_t begin = 0; begin < count; begin += 2 * width) {
            size_t middle = LS_MIN(begin + width, count), end = LS_MIN(middle + width, count);
            for (size_t i = begin, left = begin, right = middle; i < end; i++) {
                bool right_first =
                    left == middle ||
                    (right < end && ls_holds(r, descending ? LS_GREATER : LS_LESS,
                                             keys.items[order[right]], keys.items[order[left]]));
                merged[i] = order[right_first ? right++ : left++];
            }
        }
        memcpy(order, merged, count * sizeof *order);
    }
    ls_value sorted = ls_empty(LS_LIST);
    for (size_t i = 0; i < count; i++)
        ls_add_item(r, &sorted, items.items[order[i]]);
    return sorted;
}

static bool is_reversed(ls_run *r, ls_value argument) {
    return argument.kind != LS_ABSENT && ls_need_integer(r, argument);
}

/* The key is a list, with an entry for each of the paths between commas. */
static ls_value sort(const ls_call *c) {
    ls_run *r = c->run;
    ls_value items = ls_list_of(r, c->self), paths = c->arguments[2], keys = ls_empty(LS_LIST);
    for (size_t i = 0; i < items.count; i++)
        ls_add_item(r, &keys, ls_empty(LS_LIST));
    for (int64_t comma = 0; comma >= 0;) {
        comma = paths.kind == LS_STRING ? ls_find_first(r, paths, 0, ls_literal(",")) : -1;
        ls_value path = comma < 0 ? paths : ls_substring(paths, 0, (size_t)comma);
        ls_value column = keys_of(r, items, path, ls_truth(c->arguments[1]));
        for (size_t i = 0; i < items.count; i++)
            ls_add_item(r, (ls_value *)&keys.items[i], column.items[i]);
        if (comma >= 0)
            paths = ls_substring(paths, (size_t)comma + 1, paths.count);
    }
    return ls_sort(r, items, keys, is_reversed(r, c->arguments[0]));
}

static ls_value sort_dict(const ls_call *c) {
    ls_run *r = c->run;
    ls_value pairs = pairs_of(r, c->self), by = c->arguments[1];
    if (by.kind != LS_ABSENT && !ls_is_among(ls_bytes_of(ls_need_string(r, by)), "key value"))
        ls_raise(r, "`dictsort` sorts by key or by value");
    ls_value column = ls_integer(by.kind != LS_ABSENT && by.text[0] == 'v');
    return ls_sort(r, pairs, keys_of(r, pairs, column, ls_truth(c->arguments[0])),
                   is_reversed(r, c->arguments[2]));
}

/* Takes the first argument off a call. */
static ls_value shift(ls_call *call, const char *meaning) {
    if (!call->unnamed_count)
        ls_raise(call->run, "the filter needs %s", meaning);
    call->count--;
    call->unnamed_count--;
    call->keywords++;
    return *call->arguments++;
}

/* With nothing to go through, Jinja does not even look at the arguments. */
static ls_value map(const ls_call *c) {
    ls_run *r = c->run;
    ls_value results = ls_empty(LS_LIST);
    if (!ls_truth(c->self))
        return ls_iterator(r, results);
    ls_value items = ls_items_of(r, c->self);
    ls_value path = ls_named_argument(c, ls_span_of("attribute")),
             fallback = ls_named_argument(c, ls_span_of("default"));
    bool by_path = path.kind != LS_ABSENT && c->count == 1 + (fallback.kind != LS_ABSENT);
    ls_call inner = *c;
    const ls_builtin *filter =
        by_path ? NULL : ls_need_filter(r, shift(&inner, "a filter's name"), false);
    for (size_t i = 0; i < items.count; i++) {
        inner.self = ls_item_at(items, i);
        ls_add_item(r, &results,
                    filter ? ls_invoke(filter, inner) : follow(r, inner.self, path, fallback));
    }
    return ls_iterator(r, results);
}

static ls_value select_items(const ls_call *c) {
    ls_run *r = c->run;
    ls_value kept = ls_empty(LS_LIST);
    if (!ls_truth(c->self))
        return ls_iterator(r, kept);
    ls_value items = ls_items_of(r, c->self);
    ls_call inner = *c;
    ls_value path = c->variant & BY_ATTRIBUTE ? shift(&inner, "an attribute") : ls_none();
    const ls_builtin *test =
        inner.unnamed_count ? ls_need_filter(r, shift(&inner, "a test"), true) : NULL;
    for (size_t i = 0; i < items.count; i++) {
        ls_spend(r, 1);
        inner.self = follow(r, ls_item_at(items, i), path, ls_none());
        if (ls_truth(test ? ls_invoke(test, inner) : inner.self) != (c->variant & REJECTS))
            ls_add_item(r, &kept, ls_item_at(items, i));
    }
    return ls_iterator(r, kept);
}

const ls_builtin ls_sequence_filters[] = {
    {"length", length, "", 0},
    {"count", length, "", 0},
    {"list", to_list, "", 0},
    {"first", first, "", 0},
    {"last", last, "", 0},
    {"reverse", reverse, "", 0},
    {"items", entries, "", 0},
    {"join", join, "?d ?attribute", 0},
    {"sum", sum, "?attribute ?start", 0},
    {"min", extreme, "?case_sensitive ?attribute", LS_LESS},
    {"max", extreme, "?case_sensitive ?attribute", LS_GREATER},
    {"unique", unique, "?case_sensitive ?attribute", 0},
    {"sort", sort, "?reverse ?case_sensitive ?attribute", 0},
    {"dictsort", sort_dict, "?case_sensitive ?by ?reverse", 0},
    {"map", map, NULL, 0},
    {"select", select_items, NULL, 0},
    {"reject", select_items, NULL, REJECTS},
    {"selectattr", select_items, NULL, BY_ATTRIBUTE},
    {"rejectattr", select_items, NULL, BY_ATTRIBUTE | REJECTS},
    {0},
};
