/* Collects a request's output. An "event" is the engine's report of one generated token, of one
 * prompt token's logprob, or of an end without a token. A "choice" is one of the `n` outputs of a
 * prompt, and its reply parser splits its text into content, reasoning and tool calls. */
#include "launch/api/request_output.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <time.h>

#include "base/numbers.h"
#include "text/unicode.h"

json_t *to_json_string(ls_span text) {
    ls_buffer valid = {0};
    ls_append_valid_utf8(&valid, text);
    json_t *string = json_stringn_nocheck(ls_contents(&valid).text, valid.bytes);
    free(valid.text);
    return string;
}

json_t *unique_id(const char *prefix) {
    static _Atomic uint64_t count;
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    uint64_t now_ns = (uint64_t)now.tv_sec * 1000000000 + now.tv_nsec;
    return json_sprintf("%s%016" PRIx64, prefix, ls_random(now_ns, count++));
}

/* The reply parser's callback: adds content, reasoning or a tool call to the choice. */
static void on_reply_part(void *context, const ls_reply_part *part) {
    choice_output *choice = context;
    ls_span text = {part->text, part->text_bytes};
    if (part->kind == LS_PART_CONTENT) {
        ls_append(&choice->text, text);
    } else if (part->kind == LS_PART_REASONING) {
        ls_append(&choice->reasoning, text);
    } else if (choice->call_count < choice->max_calls) {
        ls_span name = {part->name, part->name_bytes};
        json_t *function = json_pack("{s:o, s:o}", "name", to_json_string(name), "arguments",
                                     to_json_string(text));
        json_t *call = json_pack("{s:o, s:s, s:o}", "id", unique_id("call_"), "type", "function",
                                 "function", function);
        json_array_append_new(choice->calls, call);
        choice->call_count++;
    }
}

request_output start_request_output(const parsed_request *request) {
    int n = request->settings.choices;
    request_output self = {.request = request,
                           .choices = ls_alloc(request->prompt_count * n, sizeof(choice_output)),
                           .choice_count = request->prompt_count * n,
                           .prompt_logprobs = ls_alloc(request->prompt_count, sizeof(token_list))};
    for (int prompt = 0; prompt < request->prompt_count; prompt++)
        self.prompt_tokens += (json_int_t)request->prompts[prompt].tokens.count;
    for (int i = 0; i < self.choice_count; i++) {
        choice_output *choice = &self.choices[i];
        choice->calls = json_array();
        choice->max_calls = request->single_tool_call ? 1 : INT_MAX;
        choice->parser = ls_reply_parser_create(request->reply_format, on_reply_part, choice);
    }
    return self;
}

void free_request_output(request_output *self) {
    for (int i = 0; i < self->choice_count; i++) {
        choice_output *choice = &self->choices[i];
        free(choice->text.text);
        free(choice->reasoning.text);
        json_decref(choice->calls);
        free(choice->tokens.items);
        ls_reply_parser_destroy(choice->parser);
    }
    for (int prompt = 0; self->request && prompt < self->request->prompt_count; prompt++)
        free(self->prompt_logprobs[prompt].items);
    free(self->prompt_logprobs);
    free(self->choices);
}

/* Appends the event's token with its logprob, followed by the top logprobs at its position. */
static void add_token(token_list *list, const ls_event *event) {
    list->top_count = event->top_count;
    size_t first = list->count * (1 + list->top_count);
    list->count++;
    list->items =
        ls_reserve(list->items, &list->capacity, first + 1 + list->top_count, sizeof(ls_candidate));
    list->items[first] = (ls_candidate){event->token, event->logprob};
    for (int i = 0; i < list->top_count; i++)
        list->items[first + 1 + i] = event->top[i];
}

void record_event(request_output *self, int prompt, const ls_event *event) {
    self->non_finite_logits |= event->state == LS_BROKEN;
    if (event->last)
        self->cached_tokens += event->cached_tokens;
    if (self->non_finite_logits)
        return;
    if (event->of_prompt) {
        add_token(&self->prompt_logprobs[prompt], event);
        return;
    }
    choice_output *choice =
        &self->choices[prompt * self->request->settings.choices + event->choice];
    if (event->token >= 0) {
        add_token(&choice->tokens, event);
        self->completion_tokens++;
    }
    choice->state = event->state;
    choice->score = event->score;
    if (self->request->wants_text)
        ls_reply_parser_push(choice->parser, event->text, event->text_bytes,
                             event->state != LS_RUNNING);
}

void clear_sent(choice_output *choice) {
    choice->text.bytes = choice->reasoning.bytes = choice->tokens.count = 0;
    json_array_clear(choice->calls);
}

const char *finish_reason(const choice_output *choice) {
    if (choice->state == LS_STOPPED)
        return choice->call_count > 0 ? "tool_calls" : "stop";
    return choice->state == LS_RUNNING ? NULL : "length";
}

json_t *usage_json(const request_output *self) {
    return json_pack("{s:I, s:I, s:I, s:{s:I}}", "prompt_tokens", self->prompt_tokens,
                     "completion_tokens", self->completion_tokens, "total_tokens",
                     self->prompt_tokens + self->completion_tokens, "prompt_tokens_details",
                     "cached_tokens", self->cached_tokens);
}

json_t *token_ids_json(const token_list *list) {
    json_t *ids = json_array();
    for (size_t i = 0; i < list->count; i++)
        json_array_append_new(ids, json_integer(token_at(list, i)->token));
    return ids;
}

json_t *prompt_ids_json(const parsed_prompt *prompt) {
    json_t *ids = json_array();
    for (size_t i = 0; i < prompt->tokens.count; i++)
        json_array_append_new(ids, json_integer(prompt->tokens.ids[i]));
    return ids;
}

json_t *append_logprobs(json_t *array, const token_list *list) {
    for (size_t i = 0; i < list->count; i++)
        json_array_append_new(array, json_real(token_at(list, i)->logprob));
    return array;
}

json_t *completion_text(const ls_buffer *echo, const choice_output *choice) {
    ls_buffer text = {0};
    ls_append(&text, ls_contents(echo));
    ls_append(&text, ls_contents(&choice->text));
    json_t *string = json_stringn_nocheck(text.text, text.bytes);
    free(text.text);
    return string;
}
