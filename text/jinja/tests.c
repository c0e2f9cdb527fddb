/* What can follow `is`. */
#include "text/jinja/builtins.h"

enum {
    WHOLE = 1 << LS_BOOLEAN | 1 << LS_INTEGER,
    /* Jinja's undefined value has a length, items and a call, though the last two only raise. */
    SEQUENCE = 1 << LS_UNDEFINED | 1 << LS_STRING | 1 << LS_LIST | 1 << LS_TUPLE | 1 << LS_RANGE |
               1 << LS_DICT,
    ITERABLE = SEQUENCE | 1 << LS_VIEW | 1 << LS_ITERATOR | 1 << LS_LOOP,
    CALLABLE = 1 << LS_UNDEFINED | 1 << LS_LOOP | 1 << LS_MACRO | 1 << LS_BUILTIN,
};

static ls_value has_kind(const ls_call *c) {
    return ls_boolean(c->variant & 1 << c->self.kind);
}

static ls_value is_boolean(const ls_call *c) {
    return ls_boolean(c->self.kind == LS_BOOLEAN && c->self.integer == c->variant);
}

static ls_value has_case(const ls_call *c) {
    return ls_boolean(ls_has_case(c->run, ls_string_of(c->run, c->self), (ls_case)c->variant));
}

static ls_value has_remainder(const ls_call *c) {
    ls_value divisor = c->count ? c->arguments[0] : ls_integer(2);
    ls_value remainder = ls_calculate(c->run, LS_MODULO, c->self, divisor);
    return ls_boolean(ls_equal(c->run, remainder, ls_integer(c->variant)));
}

static ls_value compares(const ls_call *c) {
    return ls_boolean(ls_holds(c->run, (ls_operator)c->variant, c->self, c->arguments[0]));
}

/* Whether two other values are one object is an accident of Python. */
static ls_value is_same(const ls_call *c) {
    ls_value other = c->arguments[0];
    if (c->self.kind != other.kind)
        return ls_boolean(false);
    if (other.kind == LS_DICT || other.kind == LS_NAMESPACE)
        return ls_boolean(c->self.table == other.table);
    if (other.kind != LS_NONE && other.kind != LS_BOOLEAN)
        ls_raise(c->run, "`sameas` is supported only for none, booleans and dictionaries");
    return ls_boolean(c->self.integer == other.integer);
}

const ls_builtin ls_tests[] = {
    {"defined", has_kind, "", ~(1 << LS_UNDEFINED)},
    {"undefined", has_kind, "", 1 << LS_UNDEFINED},
    {"none", has_kind, "", 1 << LS_NONE},
    {"boolean", has_kind, "", 1 << LS_BOOLEAN},
    {"integer", has_kind, "", 1 << LS_INTEGER},
    {"float", has_kind, "", 1 << LS_FLOAT},
    {"number", has_kind, "", WHOLE | 1 << LS_FLOAT},
    {"string", has_kind, "", 1 << LS_STRING},
    {"mapping", has_kind, "", 1 << LS_DICT},
    {"sequence", has_kind, "", SEQUENCE},
    {"iterable", has_kind, "", ITERABLE},
    {"callable", has_kind, "", CALLABLE},
    {"true", is_boolean, "", true},
    {"false", is_boolean, "", false},
    {"lower", has_case, "", LS_LOWER},
    {"upper", has_case, "", LS_UPPER},
    {"even", has_remainder, "", 0},
    {"odd", has_remainder, "", 1},
    {"divisibleby", has_remainder, "num", 0},
    {"sameas", is_same, "other", 0},
    {"in", compares, "seq", LS_IN},
    {"==", compares, "b", LS_EQUAL},
    {"eq", compares, "b", LS_EQUAL},
    {"equalto", compares, "b", LS_EQUAL},
    {"!=", compares, "b", LS_UNEQUAL},
    {"ne", compares, "b", LS_UNEQUAL},
    {"<", compares, "b", LS_LESS},
    {"lt", compares, "b", LS_LESS},
    {"lessthan", compares, "b", LS_LESS},
    {"<=", compares, "b", LS_AT_MOST},
    {"le", compares, "b", LS_AT_MOST},
    {">", compares, "b", LS_GREATER},
    {"gt", compares, "b", LS_GREATER},
    {"greaterthan", compares, "b", LS_GREATER},
    {">=", compares, "b", LS_AT_LEAST},
    {"ge", compares, "b", LS_AT_LEAST},
    {0},
};
