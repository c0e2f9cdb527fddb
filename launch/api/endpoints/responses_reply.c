/* Writes a reply of OpenAI's Responses API, whole or as a stream. Each block of the output is one
 * of the response's `output` items: reasoning, a message, or a function call. */
#include "launch/api/endpoints/responses.h"

/* How each kind of block appears as an item. */
static const struct {
    const char *type, *id_prefix;
    const char *part_type; /* of the item's one content part; NULL for a call */
    const char *delta_event, *done_event;
} item_kinds[] = {
    [TEXT_BLOCK] = {"message", "msg", "output_text", "response.output_text.delta",
                    "response.output_text.done"},
    [REASONING_BLOCK] = {"reasoning", "rs", "reasoning_text", "response.reasoning_text.delta",
                         "response.reasoning_text.done"},
    [CALL_BLOCK] = {"function_call", "fc", NULL, "response.function_call_arguments.delta",
                    "response.function_call_arguments.done"},
};

static json_t *item_id(const response *self, size_t index) {
    const char *digits = strchr(ls_string_span(self->id).text, '_');
    return json_sprintf("%s%s_%zu", item_kinds[block_at(self, index)->kind].id_prefix,
                        digits ? digits : "", index);
}

static json_t *content_part(block_kind kind, ls_span text) {
    return json_pack("{s:s, s:o, s:o*}", "type", item_kinds[kind].part_type, "text",
                     to_json_string(text), "annotations", kind == TEXT_BLOCK ? json_array() : NULL);
}

static const char *final_status(const response *self, size_t index) {
    const choice_output *choice = self->result.choices;
    bool is_cut_off = choice->state == LS_AT_LENGTH && index + 1 == choice->block_count;
    return is_cut_off || block_at(self, index)->is_incomplete ? "incomplete" : "completed";
}

/* Returns a block as an item: empty at its start, or with all of its text once it `is_done`. */
static json_t *item_json(const response *self, size_t index, bool is_done) {
    const output_block *block = block_at(self, index);
    ls_span text = is_done ? ls_contents(&block->text) : ls_span_of("");
    json_t *item = json_pack("{s:o, s:s, s:s}", "id", item_id(self, index), "type",
                             item_kinds[block->kind].type, "status",
                             is_done ? final_status(self, index) : "in_progress");
    if (block->kind == CALL_BLOCK) {
        json_object_update_new(item, json_pack("{s:O, s:O, s:o}", "call_id", block->id, "name",
                                               block->name, "arguments", to_json_string(text)));
        json_object_update(item,
                           json_object_get(self->namespaced_tools, json_string_value(block->name)));
        return item;
    }
    if (block->kind == TEXT_BLOCK)
        json_object_set_new(item, "role", json_string("assistant"));
    else
        json_object_set_new(item, "summary", json_array());
    json_object_set_new(item, "content",
                        json_pack("[o*]", is_done ? content_part(block->kind, text) : NULL));
    return item;
}

static json_t *responses_usage(const request_output *result) {
    return json_pack("{s:I, s:{s:I, s:i}, s:I, s:{s:I}, s:I}", "input_tokens",
                     result->prompt_tokens, "input_tokens_details", "cached_tokens",
                     result->cached_tokens, "cache_write_tokens", 0, "output_tokens",
                     result->completion_tokens, "output_tokens_details", "reasoning_tokens",
                     result->choices->reasoning_tokens, "total_tokens",
                     result->prompt_tokens + result->completion_tokens);
}

/* Writes the response object: without output at the start, or with all of it once it `is_done`. */
static void write_response_object(json_writer *out, const char *key, const response *self,
                                  bool is_done) {
    const choice_output *choice = self->result.choices;
    bool is_cut_off = is_done && choice->state == LS_AT_LENGTH;
    const char *status = is_cut_off ? "incomplete" : "completed";
    write_open(out, key, "{");
    write_members(
        out, json_pack("{s:O, s:s, s:I, s:O, s:s, s:n, s:o?}", "id", self->id, "object", "response",
                       "created_at", (json_int_t)self->created, "model", self->model, "status",
                       is_done ? status : "in_progress", "error", "incomplete_details",
                       is_cut_off ? json_pack("{s:s}", "reason", "max_output_tokens") : NULL));
    write_open(out, "output", "[");
    for (size_t i = 0; is_done && i < choice->block_count; i++)
        write_json(out, NULL, item_json(self, i, /*is_done=*/true));
    write_close(out, "]");
    write_json(out, "usage", is_done ? responses_usage(&self->result) : json_null());
    write_json_text(out, NULL, ls_contents(&self->echoed_fields));
    write_close(out, "}");
}

static void open_numbered_event(json_writer *out, response *self, const char *type) {
    open_event(out, type);
    write_json(out, "sequence_number", json_integer(self->events++));
}

static void write_response_event(json_writer *out, response *self, const char *type, bool is_done) {
    open_numbered_event(out, self, type);
    write_response_object(out, "response", self, is_done);
    close_event(out);
}

static void write_item_event(json_writer *out, response *self, const char *type, size_t index,
                             bool is_done) {
    open_numbered_event(out, self, type);
    write_json(out, "output_index", json_integer((json_int_t)index));
    write_json(out, "item", item_json(self, index, is_done));
    close_event(out);
}

/* Writes an event about an item's content, which is the member `key`. */
static void write_content_event(json_writer *out, response *self, const char *type, size_t index,
                                const char *key, json_t *value) {
    block_kind kind = block_at(self, index)->kind;
    open_numbered_event(out, self, type);
    write_json(out, "item_id", item_id(self, index));
    write_json(out, "output_index", json_integer((json_int_t)index));
    if (kind != CALL_BLOCK)
        write_json(out, "content_index", json_integer(0));
    write_json(out, key, value);
    if (kind == TEXT_BLOCK && strcmp(key, "part") != 0)
        write_json(out, "logprobs", json_array());
    close_event(out);
}

static void start_item(json_writer *out, response *self, size_t index) {
    block_kind kind = block_at(self, index)->kind;
    write_item_event(out, self, "response.output_item.added", index, /*is_done=*/false);
    if (kind != CALL_BLOCK)
        write_content_event(out, self, "response.content_part.added", index, "part",
                            content_part(kind, ls_span_of("")));
}

static void continue_item(json_writer *out, response *self, size_t index, ls_span text) {
    write_content_event(out, self, item_kinds[block_at(self, index)->kind].delta_event, index,
                        "delta", to_json_string(text));
}

static void end_item(json_writer *out, response *self, size_t index) {
    block_kind kind = block_at(self, index)->kind;
    ls_span text = ls_contents(&block_at(self, index)->text);
    write_content_event(out, self, item_kinds[kind].done_event, index,
                        kind == CALL_BLOCK ? "arguments" : "text", to_json_string(text));
    if (kind != CALL_BLOCK)
        write_content_event(out, self, "response.content_part.done", index, "part",
                            content_part(kind, text));
    write_item_event(out, self, "response.output_item.done", index, /*is_done=*/true);
}

void write_responses_reply(json_writer *out, response *self, bool is_finished) {
    if (!self->result.request->streams) {
        write_response_object(out, NULL, self, /*is_done=*/true);
        return;
    }
    if (!self->sent->started) {
        write_response_event(out, self, "response.created", /*is_done=*/false);
        write_response_event(out, self, "response.in_progress", /*is_done=*/false);
    }
    stream_blocks(out, self, (block_writers){start_item, continue_item, end_item}, is_finished);
    if (is_finished)
        write_response_event(out, self,
                             self->result.choices->state == LS_AT_LENGTH ? "response.incomplete"
                                                                         : "response.completed",
                             /*is_done=*/true);
}

/* The event's type has the error's members at its top level, but the SDKs raise an exception only
 * for a member called `error`. So it has both. */
void write_responses_error(json_writer *out, json_t *error, int events) {
    const json_t *details = json_object_get(error, "error");
    open_event(out, "error");
    write_members(out, json_pack("{s:i, s:O?, s:O?, s:n}", "sequence_number", events, "code",
                                 json_object_get(details, "code"), "message",
                                 json_object_get(details, "message"), "param"));
    write_members(out, error);
    close_event(out);
}
