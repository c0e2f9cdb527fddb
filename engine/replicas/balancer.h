/* The load balancer: decides which replica runs each request, and when. It makes no MPI call and
 * opens no socket.
 *
 * A new request is routed to the replica that has most of its prefix, unless that one is much
 * busier than the least busy. It then waits in that replica's queue, which is kept here in order of
 * priority, and is dispatched only once the replica has room to start it. So until then it can
 * still be moved: a replica that has room and an empty queue steals from the longest queue. */
#ifndef LOCKSTEP_ENGINE_REPLICAS_BALANCER_H
#define LOCKSTEP_ENGINE_REPLICAS_BALANCER_H

#include <sys/queue.h>

#include "engine/schedule/step.h"
#include "lockstep/lockstep.h"

/* What a replica reports after each step. */
typedef struct {
    ls_counters counters;
    bool has_backlog; /* it has sequences that it could not admit, or has preempted */
} ls_replica_status;

/* An amount of unfinished work. */
typedef struct {
    int64_t sequences;
    int64_t prefill_tokens; /* uncached tokens of prompts that have no generated token yet */
    int64_t prefill_pages;  /* the KV cache pages that those need */
} ls_replica_load;

/* The balancer's record of a request. Callers may read the first three members. */
typedef struct ls_assignment {
    void *owner; /* the caller's state for the request */
    int replica;
    bool is_dispatched;

    ls_replica_load load;
    int slots_to_start; /* a beam search needs one for each beam; choices can start one by one */
    int priority;
    int prompt_tokens;
    bool reads_cache;  /* false with prompt logprobs, for which every token is computed */
    int cached_tokens; /* the estimate for `replica` */
    /* The hashes of the filled pages of the prompt and the output, and the tokens after them. */
    uint64_t *page_hashes, last_hash;
    size_t page_capacity;
    int page_count, tail_count;
    int32_t tail[LS_PAGE_TOKENS];
    TAILQ_ENTRY(ls_assignment) link; /* in its replica's queue */
} ls_assignment;

typedef struct {
    int replicas;
    /* The rest describes each replica. */
    ls_step_limits limits;
    int64_t pages;         /* as in ls_counters */
    int64_t cached_tokens; /* the most that its prefix cache holds; 0 if that is off */
    uint64_t hash_key;
} ls_balancer_settings;

typedef struct ls_balancer ls_balancer;

ls_balancer *ls_balancer_create(const ls_balancer_settings *settings);
/* All assignments must have been removed. */
void ls_balancer_destroy(ls_balancer *balancer);

/* Routes a request that has been validated. */
ls_assignment *ls_balancer_add(ls_balancer *balancer, const ls_request *request, void *owner);
/* Returns a request that is to be sent to its replica now, or NULL if there is none. A replica
 * never has more than `limits.slots` dispatched requests. */
ls_assignment *ls_balancer_dispatch(ls_balancer *balancer);
/* Records an event of a dispatched request. */
void ls_balancer_note_event(ls_balancer *balancer, ls_assignment *assignment,
                            const ls_event *event);
/* Frees the assignment of a request that has finished or was cancelled. */
void ls_balancer_remove(ls_balancer *balancer, ls_assignment *assignment);

void ls_balancer_set_status(ls_balancer *balancer, int replica, ls_replica_status status);
/* Returns the counters that the replica last reported, with its queue counted as waiting. */
ls_counters ls_balancer_counters(const ls_balancer *balancer, int replica);

#endif
