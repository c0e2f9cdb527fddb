/* Host services that every floor needs. */
#ifndef LOCKSTEP_BASE_HOST_H
#define LOCKSTEP_BASE_HOST_H

#include <pthread.h>
#include <stdarg.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

extern const char ls_version[];

/* Bookkeeping memory. These never return NULL: a process that cannot get it aborts. What a user
 * can size (weights, cache, scratch) is device memory, whose allocation reports an error. */
void *ls_alloc(size_t count, size_t size) __attribute__((returns_nonnull)); /* zeroed */
void *ls_alloc_aligned(size_t alignment, size_t bytes) __attribute__((returns_nonnull)); /* too */
void *ls_resize(void *memory, size_t count, size_t size) __attribute__((returns_nonnull));
void *ls_copy(const void *items, size_t count, size_t size) __attribute__((returns_nonnull));
char *ls_format(const char *format, ...) __attribute__((format(printf, 1, 2), returns_nonnull));
char *ls_vformat(const char *format, va_list arguments) __attribute__((returns_nonnull));

/* Returns `memory` with room for `count` items, doubling *capacity when it has to grow. */
void *ls_reserve(void *memory, size_t *capacity, size_t count, size_t size)
    __attribute__((returns_nonnull));

/* Aborts likewise if it cannot. */
pthread_t ls_start_thread(void *(*run)(void *context), void *context);

/* Monotonic time. */
double ls_seconds(void);

/* "1.50 GiB", for `printf("%s", ls_size(bytes).text)`. */
typedef struct {
    char text[24];
} ls_size_text;
ls_size_text ls_size(size_t bytes);

#ifdef __cplusplus
}
#endif
#endif
