/* The worker threads. They do the work whose size a client chooses, which would stall the HTTP
 * event loop or the engine: parsing and tokenizing bodies, compiling grammars, and serialising
 * large output. server.h lists their pools. */
#include "launch/serve/server.h"

#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/numbers.h"

enum { LARGE_POOL_NICENESS = 10 };

/* Parses a body as JSON and reads it into the call, which has its `error_status` on a failure. */
static void read_body(api_call *call, struct evbuffer *buffer) {
    size_t bytes = evbuffer_get_length(buffer);
    const char *text = bytes > 0 ? (const char *)evbuffer_pullup(buffer, -1) : "";
    if (!text) {
        fail_call(call, HTTP_SERVUNAVAIL, OUT_OF_MEMORY_MESSAGE);
        return;
    }
    if (bytes > SMALL_MESSAGE_BYTES &&
        !check_memory(call, WORKING_MEMORY_MULTIPLE * bytes + PARSED_BODY_EXTRA_BYTES))
        return;
    call->body_bytes = bytes;
    json_t *body = parse_body((ls_span){text, bytes}, &call->error);
    if (body)
        read_call(call, body);
    else if (json_allocation_failed())
        fail_call(call, HTTP_SERVUNAVAIL, OUT_OF_MEMORY_MESSAGE);
    else
        call->error_status = HTTP_BADREQUEST;
    json_decref(body);
}

/* Passes a request on: to the compiling of its grammar or to the engine loop if it still has to
 * generate, and otherwise back to the event loop. */
static void pass_on(server *self, request_state *request) {
    api_call *call = &request->call;
    if (call->endpoint->generates && !request->abandoned && !call->error_status) {
        if (needs_grammar(&call->parsed.constraint))
            send_message(&self->worker_queues[GRAMMAR_POOL], COMPILE_GRAMMAR, request);
        else
            send_message(&self->engine_queue, SUBMIT_REQUEST, request);
        return;
    }
    /* The event loop has no use for what was parsed, and the tokens can be many. */
    free_request(&call->parsed);
    call->parsed = (parsed_request){0};
    send_message(&self->event_loop_queue, REQUEST_HANDED_BACK, request);
}

static void on_parse_body(server *self, request_state *request) {
    if (!request->abandoned)
        read_body(&request->call, request->body);
    pass_on(self, request);
}

static void on_compile_grammar(server *self, request_state *request) {
    if (!request->abandoned)
        compile_call_grammar(&request->call);
    pass_on(self, request);
}

static void on_write_output(server *self, request_state *request) {
    if (!request->abandoned)
        write_call_output(&request->call, request->is_finished);
    send_message(&self->event_loop_queue, OUTPUT_WRITTEN, request);
}

static void on_trim_heap(server *self) {
    trim_grammar_cache(self->reader.grammars);
    malloc_trim(0);
}

/* A worker's main function: handles its pool's messages until STOP_THREAD. */
static void *run_worker(void *context) {
    const worker *self = context;
    /* Large work gets a lower priority, since decoding on the CPU needs the same cores. */
    if (self->pool != SMALL_POOL)
        setpriority(PRIO_PROCESS, gettid(), getpriority(PRIO_PROCESS, 0) + LARGE_POOL_NICENESS);
    bool stopped = false;
    while (!stopped) {
        thread_message *message = receive_message(&self->server->worker_queues[self->pool]);
        if (message->kind == PARSE_BODY)
            on_parse_body(self->server, message->request);
        else if (message->kind == COMPILE_GRAMMAR)
            on_compile_grammar(self->server, message->request);
        else if (message->kind == WRITE_OUTPUT)
            on_write_output(self->server, message->request);
        else if (message->kind == TRIM_HEAP)
            on_trim_heap(self->server);
        else /* STOP_THREAD */
            stopped = true;
        free(message);
    }
    return NULL;
}

void start_workers(server *self) {
    for (int pool = 0; pool < WORKER_POOLS; pool++)
        init_queue(&self->worker_queues[pool], NULL);
    for (int i = 0; i < LS_COUNT(self->workers); i++) {
        self->workers[i] = (worker){.server = self, .pool = i % WORKER_POOLS};
        self->workers[i].thread = ls_start_thread(run_worker, &self->workers[i]);
    }
}

void stop_workers(server *self) {
    for (int i = 0; i < LS_COUNT(self->workers); i++)
        send_message(&self->worker_queues[self->workers[i].pool], STOP_THREAD, NULL);
    for (int i = 0; i < LS_COUNT(self->workers); i++)
        pthread_join(self->workers[i].thread, NULL);
}
