/* The kernels' self-test, which checks every operation in ls_kernels against a double-precision
 * reference. It is the same for every back end. `lockstep doctor` runs it on a site's hardware, and
 * tests/ops runs it under the sanitizers.
 *
 * A check tests one property of an operation, and consists of cases, each with its own shapes. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_SELFTEST_H
#define LOCKSTEP_KERNELS_SELFTEST_SELFTEST_H

#include "kernels/kernels.h"

typedef enum { LS_CASE_PASSED, LS_CASE_FAILED, LS_CASE_SKIPPED } ls_case_outcome;

typedef struct {
    ls_device *device;
    /* The function with which `plan` sizes this back end's workspace, to be checked against the
     * device's. */
    size_t (*planned_workspace_bytes)(const ls_limits *);
    bool skip_huge_cases; /* skips the one case that needs gigabytes of memory */
    /* Called after each case. The text names the case and, unless it passed, gives the reason. */
    void (*report)(void *context, ls_case_outcome, const char *text);
    /* Called if an allocation fails. It must not return. */
    void (*on_out_of_memory)(void *context, const ls_error *);
    void *context;
} ls_selftest;

/* Checks may run between these two calls, in only one thread of the process. They replace the
 * device's workspace. After ls_selftest_end they hold no memory. */
void ls_selftest_begin(const ls_selftest *options);
void ls_selftest_end(void);

typedef struct {
    const char *name;
    void (*run)(void);
} ls_check;

/* All the checks. `lockstep doctor --kernels PREFIX` selects among them by name. */
extern const ls_check ls_checks[];
extern const int ls_check_count;

#endif
