/* Runs `merge` for the checks of it and of striped attention. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_MERGE_H
#define LOCKSTEP_KERNELS_SELFTEST_MERGE_H

#include "kernels/selftest/vectors.h"

/* The parts may each have a layout of their own. A result in place has room for a log-sum. */
host_vectors merged(const host_vectors *parts, int count, bool with_log_sum_exp, bool in_place);

#endif
