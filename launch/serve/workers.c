/* The worker threads. They do the work whose size a client chooses, which would stall the HTTP
 * event loop or the engine: parsing and tokenizing bodies, and serialising whole responses. Large
 * bodies and responses have a pool of their own, LARGE_POOL, so that they delay only each other. */
#include "launch/serve/server.h"

#include <sys/resource.h>
#include <unistd.h>

#include "base/numbers.h"

enum { LARGE_POOL_NICENESS = 10 };

/* Builds the response of /detokenize. */
static bool build_detokenize_response(request_state *request, ls_fields *fields) {
    request_reader *reader = &request->server->reader;
    if (!json_is_array(ls_field(fields, "tokens")))
        ls_fields_reject(fields, "tokens", ls_field(fields, "tokens"), "a list of token ids");
    int count = 0;
    int32_t *ids = ls_field_tokens(fields, "tokens", &count);
    char *text = NULL;
    size_t bytes = 0;
    if (!fields->failed && get_tokenizer(reader, fields->error))
        text = ls_tokenizer_text(reader->tokenizer, ids, count, &bytes, fields->error);
    if (text)
        request->response_body =
            json_body(json_pack("{s:o}", "prompt", to_json_string((ls_span){text, bytes})));
    free(text);
    free(ids);
    return request->response_body != NULL;
}

/* Builds the response of /tokenize. */
static bool build_tokenize_response(request_state *request, json_t *body) {
    request_reader *reader = &request->server->reader;
    if (!read_request(reader, body, FOR_TOKENIZE, &request->parsed, &request->error))
        return false;
    const parsed_prompt *prompt = request->parsed.prompts;
    request->response_body = json_body(
        json_pack("{s:I, s:i, s:o}", "count", (json_int_t)prompt->tokens.count, "max_model_len",
                  reader->max_context, "tokens", prompt_ids_json(prompt)));
    return true;
}

/* Reads a completion or a chat, and checks that the engine can run it. */
static bool prepare_generation(request_state *request, json_t *body) {
    server *self = request->server;
    parsed_request *parsed = &request->parsed;
    request_purpose purpose = request->endpoint == CHAT_ENDPOINT ? FOR_CHAT : FOR_COMPLETION;
    if (!read_request(&self->reader, body, purpose, parsed, &request->error))
        return false;
    /* Only requests with the same tenant string share cached prefixes. It starts with the API key's
     * index, so that a `cache_salt` divides a key's cache further and can never reach another's. */
    char *tenant = ls_format("%d:%s", request->key_index, parsed->tenant ? parsed->tenant : "");
    free(parsed->tenant);
    parsed->tenant = tenant;
    parsed->settings.tenant = tenant;
    if (!parsed->wants_text) /* or the response would be empty */
        parsed->wants_token_ids = true;
    return check_request(self->engine, parsed, &request->error);
}

/* Does what the request's endpoint asks for with its JSON body. Returns 0, or the HTTP status of
 * the error that it has put in the request. */
static int handle_body(request_state *request, json_t *body) {
    const json_t *served_name = request->server->model_name;
    ls_fields fields = {.object = body, .error = &request->error};
    const char *model = ls_field_text(&fields, "model", "");
    if (*model && !json_equal(ls_field(&fields, "model"), served_name)) {
        ls_error_set(&request->error, "the model \"%.200s\" does not exist; this server has \"%s\"",
                     model, json_string_value(served_name));
        return HTTP_NOTFOUND;
    }
    if (fields.failed)
        return HTTP_BADREQUEST;
    bool ok = false;
    if (request->endpoint == DETOKENIZE_ENDPOINT)
        ok = build_detokenize_response(request, &fields);
    else if (request->endpoint == TOKENIZE_ENDPOINT)
        ok = build_tokenize_response(request, body);
    else
        ok = prepare_generation(request, body);
    return ok ? 0 : HTTP_BADREQUEST;
}

/* Parses the request's body as JSON and handles it, setting `error_status` on a failure. */
static void read_body(request_state *request) {
    const char *text = (const char *)evbuffer_pullup(request->body, -1); /* NULL if it is empty */
    size_t bytes = evbuffer_get_length(request->body);
    json_t *body = parse_body((ls_span){text ? text : "", bytes}, &request->error);
    request->error_status = body ? handle_body(request, body) : HTTP_BADREQUEST;
    json_decref(body);
}

/* Does a message's work, unless the client has gone. A request that still has to generate goes on
 * to the engine loop, and any other goes back to the event loop. */
static void handle_message(server *self, const thread_message *message) {
    request_state *request = message->request;
    if (request->abandoned) {
        send_message(&self->event_loop_queue, REQUEST_HANDED_BACK, request);
        return;
    }
    if (message->kind == PARSE_BODY)
        read_body(request);
    else /* BUILD_RESPONSE */
        request->response_body = json_body(full_response(&request->response));
    if (request->error_status || request->response_body)
        send_message(&self->event_loop_queue, REQUEST_HANDED_BACK, request);
    else
        send_message(&self->engine_queue, SUBMIT_REQUEST, request);
}

/* A worker's main function: handles its pool's messages until STOP_THREAD. */
static void *run_worker(void *context) {
    const worker *self = context;
    /* Large work gets a lower priority, since decoding on the CPU needs the same cores. */
    if (self->pool == LARGE_POOL)
        setpriority(PRIO_PROCESS, gettid(), getpriority(PRIO_PROCESS, 0) + LARGE_POOL_NICENESS);
    bool stopped = false;
    while (!stopped) {
        thread_message *message = receive_message(&self->server->worker_queues[self->pool]);
        stopped = message->kind == STOP_THREAD;
        if (!stopped)
            handle_message(self->server, message);
        free(message);
    }
    return NULL;
}

void start_workers(server *self) {
    for (int pool = 0; pool < WORKER_POOLS; pool++)
        init_queue(&self->worker_queues[pool], NULL);
    for (int i = 0; i < LS_COUNT(self->workers); i++) {
        self->workers[i] = (worker){.server = self, .pool = i % WORKER_POOLS};
        self->workers[i].thread = ls_start_thread(run_worker, &self->workers[i]);
    }
}

void stop_workers(server *self) {
    for (int i = 0; i < LS_COUNT(self->workers); i++)
        send_message(&self->worker_queues[self->workers[i].pool], STOP_THREAD, NULL);
    for (int i = 0; i < LS_COUNT(self->workers); i++)
        pthread_join(self->workers[i].thread, NULL);
}
