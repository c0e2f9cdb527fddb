/* What every CUnit program of the project shares. */
#ifndef LOCKSTEP_TESTS_SUPPORT_SUITE_H
#define LOCKSTEP_TESTS_SUPPORT_SUITE_H

#include <CUnit/CUnit.h>
#include <stdbool.h>

#include "kernels/selftest/random.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { EXIT_SKIPPED = 77 };

/* For main: `return RUN_SUITE(TEST(adds), TEST(subtracts));` */
#define TEST(function)                                                                             \
    { #function, function }
#define RUN_SUITE(...) run_suite(__FILE__, (CU_TestInfo[]){__VA_ARGS__, CU_TEST_INFO_NULL})
int run_suite(const char *name, CU_TestInfo *tests);

/* A CUnit assertion with a formatted message. Returns the condition. */
#define CHECK(condition, ...) check_at(__FILE__, __LINE__, condition, __VA_ARGS__)
bool check_at(const char *file, int line, bool condition, const char *format, ...)
    __attribute__((format(printf, 4, 5)));

#ifdef __cplusplus
}
#endif
#endif
