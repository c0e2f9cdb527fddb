/* An int8 key has one scale for all its channels, so a channel that is far larger than the others
 * would leave them no precision. Dividing a pair of key channels by a power of two, and multiplying
 * the queries' by it, changes no score. This chooses such factors from the weights. */
#ifndef LOCKSTEP_ENGINE_CHECKPOINT_SMOOTHING_H
#define LOCKSTEP_ENGINE_CHECKPOINT_SMOOTHING_H

#include "engine/model/model.h"

/* Fills a layer's `smoothing`. Without a checkpoint, the factors are 1. */
bool ls_smoothing_factors(const ls_model *model, int layer, float *factors, ls_error *error);

#endif
