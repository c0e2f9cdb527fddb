/* The engine's state. startup.c builds it and calls.c takes the public calls. On rank 0,
 * validation.c checks requests. On a replica's leader, stepping.c drives the steps, and requests.c
 * tracks the requests. With one replica, rank 0 is that leader; with more, see replicas/router.h.
 */
#ifndef LOCKSTEP_ENGINE_RUNTIME_ENGINE_H
#define LOCKSTEP_ENGINE_RUNTIME_ENGINE_H

#include "engine/checkpoint/checkpoint.h"
#include "engine/plan/plan.h"
#include "engine/replicas/router.h"
#include "engine/runtime/events.h"
#include "engine/schedule/scheduler.h"
#include "lockstep/hub.h"
#include "parallel/group/group.h"
#include "parallel/placement/placement.h"

_Static_assert((int)LS_STEPS_IN_FLIGHT == (int)LS_FENCES, "a step in flight has a fence");

struct ls_engine {
    ls_group *job;   /* all ranks */
    ls_group *group; /* this rank's replica, which is `job` if there is only one */
    ls_settings settings;
    ls_location location;
    ls_config config;
    ls_checkpoint *checkpoint; /* until the weights are loaded */
    uint64_t digest;           /* of the configs and, once it is open, of the checkpoint */
    ls_draft_model drafter;    /* if the settings name one */
    ls_placement placement;
    ls_plan plan;
    /* What --kv-layout stripe would hold. It has no pages unless `plan` duplicates KV heads. */
    ls_plan striped_plan;
    ls_shard shard;
    ls_summary summary;
    ls_rank_summary *rank_summaries; /* summary.rank */
    enum {
        LS_CREATED,
        LS_LOAD_FAILED,
        LS_LOADED,
        LS_FOLLOWING, /* this rank has entered ls_engine_follow */
    } stage;

    /* Rank 0 only. */
    ls_tokenizer *tokenizer; /* only if the checkpoint has stop strings */
    ls_router *router;       /* only with several replicas */

    /* With several replicas, the rest belongs to the leader's thread on rank 0. */
    int next_fence;       /* of the next step; it also selects the step's staging buffers */
    uint32_t *masks;      /* the latest step's, over the whole vocabulary */
    size_t mask_capacity; /* in words */
    /* A replica's leader only. */
    ls_scheduler *scheduler;
    ls_channel to_router; /* only with several replicas */
    bool is_delivering;   /* it is calling on_event */
    int request_count;    /* waiting or running */
    bool has_cancelled;   /* some cancelled requests have yet to be freed */
    bool followers_awake;
    int steps_in_flight;                      /* started, but not yet committed */
    ls_step_shape shapes[LS_STEPS_IN_FLIGHT]; /* [fence] */
    uint64_t clocks[LS_PHASES];
    int constrained_requests; /* those of `request_count` that may need masks */
    bool has_mask_debts;      /* see mask_budget.h */
    double mask_seconds_granted;
};

/* What a finished step has downloaded for one sample. */
typedef struct {
    ls_sampled_token sampled;
    const ls_top_logit *top_logits; /* of rank 0's vocabulary shard */
    size_t shard_stride;            /* from one rank's top logits to the next rank's */
} ls_sample_result;

/* Queues a request that has been validated, and takes over the stream for its events. */
void ls_add_request(ls_engine *engine, const ls_request *request, ls_event_stream events);
/* Drops the requests that have this context. */
void ls_cancel_requests(ls_engine *engine, const void *context);
/* Ends one choice of the request that has this context, without an event, unless it has ended. */
void ls_finish_choice(ls_engine *engine, const void *context, int choice);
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

/* On a replica's leader: runs one step, and delivers the events of the one that has finished. */
bool ls_run_step(ls_engine *engine, ls_error *error);
/* On its other ranks: takes part in the leader's steps, until that stops. */
bool ls_follow_leader(ls_engine *engine, ls_error *error);
/* If there is no request, tells the other ranks to sleep. The next command wakes them. */
void ls_sleep_if_idle(ls_engine *engine);
/* Waits for the in-flight steps. On a leader, it first tells the other ranks to return from
 * ls_engine_follow. */
void ls_stop_stepping(ls_engine *engine);

#endif
