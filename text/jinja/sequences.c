/* The filters that apply to sequences. call->self is the value that is filtered. call->arguments
 * follow the signature in each function's comment, with LS_ABSENT for an omitted one, and
 * call->variant is the last column of the function's row in the table. An `attribute` is a dotted
 * path into each item, such as "function.name".
 *
 * `run` is the context of one rendering: ls_raise ends it with an error, and ls_charge_* count work
 * against its step limit. A value is "given" if it is neither None nor LS_ABSENT (omitted or
 * missing). What is written between ls_begin_string and ls_end_string becomes a string instead of
 * output. An iterator is a Python generator: reading its items consumes them. */
#include "base/numbers.h"
#include "text/jinja/builtins.h"

/* Flags in the variants of select, reject, selectattr and rejectattr. */
enum { REJECTS = 1, BY_ATTRIBUTE = 2 };

static ls_value length(const ls_call *call) {
    if (call->self.kind == LS_STRING)
        return ls_integer((int64_t)ls_count_characters(call->run, call->self));
    if (call->self.kind == LS_ITERATOR)
        ls_raise_type_error(call->run, "a value with a length", call->self);
    return ls_integer(ls_items_of(call->run, call->self).count);
}

static ls_value to_list(const ls_call *call) {
    return ls_to_list(call->run, call->self);
}

/* Returns the first item or character, or Undefined if there is none. An iterator keeps its other
 * items. */
static ls_value first(const ls_call *call) {
    ls_value sequence = call->self;
    if (sequence.kind == LS_STRING)
        sequence = ls_substring(sequence, 0, ls_character_offset(call->run, sequence, 1));
    ls_value items = ls_items_of(call->run, sequence);
    if (items.count && sequence.kind == LS_ITERATOR)
        *sequence.remaining = ls_subsequence(items, 1, items.count);
    return items.count ? ls_item_at(items, 0) : ls_undefined(ls_span_of(""));
}

/* Returns the last item or character, or Undefined if there is none. */
static ls_value last(const ls_call *call) {
    if (call->self.kind == LS_ITERATOR)
        ls_raise_type_error(call->run, "a sequence with a last item", call->self);
    ls_value sequence =
        call->self.kind == LS_STRING ? call->self : ls_to_list(call->run, call->self);
    return ls_get_item(call->run, sequence, ls_integer(-1));
}

/* As in Jinja, a string gives a string, an iterator gives a list, and anything else gives an
 * iterator. */
static ls_value reverse(const ls_call *call) {
    ls_value sequence =
        call->self.kind == LS_STRING ? call->self : ls_to_list(call->run, call->self);
    ls_value reversed = ls_get_slice(call->run, sequence, ls_none(), ls_none(), ls_integer(-1));
    return call->self.kind == LS_STRING || call->self.kind == LS_ITERATOR
               ? reversed
               : ls_new_iterator(call->run, reversed);
}

static ls_value pairs_of(ls_run *run, ls_value dict) {
    if (dict.kind != LS_DICT)
        ls_raise_type_error(run, "a dictionary", dict);
    return ls_table_pairs(run, dict.table);
}

/* Implements `items`: an iterator over a dictionary's (key, value) pairs, which is empty for
 * Undefined. */
static ls_value dict_items(const ls_call *call) {
    return ls_new_iterator(call->run, call->self.kind == LS_UNDEFINED
                                          ? ls_empty_sequence(LS_LIST)
                                          : pairs_of(call->run, call->self));
}

/* Returns the item's value at a dotted attribute path such as "function.name" or "calls.0", or the
 * item itself if no path is given. `fallback`, if given, replaces an undefined value. */
static ls_value value_at_path(ls_run *run, ls_value item, ls_value path, ls_value fallback) {
    if (!ls_is_given(path))
        return item;
    for (bool more = true; more;) {
        int64_t dot =
            path.kind == LS_STRING ? ls_find_first(run, path, 0, ls_literal_string(".")) : -1;
        more = dot >= 0;
        ls_value key = more ? ls_substring(path, 0, (size_t)dot) : path;
        bool is_index = key.kind == LS_STRING && key.count &&
                        !ls_strip(run, key, ls_literal_string("0123456789"), LS_LEFT).count;
        if (is_index)
            key = ls_parse_number(run, key, LS_INTEGER);
        item = ls_get_item(run, item, key);
        if (item.kind == LS_UNDEFINED && ls_is_given(fallback))
            item = fallback;
        if (more)
            path = ls_substring(path, (size_t)dot + 1, path.count);
    }
    return item;
}

/* Returns a list of each item's value at `path`. Strings are lower-cased unless
 * `case_sensitive`. */
static ls_value values_at_path(ls_run *run, ls_value items, ls_value path, bool case_sensitive) {
    ls_value keys = ls_empty_sequence(LS_LIST);
    for (size_t i = 0; i < items.count; i++) {
        ls_value key = value_at_path(run, items.items[i], path, ls_none());
        ls_list_append(run, &keys,
                       key.kind == LS_STRING && !case_sensitive ? ls_change_case(run, key, LS_LOWER)
                                                                : key);
    }
    return keys;
}

/* join(separator, attribute): concatenates the items, or that attribute of each, as text. */
static ls_value join(const ls_call *call) {
    ls_run *run = call->run;
    ls_value parts = values_at_path(run, ls_to_list(run, call->self), call->arguments[1],
                                    /*case_sensitive=*/true);
    ls_value separator = call->arguments[0].kind == LS_ABSENT
                             ? ls_literal_string("")
                             : ls_to_string(run, call->arguments[0]);
    size_t string_start = ls_begin_string(run);
    for (size_t i = 0; i < parts.count; i++) {
        if (i)
            ls_write(run, separator);
        ls_write_value(run, parts.items[i]);
    }
    return ls_end_string(run, string_start);
}

/* sum(attribute, start): adds the items, or that attribute of each, to `start` (0 if omitted). */
static ls_value sum(const ls_call *call) {
    ls_value terms = values_at_path(call->run, ls_to_list(call->run, call->self),
                                    call->arguments[0], /*case_sensitive=*/true);
    ls_value total = call->arguments[1].kind == LS_ABSENT ? ls_integer(0) : call->arguments[1];
    if (total.kind == LS_STRING)
        ls_raise_type_error(call->run, "a number or a list", total);
    for (size_t i = 0; i < terms.count; i++)
        total = ls_apply_operator(call->run, LS_ADD, total, terms.items[i]);
    return total;
}

/* min(case_sensitive, attribute) and max. The variant is the comparison that a better item
 * passes. */
static ls_value min_or_max(const ls_call *call) {
    ls_value items = ls_to_list(call->run, call->self);
    ls_value keys =
        values_at_path(call->run, items, call->arguments[1], ls_is_truthy(call->arguments[0]));
    size_t best = 0;
    for (size_t i = 1; i < items.count; i++)
        if (ls_apply_comparison(call->run, (ls_operator)call->variant, keys.items[i],
                                keys.items[best]))
            best = i;
    return items.count ? items.items[best] : ls_undefined(ls_span_of(""));
}

/* unique(case_sensitive, attribute): keeps the first of the items that are equal, or equal in that
 * attribute. */
static ls_value unique(const ls_call *call) {
    ls_run *run = call->run;
    ls_value items = ls_to_list(run, call->self), kept = ls_empty_sequence(LS_LIST);
    ls_value keys =
        values_at_path(run, items, call->arguments[1], ls_is_truthy(call->arguments[0]));
    ls_table *seen = ls_new_dict(run, 0).table;
    for (size_t i = 0; i < items.count; i++) {
        ls_table_set(run, seen, keys.items[i], ls_none());
        if (seen->count > kept.count) /* the key was new */
            ls_list_append(run, &kept, items.items[i]);
    }
    return ls_new_iterator(run, kept);
}

/* A bottom-up merge sort of indices. qsort is not stable, and a comparison that raises must not
 * jump out of it. */
ls_value ls_sort(ls_run *run, ls_value items, ls_value keys, bool descending) {
    size_t count = items.count;
    uint32_t *order = ls_run_alloc(run, count, 2 * sizeof *order), *merged = order + count;
    for (size_t i = 0; i < count; i++)
        order[i] = (uint32_t)i;
    for (size_t width = 1; width < count; width *= 2) {
        for (size_t begin = 0; begin < count; begin += 2 * width) {
            size_t middle = LS_MIN(begin + width, count), end = LS_MIN(middle + width, count);
            for (size_t i = begin, left = begin, right = middle; i < end; i++) {
                bool right_first =
                    left == middle ||
                    (right < end &&
                     ls_apply_comparison(run, descending ? LS_GREATER : LS_LESS,
                                         keys.items[order[right]], keys.items[order[left]]));
                merged[i] = order[right_first ? right++ : left++];
            }
        }
        memcpy(order, merged, count * sizeof *order);
    }
    ls_value sorted = ls_empty_sequence(LS_LIST);
    for (size_t i = 0; i < count; i++)
        ls_list_append(run, &sorted, items.items[order[i]]);
    return sorted;
}

/* Returns whether an optional boolean or integer argument is present and not zero. */
static bool is_flag_set(ls_run *run, ls_value argument) {
    return argument.kind != LS_ABSENT && ls_require_integer(run, argument);
}

/* sort(reverse, case_sensitive, attribute). `attribute` may be several comma-separated paths, so
 * each item's sort key is a list with one entry for each path. */
static ls_value sort(const ls_call *call) {
    ls_run *run = call->run;
    ls_value items = ls_to_list(run, call->self), paths = call->arguments[2],
             keys = ls_empty_sequence(LS_LIST);
    for (size_t i = 0; i < items.count; i++)
        ls_list_append(run, &keys, ls_empty_sequence(LS_LIST));
    for (int64_t comma = 0; comma >= 0;) {
        comma = paths.kind == LS_STRING ? ls_find_first(run, paths, 0, ls_literal_string(",")) : -1;
        ls_value path = comma < 0 ? paths : ls_substring(paths, 0, (size_t)comma);
        ls_value column = values_at_path(run, items, path, ls_is_truthy(call->arguments[1]));
        for (size_t i = 0; i < items.count; i++)
            ls_list_append(run, (ls_value *)&keys.items[i], column.items[i]);
        if (comma >= 0)
            paths = ls_substring(paths, (size_t)comma + 1, paths.count);
    }
    return ls_sort(run, items, keys, is_flag_set(run, call->arguments[0]));
}

/* dictsort(case_sensitive, by, reverse): returns the (key, value) pairs, sorted by "key" (the
 * default) or by "value". */
static ls_value sort_dict(const ls_call *call) {
    ls_run *run = call->run;
    ls_value pairs = pairs_of(run, call->self), by = call->arguments[1];
    if (by.kind != LS_ABSENT &&
        !ls_is_in_word_list(ls_bytes_of(ls_require_string(run, by)), "key value"))
        ls_raise(run, "`dictsort` sorts by key or by value");
    bool by_value = by.kind != LS_ABSENT && by.text[0] == 'v';
    ls_value column = ls_integer(by_value ? 1 : 0); /* an index into each (key, value) pair */
    return ls_sort(run, pairs, values_at_path(run, pairs, column, ls_is_truthy(call->arguments[0])),
                   is_flag_set(run, call->arguments[2]));
}

/* Removes and returns the call's first positional argument. `description` names it in the error if
 * there is none. */
static ls_value pop_first_argument(ls_call *call, const char *description) {
    if (!call->positional_count)
        ls_raise(call->run, "the filter needs %s", description);
    call->count--;
    call->positional_count--;
    call->keywords++;
    return *call->arguments++;
}

/* Implements map(attribute=...) and map("filter", ...). For an empty or false input, Jinja does not
 * even check the arguments. */
static ls_value map(const ls_call *call) {
    ls_run *run = call->run;
    ls_value results = ls_empty_sequence(LS_LIST);
    if (!ls_is_truthy(call->self))
        return ls_new_iterator(run, results);
    ls_value items = ls_items_of(run, call->self);
    ls_value path = ls_keyword_argument(call, ls_span_of("attribute")),
             fallback = ls_keyword_argument(call, ls_span_of("default"));
    bool by_path = path.kind != LS_ABSENT && call->count == 1 + (fallback.kind != LS_ABSENT);
    ls_call inner = *call;
    const ls_builtin *filter =
        by_path ? NULL
                : ls_require_filter_or_test(run, pop_first_argument(&inner, "a filter's name"),
                                            /*is_test=*/false);
    for (size_t i = 0; i < items.count; i++) {
        inner.self = ls_item_at(items, i);
        ls_list_append(run, &results,
                       filter ? ls_invoke(filter, inner)
                              : value_at_path(run, inner.self, path, fallback));
    }
    return ls_new_iterator(run, results);
}

/* select(test, ...) and reject, and selectattr(attribute, test, ...) and rejectattr. The remaining
 * arguments go to the test; without a test, an item passes if it is true. */
static ls_value select_items(const ls_call *call) {
    ls_run *run = call->run;
    ls_value kept = ls_empty_sequence(LS_LIST);
    if (!ls_is_truthy(call->self))
        return ls_new_iterator(run, kept);
    ls_value items = ls_items_of(run, call->self);
    ls_call inner = *call;
    ls_value path =
        call->variant & BY_ATTRIBUTE ? pop_first_argument(&inner, "an attribute") : ls_none();
    const ls_builtin *test =
        inner.positional_count
            ? ls_require_filter_or_test(run, pop_first_argument(&inner, "a test"), /*is_test=*/true)
            : NULL;
    for (size_t i = 0; i < items.count; i++) {
        ls_charge_steps(run, 1);
        inner.self = value_at_path(run, ls_item_at(items, i), path, ls_none());
        bool passes = ls_is_truthy(test ? ls_invoke(test, inner) : inner.self);
        if (call->variant & REJECTS ? !passes : passes)
            ls_list_append(run, &kept, ls_item_at(items, i));
    }
    return ls_new_iterator(run, kept);
}

const ls_builtin ls_sequence_filters[] = {
    {"length", length, "", 0},
    {"count", length, "", 0},
    {"list", to_list, "", 0},
    {"first", first, "", 0},
    {"last", last, "", 0},
    {"reverse", reverse, "", 0},
    {"items", dict_items, "", 0},
    {"join", join, "?d ?attribute", 0},
    {"sum", sum, "?attribute ?start", 0},
    {"min", min_or_max, "?case_sensitive ?attribute", LS_LESS},
    {"max", min_or_max, "?case_sensitive ?attribute", LS_GREATER},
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
