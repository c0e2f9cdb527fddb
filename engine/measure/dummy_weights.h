/* --dummy-weights: random matrices in place of a checkpoint's, so that a model can be benchmarked
 * from its config alone. Norm gains are 1 and biases are 0. */
#ifndef LOCKSTEP_ENGINE_MEASURE_DUMMY_WEIGHTS_H
#define LOCKSTEP_ENGINE_MEASURE_DUMMY_WEIGHTS_H

#include "engine/checkpoint/weights.h"

/* As ls_weights_load, for a model that has no checkpoint. */
bool ls_dummy_weights_load(const ls_model *model, ls_device *device, ls_progress progress,
                           ls_error *error);

#endif
