/* Python's two ways of putting values into a string. */
#include <ctype.h>
#include <inttypes.h>
#include <math.h>

#include "text/jinja/builtins.h"

enum { NUMBER_STEPS = 256 };

/* As in "05d" or ".2f". */
typedef struct {
    bool zeros;
    int width, decimals;
    char type;
} conversion;

static bool take(ls_value *rest, char wanted) {
    bool present = rest->count && rest->text[0] == wanted;
    *rest = ls_substring(*rest, present, rest->count);
    return present;
}

static ls_value take_until(ls_value *rest, const char *stops) {
    size_t bytes = 0;
    while (bytes < rest->count && (!rest->text[bytes] || !strchr(stops, rest->text[bytes])))
        bytes++;
    ls_value taken = ls_substring(*rest, 0, bytes);
    *rest = ls_substring(*rest, bytes, rest->count);
    return taken;
}

/* At most two digits. */
static int take_number(ls_value *rest) {
    int number = 0;
    for (int i = 0; i < 2 && rest->count && isdigit((uint8_t)rest->text[0]); i++) {
        number = 10 * number + rest->text[0] - '0';
        take(rest, rest->text[0]);
    }
    return number;
}

static void refuse(ls_run *r, ls_value format) __attribute__((noreturn));
static void refuse(ls_run *r, ls_value format) {
    ls_raise(r, "the format `%.*s` is not supported, or does not fit its values",
             LS_SHOWN(ls_bytes_of(format)));
}

static conversion take_conversion(ls_value *rest) {
    conversion c = {.zeros = take(rest, '0')};
    c.width = take_number(rest);
    c.decimals = take(rest, '.') ? take_number(rest) : -1;
    for (const char *type = "srdf"; *type && !c.type; type++)
        c.type = take(rest, *type) ? *type : '\0';
    return c;
}

static bool write_converted(ls_run *r, conversion c, ls_value v) {
    if ((c.type == 's' || c.type == 'r') && !c.width && c.decimals < 0) {
        (c.type == 's' ? ls_write_value : ls_write_repr)(r, v);
        return true;
    }
    ls_spend(r, NUMBER_STEPS);
    char text[512];
    if (!ls_is_number(v) || !isfinite(ls_real_of(v)))
        return false;
    if (c.type == 'd' && c.decimals < 0)
        snprintf(text, sizeof text, c.zeros ? "%0*" PRId64 : "%*" PRId64, c.width,
                 ls_truncate(r, v).integer);
    else if (c.type == 'f')
        snprintf(text, sizeof text, c.zeros ? "%0*.*f" : "%*.*f", c.width, c.decimals,
                 ls_real_of(v));
    else
        return false;
    ls_write_text(r, text, v.typed);
    return true;
}

ls_value ls_format_percent(ls_run *r, ls_value format, ls_value values) {
    ls_refuse_safe(r, format);
    ls_spend(r, format.count);
    const ls_value *items = values.kind == LS_TUPLE ? values.items : &values;
    size_t count = values.kind == LS_TUPLE ? values.count : 1, used = 0, position = ls_written(r);
    for (ls_value rest = format;;) {
        ls_write(r, take_until(&rest, "%"));
        if (!take(&rest, '%'))
            break;
        ls_value v = ls_substring(rest, 0, 1);
        if (take(&rest, '%')) {
            ls_write(r, v);
            continue;
        }
        if (values.kind == LS_DICT && take(&rest, '(')) {
            v = ls_table_get(r, values.table, take_until(&rest, ")"));
            take(&rest, ')');
            used = count;
        } else {
            v = used < count ? items[used++] : (ls_value){0};
        }
        if (v.kind == LS_ABSENT || !write_converted(r, take_conversion(&rest), v))
            refuse(r, format);
    }
    /* Python lets anything with items go unused, taking it for a dictionary. */
    if (used < count && values.kind != LS_DICT && values.kind != LS_LIST &&
        values.kind != LS_UNDEFINED)
        refuse(r, format);
    return ls_take_written(r, position);
}

/* After the opening brace. `next` counts the fields without a name, or is -1 after a number. */
static bool write_field(const ls_call *c, ls_value *rest, int *next) {
    ls_value name = take_until(rest, "!:}"), digits = name, v = {0};
    int index = take_number(&digits);
    if (digits.count) {
        v = ls_named_argument(c, ls_bytes_of(name));
    } else if (name.count ? *next <= 0 : *next >= 0) {
        index = name.count ? index : *next;
        *next = name.count ? -1 : *next + 1;
        v = index < c->unnamed_count ? c->arguments[index] : v;
    }
    conversion how = {.decimals = -1, .type = 's'};
    if (take(rest, '!')) {
        how.type = take(rest, 'r') ? 'r' : take(rest, 's') ? 's' : '\0';
    } else if (take(rest, ':')) {
        how = take_conversion(rest);
        if (how.type != 'f' && (how.type != 'd' || !ls_is_whole(v)))
            return false;
    }
    return v.kind != LS_ABSENT && take(rest, '}') && write_converted(c->run, how, v);
}

ls_value ls_format_braces(const ls_call *c) {
    ls_run *r = c->run;
    ls_spend(r, c->self.count);
    size_t position = ls_written(r);
    int next = 0;
    for (ls_value rest = c->self;;) {
        ls_write(r, take_until(&rest, "{}"));
        if (!rest.count)
            return ls_take_written(r, position);
        ls_value brace = ls_substring(rest, 0, 1);
        take(&rest, brace.text[0]);
        if (take(&rest, brace.text[0]))
            ls_write(r, brace);
        else if (brace.text[0] == '}' || !write_field(c, &rest, &next))
            refuse(r, c->self);
    }
}
