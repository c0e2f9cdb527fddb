#include "text/jinja/run.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/numbers.h"
#include "text/unicode.h"

enum { MAX_SHOWN_BYTES = 800 };

/* What malloc takes besides, in time and in memory. */
enum { ALLOCATION_STEPS = 8, ALLOCATION_BYTES = 32 };

struct ls_allocation {
    struct ls_allocation *previous;
    char bytes[];
};

bool ls_run_guarded(ls_run *r, void (*work)(ls_run *r, void *context), void *context,
                    ls_error *error) {
    r->error = error;
    if (setjmp(r->exit))
        return false;
    work(r, context);
    return true;
}

void ls_run_free(ls_run *r) {
    while (r->allocations) {
        struct ls_allocation *last = r->allocations;
        r->allocations = last->previous;
        free(last);
    }
    json_decref(r->kept);
    ls_marked_free(&r->written);
}

void ls_raise(ls_run *r, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(r->error->message, sizeof r->error->message, format, arguments);
    va_end(arguments);
    if (r->line)
        ls_error_set(r->error, "chat template, line %d: %s", r->line, r->error->message);
    longjmp(r->exit, 1);
}

int ls_shown_bytes(ls_span text) {
    return (int)ls_utf8_valid_bytes(ls_slice(text, 0, LS_MIN(text.bytes, MAX_SHOWN_BYTES)));
}

void *ls_run_alloc(ls_run *r, size_t count, size_t size) {
    ls_spend(r, ALLOCATION_STEPS);
    size_t bytes, limit = r->bounds.memory_bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > limit ||
        (r->memory_bytes += bytes + ALLOCATION_BYTES) > limit)
        ls_raise(r, "more than %s of memory is needed", ls_size(limit).text);
    struct ls_allocation *allocation = ls_alloc(1, sizeof *allocation + bytes);
    allocation->previous = r->allocations;
    r->allocations = allocation;
    return allocation->bytes;
}

void ls_run_keep(ls_run *r, json_t *json) {
    if (!r->kept)
        r->kept = json_array();
    json_array_append_new(r->kept, json);
}
