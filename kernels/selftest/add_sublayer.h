/* The parts of add_sublayer's check, which sublayer_linear's shares. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_ADD_SUBLAYER_H
#define LOCKSTEP_KERNELS_SELFTEST_ADD_SUBLAYER_H

#include "kernels/selftest/rig.h"

typedef struct {
    int rows, columns;
    int normed_width; /* 0: no norm */
    float sublayer_scale, sum_scale;
} branch_case;

/* An operation on host arrays. */
ls_add_sublayer random_branch(branch_case c);
ls_add_sublayer uploaded_branch(ls_add_sublayer host);
/* Returns the host's copy of the new residual, which is in device memory. */
const float *checked_sum(const ls_add_sublayer *host, const float *sum);

#endif
