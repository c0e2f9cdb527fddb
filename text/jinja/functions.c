/* The functions that every template can call. */
#include <time.h>

#include "text/jinja/builtins.h"

/* The first is the sandbox's. */
enum { MAX_RANGE_ITEMS = 100000, MAX_DATE_BYTES = 1024, DATE_STEPS = 1024 };

static ls_value range(const ls_call *c) {
    ls_run *r = c->run;
    bool has_start = c->arguments[1].kind != LS_ABSENT;
    int64_t start = has_start ? ls_need_integer(r, c->arguments[0]) : 0;
    int64_t stop = ls_need_integer(r, c->arguments[has_start]);
    int64_t step = c->arguments[2].kind != LS_ABSENT ? ls_need_integer(r, c->arguments[2]) : 1;
    if (step == 0)
        ls_raise(r, "the step of a range is zero");
    ls_value width = ls_calculate(r, LS_SUBTRACT, ls_integer(start), ls_integer(stop));
    int64_t count = ls_negate(r, ls_calculate(r, LS_FLOOR_DIVIDE, width, ls_integer(step))).integer;
    if (count > MAX_RANGE_ITEMS)
        ls_raise(r, "a range has more than %d items", MAX_RANGE_ITEMS);
    ls_negate(r, width); /* so that no difference of two items overflows */
    return (ls_value){
        .kind = LS_RANGE, .count = count > 0 ? (uint32_t)count : 0, .integer = start, .step = step};
}

static ls_value dict(const ls_call *c) {
    ls_run *r = c->run;
    ls_value result = ls_dict(r, (size_t)c->count);
    if (c->unnamed_count > 1)
        ls_raise(r, "only the first argument can do without a name");
    if (c->unnamed_count && c->arguments[0].kind == LS_DICT) {
        ls_table_update(r, result.table, c->arguments[0].table);
    } else if (c->unnamed_count) {
        ls_need_defined(r, c->arguments[0]);
        ls_value pairs = ls_items_of(r, c->arguments[0]);
        for (size_t i = 0; i < pairs.count; i++) {
            ls_value pair = ls_items_of(r, ls_item_at(pairs, i));
            if (pair.count != 2)
                ls_raise(r, "a dictionary is made of pairs");
            ls_table_set(r, result.table, ls_item_at(pair, 0), ls_item_at(pair, 1));
        }
    }
    for (int i = c->unnamed_count; i < c->count; i++)
        ls_table_set(r, result.table, c->keywords[i], c->arguments[i]);
    return result;
}

static void check_attribute(ls_run *r, ls_value name) {
    if (name.kind == LS_STRING && name.count && name.text[0] == '_')
        ls_raise(r, "the attribute `%.*s` of a namespace begins with an underscore",
                 LS_SHOWN(ls_bytes_of(name)));
}

static ls_value new_namespace(const ls_call *c) {
    ls_value result = dict(c);
    for (size_t i = 0; i < result.table->count; i++)
        check_attribute(c->run, result.table->keys[i]);
    result.kind = LS_NAMESPACE;
    return result;
}

void ls_set_in_namespace(ls_run *r, ls_value owner, ls_value name, ls_value value) {
    if (owner.kind != LS_NAMESPACE)
        ls_mismatch(r, "a namespace", owner);
    check_attribute(r, name);
    ls_table_set(r, owner.table, name, value);
}

static ls_value raise_exception(const ls_call *c) {
    ls_span message = ls_bytes_of(ls_string_of(c->run, c->arguments[0]));
    ls_raise(c->run, "%.*s", LS_SHOWN(message));
}

/* Python's clock has no zone, and knows microseconds. */
static ls_value strftime_now(const ls_call *c) {
    ls_run *r = c->run;
    ls_value format = ls_need_string(r, c->arguments[0]);
    ls_spend(r, DATE_STEPS + format.count);
    char *terminated =
        memcpy(ls_run_alloc(r, (size_t)format.count + 1, 1), format.text, format.count);
    for (const char *at = terminated; (at = strchr(at, '%')); at += 2) {
        at += at[1] == '-';
        if (!at[1] || !strchr("aAbBcCdDeFgGhHIjklmMnpPrRsStTuUVwWxXyY%", at[1]))
            ls_raise(r, "a conversion in the date format `%.*s` is not supported",
                     LS_SHOWN(ls_bytes_of(format)));
    }
    struct tm now;
    localtime_r(&(time_t){time(NULL)}, &now);
    char *text = ls_run_alloc(r, MAX_DATE_BYTES, 1);
    size_t bytes = strftime(text, MAX_DATE_BYTES, terminated, &now);
    if (!bytes && *terminated)
        ls_raise(r, "a date is longer than %d bytes", MAX_DATE_BYTES);
    return ls_string((ls_span){text, bytes}, ls_holds_typed(format));
}

const ls_builtin ls_functions[] = {
    {"dict", dict, NULL, 0},
    {"namespace", new_namespace, NULL, 0},
    {"raise_exception", raise_exception, "message", 0},
    {"range", range, "start ?stop ?step", 0},
    {"strftime_now", strftime_now, "format", 0},
    {0},
};
