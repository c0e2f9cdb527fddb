/* Host-side basics that all other folders use: allocation, string formatting, threads and time. */
#ifndef LOCKSTEP_BASE_HOST_H
#define LOCKSTEP_BASE_HOST_H

#include <pthread.h>
#include <stdarg.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

extern const char ls_version[];

/* Heap allocation for bookkeeping; free the results with free(). These never return NULL: the
 * process aborts if memory runs out. Memory whose size the user controls (weights, KV cache,
 * scratch) is allocated as device memory instead, where running out is reported as an error.
 *
 * ls_alloc and ls_alloc_aligned return zeroed memory; ls_resize does not zero what it adds. */
void *ls_alloc(size_t count, size_t size) __attribute__((returns_nonnull));
void *ls_alloc_aligned(size_t alignment, size_t bytes) __attribute__((returns_nonnull));
void *ls_resize(void *memory, size_t count, size_t size) __attribute__((returns_nonnull));
void *ls_copy(const void *items, size_t count, size_t size) __attribute__((returns_nonnull));
/* Formats into a newly allocated string. */
char *ls_format(const char *format, ...) __attribute__((format(printf, 1, 2), returns_nonnull));
char *ls_vformat(const char *format, va_list arguments) __attribute__((returns_nonnull));

/* Returns `memory`, reallocated if needed to hold `count` items. *capacity is in items, and at
 * least doubles when it grows. */
void *ls_reserve(void *memory, size_t *capacity, size_t count, size_t size)
    __attribute__((returns_nonnull));

/* Starts a thread, or aborts the process if the system refuses. */
pthread_t ls_start_thread(void *(*run)(void *context), void *context);

/* Returns the monotonic clock's time in seconds. */
double ls_seconds(void);

/* A byte count formatted like "1.50 GiB". Use it as `printf("%s", ls_size(bytes).text)`. */
typedef struct {
    char text[24];
} ls_size_text;
ls_size_text ls_size(size_t bytes);

#ifdef __cplusplus
}
#endif
#endif
