/* The HTTP server's private state. connections.c manages the connections, and responses.c writes to
 * them. */
#ifndef LOCKSTEP_LAUNCH_SERVE_CONNECTION_H
#define LOCKSTEP_LAUNCH_SERVE_CONNECTION_H

#include <event2/bufferevent.h>
#include <sys/queue.h>

#include "launch/serve/headers.h"

typedef enum {
    IDLE,       /* waiting for the first byte of a request */
    RECEIVING,  /* waiting for the rest of a request */
    RESPONDING, /* from a whole request's arrival until its response has been sent */
    REJECTED    /* it gets an error without reaching a handler, lingers briefly, and is closed */
} connection_state;

/* A connection serves one request at a time, so this also holds the current request. */
struct http_connection {
    http_server *server;
    struct bufferevent *io; /* the socket with its input and output buffers */
    struct evhttp_connection *evhttp;
    struct event *deferred_event; /* runs the work that cannot be done in evhttp's callbacks */
    connection_state state;
    /* Timeouts count from here: the start of the state or, while responding, the last time that the
     * client read some output or had none to read. */
    double timeout_start_s;
    bool is_admitted;       /* it counts towards max_connections, and is never shed */
    header_summary headers; /* of the current request */
    size_t received_bytes;  /* of a body that is still incomplete */
    int reject_status;
    const char *reject_reason;

    struct evhttp_request *request; /* NULL once its response has ended */
    bool is_streaming;              /* the response is a stream of events, and has started */
    int events;                     /* the numbered events that its stream has had */
    token_counts tokens;
    void (*on_disconnect)(void *context);
    void *context;
    LIST_ENTRY(http_connection) link;
    TAILQ_ENTRY(http_connection) unadmitted_link;
};

struct http_server {
    http_settings settings;
    struct evhttp *http;
    struct event *sweep_timer; /* checks for timeouts, while there are connections */
    LIST_HEAD(, http_connection) connections;
    TAILQ_HEAD(, http_connection) unadmitted; /* ordered by their last request, or their arrival */
    int admitted_count;
    http_connection **by_socket; /* [file descriptor]; valid only for those of open connections */
    size_t by_socket_capacity;
    http_counts counts;
    size_t request_bytes_in_memory; /* of bodies that are arriving, or not freed yet */
    char too_large_message[96];
};

/* Writes the error of a connection that was rejected, for bad HTTP or for a limit, straight to its
 * socket, bypassing evhttp. It then shuts the socket for writing. */
void send_rejection(http_connection *connection);
/* Sends a comment line on a stream, so that proxies and clients do not time out. */
void send_keep_alive(http_connection *connection);

#endif
