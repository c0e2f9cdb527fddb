#include "launch/serve/mailbox.h"

#include "base/host.h"

letter *add_letter(letters *to, int kind, struct exchange *about, size_t enclosed_bytes) {
    letter *added = ls_alloc(1, sizeof *added + enclosed_bytes);
    added->kind = kind;
    added->about = about;
    STAILQ_INSERT_TAIL(to, added, link);
    return added;
}

letter *take_first(letters *list) {
    letter *first = STAILQ_FIRST(list);
    if (first)
        STAILQ_REMOVE_HEAD(list, link);
    return first;
}

void open_mailbox(mailbox *box, struct event *bell) {
    *box = (mailbox){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER,
                     STAILQ_HEAD_INITIALIZER(box->waiting), bell};
}

void post(mailbox *box, int kind, struct exchange *about) {
    letters one = STAILQ_HEAD_INITIALIZER(one);
    add_letter(&one, kind, about, 0);
    post_all(box, &one);
}

void post_all(mailbox *box, letters *list) {
    pthread_mutex_lock(&box->lock);
    STAILQ_CONCAT(&box->waiting, list);
    pthread_mutex_unlock(&box->lock);
    pthread_cond_broadcast(&box->filled);
    if (box->bell)
        event_active(box->bell, 0, 0);
}

static void lock(mailbox *box, bool waits) {
    pthread_mutex_lock(&box->lock);
    while (waits && STAILQ_EMPTY(&box->waiting))
        pthread_cond_wait(&box->filled, &box->lock);
}

letter *take_letter(mailbox *box) {
    lock(box, true);
    letter *first = take_first(&box->waiting);
    pthread_mutex_unlock(&box->lock);
    return first;
}

void take_all(mailbox *box, letters *list, bool waits) {
    lock(box, waits);
    STAILQ_CONCAT(list, &box->waiting);
    pthread_mutex_unlock(&box->lock);
}
