#include "launch/api/outcome.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <time.h>

#include "base/numbers.h"
#include "text/unicode.h"

json_t *string_of(ls_span text) {
    ls_buffer valid = {0};
    ls_append_valid(&valid, text);
    json_t *string = json_stringn_nocheck(ls_contents(&valid).text, valid.bytes);
    free(valid.text);
    return string;
}

json_t *fresh_id(const char *prefix) {
    static _Atomic uint64_t count;
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    uint64_t moment = (uint64_t)now.tv_sec * 1000000000 + now.tv_nsec;
    return json_sprintf("%s%016" PRIx64, prefix, ls_random(moment, count++));
}

static void take_part(void *context, const ls_reply_part *part) {
    choice *to = context;
    if (part->kind != LS_CALL) {
        ls_append(part->kind == LS_CONTENT ? &to->text : &to->reasoning, part->text);
    } else if (to->call_count < to->most_calls) {
        to->call_count++;
        json_array_append_new(to->calls,
                              json_pack("{s:o, s:s, s:{s:o, s:o}}", "id", fresh_id("call_"), "type",
                                        "function", "function", "name", string_of(part->name),
                                        "arguments", string_of(part->text)));
    }
}

outcome start_outcome(const parsed_request *request) {
    int n = request->settings.choices;
    outcome self = {.request = request,
                    .choices = ls_alloc(request->prompt_count * n, sizeof(choice)),
                    .choice_count = request->prompt_count * n,
                    .prompt_scores = ls_alloc(request->prompt_count, sizeof(token_list))};
    for (int prompt = 0; prompt < request->prompt_count; prompt++)
        self.prompt_tokens += (json_int_t)request->prompts[prompt].tokens.count;
    for (choice *each = self.choices; each < self.choices + self.choice_count; each++) {
        each->calls = json_array();
        each->most_calls = request->one_call ? 1 : INT_MAX;
        each->reply = ls_reply_create(request->reply_form, take_part, each);
    }
    return self;
}

void free_outcome(outcome *self) {
    for (choice *each = self->choices; each < self->choices + self->choice_count; each++) {
        free(each->text.text);
        free(each->reasoning.text);
        json_decref(each->calls);
        free(each->tokens.items);
        ls_reply_destroy(each->reply);
    }
    for (int prompt = 0; self->request && prompt < self->request->prompt_count; prompt++)
        free(self->prompt_scores[prompt].items);
    free(self->prompt_scores);
    free(self->choices);
}

static void add_token(token_list *list, const ls_event *event) {
    list->width = event->top_count;
    size_t first = list->count++ * (1 + list->width);
    list->items =
        ls_reserve(list->items, &list->capacity, first + 1 + list->width, sizeof(ls_candidate));
    list->items[first] = (ls_candidate){event->token, event->logprob};
    for (int i = 0; i < list->width; i++)
        list->items[first + 1 + i] = event->top[i];
}

void record_event(outcome *self, int prompt, const ls_event *event) {
    self->broken |= event->state == LS_BROKEN;
    self->cached_tokens += event->last ? event->cached_tokens : 0;
    if (self->broken)
        return;
    if (event->of_prompt) {
        add_token(&self->prompt_scores[prompt], event);
        return;
    }
    choice *to = &self->choices[prompt * self->request->settings.choices + event->choice];
    if (event->token >= 0) {
        add_token(&to->tokens, event);
        self->completion_tokens++;
    }
    to->state = event->state;
    to->score = event->score;
    if (self->request->wants_text)
        ls_reply_push(to->reply, (ls_span){event->text, event->text_bytes},
                      event->state != LS_RUNNING);
}

void clear_choice(choice *sent) {
    sent->text.bytes = sent->reasoning.bytes = sent->tokens.count = 0;
    json_array_clear(sent->calls);
}

const char *finish_reason(const choice *of) {
    if (of->state == LS_STOPPED)
        return of->call_count > 0 ? "tool_calls" : "stop";
    return of->state == LS_RUNNING ? NULL : "length";
}

json_t *usage_of(const outcome *self) {
    return json_pack("{s:I, s:I, s:I, s:{s:I}}", "prompt_tokens", self->prompt_tokens,
                     "completion_tokens", self->completion_tokens, "total_tokens",
                     self->prompt_tokens + self->completion_tokens, "prompt_tokens_details",
                     "cached_tokens", self->cached_tokens);
}

json_t *ids_of(const token_list *list) {
    json_t *ids = json_array();
    for (size_t i = 0; i < list->count; i++)
        json_array_append_new(ids, json_integer(token_at(list, i)->token));
    return ids;
}

json_t *prompt_ids_of(const parsed_prompt *prompt) {
    json_t *ids = json_array();
    for (size_t i = 0; i < prompt->tokens.count; i++)
        json_array_append_new(ids, json_integer(prompt->tokens.ids[i]));
    return ids;
}

json_t *logprobs_of(json_t *array, const token_list *list) {
    for (size_t i = 0; i < list->count; i++)
        json_array_append_new(array, json_real(token_at(list, i)->logprob));
    return array;
}

json_t *joined_text(const ls_buffer *echo, const choice *of) {
    ls_buffer text = {0};
    ls_append(&text, ls_contents(echo));
    ls_append(&text, ls_contents(&of->text));
    json_t *string = json_stringn_nocheck(text.text, text.bytes);
    free(text.text);
    return string;
}
