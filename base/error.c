#include "lockstep/error.h"

#include <stdarg.h>
#include <stdio.h>

void ls_error_set(ls_error *error, const char *format, ...) {
    ls_error formatted; /* a separate buffer, because an argument may be error->message itself */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(formatted.message, sizeof formatted.message, format, arguments);
    va_end(arguments);
    *error = formatted;
}
