/* Loads a shared library with dlopen when it is first needed. Linking NVIDIA's libraries would cost
 * every process hundreds of megabytes, and keep the program from starting on hosts that lack them.
 *
 *     #define FUNCTIONS(X) X(sin) X(cos)
 *     static struct { FUNCTIONS(LS_SYMBOL_POINTER) } math;
 *     ls_load_symbols("libm.so.6", (const char *[]){FUNCTIONS(LS_SYMBOL_NAME) NULL}, &math, error);
 */
#ifndef LOCKSTEP_BASE_SYMBOLS_H
#define LOCKSTEP_BASE_SYMBOLS_H

#include "lockstep/error.h"

#define LS_SYMBOL_POINTER(function) __typeof__(function) *(function);
#define LS_SYMBOL_NAME(function) #function,

/* Looks up each of the NULL-terminated `names` and stores the addresses in `pointers`, a struct of
 * function pointers in the same order. A NULL `soname` searches the program itself. The library is
 * never unloaded. */
bool ls_load_symbols(const char *soname, const char *const *names, void *pointers, ls_error *error);

#endif
