/* Random weight matrices for the checks, and the reference for products with them. A host matrix
 * has the row-major layout that `upload_rows` takes, and ls_stacked works on it too. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_MATRIX_H
#define LOCKSTEP_KERNELS_SELFTEST_MATRIX_H

#include "kernels/selftest/harness.h"

enum { PER_ROW = 1 << 14 }; /* as `scale_columns`, this gives one scale for each row */

/* Returns the first of `count` random host matrices, stored back to back. They are scaled so that
 * inputs of magnitude 1 give outputs of about 1. `scale_columns` columns share an FP8 scale; 0
 * gives bf16 weights. */
ls_matrix random_matrices(int rows, int columns, int scale_columns, int count);
/* Uploads `count` host matrices that are stored back to back, and returns the first. */
ls_matrix uploaded_matrices(ls_matrix host, int count);

/* Returns a random bf16 matrix on the device. */
ls_matrix uploaded_random_matrix(int rows, int columns);

/* Returns the dot product of a row with x. The errors of x's elements are taken to be independent,
 * and each to be a bound of seven standard deviations. */
bounded_value reference_row_dot(ls_matrix host, int row, const bounded_value *x);

/* Adds `addend`, such as a bias, to a sum of `terms` terms. A back end may start its sum from the
 * addend, and then every addition rounds at the addend's magnitude. */
bounded_value add_to_sum(bounded_value sum, double addend, int terms);

/* Returns activation(y) * factor, with an error bound that includes rounding it to bf16. */
bounded_value reference_activation(ls_activation activation, bounded_value y, bounded_value factor);

#endif
