#include "launch/generate/answers.h"

/* Returns a new reference to the request's `id`, or JSON null if it has none. */
static json_t *answer_id(const json_t *body) {
    json_t *id = json_object_get(body, "id");
    return id ? json_incref(id) : json_null();
}

json_t *line_error_json(input_line line, const ls_error *problem) {
    ls_error shown;
    ls_error_set(&shown, "line %zu: %s", line.number, problem->message);
    return to_json_string(ls_span_of(shown.message));
}

json_t *error_answer(const json_t *body, input_line line, const ls_error *problem) {
    return json_pack("{s:o, s:o}", "id", answer_id(body), "error", line_error_json(line, problem));
}

/* Returns, for each token, an array of the top logprobs at its position. In the list, those lie
 * between the token's own entry and the next token's. */
static json_t *top_logprobs_json(const token_list *list) {
    json_t *all = json_array();
    for (size_t i = 0; i < list->count; i++) {
        json_t *top = json_array();
        for (const ls_candidate *each = token_at(list, i) + 1; each < token_at(list, i + 1); each++)
            json_array_append_new(top, json_pack("{s:i, s:f}", "token_id", each->token, "logprob",
                                                 (double)each->logprob));
        json_array_append_new(all, top);
    }
    return all;
}

/* Adds a choice's text, tokens and so on to `object`, leaving out the fields that do not apply. */
static void add_choice_fields(json_t *object, const parsed_request *request,
                              const choice_output *choice) {
    const ls_request *settings = &request->settings;
    json_object_set_new(object, "text", completion_text(&request->prompts->echo, choice));
    if (choice->reasoning.bytes > 0)
        json_object_set_new(object, "reasoning", to_json_string(ls_contents(&choice->reasoning)));
    if (choice->call_count > 0)
        json_object_set_new(object, "tool_calls", tool_calls_json(choice));
    json_object_set_new(object, "token_ids", token_ids_json(&choice->tokens));
    if (settings->logprobs)
        json_object_set_new(object, "logprobs", append_logprobs(json_array(), &choice->tokens));
    if (settings->top_logprobs > 0)
        json_object_set_new(object, "top_logprobs", top_logprobs_json(&choice->tokens));
    json_object_set_new(object, "finish_reason", json_string(finish_reason(choice)));
    if (settings->beam_width > 1)
        json_object_set_new(object, "score", json_real(choice->score));
}

json_t *success_answer(const json_t *body, const request_output *result) {
    const parsed_request *request = result->request;
    json_t *answer = json_pack("{s:o}", "id", answer_id(body));
    if (request->settings.prompt_logprobs) /* the first token has none, so it gets null */
        json_object_set_new(answer, "prompt_logprobs",
                            append_logprobs(json_pack("[n]"), result->prompt_logprobs));
    /* The first choice's fields are at the top level, so that a single choice needs no list. */
    add_choice_fields(answer, request, &result->choices[0]);
    if (result->choice_count > 1) {
        json_t *choices = json_array();
        for (int i = 0; i < result->choice_count; i++) {
            json_t *item = json_pack("{s:i}", "index", i);
            add_choice_fields(item, request, &result->choices[i]);
            json_array_append_new(choices, item);
        }
        json_object_set_new(answer, "choices", choices);
    }
    json_object_set_new(answer, "usage", usage_json(result));
    return answer;
}

bool check_none_failed(size_t failed, const input *file, ls_error *error) {
    return failed == 0 ||
           ls_fail(error, "%zu of %zu requests failed; their answers say why", failed, file->count);
}
