/* The value of an expression. */
#include "engine/text/template/evaluate.h"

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

static ls_value evaluate_collection(ls_frame *f, const ls_node *node) {
    size_t count = 0;
    for (const ls_node *item = node->a; item; item = item->next)
        count++;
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

/* `first` is the function of a call, or the subject of a filter or test. */
static ls_value evaluate_call(ls_frame *f, const ls_node *node, ls_value first) {
    ls_run *r = f->run;
    int count = 0;
    for (const ls_node *argument = node->b; argument; argument = argument->next)
        count++;
    ls_value arguments[count + 1];
    ls_span keywords[count + 1];
    ls_call call = {.run = r, .self = first, .arguments = arguments, .keywords = keywords};
    for (const ls_node *argument = node->b; argument; argument = argument->next) {
        keywords[call.count] = argument->keyword;
        arguments[call.count++] = ls_evaluate(f, argument);
        call.unnamed_count += !argument->keyword.bytes;
    }
    r->line = node->line;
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
