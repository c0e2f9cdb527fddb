#include "launch/serve/messages.h"

#include "base/host.h"

thread_message *append_message(message_list *list, message_kind kind, struct request_state *request,
                               size_t payload_bytes) {
    thread_message *message = ls_alloc(1, sizeof *message + payload_bytes);
    message->kind = kind;
    message->request = request;
    STAILQ_INSERT_TAIL(list, message, link);
    return message;
}

thread_message *pop_message(message_list *list) {
    thread_message *first = STAILQ_FIRST(list);
    if (first)
        STAILQ_REMOVE_HEAD(list, link);
    return first;
}

void init_queue(message_queue *queue, struct event *wake_up) {
    *queue = (message_queue){.lock = PTHREAD_MUTEX_INITIALIZER,
                             .not_empty = PTHREAD_COND_INITIALIZER,
                             .messages = STAILQ_HEAD_INITIALIZER(queue->messages),
                             .wake_up = wake_up};
}

void send_message(message_queue *queue, message_kind kind, struct request_state *request) {
    message_list list = STAILQ_HEAD_INITIALIZER(list);
    append_message(&list, kind, request, 0);
    send_messages(queue, &list);
}

void send_messages(message_queue *queue, message_list *list) {
    pthread_mutex_lock(&queue->lock);
    STAILQ_CONCAT(&queue->messages, list);
    pthread_mutex_unlock(&queue->lock);
    pthread_cond_broadcast(&queue->not_empty);
    if (queue->wake_up)
        event_active(queue->wake_up, 0, 0);
}

/* Blocks until the queue is not empty. The caller holds the queue's lock. */
static void wait_for_message(message_queue *queue) {
    while (STAILQ_EMPTY(&queue->messages))
        pthread_cond_wait(&queue->not_empty, &queue->lock);
}

thread_message *receive_message(message_queue *queue) {
    pthread_mutex_lock(&queue->lock);
    wait_for_message(queue);
    thread_message *first = pop_message(&queue->messages);
    pthread_mutex_unlock(&queue->lock);
    return first;
}

void receive_messages(message_queue *queue, message_list *list, bool wait) {
    pthread_mutex_lock(&queue->lock);
    if (wait)
        wait_for_message(queue);
    STAILQ_CONCAT(list, &queue->messages);
    pthread_mutex_unlock(&queue->lock);
}
