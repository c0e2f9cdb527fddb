/* The value of an expression. */
#include "text/jinja/evaluate.h"

/* Calls with no more take no memory from the run. */
enum { USUAL_ARGUMENTS = 4 };

static ls_value read_variable(const ls_frame *f, const ls_node *variable) {
    ls_spend(f->run, (size_t)variable->hops);
    for (int hop = 0; hop < variable->hops; hop++)
        f = f->outer;
    ls_value value = f->slots[variable->slot];
    return value.kind == LS_ABSENT ? ls_undefined(ls_bytes_of(variable->value)) : value;
}

static ls_value read_global(const ls_frame *f, ls_value name) {
    ls_value value = ls_table_get(f->run, f->globals, name);
    if (value.kind != LS_ABSENT)
        return value;
    const ls_builtin *function = ls_find_builtin(ls_functions, ls_bytes_of(name));
    return function ? (ls_value){.kind = LS_BUILTIN, .builtin = function}
                    : ls_undefined(ls_bytes_of(name));
}

static size_t count_nodes(const ls_node *list) {
    size_t count = 0;
    for (; list; list = list->next)
        count++;
    return count;
}

static ls_value evaluate_collection(ls_frame *f, const ls_node *node) {
    size_t count = count_nodes(node->a);
    ls_value *items = ls_run_alloc(f->run, count, sizeof *items), *next = items;
    for (const ls_node *item = node->a; item; item = item->next)
        *next++ = ls_evaluate(f, item);
    if (node->kind != LS_NODE_DICT)
        return (ls_value){.kind = node->kind == LS_NODE_LIST ? LS_LIST : LS_TUPLE,
                          .count = (uint32_t)count,
                          .items = items};
    ls_value dict = ls_dict(f->run, count / 2);
    for (size_t i = 0; i < count; i += 2)
        ls_table_set(f->run, dict.table, items[i], items[i + 1]);
    return dict;
}

static void add_named(ls_run *r, ls_table *named, ls_value keyword, ls_value value) {
    if (ls_table_get(r, named, ls_need_string(r, keyword)).kind != LS_ABSENT)
        ls_raise(r, "the argument `%.*s` is given twice", LS_SHOWN(ls_bytes_of(keyword)));
    ls_table_set(r, named, keyword, value);
}

/* Puts the items of *list and the entries of **dictionary in their place. */
static void unpack_arguments(ls_call *call) {
    ls_run *r = call->run;
    ls_value arguments = ls_empty(LS_LIST);
    ls_extend(r, &arguments, call->arguments, (size_t)call->unnamed_count);
    ls_table *named = ls_dict(r, 0).table;
    for (int i = call->unnamed_count; i < call->count; i++) {
        ls_value keyword = call->keywords[i], given = call->arguments[i];
        if (keyword.text[0] != '*') {
            add_named(r, named, keyword, given);
        } else if (keyword.count == 1) {
            given = ls_list_of(r, given);
            ls_extend(r, &arguments, given.items, given.count);
        } else if (given.kind != LS_DICT) {
            ls_mismatch(r, "a dictionary", given);
        } else {
            for (size_t k = 0; k < given.table->count; k++)
                add_named(r, named, given.table->keys[k], given.table->values[k]);
        }
    }
    call->unnamed_count = (int)arguments.count;
    ls_value *keywords = ls_run_alloc(r, arguments.count + named->count, sizeof *keywords);
    memcpy(keywords + arguments.count, named->keys, named->count * sizeof *keywords);
    ls_extend(r, &arguments, named->values, named->count);
    call->count = (int)arguments.count;
    call->arguments = arguments.items;
    call->keywords = keywords;
}

/* `first` is the function of a call, or the subject of a filter or test. */
static ls_value evaluate_call(ls_frame *f, const ls_node *node, ls_value first) {
    ls_run *r = f->run;
    size_t count = count_nodes(node->b);
    ls_value few[2 * USUAL_ARGUMENTS];
    ls_value *arguments = count <= USUAL_ARGUMENTS ? few : ls_run_alloc(r, count, 2 * sizeof *few);
    ls_value *keywords = arguments + count;
    bool unpacks = false;
    ls_call call = {.run = r, .self = first, .arguments = arguments, .keywords = keywords};
    for (const ls_node *argument = node->b; argument; argument = argument->next) {
        keywords[call.count] = ls_string(argument->keyword, false);
        unpacks = unpacks || argument->keyword.text[0] == '*';
        arguments[call.count++] = ls_evaluate(f, argument);
        call.unnamed_count += !argument->keyword.bytes;
    }
    r->line = node->line;
    if (unpacks)
        unpack_arguments(&call);
    if (node->kind != LS_NODE_CALL)
        return ls_invoke(node->builtin ? node->builtin
                                       : ls_need_filter(r, node->value, node->kind == LS_NODE_TEST),
                         call);
    if (first.kind == LS_MACRO)
        return ls_call_macro(first, &call);
    if (first.kind != LS_BUILTIN)
        ls_mismatch(r, "a function", first);
    call.self = first.self ? *first.self : ls_none();
    return ls_invoke(first.builtin, call);
}

static bool compare_all(ls_frame *f, ls_value left, const ls_node *link) {
    for (; link; link = link->next) {
        ls_value right = ls_evaluate(f, link->a);
        f->run->line = link->line;
        if (!ls_holds(f->run, link->operation, left, right))
            return false;
        left = right;
    }
    return true;
}

static ls_value evaluate_or_none(ls_frame *f, const ls_node *node) {
    return node ? ls_evaluate(f, node) : ls_none();
}

static ls_value evaluate_operation(ls_frame *f, const ls_node *node, ls_value a) {
    ls_run *r = f->run;
    ls_value b = evaluate_or_none(f, node->b), c = evaluate_or_none(f, node->c),
             d = evaluate_or_none(f, node->d);
    r->line = node->line;
    switch (node->kind) {
    case LS_NODE_ITEM:
        return ls_get_item(r, a, b);
    case LS_NODE_SLICE:
        return ls_get_slice(r, a, b, c, d);
    case LS_NODE_SIGN:
        return node->operation == LS_SUBTRACT ? ls_negate(r, a) : ls_negate(r, ls_negate(r, a));
    default:
        return ls_calculate(r, node->operation, a, b);
    }
}

static ls_value evaluate_compound(ls_frame *f, const ls_node *node) {
    if (node->kind <= LS_NODE_DICT)
        return evaluate_collection(f, node);
    ls_value first = node->a ? ls_evaluate(f, node->a) : f->captured;
    switch (node->kind) {
    case LS_NODE_ATTRIBUTE:
        f->run->line = node->line;
        return ls_get_attribute(f->run, first, node->value);
    case LS_NODE_CALL:
    case LS_NODE_FILTER:
    case LS_NODE_TEST:
        return evaluate_call(f, node, first);
    case LS_NODE_NOT:
        return ls_boolean(!ls_truth(first));
    case LS_NODE_AND:
    case LS_NODE_OR:
        return ls_truth(first) == (node->kind == LS_NODE_OR) ? first : ls_evaluate(f, node->b);
    case LS_NODE_COMPARE:
        return ls_boolean(compare_all(f, first, node->b));
    case LS_NODE_CHOICE:
        if (ls_truth(first))
            return ls_evaluate(f, node->b);
        return node->c ? ls_evaluate(f, node->c) : ls_undefined(ls_span_of(""));
    default:
        return evaluate_operation(f, node, first);
    }
}

ls_value ls_evaluate(ls_frame *f, const ls_node *node) {
    ls_descend(f->run);
    ls_value value = node->kind == LS_NODE_CONSTANT   ? node->value
                     : node->kind == LS_NODE_VARIABLE ? read_variable(f, node)
                     : node->kind == LS_NODE_GLOBAL   ? read_global(f, node->value)
                                                      : evaluate_compound(f, node);
    ls_ascend(f->run);
    return value;
}
