#include "launch/api/endpoints/endpoints.h"

#include "base/numbers.h"
#include "launch/api/endpoints/anthropic.h"
#include "launch/api/endpoints/completions.h"
#include "launch/api/endpoints/responses.h"
#include "launch/api/endpoints/tokenize.h"

static const endpoint endpoints[] = {
    {.path = "/v1/completions",
     .read = read_completion_call,
     .generates = true,
     .id_prefix = "cmpl-",
     .write = write_completion,
     .write_stream_error = write_completion_error},
    {.path = "/v1/chat/completions",
     .read = read_chat_call,
     .generates = true,
     .id_prefix = "chatcmpl-",
     .write = write_completion,
     .write_stream_error = write_completion_error},
    {.path = "/v1/responses",
     .read = read_responses_call,
     .field_names = responses_field_names,
     .generates = true,
     .has_blocks = true,
     .id_prefix = "resp_",
     .write = write_responses_reply,
     .write_stream_error = write_responses_error},
    {.path = "/v1/messages",
     .read = read_anthropic_call,
     .field_names = anthropic_field_names,
     .error = anthropic_error,
     .request_id_header = "Request-Id",
     .generates = true,
     .has_blocks = true,
     .id_prefix = "msg_",
     .write = write_anthropic_reply,
     .write_stream_error = write_anthropic_error},
    {.path = "/v1/messages/count_tokens",
     .read = answer_count_tokens,
     .field_names = anthropic_field_names,
     .error = anthropic_error,
     .request_id_header = "Request-Id"},
    {.path = "/tokenize", .read = answer_tokenize},
    {.path = "/detokenize", .read = answer_detokenize},
};

const endpoint *find_endpoint(ls_span path) {
    for (int i = 0; i < LS_COUNT(endpoints); i++)
        if (ls_spans_equal(path, ls_span_of(endpoints[i].path)))
            return &endpoints[i];
    return NULL;
}

static const char *openai_error_type(int status) {
    if (status == STATUS_UNAUTHORIZED)
        return "authentication_error";
    if (status == STATUS_TOO_MANY)
        return "rate_limit_error";
    return status >= STATUS_SERVER_ERROR ? "server_error" : "invalid_request_error";
}

json_t *error_json(const endpoint *target, int status, const char *code, const char *message) {
    if (target && target->error)
        return target->error(status, message);
    if (status == STATUS_UNAUTHORIZED)
        code = "invalid_api_key";
    return json_pack("{s:{s:o, s:s, s:n, s:s?}}", "error", "message",
                     to_json_string(ls_span_of(message)), "type", openai_error_type(status),
                     "param", "code", code);
}
