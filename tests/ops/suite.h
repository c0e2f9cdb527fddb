/* The checks of kernels/selftest/ as CUnit tests. */
#ifndef LOCKSTEP_TESTS_OPS_SUITE_H
#define LOCKSTEP_TESTS_OPS_SUITE_H

#include "kernels/selftest/selftest.h"

/* ls_selftest_begin, with each case an assertion. */
void begin_asserted_selftest(ls_device *device, size_t (*planned_bytes)(const ls_limits *));

/* Tests the device, closes it, and returns an exit status. NULL fails, and prints the error. */
int test_operations(ls_device *device, size_t (*planned_bytes)(const ls_limits *),
                    const ls_error *error);

#endif
