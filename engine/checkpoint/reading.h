/* Following one recipe: from a checkpoint's tensors to host memory. */
#ifndef LOCKSTEP_ENGINE_CHECKPOINT_READING_H
#define LOCKSTEP_ENGINE_CHECKPOINT_READING_H

#include "engine/model/model.h"

/* Proves from the headers that its tensors are as it needs them. Sets *type if they are rounded. */
bool ls_check_weight_spec(const ls_weight_specs *specs, const ls_weight_spec *spec,
                          ls_number_type *type, ls_error *error);

/* Without a checkpoint, gains are 1 and all else is 0. */
bool ls_read_vector(const ls_weight_specs *specs, const ls_weight_spec *spec, float *values,
                    ls_error *error);

/* Some rows of an item of the stack, as `upload_rows` takes them for a matrix like `form`: the
 * recipe's own, or that with bf16 weights. It reads only the bytes that they come from. */
bool ls_read_rows(const ls_model *model, const ls_weight_spec *spec, ls_matrix form, int item,
                  int top, int rows, void *staging, ls_error *error);

#endif
