/* A request's life on the event loop. The loop hands a request to a worker thread, which parses it
 * and passes it to the engine's thread. Either of them "hands it back" when it has finished with
 * it, and only then may the event loop free it. The engine's events (one for each token) become
 * output and metrics here.
 *
 * A request is "abandoned" once its client has gone, or has been sent an error. Its output counts
 * against the limits on memory from the moment that its size can be estimated, until the socket has
 * taken it. */
#include "launch/serve/server.h"

#include <stdlib.h>

enum {
    /* The unsent output of all requests together may take this many times --max-response. */
    MAX_HELD_RESPONSES = 4,
    /* The event loop serialises this much output itself, in less than a millisecond. */
    MAX_INLINE_OUTPUT_BYTES = 16 << 10,
};

/* Returns the queue of the worker pool that handles a body or a response of this size. */
static message_queue *worker_queue_for(server *self, size_t bytes) {
    return &self->worker_queues[bytes < LARGE_POOL_MIN_BYTES ? SMALL_POOL : LARGE_POOL];
}

/* Marks a request as abandoned. Another thread may be using it, so it is freed only once it has
 * been handed back. */
static void on_disconnect(void *context) {
    request_state *request = context;
    request->connection = NULL;
    request->abandoned = true;
    request->server->metrics.abandoned++;
}

void begin_request(server *self, http_connection *connection, const endpoint *target,
                   int key_index) {
    request_state *request = ls_alloc(1, sizeof *request);
    *request = (request_state){.server = self,
                               .body = http_take_body(connection),
                               .call = make_call(&self->service, target),
                               .connection = connection,
                               .postponed = STAILQ_HEAD_INITIALIZER(request->postponed),
                               .times.arrival_s = ls_seconds()};
    request->call.key_index = key_index;
    http_on_disconnect(connection, on_disconnect, request);
    self->open_requests++;
    send_message(worker_queue_for(self, evbuffer_get_length(request->body)), PARSE_BODY, request);
}

static void free_body(request_state *request) {
    if (request->body)
        http_free_body(request->server->http, request->body);
    request->body = NULL;
}

static void remove_from_flush_list(request_state *request) {
    if (request->needs_flush)
        LIST_REMOVE(request, flush_link);
    request->needs_flush = false;
}

static void free_request_state(request_state *request) {
    remove_from_flush_list(request);
    request->server->open_requests--;
    free_body(request);
    request->server->output_bytes -= request->reserved_bytes;
    free_call(&request->call);
    free(request->times.choices);
    free(request);
}

/* Sends an error, if the client is still there, and abandons the request so that the engine cancels
 * it. `code` may be NULL. */
static void fail_request(request_state *request, int status, const char *code,
                         const char *message) {
    if (request->connection)
        http_send_coded_error(request->connection, status, code, message);
    request->connection = NULL;
    request->abandoned = true;
}

/* Fails the request with the error that its call has. */
static void send_call_error(request_state *request) {
    const api_call *call = &request->call;
    fail_request(request, call->error_status, call->error_code, call->error.message);
}

/* Sets the memory that is reserved for the request's unsent output to `bytes`. If that exceeds the
 * limit for one request or for all together, it fails the request and returns false. */
static bool reserve_output(request_state *request, size_t bytes) {
    server *self = request->server;
    size_t limit = self->given->max_response_bytes;
    size_t total = self->output_bytes - request->reserved_bytes + bytes;
    if (bytes > limit) {
        fail_as_too_large(&request->call);
        send_call_error(request);
        return false;
    }
    if (total / MAX_HELD_RESPONSES > limit && bytes > request->reserved_bytes &&
        bytes > SMALL_MESSAGE_BYTES) {
        fail_request(request, HTTP_TOO_MANY, NULL,
                     "too many large responses are under way; try again later");
        return false;
    }
    self->output_bytes = total;
    request->reserved_bytes = bytes;
    return true;
}

/* Reserves what the request's response now keeps, and what it has yet to send. */
static bool reserve_for_response(request_state *request) {
    const response *reply = &request->call.response;
    return reserve_output(request, count_kept_bytes(reply) + estimate_unsent_bytes(reply));
}

/* Runs when the engine has queued a request: frees its HTTP body, sets up its response, and starts
 * the stream if it asked for one. */
static void on_request_accepted(request_state *request) {
    server *self = request->server;
    free_body(request);
    start_call_response(&request->call);
    request->times.accepted_s = ls_seconds();
    request->times.choices =
        ls_alloc(request->call.response.result.choice_count, sizeof(choice_times));
    if (json_allocation_failed())
        fail_request(request, HTTP_SERVUNAVAIL, NULL, OUT_OF_MEMORY_MESSAGE);
    if (!reserve_for_response(request))
        return;
    self->metrics.prompt_tokens += request->call.response.result.prompt_tokens;
    if (request->connection && request->call.parsed.streams)
        http_start_stream(request->connection);
}

/* Records an event. For a generated token, it also reserves memory, and schedules a stream's flush.
 */
static void on_engine_event(const thread_message *message) {
    request_state *request = message->request;
    server *self = request->server;
    const ls_event *event = &message->event;
    record_event(&request->call.response.result, message->prompt, event);
    observe_event(&self->metrics, &request->times, &request->call.parsed, message->prompt, event);
    if (json_allocation_failed())
        fail_request(request, HTTP_SERVUNAVAIL, NULL, OUT_OF_MEMORY_MESSAGE);
    const request_output *result = &request->call.response.result;
    if (request->connection)
        http_set_token_counts(request->connection,
                              (token_counts){result->prompt_tokens, result->cached_tokens,
                                             result->completion_tokens});
    if (event->of_prompt || event->token < 0)
        return;
    if (!check_grammar_growth(&request->call))
        send_call_error(request);
    reserve_output(request, request->reserved_bytes + estimate_token_bytes(&request->call.parsed) +
                                event->text_bytes);
    if (request->call.parsed.streams && !request->needs_flush) {
        LIST_INSERT_HEAD(&self->streams_to_flush, request, flush_link);
        request->needs_flush = true;
    }
}

/* libevent calls this once it has sent or dropped the text of take_output. */
static void free_sent_output(const void *text, size_t bytes, void *context) {
    ((server *)context)->output_bytes -= bytes;
    free((void *)text);
}

/* Moves the serialised output into a new buffer without copying it, together with the memory that
 * is reserved for it. Returns NULL after failing the request. */
static struct evbuffer *take_output(request_state *request) {
    json_writer *out = &request->call.output;
    if (!check_output(&request->call)) {
        send_call_error(request);
        return NULL;
    }
    if (!reserve_output(request, out->buffer.bytes))
        return NULL;
    struct evbuffer *buffer = evbuffer_new();
    if (!buffer || evbuffer_add_reference(buffer, out->buffer.text, out->buffer.bytes,
                                          free_sent_output, request->server) != 0) {
        if (buffer)
            evbuffer_free(buffer);
        fail_request(request, HTTP_SERVUNAVAIL, NULL, OUT_OF_MEMORY_MESSAGE);
        return NULL;
    }
    request->reserved_bytes = 0;
    *out = (json_writer){.max_bytes = out->max_bytes};
    return buffer;
}

/* Sends the serialised output: the next chunks of a stream, or a whole response. */
static void send_output(request_state *request) {
    struct evbuffer *buffer = take_output(request);
    if (!buffer)
        return;
    if (!request->call.parsed.streams) {
        http_respond(request->connection, "application/json", buffer);
    } else {
        http_send_events(request->connection, buffer, request->call.response.events);
        if (request->is_finished)
            http_end_stream(request->connection);
        else
            reserve_for_response(request);
    }
    if (request->is_finished && request->call.endpoint->generates)
        observe(&request->server->metrics, REQUEST_LATENCY,
                ls_seconds() - request->times.arrival_s);
}

/* Sends the serialised output if the client is still there, and frees a finished request. */
static void on_output_written(request_state *request) {
    request->is_being_written = false;
    if (request->connection)
        send_output(request);
    if (request->is_finished)
        free_request_state(request);
}

/* Serialises and sends the unsent output. If there is much of it, a worker serialises it. */
static void flush_output_of(request_state *request) {
    const response *reply = &request->call.response;
    /* Only the last output can repeat all that the response keeps. */
    size_t bytes = request->is_finished ? request->reserved_bytes : estimate_unsent_bytes(reply);
    if (bytes > MAX_INLINE_OUTPUT_BYTES) {
        request->is_being_written = true;
        send_message(worker_queue_for(request->server, bytes), WRITE_OUTPUT, request);
        return;
    }
    write_call_output(&request->call, request->is_finished);
    on_output_written(request);
}

/* Responds to a request that a worker or the engine has finished with, and then frees it. */
static void on_request_handed_back(request_state *request) {
    request->is_finished = true;
    remove_from_flush_list(request);
    if (!check_output(&request->call))
        send_call_error(request);
    if (!request->connection)
        free_request_state(request);
    else if (!request->call.endpoint->generates)
        on_output_written(request);
    else
        flush_output_of(request);
}

void handle_request_message(const thread_message *message) {
    if (message->kind == ENGINE_EVENT)
        on_engine_event(message);
    else if (message->kind == REQUEST_ACCEPTED)
        on_request_accepted(message->request);
    else if (message->kind == OUTPUT_WRITTEN)
        on_output_written(message->request);
    else /* REQUEST_HANDED_BACK */
        on_request_handed_back(message->request);
}

void flush_streams(server *self) {
    for (request_state *request = LIST_FIRST(&self->streams_to_flush), *next; request;
         request = next) {
        next = LIST_NEXT(request, flush_link);
        request->needs_flush = false;
        if (request->connection && !http_is_congested(request->connection))
            flush_output_of(request);
    }
    LIST_INIT(&self->streams_to_flush);
}
