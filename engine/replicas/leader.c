#include "engine/replicas/leader.h"

#include <stdlib.h>
#include <unistd.h>

#include "engine/replicas/grammar_cache.h"
#include "engine/replicas/submission.h"
#include "engine/runtime/engine.h"

/* The context of a request's events. */
typedef struct {
    ls_channel *to_router;
    ls_request_id id;
} request_context;

typedef struct {
    ls_engine *engine;
    request_context *contexts; /* [ls_request_id's index] */
    ls_grammar_cache grammars;
    int64_t commands_done;
    bool stopped;
} leader;

/* The usual cause is that a process has died. The watchdog reports that more exactly, so this first
 * waits a few seconds for it to end the job. */
void ls_end_job_for_lost_leader(const ls_engine *engine, int replica) {
    const int watchdog_s = 5;
    for (unsigned left_s = watchdog_s; left_s > 0;)
        left_s = sleep(left_s);
    ls_error error;
    ls_error_set(&error, "the connection between rank 0 and replica %d has broken", replica);
    ls_group_end_job(engine->job, &error);
}

static void report_event(void *context, const ls_event *event) {
    const request_context *request = context;
    ls_report report = {.kind = LS_REPORT_EVENT, .id = request->id, .event = *event};
    const char *problem = event->constraint_error ? event->constraint_error : "";
    const ls_span parts[] = {{(const char *)&report, sizeof report},
                             {(const char *)event->top, event->top_count * sizeof *event->top},
                             {problem, strlen(problem) + 1}};
    ls_channel_write(request->to_router, parts, LS_COUNT(parts));
}

static void report_status(leader *self) {
    const ls_scheduler *scheduler = self->engine->scheduler;
    ls_report report = {.kind = LS_REPORT_STATUS,
                        .commands_done = self->commands_done,
                        .status = {.counters = ls_scheduler_counters(scheduler),
                                   .has_backlog = ls_scheduler_has_backlog(scheduler)}};
    ls_channel_write(&self->engine->to_router, &(ls_span){(const char *)&report, sizeof report}, 1);
}

/* Ends a request whose grammar could not be read. */
static void refuse_grammar(leader *self, request_context *context, ls_error *error) {
    ls_error_set(error, "replica %d cannot use the grammar: %s",
                 ls_group_self(self->engine->group)->replica, error->message);
    report_event(context, &(ls_event){.token = LS_NO_TOKEN,
                                      .constraint_error = error->message,
                                      .state = LS_BROKEN,
                                      .last = true});
}

/* The request runs without text, which rank 0 makes. So stop strings are found there. */
static void submit(leader *self, const ls_command *command) {
    request_context *context = &self->contexts[command->id.index];
    *context = (request_context){.to_router = &self->engine->to_router, .id = command->id};
    ls_span grammar;
    ls_request request = ls_read_submission(command, &grammar);
    request.on_event = report_event;
    request.context = context;
    ls_error error;
    if (grammar.bytes > 0)
        request.grammar = ls_receive_grammar(&self->grammars, grammar, &error);
    if (grammar.bytes > 0 && !request.grammar)
        refuse_grammar(self, context, &error);
    else
        ls_add_request(self->engine, &request, ls_event_stream_create(&request));
    free((void *)request.bad_words);
}

static void carry_out(leader *self, const ls_command *command) {
    const request_context *context = &self->contexts[command->id.index];
    if (command->kind == LS_COMMAND_SUBMIT)
        submit(self, command);
    else if (command->kind == LS_COMMAND_CANCEL)
        ls_cancel_requests(self->engine, context);
    else if (command->kind == LS_COMMAND_FINISH_CHOICE)
        ls_finish_choice(self->engine, context, command->choice);
    else
        self->stopped = true;
    self->commands_done++;
}

/* Sends all reports, and carries out the commands that have arrived. It waits only if the router's
 * caller is so slow to take events that the socket is full, or if there is nothing to do. */
static void talk_to_router(leader *self) {
    ls_channel *channel = &self->engine->to_router;
    int64_t commands_before = self->commands_done;
    bool is_idle = false;
    do {
        bool must_wait = is_idle || ls_channel_has_unsent(channel);
        ls_channels_transfer(channel, 1, must_wait ? LS_WAIT_FOR_EVER : 0);
        for (const ls_command *command; (command = ls_channel_read(channel));)
            carry_out(self, command);
        if (!channel->is_open && !self->stopped)
            ls_end_job_for_lost_leader(self->engine, ls_group_self(self->engine->group)->replica);
        is_idle = self->engine->request_count == 0 && self->commands_done == commands_before;
    } while (!self->stopped && (is_idle || ls_channel_has_unsent(channel)));
}

bool ls_lead_replica(ls_engine *engine, ls_error *error) {
    leader self = {.engine = engine,
                   .contexts = ls_alloc(engine->plan.limits.slots, sizeof *self.contexts),
                   .grammars.model_folder = engine->location.folder};
    bool ok = true;
    for (talk_to_router(&self); !self.stopped; talk_to_router(&self)) {
        ok = engine->request_count == 0 || ls_run_step(engine, error);
        if (!ok)
            break;
        report_status(&self);
    }
    ls_drop_requests(engine);
    ls_grammar_cache_free(&self.grammars);
    free(self.contexts);
    if (ok) /* this tells the router that the replica has stopped */
        ls_channel_free(&engine->to_router);
    return ok;
}
