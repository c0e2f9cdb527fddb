/* The engine's state. startup.c builds it and stepping.c drives it. On rank 0, validation.c checks
 * requests, and requests.c tracks them and delivers their events. */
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
    uint64_t digest;           /* of the configs and, once it is open, of the checkpoint */
    ls_placement placement;
    ls_plan plan;
    /* What --kv-layout stripe would hold. It has no pages unless `plan` duplicates KV heads. */
    ls_plan striped_plan;
    ls_shard shard;
    ls_summary summary;
    enum {
        LS_CREATED,
        LS_LOAD_FAILED,
        LS_LOADED,
        LS_DELIVERING, /* rank 0 is calling on_event */
        LS_FOLLOWING,  /* this rank, a follower, has entered ls_engine_follow */
    } stage;

    int next_fence; /* of the next step; it also selects the step's staging buffers */
    /* Rank 0 only. */
    ls_scheduler *scheduler;
    ls_tokenizer *tokenizer; /* only if the checkpoint has stop strings */
    int request_count;       /* waiting or running */
    bool has_cancelled;      /* some cancelled requests have yet to be freed */
    bool followers_awake;
    int steps_in_flight;                      /* started, but not yet committed */
    ls_step_shape shapes[LS_STEPS_IN_FLIGHT]; /* [fence] */
    uint64_t clocks[LS_PHASES];
};

/* What a finished step has downloaded for one sample. */
typedef struct {
    ls_sampled_token sampled;
    const ls_top_logit *top_logits; /* of rank 0's vocabulary shard */
    size_t shard_stride;            /* from one rank's top logits to the next rank's */
} ls_sample_result;

/* Turns one result of a finished step, a new token or a prompt logprob, into events for the request
 * that owns it. Frees the request after its last event. */
void ls_deliver(ls_engine *engine, ls_sample_owner owner, const ls_sample_result *result);
/* Frees all requests, without further events. */
void ls_drop_requests(ls_engine *engine);
/* Frees the cancelled requests, without further events. */
void ls_drop_cancelled(ls_engine *engine);

/* Collective. Adds the tokenizer's eos_token to the config's EOS tokens, and prepares the
 * checkpoint's stop strings. Rank 0 must have the tokenizer's files, if the model has any. */
bool ls_load_stop_conditions(ls_engine *engine, ls_error *error);
/* Returns how many of the checkpoint's stop strings apply to a request: all of them, or none. */
int ls_checkpoint_stop_string_count(const ls_engine *engine, const ls_request *request);

/* Checks that a call meant for rank 0 is allowed now: on that rank, on a loaded engine, and not
 * from on_event. `call` is its name, for the message. */
bool ls_check_rank0_call(const ls_engine *engine, const char *call, ls_error *error);

/* Collective. Measures the ranks' peak memory bandwidth and FLOP/s, for ls_engine_measure_rates. */
bool ls_measure_rates(ls_engine *engine, ls_work *rate, ls_error *error);

/* If there is no request, tells the other ranks to sleep. The next command wakes them. */
void ls_sleep_if_idle(ls_engine *engine);
/* Waits for the in-flight steps. On rank 0, it first tells the other ranks to return from
 * ls_engine_follow. */
void ls_stop_stepping(ls_engine *engine);

#endif
