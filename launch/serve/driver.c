/* Steps the engine. Between two steps it takes new requests, drops those whose clients have left,
 * and sends the desk all that the step has produced at once. */
#include "launch/serve/server.h"

#include "launch/job.h"

typedef struct driver driver;
typedef struct run run;

/* The context of one prompt's request. */
typedef struct {
    run *of;
    int prompt;
} part;

struct run {
    driver *driver;
    exchange *about;
    int unfinished; /* prompts */
    LIST_ENTRY(run) link;
    part parts[];
};

struct driver {
    ls_engine *engine;
    LIST_HEAD(, run) runs;
    letters outgoing;
};

static void on_event(void *context, const ls_event *event) {
    const part *from = context;
    size_t top_bytes = event->top_count * sizeof(ls_candidate);
    letter *news = add_letter(&from->of->driver->outgoing, EVENT, from->of->about,
                              top_bytes + event->text_bytes);
    for (int i = 0; i < event->top_count; i++)
        news->enclosed[i] = event->top[i];
    news->prompt = from->prompt;
    news->event = *event;
    news->event.top = news->enclosed;
    news->event.text = memcpy((char *)news->enclosed + top_bytes, event->text, event->text_bytes);
    from->of->unfinished -= event->last;
}

static void end_run(run *ended) {
    driver *self = ended->driver;
    for (int i = 0; ended->unfinished > 0 && i < ended->about->request.prompt_count; i++)
        ls_engine_cancel(self->engine, &ended->parts[i]);
    add_letter(&self->outgoing, DONE, ended->about, 0);
    LIST_REMOVE(ended, link);
    free(ended);
}

/* A clerk has checked the request, so only the queue can refuse it: for now, or if it had room for
 * none but this request, for ever. */
static void start_run(driver *self, exchange *about) {
    int count = about->request.prompt_count;
    bool alone = ls_engine_counters(self->engine).waiting == 0;
    run *started = ls_alloc(1, sizeof *started + count * sizeof(part));
    *started = (run){.driver = self, .about = about, .unfinished = count};
    LIST_INSERT_HEAD(&self->runs, started, link);
    for (int i = 0; i < count && !about->status; i++) {
        started->parts[i] = (part){started, i};
        ls_request request = request_of(&about->request, i, on_event, &started->parts[i]);
        if (!ls_engine_submit(self->engine, &request, &about->problem))
            about->status = alone ? HTTP_BADREQUEST : HTTP_TOO_MANY;
    }
    if (about->status == HTTP_BADREQUEST)
        ls_error_set(&about->problem, "%d prompts are more than --max-queue lets wait", count);
    if (about->status)
        end_run(started);
    else
        add_letter(&self->outgoing, ACCEPTED, about, 0);
}

/* The counters go first, so that whoever has an answer finds it counted. */
static void report(driver *self, mailbox *desk) {
    for (run *each = LIST_FIRST(&self->runs), *next; each; each = next) {
        next = LIST_NEXT(each, link);
        if (each->unfinished == 0 || each->about->abandoned)
            end_run(each);
    }
    letters all = STAILQ_HEAD_INITIALIZER(all);
    add_letter(&all, COUNTERS, NULL, 0)->counters = ls_engine_counters(self->engine);
    STAILQ_CONCAT(&all, &self->outgoing);
    post_all(desk, &all);
}

void drive(server *self, ls_engine *engine) {
    driver state = {.engine = engine, .outgoing = STAILQ_HEAD_INITIALIZER(state.outgoing)};
    for (bool stopped = false; !stopped;) {
        letters arrived = STAILQ_HEAD_INITIALIZER(arrived);
        take_all(&self->to_driver, &arrived, LIST_EMPTY(&state.runs));
        for (letter *next; (next = take_first(&arrived)); free(next))
            if (next->kind == RUN)
                start_run(&state, next->about);
            else
                stopped = true;
        if (!STAILQ_EMPTY(&state.outgoing))
            report(&state, &self->to_desk);
        if (LIST_EMPTY(&state.runs))
            continue;
        step_or_abort(self->group, engine);
        report(&state, &self->to_desk);
    }
}
