/* Attribute access (a.b), subscripts (a[b]) and slices (a[b:c:d]).
 *
 * `run` is the context of one rendering: ls_raise ends it with an error, and ls_charge_* count work
 * against its step limit. LS_ABSENT means no value at all, unlike Python's None and Jinja's
 * Undefined. A value is "given" if it is neither None nor LS_ABSENT. A "Markup" string is one that
 * went through the `safe` or `escape` filter. A string's `count` is its length in bytes. */
#include "base/numbers.h"
#include "text/jinja/evaluate.h"

enum { METHOD_STEPS = 4 };

/* Attributes that Python has and this interpreter lacks. Using one raises an error, because
 * treating it as undefined would silently render a different text. */
static const char unsupported_string_attributes[] =
    "casefold center encode expandtabs format_map isalnum isalpha isascii isdecimal isidentifier "
    "isnumeric isprintable istitle ljust maketrans rjust swapcase translate zfill";
static const char unsupported_number_attributes[] =
    "as_integer_ratio bit_count bit_length conjugate denominator "
    "hex imag is_integer numerator real to_bytes";

/* Returns the owner's method of that name, bound to the owner, or LS_ABSENT if it has none. A
 * method that Jinja's sandbox hides is Undefined, and one that only Python has raises. */
static ls_value bind_method(ls_run *run, ls_value owner, ls_span name) {
    /* Other types have longer lists of names to search than a dictionary. */
    ls_charge_steps(run, owner.kind == LS_DICT ? METHOD_STEPS : 16 * METHOD_STEPS);
    const ls_builtin *method = NULL;
    const char *unsupported = "";
    if (owner.kind == LS_DICT) {
        method = ls_find_builtin(ls_dict_methods, name);
    } else if (owner.kind == LS_STRING) {
        method = ls_find_builtin(ls_string_methods, name);
        unsupported = unsupported_string_attributes;
    } else if (ls_is_list_or_tuple(owner)) {
        method = ls_find_builtin(ls_list_methods, name);
    } else if (owner.kind == LS_LOOP) {
        method = ls_find_builtin(ls_loop_methods, name);
        unsupported = "changed";
    } else if (ls_is_number(owner)) {
        unsupported = unsupported_number_attributes;
    } else if (owner.kind == LS_RANGE || owner.kind == LS_MACRO) {
        unsupported = "arguments count index name start step stop";
    }
    if (!method && ls_is_in_word_list(name, unsupported))
        ls_raise(run, "the attribute `%.*s` is not supported", LS_EXCERPT(name));
    if (!method)
        return ls_absent();
    if (!method->function)
        return ls_undefined(name);
    ls_raise_if_markup(run, owner);
    ls_value *self = ls_run_alloc(run, 1, sizeof *self);
    *self = owner;
    return (ls_value){.kind = LS_BUILTIN, .builtin = method, .self = self};
}

ls_value ls_get_attribute(ls_run *run, ls_value owner, ls_value name) {
    ls_require_defined(run, owner);
    ls_span word = ls_bytes_of(name);
    ls_value found = ls_absent();
    if (owner.kind == LS_NAMESPACE)
        found = ls_table_get(run, owner.table, name);
    else if (owner.kind == LS_LOOP)
        found = ls_loop_attribute(run, owner.loop, word);
    if (found.kind == LS_ABSENT)
        found = bind_method(run, owner, word);
    if (found.kind == LS_ABSENT && owner.kind == LS_DICT)
        found = ls_table_get(run, owner.table, name);
    return found.kind == LS_ABSENT ? ls_undefined(word) : found;
}

/* Returns string[index], which counts characters and may be negative, or Undefined if it is out of
 * range. */
static ls_value character_at(ls_run *run, ls_value string, int64_t index) {
    size_t begin = ls_character_offset(run, string, index), end = begin;
    /* ls_character_offset clamps, so an index before the start looks like the first character's. */
    bool before_start =
        index < 0 && begin == 0 && index < -(int64_t)ls_count_characters(run, string);
    if (begin == string.count || before_start)
        return ls_undefined(ls_span_of(""));
    ls_next_character(ls_bytes_of(string), &end);
    return ls_substring(string, begin, end);
}

ls_value ls_get_item(ls_run *run, ls_value owner, ls_value key) {
    ls_require_defined(run, owner);
    /* The kinds up to LS_STRING are the scalars. */
    bool is_hashable = key.kind <= LS_STRING || key.kind == LS_TUPLE;
    if (owner.kind == LS_DICT && is_hashable) {
        ls_value found = ls_table_get(run, owner.table, key);
        if (found.kind != LS_ABSENT)
            return found;
    } else if (owner.kind == LS_STRING && ls_is_integral(key)) {
        return character_at(run, owner, key.integer);
    } else if ((ls_is_list_or_tuple(owner) || owner.kind == LS_RANGE) && ls_is_integral(key)) {
        int64_t index = key.integer < 0 ? key.integer + owner.count : key.integer;
        if (index >= 0 && index < owner.count)
            return ls_item_at(owner, (size_t)index);
    }
    return key.kind == LS_STRING ? ls_get_attribute(run, owner, key) : ls_undefined(ls_span_of(""));
}

/* Resolves a slice's start or stop as Python does. The result is clamped to [0, count] for a
 * positive step, and to [-1, count - 1] for a negative one. */
static int64_t resolve_slice_bound(ls_run *run, ls_value bound, int64_t count, bool backwards,
                                   bool is_start) {
    int64_t lowest = backwards ? -1 : 0, highest = lowest + count;
    if (!ls_is_given(bound))
        return is_start == backwards ? highest : lowest;
    int64_t index = ls_require_integer(run, bound);
    return index < 0 ? LS_MAX(index + count, lowest) : LS_MIN(index, highest);
}

/* Returns string[start:stop:step], counting characters. With a step of 1 the result shares the
 * string's bytes; otherwise a list of its characters is sliced and joined. */
static ls_value slice_string(ls_run *run, ls_value string, ls_value start, ls_value stop,
                             ls_value step) {
    if (!ls_is_given(step) || ls_require_integer(run, step) == 1) {
        size_t begin = ls_is_given(start)
                           ? ls_character_offset(run, string, ls_require_integer(run, start))
                           : 0;
        size_t end = ls_is_given(stop)
                         ? ls_character_offset(run, string, ls_require_integer(run, stop))
                         : string.count;
        return ls_substring(string, begin, LS_MAX(begin, end));
    }
    ls_raise_if_markup(run, string);
    ls_value characters = ls_get_slice(run, ls_items_of(run, string), start, stop, step);
    size_t string_start = ls_begin_string(run);
    for (size_t i = 0; i < characters.count; i++)
        ls_write(run, characters.items[i]);
    return ls_end_string(run, string_start);
}

ls_value ls_get_slice(ls_run *run, ls_value owner, ls_value start, ls_value stop, ls_value step) {
    if (owner.kind == LS_STRING)
        return slice_string(run, owner, start, stop, step);
    if (!ls_is_list_or_tuple(owner) && owner.kind != LS_RANGE)
        ls_raise_type_error(run, "a string or a list", owner);
    int64_t stride = ls_is_given(step) ? ls_require_integer(run, step) : 1;
    if (stride == 0)
        ls_raise(run, "the step of a slice is zero");
    /* A larger step would select the same items, and could overflow below. */
    stride = LS_MAX(LS_MIN(stride, INT32_MAX), -INT32_MAX);
    int64_t begin = resolve_slice_bound(run, start, owner.count, stride < 0, /*is_start=*/true);
    int64_t end = resolve_slice_bound(run, stop, owner.count, stride < 0, /*is_start=*/false);
    int64_t round_up = stride < 0 ? stride + 1 : stride - 1;
    int64_t count = LS_MAX((end - begin + round_up) / stride, 0);
    if (stride == 1 || count <= 1)
        return count ? ls_subsequence(owner, (size_t)begin, (size_t)(begin + count))
                     : ls_subsequence(owner, 0, 0);
    if (owner.kind == LS_RANGE)
        return (ls_value){.kind = LS_RANGE,
                          .count = (uint32_t)count,
                          .integer = ls_item_at(owner, (size_t)begin).integer,
                          .step = owner.step * stride};
    ls_charge_steps(run, (size_t)count);
    ls_value *items = ls_run_alloc(run, (size_t)count, sizeof *items);
    for (int64_t i = 0; i < count; i++)
        items[i] = owner.items[begin + i * stride];
    return (ls_value){.kind = owner.kind, .count = (uint32_t)count, .items = items};
}
