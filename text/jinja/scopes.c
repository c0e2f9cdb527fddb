/* Resolves variable names to frame slots before rendering, by Jinja's scoping rules.
 *
 * A scope has its own copy of each name that it assigns to. On entry to the scope, the copy is
 * initialised: (1) from the outer scope's variable, if any outer scope mentions the name, even
 * later in the source; (2) otherwise as undefined, if this scope first mentions the name in an
 * assignment outside any `if`; (3) otherwise from the rendering's variable of that name.
 *
 * A "frame" holds the variables of the template or of one macro call, each in a numbered slot. A
 * scope's "prologue" is the assignments that run on entry to it. A node's `value` is its name, and
 * an LS_NODE_GLOBAL reads the rendering's variable of that name. `run` is the context of one parse:
 * ls_raise ends it with an error, and ls_charge_steps counts work against its limit. */
#include "text/jinja/syntax.h"

/* A nested scope whose resolution is deferred. */
typedef struct deferred_scope {
    ls_node *node;
    bool is_macro;
    struct deferred_scope *next;
} deferred_scope;

typedef struct name_scope {
    ls_run *run;
    ls_node *node;
    const struct name_scope *outer;
    ls_node *frame_owner;     /* the enclosing macro's or template's scope, which owns the slots */
    ls_table *slots;          /* maps each name that this scope defines to its slot */
    deferred_scope *deferred; /* resolved last, when all names of this scope are known */
    int if_depth;             /* how many `if`s enclose the node being visited */
} name_scope;

/* Searches this scope and the outer ones for the variable's name. If it is found, stores its frame
 * and slot in `variable` and returns true. */
static bool look_up_variable(const name_scope *scope, ls_node *variable) {
    for (variable->frames_out = 0; scope; scope = scope->outer) {
        ls_charge_steps(scope->run, 1);
        ls_value slot = ls_table_get(scope->run, scope->slots, variable->value);
        variable->slot = (int)slot.integer;
        if (slot.kind != LS_ABSENT)
            return true;
        if (scope->frame_owner == scope->node) /* the search leaves a macro */
            variable->frames_out++;
    }
    return false;
}

/* Returns a new node of `kind` with the variable's name, frame and slot. */
static ls_node *new_reference(name_scope *scope, const ls_node *variable, ls_node_kind kind) {
    ls_node *copy = ls_new_node(scope->run, kind, NULL, NULL);
    copy->value = variable->value;
    copy->frames_out = variable->frames_out;
    copy->slot = variable->slot;
    return copy;
}

/* Gives the variable a new slot. If there is an `initial_value`, adds its assignment to the scope's
 * prologue. */
static void define_variable(name_scope *scope, ls_node *variable, ls_node *initial_value) {
    variable->frames_out = 0;
    variable->slot = scope->frame_owner->slot_count++;
    ls_table_set(scope->run, scope->slots, variable->value, ls_integer(variable->slot));
    if (!initial_value)
        return;
    ls_node *initialiser = ls_new_node(
        scope->run, LS_NODE_SET, new_reference(scope, variable, LS_NODE_VARIABLE), initial_value);
    initialiser->next = scope->node->prologue;
    scope->node->prologue = initialiser;
}

/* Resolves a variable that is read. An unknown name gets a slot that is initialised from the
 * rendering's variables. */
static void resolve_read(name_scope *scope, ls_node *variable) {
    if (look_up_variable(scope, variable))
        return;
    if (ls_is_in_word_list(ls_bytes_of(variable->value),
                           "varargs kwargs caller self cycler joiner lipsum"))
        ls_raise(scope->run, "`%.*s` is not supported", LS_EXCERPT(ls_bytes_of(variable->value)));
    define_variable(scope, variable, new_reference(scope, variable, LS_NODE_GLOBAL));
}

/* Resolves the target of an assignment, by the rules at the top of this file. A parameter of a
 * macro or loop needs no initial value, because the call or the loop assigns it. */
static void resolve_target(name_scope *scope, ls_node *target, bool is_parameter) {
    if (target->kind == LS_NODE_TUPLE) {
        for (ls_node *item = target->items; item; item = item->next)
            resolve_target(scope, item, is_parameter);
    } else if (target->kind == LS_NODE_ATTRIBUTE) {
        resolve_read(scope, target->operand);
    } else if (ls_table_get(scope->run, scope->slots, target->value).kind != LS_ABSENT) {
        look_up_variable(scope, target);
    } else if (is_parameter) {
        define_variable(scope, target, NULL);
    } else if (look_up_variable(scope, target)) {
        define_variable(scope, target, new_reference(scope, target, LS_NODE_VARIABLE));
    } else {
        /* Rule 3 inside an `if`. Otherwise rule 2: a constant Undefined that keeps the name. */
        ls_node *initial_value =
            new_reference(scope, target, scope->if_depth ? LS_NODE_GLOBAL : LS_NODE_CONSTANT);
        if (!scope->if_depth)
            initial_value->value.kind = LS_UNDEFINED;
        define_variable(scope, target, initial_value);
    }
}

/* Queues a nested scope, to be resolved once all the names of this scope are known. */
static void defer_scope(name_scope *scope, ls_node *node, bool is_macro) {
    deferred_scope *nested = ls_run_alloc(scope->run, 1, sizeof *nested);
    *nested = (deferred_scope){.node = node, .is_macro = is_macro, .next = scope->deferred};
    scope->deferred = nested;
}

/* Looks up a filter or test. Inside an `if`, an unknown name is an error only if that branch
 * runs. */
static void resolve_filter_or_test(name_scope *scope, ls_node *node) {
    bool is_test = node->kind == LS_NODE_TEST;
    node->builtin = scope->if_depth ? ls_find_filter_or_test(node->value, is_test)
                                    : ls_require_filter_or_test(scope->run, node->value, is_test);
}

/* Resolves the names in a list of nodes and their children, but defers nested scopes. */
static void resolve_nodes(name_scope *scope, ls_node *node) {
    ls_enter_recursion(scope->run);
    for (; node; node = node->next) {
        scope->run->line = node->line;
        if (node->kind == LS_NODE_VARIABLE) {
            resolve_read(scope, node);
        } else if (node->kind == LS_NODE_SCOPE) {
            defer_scope(scope, node, /*is_macro=*/false);
        } else if (node->kind == LS_NODE_MACRO) {
            defer_scope(scope, node->body, /*is_macro=*/true);
            resolve_target(scope, node->target, /*is_parameter=*/false);
        } else if (node->kind == LS_NODE_SET || node->kind == LS_NODE_CAPTURE) {
            resolve_nodes(scope, node->second); /* the assigned value, or the block's body */
            if (node->target)
                resolve_target(scope, node->target, /*is_parameter=*/false);
        } else {
            if (node->kind == LS_NODE_FILTER || node->kind == LS_NODE_TEST)
                resolve_filter_or_test(scope, node);
            bool conditional = node->kind == LS_NODE_IF || node->kind == LS_NODE_CONDITIONAL;
            scope->if_depth += conditional;
            resolve_nodes(scope, node->first);
            resolve_nodes(scope, node->second);
            resolve_nodes(scope, node->third);
            resolve_nodes(scope, node->fourth);
            scope->if_depth -= conditional;
        }
    }
    ls_leave_recursion(scope->run);
}

/* Resolves the scope `node`, and then the scopes nested in it. `frame_owner` is the scope of the
 * enclosing macro or template, which may be `node` itself; only then can parameters have
 * defaults. */
static void resolve_scope(ls_run *run, ls_node *node, const name_scope *outer,
                          ls_node *frame_owner) {
    ls_enter_recursion(run);
    name_scope scope = {.run = run,
                        .node = node,
                        .outer = outer,
                        .frame_owner = frame_owner,
                        .slots = ls_new_dict(run, 0).table};
    for (ls_node *parameter = node->parameters; parameter; parameter = parameter->next)
        resolve_target(&scope, parameter, /*is_parameter=*/true);
    for (ls_node *parameter = node->parameters; parameter && frame_owner == node;
         parameter = parameter->next)
        resolve_nodes(&scope, parameter->default_value);
    resolve_nodes(&scope, node->statements);
    resolve_nodes(&scope, node->expression);
    for (const deferred_scope *nested = scope.deferred; nested; nested = nested->next)
        resolve_scope(run, nested->node, &scope, nested->is_macro ? nested->node : frame_owner);
    ls_leave_recursion(run);
}

void ls_resolve_names(ls_run *run, ls_node *root) {
    resolve_scope(run, root, NULL, root);
}
