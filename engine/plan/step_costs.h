/* The costs by which the scheduler judges whether drafts pay. They come from the roofline model and
 * from rates that were measured once for each kind of device. Timing the steps themselves would
 * make the number of rows in a step, and so the rounding of its results, differ from run to run. */
#ifndef LOCKSTEP_ENGINE_PLAN_STEP_COSTS_H
#define LOCKSTEP_ENGINE_PLAN_STEP_COSTS_H

#include "engine/plan/plan.h"
#include "engine/schedule/draft_policy.h"

/* Returns the costs of the busiest rank. `cpu_flops_per_byte` is
 * ls_device's, and is not used on a GPU. */
ls_step_costs ls_estimate_step_costs(const ls_plan_inputs *inputs, const ls_plan *plan,
                                     double cpu_flops_per_byte);

#endif
