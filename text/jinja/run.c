/* The context ("run") of one parse or one rendering of a template: its memory, its limits and its
 * error exit. "Steps" measure work, which is limited so that a template cannot hang the process. */
#include "text/jinja/run.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/numbers.h"
#include "text/json_memory.h"
#include "text/unicode.h"

enum { MAX_EXCERPT_BYTES = 800 };

/* The overhead that is charged for each allocation. In bytes, that is malloc's header and padding
 * (32 at most) and the pool's pointer to the allocation (8, in an array that may be half empty). */
enum { ALLOCATION_STEPS = 8, ALLOCATION_OVERHEAD_BYTES = 32 + 2 * 8 };

bool ls_run_try(ls_run *run, void (*work)(ls_run *run, void *context), void *context,
                ls_error *error) {
    run->error = error;
    if (setjmp(run->exit))
        return false;
    work(run, context);
    return true;
}

void ls_run_free(ls_run *run) {
    ls_scratch_free(&run->memory);
    json_decref(run->parsed_json);
    ls_tainted_text_free(&run->output);
}

void ls_raise(ls_run *run, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(run->error->message, sizeof run->error->message, format, arguments);
    va_end(arguments);
    if (run->line)
        ls_error_set(run->error, "chat template, line %d: %s", run->line, run->error->message);
    longjmp(run->exit, 1);
}

int ls_excerpt_bytes(ls_span text) {
    return (int)ls_utf8_valid_bytes(ls_slice(text, 0, LS_MIN(text.bytes, MAX_EXCERPT_BYTES)));
}

/* Counts an allocation against the memory limit, and returns its size. */
static size_t charge_allocation(ls_run *run, size_t count, size_t size) {
    ls_charge_steps(run, ALLOCATION_STEPS);
    size_t bytes, limit = run->limits.memory_bytes;
    bool too_large = __builtin_mul_overflow(count, size, &bytes) || bytes > limit;
    if (!too_large)
        run->memory_bytes += bytes + ALLOCATION_OVERHEAD_BYTES;
    if (too_large || run->memory_bytes > limit)
        ls_raise(run, "the template needs more than %s of memory, which is the limit",
                 ls_size(limit).text);
    return bytes;
}

void *ls_run_alloc(ls_run *run, size_t count, size_t size) {
    return ls_scratch_alloc(&run->memory, charge_allocation(run, count, size), 1);
}

json_t *ls_run_parse_json(ls_run *run, ls_span text, json_error_t *problem) {
    charge_allocation(run, ls_estimate_json_memory(text) + text.bytes, 1);
    json_t *json = json_loadb(text.text, text.bytes, JSON_ALLOW_NUL, problem);
    if (!run->parsed_json)
        run->parsed_json = json_array();
    return json_array_append_new(run->parsed_json, json) == 0 ? json : NULL;
}
