/* Jinja settles before rendering which variable a name means. A scope has its own copy of each name
 * that it assigns to. The copy starts from the outer scope's value if any outer scope mentions the
 * name, even further down; otherwise from the rendering's variable, unless the scope's first
 * mention is an assignment outside any `if`. */
#include "text/jinja/syntax.h"

typedef struct inner {
    ls_node *node;
    bool is_macro;
    struct inner *next;
} inner;

typedef struct scope {
    ls_run *run;
    ls_node *node;
    const struct scope *outer;
    ls_node *frame;  /* the scope of the macro or template that holds the slots */
    ls_table *slots; /* by name */
    inner *inners;   /* resolved last, when all names of this scope are known */
    int open_conditions;
} scope;

static bool look_up(const scope *s, ls_node *variable) {
    for (variable->hops = 0; s; s = s->outer) {
        ls_spend(s->run, 1);
        ls_value slot = ls_table_get(s->run, s->slots, variable->value);
        variable->slot = (int)slot.integer;
        if (slot.kind != LS_ABSENT)
            return true;
        variable->hops += s->frame == s->node;
    }
    return false;
}

static ls_node *copy_as(scope *s, const ls_node *variable, ls_node_kind kind) {
    ls_node *copy = ls_new_node(s->run, kind, NULL, NULL);
    copy->value = variable->value;
    copy->hops = variable->hops;
    copy->slot = variable->slot;
    return copy;
}

/* Gives the variable a slot, which gets `first_value`, if any, whenever the scope is entered. */
static void define(scope *s, ls_node *variable, ls_node *first_value) {
    variable->hops = 0;
    variable->slot = s->frame->slot_count++;
    ls_table_set(s->run, s->slots, variable->value, ls_integer(variable->slot));
    if (!first_value)
        return;
    ls_node *opening =
        ls_new_node(s->run, LS_NODE_SET, copy_as(s, variable, LS_NODE_VARIABLE), first_value);
    opening->next = s->node->d;
    s->node->d = opening;
}

static void read_variable(scope *s, ls_node *variable) {
    if (look_up(s, variable))
        return;
    if (ls_is_among(ls_bytes_of(variable->value),
                    "varargs kwargs caller self cycler joiner lipsum"))
        ls_raise(s->run, "`%.*s` is not supported", LS_SHOWN(ls_bytes_of(variable->value)));
    define(s, variable, copy_as(s, variable, LS_NODE_GLOBAL));
}

static void assign(scope *s, ls_node *target, bool is_parameter) {
    if (target->kind == LS_NODE_TUPLE) {
        for (ls_node *item = target->a; item; item = item->next)
            assign(s, item, is_parameter);
    } else if (target->kind == LS_NODE_ATTRIBUTE) {
        read_variable(s, target->a);
    } else if (ls_table_get(s->run, s->slots, target->value).kind != LS_ABSENT) {
        look_up(s, target);
    } else if (is_parameter) {
        define(s, target, NULL);
    } else if (look_up(s, target)) {
        define(s, target, copy_as(s, target, LS_NODE_VARIABLE));
    } else {
        ls_node *first_value =
            copy_as(s, target, s->open_conditions ? LS_NODE_GLOBAL : LS_NODE_CONSTANT);
        if (!s->open_conditions)
            first_value->value.kind = LS_UNDEFINED;
        define(s, target, first_value);
    }
}

static void put_off(scope *s, ls_node *node, bool is_macro) {
    inner *later = ls_run_alloc(s->run, 1, sizeof *later);
    *later = (inner){node, is_macro, s->inners};
    s->inners = later;
}

/* A filter or test that does not exist may stand in a branch that is never taken. */
static void find_builtin(scope *s, ls_node *node) {
    bool is_test = node->kind == LS_NODE_TEST;
    node->builtin = s->open_conditions ? ls_find_filter(node->value, is_test)
                                       : ls_need_filter(s->run, node->value, is_test);
}

static void visit(scope *s, ls_node *node) {
    ls_descend(s->run);
    for (; node; node = node->next) {
        s->run->line = node->line;
        if (node->kind == LS_NODE_VARIABLE) {
            read_variable(s, node);
        } else if (node->kind == LS_NODE_SCOPE) {
            put_off(s, node, false);
        } else if (node->kind == LS_NODE_MACRO) {
            put_off(s, node->b, true);
            assign(s, node->a, false);
        } else if (node->kind == LS_NODE_SET || node->kind == LS_NODE_CAPTURE) {
            visit(s, node->b);
            if (node->a)
                assign(s, node->a, false);
        } else {
            if (node->kind == LS_NODE_FILTER || node->kind == LS_NODE_TEST)
                find_builtin(s, node);
            bool conditional = node->kind == LS_NODE_IF || node->kind == LS_NODE_CHOICE;
            s->open_conditions += conditional;
            visit(s, node->a);
            visit(s, node->b);
            visit(s, node->c);
            visit(s, node->d);
            s->open_conditions -= conditional;
        }
    }
    ls_ascend(s->run);
}

static void resolve(ls_run *r, ls_node *node, const scope *outer, ls_node *frame) {
    ls_descend(r);
    scope s = {
        .run = r, .node = node, .outer = outer, .frame = frame, .slots = ls_dict(r, 0).table};
    for (ls_node *parameter = node->a; parameter; parameter = parameter->next)
        assign(&s, parameter, true);
    for (ls_node *parameter = node->a; parameter && frame == node; parameter = parameter->next)
        visit(&s, parameter->a);
    visit(&s, node->b);
    visit(&s, node->c);
    for (const inner *later = s.inners; later; later = later->next)
        resolve(r, later->node, &s, later->is_macro ? later->node : frame);
    ls_ascend(r);
}

void ls_resolve_names(ls_run *r, ls_node *root) {
    resolve(r, root, NULL, root);
}
