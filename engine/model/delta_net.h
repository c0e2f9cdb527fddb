/* The Gated DeltaNet layers of a hybrid model, which have linear attention in place of softmax
 * attention: how their heads are shared out, their weights, and their part of the forward pass. */
#ifndef LOCKSTEP_ENGINE_MODEL_DELTA_NET_H
#define LOCKSTEP_ENGINE_MODEL_DELTA_NET_H

#include "engine/model/layout_builder.h"
#include "engine/model/residual.h"

/* delta_net_layout.c */

/* Returns the heads that a rank holds. A key head's queries and keys are computed by every rank
 * that has one of its value heads. If there are more ranks than value heads, the last have none. */
ls_delta_net_heads ls_delta_net_heads_of(const ls_config *config, int ranks, int rank);
/* Gives the model its heads and the shape of their states, for spans of up to `drafts` draft
 * tokens, and makes room for the states in its geometry. `layout` is that of the KV cache. */
void ls_init_delta_net(ls_model *model, ls_layout layout, int drafts);
/* Adds a layer's weights up to its output projection. Returns the columns of that projection which
 * this rank's heads feed. */
ls_tensor_slice ls_add_delta_net(ls_layout_builder *builder, ls_layer *layer);

/* delta_net.c */

/* ba = W_ba norm(x), unless the layer's `qkv` has computed it. */
void ls_project_ba(ls_micro_batch *x, const ls_layer *layer);
/* Reads `pass->qkv`, advances the states of the batch's sequences, and writes the gated output of
 * this rank's heads to `pass->attended`. ls_gated_delta has the equations. */
void ls_linear_attention(const ls_pass *pass, const ls_batch *batch, const ls_layer *layer);

#endif
