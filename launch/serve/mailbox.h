/* Letters between the server's threads, first in, first out. */
#ifndef LOCKSTEP_LAUNCH_SERVE_MAILBOX_H
#define LOCKSTEP_LAUNCH_SERVE_MAILBOX_H

#include <event2/event.h>
#include <pthread.h>
#include <sys/queue.h>

#include "lockstep/lockstep.h"

typedef struct letter {
    enum {
        READ,     /* to a clerk: the exchange's body */
        WRITE,    /* to a clerk: its answer */
        RUN,      /* to the driver: its request */
        STOP,     /* to either */
        ACCEPTED, /* to the desk, as are those below: the engine has the request */
        EVENT,
        DONE, /* the sender has let go of the exchange */
        COUNTERS,
        FAULT, /* the process is about to end */
    } kind;
    struct exchange *about;
    int prompt;
    union {
        ls_event event;
        ls_counters counters;
    };
    STAILQ_ENTRY(letter) link;
    ls_candidate enclosed[]; /* an event's candidates, and then its text */
} letter;

typedef STAILQ_HEAD(letters, letter) letters;

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t filled;
    letters waiting;
    struct event *bell; /* for a reader that waits in an event loop, or NULL */
} mailbox;

/* The reader frees it. */
letter *add_letter(letters *to, int kind, struct exchange *about, size_t enclosed_bytes);
/* NULL if the list is empty. */
letter *take_first(letters *list);

void open_mailbox(mailbox *box, struct event *bell);

void post(mailbox *box, int kind, struct exchange *about);
/* Empties the list. */
void post_all(mailbox *box, letters *list);
/* Waits for one. */
letter *take_letter(mailbox *box);
/* Appends them to the list; with `waits`, at least one. */
void take_all(mailbox *box, letters *list, bool waits);

#endif
