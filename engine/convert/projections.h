/* A layer's four attention matrices, however a checkpoint fuses, turns or orders them. */
#ifndef LOCKSTEP_ENGINE_CONVERT_PROJECTIONS_H
#define LOCKSTEP_ENGINE_CONVERT_PROJECTIONS_H

#include "engine/checkpoint/weight_spec.h"
#include "engine/convert/dense.h"
#include "engine/convert/output.h"

enum { LS_QUERY, LS_KEY, LS_VALUE, LS_OUTPUT, LS_PROJECTIONS };

/* Each is [outputs][inputs], with its bias, if it has one, as a last column. */
typedef struct {
    ls_dense of[LS_PROJECTIONS];
    int head_width;
} ls_projections;

/* A layer that reads another's cache may have no keys and values. They then have no rows. */
bool ls_read_projections(const ls_weight_specs *source, int layer, ls_pile *pile,
                         ls_projections *result, ls_error *error);

/* Gives the output's tensors the shapes that they have with so many KV heads. All matrices of the
 * layer go [output][input]. */
void ls_plan_projections(const ls_weight_specs *source, int layer, int kv_heads, ls_output *output);
bool ls_write_projections(const ls_weight_specs *source, int layer,
                          const ls_projections *projections, ls_output *output, ls_error *error);

#endif
