/* Runs the checks of kernels/selftest/ as CUnit tests. */
#ifndef LOCKSTEP_TESTS_OPS_SUITE_H
#define LOCKSTEP_TESTS_OPS_SUITE_H

#include "kernels/selftest/selftest.h"

/* Calls ls_selftest_begin so that each case's result becomes a CUnit assertion. */
void begin_asserted_selftest(ls_device *device, size_t (*planned_bytes)(const ls_limits *));

/* Runs all the checks on the device, closes it, and returns an exit status. If `device` is NULL, it
 * prints `error` and fails. */
int test_operations(ls_device *device, size_t (*planned_bytes)(const ls_limits *),
                    const ls_error *error);

#endif
