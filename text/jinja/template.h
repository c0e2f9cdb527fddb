/* Parses and renders Jinja templates, configured as transformers configures Jinja for chat
 * templates. A parsed template is immutable, so threads may share it.
 *
 * The source goes through lexer.c, the parser (statements.c and expressions.c) and name resolution
 * (scopes.c). execute.c and evaluate.c then walk the tree for each rendering. */
#ifndef LOCKSTEP_TEXT_JINJA_TEMPLATE_H
#define LOCKSTEP_TEXT_JINJA_TEMPLATE_H

#include "text/jinja/value.h"

typedef struct ls_template ls_template;

enum { LS_MAX_TEMPLATE_BYTES = 1 << 20 };

/* The default limits. They are far above what real templates need for the largest request. */
extern const ls_template_limits ls_default_template_limits;

/* Copies and parses the source. Returns NULL if it is too long, not UTF-8 or not a supported
 * template. */
ls_template *ls_template_parse(ls_span source, ls_error *error);
/* Accepts NULL. */
void ls_template_destroy(ls_template *template);

ls_span ls_template_source(const ls_template *template);
/* Returns the template's string literals and the texts between its tags, each with a NUL before and
 * after it. */
ls_span ls_template_literals(const ls_template *template);

/* A callback that builds the dictionary of a rendering's variables. It may call ls_raise. */
typedef ls_value ls_make_variables(ls_run *run, const void *context);

/* Renders the template with the variables that `variables(run, context)` returns, and fails if it
 * exceeds `limits`. On success, replaces the contents of `output` with valid UTF-8 and its taint
 * flags, which mark the bytes that came from the request. */
bool ls_template_render(const ls_template *template, ls_template_limits limits,
                        ls_make_variables *variables, const void *context, ls_tainted_text *output,
                        ls_error *error);

#endif
