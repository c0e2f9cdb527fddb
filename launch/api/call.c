#include "launch/api/call.h"

#include <stdlib.h>

#include "launch/api/common/memory.h"

api_call make_call(const api_service *service, const endpoint *target) {
    return (api_call){
        .service = service, .endpoint = target, .output.max_bytes = service->max_response_bytes};
}

void free_call(api_call *call) {
    free(call->output.buffer.text);
    free_response(&call->response);
    free_request(&call->parsed);
}

bool fail_call(api_call *call, int status, const char *message) {
    call->error_status = status;
    call->error_code = NULL;
    return ls_fail(&call->error, "%s", message);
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
    if (call->response.result.non_finite_logits)
        fail_call(call, STATUS_SERVER_ERROR, NON_FINITE_LOGITS_MESSAGE);
    else if (call->output.status == WRITER_OVER_LIMIT)
        fail_as_too_large(call);
    else if (call->output.status == WRITER_OUT_OF_MEMORY)
        fail_call(call, STATUS_UNAVAILABLE, OUT_OF_MEMORY_MESSAGE);
    return !call->error_status;
}

/* Refuses a body that names a model other than the served one. */
static bool check_model_name(api_call *call, json_t *body) {
    const api_service *service = call->service;
    ls_fields fields = {.object = body, .error = &call->error};
    const char *model = ls_field_text(&fields, "model", "");
    if (!*model || service->accepts_any_model ||
        json_equal(ls_field(&fields, "model"), service->model_name))
        return !fields.failed;
    call->error_status = STATUS_NOT_FOUND;
    call->error_code = "model_not_found";
    return ls_fail(&call->error, "the model \"%.200s\" does not exist; this server has \"%s\"",
                   model, json_string_value(service->model_name));
}

bool read_call(api_call *call, json_t *body) {
    get_tokenizer(call->service->reader, &(ls_error){0}); /* a response has text if there is one */
    bool ok = check_model_name(call, body) && call->endpoint->read(call, body);
    if (json_allocation_failed())
        return fail_call(call, STATUS_UNAVAILABLE, OUT_OF_MEMORY_MESSAGE);
    if (!ok && !call->error_status)
        call->error_status = STATUS_BAD_REQUEST;
    return ok;
}

void start_call_response(api_call *call) {
    const api_service *service = call->service;
    call->response = start_response(&call->parsed, call->endpoint->id_prefix,
                                    service->reader->tokenizer, service->model_name);
}

void write_call_output(api_call *call, bool is_finished) {
    call->endpoint->write(&call->output, &call->response, is_finished);
}

json_t *finish_call(api_call *call, int *status) {
    call->parsed.streams = false;
    if (check_output(call) && call->endpoint->generates)
        write_call_output(call, /*is_finished=*/true);
    ls_span text = ls_contents(&call->output.buffer);
    json_t *reply =
        check_output(call) ? json_loadb(text.text, text.bytes, JSON_ALLOW_NUL, NULL) : NULL;
    if (!reply && !call->error_status)
        fail_call(call, STATUS_UNAVAILABLE, OUT_OF_MEMORY_MESSAGE);
    *status = reply ? STATUS_OK : call->error_status;
    return reply ? reply
                 : error_json(call->endpoint, *status, call->error_code, call->error.message);
}
