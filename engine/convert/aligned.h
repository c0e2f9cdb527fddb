/* The method aligned. Tokens pass through the original model and through the new one side by side,
 * so that each layer is fitted to what it will really be given. */
#ifndef LOCKSTEP_ENGINE_CONVERT_ALIGNED_H
#define LOCKSTEP_ENGINE_CONVERT_ALIGNED_H

#include "engine/convert/calibration.h"
#include "engine/convert/projections.h"

typedef struct ls_aligner ls_aligner;

/* Why a model cannot be aligned, or NULL. */
const char *ls_alignment_obstacle(const ls_config *config);

/* The source outlives it. `destroy` accepts NULL. */
ls_aligner *ls_aligner_create(const ls_weight_specs *source, const ls_calibration *calibration,
                              int threads, ls_error *error);
void ls_aligner_destroy(ls_aligner *self);

/* For each layer in its turn. The new matrices are on the pile. */
bool ls_align_layer(ls_aligner *self, int index, int kv_heads, ls_pile *pile,
                    ls_projections *projections, ls_error *error);

#endif
