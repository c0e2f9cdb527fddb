/* The filters that apply to a single value; sequences.c has those for sequences. call->self is the
 * value that is filtered. call->arguments follow the signature in each function's comment, with
 * LS_ABSENT for an omitted one, and call->variant is the last column of the function's row in the
 * table.
 *
 * `run` is the context of one rendering: ls_raise ends it with an error, and ls_charge_* count work
 * against its step limit. A value is "given" if it is neither None nor LS_ABSENT (omitted or
 * missing). A "Markup" string is one that went through the `safe` or `escape` filter. What is
 * written between ls_begin_string and ls_end_string becomes a string instead of output. */
#include <math.h>

#include "text/jinja/builtins.h"

enum { MAX_DECIMALS = 22, ROUNDING_STEPS = 256 };

static ls_value argument_or(ls_value argument, ls_value fallback) {
    return argument.kind == LS_ABSENT ? fallback : argument;
}

/* Returns the filter's input as a string. Raises for a Markup string. */
static ls_value input_as_string(const ls_call *call) {
    ls_raise_if_markup(call->run, call->self);
    return ls_to_string(call->run, call->self);
}

/* default(default_value, boolean): replaces an undefined input or, if `boolean` is true, any false
 * one. */
static ls_value with_default(const ls_call *call) {
    ls_value default_value = argument_or(call->arguments[0], ls_literal_string(""));
    bool replaces_falsy = ls_is_truthy(call->arguments[1]);
    bool missing = call->self.kind == LS_UNDEFINED || (replaces_falsy && !ls_is_truthy(call->self));
    return missing ? default_value : call->self;
}

/* Implements `string`, and `safe`, whose variant is true and which flags the result as Markup. */
static ls_value to_string(const ls_call *call) {
    ls_value string = ls_to_string(call->run, call->self);
    string.is_markup |= call->variant;
    return string;
}

static ls_value escape(const ls_call *call) {
    return ls_escape_html(call->run, call->self);
}

/* Implements lower, upper, capitalize and title; the variant is the ls_case. */
static ls_value change_case(const ls_call *call) {
    return ls_change_case(call->run, input_as_string(call), (ls_case)call->variant);
}

/* trim(chars): strips those characters, or by default white space, from both ends. */
static ls_value trim(const ls_call *call) {
    return ls_strip(call->run, ls_to_string(call->run, call->self), call->arguments[0],
                    LS_LEFT | LS_RIGHT);
}

/* replace(old, new, count): replaces at most `count` occurrences, or by default all (-1). The
 * result is never Markup. */
static ls_value replace(const ls_call *call) {
    ls_run *run = call->run;
    ls_value string = ls_to_string(run, call->self);
    string.is_markup = false;
    return ls_replace(
        run, string, ls_to_string(run, call->arguments[0]), ls_to_string(run, call->arguments[1]),
        ls_is_given(call->arguments[2]) ? ls_require_integer(run, call->arguments[2]) : -1);
}

/* Implements "%s" | format(...), which is the % operator with a tuple or, given keywords, a
 * dictionary. */
static ls_value format(const ls_call *call) {
    ls_value values = {.kind = LS_TUPLE, .count = (uint32_t)call->count, .items = call->arguments};
    if (call->positional_count && call->positional_count < call->count)
        ls_raise(call->run, "`format` takes arguments by position or by keyword, not both");
    if (call->positional_count < call->count)
        values = ls_invoke(ls_find_builtin(ls_functions, ls_span_of("dict")), *call);
    return ls_format_percent(call->run, input_as_string(call), values);
}

/* Returns one level of indentation, given as a string or as a number of spaces. */
static ls_value indentation(ls_run *run, ls_value width) {
    ls_raise_if_markup(run, width);
    return width.kind == LS_STRING
               ? width
               : ls_apply_operator(run, LS_MULTIPLY, ls_literal_string(" "), width);
}

/* indent(width, first, blank): indents each line, but the first line and empty lines only if those
 * flags are set. As in Jinja, a newline is added before splitting, so that a trailing one is
 * kept. */
static ls_value indent(const ls_call *call) {
    ls_run *run = call->run;
    ls_require_string(run, call->self);
    ls_value margin = indentation(run, argument_or(call->arguments[0], ls_integer(4)));
    ls_value lines =
        ls_split_lines(run, ls_concatenate(run, input_as_string(call), ls_literal_string("\n")),
                       /*keep_ends=*/false);
    bool indents_first = ls_is_truthy(call->arguments[1]),
         indents_blank = ls_is_truthy(call->arguments[2]);
    size_t string_start = ls_begin_string(run);
    for (size_t i = 0; i < lines.count; i++) {
        ls_write_text(run, i ? "\n" : "", /*tainted=*/false);
        if (i == 0 ? indents_first : lines.items[i].count || indents_blank)
            ls_write(run, margin);
        ls_write(run, lines.items[i]);
    }
    return ls_end_string(run, string_start);
}

/* tojson(ensure_ascii, indent, separators, sort_keys), with the meanings that Python's json.dumps
 * gives them. */
static ls_value to_json(const ls_call *call) {
    ls_run *run = call->run;
    ls_value ensure_ascii = call->arguments[0], indent_width = call->arguments[1];
    ls_value given_separators = call->arguments[2], sort_keys = call->arguments[3];
    ls_json_style style = ls_default_json_style();
    style.ascii = ls_is_truthy(ensure_ascii);
    style.sorted = ls_is_truthy(sort_keys);
    if (ls_is_given(indent_width) && call->self.kind != LS_STRING) {
        style.indent = indentation(run, indent_width);
        style.comma = ls_literal_string(",");
    }
    if (ls_is_given(given_separators)) {
        ls_value separators = ls_to_list(run, given_separators);
        if (separators.count != 2)
            ls_raise(run, "`tojson` needs two separators");
        style.comma = ls_require_string(run, separators.items[0]);
        style.colon = ls_require_string(run, separators.items[1]);
    }
    return ls_to_json(run, call->self, style);
}

/* float(default): converts the input, or returns `default` (0.0 if omitted) if it is not a number.
 * Multiplying by 1.0 converts a number and keeps its taint flag, which marks a value from the
 * request. */
static ls_value to_float(const ls_call *call) {
    ls_value value = call->self;
    ls_require_defined(call->run, value);
    if (value.kind == LS_STRING)
        value = ls_parse_number(call->run, value, LS_FLOAT);
    return ls_is_number(value) ? ls_apply_operator(call->run, LS_MULTIPLY, value, ls_float(1))
                               : argument_or(call->arguments[0], ls_float(0));
}

/* int(default): converts the input, or returns `default` (0 if omitted) if it is not a number. A
 * string such as "2.5" is parsed as a float and truncated. */
static ls_value to_integer(const ls_call *call) {
    ls_value value = call->self;
    ls_require_defined(call->run, value);
    if (value.kind == LS_STRING) {
        value = ls_parse_number(call->run, call->self, LS_INTEGER);
        if (!ls_is_number(value))
            value = ls_parse_number(call->run, call->self, LS_FLOAT);
    }
    bool has_value = ls_is_number(value) && !isnan(ls_as_double(value));
    return has_value ? ls_truncate(call->run, value)
                     : argument_or(call->arguments[0], ls_integer(0));
}

/* Implements `abs`. The unary plus raises for a value that is not a number, and turns a boolean
 * into an integer. */
static ls_value absolute(const ls_call *call) {
    ls_value number = ls_unary_plus(call->run, call->self);
    return signbit(ls_as_double(number)) ? ls_negate(call->run, number) : number;
}

/* round(precision, method): rounds to `precision` decimals, to the nearest ("common"), up ("ceil")
 * or down ("floor"). The unary plus checks that the input is a number. */
static ls_value round_number(const ls_call *call) {
    ls_run *run = call->run;
    ls_charge_steps(run, ROUNDING_STEPS);
    ls_value value = ls_unary_plus(run, call->self);
    int64_t decimals = ls_require_integer(run, argument_or(call->arguments[0], ls_integer(0)));
    ls_span method = ls_bytes_of(
        ls_require_string(run, argument_or(call->arguments[1], ls_literal_string("common"))));
    if (decimals < 0 || decimals > MAX_DECIMALS || !ls_is_in_word_list(method, "common ceil floor"))
        ls_raise(run, "`round` supports 0 to %d decimals, and common, ceil or floor", MAX_DECIMALS);
    if (!ls_is_in_word_list(method, "common")) {
        double scale = pow(10, (double)decimals), scaled = ls_as_double(value) * scale;
        value.kind = LS_FLOAT;
        double rounded = ls_is_in_word_list(method, "ceil") ? ceil(scaled) : floor(scaled);
        value.real = rounded / scale + 0.0; /* adding 0.0 turns -0.0 into 0.0 */
    } else if (value.kind == LS_FLOAT) {
        char text[400]; /* printf rounds the exact value, as Python does */
        snprintf(text, sizeof text, "%.*f", (int)decimals, call->self.real);
        value.real = strtod(text, NULL);
    }
    return value;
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
