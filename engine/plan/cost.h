/* The roofline model: the bytes, FLOPs and collectives that a step takes on one rank, worked out
 * from the plan without running anything. */
#ifndef LOCKSTEP_ENGINE_PLAN_COST_H
#define LOCKSTEP_ENGINE_PLAN_COST_H

#include "engine/plan/plan.h"
#include "lockstep/measure.h"

/* One rank's part in the collectives of one kind. */
typedef struct {
    double count;
    double sent_bytes;    /* in all of them */
    double message_bytes; /* the size of a typical one, in decode */
    bool is_overlapped;   /* the rank computes one half of a step while the other half travels */
} ls_collective_traffic;

typedef struct {
    ls_collective_traffic sums;      /* over all ranks, or the gathers that replace them */
    ls_collective_traffic exchanges; /* among the ranks that stripe the same KV heads */
} ls_traffic;

/* The tokens that the load computes, and the steps that it takes: 1 for decode, and for a prefill
 * its chunks. */
double ls_count_rows(ls_load load);
double ls_count_steps(const ls_plan *plan, ls_load load);
/* The share of the experts to which a step of `rows` tokens routes any, if routing is random. */
double ls_share_of_experts_read(const ls_config *config, double rows);

/* Returns the collectives of `rank` in the decode step or the prefill that `load` describes. */
ls_traffic ls_step_traffic(const ls_plan_inputs *inputs, const ls_plan *plan, int rank,
                           ls_load load);
/* Returns the work of the rank's Gated DeltaNet heads, which is a part of ls_cost's `attention`. */
ls_work ls_state_work(const ls_plan_inputs *inputs, const ls_plan *plan, int rank, ls_load load);
/* Returns the work of `rank` in the decode step or the prefill that `load` describes. */
ls_cost ls_step_cost(const ls_plan_inputs *inputs, const ls_plan *plan, int rank, ls_load load);
/* The rank with the most KV heads, and among those the one with the most weights. */
int ls_busiest_rank(const ls_plan *plan, int ranks);

#endif
