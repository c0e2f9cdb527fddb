/* Evaluates the expressions of a template's syntax tree. A "frame" holds the variables of the
 * template or of one macro call, each in a numbered slot. A node's `value` is its constant, or the
 * name of its variable, attribute, filter or test.
 *
 * `run` is the context of one rendering: ls_raise ends it with an error, and ls_charge_* count work
 * against its step limit. LS_ABSENT means no value at all, unlike Python's None and Jinja's
 * Undefined. */
#include "text/jinja/evaluate.h"

/* Calls with up to this many arguments keep them on the stack. */
enum { STACK_ARGUMENTS = 4 };

/* Reads a variable from its slot, in the frame `frames_out` levels outside the current one. A slot
 * that was never set reads as Undefined. */
static ls_value read_variable(const ls_frame *frame, const ls_node *variable) {
    ls_charge_steps(frame->run, (size_t)variable->frames_out);
    for (int i = 0; i < variable->frames_out; i++)
        frame = frame->outer;
    ls_value value = frame->slots[variable->slot];
    return value.kind == LS_ABSENT ? ls_undefined(ls_bytes_of(variable->value)) : value;
}

/* Looks a name up among the rendering's variables, then among the global functions. */
static ls_value read_global(const ls_frame *frame, ls_value name) {
    ls_value value = ls_table_get(frame->run, frame->globals, name);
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

/* Evaluates a list, tuple or dictionary literal. */
static ls_value evaluate_collection(ls_frame *frame, const ls_node *node) {
    size_t count = count_nodes(node->items);
    ls_value *items = ls_run_alloc(frame->run, count, sizeof *items), *next = items;
    for (const ls_node *item = node->items; item; item = item->next)
        *next++ = ls_evaluate(frame, item);
    if (node->kind != LS_NODE_DICT)
        return (ls_value){.kind = node->kind == LS_NODE_LIST ? LS_LIST : LS_TUPLE,
                          .count = (uint32_t)count,
                          .items = items};
    ls_value dict = ls_new_dict(frame->run, count / 2);
    for (size_t i = 0; i < count; i += 2)
        ls_table_set(frame->run, dict.table, items[i], items[i + 1]);
    return dict;
}

static void add_keyword_argument(ls_run *run, ls_table *named, ls_value keyword, ls_value value) {
    if (ls_table_get(run, named, ls_require_string(run, keyword)).kind != LS_ABSENT)
        ls_raise(run, "the argument `%.*s` is given twice", LS_EXCERPT(ls_bytes_of(keyword)));
    ls_table_set(run, named, keyword, value);
}

/* Expands the call's *list and **dictionary arguments, whose keywords are "*" and "**", into
 * positional and keyword arguments. In an ls_call the positional ones come first, and keywords[i]
 * names arguments[i]. */
static void unpack_arguments(ls_call *call) {
    ls_run *run = call->run;
    ls_value arguments = ls_empty_sequence(LS_LIST);
    ls_list_extend(run, &arguments, call->arguments, (size_t)call->positional_count);
    ls_table *named = ls_new_dict(run, 0).table;
    for (int i = call->positional_count; i < call->count; i++) {
        ls_value keyword = call->keywords[i], given = call->arguments[i];
        if (keyword.text[0] != '*') {
            add_keyword_argument(run, named, keyword, given);
        } else if (keyword.count == 1) { /* "*", not "**" */
            given = ls_to_list(run, given);
            ls_list_extend(run, &arguments, given.items, given.count);
        } else if (given.kind != LS_DICT) {
            ls_raise_type_error(run, "a dictionary", given);
        } else {
            for (size_t k = 0; k < given.table->count; k++)
                add_keyword_argument(run, named, given.table->keys[k], given.table->values[k]);
        }
    }
    call->positional_count = (int)arguments.count;
    ls_value *keywords = ls_run_alloc(run, arguments.count + named->count, sizeof *keywords);
    memcpy(keywords + arguments.count, named->keys, named->count * sizeof *keywords);
    ls_list_extend(run, &arguments, named->values, named->count);
    call->count = (int)arguments.count;
    call->arguments = arguments.items;
    call->keywords = keywords;
}

/* Evaluates the arguments of a call, filter or test, and invokes it. `operand` is the function that
 * is called, or the value that is filtered or tested. */
static ls_value evaluate_call(ls_frame *frame, const ls_node *node, ls_value operand) {
    ls_run *run = frame->run;
    size_t count = count_nodes(node->arguments);
    /* One array holds the arguments and then their keywords ("" for a positional one). */
    ls_value on_stack[2 * STACK_ARGUMENTS];
    ls_value *arguments =
        count <= STACK_ARGUMENTS ? on_stack : ls_run_alloc(run, count, 2 * sizeof *on_stack);
    ls_value *keywords = arguments + count;
    bool unpacks = false;
    ls_call call = {.run = run, .self = operand, .arguments = arguments, .keywords = keywords};
    for (const ls_node *argument = node->arguments; argument; argument = argument->next) {
        keywords[call.count] = ls_string(argument->keyword, /*tainted=*/false);
        unpacks = unpacks || argument->keyword.text[0] == '*';
        arguments[call.count++] = ls_evaluate(frame, argument);
        call.positional_count += !argument->keyword.bytes;
    }
    run->line = node->line;
    if (unpacks)
        unpack_arguments(&call);
    if (node->kind != LS_NODE_CALL) {
        const ls_builtin *filter = node->builtin;
        if (!filter) /* an unknown name, which raises only now that it is reached */
            filter = ls_require_filter_or_test(run, node->value, node->kind == LS_NODE_TEST);
        return ls_invoke(filter, call);
    }
    if (operand.kind == LS_MACRO)
        return ls_call_macro(operand, &call);
    if (operand.kind != LS_BUILTIN)
        ls_raise_type_error(run, "a function", operand);
    /* A method carries the object that it is bound to. */
    call.self = operand.self ? *operand.self : ls_none();
    return ls_invoke(operand.builtin, call);
}

/* Evaluates a chain such as a < b <= c, stopping at the first comparison that is false. */
static bool evaluate_comparisons(ls_frame *frame, ls_value left, const ls_node *comparison) {
    for (; comparison; comparison = comparison->next) {
        ls_value right = ls_evaluate(frame, comparison->operand);
        frame->run->line = comparison->line;
        if (!ls_apply_comparison(frame->run, comparison->operation, left, right))
            return false;
        left = right;
    }
    return true;
}

static ls_value evaluate_or_none(ls_frame *frame, const ls_node *node) {
    return node ? ls_evaluate(frame, node) : ls_none();
}

/* Evaluates a subscript, slice, sign or binary operator, given the value of its first operand. The
 * second operand is the key, the slice's start or the right-hand side. */
static ls_value evaluate_operation(ls_frame *frame, const ls_node *node, ls_value first) {
    ls_run *run = frame->run;
    ls_value second = evaluate_or_none(frame, node->second);
    ls_value stop = evaluate_or_none(frame, node->stop);
    ls_value step = evaluate_or_none(frame, node->step);
    run->line = node->line;
    switch (node->kind) {
    case LS_NODE_ITEM:
        return ls_get_item(run, first, second);
    case LS_NODE_SLICE:
        return ls_get_slice(run, first, second, stop, step);
    case LS_NODE_SIGN:
        return node->operation == LS_SUBTRACT ? ls_negate(run, first) : ls_unary_plus(run, first);
    default:
        return ls_apply_operator(run, node->operation, first, second);
    }
}

/* Evaluates any expression that has children. The first child is the operand, the left-hand side or
 * the condition. */
static ls_value evaluate_compound(ls_frame *frame, const ls_node *node) {
    if (node->kind == LS_NODE_LIST || node->kind == LS_NODE_TUPLE || node->kind == LS_NODE_DICT)
        return evaluate_collection(frame, node);
    /* Only the first filter of a block has no operand: its input is the block's text. */
    ls_value first = node->first ? ls_evaluate(frame, node->first) : frame->block_text;
    switch (node->kind) {
    case LS_NODE_ATTRIBUTE:
        frame->run->line = node->line;
        return ls_get_attribute(frame->run, first, node->value);
    case LS_NODE_CALL:
    case LS_NODE_FILTER:
    case LS_NODE_TEST:
        return evaluate_call(frame, node, first);
    case LS_NODE_NOT:
        return ls_boolean(!ls_is_truthy(first));
    case LS_NODE_AND:
        return ls_is_truthy(first) ? ls_evaluate(frame, node->right) : first;
    case LS_NODE_OR:
        return ls_is_truthy(first) ? first : ls_evaluate(frame, node->right);
    case LS_NODE_COMPARE:
        return ls_boolean(evaluate_comparisons(frame, first, node->comparisons));
    case LS_NODE_CONDITIONAL:
        if (ls_is_truthy(first))
            return ls_evaluate(frame, node->then_branch);
        return node->else_branch ? ls_evaluate(frame, node->else_branch)
                                 : ls_undefined(ls_span_of(""));
    default:
        return evaluate_operation(frame, node, first);
    }
}

ls_value ls_evaluate(ls_frame *frame, const ls_node *node) {
    ls_enter_recursion(frame->run);
    ls_value value;
    if (node->kind == LS_NODE_CONSTANT)
        value = node->value;
    else if (node->kind == LS_NODE_VARIABLE)
        value = read_variable(frame, node);
    else if (node->kind == LS_NODE_GLOBAL)
        value = read_global(frame, node->value);
    else
        value = evaluate_compound(frame, node);
    ls_leave_recursion(frame->run);
    return value;
}
