/* Tracks the HTTP server's connections, and enforces the limits on their number, their memory and
 * their time. libevent's HTTP server, evhttp, has few hooks, so much of this watches its buffers
 * from outside.
 *
 * A connection is "admitted" once it has sent a valid key or, if the server needs none, a request
 * with a body. Only admitted connections may send bodies, and only they count towards the limit on
 * connections. The others share the places that are left plus SPARE_CONNECTIONS, and the oldest of
 * them is shed to make room for a new one. So they can lock out neither clients nor /health.
 *
 * A rejected connection gets an error, and "lingers": it stays open briefly so that the client can
 * read the error. Work that cannot be done inside evhttp's callbacks is "deferred" to run_deferred,
 * on the same thread. */
#include "launch/serve/connection.h"

#include <errno.h>
#include <event2/event.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/host.h"
#include "base/numbers.h"
#include "launch/serve/request_log.h"

enum {
    /* All bodies in memory together may take this many times the largest body's size. */
    MAX_HELD_BODIES = 32,
    SPARE_CONNECTIONS = 256,
    OTHER_FILES = 256, /* file descriptors kept for the rest of the process */
    SWEEP_MICROSECONDS = 250000,
    LINGER_S = 2,     /* how long a rejected connection stays open */
    KEEP_ALIVE_S = 5, /* how long a stream may be silent */
};

/* Enters a state and restarts the timeout. It also updates the server's count of active requests,
 * and takes the bytes that the connection has received out of the server's memory total. */
static void set_state(http_connection *connection, connection_state state) {
    http_server *server = connection->server;
    if (connection->state == RESPONDING)
        server->counts.active_requests--;
    if (state == RESPONDING)
        server->counts.active_requests++;
    server->request_bytes_in_memory -= connection->received_bytes;
    connection->received_bytes = 0;
    connection->state = state;
    connection->timeout_start_s = ls_seconds();
}

/* Marks the connection as rejected. run_deferred then sends the error. */
static void reject_connection(http_connection *connection, int status, const char *reason) {
    set_state(connection, REJECTED);
    connection->reject_status = status;
    connection->reject_reason = reason;
    event_active(connection->deferred_event, 0, 0);
}

/* evhttp calls this when a connection closes. It tells the handler of an unfinished request, and
 * frees the connection's state. */
static void on_close(struct evhttp_connection *evhttp, void *context) {
    (void)evhttp;
    http_connection *connection = context;
    if (connection->request)
        log_request(connection, HTTP_CLIENT_CLOSED);
    /* If evhttp has seen the client go, it has detached the request, and leaves it to us to free.
     * Otherwise it frees the request itself. */
    if (connection->request && !evhttp_request_get_connection(connection->request))
        evhttp_request_free(connection->request);
    if (connection->request && connection->on_disconnect)
        connection->on_disconnect(connection->context);
    set_state(connection, REJECTED); /* to take it out of the server's totals */
    http_server *server = connection->server;
    server->counts.connections--;
    if (connection->is_admitted)
        server->admitted_count--;
    else
        TAILQ_REMOVE(&server->unadmitted, connection, unadmitted_link);
    LIST_REMOVE(connection, link);
    event_free(connection->deferred_event);
    free(connection);
}

/* Admits a connection, or rejects it if there are too many. */
static void admit_connection(http_connection *connection) {
    http_server *server = connection->server;
    if (server->admitted_count == server->settings.max_connections) {
        reject_connection(connection, HTTP_TOO_MANY,
                          "there are too many connections; try again later");
        return;
    }
    TAILQ_REMOVE(&server->unadmitted, connection, unadmitted_link);
    server->admitted_count++;
    connection->is_admitted = true;
}

/* Reads the headers that have arrived. Once they are complete, it rejects a request that has a body
 * but not the key that it needs, or else admits the connection if it qualifies. A request without a
 * body reaches the handler at once, which checks its key. */
static void receive_headers(http_connection *connection) {
    const http_settings *settings = &connection->server->settings;
    header_summary *headers = &connection->headers;
    if (connection->state == IDLE) { /* the request's timeout starts now */
        set_state(connection, RECEIVING);
        *headers = start_headers();
        connection->tokens = (token_counts){0};
    }
    scan_headers(settings, bufferevent_get_input(connection->io), headers);
    if (headers->lines > MAX_HEADER_LINES) {
        reject_connection(connection, HTTP_BADREQUEST, "the request has too many headers");
        return;
    }
    if (!headers->is_complete)
        return;
    bool has_valid_key = headers->has_valid_bearer || headers->has_valid_api_key;
    if (headers->has_body && settings->is_valid_key && !has_valid_key)
        reject_connection(connection, HTTP_UNAUTHORIZED, INVALID_KEY_MESSAGE);
    else if (!connection->is_admitted && (has_valid_key || headers->has_body))
        admit_connection(connection);
}

/* Counts a body's bytes as they arrive. It rejects a large body if all bodies in memory together
 * exceed MAX_HELD_BODIES times the largest that is allowed, or if memory is running out. */
static void receive_body(http_connection *connection, size_t bytes) {
    http_server *server = connection->server;
    connection->received_bytes += bytes;
    server->request_bytes_in_memory += bytes;
    if (connection->received_bytes <= SMALL_MESSAGE_BYTES)
        return;
    bool is_check_due = connection->received_bytes % SMALL_MESSAGE_BYTES < bytes; /* every 64 KiB */
    if (server->request_bytes_in_memory / MAX_HELD_BODIES > server->settings.max_body_bytes)
        reject_connection(connection, HTTP_TOO_MANY,
                          "too many large requests are being received; try again later");
    else if (is_check_due && !can_allocate(SMALL_MESSAGE_BYTES))
        reject_connection(connection, HTTP_SERVUNAVAIL, OUT_OF_MEMORY_MESSAGE);
}

/* Sees new input before evhttp does. */
static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *context) {
    (void)input;
    http_connection *connection = context;
    if (change->n_added == 0 || connection->state == RESPONDING || connection->state == REJECTED)
        return;
    if (connection->state == RECEIVING && connection->headers.is_complete)
        receive_body(connection, change->n_added);
    else
        receive_headers(connection);
}

/* Watches the output buffer. While responding, this restarts the timeout when the client makes
 * progress. While receiving, any output but "100 Continue" is evhttp refusing bad HTTP or a large
 * body by itself, in HTML. It has no hook for that, so its status line is read here, and a JSON
 * error is sent instead. */
static void on_output(struct evbuffer *output, const struct evbuffer_cb_info *change,
                      void *context) {
    http_connection *connection = context;
    if (connection->state == RESPONDING && (change->n_deleted > 0 || change->orig_size == 0))
        connection->timeout_start_s = ls_seconds();
    if (connection->state != RECEIVING || change->n_added == 0)
        return;
    struct evbuffer_iovec line;
    evbuffer_peek(output, -1, NULL, &line, 1);
    if (memmem(line.iov_base, line.iov_len, " 413 ", 5))
        reject_connection(connection, HTTP_ENTITYTOOLARGE, connection->server->too_large_message);
    else if (!memmem(line.iov_base, line.iov_len, " 100 ", 5))
        reject_connection(connection, HTTP_BADREQUEST,
                          "the request is not valid HTTP/1.1, or its headers exceed 64 KiB");
}

static void discard_input(struct bufferevent *io, void *unused) {
    (void)unused;
    evbuffer_drain(bufferevent_get_input(io), SIZE_MAX);
}

/* Closes a lingering connection once the client has closed it, or its socket has failed. */
static void on_linger_end(struct bufferevent *io, short what, void *context) {
    (void)io, (void)what;
    evhttp_connection_free(((http_connection *)context)->evhttp);
}

/* Hooks into a new connection, and sheds the oldest unadmitted one if there are too many. evhttp
 * does not announce its connection object, but makes that object the argument of the bufferevent's
 * callbacks. */
static void register_connection(http_connection *connection) {
    http_server *server = connection->server;
    bufferevent_getcb(connection->io, NULL, NULL, NULL, (void **)&connection->evhttp);
    evhttp_connection_set_closecb(connection->evhttp, on_close, connection);
    evbuffer_add_cb(bufferevent_get_input(connection->io), on_input, connection);
    evbuffer_add_cb(bufferevent_get_output(connection->io), on_output, connection);
    LIST_INSERT_HEAD(&server->connections, connection, link);
    TAILQ_INSERT_TAIL(&server->unadmitted, connection, unadmitted_link);
    int fd = bufferevent_getfd(connection->io);
    server->by_socket = (http_connection **)ls_reserve(
        (void *)server->by_socket, &server->by_socket_capacity, fd + 1, sizeof(http_connection *));
    server->by_socket[fd] = connection;
    if (++server->counts.connections > server->settings.max_connections + SPARE_CONNECTIONS)
        evhttp_connection_free(TAILQ_FIRST(&server->unadmitted)->evhttp);
    if (server->counts.connections == 1)
        event_add(server->sweep_timer, &(struct timeval){0, SWEEP_MICROSECONDS});
}

/* Runs once to register a new connection, and once more if the connection is rejected. */
static void run_deferred(evutil_socket_t fd_unused, short what, void *context) {
    (void)fd_unused, (void)what;
    http_connection *connection = context;
    if (!connection->evhttp) {
        register_connection(connection);
        return;
    }
    send_rejection(connection);
    /* Linger, and discard the input: closing while the client is still sending would reset the
     * connection, and the client would lose the error. */
    bufferevent_setcb(connection->io, discard_input, NULL, on_linger_end, connection);
    bufferevent_disable(connection->io, EV_WRITE);
    bufferevent_enable(connection->io, EV_READ);
    discard_input(connection->io, NULL);
}

/* evhttp calls this for the bufferevent of each accepted socket. The deferred registration runs
 * before the socket is first polled. */
static struct bufferevent *create_connection(struct event_base *events, void *server) {
    http_connection *connection = ls_alloc(1, sizeof *connection);
    *connection =
        (http_connection){.server = server,
                          .io = bufferevent_socket_new(events, -1, BEV_OPT_CLOSE_ON_FREE),
                          .deferred_event = event_new(events, -1, 0, run_deferred, connection),
                          .timeout_start_s = ls_seconds()};
    event_active(connection->deferred_event, 0, 0);
    return connection->io;
}

/* Makes a kept-alive connection ready for its next request, and lifts the limit on its buffered
 * input. */
static void on_response_sent(struct evhttp_request *request, void *context) {
    (void)request;
    http_connection *connection = context;
    bufferevent_setwatermark(connection->io, EV_READ, 0, 0);
    set_state(connection, IDLE);
    if (evbuffer_get_length(bufferevent_get_input(connection->io)) > 0) /* a pipelined request */
        receive_headers(connection);
}

/* Finds the connection of a request that has arrived in full, and calls the server's handler. */
static void on_request(struct evhttp_request *request, void *context) {
    http_server *server = context;
    struct bufferevent *io =
        evhttp_connection_get_bufferevent(evhttp_request_get_connection(request));
    http_connection *connection = server->by_socket[bufferevent_getfd(io)];
    if (connection->state == REJECTED)
        return;
    if (!connection->is_admitted) { /* it is not idle, so it is now the last to be shed */
        TAILQ_REMOVE(&server->unadmitted, connection, unadmitted_link);
        TAILQ_INSERT_TAIL(&server->unadmitted, connection, unadmitted_link);
    }
    set_state(connection, RESPONDING);
    connection->request = request;
    connection->is_streaming = false;
    connection->on_disconnect = NULL;
    /* Limit the input that is buffered while the response is under way. */
    bufferevent_setwatermark(connection->io, EV_READ, 0, SMALL_MESSAGE_BYTES);
    evhttp_request_set_on_complete_cb(request, on_response_sent, connection);
    server->settings.on_request(server->settings.context, connection);
}

/* Polls the socket for a hang-up. evhttp does not read while a response is being prepared, so it
 * would not notice one. */
static bool has_disconnected(const http_connection *connection) {
    struct pollfd state = {.fd = bufferevent_getfd(connection->io), .events = POLLRDHUP};
    return poll(&state, 1, 0) > 0;
}

/* Closes a connection that has timed out or whose client has gone, or keeps its stream alive.
 * `waited_s` is the time since it entered its state or, while responding, last made progress. */
static void check_connection(http_connection *connection, double waited_s) {
    bool timed_out = waited_s > connection->server->settings.timeout_s;
    bool should_close = false;
    bool has_unsent_output = evbuffer_get_length(bufferevent_get_output(connection->io)) > 0;
    if (connection->state == IDLE || connection->state == RECEIVING)
        should_close = timed_out;
    else if (connection->state == RESPONDING)
        should_close = (timed_out && has_unsent_output) ||
                       (connection->request && has_disconnected(connection));
    else
        should_close = waited_s > LINGER_S;
    if (should_close)
        evhttp_connection_free(connection->evhttp);
    else if (connection->request && connection->is_streaming && !has_unsent_output &&
             waited_s > KEEP_ALIVE_S)
        send_keep_alive(connection);
}

/* A timer's callback, which checks every connection. The timer stops when none is left. */
static void sweep_connections(evutil_socket_t fd_unused, short what, void *context) {
    (void)fd_unused, (void)what;
    http_server *server = context;
    double now_s = ls_seconds();
    for (http_connection *connection = LIST_FIRST(&server->connections), *next; connection;
         connection = next) {
        next = LIST_NEXT(connection, link);
        check_connection(connection, now_s - connection->timeout_start_s);
    }
    server->settings.on_tick(server->settings.context);
    if (server->counts.connections == 0)
        event_del(server->sweep_timer);
}

/* Raises the limit on open files to fit `connections`, as far as the hard limit allows. Returns how
 * many connections fit then, which is at least one. */
static int raise_file_limit(int connections) {
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    rlim_t reserved_files = SPARE_CONNECTIONS + OTHER_FILES;
    /* evhttp accepts a whole backlog before any connection can be shed. */
    rlim_t wanted = connections + reserved_files + SOMAXCONN;
    files.rlim_cur = LS_MAX(files.rlim_cur, LS_MIN(files.rlim_max, wanted));
    setrlimit(RLIMIT_NOFILE, &files);
    return (int)LS_MIN((rlim_t)connections,
                       LS_MAX(files.rlim_cur, reserved_files + 1) - reserved_files);
}

http_server *http_open(struct event_base *events, int socket_fd, const http_settings *settings,
                       ls_error *error) {
    if (listen(socket_fd, SOMAXCONN) != 0) {
        ls_error_set(error, "cannot listen: %s", strerror(errno));
        close(socket_fd);
        return NULL;
    }
    http_server *server = ls_alloc(1, sizeof *server);
    *server =
        (http_server){.settings = *settings,
                      .http = evhttp_new(events),
                      .sweep_timer = event_new(events, -1, EV_PERSIST, sweep_connections, server)};
    TAILQ_INIT(&server->unadmitted);
    server->settings.max_connections = raise_file_limit(settings->max_connections);
    snprintf(server->too_large_message, sizeof server->too_large_message,
             "the request body exceeds the server's --max-body of %s",
             ls_size(settings->max_body_bytes).text);
    evhttp_set_max_headers_size(server->http, MAX_HEADER_BYTES);
    evhttp_set_max_body_size(server->http, (ev_ssize_t)settings->max_body_bytes);
    evhttp_set_allowed_methods(server->http, UINT16_MAX); /* all: the handler refuses them */
    evhttp_set_bevcb(server->http, create_connection, server);
    evhttp_set_gencb(server->http, on_request, server);
    evhttp_accept_socket(server->http, socket_fd);
    return server;
}

void http_close(http_server *server) {
    if (!server)
        return;
    evhttp_free(server->http);
    event_free(server->sweep_timer);
    free((void *)server->by_socket);
    free(server);
}

const http_counts *http_get_counts(const http_server *server) {
    return &server->counts;
}

struct evhttp_request *http_request(const http_connection *connection) {
    return connection->request;
}

void http_set_endpoint(http_connection *connection, const endpoint *target) {
    connection->headers.endpoint = target;
}

bool http_has_allowed_origin(const http_connection *connection) {
    return connection->headers.allowed_origin;
}

void http_set_token_counts(http_connection *connection, token_counts counts) {
    connection->tokens = counts;
}

struct evbuffer *http_take_body(http_connection *connection) {
    struct evbuffer *body = evbuffer_new();
    evbuffer_add_buffer(body, evhttp_request_get_input_buffer(connection->request));
    connection->server->request_bytes_in_memory += evbuffer_get_length(body);
    return body;
}

void http_free_body(http_server *server, struct evbuffer *body) {
    server->request_bytes_in_memory -= evbuffer_get_length(body);
    evbuffer_free(body);
}

void http_on_disconnect(http_connection *connection, void (*on_disconnect)(void *context),
                        void *context) {
    connection->on_disconnect = on_disconnect;
    connection->context = context;
}
