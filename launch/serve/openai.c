/* Builds OpenAI's responses and streamed chunks. A choice's buffers hold only its "unsent" output,
 * since they are emptied whenever it is put in a chunk or a response. Choices are numbered across
 * prompts, as prompt * n + choice, and a chat has only the prompt 0. */
#include "launch/serve/openai.h"

#include <stdlib.h>

#include "launch/serve/logprobs.h"

response start_response(const parsed_request *request, const ls_tokenizer *tokenizer,
                        json_t *model) {
    response self = {.result = start_request_output(request),
                     .tokenizer = tokenizer,
                     .id = unique_id(request->is_chat ? "chatcmpl-" : "cmpl-"),
                     .model = model,
                     .created = time(NULL)};
    self.sent = ls_alloc(self.result.choice_count, sizeof *self.sent);
    return self;
}

void free_response(response *self) {
    free_request_output(&self->result);
    json_decref(self->id);
    free(self->sent);
}

/* Sets a field of a JSON object, and takes over the reference to `value`. */
static void set_field(json_t *object, const char *key, json_t *value) {
    json_object_set_new_nocheck(object, key, value);
}

/* Wraps `choices`, which it takes over, in the fields that every response and chunk has. */
static json_t *wrap_choices(const response *self, json_t *choices, bool with_usage) {
    const parsed_request *request = self->result.request;
    const char *type = "text_completion";
    if (request->is_chat)
        type = request->streams ? "chat.completion.chunk" : "chat.completion";
    return json_pack("{s:O, s:s, s:I, s:O, s:o, s:o*}", "id", self->id, "object", type, "created",
                     (json_int_t)self->created, "model", self->model, "choices", choices, "usage",
                     with_usage ? usage_json(&self->result) : NULL);
}

/* Returns a chat's `message`, or for a stream its next `delta`. `started` says that a delta has
 * been sent before. */
static json_t *chat_message(const choice_output *choice, bool streams, bool started) {
    json_t *message = started ? json_object() : json_pack("{s:s}", "role", "assistant");
    /* Without text, `content` is "" in a first delta and in an otherwise empty message, null in a
     * message with reasoning or calls, and left out of later deltas. */
    bool has_other_parts = choice->reasoning.bytes > 0 || choice->call_count > 0;
    if (choice->text.bytes > 0 || (!started && (streams || !has_other_parts)))
        set_field(message, "content", to_json_string(ls_contents(&choice->text)));
    else if (!streams)
        set_field(message, "content", json_null());
    if (choice->reasoning.bytes > 0) { /* clients read one name or the other */
        set_field(message, "reasoning", to_json_string(ls_contents(&choice->reasoning)));
        set_field(message, "reasoning_content", to_json_string(ls_contents(&choice->reasoning)));
    }
    int calls = (int)json_array_size(choice->calls);
    /* In a stream, each call has its index among all calls of the choice. */
    for (int i = 0; streams && i < calls; i++)
        set_field(json_array_get(choice->calls, i), "index",
                  json_integer(choice->call_count - calls + i));
    if (calls > 0)
        set_field(message, "tool_calls", json_copy(choice->calls));
    return message;
}

/* Adds the prompt's token ids and logprobs, if they were asked for. A completion has them in each
 * choice, and a chat once at the top level. */
static void add_prompt_fields(const response *self, int prompt, json_t *object) {
    const parsed_request *request = self->result.request;
    if (request->wants_token_ids)
        set_field(object, "prompt_token_ids", prompt_ids_json(&request->prompts[prompt]));
    if (request->wants_prompt_logprobs_field)
        set_field(object, "prompt_logprobs", prompt_logprobs_json(self, prompt));
}

/* Returns an item of `choices` with all of the choice's unsent output, which it marks as sent. */
static json_t *take_unsent_choice(response *self, int choice_index) {
    const parsed_request *request = self->result.request;
    choice_output *choice = &self->result.choices[choice_index];
    choice_progress *sent = &self->sent[choice_index];
    int prompt = choice_index / request->settings.choices;
    json_t *item = json_pack("{s:i}", "index", choice_index);
    if (request->is_chat)
        set_field(item, request->streams ? "delta" : "message",
                  chat_message(choice, request->streams, sent->started));
    else
        set_field(item, "text",
                  completion_text(sent->started ? &(ls_buffer){0} : &request->prompts[prompt].echo,
                                  choice));
    if (!request->settings.logprobs)
        set_field(item, "logprobs", json_null());
    else if (request->is_chat)
        set_field(item, "logprobs", chat_logprobs(self, choice_index));
    else
        set_field(item, "logprobs", completion_logprobs(self, choice_index, sent));
    sent->finished = choice->state != LS_RUNNING;
    set_field(item, "finish_reason",
              sent->finished ? json_string(finish_reason(choice)) : json_null());
    if (request->wants_token_ids)
        set_field(item, "token_ids", token_ids_json(&choice->tokens));
    if (!request->is_chat && !sent->started)
        add_prompt_fields(self, prompt, item);
    sent->started = true;
    clear_sent(choice);
    return item;
}

json_t *full_response(response *self) {
    json_t *choices = json_array();
    for (int choice_index = 0; choice_index < self->result.choice_count; choice_index++)
        json_array_append_new(choices, take_unsent_choice(self, choice_index));
    json_t *answer = wrap_choices(self, choices, /*with_usage=*/true);
    if (self->result.request->is_chat)
        add_prompt_fields(self, 0, answer);
    return answer;
}

/* Tells whether a choice has anything to put in a chunk. A token that has given no text yet, such
 * as the possible start of a stop string, counts only for the first chunk, or if the client wants
 * logprobs or token ids. */
static bool has_unsent_output(const parsed_request *request, const choice_output *choice,
                              const choice_progress *sent) {
    if (choice->state != LS_RUNNING)
        return !sent->finished;
    if (choice->text.bytes > 0 || choice->reasoning.bytes > 0 || json_array_size(choice->calls) > 0)
        return true;
    bool shows_tokens = !sent->started || request->settings.logprobs || request->wants_token_ids;
    return shows_tokens && choice->tokens.count > 0;
}

json_t *next_chunk(response *self, int choice_index) {
    const parsed_request *request = self->result.request;
    if (!has_unsent_output(request, &self->result.choices[choice_index], &self->sent[choice_index]))
        return NULL;
    bool is_first_chat_chunk = request->is_chat && choice_index == 0 && !self->sent[0].started;
    json_t *chunk = wrap_choices(self, json_pack("[o]", take_unsent_choice(self, choice_index)),
                                 request->include_usage && request->continuous_usage);
    if (is_first_chat_chunk)
        add_prompt_fields(self, 0, chunk);
    return chunk;
}

json_t *usage_chunk(const response *self) {
    return wrap_choices(self, json_array(), /*with_usage=*/true);
}
