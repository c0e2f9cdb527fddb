/* Rank 0 of `serve`. A request passes through three kinds of thread, so that none waits for
 * another's work:
 *
 *     desk.c    one event loop, which alone touches connections
 *     clerks.c  a few threads that parse and tokenize, and write whole answers
 *     driver.c  the thread that owns the engine, and steps it */
#ifndef LOCKSTEP_LAUNCH_SERVE_SERVER_H
#define LOCKSTEP_LAUNCH_SERVE_SERVER_H

#include <stdatomic.h>

#include "launch/serve/access.h"
#include "launch/serve/mailbox.h"
#include "launch/serve/metrics.h"
#include "launch/serve/openai.h"

/* Large jobs have clerks of their own, so they hold up only each other. */
enum { SMALL, LARGE, LANES, LANE_CLERKS = 2, LARGE_BYTES = 256 << 10 };

enum { DRAIN_SIGNALS = 3 };

typedef enum { COMPLETE, CHAT, TOKENIZE_TEXT, DETOKENIZE } exchange_kind;

typedef struct server server;

/* A call that has a body. The desk makes it, and frees it after a DONE that leaves nothing to do.
 */
typedef struct exchange {
    server *server;
    exchange_kind kind;
    int key;
    atomic_bool abandoned;

    /* Of the thread that has the letter. */
    struct evbuffer *body, *answer;
    parsed_request request;
    int status; /* of a refusal, or 0 */
    ls_error problem;

    /* The desk's; a clerk that writes the answer borrows `output`. */
    http_call *call; /* NULL once it is abandoned */
    output output;
    double arrived_s, *token_s; /* [choice]: when its last token came, or 0 */
    bool has_news;
    LIST_ENTRY(exchange) with_news;
} exchange;

typedef struct {
    server *server;
    int lane;
    pthread_t thread;
} clerk;

struct server {
    const options *given;
    const ls_group *group;
    const ls_engine *engine; /* for ls_engine_check */
    request_reader reader;
    json_t *name; /* of the model */
    entrance entrance;
    mailbox to_clerks[LANES], to_driver, to_desk;
    clerk clerks[LANES * LANE_CLERKS];

    /* The desk's. */
    pthread_t desk;
    struct event_base *events;
    struct event *signals[DRAIN_SIGNALS], *closing;
    http_server *http;
    metrics metrics;
    time_t started;
    int exchanges;
    LIST_HEAD(, exchange) with_news;
    bool draining;
    ls_error fault;
};

/* The desk is opened before its thread starts, so that no signal is missed. */
void open_desk(server *self);
bool start_desk(server *self, ls_error *error);
/* Waits for the desk to have drained, if it was started. */
void close_desk(server *self);

void route_call(void *context, http_call *call);
void begin_exchange(server *self, http_call *call, exchange_kind kind, int key);

void start_clerks(server *self);
void stop_clerks(server *self);

/* Returns when the desk says STOP. */
void drive(server *self, ls_engine *engine);

#endif
