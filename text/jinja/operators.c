/* Python's operators. Integers have 64 bits, and an overflow raises an error.
 *
 * `run` is the context of one rendering: ls_raise ends it with an error, and ls_charge_* count work
 * against its step limit. A value is "tainted" if it came from the request, so that it may not
 * become a control token. A "Markup" string is one that went through the `safe` or `escape` filter.
 * What is written between ls_begin_string and ls_end_string becomes a string instead of output. */
#include <ctype.h>
#include <errno.h>
#include <math.h>

#include "text/jinja/builtins.h"

enum { NUMBER_STEPS = 32 };

static void raise_if_overflowed(ls_run *run, bool overflowed) {
    if (overflowed)
        ls_raise(run, "integers beyond 64 bits are not supported");
}

/* Exponentiation by squaring. `exponent` must not be negative. */
static int64_t integer_power(ls_run *run, int64_t base, int64_t exponent) {
    int64_t result = 1;
    for (; exponent; exponent /= 2) {
        ls_charge_steps(run, 1);
        raise_if_overflowed(run, exponent % 2 && __builtin_mul_overflow(result, base, &result));
        raise_if_overflowed(run, exponent > 1 && __builtin_mul_overflow(base, base, &base));
    }
    return result;
}

/* Applies an arithmetic operator other than /. Floor division and modulo round towards minus
 * infinity as in Python, not towards zero as in C. */
static int64_t calculate_integers(ls_run *run, ls_operator operation, int64_t a, int64_t b) {
    int64_t result = 0;
    if (operation == LS_POWER)
        return integer_power(run, a, b);
    if (operation == LS_FLOOR_DIVIDE || operation == LS_MODULO) {
        raise_if_overflowed(run, a == INT64_MIN && b == -1);
        bool rounded_up = a % b && (a < 0) != (b < 0);
        return operation == LS_MODULO ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
    }
    if (operation == LS_ADD)
        raise_if_overflowed(run, __builtin_add_overflow(a, b, &result));
    else if (operation == LS_SUBTRACT)
        raise_if_overflowed(run, __builtin_sub_overflow(a, b, &result));
    else
        raise_if_overflowed(run, __builtin_mul_overflow(a, b, &result));
    return result;
}

/* Applies an arithmetic operator as Python does: floor division rounds towards minus infinity, and
 * a remainder has the sign of `b`. */
static double calculate_floats(ls_run *run, ls_operator operation, double a, double b) {
    if (operation == LS_ADD)
        return a + b;
    if (operation == LS_SUBTRACT)
        return a - b;
    if (operation == LS_MULTIPLY)
        return a * b;
    if (operation == LS_DIVIDE)
        return a / b;
    ls_charge_steps(run, NUMBER_STEPS);
    if (operation == LS_POWER) {
        double power = pow(a, b);
        if (!isfinite(power) && isfinite(a) && isfinite(b))
            ls_raise(run, "the power has no finite real value");
        return power;
    }
    double remainder = fmod(a, b);
    bool rounded_up = remainder != 0 && (remainder < 0) != (b < 0);
    if (operation == LS_MODULO)
        return remainder == 0 ? copysign(0, b) : remainder + (rounded_up ? b : 0);
    /* The quotient is an integer but for rounding error, so take the nearest one. */
    double quotient = (a - remainder) / b - rounded_up;
    return quotient == 0 ? copysign(0, a / b)
                         : floor(quotient) + (quotient - floor(quotient) > 0.5);
}

/* Applies an arithmetic operator to two numbers. Integers give an integer, except with / or a
 * negative power. */
static ls_value calculate_numbers(ls_run *run, ls_operator operation, ls_value a, ls_value b) {
    if (!ls_is_number(a) || !ls_is_number(b))
        ls_raise_type_error(run, "a number", ls_is_number(a) ? b : a);
    if (operation >= LS_DIVIDE && operation <= LS_MODULO &&
        !ls_is_truthy(b)) /* a division or modulo */
        ls_raise(run, "division by zero");
    bool is_integer_result = ls_is_integral(a) && ls_is_integral(b) && operation != LS_DIVIDE &&
                             (operation != LS_POWER || b.integer >= 0);
    ls_value result =
        is_integer_result
            ? ls_integer(calculate_integers(run, operation, a.integer, b.integer))
            : ls_float(calculate_floats(run, operation, ls_as_double(a), ls_as_double(b)));
    result.tainted = a.tainted || b.tainted;
    return result;
}

/* Implements a + b. As in Python, if one string is Markup then the other is HTML-escaped and the
 * result is Markup. */
static ls_value add_strings(ls_run *run, ls_value a, ls_value b) {
    if (!a.is_markup && !b.is_markup)
        return ls_concatenate(run, a, b);
    ls_value sum = ls_concatenate(run, ls_escape_html(run, a), ls_escape_html(run, b));
    sum.is_markup = true;
    return sum;
}

/* Implements a string, list or tuple times an integer. */
static ls_value repeat(ls_run *run, ls_value value, int64_t times) {
    ls_raise_if_markup(run, value);
    if (value.kind == LS_STRING) {
        size_t string_start = ls_begin_string(run);
        for (; value.count && times > 0; times--)
            ls_write(run, value);
        return ls_end_string(run, string_start);
    }
    ls_value result = ls_empty_sequence(value.kind);
    for (; value.count && times > 0; times--)
        ls_list_extend(run, &result, value.items, value.count);
    return result;
}

static bool is_repeatable(ls_value value) {
    return value.kind == LS_STRING || ls_is_list_or_tuple(value);
}

ls_value ls_apply_operator(ls_run *run, ls_operator operation, ls_value a, ls_value b) {
    if (operation == LS_CONCATENATE)
        return ls_concatenate(run, ls_to_string(run, a), ls_to_string(run, b));
    if (operation == LS_ADD && a.kind == LS_STRING)
        return add_strings(run, a, ls_require_string(run, b));
    if (operation == LS_ADD && ls_is_list_or_tuple(a)) {
        if (b.kind != a.kind)
            ls_raise_type_error(run, a.kind == LS_LIST ? "a list" : "a tuple", b);
        ls_list_extend(run, &a, b.items, b.count);
        return a;
    }
    if (operation == LS_MULTIPLY && (is_repeatable(a) || is_repeatable(b)))
        return is_repeatable(a) ? repeat(run, a, ls_require_integer(run, b))
                                : repeat(run, b, ls_require_integer(run, a));
    if (operation == LS_MODULO && a.kind == LS_STRING)
        return ls_format_percent(run, a, b);
    return calculate_numbers(run, operation, a, b);
}

ls_value ls_negate(ls_run *run, ls_value number) {
    return calculate_numbers(run, LS_MULTIPLY, number, ls_integer(-1));
}

ls_value ls_unary_plus(ls_run *run, ls_value number) {
    /* Negating twice checks the type and turns a boolean into an integer. */
    return ls_negate(run, ls_negate(run, number));
}

/* Implements `part in container`. An iterator is consumed up to and including the match. */
static bool contains(ls_run *run, ls_value container, ls_value part) {
    if (container.kind == LS_STRING)
        return ls_find_first(run, container, 0, ls_require_string(run, part)) >= 0;
    if (container.kind == LS_DICT)
        return ls_table_get(run, container.table, part).kind != LS_ABSENT;
    ls_value items = ls_items_of(run, container);
    for (size_t i = 0; i < items.count; i++) {
        if (!ls_equal(run, ls_item_at(items, i), part))
            continue;
        if (container.kind == LS_ITERATOR)
            *container.remaining = ls_subsequence(items, i + 1, items.count);
        return true;
    }
    return false;
}

bool ls_apply_comparison(ls_run *run, ls_operator operation, ls_value a, ls_value b) {
    if (operation == LS_EQUAL || operation == LS_NOT_EQUAL)
        return ls_equal(run, a, b) == (operation == LS_EQUAL);
    if (operation == LS_IN || operation == LS_NOT_IN)
        return contains(run, b, a) == (operation == LS_IN);
    int order = ls_compare_values(run, a, b);
    if (order == 0)
        return operation == LS_LESS_EQUAL || operation == LS_GREATER_EQUAL;
    return order == (operation == LS_LESS || operation == LS_LESS_EQUAL ? -1 : 1);
}

ls_value ls_truncate(ls_run *run, ls_value number) {
    raise_if_overflowed(run, number.kind == LS_FLOAT && !(fabs(number.real) < 0x1p63));
    ls_value integer = ls_integer(number.kind == LS_FLOAT ? (int64_t)number.real : number.integer);
    integer.tainted = number.tainted;
    return integer;
}

ls_value ls_parse_number(ls_run *run, ls_value string, ls_kind kind) {
    string = ls_strip(run, string, ls_none(), LS_LEFT | LS_RIGHT);
    ls_charge_steps(run, NUMBER_STEPS + string.count);
    char *digits = ls_run_alloc(run, (size_t)string.count + 1, 1), *end = digits, *parsed;
    for (size_t i = 0; i < string.count; i++) {
        uint8_t c = (uint8_t)string.text[i];
        bool is_digit_separator = c == '_' && i > 0 && i + 1 < string.count &&
                                  isdigit((uint8_t)string.text[i - 1]) &&
                                  isdigit((uint8_t)string.text[i + 1]);
        if (tolower(c) == 'x' || c == '(') /* strtod accepts 0x1p3 and nan(1); Python does not */
            return ls_absent();
        if (!is_digit_separator)
            *end++ = (char)c;
    }
    errno = 0;
    ls_value number = kind == LS_FLOAT ? ls_float(strtod(digits, &parsed))
                                       : ls_integer(strtoll(digits, &parsed, 10));
    if (parsed != end || end == digits)
        return ls_absent();
    raise_if_overflowed(run, kind == LS_INTEGER && errno == ERANGE);
    number.tainted = ls_has_taint(string);
    return number;
}
