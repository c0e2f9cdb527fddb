/* The inside of the HTTP server. connections.c keeps the connections, replies.c writes to them. */
#ifndef LOCKSTEP_LAUNCH_SERVE_CONNECTION_H
#define LOCKSTEP_LAUNCH_SERVE_CONNECTION_H

#include <event2/bufferevent.h>
#include <sys/queue.h>

#include "launch/serve/http.h"

/* A connection has one call at a time, so one struct is both. */
struct http_call {
    http_server *server;
    struct bufferevent *wire;
    struct evhttp_connection *connection;
    struct event *chore; /* for what cannot be done inside evhttp's own callbacks */
    enum { RECEIVING, ANSWERING, TURNED_AWAY } stage;
    double since_s;        /* the stage began, or the client last took bytes or had none to take */
    size_t received_bytes; /* of a request that is not whole yet */
    int verdict;           /* the status to turn it away with, and why */
    const char *reason;

    struct evhttp_request *request; /* until its reply has ended */
    bool streams;
    void (*on_leave)(void *context);
    void *context;
    LIST_ENTRY(http_call) link;
};

struct http_server {
    http_settings settings;
    struct evhttp *http;
    struct event *inspection;
    LIST_HEAD(, http_call) connections;
    http_counts counts;
    size_t held_bytes; /* of all bodies that have not been read yet */
    char too_large[96];
};

/* Counts a refusal, and gives its body. */
json_t *note_refusal(http_server *server, int status, const char *message);
/* Writes a refusal to the socket itself, for a call that evhttp will not answer. */
void send_verdict(http_call *call);
void send_keep_alive(http_call *call);

#endif
