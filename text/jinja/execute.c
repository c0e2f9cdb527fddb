/* Executes the statements and macros of a template's syntax tree. A "frame" holds the variables of
 * the template or of one macro call, each in a numbered slot. A scope's "prologue" is the
 * assignments that initialise its variables. An ls_flow tells whether statements ended normally or
 * with `break` or `continue`.
 *
 * `run` is the context of one rendering; ls_raise ends it with an error and does not return.
 * LS_ABSENT means no value at all, unlike Python's None and Jinja's Undefined. What is written
 * between ls_begin_string and ls_end_string becomes a string instead of output. */
#include "text/jinja/evaluate.h"

static ls_flow execute_statements(ls_frame *frame, const ls_node *statements);

void ls_assign(ls_frame *frame, const ls_node *target, ls_value value) {
    ls_run *run = frame->run;
    ls_enter_recursion(run);
    if (target->kind == LS_NODE_VARIABLE) {
        frame->slots[target->slot] = value;
    } else if (target->kind == LS_NODE_ATTRIBUTE) {
        ls_set_in_namespace(run, ls_evaluate(frame, target->operand), target->value, value);
    } else {
        ls_value items = ls_items_of(run, value);
        const ls_node *part = target->items;
        size_t count = 0;
        for (; part && count < items.count; part = part->next)
            ls_assign(frame, part, ls_item_at(items, count++));
        if (part || count < items.count)
            ls_raise(run, "there are too %s values to unpack", part ? "few" : "many");
    }
    ls_leave_recursion(run);
}

ls_flow ls_execute_scope(ls_frame *frame, const ls_node *scope) {
    if (scope->prologue)
        execute_statements(frame, scope->prologue);
    return execute_statements(frame, scope->statements);
}

/* Executes a `set` or `filter` block: renders its body to a string, applies the block's filters
 * (body->expression, which reads frame->block_text), and assigns or outputs the result. */
static ls_flow execute_capture(ls_frame *frame, const ls_node *node) {
    size_t string_start = ls_begin_string(frame->run);
    ls_flow flow = ls_execute_scope(frame, node->body);
    frame->block_text = ls_end_string(frame->run, string_start);
    if (flow != LS_FLOW_NORMAL)
        return flow;
    ls_value value =
        node->body->expression ? ls_evaluate(frame, node->body->expression) : frame->block_text;
    if (node->target)
        ls_assign(frame, node->target, value);
    else
        ls_write(frame->run, ls_require_string(frame->run, value));
    return LS_FLOW_NORMAL;
}

static ls_flow execute_statement(ls_frame *frame, const ls_node *node) {
    switch (node->kind) {
    case LS_NODE_OUTPUT:
        ls_write_value(frame->run, ls_evaluate(frame, node->operand));
        return LS_FLOW_NORMAL;
    case LS_NODE_IF:
        return execute_statements(frame, ls_is_truthy(ls_evaluate(frame, node->condition))
                                             ? node->then_branch
                                             : node->else_branch);
    case LS_NODE_FOR:
        return ls_execute_loop(frame, node);
    case LS_NODE_SET:
        ls_assign(frame, node->target, ls_evaluate(frame, node->right));
        return LS_FLOW_NORMAL;
    case LS_NODE_CAPTURE:
        return execute_capture(frame, node);
    case LS_NODE_MACRO:
        ls_assign(frame, node->target, (ls_value){.kind = LS_MACRO, .macro = node, .frame = frame});
        return LS_FLOW_NORMAL;
    default:
        return node->kind == LS_NODE_BREAK ? LS_FLOW_BREAK : LS_FLOW_CONTINUE;
    }
}

/* Executes a linked list of statements, up to its end or the first `break` or `continue`. */
static ls_flow execute_statements(ls_frame *frame, const ls_node *statements) {
    ls_enter_recursion(frame->run);
    ls_flow flow = LS_FLOW_NORMAL;
    for (const ls_node *node = statements; node && flow == LS_FLOW_NORMAL; node = node->next) {
        frame->run->line = node->line;
        flow = execute_statement(frame, node);
    }
    ls_leave_recursion(frame->run);
    return flow;
}

/* Returns a frame with an unset slot for each variable of `scope`. `outer` is the frame in which
 * the macro was defined, or NULL for the template's own frame. */
static ls_frame *new_frame(ls_run *run, const ls_node *scope, const ls_table *globals,
                           ls_frame *outer) {
    ls_frame *frame =
        ls_run_alloc(run, 1, sizeof *frame + (size_t)scope->slot_count * sizeof *frame->slots);
    frame->run = run;
    frame->globals = globals;
    frame->outer = outer;
    return frame;
}

/* Binds the arguments in a new frame, gives omitted ones their defaults, and runs the body. */
ls_value ls_call_macro(ls_value macro, const ls_call *call) {
    ls_run *run = call->run;
    const ls_node *scope = macro.macro->body;
    ls_frame *frame = new_frame(run, scope, macro.frame->globals, macro.frame);
    int index = 0, used = 0, line = run->line;
    for (const ls_node *parameter = scope->parameters; parameter;
         parameter = parameter->next, index++) {
        ls_value given = index < call->positional_count
                             ? call->arguments[index]
                             : ls_keyword_argument(call, ls_bytes_of(parameter->value));
        ls_assign(frame, parameter, given);
        used += given.kind != LS_ABSENT;
    }
    if (used < call->count)
        ls_raise(run, "the macro `%.*s` got an argument that it does not take",
                 LS_EXCERPT(ls_bytes_of(macro.macro->target->value)));
    execute_statements(frame, scope->prologue);
    for (const ls_node *parameter = scope->parameters; parameter; parameter = parameter->next)
        if (parameter->default_value && frame->slots[parameter->slot].kind == LS_ABSENT)
            ls_assign(frame, parameter, ls_evaluate(frame, parameter->default_value));
    size_t string_start = ls_begin_string(run);
    execute_statements(frame, scope->statements);
    run->line = line;
    return ls_end_string(run, string_start);
}

void ls_execute_template(ls_run *run, const ls_node *root, const ls_table *globals) {
    ls_execute_scope(new_frame(run, root, globals, NULL), root);
}
