/* The parts of the check of `add_sublayer` that the check of `sublayer_linear` uses too. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_ADD_SUBLAYER_H
#define LOCKSTEP_KERNELS_SELFTEST_ADD_SUBLAYER_H

#include "kernels/selftest/harness.h"

typedef struct {
    int rows, columns;
    int normed_width; /* 0: no norm */
    float sublayer_scale, sum_scale;
} add_sublayer_case;

/* Returns an operation with random operands on the host. */
ls_add_sublayer random_add_sublayer(add_sublayer_case c);
/* Returns the same operation with its operands copied to the device. */
ls_add_sublayer uploaded_add_sublayer(ls_add_sublayer host);
/* Checks the new residual `sum`, which is in device memory, against the reference for `host`.
 * Returns a host copy of it. */
const float *check_new_residual(const ls_add_sublayer *host, const float *sum);

#endif
