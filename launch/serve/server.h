/* The server, which runs on rank 0 of `serve`. A request passes through three kinds of thread, so
 * that none of them waits for another's work:
 *
 *     event_loop.c   one thread, the only one that touches connections; it also runs requests.c
 *     workers.c      a few threads that parse bodies, compile grammars, and serialise large output
 *     engine_loop.c  the thread that owns the engine and steps it
 *
 * They hand a request on with messages (messages.h). The usual way is:
 *
 *     event loop --PARSE_BODY--> worker --SUBMIT_REQUEST--> engine loop
 *     engine loop --REQUEST_ACCEPTED, ENGINE_EVENT..., REQUEST_HANDED_BACK--> event loop
 *
 * A grammar that is not cached takes a detour to another worker with COMPILE_GRAMMAR. A large
 * response or chunk goes to a worker with WRITE_OUTPUT, and comes back with OUTPUT_WRITTEN. */
#ifndef LOCKSTEP_LAUNCH_SERVE_SERVER_H
#define LOCKSTEP_LAUNCH_SERVE_SERVER_H

#include <stdatomic.h>

#include "launch/api/call.h"
#include "launch/serve/listener.h"
#include "launch/serve/messages.h"
#include "launch/serve/metrics.h"

/* Large bodies and responses have their own pool of workers, so that they delay only each other. So
 * has the compiling of grammars, which can take long for a small body. */
enum { SMALL_POOL, LARGE_POOL, GRAMMAR_POOL, WORKER_POOLS };
enum { WORKERS_PER_POOL = 2, LARGE_POOL_MIN_BYTES = 256 << 10 };

enum { DRAIN_SIGNALS = 3 }; /* SIGTERM, SIGUSR1 and SIGINT */

typedef struct server server;

/* One POST request, from its arrival to its response. The event loop creates it, and frees it when
 * another thread has handed it back and nothing is left to do. */
typedef struct request_state {
    server *server;
    atomic_bool abandoned; /* it needs no more output, so any thread may stop working on it */

    /* Owned by the thread that is handling the request. But once the engine has accepted it, the
     * call belongs to the event loop, which lends it to a worker for WRITE_OUTPUT, and the engine
     * loop only reads its `parsed`. */
    struct evbuffer *body;
    api_call call;
    bool is_finished; /* it has been handed back, so its next output is the last */

    /* Owned by the event loop. */
    http_connection *connection; /* NULL once the request is abandoned */
    size_t reserved_bytes;       /* its unsent output's share of the server's `output_bytes` */
    request_times times;
    message_list postponed; /* the engine's messages that have come while `is_being_written` */
    bool is_being_written;  /* a worker is serialising its output */
    bool needs_flush;       /* it is in the server's `streams_to_flush` */
    LIST_ENTRY(request_state) flush_link;
} request_state;

typedef struct {
    server *server;
    int pool;
    pthread_t thread;
} worker;

struct server {
    const options *given;
    const ls_group *group;
    const ls_engine *engine;
    request_reader reader;
    json_t *model_names; /* a list; responses and metrics have the first */
    api_service service;
    shared_limits limits;
    listener listener;
    message_queue worker_queues[WORKER_POOLS], engine_queue, event_loop_queue;
    worker workers[WORKER_POOLS * WORKERS_PER_POOL];

    /* Owned by the event loop. */
    pthread_t event_loop_thread;
    struct event_base *events;
    struct event *signals[DRAIN_SIGNALS], *drain_timer;
    http_server *http;
    metrics metrics;
    time_t started;
    int open_requests;                           /* request_states that have not been freed */
    LIST_HEAD(, request_state) streams_to_flush; /* streamed requests that have new tokens */
    size_t output_bytes; /* the unsent output of all requests, serialised or not */
    bool draining;       /* new requests are refused with 503 */
    ls_error fault;      /* the cause of a FATAL_ERROR message */
};

/* Creates the event loop and its signal handlers. This comes before the loop's thread is started,
 * so that no signal is missed. */
void open_event_loop(server *self);
/* Starts to accept connections, on a new thread. */
bool start_event_loop(server *self, ls_error *error);
/* Waits for the loop's thread to end, if it was started, and frees the loop. */
void close_event_loop(server *self);

/* Answers an HTTP request, or passes it to begin_request. `context` is the server. */
void route_request(void *context, http_connection *connection);
/* Creates the state of a POST request, takes its body and hands it to a worker. `key_index` says
 * which API key it came with. */
void begin_request(server *self, http_connection *connection, const endpoint *target,
                   int key_index);

/* Handles a message about a request, on the event loop. The request must not be `is_being_written`,
 * unless the message is OUTPUT_WRITTEN. */
void handle_request_message(const thread_message *message);
/* Sends the new output of all streams, except those whose clients are behind. */
void flush_streams(server *self);

/* Starts all pools of workers. */
void start_workers(server *self);
/* Lets the workers finish their queued messages, and joins them. */
void stop_workers(server *self);

/* Submits requests and steps the engine, on the calling thread, until the event loop sends
 * STOP_THREAD at shutdown. */
void run_engine_loop(server *self, ls_engine *engine);

#endif
