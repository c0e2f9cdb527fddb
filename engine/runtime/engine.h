/* The inside of an engine. startup.c builds it and stepping.c drives it; on rank 0, limits.c checks
 * requests and requests.c keeps them. */
#ifndef LOCKSTEP_ENGINE_RUNTIME_ENGINE_H
#define LOCKSTEP_ENGINE_RUNTIME_ENGINE_H

#include "engine/checkpoint/checkpoint.h"
#include "engine/plan/plan.h"
#include "engine/schedule/scheduler.h"
#include "lockstep/hub.h"
#include "parallel/group/group.h"
#include "parallel/placement/placement.h"

_Static_assert((int)LS_STEPS_IN_FLIGHT == (int)LS_FENCES, "a step in flight has a fence");

struct ls_engine {
    ls_group *group;
    ls_settings settings;
    ls_location location;
    ls_config config;
    ls_checkpoint *checkpoint; /* until the weights are loaded */
    uint64_t digest;           /* of what has been read of it */
    ls_placement placement;
    ls_plan plan;
    ls_plan striped; /* the alternative, where replication makes copies; else without pages */
    ls_shard shard;
    ls_summary summary;
    enum { LS_CREATED, LS_LOAD_FAILED, LS_LOADED, LS_DELIVERING, LS_FOLLOWED } stage;

    int next_fence;
    /* Rank 0 only. */
    ls_scheduler *scheduler;
    int requests;
    bool has_cancelled; /* requests that are still to be dropped */
    bool followers_awake;
    int flights;                              /* steps that are started and not committed */
    ls_step_shape shapes[LS_STEPS_IN_FLIGHT]; /* of each */
    uint64_t clocks[LS_PHASES];
};

/* What a step has staged for a draw. */
typedef struct {
    ls_sampled_token choice;
    const ls_top_logit *select_top_logits; /* the first shard's */
    size_t shard_stride;
} ls_result;

/* Hands a draw to its request, and ends that if it was the last. */
void ls_deliver(ls_engine *engine, ls_sample_owner owner, const ls_result *result);
void ls_drop_requests(ls_engine *engine);
void ls_drop_cancelled(ls_engine *engine);

/* Whether it is the turn of a call that only rank 0 makes. */
bool ls_may_lead(const ls_engine *engine, const char *call, ls_error *error);

/* Collective. */
bool ls_measure_rates(ls_engine *engine, ls_work *rate, ls_error *error);

/* Sends the followers to sleep if there is no request. The next order wakes them. */
void ls_rest_if_idle(ls_engine *engine);
/* Lets the steps in flight end; on rank 0, also tells the followers to return. */
void ls_stop_stepping(ls_engine *engine);

#endif
