/* Walking the tree. */
#ifndef LOCKSTEP_TEXT_JINJA_EVALUATE_H
#define LOCKSTEP_TEXT_JINJA_EVALUATE_H

#include "text/jinja/syntax.h"

/* The variables of the template, or of one call of a macro. */
typedef struct ls_frame {
    ls_run *run;
    const ls_table *globals;
    struct ls_frame *outer; /* in which the macro was defined */
    ls_value captured;      /* the text of a block, for its filters */
    ls_value slots[];
} ls_frame;

typedef struct ls_loop ls_loop;

typedef enum { LS_FLOW_ON, LS_FLOW_CONTINUE, LS_FLOW_BREAK } ls_flow;

/* evaluate.c */
ls_value ls_evaluate(ls_frame *f, const ls_node *node);

/* execute.c */
void ls_execute_template(ls_run *r, const ls_node *root, const ls_table *globals);
ls_flow ls_execute_scope(ls_frame *f, const ls_node *scope);
void ls_assign(ls_frame *f, const ls_node *target, ls_value value);
ls_value ls_call_macro(ls_value macro, const ls_call *c);

/* loops.c */
ls_flow ls_execute_loop(ls_frame *f, const ls_node *node);
/* Nothing if there is no such attribute. */
ls_value ls_loop_attribute(ls_run *r, ls_loop *loop, ls_span name);
extern const ls_builtin ls_loop_methods[];

#endif
