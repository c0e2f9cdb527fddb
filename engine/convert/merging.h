/* Merges one layer's KV heads, and gives each query head the queries and the output projection that
 * make most of the merged one. docs/convert.md has the reasoning. */
#ifndef LOCKSTEP_ENGINE_CONVERT_MERGING_H
#define LOCKSTEP_ENGINE_CONVERT_MERGING_H

#include "engine/convert/projections.h"
#include "engine/model/model.h"

/* A layer at work on windows of tokens. */
typedef struct {
    const ls_config *config;
    const ls_layer *layer;
    int window_tokens;
    ls_dense inputs;         /* [token][inputs of the projections] */
    ls_dense moments;        /* inputs^T inputs */
    ls_dense attended;       /* [token][inputs of the output projection] */
    const float *importance; /* [hidden]: factors for errors in the output */
} ls_watched;

/* The query heads may change places. */
void ls_merge_heads(ls_pile *pile, const ls_watched *watched, int kv_heads,
                    ls_projections *projections);

#endif
