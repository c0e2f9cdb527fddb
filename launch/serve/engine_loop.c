/* The engine loop: the thread that owns the engine. Between two steps it submits new requests,
 * cancels those whose clients have gone ("abandoned" ones), and sends everything that the step has
 * produced, in one batch, to the event loop, which is the thread that handles HTTP. An "event" is
 * the engine's report of one token. */
#include "launch/serve/server.h"

#include "launch/job.h"

typedef struct engine_loop engine_loop;
typedef struct active_request active_request;

/* Each prompt of an HTTP request is a request of its own to the engine, with this as its context.
 */
typedef struct {
    active_request *owner;
    int prompt;
} prompt_context;

/* An HTTP request that is waiting or running in the engine. */
struct active_request {
    engine_loop *loop;
    request_state *request;
    int unfinished_prompts;
    LIST_ENTRY(active_request) link;
    prompt_context prompts[];
};

struct engine_loop {
    ls_engine *engine;
    LIST_HEAD(, active_request) active;
    message_list outgoing; /* for the event loop, not sent yet */
};

/* Copies an event into a message, since what it points to lives only during this call. */
static void on_event(void *context, const ls_event *event) {
    const prompt_context *source = context;
    active_request *active = source->owner;
    size_t top_bytes = event->top_count * sizeof(ls_candidate);
    size_t error_bytes = event->constraint_error ? strlen(event->constraint_error) + 1 : 0;
    thread_message *message = append_message(&active->loop->outgoing, ENGINE_EVENT, active->request,
                                             top_bytes + event->text_bytes + error_bytes);
    for (int i = 0; i < event->top_count; i++)
        message->payload[i] = event->top[i];
    char *text = (char *)message->payload + top_bytes;
    memcpy(text, event->text, event->text_bytes);
    message->prompt = source->prompt;
    message->event = *event;
    message->event.top = message->payload;
    message->event.text = text;
    if (event->constraint_error)
        message->event.constraint_error =
            memcpy(text + event->text_bytes, event->constraint_error, error_bytes);
    if (event->last)
        active->unfinished_prompts--;
}

/* Cancels whatever is left of the request in the engine, and hands it back to the event loop. */
static void hand_back_request(active_request *active) {
    engine_loop *loop = active->loop;
    if (active->unfinished_prompts > 0)
        for (int i = 0; i < active->request->call.parsed.prompt_count; i++)
            ls_engine_cancel(loop->engine, &active->prompts[i]);
    append_message(&loop->outgoing, REQUEST_HANDED_BACK, active->request, 0);
    LIST_REMOVE(active, link);
    free(active);
}

/* Submits all of a request's prompts, or none. A worker has validated the request, so only a lack
 * of memory or a full queue can refuse it. A full queue is a 429, unless the queue was empty: the
 * request then has more prompts than the queue can ever hold, which is a 400. */
static void submit_request(engine_loop *loop, request_state *request) {
    if (!check_memory(&request->call, estimate_engine_bytes(&request->call.parsed))) {
        append_message(&loop->outgoing, REQUEST_HANDED_BACK, request, 0);
        return;
    }
    int count = request->call.parsed.prompt_count;
    bool queue_was_empty = ls_engine_counters(loop->engine).waiting == 0;
    active_request *active = ls_alloc(1, sizeof *active + count * sizeof(prompt_context));
    *active = (active_request){.loop = loop, .request = request, .unfinished_prompts = count};
    LIST_INSERT_HEAD(&loop->active, active, link);
    for (int i = 0; i < count && !request->call.error_status; i++) {
        active->prompts[i] = (prompt_context){.owner = active, .prompt = i};
        ls_request prompt_request =
            make_engine_request(&request->call.parsed, i, on_event, &active->prompts[i]);
        if (!ls_engine_submit(loop->engine, &prompt_request, &request->call.error))
            request->call.error_status = queue_was_empty ? HTTP_BADREQUEST : HTTP_TOO_MANY;
    }
    if (request->call.error_status == HTTP_BADREQUEST)
        ls_error_set(&request->call.error,
                     "the request's %d prompts do not fit in the queue; send fewer at a time, or "
                     "raise the server's --max-queue",
                     count);
    if (request->call.error_status)
        hand_back_request(active);
    else
        append_message(&loop->outgoing, REQUEST_ACCEPTED, request, 0);
}

/* Hands the finished and abandoned requests back to the event loop, and sends it all outgoing
 * messages. The engine's counters go first, so that a client that has its response also finds it
 * counted in /metrics. */
static void flush_outgoing(engine_loop *loop, message_queue *event_loop_queue) {
    for (active_request *active = LIST_FIRST(&loop->active), *next; active; active = next) {
        next = LIST_NEXT(active, link);
        if (active->unfinished_prompts == 0 || active->request->abandoned)
            hand_back_request(active);
    }
    message_list batch = STAILQ_HEAD_INITIALIZER(batch);
    for (int replica = 0; replica < ls_engine_summary(loop->engine)->replicas; replica++) {
        thread_message *message = append_message(&batch, ENGINE_COUNTERS, NULL, 0);
        message->replica = replica;
        message->counters = ls_engine_replica_counters(loop->engine, replica);
    }
    STAILQ_CONCAT(&batch, &loop->outgoing);
    send_messages(event_loop_queue, &batch);
}

void run_engine_loop(server *self, ls_engine *engine) {
    engine_loop loop = {.engine = engine, .outgoing = STAILQ_HEAD_INITIALIZER(loop.outgoing)};
    bool stopped = false;
    while (!stopped) {
        message_list arrived = STAILQ_HEAD_INITIALIZER(arrived);
        bool is_idle = LIST_EMPTY(&loop.active);
        receive_messages(&self->engine_queue, &arrived, /*wait=*/is_idle);
        for (thread_message *message; (message = pop_message(&arrived)); free(message)) {
            if (message->kind == SUBMIT_REQUEST)
                submit_request(&loop, message->request);
            else /* STOP_THREAD */
                stopped = true;
        }
        /* A step may be a long prefill, so report accepted and refused requests before it. */
        if (!STAILQ_EMPTY(&loop.outgoing))
            flush_outgoing(&loop, &self->event_loop_queue);
        if (LIST_EMPTY(&loop.active))
            continue;
        step_or_abort(self->group, engine);
        flush_outgoing(&loop, &self->event_loop_queue);
    }
}
