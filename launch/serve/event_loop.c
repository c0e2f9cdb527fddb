/* The event loop: it hands exchanges on, turns the engine's events into replies, and drains. */
#include "launch/serve/server.h"

#include <event2/thread.h>
#include <signal.h>
#include <unistd.h>

#include "base/numbers.h"
#include "launch/job.h"

enum {
    ANSWER_BYTES_A_TOKEN = 64,
    TURN_MICROSECONDS = 5000,
    CLOSING_MICROSECONDS = 20000,
    FAREWELL_MICROSECONDS = 300000
};

static mailbox *clerks_for(server *self, size_t bytes) {
    return &self->to_clerks[bytes < LARGE_BYTES ? SMALL : LARGE];
}

static void on_leave(void *context) {
    exchange *left = context;
    left->call = NULL;
    left->abandoned = true;
    left->server->metrics.abandoned++;
}

void begin_exchange(server *self, http_call *call, exchange_kind kind, int key) {
    exchange *begun = ls_alloc(1, sizeof *begun);
    *begun = (exchange){.server = self,
                        .kind = kind,
                        .key = key,
                        .body = http_take_body(call),
                        .call = call,
                        .arrived_s = ls_seconds()};
    http_watch(call, on_leave, begun);
    self->exchanges++;
    post(clerks_for(self, evbuffer_get_length(begun->body)), READ, begun);
}

static void free_body(exchange *read) {
    if (read->body)
        http_free_body(read->server->http, read->body);
    read->body = NULL;
}

static void forget_news(exchange *stream) {
    if (stream->has_news)
        LIST_REMOVE(stream, with_news);
    stream->has_news = false;
}

static void free_exchange(exchange *ended) {
    forget_news(ended);
    ended->server->exchanges--;
    free_body(ended);
    if (ended->answer)
        evbuffer_free(ended->answer);
    free_output(&ended->output);
    free_request(&ended->request);
    free(ended->token_s);
    free(ended);
}

static void on_accepted(server *self, exchange *accepted) {
    free_body(accepted);
    accepted->output = start_output(&accepted->request, self->reader.tokenizer, self->name);
    accepted->token_s = ls_alloc(accepted->output.result.choice_count, sizeof(double));
    self->metrics.prompt_tokens += accepted->output.result.prompt_tokens;
    if (accepted->call && accepted->request.streams)
        http_start_stream(accepted->call);
}

static void on_event(server *self, const letter *news) {
    exchange *about = news->about;
    record_event(&about->output.result, news->prompt, &news->event);
    if (news->event.of_prompt || news->event.token < 0)
        return;
    if (about->request.streams && !about->has_news) {
        LIST_INSERT_HEAD(&self->with_news, about, with_news);
        about->has_news = true;
    }
    double now_s = ls_seconds();
    double *last_s =
        &about->token_s[news->prompt * about->request.settings.choices + news->event.choice];
    if (*last_s > 0)
        observe(&self->metrics.between_tokens, now_s - *last_s);
    else
        observe(&self->metrics.first_token, now_s - about->arrived_s);
    *last_s = now_s;
}

static void send_news(exchange *stream) {
    for (int index = 0; index < stream->output.result.choice_count; index++) {
        json_t *chunk = next_chunk(&stream->output, index);
        if (chunk)
            http_send(stream->call, chunk);
    }
}

/* Returns whether the exchange is over. */
static bool answer(server *self, exchange *done) {
    const outcome *result = &done->output.result;
    if (done->status) {
        http_refuse(done->call, done->status, "%s", done->problem.message);
    } else if (result->broken) {
        http_refuse(done->call, HTTP_INTERNAL, BROKEN_MESSAGE);
    } else if (done->answer) {
        http_reply(done->call, "application/json", done->answer);
        done->answer = NULL;
    } else if (done->request.streams) {
        send_news(done);
        if (done->request.streams_usage)
            http_send(done->call, usage_chunk(&done->output));
        http_end(done->call);
    } else {
        size_t entries = (size_t)(result->prompt_tokens + result->completion_tokens) *
                         (1 + done->request.settings.top_logprobs);
        post(clerks_for(self, entries * ANSWER_BYTES_A_TOKEN), WRITE, done);
        return false;
    }
    return true;
}

static void on_done(server *self, exchange *done) {
    if (done->call && !answer(self, done))
        return;
    if (done->call && done->token_s && !done->status && !done->output.result.broken)
        observe(&self->metrics.whole_request, ls_seconds() - done->arrived_s);
    free_exchange(done);
}

static void refuse_all(server *self) {
    self->draining = true;
    http_refuse_all(self->http, HTTP_INTERNAL, self->fault.message);
}

/* Streams get their news after all the letters, and not while they are behind. So the more there is
 * to do, the more tokens share a chunk. */
static void read_letters(evutil_socket_t none, short what, void *context) {
    (void)none, (void)what;
    server *self = context;
    letters all = STAILQ_HEAD_INITIALIZER(all);
    take_all(&self->to_desk, &all, false);
    for (letter *next; (next = take_first(&all)); free(next)) {
        if (next->kind == EVENT)
            on_event(self, next);
        else if (next->kind == ACCEPTED)
            on_accepted(self, next->about);
        else if (next->kind == DONE)
            on_done(self, next->about);
        else if (next->kind == FAULT)
            refuse_all(self);
        else
            self->metrics.engine = next->counters;
    }
    for (exchange *stream; (stream = LIST_FIRST(&self->with_news));) {
        forget_news(stream);
        if (stream->call && !http_is_congested(stream->call))
            send_news(stream);
    }
}

static void close_when_drained(evutil_socket_t none, short what, void *context) {
    (void)none, (void)what;
    server *self = context;
    if (self->exchanges == 0 && http_count(self->http)->calls == 0)
        event_base_loopexit(self->events, NULL);
}

static void on_signal(evutil_socket_t number, short what, void *context) {
    (void)what;
    server *self = context;
    if (number == SIGINT)
        signal(SIGINT, SIG_DFL); /* a second Ctrl-C does not wait */
    if (self->draining)
        return;
    self->draining = true;
    fprintf(stderr, "Draining %d requests\n", self->exchanges);
    event_add(self->closing, &(struct timeval){0, CLOSING_MICROSECONDS});
}

void open_desk(server *self) {
    static const int signals[DRAIN_SIGNALS] = {SIGTERM, SIGUSR1, SIGINT};
    evthread_use_pthreads();
    /* Letters that keep coming must not keep the loop from its sockets. */
    struct event_config *config = event_config_new();
    event_config_set_max_dispatch_interval(config, &(struct timeval){0, TURN_MICROSECONDS}, -1, 0);
    self->events = event_base_new_with_config(config);
    event_config_free(config);
    open_mailbox(&self->to_desk, event_new(self->events, -1, 0, read_letters, self));
    self->closing = event_new(self->events, -1, EV_PERSIST, close_when_drained, self);
    for (int i = 0; i < DRAIN_SIGNALS; i++) {
        self->signals[i] = evsignal_new(self->events, signals[i], on_signal, self);
        event_add(self->signals[i], NULL);
    }
}

/* The desk needs a moment to tell the clients, and a client that does not read gets no more. */
static void announce_fault(void *context, const ls_error *fault) {
    server *self = context;
    self->fault = *fault;
    post(&self->to_desk, FAULT, NULL);
    usleep(FAREWELL_MICROSECONDS);
}

static void *run_desk(void *context) {
    server *self = context;
    set_fault_handler(announce_fault, self);
    event_base_dispatch(self->events);
    set_fault_handler(NULL, NULL);
    post(&self->to_driver, STOP, NULL);
    return NULL;
}

bool start_desk(server *self, ls_error *error) {
    const options *given = self->given;
    http_settings settings = {given->max_body_bytes, given->max_connections,
                              given->client_timeout_s, route_call, self};
    self->http = http_open(self->events, self->entrance.socket_fd, &settings, error);
    self->entrance.socket_fd = -1;
    if (!self->http)
        return false;
    self->started = time(NULL);
    self->metrics.engine = ls_engine_counters(self->engine);
    self->desk = ls_start_thread(run_desk, self);
    return true;
}

void close_desk(server *self) {
    if (self->http)
        pthread_join(self->desk, NULL);
    http_close(self->http);
    event_free(self->to_desk.bell);
    event_free(self->closing);
    for (int i = 0; i < DRAIN_SIGNALS; i++)
        event_free(self->signals[i]);
    event_base_free(self->events);
}
