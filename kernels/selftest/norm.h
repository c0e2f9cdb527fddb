/* Random norms and their reference, for the checks of the operations that include a norm. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_NORM_H
#define LOCKSTEP_KERNELS_SELFTEST_NORM_H

#include "kernels/selftest/harness.h"

/* These return an RMSNorm and a LayerNorm with host arrays, padded with zeros from `width` to
 * `columns`. A width of 0 gives no norm. */
ls_norm random_norm(int width, int columns);
ls_norm random_layer_norm(int width, int columns);
/* Returns the norm with its gain and bias copied to the device. */
ls_norm uploaded_norm(ls_norm norm, int columns);

/* Fills `width` elements with one random magnitude, which is sometimes so small that epsilon
 * dominates the norm. All the elements are of similar size, so that dropping any one is
 * detected. */
void fill_norm_input(float *elements, int width);

/* Normalises in double precision, or just copies if there is no norm. */
void reference_norm(double *normed, const float *elements, int columns, ls_norm norm);

/* Returns the input of a matrix product: the normalised elements, with error bounds that allow for
 * rounding them to bf16. */
const bounded_value *reference_normed_input(const float *elements, int columns, ls_norm norm);

#endif
