/* The `aligned` method of merging KV heads, by least squares. The calibration tokens pass through
 * the original model and the converted one side by side, so each layer is fitted to the inputs that
 * it will get in the converted model. */
#ifndef LOCKSTEP_ENGINE_CONVERT_ALIGNED_H
#define LOCKSTEP_ENGINE_CONVERT_ALIGNED_H

#include "engine/convert/calibration.h"
#include "engine/convert/projections.h"

typedef struct ls_aligner ls_aligner;

/* Returns the reason why this method cannot convert a model, or NULL if it can. */
const char *ls_why_not_alignable(const ls_config *config);

/* Prepares to fit the first layer, by embedding the calibration tokens. `source` must outlive the
 * result. With `threads` 0 it uses all of the process's CPUs. ls_aligner_destroy accepts NULL. */
ls_aligner *ls_aligner_create(const ls_weight_specs *source, const ls_calibration *calibration,
                              int threads, ls_error *error);
void ls_aligner_destroy(ls_aligner *self);

/* Merges the KV heads of one layer, and replaces `projections` by the result. Call it for each
 * layer in order. The new matrices are allocated from `scratch`. */
bool ls_align_layer(ls_aligner *self, int index, int kv_heads, ls_scratch *scratch,
                    ls_projections *projections, ls_error *error);

#endif
