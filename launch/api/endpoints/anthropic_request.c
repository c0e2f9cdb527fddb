/* Translates a request of Anthropic's Messages API into a chat. The `context` of each object_reader
 * is the translation. `cache_control` is accepted everywhere, since every prefix is cached. */
#include "launch/api/endpoints/anthropic.h"

#include <limits.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "launch/api/endpoints/admission.h"
#include "launch/api/endpoints/translation.h"

static const char known_fields[] = COMMON_FIELDS
    " model messages system max_tokens stop_sequences tools tool_choice thinking output_config"
    " output_format context_management"
    /* These only label a request, or say how to cache or deliver it. */
    " metadata cache_control service_tier speed inference_geo diagnostics ";

const field_name anthropic_field_names[] = {
    {"response_format.json_schema.schema", "output_config.format.schema"},
    {"response_format.json_schema", "output_config.format"},
    {"stop has", "stop_sequences has"},
    {"stop must", "stop_sequences must"},
    {0},
};

static void read_text_block(ls_fields *fields, void *context) {
    require_default(fields, "type", "\"text\"");
    add_text(context, ls_field_required_span(fields, "text"));
}

/* Claude Code sends a line for Anthropic's billing as a block of its system prompt. It is not meant
 * for the model, and it changes with each request, which would defeat the prefix cache. */
static void read_system_block(ls_fields *fields, void *context) {
    ls_span text = ls_string_span(ls_field(fields, "text"));
    if (!ls_begins_with(text, ls_span_of("x-anthropic-billing-header:")) ||
        memchr(text.text, '\n', text.bytes))
        read_text_block(fields, context);
}

static void read_user_block(ls_fields *fields, void *context) {
    enum { TEXT, TOOL_RESULT };
    static const char *const types[] = {"text", "tool_result", NULL};
    translation *self = context;
    if (read_word(fields, "type", types, WORD_REQUIRED) != TOOL_RESULT) {
        read_text_block(fields, self);
        return;
    }
    start_tool_result(self, read_plain_string(fields, "tool_use_id"));
    if (ls_field_flag(fields, "is_error", false)) /* chat templates have no such flag */
        add_text(self, ls_span_of("Error:"));
    add_content(self, fields, "content", read_text_block);
    self->role = USER_ROLE;
}

static ls_span read_thinking(ls_fields *fields) {
    ls_span text = ls_field_required_span(fields, "thinking");
    ls_span signature = ls_string_span(ls_field(fields, "signature"));
    ls_span prefix = ls_span_of(SIGNATURE_PREFIX);
    bool was_omitted = text.bytes == 0 && ls_begins_with(signature, prefix);
    return was_omitted ? ls_slice(signature, prefix.bytes, signature.bytes) : text;
}

static void read_tool_use(ls_fields *fields, translation *self) {
    json_t *id = read_plain_string(fields, "id"), *name = read_plain_string(fields, "name");
    json_t *input = ls_field(fields, "input");
    if (!json_is_object(input))
        ls_fields_reject(fields, "input", input, "an object");
    add_tool_call(self, id, name, input);
}

static void read_assistant_block(ls_fields *fields, void *context) {
    enum { TEXT, THINKING, TOOL_USE };
    static const char *const types[] = {"text", "thinking", "tool_use", NULL};
    int type = read_word(fields, "type", types, WORD_REQUIRED);
    if (type == THINKING)
        add_reasoning(context, read_thinking(fields));
    else if (type == TOOL_USE)
        read_tool_use(fields, context);
    else
        read_text_block(fields, context);
}

static void read_message(ls_fields *fields, void *context) {
    static const char *const names[] = {"user", "assistant", "system", NULL};
    static const chat_role roles[] = {USER_ROLE, ASSISTANT_ROLE, SYSTEM_ROLE};
    static object_reader *const readers[] = {read_user_block, read_assistant_block,
                                             read_system_block};
    translation *self = context;
    start_item_of(self, "messages");
    int role = read_word(fields, "role", names, WORD_REQUIRED);
    if (role < 0 || !ls_field_required(fields, "content"))
        return;
    self->role = roles[role];
    add_content(self, fields, "content", readers[role]);
}

/* A conversation that ends with the assistant's text asks the model to continue that text. */
static void read_conversation(ls_fields *fields, translation *self) {
    snprintf(self->origin, sizeof self->origin, "system");
    self->role = SYSTEM_ROLE;
    add_content(self, fields, "system", read_system_block);
    if (json_array_size(ls_field(fields, "messages")) == 0)
        ls_fields_reject(fields, "messages", ls_field(fields, "messages"),
                         "a list of at least one message");
    read_objects(fields, "messages", read_message, self);
    if (self->open_role == ASSISTANT_ROLE && self->text.bytes > 0)
        set_chat_field(self, "continue_final_message", json_true());
}

/* Chat templates have no place for `input_examples`, so they go into the description. */
static void read_tool(ls_fields *fields, void *context) {
    require_default(fields, "type", "\"custom\""); /* the others are Anthropic's built-in tools */
    json_t *name = read_plain_string(fields, "name");
    ls_field_required(fields, "input_schema");
    const char *text = ls_field_text(fields, "description", "");
    char *examples = to_json_text(ls_field(fields, "input_examples"));
    json_t *description = examples ? json_sprintf("%s\n\nExamples of input: %s", text, examples)
                                   : json_incref(ls_field(fields, "description"));
    free(examples);
    add_tool(context, fields, json_incref(name), description, "input_schema");
}

static void read_tool_choice(ls_fields *fields, void *context) {
    enum { AUTO, NONE, ANY, TOOL };
    static const char *const types[] = {"auto", "none", "any", "tool", NULL};
    static const char *const chat_modes[TOOL] = {"auto", "none", "required"};
    refuse_other_fields(fields, " type name disable_parallel_tool_use ");
    int type = read_word(fields, "type", types, WORD_REQUIRED);
    if (type == TOOL)
        require_tool(context, read_plain_string(fields, "name"));
    else if (type >= 0)
        set_chat_field(context, "tool_choice", json_string(chat_modes[type]));
    if (ls_field_flag(fields, "disable_parallel_tool_use", false))
        set_chat_field(context, "parallel_tool_calls", json_false());
}

/* Gives a template variable a value, unless the request's chat_template_kwargs does. */
static void set_variable(translation *self, const char *name, json_t *value) {
    if (ls_is_absent(json_object_get(self->chat, "chat_template_kwargs")))
        set_chat_field(self, "chat_template_kwargs", json_object());
    json_object_update_missing_new(json_object_get(self->chat, "chat_template_kwargs"),
                                   json_pack("{s:o}", name, value));
}

/* Templates know the switch for reasoning by one of two names. */
static void set_thinking(translation *self, bool is_enabled) {
    set_variable(self, "enable_thinking", json_boolean(is_enabled));
    set_variable(self, "thinking", json_boolean(is_enabled));
}

/* The budget is only passed to the template. Nothing but max_tokens cuts the reasoning short. */
static void read_thinking_options(ls_fields *fields, void *context) {
    enum { DISABLED };
    enum { SUMMARIZED, OMITTED };
    static const char *const types[] = {"disabled", "enabled", "adaptive", NULL};
    static const char *const displays[] = {"summarized", "omitted", NULL};
    translation *self = context;
    refuse_other_fields(fields, " type budget_tokens display ");
    set_thinking(self, read_word(fields, "type", types, WORD_REQUIRED) != DISABLED);
    int budget = ls_field_int(fields, "budget_tokens", 0, 1, INT_MAX);
    if (budget > 0)
        set_variable(self, "thinking_budget", json_integer(budget));
    self->call->response.omits_reasoning =
        read_word(fields, "display", displays, SUMMARIZED) == OMITTED;
}

static void read_format(ls_fields *fields, void *context) {
    require_default(fields, "type", "\"json_schema\"");
    refuse_other_fields(fields, " type schema ");
    set_schema(context, fields);
}

static void read_output_config(ls_fields *fields, void *context) {
    refuse_other_fields(fields, " format effort ");
    read_object(fields, "format", read_format, context);
    if (ls_field_text(fields, "effort", NULL))
        copy_field(context, fields, "effort", "reasoning_effort");
}

/* The server never edits a conversation, so it accepts only the edit that keeps everything. */
static void read_context_edit(ls_fields *fields, void *unused) {
    (void)unused;
    require_default(fields, "type", "\"clear_thinking_20251015\"");
    const json_t *keep = ls_field(fields, "keep");
    if (!equals_string(keep, "all") && !equals_string(json_object_get(keep, "type"), "all"))
        ls_fields_reject(fields, "keep", keep, "\"all\"");
}

static void read_context_management(ls_fields *fields, void *context) {
    refuse_other_fields(fields, " edits ");
    read_objects(fields, "edits", read_context_edit, context);
}

/* Translates a body, and reads the chat with `read`. */
static bool translate(api_call *call, json_t *body, bool (*read)(api_call *call, json_t *chat)) {
    ls_fields fields = {.object = body, .error = &call->error};
    translation self = start_translation(call, body);
    refuse_other_fields(&fields, known_fields);
    copy_field(&self, &fields, "max_tokens", "max_tokens");
    copy_field(&self, &fields, "stop_sequences", "stop");
    read_conversation(&fields, &self);
    read_objects(&fields, "tools", read_tool, &self);
    read_object(&fields, "tool_choice", read_tool_choice, &self);
    read_object(&fields, "thinking", read_thinking_options, &self);
    set_thinking(&self, false); /* as in Anthropic's API, unless the request has said otherwise */
    read_object(&fields, "output_format", read_format, &self); /* output_config.format's old name */
    read_object(&fields, "output_config", read_output_config, &self);
    read_object(&fields, "context_management", read_context_management, &self);
    return finish_translation(&self, &fields, read);
}

/* As in Anthropic's API, max_tokens may be more than the context has room for, and the reply then
 * ends when the context is full. Claude Code looks for the wording of the error to start compacting
 * its conversation. */
static bool admit_chat(api_call *call, json_t *chat) {
    if (!read_within_limits(call, chat, FOR_CHAT))
        return false;
    const request_reader *reader = call->service->reader;
    parsed_prompt *prompt = call->parsed.prompts;
    int max_input = max_prompt_tokens(reader, /*max_tokens=*/1);
    if (prompt->tokens.count > (size_t)max_input)
        return ls_fail(&call->error, "prompt is too long: %zu tokens > %d maximum",
                       prompt->tokens.count, max_input);
    prompt->max_tokens =
        LS_MIN(prompt->max_tokens, reader->max_context - (int)prompt->tokens.count);
    call->response.may_fill_context = prompt->max_tokens < call->parsed.settings.max_tokens;
    return admit_request(call, "messages");
}

bool read_anthropic_call(api_call *call, json_t *body) {
    return translate(call, body, admit_chat);
}

static bool write_token_count(api_call *call, json_t *chat) {
    if (!read_within_limits(call, chat, FOR_TOKENIZE))
        return false;
    write_json(&call->output, NULL,
               json_pack("{s:I}", "input_tokens", (json_int_t)call->parsed.prompts->tokens.count));
    return true;
}

bool answer_count_tokens(api_call *call, json_t *body) {
    return translate(call, body, write_token_count);
}
