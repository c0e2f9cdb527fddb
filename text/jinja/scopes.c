/* Resolves variable names to frame slots before rendering, by Jinja's scoping rules.
 *
 * A scope has its own copy of each name that it assigns to. On entry to the scope, the copy is
 * initialised: (1) from the outer scope's variable, if any outer scope mentions the name, even
 * later in the source; (2) otherwise as undefined, if this scope first mentions the name in an
 * assignment outside any `if`; (3) otherwise from the rendering's variable of that name. */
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
    ls_node *frame;           /* the enclosing macro's or template's scope, which owns the slots */
    ls_table *slots;          /* maps each name that this scope defines to its slot */
    deferred_scope *deferred; /* resolved last, when all names of this scope are known */
    int open_conditions;      /* how many `if`s enclose the node being visited */
} name_scope;

/* Searches this scope and the outer ones for the variable's name. If it is found, stores its frame
 * and slot in `variable` and returns true. */
static bool look_up(const name_scope *scope, ls_node *variable) {
    for (variable->frames_out = 0; scope; scope = scope->outer) {
        ls_charge_steps(scope->run, 1);
        ls_value slot = ls_table_get(scope->run, scope->slots, variable->value);
        variable->slot = (int)slot.integer;
        if (slot.kind != LS_ABSENT)
            return true;
        if (scope->frame == scope->node) /* the search leaves a macro */
            variable->frames_out++;
    }
    return false;
}

/* Returns a new node of `kind` with the variable's name, frame and slot. */
static ls_node *copy_as(name_scope *scope, const ls_node *variable, ls_node_kind kind) {
    ls_node *copy = ls_new_node(scope->run, kind, NULL, NULL);
    copy->value = variable->value;
    copy->frames_out = variable->frames_out;
    copy->slot = variable->slot;
    return copy;
}

/* Gives the variable a new slot. If there is an `initial_value`, adds its assignment to the scope's
 * prologue. */
static void define(name_scope *scope, ls_node *variable, ls_node *initial_value) {
    variable->frames_out = 0;
    variable->slot = scope->frame->slot_count++;
    ls_table_set(scope->run, scope->slots, variable->value, ls_integer(variable->slot));
    if (!initial_value)
        return;
    ls_node *initialiser = ls_new_node(scope->run, LS_NODE_SET,
                                       copy_as(scope, variable, LS_NODE_VARIABLE), initial_value);
    initialiser->next = scope->node->prologue;
    scope->node->prologue = initialiser;
}

/* Resolves a variable that is read. An unknown name gets a slot that is initialised from the
 * rendering's variables. */
static void resolve_read(name_scope *scope, ls_node *variable) {
    if (look_up(scope, variable))
        return;
    if (ls_is_in_word_list(ls_bytes_of(variable->value),
                           "varargs kwargs caller self cycler joiner lipsum"))
        ls_raise(scope->run, "`%.*s` is not supported", LS_EXCERPT(ls_bytes_of(variable->value)));
    define(scope, variable, copy_as(scope, variable, LS_NODE_GLOBAL));
}

/* Resolves the target of an assignment, by the rules at the top of this file. */
static void resolve_target(name_scope *scope, ls_node *target, bool is_parameter) {
    if (target->kind == LS_NODE_TUPLE) {
        for (ls_node *item = target->items; item; item = item->next)
            resolve_target(scope, item, is_parameter);
    } else if (target->kind == LS_NODE_ATTRIBUTE) {
        resolve_read(scope, target->operand);
    } else if (ls_table_get(scope->run, scope->slots, target->value).kind != LS_ABSENT) {
        look_up(scope, target);
    } else if (is_parameter) {
        define(scope, target, NULL);
    } else if (look_up(scope, target)) {
        define(scope, target, copy_as(scope, target, LS_NODE_VARIABLE));
    } else {
        ls_node *initial_value =
            copy_as(scope, target, scope->open_conditions ? LS_NODE_GLOBAL : LS_NODE_CONSTANT);
        if (!scope->open_conditions)
            initial_value->value.kind = LS_UNDEFINED;
        define(scope, target, initial_value);
    }
}

static void defer_scope(name_scope *scope, ls_node *node, bool is_macro) {
    deferred_scope *nested = ls_run_alloc(scope->run, 1, sizeof *nested);
    *nested = (deferred_scope){.node = node, .is_macro = is_macro, .next = scope->deferred};
    scope->deferred = nested;
}

/* Looks up a filter or test. Inside an `if`, an unknown name is an error only if that branch
 * runs. */
static void find_builtin(name_scope *scope, ls_node *node) {
    bool is_test = node->kind == LS_NODE_TEST;
    node->builtin = scope->open_conditions ? ls_find_filter(node->value, is_test)
                                           : ls_require_filter(scope->run, node->value, is_test);
}

/* Resolves the names in a list of nodes and their children, but defers nested scopes. */
static void visit(name_scope *scope, ls_node *node) {
    ls_enter_recursion(scope->run);
    for (; node; node = node->next) {
        scope->run->line = node->line;
        if (node->kind == LS_NODE_VARIABLE) {
            resolve_read(scope, node);
        } else if (node->kind == LS_NODE_SCOPE) {
            defer_scope(scope, node, false);
        } else if (node->kind == LS_NODE_MACRO) {
            defer_scope(scope, node->body, true);
            resolve_target(scope, node->target, false);
        } else if (node->kind == LS_NODE_SET || node->kind == LS_NODE_CAPTURE) {
            visit(scope, node->second);
            if (node->target)
                resolve_target(scope, node->target, false);
        } else {
            if (node->kind == LS_NODE_FILTER || node->kind == LS_NODE_TEST)
                find_builtin(scope, node);
            bool conditional = node->kind == LS_NODE_IF || node->kind == LS_NODE_CONDITIONAL;
            scope->open_conditions += conditional;
            visit(scope, node->first);
            visit(scope, node->second);
            visit(scope, node->third);
            visit(scope, node->fourth);
            scope->open_conditions -= conditional;
        }
    }
    ls_leave_recursion(scope->run);
}

/* Resolves the scope `node`, and then the scopes nested in it. `frame` is the scope of the
 * enclosing macro or template, which may be `node` itself. */
static void resolve_scope(ls_run *run, ls_node *node, const name_scope *outer, ls_node *frame) {
    ls_enter_recursion(run);
    name_scope scope = {
        .run = run, .node = node, .outer = outer, .frame = frame, .slots = ls_dict(run, 0).table};
    for (ls_node *parameter = node->parameters; parameter; parameter = parameter->next)
        resolve_target(&scope, parameter, true);
    for (ls_node *parameter = node->parameters; parameter && frame == node;
         parameter = parameter->next)
        visit(&scope, parameter->default_value);
    visit(&scope, node->statements);
    visit(&scope, node->expression);
    for (const deferred_scope *nested = scope.deferred; nested; nested = nested->next)
        resolve_scope(run, nested->node, &scope, nested->is_macro ? nested->node : frame);
    ls_leave_recursion(run);
}

void ls_resolve_names(ls_run *run, ls_node *root) {
    resolve_scope(run, root, NULL, root);
}
