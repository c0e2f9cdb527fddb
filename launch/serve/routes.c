/* The server's paths, and the answers that need no body. */
#include "launch/serve/server.h"

#include "base/numbers.h"

static const char json_media[] = "application/json", models_path[] = "/v1/models";

static const struct {
    const char *path;
    exchange_kind kind;
} posts[] = {
    {"/v1/completions", COMPLETE},
    {"/v1/chat/completions", CHAT},
    {"/tokenize", TOKENIZE_TEXT},
    {"/detokenize", DETOKENIZE},
};

static json_t *describe_model(const server *self) {
    return json_pack("{s:O, s:s, s:I, s:s, s:i}", "id", self->name, "object", "model", "created",
                     (json_int_t)self->started, "owned_by", "lockstep", "max_model_len",
                     self->reader.max_context);
}

static bool has_method(http_call *call, unsigned methods, const char *names) {
    if (evhttp_request_get_command(http_request(call)) & methods)
        return true;
    evhttp_add_header(evhttp_request_get_output_headers(http_request(call)), "Allow", names);
    http_refuse(call, HTTP_BADMETHOD, "this path takes %s", names);
    return false;
}

static bool is_read(http_call *call) {
    return has_method(call, EVHTTP_REQ_GET | EVHTTP_REQ_HEAD, "GET, HEAD");
}

static bool is_open(const server *self, http_call *call) {
    if (self->draining)
        http_refuse(call, HTTP_SERVUNAVAIL, "the server is shutting down");
    return !self->draining;
}

static bool names_the_model(const server *self, const char *path) {
    size_t length = strlen(models_path);
    return strncmp(path, models_path, length) == 0 && path[length] == '/' &&
           strcmp(path + length + 1, json_string_value(self->name)) == 0;
}

static void route_admitted(server *self, http_call *call, const char *path, int key) {
    for (int i = 0; i < LS_COUNT(posts); i++) {
        if (strcmp(path, posts[i].path) != 0)
            continue;
        if (has_method(call, EVHTTP_REQ_POST, "POST") && is_open(self, call))
            begin_exchange(self, call, posts[i].kind, key);
        return;
    }
    if (strcmp(path, "/metrics") == 0) {
        if (is_read(call))
            http_reply(call, "text/plain; version=0.0.4; charset=utf-8",
                       print_metrics(&self->metrics, http_count(self->http),
                                     json_string_value(self->name)));
    } else if (strcmp(path, models_path) == 0) {
        if (is_read(call))
            http_reply(call, json_media,
                       json_body(json_pack("{s:s, s:[o]}", "object", "list", "data",
                                           describe_model(self))));
    } else if (names_the_model(self, path)) {
        if (is_read(call))
            http_reply(call, json_media, json_body(describe_model(self)));
    } else {
        http_refuse(call, HTTP_NOTFOUND, "there is nothing at %.200s", path);
    }
}

void route_call(void *context, http_call *call) {
    server *self = context;
    const char *spelled = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(http_request(call)));
    char *path = evhttp_uridecode(spelled ? spelled : "", false, NULL);
    int key = 0;
    if (strcmp(path, "/health") == 0) {
        if (is_read(call) && is_open(self, call))
            http_reply(call, "text/plain", evbuffer_new());
    } else if ((key = admit(&self->entrance, call)) >= 0) {
        route_admitted(self, call, path, key);
    }
    free(path);
}
