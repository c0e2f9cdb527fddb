/* Translates a request of OpenAI's Responses API into a chat. The `context` of each object_reader
 * is the translation. */
#include "launch/api/endpoints/responses.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "launch/api/endpoints/admission.h"
#include "launch/api/endpoints/translation.h"

enum { MAX_NAMESPACE_BYTES = 128 }; /* the name of each of its tools repeats it */

static const char known_fields[] = COMMON_FIELDS
    " model input instructions max_output_tokens tools tool_choice parallel_tool_calls text"
    " reasoning include truncation top_logprobs background stop"
    /* These only label a request, or say how to store, cache or deliver it. */
    " metadata client_metadata user safety_identifier store service_tier stream_options"
    " prompt_cache_key prompt_cache_options prompt_cache_retention request_id"
    /* This limits the calls of built-in tools, of which there are none. */
    " max_tool_calls ";

const field_name responses_field_names[] = {
    {"response_format.json_schema.schema", "text.format.schema"},
    {"response_format.json_schema", "text.format"},
    {"response_format", "text.format"},
    {"`messages`", "`input`"},
    {"max_tokens", "max_output_tokens"},
    {0},
};

static void refuse_stored_state(ls_fields *fields) {
    static const char *const keys[] = {"previous_response_id", "conversation", "prompt"};
    for (int i = 0; i < LS_COUNT(keys); i++)
        if (ls_field(fields, keys[i]))
            ls_fields_fail(fields,
                           "%s is not supported, since the server stores nothing; send the whole "
                           "conversation as input",
                           keys[i]);
    require_default(fields, "background", "false");
}

/* Logprobs are the one thing that `include` could add. Reasoning always comes as plain text, and
 * the other values are about built-in tools and images. */
static void refuse_logprobs(ls_fields *fields) {
    const json_t *include = ls_field(fields, "include");
    if (include && !json_is_array(include))
        ls_fields_reject(fields, "include", include, "a list");
    for (size_t i = 0; i < json_array_size(include); i++)
        if (equals_string(json_array_get(include, i), "message.output_text.logprobs"))
            ls_fields_fail(fields, "include cannot ask for message.output_text.logprobs; "
                                   "/v1/chat/completions has logprobs");
    require_default(fields, "top_logprobs", "0");
}

/* Returns the name by which the model knows a function: "namespace__name" for one in a namespace.
 * The result is a new reference, or NULL after an error. */
static json_t *read_function_name(ls_fields *fields, const json_t *group) {
    json_t *name = read_plain_string(fields, "name");
    if (!name || !json_is_string(group))
        return json_incref(name);
    return json_sprintf("%s__%s", json_string_value(group), json_string_value(name));
}

static void read_content_part(ls_fields *fields, void *context) {
    static const char *const types[] = {"input_text", "output_text", "text", "refusal", NULL};
    enum { INPUT_TEXT, OUTPUT_TEXT, TEXT, REFUSAL };
    int type = read_word(fields, "type", types, WORD_REQUIRED);
    add_text(context, ls_field_required_span(fields, type == REFUSAL ? "refusal" : "text"));
}

static void read_message(ls_fields *fields, translation *self) {
    static const char *const names[] = {"user", "assistant", "system", "developer", NULL};
    static const chat_role roles[] = {USER_ROLE, ASSISTANT_ROLE, SYSTEM_ROLE, SYSTEM_ROLE};
    int role = read_word(fields, "role", names, WORD_REQUIRED);
    if (role < 0 || !ls_field_required(fields, "content"))
        return;
    self->role = roles[role];
    add_content(self, fields, "content", read_content_part);
}

static void read_reasoning_part(ls_fields *fields, void *context) {
    add_reasoning(context, ls_field_required_span(fields, "text"));
}

/* Takes back the reasoning of an earlier reply, or its summary if the client has kept only that. */
static void read_reasoning_item(ls_fields *fields, translation *self) {
    const char *key = json_array_size(ls_field(fields, "content")) > 0 ? "content" : "summary";
    if (json_array_size(ls_field(fields, key)) == 0 &&
        *ls_field_text(fields, "encrypted_content", ""))
        ls_fields_fail(fields, "encrypted_content is another server's, and cannot be read");
    read_objects(fields, key, read_reasoning_part, self);
}

static void read_function_call(ls_fields *fields, translation *self) {
    json_t *name = read_function_name(fields, ls_field(fields, "namespace"));
    ls_field_required_span(fields, "arguments");
    add_tool_call(self, read_plain_string(fields, "call_id"), name, ls_field(fields, "arguments"));
    json_decref(name);
}

static void read_input_item(ls_fields *fields, void *context) {
    enum { MESSAGE, REASONING, CALL, CALL_OUTPUT };
    static const char *const types[] = {"message", "reasoning", "function_call",
                                        "function_call_output", NULL};
    translation *self = context;
    start_item_of(self, "input");
    int type = read_word(fields, "type", types, MESSAGE);
    if (type == MESSAGE) {
        read_message(fields, self);
    } else if (type == REASONING) {
        read_reasoning_item(fields, self);
    } else if (type == CALL) {
        read_function_call(fields, self);
    } else {
        start_tool_result(self, read_plain_string(fields, "call_id"));
        add_content(self, fields, "output", read_content_part);
    }
}

static void read_conversation(ls_fields *fields, translation *self) {
    snprintf(self->origin, sizeof self->origin, "instructions");
    self->role = SYSTEM_ROLE;
    if (ls_field(fields, "instructions"))
        add_text(self, ls_field_required_span(fields, "instructions"));
    snprintf(self->origin, sizeof self->origin, "input");
    self->role = USER_ROLE;
    if (ls_field_required(fields, "input"))
        add_content(self, fields, "input", read_input_item);
}

/* A group of functions, as Codex sends those of an MCP server. Chat templates have no such groups,
 * so the group's description goes before that of its first function. */
typedef struct {
    translation *translation;
    json_t *name;            /* NULL for a function that is in no namespace */
    const char *description; /* "" once it has been used */
} tool_namespace;

static void read_function(ls_fields *fields, void *context) {
    tool_namespace *group = context;
    require_default(fields, "type", "\"function\"");
    json_t *name = read_function_name(fields, group->name);
    const char *own = ls_field_text(fields, "description", NULL);
    json_t *description = *group->description
                              ? json_sprintf("%s\n\n%s", group->description, own ? own : "")
                              : json_incref(ls_field(fields, "description"));
    group->description = "";
    if (name && group->name)
        json_object_set_new(
            group->translation->call->response.namespaced_tools, json_string_value(name),
            json_pack("{s:O, s:O}", "namespace", group->name, "name", ls_field(fields, "name")));
    add_tool(group->translation, fields, name, description, "parameters");
}

static void read_tool(ls_fields *fields, void *context) {
    enum { FUNCTION, NAMESPACE };
    static const char *const types[] = {"function", "namespace", NULL};
    tool_namespace group = {.translation = context, .description = ""};
    if (read_word(fields, "type", types, WORD_REQUIRED) != NAMESPACE) {
        read_function(fields, &group);
        return;
    }
    group.name = read_plain_string(fields, "name");
    group.description = ls_field_text(fields, "description", "");
    if (json_string_length(group.name) > MAX_NAMESPACE_BYTES)
        ls_fields_fail(fields, "name has more than %d bytes", MAX_NAMESPACE_BYTES);
    read_objects(fields, "tools", read_function, &group);
}

static void read_named_choice(ls_fields *fields, void *context) {
    require_default(fields, "type", "\"function\"");
    json_t *name = read_function_name(fields, ls_field(fields, "namespace"));
    require_tool(context, name);
    json_decref(name);
}

static void read_format(ls_fields *fields, void *context) {
    enum { PLAIN, ANY_OBJECT, SCHEMA };
    static const char *const types[] = {"text", "json_object", "json_schema", NULL};
    int type = read_word(fields, "type", types, WORD_REQUIRED);
    refuse_other_fields(fields,
                        type == SCHEMA ? " type name description strict schema " : " type ");
    if (type == SCHEMA)
        set_schema(context, fields);
    else
        set_chat_field(context, "response_format", json_incref(fields->object));
}

static void read_text_options(ls_fields *fields, void *context) {
    refuse_other_fields(fields, " format verbosity ");
    require_default(fields, "verbosity", "\"medium\"");
    read_object(fields, "format", read_format, context);
}

/* A reply has the whole reasoning in place of a summary. */
static void read_reasoning_options(ls_fields *fields, void *context) {
    refuse_other_fields(fields, " effort summary generate_summary context mode ");
    require_default(fields, "context", "\"auto\"");
    require_default(fields, "mode", "\"standard\"");
    if (ls_field_text(fields, "effort", NULL))
        copy_field(context, fields, "effort", "reasoning_effort");
}

/* Returns, as JSON text without braces, the members that a response repeats of its request. */
static char *echo_fields(const ls_fields *fields, const ls_sampler *sampler) {
    static const char *const keys[] = {
        "instructions", "max_output_tokens", "metadata", "reasoning", "parallel_tool_calls",
        "text",         "tool_choice",       "tools"};
    json_t *echo = json_pack("{s:b, s:s, s:[], s:{s:{s:s}}, s:s, s:b}", "parallel_tool_calls", true,
                             "tool_choice", "auto", "tools", "text", "format", "type", "text",
                             "truncation", "disabled", "store", false);
    for (int i = 0; i < LS_COUNT(keys); i++)
        if (ls_field(fields, keys[i]))
            json_object_set(echo, keys[i], ls_field(fields, keys[i]));
    char *repeated = json_dumps(echo, JSON_COMPACT | JSON_EMBED);
    char *text = ls_format("\"temperature\":%g,\"top_p\":%g,%s", sampler->temperature,
                           sampler->top_p, repeated ? repeated : "");
    free(repeated);
    json_decref(echo);
    return text;
}

static bool admit_chat(api_call *call, json_t *chat) {
    return read_within_limits(call, chat, FOR_CHAT) && admit_request(call, "input");
}

bool read_responses_call(api_call *call, json_t *body) {
    ls_fields fields = {.object = body, .error = &call->error};
    translation self = start_translation(call, body);
    call->response.namespaced_tools = json_object();
    refuse_stored_state(&fields);
    refuse_logprobs(&fields);
    refuse_other_fields(&fields, known_fields);
    require_default(&fields, "truncation", "\"disabled\"");
    copy_field(&self, &fields, "max_output_tokens", "max_tokens");
    copy_field(&self, &fields, "parallel_tool_calls", "parallel_tool_calls");
    copy_field(&self, &fields, "stop", "stop");
    read_conversation(&fields, &self);
    read_objects(&fields, "tools", read_tool, &self);
    if (json_is_object(ls_field(&fields, "tool_choice")))
        read_object(&fields, "tool_choice", read_named_choice, &self);
    else
        copy_field(&self, &fields, "tool_choice", "tool_choice");
    read_object(&fields, "text", read_text_options, &self);
    read_object(&fields, "reasoning", read_reasoning_options, &self);
    if (!finish_translation(&self, &fields, admit_chat))
        return false;
    char *echo = echo_fields(&fields, &call->parsed.settings.sampler);
    call->response.echoed_fields = (ls_buffer){.text = echo, .bytes = strlen(echo)};
    return true;
}
