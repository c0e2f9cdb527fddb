/* Python's operators, with integers of 64 bits. */
#include <ctype.h>
#include <errno.h>
#include <math.h>

#include "text/jinja/builtins.h"

enum { NUMBER_STEPS = 32 };

static void refuse_overflow(ls_run *r, bool overflowed) {
    if (overflowed)
        ls_raise(r, "integers beyond 64 bits are not supported");
}

static int64_t integer_power(ls_run *r, int64_t base, int64_t exponent) {
    int64_t result = 1;
    for (; exponent; exponent /= 2) {
        ls_spend(r, 1);
        refuse_overflow(r, exponent % 2 && __builtin_mul_overflow(result, base, &result));
        refuse_overflow(r, exponent > 1 && __builtin_mul_overflow(base, base, &base));
    }
    return result;
}

static int64_t calculate_integers(ls_run *r, ls_operator operation, int64_t a, int64_t b) {
    int64_t result = 0;
    if (operation == LS_POWER)
        return integer_power(r, a, b);
    if (operation == LS_FLOOR_DIVIDE || operation == LS_MODULO) {
        refuse_overflow(r, a == INT64_MIN && b == -1);
        bool rounded_up = a % b && (a < 0) != (b < 0);
        return operation == LS_MODULO ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
    }
    refuse_overflow(r, operation == LS_ADD        ? __builtin_add_overflow(a, b, &result)
                       : operation == LS_SUBTRACT ? __builtin_sub_overflow(a, b, &result)
                                                  : __builtin_mul_overflow(a, b, &result));
    return result;
}

static double calculate_floats(ls_run *r, ls_operator operation, double a, double b) {
    if (operation <= LS_DIVIDE)
        return operation == LS_ADD        ? a + b
               : operation == LS_SUBTRACT ? a - b
               : operation == LS_MULTIPLY ? a * b
                                          : a / b;
    ls_spend(r, NUMBER_STEPS);
    if (operation == LS_POWER) {
        double power = pow(a, b);
        if (!isfinite(power) && isfinite(a) && isfinite(b))
            ls_raise(r, "the power has no finite real value");
        return power;
    }
    double remainder = fmod(a, b);
    bool rounded_up = remainder != 0 && (remainder < 0) != (b < 0);
    if (operation == LS_MODULO)
        return remainder == 0 ? copysign(0, b) : remainder + (rounded_up ? b : 0);
    double quotient = (a - remainder) / b - rounded_up;
    return quotient == 0 ? copysign(0, a / b)
                         : floor(quotient) + (quotient - floor(quotient) > 0.5);
}

static ls_value calculate_numbers(ls_run *r, ls_operator operation, ls_value a, ls_value b) {
    if (!ls_is_number(a) || !ls_is_number(b))
        ls_mismatch(r, "a number", ls_is_number(a) ? b : a);
    if (operation >= LS_DIVIDE && operation <= LS_MODULO && !ls_truth(b))
        ls_raise(r, "division by zero");
    bool whole = ls_is_whole(a) && ls_is_whole(b) && operation != LS_DIVIDE &&
                 (operation != LS_POWER || b.integer >= 0);
    ls_value result = whole
                          ? ls_integer(calculate_integers(r, operation, a.integer, b.integer))
                          : ls_float(calculate_floats(r, operation, ls_real_of(a), ls_real_of(b)));
    result.typed = a.typed || b.typed;
    return result;
}

/* A safe string has the other side escaped. */
static ls_value add_strings(ls_run *r, ls_value a, ls_value b) {
    if (!a.safe && !b.safe)
        return ls_concatenate(r, a, b);
    ls_value sum = ls_concatenate(r, ls_escape(r, a), ls_escape(r, b));
    sum.safe = true;
    return sum;
}

static ls_value repeat(ls_run *r, ls_value v, int64_t times) {
    ls_refuse_safe(r, v);
    if (v.kind == LS_STRING) {
        size_t position = ls_written(r);
        for (; v.count && times > 0; times--)
            ls_write(r, v);
        return ls_take_written(r, position);
    }
    ls_value result = ls_empty(v.kind);
    for (; v.count && times > 0; times--)
        ls_extend(r, &result, v.items, v.count);
    return result;
}

static bool repeats(ls_value v) {
    return v.kind == LS_STRING || ls_is_array(v);
}

ls_value ls_calculate(ls_run *r, ls_operator operation, ls_value a, ls_value b) {
    if (operation == LS_JOIN)
        return ls_concatenate(r, ls_string_of(r, a), ls_string_of(r, b));
    if (operation == LS_ADD && a.kind == LS_STRING)
        return add_strings(r, a, ls_need_string(r, b));
    if (operation == LS_ADD && ls_is_array(a)) {
        if (b.kind != a.kind)
            ls_mismatch(r, a.kind == LS_LIST ? "a list" : "a tuple", b);
        ls_extend(r, &a, b.items, b.count);
        return a;
    }
    if (operation == LS_MULTIPLY && (repeats(a) || repeats(b)))
        return repeats(a) ? repeat(r, a, ls_need_integer(r, b))
                          : repeat(r, b, ls_need_integer(r, a));
    if (operation == LS_MODULO && a.kind == LS_STRING)
        return ls_format_percent(r, a, b);
    return calculate_numbers(r, operation, a, b);
}

ls_value ls_negate(ls_run *r, ls_value number) {
    return calculate_numbers(r, LS_MULTIPLY, number, ls_integer(-1));
}

static bool contains(ls_run *r, ls_value whole, ls_value part) {
    if (whole.kind == LS_STRING)
        return ls_find_first(r, whole, 0, ls_need_string(r, part)) >= 0;
    if (whole.kind == LS_DICT)
        return ls_table_get(r, whole.table, part).kind != LS_ABSENT;
    ls_value items = ls_items_of(r, whole);
    for (size_t i = 0; i < items.count; i++) {
        if (!ls_equal(r, ls_item_at(items, i), part))
            continue;
        if (whole.kind == LS_ITERATOR)
            *whole.rest = ls_items_between(items, i + 1, items.count);
        return true;
    }
    return false;
}

bool ls_holds(ls_run *r, ls_operator operation, ls_value a, ls_value b) {
    if (operation == LS_EQUAL || operation == LS_UNEQUAL)
        return ls_equal(r, a, b) == (operation == LS_EQUAL);
    if (operation == LS_IN || operation == LS_NOT_IN)
        return contains(r, b, a) == (operation == LS_IN);
    int order = ls_order(r, a, b);
    if (order == 0)
        return operation == LS_AT_MOST || operation == LS_AT_LEAST;
    return order == (operation == LS_LESS || operation == LS_AT_MOST ? -1 : 1);
}

ls_value ls_truncate(ls_run *r, ls_value number) {
    refuse_overflow(r, number.kind == LS_FLOAT && !(fabs(number.real) < 0x1p63));
    ls_value whole = ls_integer(number.kind == LS_FLOAT ? (int64_t)number.real : number.integer);
    whole.typed = number.typed;
    return whole;
}

ls_value ls_read_number(ls_run *r, ls_value string, ls_kind kind) {
    string = ls_strip(r, string, ls_none(), LS_LEFT | LS_RIGHT);
    ls_spend(r, NUMBER_STEPS + string.count);
    char *digits = ls_run_alloc(r, (size_t)string.count + 1, 1), *end = digits, *parsed;
    for (size_t i = 0; i < string.count; i++) {
        uint8_t c = (uint8_t)string.text[i];
        bool groups = c == '_' && i > 0 && i + 1 < string.count &&
                      isdigit((uint8_t)string.text[i - 1]) && isdigit((uint8_t)string.text[i + 1]);
        if (tolower(c) == 'x' || c == '(') /* C alone reads 0x1p3 and nan(1) */
            return (ls_value){0};
        if (!groups)
            *end++ = (char)c;
    }
    errno = 0;
    ls_value number = kind == LS_FLOAT ? ls_float(strtod(digits, &parsed))
                                       : ls_integer(strtoll(digits, &parsed, 10));
    if (parsed != end || end == digits)
        return (ls_value){0};
    refuse_overflow(r, kind == LS_INTEGER && errno == ERANGE);
    number.typed = ls_holds_typed(string);
    return number;
}
