/* The operations that a template can apply to values: operators, filters, tests, methods and global
 * functions. */
#ifndef LOCKSTEP_TEXT_JINJA_BUILTINS_H
#define LOCKSTEP_TEXT_JINJA_BUILTINS_H

#include "text/jinja/text.h"

/* operators.c */

/* The order matters: the operators from LS_EQUAL on are comparisons. */
typedef enum {
    LS_ADD,
    LS_SUBTRACT,
    LS_CONCATENATE, /* ~ */
    LS_MULTIPLY,
    LS_DIVIDE,
    LS_FLOOR_DIVIDE,
    LS_MODULO,
    LS_POWER,
    LS_EQUAL,
    LS_NOT_EQUAL,
    LS_LESS,
    LS_LESS_EQUAL,
    LS_GREATER,
    LS_GREATER_EQUAL,
    LS_IN,
    LS_NOT_IN,
} ls_operator;

/* Applies an arithmetic or concatenation operator, which is any before LS_EQUAL. */
ls_value ls_apply_operator(ls_run *run, ls_operator operation, ls_value a, ls_value b);
/* Applies a comparison or membership operator. */
bool ls_apply_comparison(ls_run *run, ls_operator operation, ls_value a, ls_value b);
/* Unary minus and unary plus. Both raise for a value that is not a number, and turn a boolean into
 * an integer. */
ls_value ls_negate(ls_run *run, ls_value number);
ls_value ls_unary_plus(ls_run *run, ls_value number);
/* Converts a number to an integer, rounding towards zero. */
ls_value ls_truncate(ls_run *run, ls_value number);
/* Parses a string as Python's int() or float() does, for `kind` LS_INTEGER or LS_FLOAT. Returns
 * LS_ABSENT if it is not such a number. */
ls_value ls_parse_number(ls_run *run, ls_value string, ls_kind kind);

/* access.c. As in Jinja, a.b tries a method before a dictionary entry, and a['b'] the reverse. */

/* These return owner.name and owner[key], or Jinja's Undefined if there is no such thing. */
ls_value ls_get_attribute(ls_run *run, ls_value owner, ls_value name);
ls_value ls_get_item(ls_run *run, ls_value owner, ls_value key);
/* Returns owner[start:stop:step] for a string, list, tuple or range. An omitted bound or step is
 * None. */
ls_value ls_get_slice(ls_run *run, ls_value owner, ls_value start, ls_value stop, ls_value step);

/* calls.c */

/* The arguments of one call. */
typedef struct {
    ls_run *run;
    ls_value self;             /* the subject of a filter or test, or the owner of a method */
    const ls_value *arguments; /* the positional arguments, then the keyword arguments */
    const ls_value *keywords;  /* keywords[i] names arguments[i], for i >= positional_count */
    int count, positional_count;
    int variant; /* copied from the ls_builtin that is called */
} ls_call;

/* A filter, test, method or global function. A table of them ends with a zeroed row. */
typedef struct ls_builtin {
    const char *name;
    ls_value (*function)(const ls_call *call); /* NULL for a method that Jinja's sandbox hides */
    /* The parameters' names, such as "old new ?count", where ? marks an optional one. The function
     * then gets exactly one argument for each, in this order, and LS_ABSENT for an omitted one. If
     * this is NULL, the function gets the arguments as they were written. */
    const char *parameters;
    int variant; /* selects the behaviour of a function that several rows share */
} ls_builtin;

/* Returns whether `word` is in the space-separated list `words`. */
bool ls_is_in_word_list(ls_span word, const char *words);
/* Returns the table's row of that name, or NULL. */
const ls_builtin *ls_find_builtin(const ls_builtin *table, ls_span name);
/* Looks up a filter, or a test if `is_test`. For an unknown name, the first returns NULL and the
 * second raises. */
const ls_builtin *ls_find_filter_or_test(ls_value name, bool is_test);
const ls_builtin *ls_require_filter_or_test(ls_run *run, ls_value name, bool is_test);
/* Calls the built-in, after matching the arguments to its parameters if it declares any. */
ls_value ls_invoke(const ls_builtin *builtin, ls_call call);
/* Returns the keyword argument of that name, or LS_ABSENT. */
ls_value ls_keyword_argument(const ls_call *call, ls_span keyword);
/* Raises if the value is a Markup string, the result of `safe` or `escape`. Python propagates that
 * flag differently in each operation; the operations that do not reproduce it call this, so they
 * never give a wrong text. */
void ls_raise_if_markup(ls_run *run, ls_value value);

extern const ls_builtin ls_value_filters[], ls_sequence_filters[], ls_tests[], ls_functions[];
extern const ls_builtin ls_string_methods[], ls_list_methods[], ls_dict_methods[];

/* sequences.c. Returns `items` stably sorted by `keys`, a list with one key for each item. */
ls_value ls_sort(ls_run *run, ls_value items, ls_value keys, bool descending);

/* format.c: `format % values` and `format.format(...)`. */
ls_value ls_format_percent(ls_run *run, ls_value format, ls_value values);
ls_value ls_format_braces(const ls_call *call);

/* functions.c. Implements {% set owner.name = value %}; raises unless `owner` is a namespace. */
void ls_set_in_namespace(ls_run *run, ls_value owner, ls_value name, ls_value value);

#endif
