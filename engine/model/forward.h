/* The stages of the forward pass, for draft_head.c, which has other inputs. */
#ifndef LOCKSTEP_ENGINE_MODEL_FORWARD_H
#define LOCKSTEP_ENGINE_MODEL_FORWARD_H

#include "engine/model/residual.h"

void ls_compute_rope_tables(const ls_pass *pass, const ls_batch *batch);
/* Writes this rank's part of an embedding lookup, which must then be summed over the ranks. */
void ls_look_up_tokens(const ls_pass *pass, const ls_batch *batch, ls_matrix table, float scale,
                       float *output);

/* What ls_forward and ls_forward_into_cache do after the embedding. */
void ls_run_layers(ls_micro_batches *micro_batches, const ls_batch *batch,
                   const int32_t *sample_rows, int samples);
void ls_run_layers_into_cache(ls_micro_batches *micro_batches, const ls_batch *batch);

#endif
