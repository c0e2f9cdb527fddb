#include "launch/serve/connection.h"

#include <errno.h>
#include <event2/event.h>
#include <malloc.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/host.h"
#include "base/numbers.h"

enum {
    MAX_HEADER_BYTES = 64 << 10,
    HELD_BODIES = 32,      /* of the largest size, that all clients together may have on the way */
    FREE_BYTES = 64 << 10, /* a request this small passes even then */
    MAX_LINGERING = 256,   /* connections past the limit, while they read their refusal */
    OTHER_FILES = 256,
    INSPECTION_MICROSECONDS = 250000,
    LINGER_S = 2,
    KEEP_ALIVE_S = 5,
};

static void enter(http_call *call, int stage) {
    http_server *server = call->server;
    server->counts.calls += (stage == ANSWERING) - (call->stage == ANSWERING);
    server->held_bytes -= call->received_bytes;
    call->received_bytes = 0;
    call->stage = stage;
    call->since_s = ls_seconds();
}

static void turn_away(http_call *call, int status, const char *reason) {
    enter(call, TURNED_AWAY);
    call->verdict = status;
    call->reason = reason;
    event_active(call->chore, 0, 0);
}

static void on_close(struct evhttp_connection *connection, void *context) {
    (void)connection;
    http_call *call = context;
    /* evhttp leaves a request to us if it saw the client go, and frees it otherwise. */
    if (call->request && !evhttp_request_get_connection(call->request))
        evhttp_request_free(call->request);
    if (call->request && call->on_leave)
        call->on_leave(call->context);
    enter(call, TURNED_AWAY);
    call->server->counts.connections--;
    LIST_REMOVE(call, link);
    event_free(call->chore);
    free(call);
}

static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *context) {
    (void)input;
    if (change->n_added == 0)
        return;
    http_call *call = context;
    http_server *server = call->server;
    if (call->stage != RECEIVING)
        return;
    call->received_bytes += change->n_added;
    server->held_bytes += change->n_added;
    if (server->held_bytes / HELD_BODIES > server->settings.max_body_bytes &&
        call->received_bytes > FREE_BYTES)
        turn_away(call, HTTP_TOO_MANY, "too many large requests are on their way; try again later");
}

/* evhttp refuses bad HTTP and large bodies by itself, in HTML, and has no hook for that. Its status
 * line is what tells us. */
static void on_output(struct evbuffer *output, const struct evbuffer_cb_info *change,
                      void *context) {
    http_call *call = context;
    if (call->stage == ANSWERING && (change->n_deleted > 0 || change->orig_size == 0))
        call->since_s = ls_seconds();
    if (call->stage != RECEIVING || change->n_added == 0)
        return;
    struct evbuffer_iovec line;
    evbuffer_peek(output, -1, NULL, &line, 1);
    if (memmem(line.iov_base, line.iov_len, " 413 ", 5))
        turn_away(call, HTTP_ENTITYTOOLARGE, call->server->too_large);
    else if (!memmem(line.iov_base, line.iov_len, " 100 ", 5))
        turn_away(call, HTTP_BADREQUEST, "this is not HTTP/1.1, or its headers are over 64 KiB");
}

static void discard(struct bufferevent *wire, void *unused) {
    (void)unused;
    evbuffer_drain(bufferevent_get_input(wire), SIZE_MAX);
}

static void on_linger_end(struct bufferevent *wire, short what, void *context) {
    (void)wire, (void)what;
    evhttp_connection_free(((http_call *)context)->connection);
}

/* evhttp tells of no new connection, but makes itself the argument of the wire's callbacks. */
static void adopt(http_call *call) {
    http_server *server = call->server;
    bufferevent_getcb(call->wire, NULL, NULL, NULL, (void **)&call->connection);
    evhttp_connection_set_closecb(call->connection, on_close, call);
    evbuffer_add_cb(bufferevent_get_input(call->wire), on_input, call);
    evbuffer_add_cb(bufferevent_get_output(call->wire), on_output, call);
    LIST_INSERT_HEAD(&server->connections, call, link);
    if (++server->counts.connections > server->settings.max_connections)
        turn_away(call, HTTP_TOO_MANY, "there are too many connections; try again later");
    if (server->counts.connections == 1)
        event_add(server->inspection, &(struct timeval){0, INSPECTION_MICROSECONDS});
}

static void do_chore(evutil_socket_t none, short what, void *context) {
    (void)none, (void)what;
    http_call *call = context;
    const http_server *server = call->server;
    if (!call->connection) {
        adopt(call);
        return;
    }
    send_verdict(call);
    /* Closing on a client that still sends would reset the connection, and lose the refusal. */
    bufferevent_setcb(call->wire, discard, NULL, on_linger_end, call);
    bufferevent_disable(call->wire, EV_WRITE);
    bufferevent_enable(call->wire, EV_READ);
    discard(call->wire, NULL);
    if (server->counts.connections > server->settings.max_connections + MAX_LINGERING)
        evhttp_connection_free(call->connection);
}

/* The chore runs before the socket is first polled. */
static struct bufferevent *make_wire(struct event_base *events, void *server) {
    http_call *call = ls_alloc(1, sizeof *call);
    *call = (http_call){.server = server,
                        .wire = bufferevent_socket_new(events, -1, BEV_OPT_CLOSE_ON_FREE),
                        .chore = event_new(events, -1, 0, do_chore, call),
                        .since_s = ls_seconds()};
    event_active(call->chore, 0, 0);
    return call->wire;
}

static void on_replied(struct evhttp_request *request, void *context) {
    (void)request;
    http_call *call = context;
    bufferevent_setwatermark(call->wire, EV_READ, 0, 0);
    enter(call, RECEIVING);
}

static void on_request(struct evhttp_request *request, void *context) {
    http_server *server = context;
    http_call *call = NULL;
    LIST_FOREACH (call, &server->connections, link)
        if (call->connection == evhttp_request_get_connection(request))
            break;
    if (!call || call->stage == TURNED_AWAY)
        return;
    enter(call, ANSWERING);
    call->request = request;
    call->streams = false;
    call->on_leave = NULL;
    bufferevent_setwatermark(call->wire, EV_READ, 0, FREE_BYTES); /* what comes during the reply */
    evhttp_request_set_on_complete_cb(request, on_replied, call);
    server->settings.on_call(server->settings.context, call);
}

/* evhttp does not read while a reply is being prepared, so it would not notice. */
static bool has_left(const http_call *call) {
    struct pollfd state = {.fd = bufferevent_getfd(call->wire), .events = POLLRDHUP};
    return poll(&state, 1, 0) > 0;
}

static void inspect(http_call *call, double waited_s) {
    bool late = waited_s > call->server->settings.timeout_s, lost = false;
    bool owed = evbuffer_get_length(bufferevent_get_output(call->wire)) > 0;
    if (call->stage == RECEIVING)
        lost = late;
    else if (call->stage == ANSWERING)
        lost = (late && owed) || (call->request && has_left(call));
    else
        lost = waited_s > LINGER_S;
    if (lost)
        evhttp_connection_free(call->connection);
    else if (call->request && call->streams && !owed && waited_s > KEEP_ALIVE_S)
        send_keep_alive(call);
}

static void inspect_all(evutil_socket_t none, short what, void *context) {
    (void)none, (void)what;
    http_server *server = context;
    double now_s = ls_seconds();
    for (http_call *call = LIST_FIRST(&server->connections), *next; call; call = next) {
        next = LIST_NEXT(call, link);
        inspect(call, now_s - call->since_s);
    }
    malloc_trim(0); /* or each thread's heap would keep the most that it ever held */
    if (server->counts.connections == 0)
        event_del(server->inspection);
}

/* Returns how many connections this process may open files for. */
static int allow_files(int connections) {
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    rlim_t others = MAX_LINGERING + OTHER_FILES;
    files.rlim_cur = LS_MAX(files.rlim_cur, LS_MIN(files.rlim_max, connections + others));
    setrlimit(RLIMIT_NOFILE, &files);
    return (int)LS_MIN((rlim_t)connections, LS_MAX(files.rlim_cur, others + 1) - others);
}

http_server *http_open(struct event_base *events, int socket_fd, const http_settings *settings,
                       ls_error *error) {
    if (listen(socket_fd, SOMAXCONN) != 0) {
        ls_error_set(error, "cannot listen: %s", strerror(errno));
        close(socket_fd);
        return NULL;
    }
    http_server *server = ls_alloc(1, sizeof *server);
    *server = (http_server){.settings = *settings,
                            .http = evhttp_new(events),
                            .inspection = event_new(events, -1, EV_PERSIST, inspect_all, server)};
    server->settings.max_connections = allow_files(settings->max_connections);
    snprintf(server->too_large, sizeof server->too_large, "the body is over the limit of %s",
             ls_size(settings->max_body_bytes).text);
    evhttp_set_max_headers_size(server->http, MAX_HEADER_BYTES);
    evhttp_set_max_body_size(server->http, (ev_ssize_t)settings->max_body_bytes);
    evhttp_set_allowed_methods(server->http, UINT16_MAX);
    evhttp_set_bevcb(server->http, make_wire, server);
    evhttp_set_gencb(server->http, on_request, server);
    evhttp_accept_socket(server->http, socket_fd);
    return server;
}

void http_close(http_server *server) {
    if (!server)
        return;
    evhttp_free(server->http);
    event_free(server->inspection);
    free(server);
}

const http_counts *http_count(const http_server *server) {
    return &server->counts;
}

struct evhttp_request *http_request(const http_call *call) {
    return call->request;
}

struct evbuffer *http_take_body(http_call *call) {
    struct evbuffer *body = evbuffer_new();
    evbuffer_add_buffer(body, evhttp_request_get_input_buffer(call->request));
    call->server->held_bytes += evbuffer_get_length(body);
    return body;
}

void http_free_body(http_server *server, struct evbuffer *body) {
    server->held_bytes -= evbuffer_get_length(body);
    evbuffer_free(body);
}

void http_watch(http_call *call, void (*on_leave)(void *context), void *context) {
    call->on_leave = on_leave;
    call->context = context;
}
