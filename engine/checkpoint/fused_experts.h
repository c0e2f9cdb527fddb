/* Fused experts: one tensor has the gate and up projections of all a layer's experts, and another
 * their down projections. The first dimension of both is the expert. Such a module's name ends in
 * [*], as in "mlp.experts.down_proj[*]". */
#ifndef LOCKSTEP_ENGINE_CHECKPOINT_FUSED_EXPERTS_H
#define LOCKSTEP_ENGINE_CHECKPOINT_FUSED_EXPERTS_H

#include "engine/checkpoint/weight_spec.h"

/* Modules with the same name are parts of one tensor. */
typedef struct {
    const char *router, *gate, *up, *down;
} ls_expert_modules;

/* Returns the fused modules if the checkpoint has them in this layer, and otherwise the family's.
 */
ls_expert_modules ls_find_expert_modules(const ls_weight_specs *specs, int layer);

static inline bool ls_is_fused_experts(const char *module) {
    return strstr(module, "[*]");
}

/* Returns the name of a tensor that holds a module of all the layer's experts. It has neither an
 * expert's number nor the ".weight" with which `suffix` may start. */
ls_name ls_all_experts_tensor_name(const ls_weight_specs *specs, int layer, const char *module,
                                   const char *suffix);

/* Whether a layer's fused experts are stored as [expert][input][output]. */
bool ls_are_fused_experts_transposed(const ls_weight_specs *specs, int layer);

#endif
