/* The effect of statements. */
#include "text/jinja/evaluate.h"

static ls_flow execute(ls_frame *f, const ls_node *statements);

void ls_assign(ls_frame *f, const ls_node *target, ls_value value) {
    ls_run *r = f->run;
    ls_descend(r);
    if (target->kind == LS_NODE_VARIABLE) {
        f->slots[target->slot] = value;
    } else if (target->kind == LS_NODE_ATTRIBUTE) {
        ls_set_in_namespace(r, ls_evaluate(f, target->a), target->value, value);
    } else {
        ls_value items = ls_items_of(r, value);
        const ls_node *part = target->a;
        size_t count = 0;
        for (; part && count < items.count; part = part->next)
            ls_assign(f, part, ls_item_at(items, count++));
        if (part || count < items.count)
            ls_raise(r, "there are too %s values to unpack", part ? "few" : "many");
    }
    ls_ascend(r);
}

ls_flow ls_execute_scope(ls_frame *f, const ls_node *scope) {
    if (scope->d)
        execute(f, scope->d);
    return execute(f, scope->b);
}

static ls_flow capture(ls_frame *f, const ls_node *node) {
    size_t position = ls_written(f->run);
    ls_flow flow = ls_execute_scope(f, node->b);
    f->captured = ls_take_written(f->run, position);
    if (flow != LS_FLOW_ON)
        return flow;
    ls_value value = node->b->c ? ls_evaluate(f, node->b->c) : f->captured;
    if (node->a)
        ls_assign(f, node->a, value);
    else
        ls_write(f->run, ls_need_string(f->run, value));
    return LS_FLOW_ON;
}

static ls_flow execute_one(ls_frame *f, const ls_node *node) {
    switch (node->kind) {
    case LS_NODE_OUTPUT:
        ls_write_value(f->run, ls_evaluate(f, node->a));
        return LS_FLOW_ON;
    case LS_NODE_IF:
        return execute(f, ls_truth(ls_evaluate(f, node->a)) ? node->b : node->c);
    case LS_NODE_FOR:
        return ls_execute_loop(f, node);
    case LS_NODE_SET:
        ls_assign(f, node->a, ls_evaluate(f, node->b));
        return LS_FLOW_ON;
    case LS_NODE_CAPTURE:
        return capture(f, node);
    case LS_NODE_MACRO:
        ls_assign(f, node->a, (ls_value){.kind = LS_MACRO, .macro = node, .frame = f});
        return LS_FLOW_ON;
    default:
        return node->kind == LS_NODE_BREAK ? LS_FLOW_BREAK : LS_FLOW_CONTINUE;
    }
}

static ls_flow execute(ls_frame *f, const ls_node *statements) {
    ls_descend(f->run);
    ls_flow flow = LS_FLOW_ON;
    for (const ls_node *node = statements; node && flow == LS_FLOW_ON; node = node->next) {
        f->run->line = node->line;
        flow = execute_one(f, node);
    }
    ls_ascend(f->run);
    return flow;
}

static ls_frame *new_frame(ls_run *r, const ls_node *scope, const ls_table *globals,
                           ls_frame *outer) {
    ls_frame *f = ls_run_alloc(r, 1, sizeof *f + (size_t)scope->slot_count * sizeof *f->slots);
    f->run = r;
    f->globals = globals;
    f->outer = outer;
    return f;
}

ls_value ls_call_macro(ls_value macro, const ls_call *c) {
    ls_run *r = c->run;
    const ls_node *scope = macro.macro->b;
    ls_frame *f = new_frame(r, scope, macro.frame->globals, macro.frame);
    int index = 0, used = 0, line = r->line;
    for (const ls_node *parameter = scope->a; parameter; parameter = parameter->next, index++) {
        ls_value given = index < c->unnamed_count
                             ? c->arguments[index]
                             : ls_named_argument(c, ls_bytes_of(parameter->value));
        ls_assign(f, parameter, given);
        used += given.kind != LS_ABSENT;
    }
    if (used < c->count)
        ls_raise(r, "the macro `%.*s` got an argument that it does not take",
                 LS_SHOWN(ls_bytes_of(macro.macro->a->value)));
    execute(f, scope->d);
    for (const ls_node *parameter = scope->a; parameter; parameter = parameter->next)
        if (parameter->a && f->slots[parameter->slot].kind == LS_ABSENT)
            ls_assign(f, parameter, ls_evaluate(f, parameter->a));
    size_t position = ls_written(r);
    execute(f, scope->b);
    r->line = line;
    return ls_take_written(r, position);
}

void ls_execute_template(ls_run *r, const ls_node *root, const ls_table *globals) {
    ls_execute_scope(new_frame(r, root, globals, NULL), root);
}
