/* Routes HTTP requests by their path. GET requests are answered here, and POST requests go on to a
 * worker thread. Each require_ function returns true if the request may go on, and otherwise sends
 * the error. A "draining" server is finishing its open requests before it exits. */
#include "launch/serve/server.h"

static const char json_content_type[] = "application/json", models_path[] = "/v1/models";

/* Returns the entry of /v1/models for one of the model's names. */
static json_t *describe_model(const server *self, json_t *name) {
    return json_pack("{s:O, s:s, s:I, s:s, s:i}", "id", name, "object", "model", "created",
                     (json_int_t)self->started, "owned_by", "lockstep", "max_model_len",
                     self->reader.max_context);
}

static json_t *list_models(const server *self) {
    json_t *entries = json_array();
    for (size_t i = 0; i < json_array_size(self->model_names); i++)
        json_array_append_new(entries, describe_model(self, json_array_get(self->model_names, i)));
    return json_pack("{s:s, s:o}", "object", "list", "data", entries);
}

/* `methods` is a mask of EVHTTP_REQ_ flags, and `names` lists them for the Allow header. */
static bool require_method(http_connection *connection, unsigned methods, const char *names) {
    if (evhttp_request_get_command(http_request(connection)) & methods)
        return true;
    evhttp_add_header(evhttp_request_get_output_headers(http_request(connection)), "Allow", names);
    http_send_error(connection, HTTP_BADMETHOD, "method not allowed; this path takes %s", names);
    return false;
}

static bool require_get(http_connection *connection) {
    return require_method(connection, EVHTTP_REQ_GET | EVHTTP_REQ_HEAD, "GET, HEAD");
}

static bool require_not_draining(const server *self, http_connection *connection) {
    if (self->draining)
        http_send_error(connection, HTTP_SERVUNAVAIL, "the server is shutting down");
    return !self->draining;
}

/* Returns the served name in a path /v1/models/NAME, or NULL. */
static json_t *model_at_path(const server *self, const char *path) {
    size_t length = strlen(models_path);
    if (strncmp(path, models_path, length) != 0 || path[length] != '/')
        return NULL;
    return find_model_name(&self->service, ls_span_of(path + length + 1));
}

static void send_metrics(const server *self, http_connection *connection) {
    if (require_get(connection))
        http_respond(connection, "text/plain; version=0.0.4; charset=utf-8",
                     print_metrics(&self->metrics, http_get_counts(self->http),
                                   json_string_value(self->service.model_name)));
}

/* Routes a request that has passed the access check. `key_index` says which API key it came
 * with. */
static void route_authorised(server *self, http_connection *connection, const char *path,
                             int key_index) {
    const endpoint *target = find_endpoint(ls_span_of(path));
    json_t *model = model_at_path(self, path);
    if (target) {
        if (require_method(connection, EVHTTP_REQ_POST, "POST") &&
            require_not_draining(self, connection))
            begin_request(self, connection, target, key_index);
    } else if (strcmp(path, "/metrics") == 0) {
        send_metrics(self, connection);
    } else if (strcmp(path, "/version") == 0) {
        if (require_get(connection))
            http_respond(connection, json_content_type,
                         json_body(json_pack("{s:s}", "version", ls_version)));
    } else if (strcmp(path, models_path) == 0) {
        if (require_get(connection))
            http_respond(connection, json_content_type, json_body(list_models(self)));
    } else if (model) {
        if (require_get(connection))
            http_respond(connection, json_content_type, json_body(describe_model(self, model)));
    } else {
        http_send_error(connection, HTTP_NOTFOUND, "there is no endpoint at %.200s", path);
    }
}

void route_request(void *context, http_connection *connection) {
    server *self = context;
    if (http_answer_preflight(connection)) /* a browser sends no key with it */
        return;
    const char *encoded =
        evhttp_uri_get_path(evhttp_request_get_evhttp_uri(http_request(connection)));
    char *path = evhttp_uridecode(encoded ? encoded : "", false, NULL);
    http_set_endpoint(connection, find_endpoint(ls_span_of(path)));
    if (strcmp(path, "/health") == 0) { /* it never needs an API key */
        if (require_get(connection) && require_not_draining(self, connection))
            http_respond(connection, "text/plain", evbuffer_new());
    } else if (strcmp(path, "/metrics") == 0 && self->given->public_metrics &&
               !self->listener.local_only) {
        send_metrics(self, connection);
    } else {
        int key_index = authorise(&self->listener, connection);
        if (key_index >= 0)
            route_authorised(self, connection, path, key_index);
    }
    free(path);
}
