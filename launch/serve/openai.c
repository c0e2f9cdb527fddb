#include "launch/serve/openai.h"

#include <stdlib.h>

#include "launch/serve/logprobs.h"

output start_output(const parsed_request *request, const ls_tokenizer *tokenizer, json_t *model) {
    output self = {.result = start_outcome(request),
                   .tokenizer = tokenizer,
                   .id = fresh_id(request->is_chat ? "chatcmpl-" : "cmpl-"),
                   .model = model,
                   .created = time(NULL)};
    self.sent = ls_alloc(self.result.choice_count, sizeof *self.sent);
    return self;
}

void free_output(output *self) {
    free_outcome(&self->result);
    json_decref(self->id);
    free(self->sent);
}

static void set(json_t *object, const char *key, json_t *value) {
    json_object_set_new_nocheck(object, key, value);
}

/* Takes over `choices`. */
static json_t *envelope(const output *self, json_t *choices, bool with_usage) {
    const parsed_request *request = self->result.request;
    const char *type = !request->is_chat  ? "text_completion"
                       : request->streams ? "chat.completion.chunk"
                                          : "chat.completion";
    return json_pack("{s:O, s:s, s:I, s:O, s:o, s:o*}", "id", self->id, "object", type, "created",
                     (json_int_t)self->created, "model", self->model, "choices", choices, "usage",
                     with_usage ? usage_of(&self->result) : NULL);
}

/* A whole message, or a stream's delta. */
static json_t *message_of(const choice *of, bool streams, bool begun) {
    json_t *message = begun ? json_object() : json_pack("{s:s}", "role", "assistant");
    bool has_more = of->reasoning.bytes > 0 || of->call_count > 0;
    if (of->text.bytes > 0 || (!begun && (streams || !has_more)))
        set(message, "content", string_of(ls_contents(&of->text)));
    else if (!streams)
        set(message, "content", json_null());
    if (of->reasoning.bytes > 0) { /* clients know one name or the other */
        set(message, "reasoning", string_of(ls_contents(&of->reasoning)));
        set(message, "reasoning_content", string_of(ls_contents(&of->reasoning)));
    }
    int calls = (int)json_array_size(of->calls);
    for (int i = 0; streams && i < calls; i++)
        set(json_array_get(of->calls, i), "index", json_integer(of->call_count - calls + i));
    if (calls > 0)
        set(message, "tool_calls", json_copy(of->calls));
    return message;
}

/* Completions have these in each choice, chats once. */
static void describe_prompt(const output *self, int prompt, json_t *into) {
    const parsed_request *request = self->result.request;
    if (request->wants_token_ids)
        set(into, "prompt_token_ids", prompt_ids_of(&request->prompts[prompt]));
    if (request->lists_prompt_logprobs)
        set(into, "prompt_logprobs", prompt_logprobs(self, prompt));
}

/* All of a choice that has not been sent. */
static json_t *take_choice(output *self, int index) {
    const parsed_request *request = self->result.request;
    choice *of = &self->result.choices[index];
    progress *sent = &self->sent[index];
    int prompt = index / request->settings.choices;
    json_t *item = json_pack("{s:i}", "index", index);
    if (request->is_chat)
        set(item, request->streams ? "delta" : "message",
            message_of(of, request->streams, sent->begun));
    else
        set(item, "text",
            joined_text(sent->begun ? &(ls_buffer){0} : &request->prompts[prompt].echo, of));
    set(item, "logprobs",
        !request->settings.logprobs ? json_null()
        : request->is_chat          ? chat_logprobs(self, index)
                                    : completion_logprobs(self, index, sent));
    sent->ended = of->state != LS_RUNNING;
    set(item, "finish_reason", sent->ended ? json_string(finish_reason(of)) : json_null());
    if (request->wants_token_ids)
        set(item, "token_ids", ids_of(&of->tokens));
    if (!request->is_chat && !sent->begun)
        describe_prompt(self, prompt, item);
    sent->begun = true;
    clear_choice(of);
    return item;
}

json_t *whole_output(output *self) {
    json_t *choices = json_array();
    for (int index = 0; index < self->result.choice_count; index++)
        json_array_append_new(choices, take_choice(self, index));
    json_t *answer = envelope(self, choices, true);
    if (self->result.request->is_chat)
        describe_prompt(self, 0, answer);
    return answer;
}

static bool has_news(const parsed_request *request, const choice *of, const progress *sent) {
    bool shows_tokens = !sent->begun || request->settings.logprobs || request->wants_token_ids;
    return of->state != LS_RUNNING
               ? !sent->ended
               : of->text.bytes + of->reasoning.bytes + json_array_size(of->calls) > 0 ||
                     (shows_tokens && of->tokens.count > 0);
}

json_t *next_chunk(output *self, int index) {
    const parsed_request *request = self->result.request;
    if (!has_news(request, &self->result.choices[index], &self->sent[index]))
        return NULL;
    bool opens_chat = request->is_chat && index == 0 && !self->sent[0].begun;
    json_t *chunk = envelope(self, json_pack("[o]", take_choice(self, index)),
                             request->streams_usage && request->repeats_usage);
    if (opens_chat)
        describe_prompt(self, 0, chunk);
    return chunk;
}

json_t *usage_chunk(const output *self) {
    return envelope(self, json_array(), true);
}
