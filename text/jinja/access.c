/* Attributes, items and slices. */
#include "base/numbers.h"
#include "text/jinja/evaluate.h"

enum { METHOD_STEPS = 4 };

/* Python has these, so that calling them undefined would give another text. */
static const char other_string_attributes[] =
    "casefold center encode expandtabs format_map isalnum isalpha isascii isdecimal isidentifier "
    "isnumeric isprintable istitle ljust maketrans rjust swapcase translate zfill";
static const char number_attributes[] =
    "as_integer_ratio bit_count bit_length conjugate denominator "
    "hex imag is_integer numerator real to_bytes";

static ls_value method_of(ls_run *r, ls_value owner, ls_span name) {
    ls_spend(r, owner.kind == LS_DICT ? METHOD_STEPS : 16 * METHOD_STEPS);
    const ls_builtin *method = NULL;
    const char *unsupported = "";
    if (owner.kind == LS_DICT) {
        method = ls_find_builtin(ls_dict_methods, name);
    } else if (owner.kind == LS_STRING) {
        method = ls_find_builtin(ls_string_methods, name);
        unsupported = other_string_attributes;
    } else if (ls_is_array(owner)) {
        method = ls_find_builtin(ls_array_methods, name);
    } else if (owner.kind == LS_LOOP) {
        method = ls_find_builtin(ls_loop_methods, name);
        unsupported = "changed";
    } else if (ls_is_number(owner)) {
        unsupported = number_attributes;
    } else if (owner.kind == LS_RANGE || owner.kind == LS_MACRO) {
        unsupported = "arguments count index name start step stop";
    }
    if (!method && ls_is_among(name, unsupported))
        ls_raise(r, "the attribute `%.*s` is not supported", LS_SHOWN(name));
    if (!method)
        return (ls_value){0};
    if (!method->function)
        return ls_undefined(name);
    ls_refuse_safe(r, owner);
    ls_value *self = ls_run_alloc(r, 1, sizeof *self);
    *self = owner;
    return (ls_value){.kind = LS_BUILTIN, .builtin = method, .self = self};
}

ls_value ls_get_attribute(ls_run *r, ls_value owner, ls_value name) {
    ls_need_defined(r, owner);
    ls_span word = ls_bytes_of(name);
    ls_value found = owner.kind == LS_NAMESPACE ? ls_table_get(r, owner.table, name)
                     : owner.kind == LS_LOOP    ? ls_loop_attribute(r, owner.loop, word)
                                                : (ls_value){0};
    if (found.kind == LS_ABSENT)
        found = method_of(r, owner, word);
    if (found.kind == LS_ABSENT && owner.kind == LS_DICT)
        found = ls_table_get(r, owner.table, name);
    return found.kind == LS_ABSENT ? ls_undefined(word) : found;
}

static ls_value character_at(ls_run *r, ls_value string, int64_t index) {
    size_t begin = ls_offset_of(r, string, index), end = begin;
    if (begin == string.count ||
        (index < 0 && begin == 0 && index < -(int64_t)ls_count_characters(r, string)))
        return ls_undefined(ls_span_of(""));
    ls_next_character(ls_bytes_of(string), &end);
    return ls_substring(string, begin, end);
}

ls_value ls_get_item(ls_run *r, ls_value owner, ls_value key) {
    ls_need_defined(r, owner);
    if (owner.kind == LS_DICT && key.kind != LS_LIST && key.kind <= LS_TUPLE) {
        ls_value found = ls_table_get(r, owner.table, key);
        if (found.kind != LS_ABSENT)
            return found;
    } else if (owner.kind == LS_STRING && ls_is_whole(key)) {
        return character_at(r, owner, key.integer);
    } else if ((ls_is_array(owner) || owner.kind == LS_RANGE) && ls_is_whole(key)) {
        int64_t index = key.integer < 0 ? key.integer + owner.count : key.integer;
        if (index >= 0 && index < owner.count)
            return ls_item_at(owner, (size_t)index);
    }
    return key.kind == LS_STRING ? ls_get_attribute(r, owner, key) : ls_undefined(ls_span_of(""));
}

/* Going backwards, the places run from -1 to count - 1. */
static int64_t place_of(ls_run *r, ls_value bound, int64_t count, bool backwards, bool is_start) {
    if (!ls_is_given(bound))
        return (is_start == backwards ? count : 0) - backwards;
    int64_t index = ls_need_integer(r, bound);
    return index < 0 ? LS_MAX(index + count, -backwards) : LS_MIN(index, count - backwards);
}

static ls_value slice_string(ls_run *r, ls_value string, ls_value start, ls_value stop,
                             ls_value step) {
    if (!ls_is_given(step) || ls_need_integer(r, step) == 1) {
        size_t begin = ls_is_given(start) ? ls_offset_of(r, string, ls_need_integer(r, start)) : 0;
        size_t end =
            ls_is_given(stop) ? ls_offset_of(r, string, ls_need_integer(r, stop)) : string.count;
        return ls_substring(string, begin, LS_MAX(begin, end));
    }
    ls_refuse_safe(r, string);
    ls_value characters = ls_get_slice(r, ls_items_of(r, string), start, stop, step);
    size_t position = ls_written(r);
    for (size_t i = 0; i < characters.count; i++)
        ls_write(r, characters.items[i]);
    return ls_take_written(r, position);
}

ls_value ls_get_slice(ls_run *r, ls_value owner, ls_value start, ls_value stop, ls_value step) {
    if (owner.kind == LS_STRING)
        return slice_string(r, owner, start, stop, step);
    if (!ls_is_array(owner) && owner.kind != LS_RANGE)
        ls_mismatch(r, "a string or a list", owner);
    int64_t stride = ls_is_given(step) ? ls_need_integer(r, step) : 1;
    if (stride == 0)
        ls_raise(r, "the step of a slice is zero");
    stride = LS_MAX(LS_MIN(stride, INT32_MAX), -INT32_MAX);
    int64_t begin = place_of(r, start, owner.count, stride < 0, true);
    int64_t end = place_of(r, stop, owner.count, stride < 0, false);
    int64_t count = LS_MAX((end - begin + stride + (stride < 0 ? 1 : -1)) / stride, 0);
    if (stride == 1 || count <= 1)
        return count ? ls_items_between(owner, (size_t)begin, (size_t)(begin + count))
                     : ls_items_between(owner, 0, 0);
    if (owner.kind == LS_RANGE)
        return (ls_value){.kind = LS_RANGE,
                          .count = (uint32_t)count,
                          .integer = ls_item_at(owner, (size_t)begin).integer,
                          .step = owner.step * stride};
    ls_spend(r, (size_t)count);
    ls_value *items = ls_run_alloc(r, (size_t)count, sizeof *items);
    for (int64_t i = 0; i < count; i++)
        items[i] = owner.items[begin + i * stride];
    return (ls_value){.kind = owner.kind, .count = (uint32_t)count, .items = items};
}
