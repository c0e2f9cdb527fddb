/* Jinja as transformers sets it up for chat templates. A parsed template is constant, so threads
 * may share it. */
#ifndef LOCKSTEP_TEXT_JINJA_TEMPLATE_H
#define LOCKSTEP_TEXT_JINJA_TEMPLATE_H

#include "text/jinja/value.h"

typedef struct ls_template ls_template;

enum { LS_MAX_TEMPLATE_BYTES = 1 << 20 };

/* Far above what real templates need for the largest request. */
extern const ls_bounds ls_template_bounds;

ls_template *ls_template_parse(ls_span source, ls_error *error);
/* Accepts NULL. */
void ls_template_destroy(ls_template *template);

ls_span ls_template_source(const ls_template *template);
/* Its strings and the texts between its tags, each with a NUL on both sides. */
ls_span ls_template_literals(const ls_template *template);

/* Builds the dictionary of a rendering's variables. It may raise. */
typedef ls_value ls_make_variables(ls_run *r, const void *context);

/* On success, replaces the contents of `output` with valid UTF-8. */
bool ls_template_render(const ls_template *template, ls_bounds bounds, ls_make_variables *variables,
                        const void *context, ls_marked *output, ls_error *error);

#endif
