/* Runs `merge`, for its own check and for the checks of context-parallel attention. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_MERGE_H
#define LOCKSTEP_KERNELS_SELFTEST_MERGE_H

#include "kernels/selftest/vectors.h"

/* Merges the parts on the device, and returns the result on the host. Each part may have its own
 * layout. With `in_place` the output is the first part, and so has space for a log-sum-exp either
 * way. */
host_vectors run_merge(const host_vectors *parts, int count, bool with_log_sum_exp, bool in_place);

#endif
