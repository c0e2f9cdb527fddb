/* The one error type. A function that can fail takes an ls_error last and returns false or NULL
 * after filling it. The message names the cause and, where there is one, the remedy. */
#ifndef LOCKSTEP_ERROR_H
#define LOCKSTEP_ERROR_H

#include <stdbool.h>

#include "lockstep/public.h"

LS_BEGIN_PUBLIC

typedef struct {
    char message[1024];
} ls_error;

/* Sets the message, as printf would. An argument may be the current message, to add context to it.
 */
void ls_error_set(ls_error *error, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Sets the message and evaluates to false, as in `return ls_fail(error, "no file %s", path);` */
#define ls_fail(...) (ls_error_set(__VA_ARGS__), false)

LS_END_PUBLIC

#endif
