/* Reads and writes a layer's Q, K, V and output projections as four separate matrices, however the
 * checkpoint fuses, transposes or interleaves them. */
#ifndef LOCKSTEP_ENGINE_CONVERT_PROJECTIONS_H
#define LOCKSTEP_ENGINE_CONVERT_PROJECTIONS_H

#include "engine/checkpoint/weight_spec.h"
#include "engine/convert/dense.h"
#include "engine/convert/output.h"

enum { LS_QUERY, LS_KEY, LS_VALUE, LS_OUTPUT, LS_PROJECTIONS };

/* Each matrix is [outputs][inputs]. A bias, if there is one, is an extra last column. */
typedef struct {
    ls_dense matrices[LS_PROJECTIONS];
    int head_width;
} ls_projections;

/* Reads a layer's projections as fp32, into `scratch`. A layer that shares another layer's KV cache
 * may have no K and V projections. Those matrices then have no rows. */
bool ls_read_projections(const ls_weight_specs *specs, int layer, ls_scratch *scratch,
                         ls_projections *result, ls_error *error);

/* Declares to `output` the shapes that the layer's tensors have with `kv_heads` KV heads. GPT-2's
 * transposed matrices, the MLP's included, become [outputs][inputs]. */
void ls_plan_projections(const ls_weight_specs *specs, int layer, int kv_heads, ls_output *output);
/* Writes the layer's projections to the tensors that ls_plan_projections declared. A fused tensor
 * gets all of Q, then K, then V. */
bool ls_write_projections(const ls_weight_specs *specs, int layer,
                          const ls_projections *projections, ls_output *output, ls_error *error);

#endif
