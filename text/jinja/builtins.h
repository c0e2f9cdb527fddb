/* What a template can do with values: operators, filters, tests, methods and functions. */
#ifndef LOCKSTEP_TEXT_JINJA_BUILTINS_H
#define LOCKSTEP_TEXT_JINJA_BUILTINS_H

#include "text/jinja/text.h"

/* operators.c */

typedef enum {
    LS_ADD,
    LS_SUBTRACT,
    LS_JOIN,
    LS_MULTIPLY,
    LS_DIVIDE,
    LS_FLOOR_DIVIDE,
    LS_MODULO,
    LS_POWER,
    LS_EQUAL,
    LS_UNEQUAL,
    LS_LESS,
    LS_AT_MOST,
    LS_GREATER,
    LS_AT_LEAST,
    LS_IN,
    LS_NOT_IN,
} ls_operator;

/* For the operators before LS_EQUAL, and for the rest. */
ls_value ls_calculate(ls_run *r, ls_operator operation, ls_value a, ls_value b);
bool ls_holds(ls_run *r, ls_operator operation, ls_value a, ls_value b);
ls_value ls_negate(ls_run *r, ls_value number);
/* Cuts off the fraction. */
ls_value ls_truncate(ls_run *r, ls_value number);
/* An LS_INTEGER or LS_FLOAT as Python reads it from a string, or nothing. */
ls_value ls_read_number(ls_run *r, ls_value string, ls_kind kind);

/* access.c: a.b prefers a method, a['b'] an entry. */

ls_value ls_get_attribute(ls_run *r, ls_value owner, ls_value name);
ls_value ls_get_item(ls_run *r, ls_value owner, ls_value key);
ls_value ls_get_slice(ls_run *r, ls_value owner, ls_value start, ls_value stop, ls_value step);

/* calls.c */

typedef struct {
    ls_run *run;
    ls_value self; /* the subject of a filter or test, or the owner of a method */
    const ls_value *arguments;
    const ls_value *keywords; /* of the arguments from `unnamed_count` on */
    int count, unnamed_count;
    int variant;
} ls_call;

/* The last row of a table has no name. */
typedef struct ls_builtin {
    const char *name;
    ls_value (*function)(const ls_call *c); /* NULL for a method that the sandbox hides */
    /* As in "old new ?count": the function then gets one argument for each, absent if it is
     * optional and left out. With NULL it gets the call as it was written. */
    const char *parameters;
    int variant; /* for a function that serves several rows */
} ls_builtin;

/* Whether it is one of these words with spaces between them. */
bool ls_is_among(ls_span word, const char *words);
const ls_builtin *ls_find_builtin(const ls_builtin *table, ls_span name);
/* A filter, or a test. */
const ls_builtin *ls_find_filter(ls_value name, bool is_test);
const ls_builtin *ls_need_filter(ls_run *r, ls_value name, bool is_test);
ls_value ls_invoke(const ls_builtin *builtin, ls_call call);
/* The argument with that keyword, or nothing. */
ls_value ls_named_argument(const ls_call *c, ls_span keyword);
/* Python carries the mark of `safe` through most operations, each in its own way. */
void ls_refuse_safe(ls_run *r, ls_value v);

extern const ls_builtin ls_value_filters[], ls_sequence_filters[], ls_tests[], ls_functions[];
extern const ls_builtin ls_string_methods[], ls_array_methods[], ls_dict_methods[];

/* sequences.c: the items in the order of their keys, which is stable. */
ls_value ls_sort(ls_run *r, ls_value items, ls_value keys, bool descending);

/* format.c: `format % values` and `format.format(...)`. */
ls_value ls_format_percent(ls_run *r, ls_value format, ls_value values);
ls_value ls_format_braces(const ls_call *c);

/* functions.c */
void ls_set_in_namespace(ls_run *r, ls_value owner, ls_value name, ls_value value);

#endif
