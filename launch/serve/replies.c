#include "launch/serve/connection.h"

#include <event2/http_struct.h>
#include <stdarg.h>
#include <stdlib.h>

#include "launch/api/outcome.h"

enum { CONGESTED_BYTES = 64 << 10 };

static int append_piece(const char *piece, size_t bytes, void *buffer) {
    ls_append(buffer, (ls_span){piece, bytes});
    return 0;
}

struct evbuffer *json_body(json_t *value) {
    ls_buffer text = {0};
    /* Nine digits give any fp32 back exactly. */
    json_dump_callback(value, append_piece, &text, JSON_COMPACT | JSON_REAL_PRECISION(9));
    json_decref(value);
    struct evbuffer *body = evbuffer_new();
    evbuffer_add(body, text.text, text.bytes);
    free(text.text);
    return body;
}

json_t *note_refusal(http_server *server, int status, const char *message) {
    server->counts.refusals[status]++;
    const char *type = status == HTTP_UNAUTHORIZED ? "authentication_error"
                       : status == HTTP_TOO_MANY   ? "rate_limit_error"
                       : status >= HTTP_INTERNAL   ? "server_error"
                                                   : "invalid_request_error";
    return json_pack("{s:{s:o, s:s, s:n, s:i}}", "error", "message", string_of(ls_span_of(message)),
                     "type", type, "param", "code", status);
}

void send_verdict(http_call *call) {
    struct evbuffer *body = json_body(note_refusal(call->server, call->verdict, call->reason));
    struct evbuffer *reply = evbuffer_new();
    evbuffer_add_printf(reply,
                        "HTTP/1.1 %d Refused\r\nContent-Type: application/json\r\n%s"
                        "Content-Length: %zu\r\nConnection: close\r\n\r\n",
                        call->verdict, call->verdict == HTTP_TOO_MANY ? "Retry-After: 1\r\n" : "",
                        evbuffer_get_length(body));
    evbuffer_add_buffer(reply, body);
    evbuffer_write(reply, bufferevent_getfd(call->wire));
    shutdown(bufferevent_getfd(call->wire), SHUT_WR);
    evbuffer_free(reply);
    evbuffer_free(body);
}

static void set_header(const http_call *call, const char *name, const char *value) {
    evhttp_add_header(evhttp_request_get_output_headers(call->request), name, value);
}

/* Ending a reply may free the call. */
static struct evhttp_request *let_go(http_call *call) {
    struct evhttp_request *request = call->request;
    call->request = NULL;
    return request;
}

static void reply(http_call *call, int status, const char *content_type, struct evbuffer *body) {
    set_header(call, "Content-Type", content_type);
    bool bare = evhttp_request_get_command(call->request) == EVHTTP_REQ_HEAD;
    evhttp_send_reply(let_go(call), status, NULL, bare ? NULL : body);
    evbuffer_free(body);
}

void http_reply(http_call *call, const char *content_type, struct evbuffer *body) {
    reply(call, HTTP_OK, content_type, body);
}

void http_refuse(http_call *call, int status, const char *format, ...) {
    char message[sizeof(ls_error)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    json_t *refusal = note_refusal(call->server, status, message);
    if (call->streams) {
        http_send(call, refusal);
        http_end(call);
        return;
    }
    if (status == HTTP_TOO_MANY || status == HTTP_SERVUNAVAIL)
        set_header(call, "Retry-After", "1");
    if (status == HTTP_UNAUTHORIZED)
        set_header(call, "WWW-Authenticate", "Bearer");
    reply(call, status, "application/json", json_body(refusal));
}

void http_refuse_all(http_server *server, int status, const char *message) {
    for (http_call *call = LIST_FIRST(&server->connections), *next; call; call = next) {
        next = LIST_NEXT(call, link);
        if (!call->request)
            continue;
        call->on_leave(call->context);
        http_refuse(call, status, "%s", message);
    }
}

void http_start_stream(http_call *call) {
    call->streams = true;
    set_header(call, "Content-Type", "text/event-stream");
    set_header(call, "Cache-Control", "no-cache");
    set_header(call, "X-Accel-Buffering", "no");
    /* HTTP/1.0 has no chunks: only closing ends its stream, and evhttp would promise a length. */
    if (call->request->major == 1 && call->request->minor == 0)
        evhttp_remove_header(evhttp_request_get_input_headers(call->request), "Connection");
    evhttp_send_reply_start(call->request, HTTP_OK, NULL);
}

static void send_block(http_call *call, const char *start, struct evbuffer *rest) {
    evbuffer_prepend(rest, start, strlen(start));
    evbuffer_add(rest, "\n\n", 2);
    evhttp_send_reply_chunk(call->request, rest);
    evbuffer_free(rest);
}

void http_send(http_call *call, json_t *event) {
    send_block(call, "data: ", json_body(event));
}

void send_keep_alive(http_call *call) {
    send_block(call, ": keep-alive", evbuffer_new());
}

bool http_is_congested(const http_call *call) {
    return evbuffer_get_length(bufferevent_get_output(call->wire)) > CONGESTED_BYTES;
}

void http_end(http_call *call) {
    send_block(call, "data: [DONE]", evbuffer_new());
    evhttp_send_reply_end(let_go(call));
}
