/* The tree-walking interpreter: it evaluates expressions and executes statements. */
#ifndef LOCKSTEP_TEXT_JINJA_EVALUATE_H
#define LOCKSTEP_TEXT_JINJA_EVALUATE_H

#include "text/jinja/syntax.h"

/* The variables of the template, or of one call of a macro. */
typedef struct ls_frame {
    ls_run *run;
    const ls_table *globals;
    struct ls_frame *outer; /* the frame in which the macro was defined; NULL for the template's */
    ls_value
        block_text;   /* the text of the last `set` or `filter` block, as input for its filters */
    ls_value slots[]; /* indexed by ls_node.slot */
} ls_frame;

typedef struct ls_loop ls_loop;

/* How a statement ended: normally, or with `continue` or `break`. */
typedef enum { LS_FLOW_NORMAL, LS_FLOW_CONTINUE, LS_FLOW_BREAK } ls_flow;

/* evaluate.c */
ls_value ls_evaluate(ls_frame *frame, const ls_node *node);

/* execute.c */
/* Runs a template, and writes its text to the run's output. `globals` are the rendering's
 * variables. */
void ls_execute_template(ls_run *run, const ls_node *root, const ls_table *globals);
/* Runs a scope's prologue, which initialises its variables, and then its statements. */
ls_flow ls_execute_scope(ls_frame *frame, const ls_node *scope);
/* Assigns to a variable or a namespace attribute, or unpacks `value` into a tuple of targets. */
void ls_assign(ls_frame *frame, const ls_node *target, ls_value value);
/* Runs a macro and returns its output as a string. */
ls_value ls_call_macro(ls_value macro, const ls_call *call);

/* loops.c. Executes a `for` statement. Only its `else` block can pass a `break` or `continue`
 * on to an outer loop. */
ls_flow ls_execute_loop(ls_frame *frame, const ls_node *node);
/* Returns an attribute of the `loop` variable, such as loop.index, or LS_ABSENT for an unknown
 * name. */
ls_value ls_loop_attribute(ls_run *run, ls_loop *loop, ls_span name);
extern const ls_builtin ls_loop_methods[];

#endif
