/* The roofline model: the bytes, FLOPs and collectives that a step takes on one rank, worked out
 * from the plan without running anything. */
#ifndef LOCKSTEP_ENGINE_PLAN_COST_H
#define LOCKSTEP_ENGINE_PLAN_COST_H

#include "engine/plan/plan.h"
#include "lockstep/measure.h"

/* Returns the work of `rank` in the decode step or the prefill that `load` describes. */
ls_cost ls_step_cost(const ls_plan_inputs *inputs, const ls_plan *plan, int rank, ls_load load);
/* The rank with the most KV heads, and among those the one with the most weights. */
int ls_busiest_rank(const ls_plan *plan, int ranks);

#endif
