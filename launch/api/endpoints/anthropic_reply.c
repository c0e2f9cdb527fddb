/* Writes a reply of Anthropic's Messages API, whole or as a stream. Each block of the output is one
 * of the message's content blocks: thinking, text or tool_use. */
#include "launch/api/endpoints/anthropic.h"

#include <stdlib.h>

static json_t *signature_json(const response *self, const output_block *block) {
    ls_buffer text = {0};
    ls_append(&text, ls_span_of(SIGNATURE_PREFIX));
    if (self->omits_reasoning)
        ls_append(&text, ls_contents(&block->text));
    json_t *signature = to_json_string(ls_contents(&text));
    free(text.text);
    return signature;
}

/* Writes a content block: empty at its start, or with all of its text once it `is_done`. */
static void write_block(json_writer *out, const char *key, const response *self, size_t index,
                        bool is_done) {
    const output_block *block = block_at(self, index);
    ls_span empty = ls_span_of(""), text = is_done ? ls_contents(&block->text) : empty;
    write_open(out, key, "{");
    if (block->kind == TEXT_BLOCK) {
        write_members(out, json_pack("{s:s, s:o}", "type", "text", "text", to_json_string(text)));
    } else if (block->kind == REASONING_BLOCK) {
        write_members(out,
                      json_pack("{s:s, s:o, s:o}", "type", "thinking", "thinking",
                                to_json_string(self->omits_reasoning ? empty : text), "signature",
                                is_done ? signature_json(self, block) : json_string("")));
    } else {
        write_members(out, json_pack("{s:s, s:O, s:O}", "type", "tool_use", "id", block->id, "name",
                                     block->name));
        write_json_text(out, "input", is_done ? text : ls_span_of("{}"));
    }
    write_close(out, "}");
}

/* Returns the members `stop_reason` and `stop_sequence` of a finished reply. */
static json_t *stop_json(const response *self) {
    const choice_output *choice = self->result.choices;
    const char *reason = "end_turn", *sequence = NULL;
    if (choice->state == LS_AT_LENGTH) {
        reason = self->may_fill_context ? "model_context_window_exceeded" : "max_tokens";
    } else if (choice->call_count > 0) {
        reason = "tool_use";
    } else if (choice->matched_stop > 0) {
        reason = "stop_sequence";
        sequence = self->result.request->stops[choice->matched_stop - 1];
    }
    return json_pack("{s:s, s:s?}", "stop_reason", reason, "stop_sequence", sequence);
}

/* Anthropic's `input_tokens` leaves out the tokens that were read from the cache. */
static json_t *anthropic_usage(const request_output *result) {
    return json_pack("{s:I, s:I, s:i, s:I}", "input_tokens",
                     result->prompt_tokens - result->cached_tokens, "cache_read_input_tokens",
                     result->cached_tokens, "cache_creation_input_tokens", 0, "output_tokens",
                     result->completion_tokens);
}

/* Writes the message: without content at the start, or with all of it once it `is_done`. */
static void write_message(json_writer *out, const char *key, const response *self, bool is_done) {
    write_open(out, key, "{");
    write_members(out, json_pack("{s:O, s:s, s:s, s:O}", "id", self->id, "type", "message", "role",
                                 "assistant", "model", self->model));
    write_open(out, "content", "[");
    for (size_t i = 0; is_done && i < self->result.choices->block_count; i++)
        write_block(out, NULL, self, i, /*is_done=*/true);
    write_close(out, "]");
    write_members(out, is_done ? stop_json(self)
                               : json_pack("{s:n, s:n}", "stop_reason", "stop_sequence"));
    write_json(out, "usage", anthropic_usage(&self->result));
    write_close(out, "}");
}

static void open_block_event(json_writer *out, const char *type, size_t index) {
    open_event(out, type);
    write_json(out, "index", json_integer((json_int_t)index));
}

static void write_delta(json_writer *out, size_t index, const char *type, const char *key,
                        json_t *value) {
    open_block_event(out, "content_block_delta", index);
    write_json(out, "delta", json_pack("{s:s, s:o}", "type", type, key, value));
    close_event(out);
}

static void start_block(json_writer *out, response *self, size_t index) {
    open_block_event(out, "content_block_start", index);
    write_block(out, "content_block", self, index, /*is_done=*/false);
    close_event(out);
}

static void continue_block(json_writer *out, response *self, size_t index, ls_span text) {
    block_kind kind = block_at(self, index)->kind;
    if (kind == TEXT_BLOCK)
        write_delta(out, index, "text_delta", "text", to_json_string(text));
    else if (kind == CALL_BLOCK)
        write_delta(out, index, "input_json_delta", "partial_json", to_json_string(text));
    else if (!self->omits_reasoning)
        write_delta(out, index, "thinking_delta", "thinking", to_json_string(text));
}

static void end_block(json_writer *out, response *self, size_t index) {
    const output_block *block = block_at(self, index);
    if (block->kind == REASONING_BLOCK)
        write_delta(out, index, "signature_delta", "signature", signature_json(self, block));
    open_block_event(out, "content_block_stop", index);
    close_event(out);
}

void write_anthropic_reply(json_writer *out, response *self, bool is_finished) {
    if (!self->result.request->streams) {
        write_message(out, NULL, self, /*is_done=*/true);
        return;
    }
    if (!self->sent->started) {
        open_event(out, "message_start");
        write_message(out, "message", self, /*is_done=*/false);
        close_event(out);
    }
    stream_blocks(out, self, (block_writers){start_block, continue_block, end_block}, is_finished);
    if (!is_finished)
        return;
    open_event(out, "message_delta");
    write_json(out, "delta", stop_json(self));
    write_json(out, "usage", anthropic_usage(&self->result));
    close_event(out);
    open_event(out, "message_stop");
    close_event(out);
}

static const char *error_type(int status) {
    switch (status) {
    case STATUS_UNAUTHORIZED:
        return "authentication_error";
    case STATUS_FORBIDDEN:
        return "permission_error";
    case STATUS_NOT_FOUND:
        return "not_found_error";
    case STATUS_TOO_LARGE:
        return "request_too_large";
    case STATUS_TOO_MANY:
        return "rate_limit_error";
    case STATUS_UNAVAILABLE:
        return "overloaded_error";
    default:
        return status >= STATUS_SERVER_ERROR ? "api_error" : "invalid_request_error";
    }
}

json_t *anthropic_error(int status, const char *message) {
    return json_pack("{s:s, s:{s:s, s:o}}", "type", "error", "error", "type", error_type(status),
                     "message", to_json_string(ls_span_of(message)));
}

void write_anthropic_error(json_writer *out, json_t *error, int events) {
    (void)events;
    open_event(out, "error");
    write_json(out, "error", json_incref(json_object_get(error, "error")));
    close_event(out);
    json_decref(error);
}
