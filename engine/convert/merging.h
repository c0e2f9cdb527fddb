/* Merges one layer's KV heads, and refits each query head's Q and output projections to the merged
 * head. docs/convert.md has the reasoning. */
#ifndef LOCKSTEP_ENGINE_CONVERT_MERGING_H
#define LOCKSTEP_ENGINE_CONVERT_MERGING_H

#include "engine/convert/projections.h"
#include "engine/model/model.h"

/* A layer, with its activations on the calibration tokens. */
typedef struct {
    const ls_config *config;
    const ls_layer *layer;
    int sequence_tokens;
    ls_dense inputs;                 /* [token][inputs of the projections] */
    ls_dense input_moments;          /* inputs^T inputs */
    ls_dense head_outputs;           /* [token][inputs of the output projection] */
    const float *channel_importance; /* [hidden]: how much an error in each output channel counts */
} ls_layer_activations;

/* Replaces `projections` by ones with `kv_heads` KV heads. The query heads may be reordered, since
 * they move with their KV heads into groups. */
void ls_merge_heads(ls_scratch *scratch, const ls_layer_activations *activations, int kv_heads,
                    ls_projections *projections);

#endif
