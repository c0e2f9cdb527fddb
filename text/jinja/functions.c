/* The global functions that every template can call. call->arguments follow the signature in each
 * function's comment, with LS_ABSENT for an omitted one.
 *
 * `run` is the context of one rendering: ls_raise ends it with an error, and ls_charge_* count work
 * against its step limit. Text is "tainted" if it came from the request, so that it may not become
 * a control token. */
#include <time.h>

#include "text/jinja/builtins.h"

/* MAX_RANGE_ITEMS is the limit of Jinja's sandbox. */
enum { MAX_RANGE_ITEMS = 100000, MAX_DATE_BYTES = 1024, DATE_STEPS = 1024 };

/* range(stop) or range(start, stop, step). The arithmetic goes through the template's operators,
 * because they raise on overflow. */
static ls_value range(const ls_call *call) {
    ls_run *run = call->run;
    bool has_start = call->arguments[1].kind != LS_ABSENT;
    int64_t start = has_start ? ls_require_integer(run, call->arguments[0]) : 0;
    int64_t stop = ls_require_integer(run, call->arguments[has_start]);
    int64_t step =
        call->arguments[2].kind != LS_ABSENT ? ls_require_integer(run, call->arguments[2]) : 1;
    if (step == 0)
        ls_raise(run, "the step of a range is zero");
    /* The count is ceil((stop - start) / step), computed as -((start - stop) // step). */
    ls_value start_minus_stop =
        ls_apply_operator(run, LS_SUBTRACT, ls_integer(start), ls_integer(stop));
    int64_t count =
        ls_negate(run, ls_apply_operator(run, LS_FLOOR_DIVIDE, start_minus_stop, ls_integer(step)))
            .integer;
    if (count > MAX_RANGE_ITEMS)
        ls_raise(run, "a range has more than %d items", MAX_RANGE_ITEMS);
    /* This raises if stop - start overflows, so no later arithmetic on the range can. */
    ls_negate(run, start_minus_stop);
    return (ls_value){
        .kind = LS_RANGE, .count = count > 0 ? (uint32_t)count : 0, .integer = start, .step = step};
}

/* dict(source, **entries), where the optional `source` is a dictionary or a list of (key, value)
 * pairs. */
static ls_value new_dict(const ls_call *call) {
    ls_run *run = call->run;
    ls_value result = ls_new_dict(run, (size_t)call->count);
    if (call->positional_count > 1)
        ls_raise(run, "`dict` and `namespace` take at most one positional argument");
    if (call->positional_count && call->arguments[0].kind == LS_DICT) {
        ls_table_update(run, result.table, call->arguments[0].table);
    } else if (call->positional_count) {
        ls_require_defined(run, call->arguments[0]);
        ls_value pairs = ls_items_of(run, call->arguments[0]);
        for (size_t i = 0; i < pairs.count; i++) {
            ls_value pair = ls_items_of(run, ls_item_at(pairs, i));
            if (pair.count != 2)
                ls_raise(run, "`dict` and `namespace` need a list of (key, value) pairs");
            ls_table_set(run, result.table, ls_item_at(pair, 0), ls_item_at(pair, 1));
        }
    }
    for (int i = call->positional_count; i < call->count; i++)
        ls_table_set(run, result.table, call->keywords[i], call->arguments[i]);
    return result;
}

static void raise_if_private_name(ls_run *run, ls_value name) {
    if (name.kind == LS_STRING && name.count && name.text[0] == '_')
        ls_raise(run, "the attribute `%.*s` of a namespace must not begin with an underscore",
                 LS_EXCERPT(ls_bytes_of(name)));
}

/* namespace(...) takes the arguments of dict(), and returns an object whose attributes `set` can
 * change. */
static ls_value new_namespace(const ls_call *call) {
    ls_value result = new_dict(call);
    for (size_t i = 0; i < result.table->count; i++)
        raise_if_private_name(call->run, result.table->keys[i]);
    result.kind = LS_NAMESPACE;
    return result;
}

void ls_set_in_namespace(ls_run *run, ls_value owner, ls_value name, ls_value value) {
    if (owner.kind != LS_NAMESPACE)
        ls_raise_type_error(run, "a namespace", owner);
    raise_if_private_name(run, name);
    ls_table_set(run, owner.table, name, value);
}

/* raise_exception(message), with which a template refuses a conversation. */
static ls_value raise_exception(const ls_call *call) {
    ls_span message = ls_bytes_of(ls_to_string(call->run, call->arguments[0]));
    ls_raise(call->run, "%.*s", LS_EXCERPT(message));
}

/* strftime_now(format): formats the local time. Conversions in which Python differs from C are
 * rejected: its datetime.now() has no time zone (%z, %Z), and has microseconds (%f). */
static ls_value strftime_now(const ls_call *call) {
    ls_run *run = call->run;
    ls_value format = ls_require_string(run, call->arguments[0]);
    ls_charge_steps(run, DATE_STEPS + format.count);
    char *terminated =
        memcpy(ls_run_alloc(run, (size_t)format.count + 1, 1), format.text, format.count);
    for (const char *at = terminated; (at = strchr(at, '%')); at += 2) {
        at += at[1] == '-'; /* skips the flag of %-d and the like */
        if (!at[1] || !strchr("aAbBcCdDeFgGhHIjklmMnpPrRsStTuUVwWxXyY%", at[1]))
            ls_raise(run, "a conversion in the date format `%.*s` is not supported",
                     LS_EXCERPT(ls_bytes_of(format)));
    }
    struct tm now;
    localtime_r(&(time_t){time(NULL)}, &now);
    char *text = ls_run_alloc(run, MAX_DATE_BYTES, 1);
    size_t bytes = strftime(text, MAX_DATE_BYTES, terminated, &now);
    if (!bytes && *terminated)
        ls_raise(run, "a date is longer than %d bytes", MAX_DATE_BYTES);
    return ls_string((ls_span){text, bytes}, ls_has_taint(format));
}

const ls_builtin ls_functions[] = {
    {"dict", new_dict, NULL, 0},
    {"namespace", new_namespace, NULL, 0},
    {"raise_exception", raise_exception, "message", 0},
    {"range", range, "start ?stop ?step", 0},
    {"strftime_now", strftime_now, "format", 0},
    {0},
};
