/* The start of the forward pass: what the layers get from a batch's tokens and positions. */
#ifndef LOCKSTEP_ENGINE_MODEL_EMBEDDING_H
#define LOCKSTEP_ENGINE_MODEL_EMBEDDING_H

#include "engine/model/residual.h"

/* x = embedding(tokens), which `next` is the first to read. It also computes RoPE's tables, and any
 * per-layer embeddings. */
void ls_embed_tokens(ls_micro_batches *micro_batches, const ls_batch *batch, ls_reader next);
/* Returns the per-layer embeddings, [row][layer][width], of the micro-batch's own rows. */
float *ls_own_per_layer_embeddings(const ls_micro_batch *x);

/* The rest is for draft_head.c, which has other inputs. */

/* Computes RoPE's cosines and sines for the batch's positions, once for all layers. */
void ls_compute_rope_tables(const ls_pass *pass, const ls_batch *batch);
/* Writes this rank's part of output = scale * table[token], which must then be summed over the
 * ranks. */
void ls_look_up_tokens(const ls_pass *pass, const ls_batch *batch, ls_matrix table, float scale,
                       float *output);

#endif
