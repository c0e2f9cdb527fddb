#include "launch/api/call.h"

#include <stdlib.h>

#include "launch/api/common/memory.h"
#include "launch/api/fields/grammars.h"
#include "text/grammar/matcher.h"

enum {
    /* A grammar, or tools, of this size are never refused for the memory that others take. */
    SMALL_BYTES = 256 << 10,
    /* An ordinary grammar's caches stay below this, so a call that has started goes on. */
    ORDINARY_GRAMMAR_BYTES = 4 << 20,
};

api_call make_call(const api_service *service, const endpoint *target) {
    return (api_call){
        .service = service, .endpoint = target, .output.max_bytes = service->max_response_bytes};
}

void free_call(api_call *call) {
    if (call->counted_tool_bytes > 0)
        call->service->limits->tool_bytes -= call->counted_tool_bytes;
    free(call->output.buffer.text);
    free_response(&call->response);
    free_request(&call->parsed);
}

bool fail_call(api_call *call, int status, const char *message) {
    call->error_status = status;
    call->error_code = NULL;
    return ls_fail(&call->error, "%s", message);
}

void rename_chat_field(api_call *call) {
    const char *message = call->error.message;
    for (const field_name *name = call->endpoint->field_names; name && name->chat_words; name++) {
        const char *start = strstr(message, name->chat_words);
        if (start) {
            ls_error_set(&call->error, "%.*s%s%s", (int)(start - message), message, name->own_words,
                         start + strlen(name->chat_words));
            return;
        }
    }
}

void fail_as_too_large(api_call *call) {
    ls_error_set(&call->error,
                 "the response would exceed the server's --max-response of %s; ask for fewer "
                 "choices, tokens or logprobs",
                 ls_size(call->output.max_bytes).text);
    fail_call(call, STATUS_BAD_REQUEST, call->error.message);
}

bool check_memory(api_call *call, size_t bytes) {
    return bytes <= SMALL_MESSAGE_BYTES || can_allocate(bytes) ||
           fail_call(call, STATUS_UNAVAILABLE, OUT_OF_MEMORY_MESSAGE);
}

bool check_output(api_call *call) {
    if (call->error_status)
        return false;
    const request_output *result = &call->response.result;
    if (result->failure)
        fail_call(call, result->non_finite_logits ? STATUS_SERVER_ERROR : STATUS_BAD_REQUEST,
                  result->failure->message);
    else if (call->output.status == WRITER_OVER_LIMIT)
        fail_as_too_large(call);
    else if (call->output.status == WRITER_OUT_OF_MEMORY)
        fail_call(call, STATUS_UNAVAILABLE, OUT_OF_MEMORY_MESSAGE);
    return !call->error_status;
}

json_t *find_model_name(const api_service *service, ls_span name) {
    for (size_t i = 0; i < json_array_size(service->accepted_names); i++) {
        json_t *accepted = json_array_get(service->accepted_names, i);
        if (ls_spans_equal(ls_string_span(accepted), name))
            return accepted;
    }
    return NULL;
}

/* Refuses a body that names a model other than the served one. */
static bool check_model_name(api_call *call, json_t *body) {
    const api_service *service = call->service;
    ls_fields fields = {.object = body, .error = &call->error};
    const char *model = ls_field_text(&fields, "model", "");
    if (!*model || !service->accepted_names ||
        find_model_name(service, ls_string_span(ls_field(&fields, "model"))))
        return !fields.failed;
    call->error_status = STATUS_NOT_FOUND;
    call->error_code = "model_not_found";
    return ls_fail(&call->error, "the model \"%.200s\" does not exist; this server has \"%s\"",
                   model, json_string_value(service->model_name));
}

/* Gives the call its status after a step that has used Jansson. Tells whether it may go on. */
static bool check_step(api_call *call, bool ok) {
    if (json_allocation_failed())
        return fail_call(call, STATUS_UNAVAILABLE, OUT_OF_MEMORY_MESSAGE);
    if (!ok && !call->error_status)
        call->error_status = STATUS_BAD_REQUEST;
    return ok;
}

static size_t grammar_bytes(const api_call *call) {
    return call->parsed.grammar ? ls_grammar_bytes(call->parsed.settings.grammar) : 0;
}

/* Refuses a call with a large grammar while the other grammars in use exceed the limit. */
static bool check_grammar_memory(api_call *call) {
    const api_service *service = call->service;
    call->checked_grammar_bytes = grammar_bytes(call);
    return !service->limits || call->checked_grammar_bytes <= SMALL_BYTES ||
           count_other_grammar_bytes(service->reader->grammars, call->parsed.grammar) <=
               service->limits->max_bytes ||
           fail_call(call, STATUS_TOO_MANY, "too many large grammars are in use; try again later");
}

bool check_grammar_growth(api_call *call) {
    return grammar_bytes(call) < call->checked_grammar_bytes + ORDINARY_GRAMMAR_BYTES ||
           check_grammar_memory(call);
}

/* Counts a call's tools, and refuses large ones while those of other calls exceed the limit. */
static bool reserve_tool_memory(api_call *call) {
    shared_limits *limits = call->service->limits;
    if (!limits)
        return true;
    call->counted_tool_bytes = call->parsed.tool_bytes;
    size_t other_bytes = atomic_fetch_add(&limits->tool_bytes, call->counted_tool_bytes);
    return call->counted_tool_bytes <= SMALL_BYTES || other_bytes <= limits->max_bytes ||
           fail_call(call, STATUS_TOO_MANY,
                     "too many requests with large tools are under way; try again later");
}

bool read_call(api_call *call, json_t *body) {
    const api_service *service = call->service;
    get_tokenizer(service->reader, &(ls_error){0}); /* a response has text if there is one */
    if (!check_step(call, check_model_name(call, body) && call->endpoint->read(call, body)))
        return false;
    call->parsed.wants_blocks = call->endpoint->has_blocks;
    call->parsed.streams &= service->can_stream;
    if (!call->endpoint->generates || service->only_tokenizes)
        return true;
    if (!reserve_tool_memory(call))
        return false;
    if (!needs_grammar(&call->parsed.constraint))
        return check_grammar_memory(call);
    return service->defers_grammars || compile_call_grammar(call);
}

bool compile_call_grammar(api_call *call) {
    const api_service *service = call->service;
    parsed_request *parsed = &call->parsed;
    /* Another call may have compiled it meanwhile. The engine has checked the request only without
     * its grammar. */
    bool ok = find_grammar(service->reader, parsed) ||
              (check_memory(call, LS_GRAMMAR_MAX_COMPILE_BYTES) &&
               compile_grammar(service->reader, parsed, &call->error));
    if (!check_step(call, ok && check_request(service->engine, parsed, &call->error))) {
        rename_chat_field(call);
        return false;
    }
    return check_grammar_memory(call);
}

void start_call_response(api_call *call) {
    const api_service *service = call->service;
    start_response(&call->response, &call->parsed, call->endpoint->id_prefix,
                   service->reader->tokenizer, service->model_name);
}

void write_call_output(api_call *call, bool is_finished) {
    call->endpoint->write(&call->output, &call->response, is_finished);
}

json_t *finish_call(api_call *call, int *status) {
    if (check_output(call) && call->endpoint->generates)
        write_call_output(call, /*is_finished=*/true);
    ls_span text = ls_contents(&call->output.buffer);
    json_error_t problem = {0};
    json_t *reply =
        check_output(call) ? json_loadb(text.text, text.bytes, JSON_ALLOW_NUL, &problem) : NULL;
    if (!reply && !call->error_status) { /* as for a call whose `input` has a number above 2^63 */
        ls_error_set(&call->error, "the response cannot be stored: %s", problem.text);
        fail_call(call, STATUS_SERVER_ERROR, call->error.message);
    }
    *status = reply ? STATUS_OK : call->error_status;
    return reply ? reply
                 : error_json(call->endpoint, *status, call->error_code, call->error.message);
}
