#include "engine/replicas/router.h"

#include <stdlib.h>

#include "engine/replicas/leader.h"
#include "engine/replicas/submission.h"
#include "engine/runtime/engine.h"

/* The longest that ls_router_step waits for a report. It must return soon, because its caller may
 * have a new request that an idle replica could start. */
enum { STEP_WAIT_MS = 5 };

typedef struct routed_request {
    ls_assignment *assignment;
    ls_buffer submission; /* its LS_COMMAND_SUBMIT, until that is sent */
    ls_request_id id;     /* once it is dispatched */
    ls_event_stream events;
    bool *choice_has_ended; /* [choice] */
    bool leader_has_ended;  /* its replica has sent its last event */
    LIST_ENTRY(routed_request) link;
} routed_request;

typedef struct {
    routed_request **dispatched; /* [ls_request_id's index]; NULL where there is none */
    int64_t commands_sent, commands_done;
    bool is_busy; /* as of its latest status */
} leader_state;

struct ls_router {
    ls_engine *engine;
    int replicas;
    ls_channel *to_leaders; /* [replica] */
    leader_state *leaders;  /* [replica] */
    pthread_t own_leader;
    ls_balancer *balancer;
    LIST_HEAD(, routed_request) requests;
    int request_count;
    int64_t last_serial;
    bool is_delivering, has_cancelled;
};

static void *run_own_leader(void *context) {
    ls_engine *engine = context;
    ls_error error;
    if (!ls_lead_replica(engine, &error))
        ls_group_end_job(engine->job, &error);
    return NULL;
}

ls_router *ls_router_create(ls_engine *engine, const ls_channel *to_leaders, uint64_t hash_key) {
    const ls_summary *summary = &engine->summary;
    ls_balancer_settings settings = {
        .replicas = summary->replicas,
        .limits = engine->plan.limits,
        .pages = ls_scheduler_counters(engine->scheduler).pages,
        .cached_tokens =
            engine->settings.no_prefix_cache ? 0 : summary->cache_tokens + summary->offload_tokens,
        .hash_key = hash_key};
    ls_router *self = ls_alloc(1, sizeof *self);
    *self = (ls_router){.engine = engine,
                        .replicas = summary->replicas,
                        .to_leaders = ls_copy(to_leaders, summary->replicas, sizeof *to_leaders),
                        .leaders = ls_alloc(summary->replicas, sizeof(leader_state)),
                        .balancer = ls_balancer_create(&settings)};
    for (int replica = 0; replica < self->replicas; replica++)
        self->leaders[replica].dispatched =
            (routed_request **)ls_alloc(settings.limits.slots, sizeof(routed_request *));
    self->own_leader = ls_start_thread(run_own_leader, engine);
    return self;
}

static void send_to_leader(ls_router *self, int replica, ls_span message) {
    ls_channel_write(&self->to_leaders[replica], &message, 1);
    self->leaders[replica].commands_sent++;
}

static void send_command(ls_router *self, int replica, ls_command command) {
    send_to_leader(self, replica, (ls_span){(const char *)&command, sizeof command});
}

void ls_router_submit(ls_router *router, const ls_request *request) {
    routed_request *routed = ls_alloc(1, sizeof *routed);
    routed->submission = ls_write_submission(request);
    routed->events = ls_event_stream_create_with_text(router->engine, request);
    routed->choice_has_ended = ls_alloc(routed->events.choices, sizeof(bool));
    routed->assignment = ls_balancer_add(router->balancer, request, routed);
    LIST_INSERT_HEAD(&router->requests, routed, link);
    router->request_count++;
}

/* Sends every request that a replica has room for. */
static void dispatch_requests(ls_router *self) {
    for (const ls_assignment *assignment; (assignment = ls_balancer_dispatch(self->balancer));) {
        routed_request *routed = assignment->owner;
        routed_request **dispatched = self->leaders[assignment->replica].dispatched;
        routed->id = (ls_request_id){.serial = ++self->last_serial};
        while (dispatched[routed->id.index])
            routed->id.index++;
        dispatched[routed->id.index] = routed;
        ((ls_command *)routed->submission.text)->id = routed->id;
        send_to_leader(self, assignment->replica, ls_contents(&routed->submission));
        free(routed->submission.text);
        routed->submission = (ls_buffer){0};
    }
}

/* Frees a request, and cancels whatever its replica still has of it. */
static void end_request(ls_router *self, routed_request *routed) {
    int replica = routed->assignment->replica;
    if (routed->assignment->is_dispatched) {
        self->leaders[replica].dispatched[routed->id.index] = NULL;
        if (!routed->leader_has_ended)
            send_command(self, replica, (ls_command){.kind = LS_COMMAND_CANCEL, .id = routed->id});
    }
    ls_balancer_remove(self->balancer, routed->assignment);
    ls_event_stream_free(&routed->events);
    free(routed->submission.text);
    free(routed->choice_has_ended);
    LIST_REMOVE(routed, link);
    free(routed);
    self->request_count--;
}

static void drop_cancelled(ls_router *self) {
    if (!self->has_cancelled)
        return;
    for (routed_request *routed = LIST_FIRST(&self->requests), *next; routed; routed = next) {
        next = LIST_NEXT(routed, link);
        if (routed->events.cancelled)
            end_request(self, routed);
    }
    self->has_cancelled = false;
}

/* Passes a replica's event on to its request. A replica runs ahead of the router, so it may report
 * tokens that follow a stop string or a cancellation; those are dropped. */
static void deliver_event(ls_router *self, int replica, const ls_report *report) {
    routed_request *routed = self->leaders[replica].dispatched[report->id.index];
    if (!routed || routed->id.serial != report->id.serial)
        return;
    ls_event event = report->event;
    event.top = (const ls_candidate *)(report + 1);
    if (event.constraint_error)
        event.constraint_error = (const char *)(event.top + event.top_count);
    routed->leader_has_ended = event.last;
    if (routed->choice_has_ended[event.choice] && event.state != LS_BROKEN)
        return;
    bool was_running = event.state == LS_RUNNING;
    self->is_delivering = true;
    event.state = ls_emit_event(&routed->events, event);
    self->is_delivering = false;
    routed->choice_has_ended[event.choice] = event.state != LS_RUNNING;
    ls_balancer_note_event(self->balancer, routed->assignment, &event);
    if (routed->events.unfinished_choices == 0)
        end_request(self, routed);
    else if (was_running && event.state != LS_RUNNING)
        send_command(self, replica,
                     (ls_command){.kind = LS_COMMAND_FINISH_CHOICE,
                                  .id = routed->id,
                                  .choice = event.choice});
}

/* Sends what it can, and handles the reports that have arrived, after waiting up to `wait_ms`. */
static void receive_reports(ls_router *self, int wait_ms) {
    ls_channels_transfer(self->to_leaders, self->replicas, wait_ms);
    for (int replica = 0; replica < self->replicas; replica++) {
        for (const ls_report *report; (report = ls_channel_read(&self->to_leaders[replica]));) {
            if (report->kind == LS_REPORT_EVENT) {
                deliver_event(self, replica, report);
                continue;
            }
            self->leaders[replica].commands_done = report->commands_done;
            self->leaders[replica].is_busy =
                report->status.counters.waiting + report->status.counters.running > 0;
            ls_balancer_set_status(self->balancer, replica, report->status);
        }
        if (!self->to_leaders[replica].is_open)
            ls_end_job_for_lost_leader(self->engine, replica);
    }
}

/* Whether the replica's latest status shows that it has nothing left to do. */
static bool has_gone_idle(const ls_router *self, int replica) {
    const leader_state *leader = &self->leaders[replica];
    return leader->commands_done == leader->commands_sent && !leader->is_busy;
}

/* Once there are no requests, the caller stops calling ls_engine_step. So this first waits for all
 * replicas to be idle: their counters are then final, and replica 0 makes no more MPI calls. */
static void settle_if_idle(ls_router *self) {
    for (int replica = 0; self->request_count == 0 && replica < self->replicas; replica++)
        while (!has_gone_idle(self, replica))
            receive_reports(self, LS_WAIT_FOR_EVER);
}

void ls_router_step(ls_router *router) {
    if (router->request_count == 0)
        return;
    dispatch_requests(router);
    receive_reports(router, STEP_WAIT_MS);
    drop_cancelled(router);
    /* The room that has just become free is filled before the caller gets to do anything else. */
    dispatch_requests(router);
    ls_channels_send(router->to_leaders, router->replicas);
    settle_if_idle(router);
}

void ls_router_cancel(ls_router *router, const void *context) {
    routed_request *routed = NULL;
    LIST_FOREACH (routed, &router->requests, link)
        if (routed->events.context == context) {
            routed->events.cancelled = true;
            router->has_cancelled = true;
        }
    if (router->is_delivering) /* the request whose event this is must outlive it */
        return;
    drop_cancelled(router);
    ls_channels_send(router->to_leaders, router->replicas);
    settle_if_idle(router);
}

int ls_router_requests(const ls_router *router) {
    return router->request_count;
}

ls_counters ls_router_replica_counters(const ls_router *router, int replica) {
    return ls_balancer_counters(router->balancer, replica);
}

bool ls_router_is_delivering(const ls_router *router) {
    return router->is_delivering;
}

void ls_router_destroy(ls_router *router) {
    if (!router)
        return;
    for (routed_request *routed = LIST_FIRST(&router->requests), *next; routed; routed = next) {
        next = LIST_NEXT(routed, link);
        end_request(router, routed);
    }
    for (int replica = 0; replica < router->replicas; replica++)
        send_command(router, replica, (ls_command){.kind = LS_COMMAND_STOP});
    for (int replica = 0; replica < router->replicas; replica++) {
        /* A leader closes its channel when it has stopped. Its last reports are ignored. */
        while (router->to_leaders[replica].is_open)
            ls_channels_transfer(router->to_leaders, router->replicas, LS_WAIT_FOR_EVER);
        ls_channel_free(&router->to_leaders[replica]);
        free((void *)router->leaders[replica].dispatched);
    }
    pthread_join(router->own_leader, NULL);
    ls_balancer_destroy(router->balancer);
    free(router->to_leaders);
    free(router->leaders);
    free(router);
}
