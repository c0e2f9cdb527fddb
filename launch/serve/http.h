/* libevent's HTTP server (evhttp), with the guards that it lacks: limits on connections, memory and
 * time, notice of clients that disconnect, and errors as JSON. Everything here runs
 * on the event loop's thread. */
#ifndef LOCKSTEP_LAUNCH_SERVE_HTTP_H
#define LOCKSTEP_LAUNCH_SERVE_HTTP_H

#include <event2/buffer.h>
#include <event2/http.h>
#include <jansson.h>

#include "base/span.h"
#include "launch/api/common/memory.h"
#include "launch/api/endpoints/endpoints.h"
#include "lockstep/error.h"

/* Statuses that evhttp has no names for, and a bound on all statuses. */
enum { HTTP_UNAUTHORIZED = 401, HTTP_FORBIDDEN = 403, HTTP_TOO_MANY = 429, HTTP_STATUSES = 600 };

#define INVALID_KEY_MESSAGE                                                                        \
    "send a valid key as \"Authorization: Bearer KEY\" or \"x-api-key: KEY\""

typedef struct http_server http_server;
/* A client's connection, together with the request that it is waiting on. A handler must not use it
 * after http_respond, http_send_error, http_end_stream or the `on_disconnect` callback. */
typedef struct http_connection http_connection;

typedef struct {
    size_t max_body_bytes;
    int max_connections; /* of clients that may use the server; others have some places on top */
    int timeout_s;       /* for a client to send a whole request, or to read any of a response */
    /* Checks an API key. It is NULL if the server needs none. */
    bool (*is_valid_key)(void *context, ls_span key);
    const char *const *cors_origins; /* the web sites whose pages may read responses, or "*" */
    int cors_origin_count;
    bool logs_requests;
    /* Called four times a second while there are connections, and once after the last has closed.
     */
    void (*on_tick)(void *context);
    /* Called when a whole request has arrived. It may respond at once or later. */
    void (*on_request)(void *context, http_connection *connection);
    void *context;
} http_settings;

typedef struct {
    int connections;
    int active_requests;                     /* whose responses have not been sent in full */
    int64_t errors_by_status[HTTP_STATUSES]; /* error responses so far, by status */
} http_counts;

/* A request's tokens so far, for its line in the log. */
typedef struct {
    long long prompt, cached, output;
} token_counts;

/* Takes over a bound socket, and listens on it. A failure closes the socket. */
http_server *http_open(struct event_base *events, int socket_fd, const http_settings *settings,
                       ls_error *error);
/* Closes all connections, and frees the server. It accepts NULL. */
void http_close(http_server *server);
const http_counts *http_get_counts(const http_server *server);

/* Returns evhttp's view of the current request, for its method, path and headers. */
struct evhttp_request *http_request(const http_connection *connection);
/* Makes the request's errors take the shape of this endpoint's. With NULL, they have OpenAI's. */
void http_set_endpoint(http_connection *connection, const endpoint *target);
/* Tells whether the request comes from a web site that is one of the `cors_origins`. */
bool http_has_allowed_origin(const http_connection *connection);
void http_set_token_counts(http_connection *connection, token_counts counts);
/* Takes the request's body, which any thread may then use. The body counts against the server's
 * memory limit until http_free_body frees it. */
struct evbuffer *http_take_body(http_connection *connection);
void http_free_body(http_server *server, struct evbuffer *body);
/* A handler that responds later must set this callback. It is called if the client disconnects, or
 * stops reading, before the response is complete. */
void http_on_disconnect(http_connection *connection, void (*on_disconnect)(void *context),
                        void *context);

/* Serialises a small JSON value into a new buffer, and releases the value. Returns NULL if memory
 * has run out. */
struct evbuffer *json_body(json_t *value);
/* Sends a whole response with the status 200, and frees `body`. If that is NULL because memory
 * has run out, it sends a 503. */
void http_respond(http_connection *connection, const char *content_type, struct evbuffer *body);
/* Answers the request if it is a CORS preflight from an allowed origin, and tells whether it was.
 */
bool http_answer_preflight(http_connection *connection);
/* Sends an error. If a stream has started, the error is its last event. */
void http_send_error(http_connection *connection, int status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* Like http_send_error, with OpenAI's `code` for the error, which may be NULL. */
void http_send_coded_error(http_connection *connection, int status, const char *code,
                           const char *message);
/* Sends an error to every request that awaits its response, after calling its `on_disconnect`. */
void http_fail_all(http_server *server, int status, const char *message);

/* Starts a response of server-sent events. While it is silent, comments keep it alive. */
void http_start_stream(http_connection *connection);
/* Sends whole events, each with its "data: " and its blank line, and frees the buffer. `count` is
 * the number of numbered events that the stream has had with these. */
void http_send_events(http_connection *connection, struct evbuffer *events, int count);
/* Tells whether so much output waits for the client to read it that more should be held back. */
bool http_is_congested(const http_connection *connection);
/* Ends a stream's response. */
void http_end_stream(http_connection *connection);

#endif
