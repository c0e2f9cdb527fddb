#include "tests/fuzz/calls.h"

#include "base/numbers.h"
#include "launch/api/call.h"
#include "tests/fuzz/fuzz.h"
#include "text/unicode.h"

enum { MAX_BYTES = 16 << 20, MAX_CHOICES = 4 };

static void require_json_events(ls_span stream) {
    for (const char *line = stream.text, *end; line < stream.text + stream.bytes; line = end + 1) {
        end = memchr(line, '\n', stream.text + stream.bytes - line);
        REQUIRE(end);
        if (!ls_begins_with((ls_span){line, end - line}, ls_span_of("data: {")))
            continue;
        const char *data = line + strlen("data: ");
        json_t *event = json_loadb(data, end - data, JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, NULL);
        REQUIRE(event);
        json_decref(event);
    }
}

/* Gives each choice the reply, one character as a token. A stream is written after each. */
static void generate(api_call *call, ls_span reply) {
    start_call_response(call);
    request_output *result = &call->response.result;
    int n = call->parsed.settings.choices;
    for (int i = 0; i < result->choice_count; i++) {
        size_t end = 0;
        do {
            size_t begin = end;
            if (end < reply.bytes)
                ls_next_character(reply, &end);
            ls_event event = {.choice = i % n,
                              .text = reply.text + begin,
                              .text_bytes = end - begin,
                              .state = end < reply.bytes ? LS_RUNNING : LS_STOPPED};
            record_event(result, i / n, &event);
            if (call->parsed.streams)
                write_call_output(call, /*is_finished=*/false);
        } while (end < reply.bytes);
    }
}

static void check_call(api_call *call, json_t *body, ls_span reply) {
    bool generates = read_call(call, body) && call->endpoint->generates;
    if (generates && call->parsed.settings.choices > MAX_CHOICES)
        return;
    if (generates)
        generate(call, reply);
    if (generates && call->parsed.streams) {
        write_call_output(call, /*is_finished=*/true);
        if (check_output(call))
            require_json_events(ls_contents(&call->output.buffer));
        return;
    }
    int status = 0;
    json_t *answer = finish_call(call, &status);
    REQUIRE(json_is_object(answer) && status < STATUS_SERVER_ERROR);
    REQUIRE(status == STATUS_OK || call->error.message[0]);
    json_decref(answer);
}

void check_endpoints(request_reader *reader, ls_span body, ls_span reply) {
    static const char *const paths[] = {"/v1/completions", "/v1/chat/completions",
                                        "/v1/responses",   "/v1/messages",
                                        "/detokenize",     "/v1/messages/count_tokens"};
    api_service service = {.reader = reader,
                           .model_name = json_string("model"),
                           .can_stream = true,
                           .max_body_bytes = MAX_BYTES,
                           .max_response_bytes = MAX_BYTES};
    for (int i = 0; i < LS_COUNT(paths); i++) {
        api_call call = make_call(&service, find_endpoint(ls_span_of(paths[i])));
        json_t *parsed = parse_body(body, &call.error);
        if (parsed)
            check_call(&call, parsed, reply);
        json_decref(parsed);
        free_call(&call);
    }
    json_decref(service.model_name);
}
