/* One parsing or rendering: its bounds, its memory and its way out. All that it makes is freed with
 * it, so an error can jump straight to the start, and the interpreter reads as if none could occur.
 */
#ifndef LOCKSTEP_TEXT_JINJA_RUN_H
#define LOCKSTEP_TEXT_JINJA_RUN_H

#include <jansson.h>
#include <setjmp.h>

#include "lockstep/error.h"
#include "text/marked.h"

enum { LS_MAX_TEMPLATE_DEPTH = 1000, LS_BYTES_A_STEP = 4 };

typedef struct {
    size_t steps, memory_bytes;
    size_t text_bytes; /* of the output, and of any string */
} ls_bounds;

/* Set the bounds and leave the rest zero. */
typedef struct {
    ls_bounds bounds;
    size_t steps, memory_bytes;
    int depth;
    int line; /* of the template, for errors; 0 outside it */
    struct ls_allocation *allocations;
    json_t *kept;
    ls_marked written; /* the output, and on top of it the strings that are being built */
    ls_error *error;
    jmp_buf exit;
} ls_run;

/* Returns false if `work` raised. */
bool ls_run_guarded(ls_run *r, void (*work)(ls_run *r, void *context), void *context,
                    ls_error *error);
void ls_run_free(ls_run *r);

void ls_raise(ls_run *r, const char *format, ...) __attribute__((noreturn, format(printf, 2, 3)));

/* For "%.*s": the start of a name or text, in whole characters. */
#define LS_SHOWN(span) ls_shown_bytes(span), (span).text
int ls_shown_bytes(ls_span text);

/* Zeroed. */
void *ls_run_alloc(ls_run *r, size_t count, size_t size) __attribute__((returns_nonnull));
/* Takes over a JSON value, so that strings may point into it. Accepts NULL. */
void ls_run_keep(ls_run *r, json_t *json);

static inline void ls_spend(ls_run *r, size_t steps) {
    r->steps += steps;
    if (r->steps > r->bounds.steps)
        ls_raise(r, "more than %zu steps are needed", r->bounds.steps);
}

static inline void ls_spend_on_bytes(ls_run *r, size_t bytes) {
    ls_spend(r, 1 + bytes / LS_BYTES_A_STEP);
}

/* Every recursion goes through this pair. */
static inline void ls_descend(ls_run *r) {
    ls_spend(r, 1);
    if (++r->depth > LS_MAX_TEMPLATE_DEPTH)
        ls_raise(r, "the nesting is deeper than %d levels", LS_MAX_TEMPLATE_DEPTH);
}

static inline void ls_ascend(ls_run *r) {
    r->depth--;
}

#endif
