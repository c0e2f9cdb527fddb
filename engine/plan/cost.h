/* What a step asks of a rank, from the plan alone. */
#ifndef LOCKSTEP_ENGINE_PLAN_COST_H
#define LOCKSTEP_ENGINE_PLAN_COST_H

#include "engine/plan/plan.h"
#include "lockstep/measure.h"

ls_cost ls_cost_of(const ls_plan_inputs *inputs, const ls_plan *plan, int rank, ls_load load);
/* The rank with the most KV heads, and then the most weights. */
int ls_busiest_rank(const ls_plan *plan, int ranks);

#endif
