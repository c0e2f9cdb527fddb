#include "launch/generate/answers.h"

static json_t *answer_id(const json_t *body) {
    json_t *id = json_object_get(body, "id");
    return id ? json_incref(id) : json_null();
}

json_t *error_answer(const json_t *body, input_line line, const ls_error *problem) {
    ls_error shown;
    ls_error_set(&shown, "line %zu: %s", line.number, problem->message);
    return json_pack("{s:o, s:o}", "id", answer_id(body), "error",
                     string_of(ls_span_of(shown.message)));
}

static json_t *candidates_of(const token_list *list) {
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

static json_t *choice_fields(const parsed_request *request, const choice *of) {
    const ls_request *asked = &request->settings;
    return json_pack(
        "{s:o, s:o*, s:O*, s:o, s:o*, s:o*, s:s, s:o*}", "text",
        joined_text(&request->prompts->echo, of), "reasoning",
        of->reasoning.bytes > 0 ? string_of(ls_contents(&of->reasoning)) : NULL, "tool_calls",
        of->call_count > 0 ? of->calls : NULL, "token_ids", ids_of(&of->tokens), "logprobs",
        asked->logprobs ? logprobs_of(json_array(), &of->tokens) : NULL, "top_logprobs",
        asked->top_logprobs > 0 ? candidates_of(&of->tokens) : NULL, "finish_reason",
        finish_reason(of), "score", asked->beam_width > 1 ? json_real(of->score) : NULL);
}

/* The first choice's fields stand at the top, so that one choice needs no list. */
json_t *whole_answer(const json_t *body, const outcome *result) {
    const parsed_request *request = result->request;
    json_t *answer = json_pack("{s:o, s:o*}", "id", answer_id(body), "prompt_logprobs",
                               request->settings.prompt_logprobs
                                   ? logprobs_of(json_pack("[n]"), result->prompt_scores)
                                   : NULL);
    json_object_update_new(answer, choice_fields(request, result->choices));
    json_t *choices = result->choice_count > 1 ? json_array() : NULL;
    for (int i = 0; choices && i < result->choice_count; i++) {
        json_t *item = json_pack("{s:i}", "index", i);
        json_object_update_new(item, choice_fields(request, &result->choices[i]));
        json_array_append_new(choices, item);
    }
    json_object_update_new(answer,
                           json_pack("{s:o*, s:o}", "choices", choices, "usage", usage_of(result)));
    return answer;
}

bool all_answered(size_t failed, const input *file, ls_error *error) {
    return failed == 0 ||
           ls_fail(error, "%zu of %zu requests failed; their answers say why", failed, file->count);
}
