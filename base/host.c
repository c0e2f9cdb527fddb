#include "base/host.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "base/numbers.h"

const char ls_version[] = LOCKSTEP_VERSION;

static void *abort_if_null(void *memory) {
    if (!memory) {
        fputs("lockstep: out of host memory\n", stderr);
        abort();
    }
    return memory;
}

void *ls_alloc(size_t count, size_t size) {
    return abort_if_null(calloc(LS_MAX(count, 1), size));
}

void *ls_alloc_aligned(size_t alignment, size_t bytes) {
    return memset(abort_if_null(aligned_alloc(alignment, LS_ROUND_UP(bytes, alignment))), 0, bytes);
}

void *ls_resize(void *memory, size_t count, size_t size) {
    return abort_if_null(reallocarray(memory, LS_MAX(count, 1), size));
}

void *ls_copy(const void *items, size_t count, size_t size) {
    void *copy = ls_resize(NULL, count, size);
    return count > 0 ? memcpy(copy, items, count * size) : copy;
}

void *ls_reserve(void *memory, size_t *capacity, size_t count, size_t size) {
    if (memory && count <= *capacity)
        return memory;
    *capacity = LS_MAX(count, 2 * *capacity);
    return ls_resize(memory, *capacity, size);
}

char *ls_vformat(const char *format, va_list arguments) {
    char *text = NULL;
    return abort_if_null(vasprintf(&text, format, arguments) < 0 ? NULL : text);
}

char *ls_format(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = ls_vformat(format, arguments);
    va_end(arguments);
    return text;
}

pthread_t ls_start_thread(void *(*run)(void *context), void *context) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, run, context) != 0) {
        fputs("lockstep: cannot start a thread; raise the process limit (ulimit -u)\n", stderr);
        abort();
    }
    return thread;
}

double ls_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

ls_size_text ls_size(size_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double value = (double)bytes;
    int unit = 0;
    for (; value >= 1024; unit++)
        value /= 1024;
    int decimals = 2; /* for three significant digits */
    if (unit == 0 || value >= 100)
        decimals = 0;
    else if (value >= 10)
        decimals = 1;
    ls_size_text size;
    snprintf(size.text, sizeof size.text, "%.*f %s", decimals, value, units[unit]);
    return size;
}
