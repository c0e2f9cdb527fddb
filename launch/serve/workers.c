/* The worker threads. They do the work whose size a client chooses, which would stall the HTTP
 * event loop or the engine: parsing and tokenizing bodies, and serialising large output. Large
 * bodies and responses have a pool of their own, LARGE_POOL, so that they delay only each other. */
#include "launch/serve/server.h"

#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/numbers.h"
#include "base/overflow.h"
#include "text/chat/chat.h"

enum {
    LARGE_POOL_NICENESS = 10,
    /* Token ids may stand for this many times --max-body of text. Ordinary text is no longer than
     * its ids are as JSON, but one token can be hundreds of bytes. */
    MAX_DECODED_BODIES = 4,
    /* Parsing and tokenizing a body takes at most this multiple of its size in memory. */
    WORKING_MEMORY_MULTIPLE = 40,
    /* Detokenizing takes at most this multiple of the text's size in memory. */
    DECODING_MEMORY_MULTIPLE = 6,
    /* The limit on a request's estimate_copied_bytes, if it has several prompts. */
    MAX_COPIED_BYTES = 16 << 20,
};

static void fail_as_out_of_memory(request_state *request) {
    request->error_status = HTTP_SERVUNAVAIL;
    request->error_code = NULL;
    ls_error_set(&request->error, OUT_OF_MEMORY_MESSAGE);
}

bool check_memory(request_state *request, size_t bytes) {
    if (bytes <= SMALL_MESSAGE_BYTES || can_allocate(bytes))
        return true;
    fail_as_out_of_memory(request);
    return false;
}

/* Returns the size of the text that a list of token ids stands for. Other values count as empty. */
static size_t decoded_bytes(const ls_tokenizer *tokenizer, const json_t *ids) {
    size_t total = 0;
    for (size_t i = 0; i < json_array_size(ids); i++) {
        int32_t id = (int32_t)json_integer_value(json_array_get(ids, i));
        size_t bytes = 0;
        if (json_is_integer(json_array_get(ids, i)))
            free(ls_tokenizer_bytes(tokenizer, &id, 1, /*skip_special=*/false, &bytes));
        total += bytes;
    }
    return total;
}

/* Refuses to detokenize a list of token ids, or a list of such lists, whose text is too large
 * for the limit or for the memory that is left. */
static bool check_decoded_size(request_state *request, const json_t *ids) {
    const server *self = request->server;
    const ls_tokenizer *tokenizer = self->reader.tokenizer;
    if (!tokenizer)
        return true;
    size_t bytes = decoded_bytes(tokenizer, ids);
    for (size_t i = 0; i < json_array_size(ids); i++)
        bytes += decoded_bytes(tokenizer, json_array_get(ids, i));
    if (bytes / MAX_DECODED_BODIES > self->given->max_body_bytes)
        return ls_fail(
            &request->error,
            "the token ids stand for %s of text, more than %d times the server's --max-body",
            ls_size(bytes).text, MAX_DECODED_BODIES);
    return check_memory(request, DECODING_MEMORY_MULTIPLE * bytes);
}

/* Writes the response of /detokenize. */
static bool write_detokenize_response(request_state *request, ls_fields *fields) {
    request_reader *reader = &request->server->reader;
    if (!json_is_array(ls_field(fields, "tokens")))
        ls_fields_reject(fields, "tokens", ls_field(fields, "tokens"), "a list of token ids");
    int count = 0;
    int32_t *ids = ls_field_tokens(fields, "tokens", &count);
    char *text = NULL;
    size_t bytes = 0;
    if (!fields->failed && get_tokenizer(reader, fields->error) &&
        check_decoded_size(request, ls_field(fields, "tokens")))
        text = ls_tokenizer_text(reader->tokenizer, ids, count, &bytes, fields->error);
    free(ids);
    if (!text)
        return false;
    write_json(&request->output, NULL,
               json_pack("{s:o}", "prompt", json_stringn_nocheck(text, bytes)));
    free(text);
    return true;
}

/* Writes the response of /tokenize. */
static bool write_tokenize_response(request_state *request, json_t *body) {
    request_reader *reader = &request->server->reader;
    if (!read_request(reader, body, FOR_TOKENIZE, &request->parsed, &request->error))
        return false;
    const parsed_prompt *prompt = request->parsed.prompts;
    json_writer *out = &request->output;
    write_open(out, NULL, "{");
    write_json(out, "count", json_integer((json_int_t)prompt->tokens.count));
    write_json(out, "max_model_len", json_integer(reader->max_context));
    write_prompt_ids(out, "tokens", prompt);
    write_close(out, "}");
    return true;
}

/* If the engine has refused a request that overflows the context or --max-input-tokens, this puts
 * OpenAI's code and wording before the engine's message. Clients look for them to start a fallback:
 * LangChain for the code, and LiteLLM for "maximum context length is". */
static void mark_context_overflow(request_state *request) {
    const server *self = request->server;
    int max_input = self->given->settings.max_input_tokens, max_context = self->reader.max_context;
    const char *input = request->parsed.is_chat ? "messages" : "prompt";
    ls_error *error = &request->error;
    for (int i = 0; i < request->parsed.prompt_count; i++) {
        const parsed_prompt *prompt = &request->parsed.prompts[i];
        size_t tokens = prompt->tokens.count, total = tokens + prompt->max_tokens;
        ls_overflow overflow = ls_find_overflow(tokens, prompt->max_tokens, max_input, max_context);
        if (overflow == LS_INPUT_OVERFLOW)
            ls_error_set(error,
                         "This model's maximum context length is %d tokens. However, your %s "
                         "resulted in %zu tokens. Please reduce the length of the %s. (%s)",
                         LS_MIN(max_input, max_context), input, tokens, input, error->message);
        else if (overflow == LS_CONTEXT_OVERFLOW)
            ls_error_set(error,
                         "This model's maximum context length is %d tokens. However, you requested "
                         "%zu tokens (%zu in the %s, %d in the completion). Please reduce the "
                         "length of the %s or completion. (%s)",
                         max_context, total, tokens, input, prompt->max_tokens, input,
                         error->message);
        else
            continue;
        request->error_code = "context_length_exceeded";
        return;
    }
}

/* Refuses a request whose many prompts would each need a copy of large settings. */
static bool check_copied_size(const parsed_request *parsed, ls_error *error) {
    size_t bytes = estimate_copied_bytes(parsed);
    return parsed->prompt_count == 1 || bytes <= MAX_COPIED_BYTES ||
           ls_fail(error,
                   "stop, stop_token_ids and logit_bias would take %s of memory for %d prompts, "
                   "and the limit is %s; send fewer prompts in one request",
                   ls_size(bytes).text, parsed->prompt_count, ls_size(MAX_COPIED_BYTES).text);
}

/* Reads a completion or a chat, and checks that the engine can run it. */
static bool prepare_generation(request_state *request, json_t *body) {
    server *self = request->server;
    parsed_request *parsed = &request->parsed;
    request_purpose purpose = request->endpoint == CHAT_ENDPOINT ? FOR_CHAT : FOR_COMPLETION;
    if (!read_request(&self->reader, body, purpose, parsed, &request->error) ||
        !check_copied_size(parsed, &request->error))
        return false;
    /* Only requests with the same tenant string share cached prefixes. It starts with the API key's
     * index, so that a `cache_salt` divides a key's cache further and can never reach another's. */
    char *tenant = ls_format("%d:%s", request->key_index, parsed->tenant ? parsed->tenant : "");
    free(parsed->tenant);
    parsed->tenant = tenant;
    parsed->settings.tenant = tenant;
    if (!parsed->wants_text) /* or the response would be empty */
        parsed->wants_token_ids = true;
    if (check_request(self->engine, parsed, &request->error))
        return true;
    mark_context_overflow(request);
    return false;
}

/* Does what the request's endpoint asks for with its JSON body. A failure puts its error in the
 * request, and sets `error_status` unless that is 400. */
static bool handle_body(request_state *request, json_t *body) {
    const json_t *served_name = request->server->model_name;
    ls_fields fields = {.object = body, .error = &request->error};
    const char *model = ls_field_text(&fields, "model", "");
    if (*model && !json_equal(ls_field(&fields, "model"), served_name)) {
        ls_error_set(&request->error, "the model \"%.200s\" does not exist; this server has \"%s\"",
                     model, json_string_value(served_name));
        request->error_code = "model_not_found";
        request->error_status = HTTP_NOTFOUND;
        return false;
    }
    bool echoes = json_is_true(ls_field(&fields, "echo"));
    if (fields.failed || (echoes && !check_decoded_size(request, ls_field(&fields, "prompt"))))
        return false;
    /* A chat template may make a prompt that is much larger than the body. */
    size_t max_prompt_bytes = ls_chat_max_prompt_bytes(evbuffer_get_length(request->body));
    if (ls_field(&fields, "messages") &&
        !check_memory(request, WORKING_MEMORY_MULTIPLE * max_prompt_bytes))
        return false;
    if (request->endpoint == DETOKENIZE_ENDPOINT)
        return write_detokenize_response(request, &fields);
    if (request->endpoint == TOKENIZE_ENDPOINT)
        return write_tokenize_response(request, body);
    return prepare_generation(request, body);
}

/* Parses the request's body as JSON and handles it, setting `error_status` on a failure. */
static void read_body(request_state *request) {
    size_t bytes = evbuffer_get_length(request->body);
    const char *text = bytes > 0 ? (const char *)evbuffer_pullup(request->body, -1) : "";
    if (!text) {
        fail_as_out_of_memory(request);
        return;
    }
    if (bytes > SMALL_MESSAGE_BYTES &&
        !check_memory(request, WORKING_MEMORY_MULTIPLE * bytes + PARSED_BODY_EXTRA_BYTES))
        return;
    json_t *body = parse_body((ls_span){text, bytes}, &request->error);
    bool ok = body && handle_body(request, body);
    json_decref(body);
    if (json_allocation_failed())
        fail_as_out_of_memory(request);
    else if (!ok && !request->error_status)
        request->error_status = HTTP_BADREQUEST;
}

/* Reads a body, unless the client has gone. A request that still has to generate goes on to the
 * engine loop, and any other goes back to the event loop. */
static void on_parse_body(server *self, request_state *request) {
    if (!request->abandoned)
        read_body(request);
    bool generates =
        request->endpoint == COMPLETIONS_ENDPOINT || request->endpoint == CHAT_ENDPOINT;
    if (generates && !request->abandoned && !request->error_status) {
        send_message(&self->engine_queue, SUBMIT_REQUEST, request);
        return;
    }
    /* The event loop has no use for what was parsed, and the tokens can be many. */
    free_request(&request->parsed);
    request->parsed = (parsed_request){0};
    send_message(&self->event_loop_queue, REQUEST_HANDED_BACK, request);
}

static void on_write_output(server *self, request_state *request) {
    if (!request->abandoned)
        write_response(&request->output, &request->response, request->is_finished);
    send_message(&self->event_loop_queue, OUTPUT_WRITTEN, request);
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
        if (message->kind == PARSE_BODY)
            on_parse_body(self->server, message->request);
        else if (message->kind == WRITE_OUTPUT)
            on_write_output(self->server, message->request);
        else if (message->kind == TRIM_HEAP)
            malloc_trim(0);
        else /* STOP_THREAD */
            stopped = true;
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
