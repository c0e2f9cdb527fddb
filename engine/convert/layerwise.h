/* Runs the engine's forward pass on the CPU with one layer in memory at a time. The caller keeps
 * the residuals, [token][hidden]; their tokens form windows of one length, each its own sequence.
 */
#ifndef LOCKSTEP_ENGINE_CONVERT_LAYERWISE_H
#define LOCKSTEP_ENGINE_CONVERT_LAYERWISE_H

#include "engine/convert/projections.h"
#include "engine/model/model.h"

typedef struct ls_layerwise ls_layerwise;

/* Not for layers that share a cache or have embeddings of their own. `destroy` accepts NULL. */
ls_layerwise *ls_layerwise_create(const ls_weight_specs *source, int window_tokens, int threads,
                                  ls_error *error);
void ls_layerwise_destroy(ls_layerwise *self);

size_t ls_layerwise_available_bytes(const ls_layerwise *self);

/* Comes first. */
bool ls_layerwise_embed(ls_layerwise *self, const int32_t *tokens, ls_dense residuals,
                        ls_error *error);

/* Takes the place of the last one. The result's vectors can be read until the next. */
const ls_layer *ls_layerwise_load(ls_layerwise *self, int index, ls_error *error);
/* Gives it other attention matrices, which may have fewer KV heads. */
void ls_layerwise_replace(ls_layerwise *self, const ls_projections *projections);

/* What the layer's queries, keys and values are projected from, with ones for their biases. */
ls_dense ls_layerwise_inputs(const ls_layerwise *self, ls_pile *pile, ls_dense residuals);

typedef struct {
    ls_dense attended; /* the output projection's input, with ones for its bias */
    ls_dense result;   /* its output, if a norm follows; else the new residuals */
} ls_attended;

/* Leaves the residuals as they are. */
ls_attended ls_layerwise_try(ls_layerwise *self, ls_pile *pile, ls_dense residuals);
/* Takes the residuals through the whole layer. With a pile, it returns what `try` would have. */
ls_attended ls_layerwise_advance(ls_layerwise *self, ls_pile *pile, ls_dense residuals);

#endif
