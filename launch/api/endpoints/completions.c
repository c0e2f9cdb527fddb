/* Builds OpenAI's responses and streamed chunks. A choice's buffers hold only its "unsent" output,
 * since they are emptied whenever it is put in a chunk or a response. Choices are numbered across
 * prompts, as prompt * n + choice, and a chat has only the prompt 0. */
#include "launch/api/endpoints/completions.h"

#include "launch/api/endpoints/admission.h"
#include "launch/api/endpoints/logprobs.h"

static const char end_of_stream[] = "data: [DONE]\n\n";

bool read_completion_call(api_call *call, json_t *body) {
    return read_within_limits(call, body, FOR_COMPLETION) && admit_request(call, "prompt");
}

bool read_chat_call(api_call *call, json_t *body) {
    return read_within_limits(call, body, FOR_CHAT) && admit_request(call, "messages");
}

/* Sets a field of a JSON object, and takes over the reference to `value`. */
static void set_field(json_t *object, const char *key, json_t *value) {
    json_object_set_new_nocheck(object, key, value);
}

/* Opens a response or a chunk, writes the fields that all of them have, and opens its `choices`. */
static void open_choices(json_writer *out, const response *self) {
    const parsed_request *request = self->result.request;
    const char *type = "text_completion";
    if (request->is_chat)
        type = request->streams ? "chat.completion.chunk" : "chat.completion";
    if (request->streams)
        write_framing(out, "data: ");
    write_open(out, NULL, "{");
    write_json(out, "id", json_incref(self->id));
    write_json(out, "object", json_string_nocheck(type));
    write_json(out, "created", json_integer(self->created));
    write_json(out, "model", json_incref(self->model));
    write_open(out, "choices", "[");
}

/* Returns the `tool_calls` of a stream's next delta. A call's first piece has its id and its name,
 * and all of its pieces have its index among the choice's calls. */
static json_t *tool_call_deltas(const choice_output *choice) {
    json_t *deltas = json_array();
    for (size_t i = first_open_block(choice); i < choice->block_count; i++) {
        ls_span text = unsent_text(choice, i);
        bool is_new = i >= choice->sent_blocks;
        if (!is_new && text.bytes == 0)
            continue;
        json_t *delta = is_new
                            ? tool_call_json(&choice->blocks[i], text)
                            : json_pack("{s:{s:o}}", "function", "arguments", to_json_string(text));
        set_field(delta, "index", json_integer((json_int_t)i));
        json_array_append_new(deltas, delta);
    }
    return deltas;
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
    if (has_unsent_blocks(choice))
        set_field(message, "tool_calls",
                  streams ? tool_call_deltas(choice) : tool_calls_json(choice));
    return message;
}

void write_prompt_ids(json_writer *out, const char *key, const parsed_prompt *prompt) {
    write_open(out, key, "[");
    for (size_t i = 0; i < prompt->tokens.count && out->status == WRITER_OK; i++)
        write_json(out, NULL, json_integer(prompt->tokens.ids[i]));
    write_close(out, "]");
}

/* Writes the prompt's token ids and logprobs, if they were asked for. A completion has them in each
 * choice, and a chat once at the top level. */
static void write_prompt_fields(json_writer *out, const response *self, int prompt) {
    const parsed_request *request = self->result.request;
    if (request->wants_token_ids)
        write_prompt_ids(out, "prompt_token_ids", &request->prompts[prompt]);
    if (request->wants_prompt_logprobs_field)
        write_prompt_logprobs(out, self, prompt);
}

/* Closes what open_choices has opened. `is_first` says that the choice 0 has started in it. */
static void close_choices(json_writer *out, const response *self, bool is_first, bool with_usage) {
    write_close(out, "]");
    if (with_usage)
        write_json(out, "usage", usage_json(&self->result));
    if (is_first && self->result.request->is_chat)
        write_prompt_fields(out, self, 0);
    write_close(out, "}");
    if (self->result.request->streams)
        write_framing(out, "\n\n");
}

/* Writes an item of `choices` with all of the choice's unsent output, which it marks as sent. */
static void write_choice(json_writer *out, response *self, int choice_index) {
    const parsed_request *request = self->result.request;
    choice_output *choice = &self->result.choices[choice_index];
    choice_progress *sent = &self->sent[choice_index];
    int prompt = choice_index / request->settings.choices;
    write_open(out, NULL, "{");
    write_json(out, "index", json_integer(choice_index));
    if (request->is_chat)
        write_json(out, request->streams ? "delta" : "message",
                   chat_message(choice, request->streams, sent->started));
    else
        write_json(out, "text",
                   completion_text(sent->started ? &(ls_buffer){0} : &request->prompts[prompt].echo,
                                   choice));
    if (!request->settings.logprobs)
        write_json(out, "logprobs", json_null());
    else if (request->is_chat)
        write_chat_logprobs(out, self, choice_index);
    else
        write_completion_logprobs(out, self, choice_index, sent);
    sent->finished = choice->state != LS_RUNNING;
    write_json(out, "finish_reason",
               sent->finished ? json_string(finish_reason(choice)) : json_null());
    if (request->wants_token_ids)
        write_json(out, "token_ids", token_ids_json(&choice->tokens));
    if (!request->is_chat && !sent->started)
        write_prompt_fields(out, self, prompt);
    write_close(out, "}");
    sent->started = true;
    clear_sent(choice);
}

/* Tells whether a choice has anything to put in a chunk. A token that has given no text yet, such
 * as the possible start of a stop string, counts only for the first chunk, or if the client wants
 * logprobs or token ids. */
static bool has_unsent_output(const parsed_request *request, const choice_output *choice,
                              const choice_progress *sent) {
    if (choice->state != LS_RUNNING)
        return !sent->finished;
    if (choice->text.bytes > 0 || choice->reasoning.bytes > 0 || has_unsent_blocks(choice))
        return true;
    bool shows_tokens = !sent->started || request->settings.logprobs || request->wants_token_ids;
    return shows_tokens && choice->tokens.count > 0;
}

/* Writes a chunk with a choice's unsent output, if it has any. */
static void write_chunk(json_writer *out, response *self, int choice_index) {
    const parsed_request *request = self->result.request;
    if (!has_unsent_output(request, &self->result.choices[choice_index], &self->sent[choice_index]))
        return;
    bool is_first = choice_index == 0 && !self->sent[0].started;
    open_choices(out, self);
    write_choice(out, self, choice_index);
    close_choices(out, self, is_first, request->include_usage && request->continuous_usage);
}

void write_completion(json_writer *out, response *self, bool is_finished) {
    const parsed_request *request = self->result.request;
    if (!request->streams) {
        open_choices(out, self);
        for (int i = 0; i < self->result.choice_count && out->status == WRITER_OK; i++)
            write_choice(out, self, i);
        close_choices(out, self, /*is_first=*/true, /*with_usage=*/true);
        return;
    }
    for (int i = 0; i < self->result.choice_count && out->status == WRITER_OK; i++)
        write_chunk(out, self, i);
    if (is_finished && request->include_usage) {
        open_choices(out, self);
        close_choices(out, self, /*is_first=*/false, /*with_usage=*/true);
    }
    if (is_finished)
        write_framing(out, end_of_stream);
}

void write_completion_error(json_writer *out, json_t *error, int events) {
    (void)events;
    write_framing(out, "data: ");
    write_json(out, NULL, error);
    write_framing(out, "\n\n");
    write_framing(out, end_of_stream);
}
