/* libevent's HTTP server with the guards that it lacks: limits on connections, memory and time,
 * notice of clients that leave, and every refusal in OpenAI's shape. It all runs on one thread. */
#ifndef LOCKSTEP_LAUNCH_SERVE_HTTP_H
#define LOCKSTEP_LAUNCH_SERVE_HTTP_H

#include <event2/buffer.h>
#include <event2/http.h>
#include <jansson.h>

#include "lockstep/error.h"

enum { HTTP_UNAUTHORIZED = 401, HTTP_FORBIDDEN = 403, HTTP_TOO_MANY = 429, HTTP_STATUSES = 600 };

typedef struct http_server http_server;
/* A request and its reply. It is gone after http_reply, http_refuse, http_end or `on_leave`. */
typedef struct http_call http_call;

typedef struct {
    size_t max_body_bytes;
    int max_connections;
    int timeout_s;
    void (*on_call)(void *context, http_call *call);
    void *context;
} http_settings;

typedef struct {
    int connections, calls;
    int64_t refusals[HTTP_STATUSES];
} http_counts;

/* Takes over a bound socket, and listens on it. */
http_server *http_open(struct event_base *events, int socket_fd, const http_settings *settings,
                       ls_error *error);
/* Accepts NULL. */
void http_close(http_server *server);
const http_counts *http_count(const http_server *server);

/* For its method, path and headers. */
struct evhttp_request *http_request(const http_call *call);
/* Any thread may use the body. It counts against the server's memory until it is freed. */
struct evbuffer *http_take_body(http_call *call);
void http_free_body(http_server *server, struct evbuffer *body);
/* For a call that is not answered at once: the client may leave, or stop reading, before it is. */
void http_watch(http_call *call, void (*on_leave)(void *context), void *context);

/* Both take over their last argument. */
struct evbuffer *json_body(json_t *value);
void http_reply(http_call *call, const char *content_type, struct evbuffer *body);
void http_refuse(http_call *call, int status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Refuses every call that is being watched, as if its client had also left. */
void http_refuse_all(http_server *server, int status, const char *message);

/* Server-sent events. A silent stream gets comments that keep it alive, and http_refuse ends one
 * with an error event. */
void http_start_stream(http_call *call);
void http_send(http_call *call, json_t *event); /* takes it over */
bool http_is_congested(const http_call *call);
void http_end(http_call *call);

#endif
