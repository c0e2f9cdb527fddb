/* Writes HTTP responses: whole ones, errors, and streams of server-sent events. */
#include "launch/serve/connection.h"

#include <event2/http_struct.h>
#include <stdarg.h>
#include <stdlib.h>

#include "launch/api/request_output.h"

enum { CONGESTED_BYTES = 64 << 10 };

/* Jansson's dump callback: appends to an ls_buffer, and returns 0 for success. */
static int append_json_text(const char *piece, size_t bytes, void *buffer) {
    ls_append(buffer, (ls_span){piece, bytes});
    return 0;
}

struct evbuffer *json_body(json_t *value) {
    ls_buffer text = {0};
    /* Nine significant digits are enough for any fp32 value to be read back exactly. */
    json_dump_callback(value, append_json_text, &text, JSON_COMPACT | JSON_REAL_PRECISION(9));
    json_decref(value);
    struct evbuffer *body = evbuffer_new();
    evbuffer_add(body, text.text, text.bytes);
    free(text.text);
    return body;
}

static const char *openai_error_type(int status) {
    if (status == HTTP_UNAUTHORIZED)
        return "authentication_error";
    if (status == HTTP_TOO_MANY)
        return "rate_limit_error";
    return status >= HTTP_INTERNAL ? "server_error" : "invalid_request_error";
}

json_t *record_error(http_server *server, int status, const char *message) {
    server->counts.errors_by_status[status]++;
    return json_pack("{s:{s:o, s:s, s:n, s:i}}", "error", "message",
                     to_json_string(ls_span_of(message)), "type", openai_error_type(status),
                     "param", "code", status);
}

void send_rejection(http_connection *connection) {
    struct evbuffer *body = json_body(
        record_error(connection->server, connection->reject_status, connection->reject_reason));
    struct evbuffer *response = evbuffer_new();
    evbuffer_add_printf(response,
                        "HTTP/1.1 %d Refused\r\nContent-Type: application/json\r\n%s"
                        "Content-Length: %zu\r\nConnection: close\r\n\r\n",
                        connection->reject_status,
                        connection->reject_status == HTTP_TOO_MANY ? "Retry-After: 1\r\n" : "",
                        evbuffer_get_length(body));
    evbuffer_add_buffer(response, body);
    evbuffer_write(response, bufferevent_getfd(connection->io));
    shutdown(bufferevent_getfd(connection->io), SHUT_WR);
    evbuffer_free(response);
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
    send_response(connection, HTTP_OK, content_type, body);
}

void http_send_error(http_connection *connection, int status, const char *format, ...) {
    char message[sizeof(ls_error)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    json_t *error_json = record_error(connection->server, status, message);
    if (connection->is_streaming) {
        http_send_event(connection, error_json);
        http_end_stream(connection);
        return;
    }
    if (status == HTTP_TOO_MANY || status == HTTP_SERVUNAVAIL)
        set_header(connection, "Retry-After", "1");
    if (status == HTTP_UNAUTHORIZED)
        set_header(connection, "WWW-Authenticate", "Bearer");
    send_response(connection, status, "application/json", json_body(error_json));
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
    set_header(connection, "Content-Type", "text/event-stream");
    set_header(connection, "Cache-Control", "no-cache");
    set_header(connection, "X-Accel-Buffering", "no"); /* or nginx would buffer the stream */
    /* HTTP/1.0 has no chunked encoding, so only closing the connection can end its stream. With the
     * client's keep-alive header left in place, evhttp would send a Content-Length instead. */
    if (connection->request->major == 1 && connection->request->minor == 0)
        evhttp_remove_header(evhttp_request_get_input_headers(connection->request), "Connection");
    evhttp_send_reply_start(connection->request, HTTP_OK, NULL);
}

/* Sends `prefix`, `rest` and the blank line that ends a server-sent event. It frees `rest`. */
static void send_event_block(http_connection *connection, const char *prefix,
                             struct evbuffer *rest) {
    evbuffer_prepend(rest, prefix, strlen(prefix));
    evbuffer_add(rest, "\n\n", 2);
    evhttp_send_reply_chunk(connection->request, rest);
    evbuffer_free(rest);
}

void http_send_event(http_connection *connection, json_t *event) {
    send_event_block(connection, "data: ", json_body(event));
}

void send_keep_alive(http_connection *connection) {
    send_event_block(connection, ": keep-alive", evbuffer_new());
}

bool http_is_congested(const http_connection *connection) {
    return evbuffer_get_length(bufferevent_get_output(connection->io)) > CONGESTED_BYTES;
}

void http_end_stream(http_connection *connection) {
    send_event_block(connection, "data: [DONE]", evbuffer_new());
    evhttp_send_reply_end(detach_request(connection));
}
