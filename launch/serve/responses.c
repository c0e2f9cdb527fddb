/* Writes HTTP responses: whole ones, errors, and streams of server-sent events. */
#include "launch/serve/connection.h"

#include <event2/http_struct.h>
#include <stdarg.h>
#include <stdlib.h>

#include "launch/serve/request_log.h"

enum { CONGESTED_BYTES = 64 << 10 };
enum { MAX_COMMON_HEADERS = 6 };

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

/* Lists the headers that any response with this status has, and returns their number. */
static int list_common_headers(const http_connection *connection, int status,
                               header list[MAX_COMMON_HEADERS]) {
    const header_summary *request = &connection->headers;
    int count = 0;
    list[count++] = (header){"X-Request-Id", request->request_id};
    if (request->endpoint && request->endpoint->request_id_header)
        list[count++] = (header){request->endpoint->request_id_header, request->request_id};
    if (status == HTTP_TOO_MANY || status == HTTP_SERVUNAVAIL)
        list[count++] = (header){"Retry-After", "1"};
    else if (status == HTTP_UNAUTHORIZED)
        list[count++] = (header){"WWW-Authenticate", "Bearer"};
    if (connection->server->settings.cors_origin_count > 0)
        list[count++] = (header){"Vary", "Origin"};
    if (request->allowed_origin) {
        list[count++] = (header){"Access-Control-Allow-Origin", request->allowed_origin};
        list[count++] = (header){"Access-Control-Expose-Headers", "*"};
    }
    return count;
}

void send_rejection(http_connection *connection) {
    int status = connection->reject_status;
    struct evbuffer *body = record_error(connection, status, NULL, connection->reject_reason);
    struct evbuffer *message = evbuffer_new();
    evbuffer_add_printf(message, "HTTP/1.1 %d Refused\r\nContent-Type: application/json\r\n",
                        status);
    header headers[MAX_COMMON_HEADERS];
    int count = list_common_headers(connection, status, headers);
    for (int i = 0; i < count; i++)
        evbuffer_add_printf(message, "%s: %s\r\n", headers[i].name, headers[i].value);
    evbuffer_add_printf(message, "Content-Length: %zu\r\nConnection: close\r\n\r\n",
                        evbuffer_get_length(body));
    evbuffer_add_buffer(message, body);
    log_request(connection, status);
    evbuffer_write(message, bufferevent_getfd(connection->io));
    shutdown(bufferevent_getfd(connection->io), SHUT_WR);
    evbuffer_free(message);
    evbuffer_free(body);
}

static void set_header(const http_connection *connection, const char *name, const char *value) {
    evhttp_add_header(evhttp_request_get_output_headers(connection->request), name, value);
}

static void set_common_headers(const http_connection *connection, int status) {
    header headers[MAX_COMMON_HEADERS];
    int count = list_common_headers(connection, status, headers);
    for (int i = 0; i < count; i++)
        set_header(connection, headers[i].name, headers[i].value);
}

/* Logs the connection's request, and clears and returns it. This must come before the response is
 * ended, because ending it may free the connection. */
static struct evhttp_request *detach_request(http_connection *connection, int status) {
    log_request(connection, status);
    struct evhttp_request *request = connection->request;
    connection->request = NULL;
    return request;
}

/* Sends a whole response, without its body for a HEAD request, and frees `body`. */
static void send_response(http_connection *connection, int status, const char *content_type,
                          struct evbuffer *body) {
    set_header(connection, "Content-Type", content_type);
    set_common_headers(connection, status);
    bool is_head = evhttp_request_get_command(connection->request) == EVHTTP_REQ_HEAD;
    evhttp_send_reply(detach_request(connection, status), status, NULL, is_head ? NULL : body);
    evbuffer_free(body);
}

void http_respond(http_connection *connection, const char *content_type, struct evbuffer *body) {
    if (body)
        send_response(connection, HTTP_OK, content_type, body);
    else
        http_send_error(connection, HTTP_SERVUNAVAIL, OUT_OF_MEMORY_MESSAGE);
}

bool http_answer_preflight(http_connection *connection) {
    struct evkeyvalq *asked = evhttp_request_get_input_headers(connection->request);
    if (evhttp_request_get_command(connection->request) != EVHTTP_REQ_OPTIONS ||
        !connection->headers.allowed_origin ||
        !evhttp_find_header(asked, "Access-Control-Request-Method"))
        return false;
    /* The SDKs send many headers of their own, and a wildcard would not cover Authorization. */
    const char *names = evhttp_find_header(asked, "Access-Control-Request-Headers");
    if (names)
        set_header(connection, "Access-Control-Allow-Headers", names);
    set_header(connection, "Access-Control-Allow-Methods", "GET, HEAD, POST");
    set_header(connection, "Access-Control-Max-Age", "600");
    send_response(connection, HTTP_NOCONTENT, "text/plain", evbuffer_new());
    return true;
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
        evhttp_send_reply_end(detach_request(connection, status));
    } else {
        send_response(connection, status, "application/json", body);
    }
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
    set_common_headers(connection, HTTP_OK);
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
    evhttp_send_reply_end(detach_request(connection, HTTP_OK));
}
