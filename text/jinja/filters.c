/* The filters for single values. */
#include <math.h>

#include "text/jinja/builtins.h"

enum { MAX_DECIMALS = 22, ROUNDING_STEPS = 256 };

static ls_value or_else(ls_value argument, ls_value fallback) {
    return argument.kind == LS_ABSENT ? fallback : argument;
}

static ls_value plain_text(const ls_call *c) {
    ls_refuse_safe(c->run, c->self);
    return ls_string_of(c->run, c->self);
}

static ls_value with_default(const ls_call *c) {
    bool missing =
        c->self.kind == LS_UNDEFINED || (ls_truth(c->arguments[1]) && !ls_truth(c->self));
    return missing ? or_else(c->arguments[0], ls_literal("")) : c->self;
}

static ls_value to_string(const ls_call *c) {
    ls_value string = ls_string_of(c->run, c->self);
    string.safe |= c->variant;
    return string;
}

static ls_value escape(const ls_call *c) {
    return ls_escape(c->run, c->self);
}

static ls_value change_case(const ls_call *c) {
    return ls_change_case(c->run, plain_text(c), (ls_case)c->variant);
}

static ls_value trim(const ls_call *c) {
    return ls_strip(c->run, ls_string_of(c->run, c->self), c->arguments[0], LS_LEFT | LS_RIGHT);
}

static ls_value replace(const ls_call *c) {
    ls_run *r = c->run;
    ls_value string = ls_string_of(r, c->self);
    string.safe = false;
    return ls_replace(r, string, ls_string_of(r, c->arguments[0]), ls_string_of(r, c->arguments[1]),
                      ls_is_given(c->arguments[2]) ? ls_need_integer(r, c->arguments[2]) : -1);
}

static ls_value format(const ls_call *c) {
    ls_value values = {.kind = LS_TUPLE, .count = (uint32_t)c->count, .items = c->arguments};
    if (c->unnamed_count && c->unnamed_count < c->count)
        ls_raise(c->run, "`format` takes arguments with names or without, not both");
    if (c->unnamed_count < c->count)
        values = ls_invoke(ls_find_builtin(ls_functions, ls_span_of("dict")), *c);
    return ls_format_percent(c->run, plain_text(c), values);
}

/* A string, or a number of spaces. */
static ls_value indentation(ls_run *r, ls_value width) {
    ls_refuse_safe(r, width);
    return width.kind == LS_STRING ? width : ls_calculate(r, LS_MULTIPLY, ls_literal(" "), width);
}

static ls_value indent(const ls_call *c) {
    ls_run *r = c->run;
    ls_need_string(r, c->self);
    ls_value margin = indentation(r, or_else(c->arguments[0], ls_integer(4)));
    ls_value lines = ls_split_lines(r, ls_concatenate(r, plain_text(c), ls_literal("\n")), false);
    size_t position = ls_written(r);
    for (size_t i = 0; i < lines.count; i++) {
        ls_write_text(r, i ? "\n" : "", false);
        if (i ? lines.items[i].count || ls_truth(c->arguments[2]) : ls_truth(c->arguments[1]))
            ls_write(r, margin);
        ls_write(r, lines.items[i]);
    }
    return ls_take_written(r, position);
}

static ls_value to_json(const ls_call *c) {
    ls_run *r = c->run;
    ls_json_style style = ls_default_json_style();
    style.ascii = ls_truth(c->arguments[0]);
    style.sorted = ls_truth(c->arguments[3]);
    if (ls_is_given(c->arguments[1]) && c->self.kind != LS_STRING) {
        style.indent = indentation(r, c->arguments[1]);
        style.comma = ls_literal(",");
    }
    if (ls_is_given(c->arguments[2])) {
        ls_value separators = ls_list_of(r, c->arguments[2]);
        if (separators.count != 2)
            ls_raise(r, "`tojson` needs two separators");
        style.comma = ls_need_string(r, separators.items[0]);
        style.colon = ls_need_string(r, separators.items[1]);
    }
    return ls_to_json(r, c->self, style);
}

static ls_value to_float(const ls_call *c) {
    ls_value v = c->self;
    ls_need_defined(c->run, v);
    if (v.kind == LS_STRING)
        v = ls_read_number(c->run, v, LS_FLOAT);
    return ls_is_number(v) ? ls_calculate(c->run, LS_MULTIPLY, v, ls_float(1))
                           : or_else(c->arguments[0], ls_float(0));
}

static ls_value to_integer(const ls_call *c) {
    ls_value v = c->self;
    ls_need_defined(c->run, v);
    if (v.kind == LS_STRING && !ls_is_number(v = ls_read_number(c->run, c->self, LS_INTEGER)))
        v = ls_read_number(c->run, c->self, LS_FLOAT);
    bool has_value = ls_is_number(v) && !isnan(ls_real_of(v));
    return has_value ? ls_truncate(c->run, v) : or_else(c->arguments[0], ls_integer(0));
}

static ls_value absolute(const ls_call *c) {
    ls_value negated = ls_negate(c->run, c->self);
    return signbit(ls_real_of(c->self)) ? negated : ls_negate(c->run, negated);
}

static ls_value round_number(const ls_call *c) {
    ls_run *r = c->run;
    ls_spend(r, ROUNDING_STEPS);
    ls_value v = ls_negate(r, ls_negate(r, c->self));
    int64_t decimals = ls_need_integer(r, or_else(c->arguments[0], ls_integer(0)));
    ls_span method = ls_bytes_of(ls_need_string(r, or_else(c->arguments[1], ls_literal("common"))));
    if (decimals < 0 || decimals > MAX_DECIMALS || !ls_is_among(method, "common ceil floor"))
        ls_raise(r, "`round` supports 0 to %d decimals, and common, ceil or floor", MAX_DECIMALS);
    if (!ls_is_among(method, "common")) {
        double scale = pow(10, (double)decimals), scaled = ls_real_of(v) * scale;
        v.kind = LS_FLOAT;
        v.real = (method.text[0] == 'c' ? ceil(scaled) : floor(scaled)) / scale + 0.0;
    } else if (v.kind == LS_FLOAT) {
        char text[400]; /* printf rounds the exact value, as Python does */
        snprintf(text, sizeof text, "%.*f", (int)decimals, c->self.real);
        v.real = strtod(text, NULL);
    }
    return v;
}

const ls_builtin ls_value_filters[] = {
    {"default", with_default, "?default_value ?boolean", 0},
    {"d", with_default, "?default_value ?boolean", 0},
    {"string", to_string, "", false},
    {"safe", to_string, "", true},
    {"escape", escape, "", 0},
    {"e", escape, "", 0},
    {"lower", change_case, "", LS_LOWER},
    {"upper", change_case, "", LS_UPPER},
    {"capitalize", change_case, "", LS_CAPITALIZED},
    {"title", change_case, "", LS_TITLE_WORDS},
    {"trim", trim, "?chars", 0},
    {"replace", replace, "old new ?count", 0},
    {"format", format, NULL, 0},
    {"indent", indent, "?width ?first ?blank", 0},
    {"tojson", to_json, "?ensure_ascii ?indent ?separators ?sort_keys", 0},
    {"float", to_float, "?default", 0},
    {"int", to_integer, "?default", 0},
    {"abs", absolute, "", 0},
    {"round", round_number, "?precision ?method", 0},
    {0},
};
