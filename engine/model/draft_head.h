/* A draft head: an EAGLE-3 head or a multi-token prediction (MTP) layer. It is a model of one or a
 * few layers, whose input at position p is the token at p + 1 and a hidden state of position p. It
 * predicts the token at p + 2. draft_head.c has the equations. */
#ifndef LOCKSTEP_ENGINE_MODEL_DRAFT_HEAD_H
#define LOCKSTEP_ENGINE_MODEL_DRAFT_HEAD_H

#include "engine/model/layout_builder.h"
#include "engine/model/residual.h"

/* Where the rows of a batch keep hidden states between passes. A negative index stands for none. */
typedef struct {
    float *states;               /* [index][hidden] */
    const int32_t *read, *write; /* [row]: an index into `states` */
} ls_kept_states;

/* Follows the target's latest pass: caches the head's keys and values for the same rows, whose
 * tokens in `batch` are those of the next positions. It keeps the target's hidden states. */
void ls_draft_head_follow(const ls_pass *pass, const ls_batch *batch, ls_kept_states kept);
/* Computes every row's logits from its token and the hidden state that it reads. It keeps the
 * head's own hidden state, which stands in for the target's at the next position. */
void ls_draft_head_predict(const ls_pass *pass, const ls_batch *batch, ls_kept_states kept);

/* The rest is for the forward pass and the layouts. */

/* Copies the input of layer `index` to the pass's draft head, if it has one that reads it. The
 * layer count stands for the last layer's output. */
void ls_export_to_draft_head(ls_micro_batches *micro_batches, int index);
/* Runs a product on `joined_inputs` instead of on the residual. */
void ls_run_on_joined_inputs(const ls_pass *pass, ls_linear op);

/* Whether the model is a draft head that uses its target's embedding. */
bool ls_borrows_embedding(const ls_model *model);
/* Adds the weights in `model->draft_head`. */
void ls_add_draft_head_inputs(ls_layout_builder *builder);
void ls_lay_out_draft_head(ls_pass *pass, size_t rows, ls_arena *arena);

/* Returns the layer in which a checkpoint stores a head's own modules, or LS_NO_LAYER. */
static inline int ls_layer_of_head_modules(const ls_config *config) {
    return config->draft_head.names->prefix ? LS_NO_LAYER : 0;
}

#endif
