/* Python's string formatting: the % operator and str.format. Only the common conversions are
 * supported.
 *
 * `rest` is the part of the format that has not been consumed; a string's `count` is its length in
 * bytes. `run` is the context of one rendering: ls_raise ends it with an error, and ls_charge_*
 * count work against its step limit. LS_ABSENT means no value at all, unlike Python's None and
 * Jinja's Undefined. What is written between ls_begin_string and ls_end_string becomes a string
 * instead of output. A "Markup" string is one that went through the `safe` or `escape` filter. Text
 * is "tainted" if it came from the request, so that it may not become a control token. */
#include <ctype.h>
#include <inttypes.h>
#include <math.h>

#include "text/jinja/builtins.h"

enum { NUMBER_STEPS = 256 };

/* A conversion specification, such as "05d" or ".2f". */
typedef struct {
    bool zeros;          /* pad with zeros instead of spaces */
    int width, decimals; /* `decimals` is -1 if it is not given */
    char type;           /* 's', 'r', 'd' or 'f'; 0 if it is none of these */
} conversion;

/* If `rest` starts with `wanted`, removes that byte and returns true. */
static bool take_byte(ls_value *rest, char wanted) {
    bool present = rest->count && rest->text[0] == wanted;
    *rest = ls_substring(*rest, present, rest->count);
    return present;
}

/* Removes and returns the start of `rest`, up to the first of the bytes in `stops`. */
static ls_value take_until(ls_value *rest, const char *stops) {
    size_t bytes = 0;
    while (bytes < rest->count && (!rest->text[bytes] || !strchr(stops, rest->text[bytes])))
        bytes++;
    ls_value taken = ls_substring(*rest, 0, bytes);
    *rest = ls_substring(*rest, bytes, rest->count);
    return taken;
}

/* Removes up to two leading digits from `rest`, and returns their value. */
static int take_number(ls_value *rest) {
    int number = 0;
    for (int i = 0; i < 2 && rest->count && isdigit((uint8_t)rest->text[0]); i++) {
        number = 10 * number + rest->text[0] - '0';
        take_byte(rest, rest->text[0]);
    }
    return number;
}

static void raise_bad_format(ls_run *run, ls_value format) __attribute__((noreturn));
static void raise_bad_format(ls_run *run, ls_value format) {
    ls_raise(run, "the format `%.*s` is not supported, or does not match its arguments",
             LS_EXCERPT(ls_bytes_of(format)));
}

/* Consumes a specification of the form [0][width][.decimals]type. The result's `type` is 0 if it is
 * not s, r, d or f. */
static conversion take_conversion(ls_value *rest) {
    conversion spec = {.zeros = take_byte(rest, '0')};
    spec.width = take_number(rest);
    spec.decimals = take_byte(rest, '.') ? take_number(rest) : -1;
    for (const char *type = "srdf"; *type && !spec.type; type++)
        spec.type = take_byte(rest, *type) ? *type : '\0';
    return spec;
}

/* Writes a value as `spec` says. Returns false if the combination is not supported. */
static bool write_converted(ls_run *run, conversion spec, ls_value value) {
    if ((spec.type == 's' || spec.type == 'r') && !spec.width && spec.decimals < 0) {
        if (spec.type == 's')
            ls_write_value(run, value);
        else
            ls_write_repr(run, value);
        return true;
    }
    ls_charge_steps(run, NUMBER_STEPS);
    char text[512];
    if (!ls_is_number(value) || !isfinite(ls_as_double(value)))
        return false;
    if (spec.type == 'd' && spec.decimals < 0)
        snprintf(text, sizeof text, spec.zeros ? "%0*" PRId64 : "%*" PRId64, spec.width,
                 ls_truncate(run, value).integer);
    else if (spec.type == 'f')
        snprintf(text, sizeof text, spec.zeros ? "%0*.*f" : "%*.*f", spec.width, spec.decimals,
                 ls_as_double(value));
    else
        return false;
    ls_write_text(run, text, value.tainted);
    return true;
}

/* Implements `format % values`, where `values` is a tuple, a single value, or a dictionary for
 * %(name)s. */
ls_value ls_format_percent(ls_run *run, ls_value format, ls_value values) {
    ls_raise_if_markup(run, format);
    ls_charge_steps(run, format.count);
    const ls_value *items = values.kind == LS_TUPLE ? values.items : &values;
    size_t count = values.kind == LS_TUPLE ? values.count : 1, used = 0,
           string_start = ls_begin_string(run);
    for (ls_value rest = format;;) {
        ls_write(run, take_until(&rest, "%"));
        if (!take_byte(&rest, '%'))
            break;
        ls_value value = ls_substring(rest, 0, 1); /* for %%: the second %, with its taint */
        if (take_byte(&rest, '%')) {
            ls_write(run, value);
            continue;
        }
        if (values.kind == LS_DICT && take_byte(&rest, '(')) {
            value = ls_table_get(run, values.table, take_until(&rest, ")"));
            take_byte(&rest, ')');
            used = count;
        } else {
            value = used < count ? items[used++] : ls_absent();
        }
        if (value.kind == LS_ABSENT || !write_converted(run, take_conversion(&rest), value))
            raise_bad_format(run, format);
    }
    /* Python takes any subscriptable value for a mapping, which a format may leave unused. */
    if (used < count && values.kind != LS_DICT && values.kind != LS_LIST &&
        values.kind != LS_UNDEFINED)
        raise_bad_format(run, format);
    return ls_end_string(run, string_start);
}

/* Consumes a replacement field's name, and returns the argument that it selects, or LS_ABSENT.
 * *next_index is the argument for the next {}. It is -1 once a field such as {0} has been seen,
 * because Python does not allow automatic and manual numbering in one format. */
static ls_value take_field_argument(const ls_call *call, ls_value *rest, int *next_index) {
    ls_value name = take_until(rest, "!:}"), after_digits = name;
    int index = take_number(&after_digits);
    if (after_digits.count)
        return ls_keyword_argument(call, ls_bytes_of(name));
    bool is_manual = name.count > 0;
    if (is_manual ? *next_index > 0 : *next_index < 0)
        return ls_absent();
    if (is_manual)
        *next_index = -1;
    else
        index = (*next_index)++;
    return index < call->positional_count ? call->arguments[index] : ls_absent();
}

/* Consumes and writes a replacement field of str.format, such as {}, {0!r} or {name:.2f}, whose
 * opening brace has been consumed. *next_index tracks the numbering of {} fields. Returns false if
 * the field is invalid or not supported. */
static bool write_field(const ls_call *call, ls_value *rest, int *next_index) {
    ls_value value = take_field_argument(call, rest, next_index);
    conversion spec = {.decimals = -1, .type = 's'};
    if (take_byte(rest, '!')) {
        if (take_byte(rest, 'r'))
            spec.type = 'r';
        else if (!take_byte(rest, 's'))
            spec.type = '\0';
    } else if (take_byte(rest, ':')) {
        spec = take_conversion(rest);
        if (spec.type != 'f' && (spec.type != 'd' || !ls_is_integral(value)))
            return false;
    }
    return value.kind != LS_ABSENT && take_byte(rest, '}') &&
           write_converted(call->run, spec, value);
}

/* Implements str.format; call->self is the format. */
ls_value ls_format_braces(const ls_call *call) {
    ls_run *run = call->run;
    ls_charge_steps(run, call->self.count);
    size_t string_start = ls_begin_string(run);
    int next_index = 0;
    for (ls_value rest = call->self;;) {
        ls_write(run, take_until(&rest, "{}"));
        if (!rest.count)
            return ls_end_string(run, string_start);
        ls_value brace = ls_substring(rest, 0, 1);
        take_byte(&rest, brace.text[0]);
        if (take_byte(&rest, brace.text[0])) /* {{ or }} */
            ls_write(run, brace);
        else if (brace.text[0] == '}' || !write_field(call, &rest, &next_index))
            raise_bad_format(run, call->self);
    }
}
