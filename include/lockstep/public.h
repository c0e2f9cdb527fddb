/* Declarations between LS_BEGIN_PUBLIC and LS_END_PUBLIC have C linkage. The shared library exports
 * those and nothing else. */
#ifndef LOCKSTEP_PUBLIC_H
#define LOCKSTEP_PUBLIC_H

#ifdef __cplusplus
#define LS_BEGIN_PUBLIC _Pragma("GCC visibility push(default)") extern "C" {
#define LS_END_PUBLIC                                                                              \
    }                                                                                              \
    _Pragma("GCC visibility pop")
#else
#define LS_BEGIN_PUBLIC _Pragma("GCC visibility push(default)")
#define LS_END_PUBLIC _Pragma("GCC visibility pop")
#endif

#endif
