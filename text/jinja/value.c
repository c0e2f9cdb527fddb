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

void ls_mismatch(ls_run *r, const char *wanted, ls_value v) {
    if (v.kind == LS_UNDEFINED && v.count)
        ls_raise(r, "`%.*s` is undefined", LS_SHOWN(ls_bytes_of(v)));
    ls_raise(r, "expected %s, not %s", wanted, kind_names[v.kind]);
}

ls_value ls_need_string(ls_run *r, ls_value v) {
    if (v.kind != LS_STRING)
        ls_mismatch(r, "a string", v);
    return v;
}

int64_t ls_need_integer(ls_run *r, ls_value v) {
    if (!ls_is_whole(v))
        ls_mismatch(r, "an integer", v);
    return v.integer;
}

void ls_need_defined(ls_run *r, ls_value v) {
    if (v.kind == LS_UNDEFINED)
        ls_mismatch(r, "a value", v);
}

bool ls_truth(ls_value v) {
    if (v.kind <= LS_NONE)
        return false;
    if (ls_is_number(v))
        return ls_real_of(v) != 0;
    if (v.kind <= LS_RANGE)
        return v.count;
    return v.kind != LS_DICT || v.table->count;
}

/* A long double holds every integer and every double. */
static int order_numbers(ls_value a, ls_value b) {
    long double x = a.kind == LS_FLOAT ? a.real : (long double)a.integer;
    long double y = b.kind == LS_FLOAT ? b.real : (long double)b.integer;
    return isunordered(x, y) ? LS_UNORDERED : (x > y) - (x < y);
}

static size_t count_equal_items(ls_run *r, ls_value a, ls_value b) {
    ls_descend(r);
    size_t count = 0;
    while (count < a.count && count < b.count &&
           ls_equal(r, ls_item_at(a, count), ls_item_at(b, count)))
        count++;
    ls_ascend(r);
    return count;
}

static bool tables_equal(ls_run *r, const ls_table *a, const ls_table *b) {
    ls_descend(r);
    bool equal = a->count == b->count;
    for (size_t i = 0; equal && a != b && i < a->count; i++)
        equal = ls_equal(r, a->values[i], ls_table_get(r, b, a->keys[i]));
    ls_ascend(r);
    return equal;
}

bool ls_equal(ls_run *r, ls_value a, ls_value b) {
    ls_spend(r, 1);
    if (ls_is_number(a) && ls_is_number(b))
        return order_numbers(a, b) == 0;
    if (a.kind != b.kind)
        return false;
    switch (a.kind) {
    case LS_UNDEFINED:
    case LS_NONE:
        return true;
    case LS_STRING:
        if (a.count != b.count)
            return false;
        ls_spend_on_bytes(r, a.count / 8); /* memcmp is that much faster than other work on text */
        return memcmp(a.text, b.text, a.count) == 0;
    case LS_LIST:
    case LS_TUPLE:
    case LS_RANGE:
        return a.count == b.count && count_equal_items(r, a, b) == a.count;
    case LS_DICT:
        return tables_equal(r, a.table, b.table);
    case LS_NAMESPACE:
        return a.table == b.table;
    default:
        ls_raise(r, "comparing %s with another is not supported", kind_names[a.kind]);
    }
}

int ls_order(ls_run *r, ls_value a, ls_value b) {
    ls_spend(r, 1);
    if (ls_is_number(a) && ls_is_number(b))
        return order_numbers(a, b);
    ls_need_defined(r, a);
    ls_need_defined(r, b);
    if (a.kind != b.kind || (a.kind != LS_STRING && !ls_is_array(a)))
        ls_raise(r, "%s and %s have no order", kind_names[a.kind], kind_names[b.kind]);
    size_t shared = LS_MIN(a.count, b.count);
    int order = 0;
    if (a.kind == LS_STRING) {
        ls_spend_on_bytes(r, shared);
        order = memcmp(a.text, b.text, shared);
        order = (order > 0) - (order < 0);
    } else {
        size_t first = count_equal_items(r, a, b);
        ls_descend(r);
        if (first < shared)
            order = ls_order(r, a.items[first], b.items[first]);
        ls_ascend(r);
    }
    return order ? order : (a.count > b.count) - (a.count < b.count);
}

static ls_value string_from_json(ls_run *r, const char *text, size_t bytes, bool typed) {
    if (bytes > r->bounds.text_bytes)
        ls_raise(r, "a text is longer than %s", ls_size(r->bounds.text_bytes).text);
    return ls_string((ls_span){text, bytes}, typed);
}

ls_value ls_from_json(ls_run *r, json_t *json, bool typed) {
    ls_descend(r);
    ls_value v = ls_none();
    if (json_is_object(json)) {
        v = ls_dict(r, json_object_size(json));
        for (void *at = json_object_iter(json); at; at = json_object_iter_next(json, at)) {
            const char *key = json_object_iter_key(at);
            ls_table_set(r, v.table, string_from_json(r, key, strlen(key), typed),
                         ls_from_json(r, json_object_iter_value(at), typed));
        }
    } else if (json_is_array(json)) {
        size_t count = json_array_size(json);
        ls_value *items = ls_run_alloc(r, count, sizeof *items);
        for (size_t i = 0; i < count; i++)
            items[i] = ls_from_json(r, json_array_get(json, i), typed);
        v = (ls_value){.kind = LS_LIST, .count = (uint32_t)count, .items = items};
    } else if (json_is_string(json)) {
        v = string_from_json(r, json_string_value(json), json_string_length(json), typed);
    } else if (json_is_number(json)) {
        v = json_is_real(json) ? ls_float(json_real_value(json))
                               : ls_integer(json_integer_value(json));
    } else if (json_is_boolean(json)) {
        v = ls_boolean(json_is_true(json));
    }
    v.typed = typed;
    ls_ascend(r);
    return v;
}
