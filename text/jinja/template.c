#include "text/jinja/template.h"

#include <stdlib.h>

#include "text/jinja/evaluate.h"
#include "text/unicode.h"

const ls_bounds ls_template_bounds = {
    .steps = 1 << 28, .memory_bytes = 512 << 20, .text_bytes = 64 << 20};

struct ls_template {
    ls_run parsing; /* owns the tree */
    ls_buffer source, literals;
    ls_node *root;
};

static void parse(ls_run *run, void *context) {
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
    template->parsing.bounds = ls_template_bounds;
    if (ls_run_try(&template->parsing, parse, template, error))
        return template;
    ls_template_destroy(template);
    return NULL;
}

void ls_template_destroy(ls_template *template) {
    if (!template)
        return;
    ls_run_free(&template->parsing);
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
} rendering;

static void render(ls_run *run, void *context) {
    const rendering *job = context;
    ls_execute_template(run, job->root, job->variables(run, job->context).table);
}

bool ls_template_render(const ls_template *template, ls_bounds bounds, ls_make_variables *variables,
                        const void *context, ls_tainted_text *output, ls_error *error) {
    ls_run run = {.bounds = bounds};
    rendering job = {.root = template->root, .variables = variables, .context = context};
    bool ok = ls_run_try(&run, render, &job, error);
    if (ok) { /* swap, so that the run frees the previous output */
        ls_tainted_text former = *output;
        *output = run.written;
        run.written = former;
    }
    ls_run_free(&run);
    return ok;
}
