/* Runs the engine's forward pass on the CPU with one layer in memory at a time. The caller keeps
 * the residual stream, [token][hidden]. Its tokens form sequences of `sequence_tokens` each. */
#ifndef LOCKSTEP_ENGINE_CONVERT_LAYERWISE_H
#define LOCKSTEP_ENGINE_CONVERT_LAYERWISE_H

#include "engine/convert/projections.h"
#include "engine/model/model.h"

typedef struct ls_layerwise ls_layerwise;

/* Opens a CPU device with buffers for one sequence, and loads no weights yet. Models with
 * cross-layer KV sharing or per-layer embeddings are not supported. ls_layerwise_destroy accepts
 * NULL. */
ls_layerwise *ls_layerwise_create(const ls_weight_specs *source, int sequence_tokens, int threads,
                                  ls_error *error);
void ls_layerwise_destroy(ls_layerwise *self);

/* The host memory that is still free. */
size_t ls_layerwise_available_bytes(const ls_layerwise *self);

/* Fills `residuals` with the tokens' embeddings. Call it before running any layer. */
bool ls_layerwise_embed(ls_layerwise *self, const int32_t *tokens, ls_dense residuals,
                        ls_error *error);

/* Loads a layer's weights, and frees the previous layer's. The result's norm gains and biases can
 * be read until the next call. Returns NULL on failure. */
const ls_layer *ls_layerwise_load(ls_layerwise *self, int index, ls_error *error);
/* Replaces the loaded layer's attention projections. The new ones may have fewer KV heads. */
void ls_layerwise_set_projections(ls_layerwise *self, const ls_projections *projections);

/* Returns the input of the Q, K and V projections: the normalised residuals, plus a column of ones
 * if the projections have biases. */
ls_dense ls_layerwise_qkv_inputs(const ls_layerwise *self, ls_scratch *scratch, ls_dense residuals);

typedef struct {
    ls_dense head_outputs;    /* the output projection's input, and ones if it has a bias */
    ls_dense sublayer_result; /* its output if a norm follows; else the new residuals */
} ls_attention_result;

/* Runs only the attention sublayer, and leaves `residuals` unchanged. */
ls_attention_result ls_layerwise_run_attention(ls_layerwise *self, ls_scratch *scratch,
                                               ls_dense residuals);
/* Runs the whole layer, and updates `residuals`. It also returns what ls_layerwise_run_attention
 * would, unless `scratch` is NULL. */
ls_attention_result ls_layerwise_run_layer(ls_layerwise *self, ls_scratch *scratch,
                                           ls_dense residuals);

#endif
