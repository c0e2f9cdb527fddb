/* The context of one parse or one rendering of a template: its resource limits, its memory pool and
 * its error exit. Everything that a run allocates is freed with it, so an error can longjmp
 * straight out (ls_raise), and the interpreter needs no error checks after its calls. */
#ifndef LOCKSTEP_TEXT_JINJA_RUN_H
#define LOCKSTEP_TEXT_JINJA_RUN_H

#include <jansson.h>
#include <setjmp.h>

#include "base/scratch.h"
#include "lockstep/error.h"
#include "text/taint.h"

enum { LS_MAX_TEMPLATE_DEPTH = 1000, LS_BYTES_PER_STEP = 4 };

/* Limits that keep a template from hanging the process or exhausting its memory. */
typedef struct {
    size_t steps; /* work, in units of about one evaluated node; see ls_charge_steps */
    size_t memory_bytes;
    size_t text_bytes; /* the length of the output, and of any one string */
} ls_template_limits;

/* Set `limits` and leave the rest zero. */
typedef struct {
    ls_template_limits limits;
    size_t steps, memory_bytes; /* used so far */
    int depth;                  /* of recursion */
    int line; /* the current template line, for error messages; 0 outside the template */
    ls_scratch memory;
    json_t *parsed_json;    /* an array of the results of ls_run_parse_json */
    ls_tainted_text output; /* the output, followed by any strings that are being built */
    ls_error *error;
    jmp_buf exit;
} ls_run;

/* Calls `work`, and catches its ls_raise: then it returns false with the message in `error`. */
bool ls_run_try(ls_run *run, void (*work)(ls_run *run, void *context), void *context,
                ls_error *error);
void ls_run_free(ls_run *run);

/* Ends the run with a printf-style error, which is prefixed with the template line. */
void ls_raise(ls_run *run, const char *format, ...) __attribute__((noreturn, format(printf, 2, 3)));

/* Expands to the two arguments of "%.*s", cutting a long text at a character boundary. */
#define LS_EXCERPT(span) ls_excerpt_bytes(span), (span).text
/* Returns how many bytes of `text` an error message quotes. */
int ls_excerpt_bytes(ls_span text);

/* Returns zeroed memory that lives as long as the run. Raises if the memory limit is exceeded. */
void *ls_run_alloc(ls_run *run, size_t count, size_t size) __attribute__((returns_nonnull));
/* Parses JSON text into a value that lives as long as the run, so that the run's strings may point
 * into it. Returns NULL if the text is not valid, and raises if the memory limit is exceeded. */
json_t *ls_run_parse_json(ls_run *run, ls_span text, json_error_t *problem);

/* Counts work against the step limit, and raises if the limit is exceeded. Every operation charges
 * roughly in proportion to its running time; the constants named *_STEPS are such costs. */
static inline void ls_charge_steps(ls_run *run, size_t steps) {
    run->steps += steps;
    if (run->steps > run->limits.steps)
        ls_raise(run, "the template needs more than %zu steps, which is the limit",
                 run->limits.steps);
}

/* Charges the steps for scanning or copying `bytes` bytes. */
static inline void ls_charge_bytes(ls_run *run, size_t bytes) {
    ls_charge_steps(run, 1 + bytes / LS_BYTES_PER_STEP);
}

/* Every recursive call is wrapped in this pair, so that no template can overflow the C stack. */
static inline void ls_enter_recursion(ls_run *run) {
    ls_charge_steps(run, 1);
    if (++run->depth > LS_MAX_TEMPLATE_DEPTH)
        ls_raise(run, "the nesting is deeper than %d levels", LS_MAX_TEMPLATE_DEPTH);
}

static inline void ls_leave_recursion(ls_run *run) {
    run->depth--;
}

#endif
