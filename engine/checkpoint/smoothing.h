/* Smoothing factors for an int8 KV cache, as in SmoothQuant. An int8 key has one scale for all its
 * channels, so an outlier channel would leave the others no precision. Dividing a key channel by a
 * power of two, and multiplying the queries' by it, changes no attention score. These factors are
 * estimated from the weights alone, without calibration data. */
#ifndef LOCKSTEP_ENGINE_CHECKPOINT_SMOOTHING_H
#define LOCKSTEP_ENGINE_CHECKPOINT_SMOOTHING_H

#include "engine/model/model.h"

/* Computes a layer's factors on the host, from the checkpoint. `factors` is [head][head_width], for
 * this rank's query heads and then its KV heads. A key channel's factor is the inverse of its
 * queries'. */
bool ls_smoothing_factors(const ls_model *model, int layer, float *factors, ls_error *error);

#endif
