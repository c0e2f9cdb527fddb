/* The event loop: the thread that handles HTTP. It hands each request to a worker thread, which
 * parses it and passes it to the engine's thread. Either of them "hands it back" when it has
 * finished with it, and only then may the event loop free it. The loop turns the engine's events
 * (one for each token) into responses and metrics.
 *
 * A request is "abandoned" once its client has gone. To "drain" is to refuse new requests, and exit
 * when the open ones have finished. */
#include "launch/serve/server.h"

#include <event2/thread.h>
#include <signal.h>
#include <unistd.h>

#include "base/numbers.h"
#include "launch/job.h"

enum {
    RESPONSE_BYTES_PER_ENTRY = 64,    /* an estimate, for each token and each top logprob */
    MAX_DISPATCH_MICROSECONDS = 5000, /* of callbacks, before the sockets are polled again */
    DRAIN_POLL_MICROSECONDS = 20000,
    FAULT_GRACE_MICROSECONDS = 300000
};

/* Returns the queue of the worker pool that handles a body or a response of this size. */
static message_queue *worker_queue_for(server *self, size_t bytes) {
    return &self->worker_queues[bytes < LARGE_POOL_MIN_BYTES ? SMALL_POOL : LARGE_POOL];
}

/* Marks a request as abandoned. Another thread may be using it, so it is freed only once it has
 * been handed back. */
static void on_disconnect(void *context) {
    request_state *request = context;
    request->connection = NULL;
    request->abandoned = true;
    request->server->metrics.abandoned++;
}

void begin_request(server *self, http_connection *connection, endpoint target, int key_index) {
    request_state *request = ls_alloc(1, sizeof *request);
    *request = (request_state){.server = self,
                               .endpoint = target,
                               .key_index = key_index,
                               .body = http_take_body(connection),
                               .connection = connection,
                               .arrival_s = ls_seconds()};
    http_on_disconnect(connection, on_disconnect, request);
    self->open_requests++;
    send_message(worker_queue_for(self, evbuffer_get_length(request->body)), PARSE_BODY, request);
}

static void free_body(request_state *request) {
    if (request->body)
        http_free_body(request->server->http, request->body);
    request->body = NULL;
}

static void remove_from_flush_list(request_state *request) {
    if (request->needs_flush)
        LIST_REMOVE(request, flush_link);
    request->needs_flush = false;
}

static void free_request_state(request_state *request) {
    remove_from_flush_list(request);
    request->server->open_requests--;
    free_body(request);
    if (request->response_body)
        evbuffer_free(request->response_body);
    free_response(&request->response);
    free_request(&request->parsed);
    free(request->last_token_s);
    free(request);
}

/* Runs when the engine has queued a request: frees its HTTP body, sets up its response, and starts
 * the stream if it asked for one. */
static void on_request_accepted(server *self, request_state *request) {
    free_body(request);
    request->response = start_response(&request->parsed, self->reader.tokenizer, self->model_name);
    request->last_token_s = ls_alloc(request->response.result.choice_count, sizeof(double));
    self->metrics.prompt_tokens += request->response.result.prompt_tokens;
    if (request->connection && request->parsed.streams)
        http_start_stream(request->connection);
}

/* Records an event. For a generated token, it also schedules a stream's flush, and measures the
 * time to first token or the inter-token latency. */
static void on_engine_event(server *self, const thread_message *message) {
    request_state *request = message->request;
    const ls_event *event = &message->event;
    record_event(&request->response.result, message->prompt, event);
    if (event->of_prompt || event->token < 0)
        return;
    if (request->parsed.streams && !request->needs_flush) {
        LIST_INSERT_HEAD(&self->streams_to_flush, request, flush_link);
        request->needs_flush = true;
    }
    int choice = message->prompt * request->parsed.settings.choices + event->choice;
    double now_s = ls_seconds(), previous_s = request->last_token_s[choice];
    if (previous_s > 0)
        histogram_observe(&self->metrics.inter_token_latency, now_s - previous_s);
    else
        histogram_observe(&self->metrics.time_to_first_token, now_s - request->arrival_s);
    request->last_token_s[choice] = now_s;
}

/* Sends one chunk for each choice that has unsent output. */
static void flush_stream(request_state *request) {
    for (int choice_index = 0; choice_index < request->response.result.choice_count;
         choice_index++) {
        json_t *chunk = next_chunk(&request->response, choice_index);
        if (chunk)
            http_send_event(request->connection, chunk);
    }
}

/* Responds to a request that a worker or the engine has finished with: sends its error, its whole
 * response or the end of its stream, and returns true. If the whole response has yet to be
 * serialised, it passes the request to a worker for that, and returns false. */
static bool try_to_respond(server *self, request_state *request) {
    const request_output *result = &request->response.result;
    http_connection *connection = request->connection;
    if (request->error_status) {
        http_send_error(connection, request->error_status, "%s", request->error.message);
    } else if (result->non_finite_logits) {
        http_send_error(connection, HTTP_INTERNAL, NON_FINITE_LOGITS_MESSAGE);
    } else if (request->response_body) {
        http_respond(connection, "application/json", request->response_body);
        request->response_body = NULL;
    } else if (request->parsed.streams) {
        flush_stream(request);
        if (request->parsed.include_usage)
            http_send_event(request->connection, usage_chunk(&request->response));
        http_end_stream(request->connection);
    } else {
        size_t logprob_entries = (size_t)(result->prompt_tokens + result->completion_tokens) *
                                 (1 + request->parsed.settings.top_logprobs);
        send_message(worker_queue_for(self, logprob_entries * RESPONSE_BYTES_PER_ENTRY),
                     BUILD_RESPONSE, request);
        return false;
    }
    return true;
}

/* Responds to a request that has been handed back, if its client is still there, records its
 * latency and frees it. If a worker must serialise the response first, this runs again
 * afterwards. */
static void on_request_handed_back(server *self, request_state *request) {
    if (request->connection && !try_to_respond(self, request))
        return;
    bool ran_in_engine = request->last_token_s != NULL; /* allocated once the engine accepts it */
    bool failed = request->error_status || request->response.result.non_finite_logits;
    if (request->connection && ran_in_engine && !failed)
        histogram_observe(&self->metrics.request_latency, ls_seconds() - request->arrival_s);
    free_request_state(request);
}

/* Sends a 500 to every open request, because a fault is about to end the process. */
static void on_fatal_error(server *self) {
    self->draining = true;
    http_fail_all(self->http, HTTP_INTERNAL, self->fault.message);
}

/* Handles all queued messages, and only then flushes the streams, skipping those whose clients are
 * behind. So the busier the server or the slower the client, the more tokens share a chunk. */
static void handle_messages(evutil_socket_t fd_unused, short what, void *context) {
    (void)fd_unused, (void)what;
    server *self = context;
    message_list arrived = STAILQ_HEAD_INITIALIZER(arrived);
    receive_messages(&self->event_loop_queue, &arrived, /*wait=*/false);
    for (thread_message *message; (message = pop_message(&arrived)); free(message)) {
        if (message->kind == ENGINE_EVENT)
            on_engine_event(self, message);
        else if (message->kind == REQUEST_ACCEPTED)
            on_request_accepted(self, message->request);
        else if (message->kind == REQUEST_HANDED_BACK)
            on_request_handed_back(self, message->request);
        else if (message->kind == FATAL_ERROR)
            on_fatal_error(self);
        else /* ENGINE_COUNTERS */
            self->metrics.engine = message->counters;
    }
    for (request_state *request; (request = LIST_FIRST(&self->streams_to_flush));) {
        remove_from_flush_list(request);
        if (request->connection && !http_is_congested(request->connection))
            flush_stream(request);
    }
}

static void exit_if_drained(evutil_socket_t fd_unused, short what, void *context) {
    (void)fd_unused, (void)what;
    server *self = context;
    if (self->open_requests == 0 && http_get_counts(self->http)->active_requests == 0)
        event_base_loopexit(self->events, NULL);
}

/* Starts to drain: new requests are refused, and the loop ends when the open ones have finished. */
static void on_signal(evutil_socket_t number, short what, void *context) {
    (void)what;
    server *self = context;
    if (number == SIGINT)
        signal(SIGINT, SIG_DFL); /* a second Ctrl-C ends the process at once */
    if (self->draining)
        return;
    self->draining = true;
    fprintf(stderr, "Draining %d requests\n", self->open_requests);
    event_add(self->drain_timer, &(struct timeval){0, DRAIN_POLL_MICROSECONDS});
}

void open_event_loop(server *self) {
    static const int signals[DRAIN_SIGNALS] = {SIGTERM, SIGUSR1, SIGINT};
    evthread_use_pthreads();
    /* A steady flow of messages must not keep the loop from polling its sockets. */
    struct event_config *config = event_config_new();
    struct timeval max_dispatch = {0, MAX_DISPATCH_MICROSECONDS};
    event_config_set_max_dispatch_interval(config, &max_dispatch, -1, 0);
    self->events = event_base_new_with_config(config);
    event_config_free(config);
    init_queue(&self->event_loop_queue, event_new(self->events, -1, 0, handle_messages, self));
    self->drain_timer = event_new(self->events, -1, EV_PERSIST, exit_if_drained, self);
    for (int i = 0; i < DRAIN_SIGNALS; i++) {
        self->signals[i] = evsignal_new(self->events, signals[i], on_signal, self);
        event_add(self->signals[i], NULL);
    }
}

/* Called on any thread just before a fault, such as a lost rank, ends the process. It gives the
 * event loop a fixed time to tell the clients, so that one that does not read cannot delay the
 * exit. */
static void announce_fault(void *context, const ls_error *fault) {
    server *self = context;
    self->fault = *fault;
    send_message(&self->event_loop_queue, FATAL_ERROR, NULL);
    usleep(FAULT_GRACE_MICROSECONDS);
}

/* The thread's main function. It runs the loop until the server has drained, and then stops the
 * engine's thread. */
static void *run_event_loop(void *context) {
    server *self = context;
    set_fault_handler(announce_fault, self);
    event_base_dispatch(self->events);
    set_fault_handler(NULL, NULL);
    send_message(&self->engine_queue, STOP_THREAD, NULL);
    return NULL;
}

bool start_event_loop(server *self, ls_error *error) {
    const options *given = self->given;
    http_settings settings = {.max_body_bytes = given->max_body_bytes,
                              .max_connections = given->max_connections,
                              .timeout_s = given->client_timeout_s,
                              .on_request = route_request,
                              .context = self};
    self->http = http_open(self->events, self->listener.socket_fd, &settings, error);
    self->listener.socket_fd = -1; /* http_open has taken it over */
    if (!self->http)
        return false;
    self->started = time(NULL);
    self->metrics.engine = ls_engine_counters(self->engine);
    self->event_loop_thread = ls_start_thread(run_event_loop, self);
    return true;
}

void close_event_loop(server *self) {
    if (self->http)
        pthread_join(self->event_loop_thread, NULL);
    http_close(self->http);
    event_free(self->event_loop_queue.wake_up);
    event_free(self->drain_timer);
    for (int i = 0; i < DRAIN_SIGNALS; i++)
        event_free(self->signals[i]);
    event_base_free(self->events);
}
