/* The entry points of the Jinja interpreter. An ls_run is the context of one parse or one
 * rendering: it owns the memory, enforces the limits, and lets an error jump back to ls_run_try. */
#include "text/jinja/template.h"

#include <stdlib.h>

#include "text/jinja/evaluate.h"
#include "text/unicode.h"

const ls_template_limits ls_default_template_limits = {
    .steps = 1 << 28, .memory_bytes = 512 << 20, .text_bytes = 64 << 20};

struct ls_template {
    ls_run parse_run; /* owns the tree */
    ls_buffer source, literals;
    ls_node *root;
};

/* Builds the syntax tree of the ls_template in `context` from its source. It is called through
 * ls_run_try, so a syntax error jumps out of it; `run` owns the tree's memory. */
static void parse_source(ls_run *run, void *context) {
    ls_template *template = context;
    const ls_lexeme *lexemes = ls_lex(run, ls_contents(&template->source), &template->literals);
    template->root = ls_parse_template(run, lexemes);
    ls_resolve_names(run, template->root);
}

ls_template *ls_template_parse(ls_span source, ls_error *error) {
    if (source.bytes > LS_MAX_TEMPLATE_BYTES) {
        ls_error_set(error, "the chat template is longer than %s",
                     ls_size(LS_MAX_TEMPLATE_BYTES).text);
        return NULL;
    }
    size_t valid_bytes = ls_utf8_valid_bytes(source);
    if (valid_bytes < source.bytes) {
        ls_error_set(error, "the chat template is not valid UTF-8 at byte offset %zu", valid_bytes);
        return NULL;
    }
    ls_template *template = ls_alloc(1, sizeof *template);
    ls_append(&template->source, source);
    template->parse_run.limits = ls_default_template_limits;
    if (ls_run_try(&template->parse_run, parse_source, template, error))
        return template;
    ls_template_destroy(template);
    return NULL;
}

void ls_template_destroy(ls_template *template) {
    if (!template)
        return;
    ls_run_free(&template->parse_run);
    free(template->source.text);
    free(template->literals.text);
    free(template);
}

ls_span ls_template_source(const ls_template *template) {
    return ls_contents(&template->source);
}

ls_span ls_template_literals(const ls_template *template) {
    return ls_contents(&template->literals);
}

typedef struct {
    const ls_node *root;
    ls_make_variables *variables;
    const void *context;
} render_job;

/* Builds the variables of the render_job in `context`, and runs its template. It is called through
 * ls_run_try. */
static void execute_job(ls_run *run, void *context) {
    const render_job *job = context;
    ls_execute_template(run, job->root, job->variables(run, job->context).table);
}

bool ls_template_render(const ls_template *template, ls_template_limits limits,
                        ls_make_variables *variables, const void *context, ls_tainted_text *output,
                        ls_error *error) {
    ls_run run = {.limits = limits};
    render_job job = {.root = template->root, .variables = variables, .context = context};
    bool ok = ls_run_try(&run, execute_job, &job, error);
    if (ok) { /* swap, so that the run frees the previous output */
        ls_tainted_text former = *output;
        *output = run.output;
        run.output = former;
    }
    ls_run_free(&run);
    return ok;
}
