/* Writes HTTP responses: whole ones, errors, and streams of server-sent events. */
#include "launch/serve/connection.h"

#include <event2/http_struct.h>
#include <stdarg.h>
#include <stdlib.h>

enum { CONGESTED_BYTES = 64 << 10 };

/* Returns a new buffer with a copy of the text, or NULL if memory has run out. */
static struct evbuffer *copy_to_buffer(ls_span text) {
    struct evbuffer *buffer = evbuffer_new();
    if (!buffer || evbuffer_add(buffer, text.text, text.bytes) == 0)
        return buffer;
    evbuffer_free(buffer);
    return NULL;
}

/* Moves a writer's text to a new buffer. Returns NULL if memory has run out. */
static struct evbuffer *take_written_text(json_writer *out) {
    struct evbuffer *text =
        out->status == WRITER_OK ? copy_to_buffer(ls_contents(&out->buffer)) : NULL;
    free(out->buffer.text);
    return text;
}

struct evbuffer *json_body(json_t *value) {
    json_writer out = {.max_bytes = SIZE_MAX};
    write_json(&out, NULL, value);
    return take_written_text(&out);
}

/* Counts an error for /metrics, and returns a new buffer with it: as a body or, for a stream that
 * has started, as its last events. The buffer is empty if memory has run out. */
static struct evbuffer *record_error(http_connection *connection, int status, const char *code,
                                     const char *message) {
    connection->server->counts.errors_by_status[status]++;
    const endpoint *target = connection->headers.endpoint;
    json_t *error = error_json(target, status, code, message);
    json_writer out = {.max_bytes = SIZE_MAX};
    if (connection->request && connection->is_streaming)
        target->write_stream_error(&out, error, connection->events);
    else
        write_json(&out, NULL, error);
    struct evbuffer *text = take_written_text(&out);
    return text ? text : evbuffer_new();
}

typedef struct {
    const char *name, *value;
} header;

/* Returns the header that tells a client what to do about an error. Its name is NULL if there is
 * none. */
static header advice_header(int status) {
    if (status == HTTP_TOO_MANY || status == HTTP_SERVUNAVAIL)
        return (header){"Retry-After", "1"};
    return status == HTTP_UNAUTHORIZED ? (header){"WWW-Authenticate", "Bearer"} : (header){0};
}

void send_rejection(http_connection *connection) {
    int status = connection->reject_status;
    struct evbuffer *body = record_error(connection, status, NULL, connection->reject_reason);
    struct evbuffer *message = evbuffer_new();
    evbuffer_add_printf(message, "HTTP/1.1 %d Refused\r\nContent-Type: application/json\r\n",
                        status);
    header advice = advice_header(status);
    if (advice.name)
        evbuffer_add_printf(message, "%s: %s\r\n", advice.name, advice.value);
    evbuffer_add_printf(message, "Content-Length: %zu\r\nConnection: close\r\n\r\n",
                        evbuffer_get_length(body));
    evbuffer_add_buffer(message, body);
    evbuffer_write(message, bufferevent_getfd(connection->io));
    shutdown(bufferevent_getfd(connection->io), SHUT_WR);
    evbuffer_free(message);
    evbuffer_free(body);
}

static void set_header(const http_connection *connection, const char *name, const char *value) {
    evhttp_add_header(evhttp_request_get_output_headers(connection->request), name, value);
}

/* Clears and returns the connection's request. This must come before the response is ended, because
 * ending it may free the connection. */
static struct evhttp_request *detach_request(http_connection *connection) {
    struct evhttp_request *request = connection->request;
    connection->request = NULL;
    return request;
}

/* Sends a whole response, without its body for a HEAD request, and frees `body`. */
static void send_response(http_connection *connection, int status, const char *content_type,
                          struct evbuffer *body) {
    set_header(connection, "Content-Type", content_type);
    bool is_head = evhttp_request_get_command(connection->request) == EVHTTP_REQ_HEAD;
    evhttp_send_reply(detach_request(connection), status, NULL, is_head ? NULL : body);
    evbuffer_free(body);
}

void http_respond(http_connection *connection, const char *content_type, struct evbuffer *body) {
    if (body)
        send_response(connection, HTTP_OK, content_type, body);
    else
        http_send_error(connection, HTTP_SERVUNAVAIL, OUT_OF_MEMORY_MESSAGE);
}

void http_send_events(http_connection *connection, struct evbuffer *events, int count) {
    connection->events = count;
    evhttp_send_reply_chunk(connection->request, events);
    evbuffer_free(events);
}

void http_send_coded_error(http_connection *connection, int status, const char *code,
                           const char *message) {
    struct evbuffer *body = record_error(connection, status, code, message);
    if (connection->is_streaming) {
        http_send_events(connection, body, connection->events + 1);
        http_end_stream(connection);
        return;
    }
    header advice = advice_header(status);
    if (advice.name)
        set_header(connection, advice.name, advice.value);
    send_response(connection, status, "application/json", body);
}

void http_send_error(http_connection *connection, int status, const char *format, ...) {
    char message[sizeof(ls_error)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    http_send_coded_error(connection, status, NULL, message);
}

void http_fail_all(http_server *server, int status, const char *message) {
    for (http_connection *connection = LIST_FIRST(&server->connections), *next; connection;
         connection = next) {
        next = LIST_NEXT(connection, link);
        if (!connection->request)
            continue;
        connection->on_disconnect(connection->context);
        http_send_error(connection, status, "%s", message);
    }
}

void http_start_stream(http_connection *connection) {
    connection->is_streaming = true;
    connection->events = 0;
    set_header(connection, "Content-Type", "text/event-stream");
    set_header(connection, "Cache-Control", "no-cache");
    set_header(connection, "X-Accel-Buffering", "no"); /* or nginx would buffer the stream */
    /* HTTP/1.0 has no chunked encoding, so only closing the connection can end its stream. With the
     * client's keep-alive header left in place, evhttp would send a Content-Length instead. */
    if (connection->request->major == 1 && connection->request->minor == 0)
        evhttp_remove_header(evhttp_request_get_input_headers(connection->request), "Connection");
    evhttp_send_reply_start(connection->request, HTTP_OK, NULL);
}

void send_keep_alive(http_connection *connection) {
    struct evbuffer *comment = copy_to_buffer(ls_span_of(": keep-alive\n\n"));
    if (comment)
        http_send_events(connection, comment, connection->events);
}

bool http_is_congested(const http_connection *connection) {
    return evbuffer_get_length(bufferevent_get_output(connection->io)) > CONGESTED_BYTES;
}

void http_end_stream(http_connection *connection) {
    evhttp_send_reply_end(detach_request(connection));
}
