/* Weights for the checks, and the reference for products with them. A matrix on the host is in the
 * order that `upload_rows` takes, so ls_stacked works on it too. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_MATRIX_H
#define LOCKSTEP_KERNELS_SELFTEST_MATRIX_H

#include "kernels/selftest/rig.h"

enum { PER_ROW = 1 << 14 }; /* as `scale_columns`: more than any matrix here has */

/* The first of `count`. Their products with numbers of about 1 come to about 1. */
ls_matrix random_stack(int rows, int columns, int scale_columns, int count);
ls_matrix uploaded_stack(ls_matrix host, int count);

/* For bf16 weights, on the device. */
ls_matrix uploaded_random_matrix(int rows, int columns);

/* The errors of x are taken as independent, and as SEVEN_DEVIATIONS each. */
bounded reference_product(ls_matrix host, int row, const bounded *x);

/* A sum may start from the addend, and then each of its additions rounds at that magnitude. */
bounded plus(bounded sum, double addend, int terms);

/* activation(y) * factor, rounded to bf16. */
bounded reference_activation(ls_activation activation, bounded y, bounded factor);

#endif
