/* Tokenizes the prompts of a request. `fields` is the request's JSON body, and keeps the first
 * error. `reader` holds the model's tokenizer and chat template, and `purpose` says which command
 * or endpoint the body came from. */
#include "launch/api/fields/prompts.h"

#include <stdlib.h>

#include "text/unicode.h"

enum { MAX_SEQUENCES = 1024 }; /* prompts times n, in a request with several prompts */

/* Tokenizes a text prompt into `result`, and keeps its text if the request sets `echo`. */
static bool read_text_prompt(request_reader *reader, ls_fields *fields, json_t *prompt,
                             const parsed_request *parsed, parsed_prompt *result) {
    const char *text = json_string_value(prompt);
    size_t bytes = json_string_length(prompt);
    bool add_special_tokens = ls_field_flag(fields, "add_special_tokens", true);
    if (parsed->echo)
        ls_append(&result->echo, (ls_span){text, bytes});
    if (fields->failed || !get_tokenizer(reader, fields->error))
        return false;
    if (add_special_tokens)
        return ls_tokenizer_encode(reader->tokenizer, text, bytes, &result->tokens, fields->error);
    return ls_tokenizer_encode_no_special(reader->tokenizer, text, bytes, &result->tokens,
                                          fields->error);
}

/* Reads a prompt of token ids, and detokenizes it if it is to be echoed as text. */
static bool read_token_prompt(request_reader *reader, ls_fields *fields, json_t *prompt,
                              const parsed_request *parsed, parsed_prompt *result) {
    if (!json_is_array(prompt))
        ls_fields_reject(fields, "prompt", prompt, "text or a list of token ids");
    int count = 0;
    result->tokens.ids = ls_read_tokens(fields, "prompt", prompt, &count);
    result->tokens.count = count;
    if (fields->failed || !parsed->echo || !parsed->wants_text)
        return !fields->failed;
    if (!get_tokenizer(reader, fields->error))
        return false;
    size_t bytes = 0;
    char *raw = ls_tokenizer_bytes(reader->tokenizer, result->tokens.ids, count,
                                   /*skip_special=*/false, &bytes);
    ls_append_valid_utf8(&result->echo, (ls_span){raw, bytes});
    free(raw);
    return true;
}

/* Reads `prompt`: a text, a list of token ids, or for /v1/completions a list of such prompts. */
static bool read_completion(request_reader *reader, ls_fields *fields, request_purpose purpose,
                            parsed_request *parsed) {
    json_t *field = ls_field(fields, "prompt"), *first = json_array_get(field, 0);
    bool has_several = json_is_string(first) || json_is_array(first);
    size_t count = has_several ? json_array_size(field) : 1;
    if (has_several && purpose != FOR_COMPLETION)
        ls_fields_reject(fields, "prompt", field, "one text or one list of token ids");
    if (count > 1 && count * parsed->settings.choices > MAX_SEQUENCES)
        ls_fields_fail(fields,
                       "%zu prompts with n = %d exceed the limit of %d sequences in one request",
                       count, parsed->settings.choices, MAX_SEQUENCES);
    if (fields->failed)
        return false;
    parsed->prompt_count = (int)count;
    parsed->prompts = ls_alloc(count, sizeof(parsed_prompt));
    for (size_t i = 0; i < count; i++) {
        json_t *prompt = has_several ? json_array_get(field, i) : field;
        bool ok = json_is_string(prompt)
                      ? read_text_prompt(reader, fields, prompt, parsed, &parsed->prompts[i])
                      : read_token_prompt(reader, fields, prompt, parsed, &parsed->prompts[i]);
        if (!ok)
            return false;
    }
    return true;
}

static bool equals_string(const json_t *value, const char *word) {
    return json_is_string(value) && strcmp(json_string_value(value), word) == 0;
}

/* Returns the tools to offer the model, or NULL if there are none or `tool_choice` is "none". */
static json_t *read_tools(ls_fields *fields) {
    json_t *tools = ls_field(fields, "tools"), *tool_choice = ls_field(fields, "tool_choice");
    bool is_auto = !tool_choice || equals_string(tool_choice, "auto");
    if (!is_auto && !equals_string(tool_choice, "none"))
        ls_fields_reject(fields, "tool_choice", tool_choice, "\"auto\" or \"none\"");
    if (tools && !json_is_array(tools))
        ls_fields_reject(fields, "tools", tools, "a list");
    return is_auto && json_array_size(tools) > 0 ? tools : NULL;
}

/* Returns a new object with the template variables: `chat_template_kwargs`, and `reasoning_effort`
 * if it is given. Many templates have no levels of effort but can turn reasoning off, so "none"
 * also sets their `enable_thinking`. A template ignores the variables that it does not know. */
static json_t *read_template_variables(ls_fields *fields) {
    json_t *variables = json_object(), *effort = ls_field(fields, "reasoning_effort");
    if (equals_string(effort, "none"))
        json_object_set_new(variables, "enable_thinking", json_false());
    json_t *given = ls_field(fields, "chat_template_kwargs");
    if (given && json_object_update(variables, given) != 0)
        ls_fields_reject(fields, "chat_template_kwargs", given, "an object");
    if (ls_field_text(fields, "reasoning_effort", NULL))
        json_object_set(variables, "reasoning_effort", effort);
    return variables;
}

/* Refuses a tool with `strict`, which promises arguments that match the tool's schema. That would
 * take constrained decoding. */
static bool check_no_strict_tool(const json_t *tools, ls_error *error) {
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i);
        if (json_is_true(json_object_get(tool, "strict")) ||
            json_is_true(json_object_get(json_object_get(tool, "function"), "strict")))
            return ls_fail(error,
                           "tools[%zu] has strict: true, but a tool's schema cannot be enforced; "
                           "leave `strict` out, and validate the arguments yourself",
                           i);
    }
    return true;
}

/* Refuses tools that the template would not show to the model, or whose calls could not be parsed.
 * Either would make the tools silently useless. */
static bool check_tool_support(const ls_chat *chat, ls_reply_format format, ls_error *error) {
    if (!ls_chat_mentions(chat, /*with_tools=*/true, "tools"))
        return ls_fail(error, "this model's chat template takes no tools; leave `tools` out");
    if (format.tool_calls == LS_TOOL_CALLS_NONE)
        return ls_fail(error, "this model's tool calls are in neither the Hermes nor the Llama 3 "
                              "format, so they cannot be parsed; tokenize the chat and send its "
                              "ids as a prompt to get the raw text");
    return true;
}

/* Returns JSON text that the caller frees, or NULL if the value is NULL. */
static char *to_json_text(const json_t *value) {
    return value ? json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY) : NULL;
}

/* Renders the request's messages and tools with the chat template, and tokenizes them as its only
 * prompt. It also sets the reasoning and tool-call format in which the reply is to be parsed. */
static bool read_chat(request_reader *reader, ls_fields *fields, request_purpose purpose,
                      parsed_request *parsed) {
    const ls_chat *chat = get_chat_template(reader, fields->error);
    if (!chat)
        return false;
    bool continues = ls_field_flag(fields, "continue_final_message", false);
    json_t *tools = read_tools(fields);
    bool add_generation_prompt = ls_field_flag(fields, "add_generation_prompt", !continues);
    json_t *variables = read_template_variables(fields);
    parsed->single_tool_call = !ls_field_flag(fields, "parallel_tool_calls", true);
    if (ls_field_flag(fields, "add_special_tokens", false))
        ls_fields_fail(fields, "add_special_tokens must be false: the chat template adds them");

    parsed->prompt_count = 1;
    parsed->prompts = ls_alloc(1, sizeof(parsed_prompt));
    ls_chat_request request = {.messages_json = to_json_text(ls_field(fields, "messages")),
                               .tools_json = to_json_text(tools),
                               .variables_json = to_json_text(variables),
                               .add_generation_prompt = add_generation_prompt,
                               .continue_final_message = continues};
    json_decref(variables);
    bool ok = !fields->failed && ls_chat_build_prompt(chat, &request, &parsed->prompts->tokens,
                                                      &parsed->reply_format, fields->error);
    free((void *)request.messages_json);
    free((void *)request.tools_json);
    free((void *)request.variables_json);
    if (ok && tools && purpose != FOR_TOKENIZE)
        return check_tool_support(chat, parsed->reply_format, fields->error) &&
               check_no_strict_tool(tools, fields->error);
    return ok;
}

bool read_prompts(request_reader *reader, ls_fields *fields, request_purpose purpose,
                  parsed_request *parsed) {
    if (parsed->is_chat)
        return read_chat(reader, fields, purpose, parsed);
    return read_completion(reader, fields, purpose, parsed);
}
