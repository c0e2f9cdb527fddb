/* How the KV cache is sized from a rank's memory. */
#include "engine/cache/budget.h"

#include <string.h>

#include "tests/support/suite.h"

#define MIB ((size_t)1 << 20)

/* A budget with room for 1,000 pages of 1 MiB. */
static ls_budget roomy(bool on_gpu) {
    ls_budget budget = {.on_gpu = on_gpu,
                        .weight_bytes = 3000 * MIB,
                        .scratch_bytes = 100 * MIB,
                        .page_bytes = MIB,
                        .max_useful_pages = 5000};
    budget.available_bytes = 4100 * MIB + ls_library_reserve_bytes(&budget);
    return budget;
}

static void the_default_follows_the_device_and_the_need(void) {
    ls_error error;
    ls_budget gpu = roomy(true), cpu = roomy(false);
    CU_ASSERT_EQUAL(ls_budget_pages(&gpu, &error), 1000);
    CU_ASSERT_EQUAL(ls_budget_pages(&cpu, &error), 500);
    cpu.max_context_pages = 900;
    CU_ASSERT_EQUAL(ls_budget_pages(&cpu, &error), 900);
    cpu.max_context_pages = 1100;
    CU_ASSERT_EQUAL(ls_budget_pages(&cpu, &error), 1000);
    gpu.max_useful_pages = 70;
    CU_ASSERT_EQUAL(ls_budget_pages(&gpu, &error), 70);
}

static void what_is_asked_is_given_or_refused(void) {
    ls_error error;
    ls_budget budget = roomy(false);
    budget.kv_memory_bytes = 999 * MIB + 5;
    CU_ASSERT_EQUAL(ls_budget_pages(&budget, &error), 999);
    budget.kv_memory_bytes = 1001 * MIB;
    CU_ASSERT(ls_budget_pages(&budget, &error) == 0 && strstr(error.message, "1000 MiB left"));
    budget.kv_memory_bytes = MIB - 1;
    CU_ASSERT(ls_budget_pages(&budget, &error) == 0 && strstr(error.message, "one page"));
}

static void a_model_that_does_not_fit_is_refused_with_the_numbers(void) {
    ls_error error;
    ls_budget budget = roomy(true);
    budget.available_bytes = 2048 * MIB;
    CU_ASSERT_EQUAL(ls_budget_pages(&budget, &error), 0);
    CU_ASSERT(strstr(error.message, "2.93 GiB for weights") &&
              strstr(error.message, "2.00 GiB of GPU"));
}

static void a_share_bounds_the_memory(void) {
    const size_t total = 8192 * MIB;
    CU_ASSERT_EQUAL(ls_bounded_free_bytes(5000 * MIB, total, 0), 5000 * MIB);
    /* The process's own context counts, but another server's memory does not. */
    CU_ASSERT_EQUAL(ls_bounded_free_bytes(total - 500 * MIB, total, 0.5F), 3596 * MIB);
    CU_ASSERT_EQUAL(ls_bounded_free_bytes(3596 * MIB, total, 0.5F), 3072 * MIB);
    CU_ASSERT_EQUAL(ls_bounded_free_bytes(100 * MIB, total, 0.5F), 100 * MIB);
    CU_ASSERT_EQUAL(ls_bounded_free_bytes(100 * MIB, total, 0.01F), 0);
}

int main(void) {
    return RUN_SUITE(TEST(the_default_follows_the_device_and_the_need),
                     TEST(a_share_bounds_the_memory), TEST(what_is_asked_is_given_or_refused),
                     TEST(a_model_that_does_not_fit_is_refused_with_the_numbers));
}
