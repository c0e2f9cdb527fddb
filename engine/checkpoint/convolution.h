/* Reads the weights of a depthwise convolution, for a spec of the kind LS_CONVOLUTION. */
#ifndef LOCKSTEP_ENGINE_CHECKPOINT_CONVOLUTION_H
#define LOCKSTEP_ENGINE_CHECKPOINT_CONVOLUTION_H

#include "engine/checkpoint/weight_spec.h"

/* Returns the spec's tensor and marks it as used, or fails unless it is [channels][1][taps]. */
const ls_tensor *ls_claim_convolution(const ls_weight_specs *specs, const ls_weight_spec *spec,
                                      ls_error *error);

/* Writes the spec's channels as [LS_CONV_TAPS][channel] to `values`, which the caller has zeroed.
 * A shorter kernel is padded in front. */
bool ls_read_convolution(const ls_weight_specs *specs, const ls_weight_spec *spec, float *values,
                         ls_error *error);

#endif
