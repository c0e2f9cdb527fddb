/* The event loop: the thread that handles HTTP, the other threads' messages, and signals. To
 * "drain" is to refuse new requests, and exit when the open ones have finished. */
#include "launch/serve/server.h"

#include <event2/thread.h>
#include <signal.h>
#include <unistd.h>

#include "launch/job.h"

enum {
    MAX_DISPATCH_MICROSECONDS = 5000, /* of callbacks, before the sockets are polled again */
    DRAIN_POLL_MICROSECONDS = 20000,
    FAULT_GRACE_MICROSECONDS = 300000
};

/* Sends a 500 to every open request, because a fault is about to end the process. */
static void on_fatal_error(server *self) {
    self->draining = true;
    http_fail_all(self->http, HTTP_INTERNAL, self->fault.message);
}

/* Handles one message, and frees it. While a worker is serialising a request's output, the engine's
 * messages about that request wait, and afterwards go back to the front of `arrived`. */
static void handle_message(server *self, thread_message *message, message_list *arrived) {
    request_state *request = message->request;
    if (message->kind == OUTPUT_WRITTEN) {
        STAILQ_CONCAT(&request->postponed, arrived);
        STAILQ_CONCAT(arrived, &request->postponed);
    } else if (request && request->is_being_written) {
        STAILQ_INSERT_TAIL(&request->postponed, message, link);
        return;
    }
    if (request)
        handle_request_message(message);
    else if (message->kind == FATAL_ERROR)
        on_fatal_error(self);
    else /* ENGINE_COUNTERS */
        self->metrics.replicas[message->replica] = message->counters;
    free(message);
}

/* Handles all queued messages, and only then flushes the streams. So the busier the server or the
 * slower the client, the more tokens share a chunk. */
static void handle_messages(evutil_socket_t fd_unused, short what, void *context) {
    (void)fd_unused, (void)what;
    server *self = context;
    message_list arrived = STAILQ_HEAD_INITIALIZER(arrived);
    receive_messages(&self->event_loop_queue, &arrived, /*wait=*/false);
    for (thread_message *message; (message = pop_message(&arrived));)
        handle_message(self, message, &arrived);
    flush_streams(self);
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

static bool is_valid_key(void *context, ls_span key) {
    return find_key(&((server *)context)->listener, key) >= 0;
}

/* Without trimming, each thread's heap would stay at its peak size. It takes too long for the event
 * loop after a large request, so a worker does it. */
static void ask_to_trim_heap(void *context) {
    send_message(&((server *)context)->worker_queues[SMALL_POOL], TRIM_HEAP, NULL);
}

bool start_event_loop(server *self, ls_error *error) {
    const options *given = self->given;
    http_settings settings = {.max_body_bytes = given->max_body_bytes,
                              .max_connections = given->max_connections,
                              .timeout_s = given->client_timeout_s,
                              .is_valid_key = self->listener.key_count > 0 ? is_valid_key : NULL,
                              .cors_origins = given->cors_origins.values,
                              .cors_origin_count = given->cors_origins.count,
                              .logs_requests = !given->no_request_log,
                              .on_tick = ask_to_trim_heap,
                              .on_request = route_request,
                              .context = self};
    self->http = http_open(self->events, self->listener.socket_fd, &settings, error);
    self->listener.socket_fd = -1; /* http_open has taken it over */
    if (!self->http)
        return false;
    self->started = time(NULL);
    start_metrics(&self->metrics, self->engine);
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
