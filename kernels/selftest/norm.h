/* The norm that several operations share: random gains, and its reference. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_NORM_H
#define LOCKSTEP_KERNELS_SELFTEST_NORM_H

#include "kernels/selftest/rig.h"

/* Norms with their arrays on the host, padded with zeros from `width` to `columns`. A width of 0
 * gives no norm. */
ls_norm random_norm(int width, int columns);
ls_norm random_layer_norm(int width, int columns);
ls_norm uploaded_norm(ls_norm norm, int columns);

/* Fills the first `width` numbers at a magnitude of their own, at times so low that epsilon rules
 * their norm. None is small beside the others, so the loss of any one shows. */
void fill_norm_input(float *numbers, int width);

/* Copies the numbers if the norm has no gains. */
void reference_norm(double *normed, const float *numbers, int columns, ls_norm norm);

/* What a matrix multiplies: the normed numbers, which may be rounded to bf16. */
const bounded *reference_input(const float *numbers, int columns, ls_norm norm);

#endif
