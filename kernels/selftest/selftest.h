/* Checks of every entry of ls_kernels against a reference in double precision, the same for every
 * back end. `doctor` runs them on a site's hardware, and the tests under the sanitizers. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_SELFTEST_H
#define LOCKSTEP_KERNELS_SELFTEST_SELFTEST_H

#include "kernels/kernels.h"

typedef enum { LS_CASE_PASSED, LS_CASE_FAILED, LS_CASE_SKIPPED } ls_case_outcome;

typedef struct {
    ls_device *device;
    size_t (*planned_workspace_bytes)(const ls_limits *); /* of its back end */
    bool frugal; /* skips the one case that takes gigabytes */
    /* After each of a check's cases. The text names the case and, unless it passed, the reason. */
    void (*report)(void *context, ls_case_outcome, const char *text);
    /* For a device that is out of memory. It does not return. */
    void (*give_up)(void *context, const ls_error *);
    void *context;
} ls_selftest;

/* Checks run between these two, in one thread of the process. They replace the device's workspace,
 * and by the end have released all that they took. */
void ls_selftest_begin(const ls_selftest *asked);
void ls_selftest_end(void);

typedef struct {
    const char *name;
    void (*run)(void);
} ls_check;

extern const ls_check ls_checks[];
extern const int ls_check_count;

#endif
