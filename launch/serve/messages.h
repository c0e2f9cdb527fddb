/* The messages that the server's threads send each other, and the FIFO queues that carry them. */
#ifndef LOCKSTEP_LAUNCH_SERVE_MESSAGES_H
#define LOCKSTEP_LAUNCH_SERVE_MESSAGES_H

#include <event2/event.h>
#include <pthread.h>
#include <sys/queue.h>

#include "lockstep/lockstep.h"

typedef enum {
    /* To a worker. */
    PARSE_BODY, /* parse and tokenize the request's body */
    COMPILE_GRAMMAR,
    WRITE_OUTPUT, /* serialise the request's unsent output */
    TRIM_HEAP,    /* give free memory back to the system */
    /* To the engine loop. */
    SUBMIT_REQUEST,
    /* To a worker or the engine loop. */
    STOP_THREAD,
    /* To the event loop. */
    REQUEST_ACCEPTED, /* the engine has queued the request */
    ENGINE_EVENT,
    REQUEST_HANDED_BACK, /* the sender has finished with the request, and will not touch it again */
    OUTPUT_WRITTEN,      /* the answer to WRITE_OUTPUT */
    ENGINE_COUNTERS,
    FATAL_ERROR, /* the process is about to exit */
} message_kind;

/* The thread that takes a message from a queue frees it. */
typedef struct thread_message {
    message_kind kind;
    struct request_state *request; /* NULL if the message is not about one */
    int prompt;                    /* which of the request's prompts an ENGINE_EVENT belongs to */
    int replica;                   /* whose ENGINE_COUNTERS these are */
    union {
        ls_event event;
        ls_counters counters;
    };
    STAILQ_ENTRY(thread_message) link;
    ls_candidate
        payload[]; /* a copy of the event's top logprobs, its text and its constraint_error */
} thread_message;

/* Messages that one thread holds, so without a lock. */
typedef STAILQ_HEAD(message_list, thread_message) message_list;

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t not_empty;
    message_list messages;
    struct event *wake_up; /* activated by each send, if the reader is an event loop; or NULL */
} message_queue;

/* Appends a new message with room for `payload_bytes` to a list, and returns it. */
thread_message *append_message(message_list *list, message_kind kind, struct request_state *request,
                               size_t payload_bytes);
/* Removes and returns the list's first message, or returns NULL if the list is empty. */
thread_message *pop_message(message_list *list);

/* Initialises an empty queue. `wake_up` is a libevent event that each send activates, for a reader
 * that cannot block; or NULL. */
void init_queue(message_queue *queue, struct event *wake_up);

/* Queues one message without a payload, and wakes the reader. */
void send_message(message_queue *queue, message_kind kind, struct request_state *request);
/* Moves all of the list's messages to the queue at once. */
void send_messages(message_queue *queue, message_list *list);
/* Takes the queue's first message, and waits for one if need be. */
thread_message *receive_message(message_queue *queue);
/* Moves all queued messages to the end of the list. With `wait`, it first waits for at least one.
 */
void receive_messages(message_queue *queue, message_list *list, bool wait);

#endif
