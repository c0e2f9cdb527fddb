/* Looks up built-ins (filters, tests, methods and global functions), and binds a call's arguments
 * to their parameters.
 *
 * `run` is the context of one rendering: ls_raise ends it with an error, and ls_charge_* count work
 * against its step limit. LS_ABSENT means no value at all, unlike Python's None and Jinja's
 * Undefined. */
#include "text/jinja/builtins.h"

enum { MAX_PARAMETERS = 4, CALL_STEPS = 8, SEARCH_STEPS = 32 };

/* Returns the first word of a space-separated list, and advances the list past it. */
static ls_span take_word(const char **words) {
    ls_span word = {*words, strcspn(*words, " ")};
    *words += word.bytes + (word.text[word.bytes] == ' ');
    return word;
}

bool ls_is_in_word_list(ls_span word, const char *words) {
    while (*words)
        if (ls_spans_equal(take_word(&words), word))
            return true;
    return false;
}

const ls_builtin *ls_find_builtin(const ls_builtin *table, ls_span name) {
    for (; name.bytes && table->name; table++)
        if (table->name[0] == name.text[0] && ls_spans_equal(ls_span_of(table->name), name))
            return table;
    return NULL;
}

const ls_builtin *ls_find_filter_or_test(ls_value name, bool is_test) {
    const ls_builtin *found =
        ls_find_builtin(is_test ? ls_tests : ls_value_filters, ls_bytes_of(name));
    return found || is_test ? found : ls_find_builtin(ls_sequence_filters, ls_bytes_of(name));
}

const ls_builtin *ls_require_filter_or_test(ls_run *run, ls_value name, bool is_test) {
    ls_charge_steps(run, SEARCH_STEPS);
    const ls_builtin *found = ls_find_filter_or_test(ls_require_string(run, name), is_test);
    if (!found)
        ls_raise(run, "the %s `%.*s` is not supported", is_test ? "test" : "filter",
                 LS_EXCERPT(ls_bytes_of(name)));
    return found;
}

ls_value ls_keyword_argument(const ls_call *call, ls_span keyword) {
    for (int i = call->positional_count; i < call->count; i++) {
        ls_charge_bytes(call->run, keyword.bytes);
        if (ls_spans_equal(ls_bytes_of(call->keywords[i]), keyword))
            return call->arguments[i];
    }
    return ls_absent();
}

/* Calls the built-in with one argument for each declared parameter, in the declared order. The
 * declaration is a list such as "old new ?count", where ? marks an optional parameter, which gets
 * LS_ABSENT if it is omitted. */
static ls_value invoke_with_parameters(const ls_builtin *builtin, ls_call call) {
    ls_value matched[MAX_PARAMETERS] = {0};
    int count = 0, used = 0;
    for (const char *rest = builtin->parameters; *rest; count++) {
        bool optional = *rest == '?';
        rest += optional;
        ls_span name = take_word(&rest);
        matched[count] = count < call.positional_count ? call.arguments[count]
                                                       : ls_keyword_argument(&call, name);
        used += matched[count].kind != LS_ABSENT;
        if (matched[count].kind == LS_ABSENT && !optional)
            ls_raise(call.run, "`%s` needs the argument `%.*s`", builtin->name, LS_EXCERPT(name));
    }
    if (used < call.count)
        ls_raise(call.run, "`%s` got an argument that is not supported", builtin->name);
    call.arguments = matched;
    call.count = call.positional_count = count;
    return builtin->function(&call);
}

ls_value ls_invoke(const ls_builtin *builtin, ls_call call) {
    ls_charge_steps(call.run, CALL_STEPS);
    ls_enter_recursion(call.run);
    call.variant = builtin->variant;
    ls_value result =
        builtin->parameters ? invoke_with_parameters(builtin, call) : builtin->function(&call);
    ls_leave_recursion(call.run);
    return result;
}

void ls_raise_if_markup(ls_run *run, ls_value value) {
    if (value.is_markup)
        ls_raise(run, "this operation is not supported on the result of `safe` or `escape`");
}
