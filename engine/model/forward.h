/* The layers of the forward pass, for draft_head.c, which has other inputs. */
#ifndef LOCKSTEP_ENGINE_MODEL_FORWARD_H
#define LOCKSTEP_ENGINE_MODEL_FORWARD_H

#include "engine/model/residual.h"

/* What ls_forward and ls_forward_into_cache do after the embedding. */
void ls_run_layers(ls_micro_batches *micro_batches, const ls_batch *batch,
                   const int32_t *sample_rows, int samples);
void ls_run_layers_into_cache(ls_micro_batches *micro_batches, const ls_batch *batch);

#endif
