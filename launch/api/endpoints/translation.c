#include "launch/api/endpoints/translation.h"

#include <stdlib.h>

static const char *const role_names[] = {[SYSTEM_ROLE] = "system",
                                         [USER_ROLE] = "user",
                                         [ASSISTANT_ROLE] = "assistant",
                                         [TOOL_ROLE] = "tool"};

translation start_translation(api_call *call, json_t *body) {
    translation self = {.call = call,
                        .chat = json_object(),
                        .messages = json_array(),
                        .tools = json_array(),
                        .origins = json_array()};
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach (body, name, value)
        if (is_listed(COMMON_FIELDS, name))
            json_object_set(self.chat, name, value);
    json_object_set_new(self.chat, "n", json_integer(1)); /* whatever `generate --n` says */
    json_object_set(self.chat, "messages", self.messages);
    json_object_set(self.chat, "tools", self.tools);
    return self;
}

void start_item_of(translation *self, const char *key) {
    snprintf(self->origin, sizeof self->origin, "%s[%zu]", key, self->items++);
}

void copy_field(translation *self, const ls_fields *fields, const char *key, const char *chat_key) {
    if (ls_field(fields, key))
        json_object_set(self->chat, chat_key, ls_field(fields, key));
}

void set_chat_field(translation *self, const char *key, json_t *value) {
    json_object_set_new(self->chat, key, value);
}

void set_schema(translation *self, ls_fields *fields) {
    set_chat_field(self, "response_format",
                   json_pack("{s:s, s:{s:O*}}", "type", "json_schema", "json_schema", "schema",
                             ls_field_required(fields, "schema")));
}

void require_tool(translation *self, json_t *name) {
    set_chat_field(self, "tool_choice",
                   json_pack("{s:s, s:{s:O*}}", "type", "function", "function", "name", name));
}

void add_tool(translation *self, ls_fields *fields, json_t *name, json_t *description,
              const char *schema_key) {
    json_t *schema = ls_field(fields, schema_key);
    if (schema && !json_is_object(schema))
        ls_fields_reject(fields, schema_key, schema, "a JSON schema");
    require_default(fields, "defer_loading", "false");
    require_default(fields, "allowed_callers", "[\"direct\"]");
    json_t *strict = ls_field_flag(fields, "strict", false) ? json_true() : NULL;
    json_t *function = json_pack("{s:o*, s:o*, s:O*, s:o*}", "name", name, "description",
                                 description, "parameters", schema, "strict", strict);
    json_array_append_new(self->tools,
                          json_pack("{s:s, s:o}", "type", "function", "function", function));
}

static json_t *last_message(const translation *self) {
    return json_array_get(self->messages, json_array_size(self->messages) - 1);
}

/* Gives the last message the text and the reasoning that have been collected for it. */
static void close_message(translation *self) {
    json_t *message = last_message(self);
    if (self->text.bytes > 0 || !json_object_get(message, "tool_calls"))
        json_object_set_new(message, "content", to_json_string(ls_contents(&self->text)));
    if (self->reasoning.bytes > 0)
        json_object_set_new(message, "reasoning_content",
                            to_json_string(ls_contents(&self->reasoning)));
    self->text.bytes = self->reasoning.bytes = 0;
}

static void start_message(translation *self, chat_role role) {
    close_message(self);
    json_array_append_new(self->messages, json_pack("{s:s}", "role", role_names[role]));
    json_array_append_new(self->origins, json_string(self->origin));
    self->open_role = role;
}

/* Starts a message with this role, unless the last one has it. */
static void continue_message(translation *self, chat_role role) {
    if (role != self->open_role)
        start_message(self, role);
}

/* Appends a text, after a blank line if it is not the first. */
static void append_paragraph(ls_buffer *buffer, ls_span text) {
    if (buffer->bytes > 0 && text.bytes > 0)
        ls_append(buffer, ls_span_of("\n\n"));
    ls_append(buffer, text);
}

void add_text(translation *self, ls_span text) {
    bool has_begun = self->open_role != NO_ROLE && self->open_role != SYSTEM_ROLE;
    if (self->role == SYSTEM_ROLE && text.bytes == 0)
        return; /* an empty system message would still displace the template's own */
    continue_message(self, self->role == SYSTEM_ROLE && has_begun ? USER_ROLE : self->role);
    append_paragraph(&self->text, text);
}

void add_content(translation *self, ls_fields *fields, const char *key, object_reader *read_part) {
    const json_t *content = ls_field(fields, key);
    if (content && !json_is_string(content) && !json_is_array(content))
        ls_fields_reject(fields, key, content, "a string or a list");
    if (json_array_size(content) > 0)
        read_objects(fields, key, read_part, self);
    else
        add_text(self, ls_string_span(content));
}

void add_reasoning(translation *self, ls_span text) {
    if (text.bytes == 0)
        return;
    continue_message(self, ASSISTANT_ROLE);
    append_paragraph(&self->reasoning, text);
}

void add_tool_call(translation *self, json_t *id, json_t *name, json_t *arguments) {
    continue_message(self, ASSISTANT_ROLE);
    json_t *message = last_message(self);
    if (!json_object_get(message, "tool_calls"))
        json_object_set_new(message, "tool_calls", json_array());
    json_array_append_new(json_object_get(message, "tool_calls"),
                          json_pack("{s:O*, s:s, s:{s:O*, s:O*}}", "id", id, "type", "function",
                                    "function", "name", name, "arguments", arguments));
}

void start_tool_result(translation *self, json_t *call_id) {
    start_message(self, TOOL_ROLE);
    json_object_set(last_message(self), "tool_call_id", call_id);
    self->role = TOOL_ROLE;
}

/* Replaces a place in an error, such as `messages[3].tool_calls`, by the origin of that message. */
static void rename_message(const translation *self, ls_error *error) {
    static const char opening[] = "`messages[";
    const char *start = strstr(error->message, opening);
    const char *end = start ? strchr(start + 1, '`') : NULL;
    const json_t *origin =
        end ? json_array_get(self->origins, strtoul(start + strlen(opening), NULL, 10)) : NULL;
    if (origin)
        ls_error_set(error, "%.*s`%s%s", (int)(start - error->message), error->message,
                     json_string_value(origin), end);
}

bool finish_translation(translation *self, const ls_fields *fields,
                        bool (*read)(api_call *call, json_t *chat)) {
    close_message(self);
    free(self->text.text);
    free(self->reasoning.text);
    bool ok = !fields->failed && read(self->call, self->chat);
    if (!ok && !fields->failed) {
        rename_message(self, &self->call->error);
        rename_chat_field(self->call);
    }
    json_decref(self->chat);
    json_decref(self->messages);
    json_decref(self->tools);
    json_decref(self->origins);
    return ok;
}
