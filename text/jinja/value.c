/* Type checks, comparisons and conversion from JSON for the Python values of a template. A value's
 * `count` is a string's bytes or a sequence's items.
 *
 * `run` is the context of one rendering: ls_raise ends it with an error, and ls_charge_* count work
 * against its step limit. Text is "tainted" if it came from the request, so that it may not become
 * a control token. */
#include "text/jinja/value.h"

#include <math.h>

#include "base/numbers.h"

static const char *const kind_names[] = {
    [LS_ABSENT] = "nothing",     [LS_UNDEFINED] = "an undefined value",
    [LS_NONE] = "none",          [LS_BOOLEAN] = "a boolean",
    [LS_INTEGER] = "an integer", [LS_FLOAT] = "a float",
    [LS_STRING] = "a string",    [LS_LIST] = "a list",
    [LS_TUPLE] = "a tuple",      [LS_VIEW] = "a view of a dictionary",
    [LS_RANGE] = "a range",      [LS_ITERATOR] = "an iterator",
    [LS_DICT] = "a dictionary",  [LS_NAMESPACE] = "a namespace",
    [LS_LOOP] = "a loop",        [LS_MACRO] = "a macro",
    [LS_BUILTIN] = "a function"};

void ls_raise_type_error(ls_run *run, const char *wanted, ls_value value) {
    if (value.kind == LS_UNDEFINED && value.count) /* it holds the name that was looked up */
        ls_raise(run, "`%.*s` is undefined", LS_EXCERPT(ls_bytes_of(value)));
    ls_raise(run, "expected %s, not %s", wanted, kind_names[value.kind]);
}

ls_value ls_require_string(ls_run *run, ls_value value) {
    if (value.kind != LS_STRING)
        ls_raise_type_error(run, "a string", value);
    return value;
}

int64_t ls_require_integer(ls_run *run, ls_value value) {
    if (!ls_is_integral(value))
        ls_raise_type_error(run, "an integer", value);
    return value.integer;
}

void ls_require_defined(ls_run *run, ls_value value) {
    if (value.kind == LS_UNDEFINED)
        ls_raise_type_error(run, "a value", value);
}

bool ls_is_truthy(ls_value value) {
    if (value.kind <= LS_NONE) /* absent, Undefined or None */
        return false;
    if (ls_is_number(value))
        return ls_as_double(value) != 0;
    if (value.kind <= LS_RANGE) /* a string or a sequence */
        return value.count;
    return value.kind != LS_DICT || value.table->count;
}

/* Returns -1, 0 or 1, or LS_UNORDERED for a NaN. It compares as long double, which holds every
 * int64_t and every double exactly. */
static int compare_numbers(ls_value a, ls_value b) {
    long double x = a.kind == LS_FLOAT ? a.real : (long double)a.integer;
    long double y = b.kind == LS_FLOAT ? b.real : (long double)b.integer;
    return isunordered(x, y) ? LS_UNORDERED : (x > y) - (x < y);
}

/* Returns the length of the common prefix of two sequences. */
static size_t common_prefix_length(ls_run *run, ls_value a, ls_value b) {
    ls_enter_recursion(run);
    size_t count = 0;
    while (count < a.count && count < b.count &&
           ls_equal(run, ls_item_at(a, count), ls_item_at(b, count)))
        count++;
    ls_leave_recursion(run);
    return count;
}

static bool tables_equal(ls_run *run, const ls_table *a, const ls_table *b) {
    ls_enter_recursion(run);
    bool equal = a->count == b->count;
    for (size_t i = 0; equal && a != b && i < a->count; i++)
        equal = ls_equal(run, a->values[i], ls_table_get(run, b, a->keys[i]));
    ls_leave_recursion(run);
    return equal;
}

bool ls_equal(ls_run *run, ls_value a, ls_value b) {
    ls_charge_steps(run, 1);
    if (ls_is_number(a) && ls_is_number(b))
        return compare_numbers(a, b) == 0;
    if (a.kind != b.kind)
        return false;
    switch (a.kind) {
    case LS_UNDEFINED:
    case LS_NONE:
        return true;
    case LS_STRING:
        if (a.count != b.count)
            return false;
        ls_charge_bytes(run, a.count / 8); /* memcmp is about 8 times as fast as other text work */
        return memcmp(a.text, b.text, a.count) == 0;
    case LS_LIST:
    case LS_TUPLE:
    case LS_RANGE:
        return a.count == b.count && common_prefix_length(run, a, b) == a.count;
    case LS_DICT:
        return tables_equal(run, a.table, b.table);
    case LS_NAMESPACE:
        return a.table == b.table;
    default:
        ls_raise(run, "comparing %s with another is not supported", kind_names[a.kind]);
    }
}

int ls_compare_values(ls_run *run, ls_value a, ls_value b) {
    ls_charge_steps(run, 1);
    if (ls_is_number(a) && ls_is_number(b))
        return compare_numbers(a, b);
    ls_require_defined(run, a);
    ls_require_defined(run, b);
    if (a.kind != b.kind || (a.kind != LS_STRING && !ls_is_list_or_tuple(a)))
        ls_raise(run, "%s and %s cannot be compared with < or >", kind_names[a.kind],
                 kind_names[b.kind]);
    size_t shared = LS_MIN(a.count, b.count);
    int order = 0;
    if (a.kind == LS_STRING) {
        ls_charge_bytes(run, shared);
        order = memcmp(a.text, b.text, shared);
        order = (order > 0) - (order < 0);
    } else {
        size_t first = common_prefix_length(run, a, b);
        ls_enter_recursion(run);
        if (first < shared)
            order = ls_compare_values(run, a.items[first], b.items[first]);
        ls_leave_recursion(run);
    }
    return order ? order : (a.count > b.count) - (a.count < b.count);
}

static ls_value string_from_json(ls_run *run, const char *text, size_t bytes, bool tainted) {
    if (bytes > run->limits.text_bytes)
        ls_raise(run, "a string is longer than %s, which is the limit",
                 ls_size(run->limits.text_bytes).text);
    return ls_string((ls_span){text, bytes}, tainted);
}

ls_value ls_from_json(ls_run *run, json_t *json, bool tainted) {
    ls_enter_recursion(run);
    ls_value value = ls_none();
    if (json_is_object(json)) {
        value = ls_new_dict(run, json_object_size(json));
        for (void *at = json_object_iter(json); at; at = json_object_iter_next(json, at)) {
            const char *key = json_object_iter_key(at);
            ls_table_set(run, value.table, string_from_json(run, key, strlen(key), tainted),
                         ls_from_json(run, json_object_iter_value(at), tainted));
        }
    } else if (json_is_array(json)) {
        size_t count = json_array_size(json);
        ls_value *items = ls_run_alloc(run, count, sizeof *items);
        for (size_t i = 0; i < count; i++)
            items[i] = ls_from_json(run, json_array_get(json, i), tainted);
        value = (ls_value){.kind = LS_LIST, .count = (uint32_t)count, .items = items};
    } else if (json_is_string(json)) {
        value = string_from_json(run, json_string_value(json), json_string_length(json), tainted);
    } else if (json_is_number(json)) {
        value = json_is_real(json) ? ls_float(json_real_value(json))
                                   : ls_integer(json_integer_value(json));
    } else if (json_is_boolean(json)) {
        value = ls_boolean(json_is_true(json));
    }
    value.tainted = tainted;
    ls_leave_recursion(run);
    return value;
}
