#include "launch/generate/line_request.h"

#include <limits.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "launch/api/common/objects.h"
#include "launch/generate/answers.h"

/* The server's limits on a body and on a response do not apply to the user's own file. */
static const size_t unlimited_bytes = (size_t)1 << 48;

static bool has_batch_fields(const json_t *object) {
    return !ls_is_absent(json_object_get(object, "custom_id")) ||
           !ls_is_absent(json_object_get(object, "url")) ||
           !ls_is_absent(json_object_get(object, "body"));
}

/* Finds the lines whose custom_id an earlier line has. That takes a pass over the whole file,
 * because a resumed job does not run every line. */
static void find_repeated_ids(line_reader *self) {
    static const char key[] = "\"custom_id\"";
    json_t *first_uses = json_object();
    for (size_t i = 0; i < self->file->count; i++) {
        input_line line = self->file->lines[i];
        if (!memmem(line.text, line.bytes, key, strlen(key))) /* to spare plain files the parsing */
            continue;
        json_t *object = parse_line(line, &(ls_error){0});
        const json_t *id = json_object_get(object, "custom_id");
        if (is_plain_string(id)) {
            const char *text = json_string_value(id);
            self->has_batch_lines = true;
            self->earlier_use[i] = json_integer_value(json_object_get(first_uses, text));
            if (!self->earlier_use[i])
                json_object_set_new(first_uses, text, json_integer((json_int_t)line.number));
        }
        json_decref(object);
    }
    json_decref(first_uses);
}

line_reader make_line_reader(const input *file, const ls_engine *engine, request_reader *reader,
                             const char *model) {
    line_reader self = {.file = file,
                        .service = {.engine = engine,
                                    .reader = reader,
                                    .model_name = to_json_string(ls_span_of(model)),
                                    .only_tokenizes = !engine,
                                    .max_body_bytes = unlimited_bytes,
                                    .max_response_bytes = unlimited_bytes},
                        .earlier_use = ls_alloc(file->count, sizeof(size_t))};
    find_repeated_ids(&self);
    return self;
}

void free_line_reader(line_reader *reader) {
    json_decref(reader->service.model_name);
    free(reader->earlier_use);
}

static void refuse_misplaced_fields(ls_fields *fields) {
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach (fields->object, name, value)
        if (!json_is_null(value) && !is_listed(" custom_id method url body ", name))
            ls_fields_fail(fields,
                           "a Batch line has only custom_id, method, url and body; move \"%.100s\" "
                           "into its body",
                           name);
}

/* Checks a Batch line's own fields, and then reads its body as a call of its endpoint. */
static bool read_batch_line(json_t *object, size_t earlier_use, api_call *call) {
    ls_fields fields = {.object = object, .error = &call->error};
    const char *id = json_string_value(read_plain_string(&fields, "custom_id"));
    ls_span url = ls_field_required_span(&fields, "url");
    json_t *body = ls_field_required(&fields, "body");
    if (!json_is_object(body))
        ls_fields_reject(&fields, "body", body, "an object");
    if (strcmp(ls_field_text(&fields, "method", "POST"), "POST") != 0)
        ls_fields_reject(&fields, "method", ls_field(&fields, "method"), "\"POST\"");
    refuse_misplaced_fields(&fields);
    if (fields.failed)
        return false;
    if (earlier_use) {
        call->error_code = "duplicate_custom_id";
        return ls_fail(&call->error,
                       "line %zu already has the custom_id \"%.100s\"; each must be unique",
                       earlier_use, id);
    }
    call->endpoint = find_endpoint(url);
    if (call->endpoint)
        return read_call(call, body);
    call->error_code = "invalid_url";
    return ls_fail(&call->error,
                   "there is no endpoint at \"%.100s\"; give a path such as /v1/chat/completions",
                   url.text);
}

bool read_line_request(const line_reader *reader, size_t index, line_request *request) {
    *request = (line_request){.line = reader->file->lines[index],
                              .call = make_call(&reader->service, NULL)};
    api_call *call = &request->call;
    call->body_bytes = request->line.bytes;
    json_t *object = parse_line(request->line, &call->error);
    bool has_prompt = json_object_get(object, "prompt") || json_object_get(object, "messages");
    request->is_batch_line = has_batch_fields(object) || (reader->has_batch_lines && !has_prompt);
    const char *id_key = request->is_batch_line ? "custom_id" : "id";
    request->id_object = json_pack("{s:O*}", id_key, json_object_get(object, id_key));
    request_purpose purpose = reader->service.only_tokenizes ? FOR_TOKENIZE : FOR_GENERATE;
    bool ok = false;
    if (!object)
        call->error_code = "invalid_json_line";
    else if (request->is_batch_line)
        ok = read_batch_line(object, reader->earlier_use[index], call);
    else
        ok = read_request(reader->service.reader, object, purpose, &call->parsed, &call->error);
    json_decref(object);
    if (!ok && !call->error_status)
        call->error_status = STATUS_BAD_REQUEST;
    return ok;
}

void free_line_request(line_request *request) {
    free_call(&request->call);
    json_decref(request->id_object);
}

int count_prompts(const line_request *request) {
    const api_call *call = &request->call;
    return call->endpoint && !call->endpoint->generates ? 0 : call->parsed.prompt_count;
}

void start_line_output(line_request *request) {
    if (request->is_batch_line)
        start_call_response(&request->call);
    else
        request->call.response.result = start_request_output(&request->call.parsed);
}

static const char *default_error_code(const api_call *call) {
    return call->error_status >= STATUS_SERVER_ERROR ? "server_error" : "invalid_request";
}

/* Returns a line of a Batch output file. If the endpoint has refused the body, `response` has its
 * status and error, and `error` is set as well, as in vLLM. */
static json_t *batch_answer(line_request *request) {
    api_call *call = &request->call;
    json_t *reply = NULL, *problem = NULL;
    if (call->endpoint) {
        int status = 0;
        json_t *body = finish_call(call, &status);
        reply = json_pack("{s:i, s:o, s:o}", "status_code", status, "request_id", unique_id("req_"),
                          "body", body);
    }
    if (call->error_status)
        problem = json_pack("{s:s, s:o}", "code",
                            call->error_code ? call->error_code : default_error_code(call),
                            "message", line_error_json(request->line, &call->error));
    return json_pack("{s:o, s:O?, s:o?, s:o?}", "id", unique_id("batch_req_"), "custom_id",
                     json_object_get(request->id_object, "custom_id"), "response", reply, "error",
                     problem);
}

json_t *line_answer(line_request *request) {
    if (request->is_batch_line)
        return batch_answer(request);
    return check_output(&request->call)
               ? success_answer(request->id_object, &request->call.response.result)
               : error_answer(request->id_object, request->line, &request->call.error);
}

bool is_error_answer(const json_t *answer) {
    return !ls_is_absent(json_object_get(answer, "error"));
}

int max_sequences_of_line(input_line line, const json_t *defaults) {
    json_t *object = parse_line(line, &(ls_error){0});
    const json_t *body = has_batch_fields(object) ? json_object_get(object, "body") : object;
    const json_t *prompt = json_object_get(body, "prompt");
    size_t prompts = json_is_integer(json_array_get(prompt, 0)) ? 1 : json_array_size(prompt);
    int sequences = max_sequences_of(body, defaults) * (int)LS_MIN(LS_MAX(prompts, 1), SHRT_MAX);
    json_decref(object);
    return LS_MIN(sequences, SHRT_MAX);
}
