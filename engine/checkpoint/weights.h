/* Following a model's recipes: from a checkpoint's tensors to device memory. */
#ifndef LOCKSTEP_ENGINE_CHECKPOINT_WEIGHTS_H
#define LOCKSTEP_ENGINE_CHECKPOINT_WEIGHTS_H

#include "engine/model/model.h"
#include "kernels/kernels.h"

/* A checkpoint may store a head although its config ties it. Sets *distinct if this rank's part of
 * it differs from the embedding; transformers then uses the stored head. */
bool ls_weights_compare_head(const ls_model *model, bool *distinct, ls_error *error);

/* Proves from the headers that each tensor is as the recipes need it, and that the layers have no
 * others. Sets *type to one that matrices are rounded from, else to bf16. */
bool ls_weights_check(const ls_model *model, ls_number_type *type, ls_error *error);

/* Reads this rank's bytes only. Without a checkpoint, the weights are random. */
bool ls_weights_load(const ls_model *model, ls_device *device, ls_progress progress,
                     ls_error *error);

#endif
