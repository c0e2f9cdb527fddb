/* Jinja's tests, which follow `is`, as in `x is defined`. call->self is the value that is tested,
 * and call->variant is the last column of the test's row in the table.
 *
 * `run` is the context of one rendering; ls_raise ends it with an error and does not return. */
#include "text/jinja/builtins.h"

/* Sets of value kinds, as bit masks. */
enum {
    INTEGRAL = 1 << LS_BOOLEAN | 1 << LS_INTEGER,
    /* Jinja's undefined value has a length, items and a call, though the last two only raise. */
    SEQUENCE = 1 << LS_UNDEFINED | 1 << LS_STRING | 1 << LS_LIST | 1 << LS_TUPLE | 1 << LS_RANGE |
               1 << LS_DICT,
    ITERABLE = SEQUENCE | 1 << LS_VIEW | 1 << LS_ITERATOR | 1 << LS_LOOP,
    CALLABLE = 1 << LS_UNDEFINED | 1 << LS_LOOP | 1 << LS_MACRO | 1 << LS_BUILTIN,
};

/* Tests whether the value's kind is in the bit mask call->variant. */
static ls_value has_kind(const ls_call *call) {
    return ls_boolean(call->variant & 1 << call->self.kind);
}

/* Implements `is true` and `is false`; the variant is the expected value. */
static ls_value equals_boolean(const ls_call *call) {
    return ls_boolean(call->self.kind == LS_BOOLEAN && call->self.integer == call->variant);
}

/* Implements `is lower` and `is upper`; the variant is the ls_case. */
static ls_value has_case(const ls_call *call) {
    return ls_boolean(
        ls_has_case(call->run, ls_to_string(call->run, call->self), (ls_case)call->variant));
}

/* Implements even, odd and divisibleby(num); the variant is the expected remainder. */
static ls_value has_remainder(const ls_call *call) {
    ls_value divisor = call->count ? call->arguments[0] : ls_integer(2);
    ls_value remainder = ls_apply_operator(call->run, LS_MODULO, call->self, divisor);
    return ls_boolean(ls_equal(call->run, remainder, ls_integer(call->variant)));
}

/* Implements tests such as `x is lt(y)` and `x is in(y)`; the variant is the operator. */
static ls_value compare_with_argument(const ls_call *call) {
    return ls_boolean(
        ls_apply_comparison(call->run, (ls_operator)call->variant, call->self, call->arguments[0]));
}

/* Implements sameas(other), Python's `is`, for None, booleans, dictionaries and namespaces. For
 * other types, identity depends on Python's internals, so they raise. */
static ls_value is_same(const ls_call *call) {
    ls_value other = call->arguments[0];
    if (call->self.kind != other.kind)
        return ls_boolean(false);
    if (other.kind == LS_DICT || other.kind == LS_NAMESPACE)
        return ls_boolean(call->self.table == other.table);
    if (other.kind != LS_NONE && other.kind != LS_BOOLEAN)
        ls_raise(call->run, "`sameas` is supported only for none, booleans and dictionaries");
    return ls_boolean(call->self.integer == other.integer);
}

const ls_builtin ls_tests[] = {
    {"defined", has_kind, "", ~(1 << LS_UNDEFINED)},
    {"undefined", has_kind, "", 1 << LS_UNDEFINED},
    {"none", has_kind, "", 1 << LS_NONE},
    {"boolean", has_kind, "", 1 << LS_BOOLEAN},
    {"integer", has_kind, "", 1 << LS_INTEGER},
    {"float", has_kind, "", 1 << LS_FLOAT},
    {"number", has_kind, "", INTEGRAL | 1 << LS_FLOAT},
    {"string", has_kind, "", 1 << LS_STRING},
    {"mapping", has_kind, "", 1 << LS_DICT},
    {"sequence", has_kind, "", SEQUENCE},
    {"iterable", has_kind, "", ITERABLE},
    {"callable", has_kind, "", CALLABLE},
    {"true", equals_boolean, "", true},
    {"false", equals_boolean, "", false},
    {"lower", has_case, "", LS_LOWER},
    {"upper", has_case, "", LS_UPPER},
    {"even", has_remainder, "", 0},
    {"odd", has_remainder, "", 1},
    {"divisibleby", has_remainder, "num", 0},
    {"sameas", is_same, "other", 0},
    {"in", compare_with_argument, "seq", LS_IN},
    {"==", compare_with_argument, "b", LS_EQUAL},
    {"eq", compare_with_argument, "b", LS_EQUAL},
    {"equalto", compare_with_argument, "b", LS_EQUAL},
    {"!=", compare_with_argument, "b", LS_NOT_EQUAL},
    {"ne", compare_with_argument, "b", LS_NOT_EQUAL},
    {"<", compare_with_argument, "b", LS_LESS},
    {"lt", compare_with_argument, "b", LS_LESS},
    {"lessthan", compare_with_argument, "b", LS_LESS},
    {"<=", compare_with_argument, "b", LS_LESS_EQUAL},
    {"le", compare_with_argument, "b", LS_LESS_EQUAL},
    {">", compare_with_argument, "b", LS_GREATER},
    {"gt", compare_with_argument, "b", LS_GREATER},
    {"greaterthan", compare_with_argument, "b", LS_GREATER},
    {">=", compare_with_argument, "b", LS_GREATER_EQUAL},
    {"ge", compare_with_argument, "b", LS_GREATER_EQUAL},
    {0},
};
