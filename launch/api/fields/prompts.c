/* Tokenizes the prompts of a request. `fields` is the request's JSON body, and keeps the first
 * error. `reader` holds the model's tokenizer and chat template, and `purpose` says which command
 * or endpoint the body came from. */
#include "launch/api/fields/prompts.h"

#include <limits.h>
#include <stdlib.h>

#include "launch/api/common/objects.h"
#include "text/json_memory.h"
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

/* Makes a prompt's `echo` the text of its tokens, if it is to be echoed as text. */
static bool echo_tokens(request_reader *reader, const parsed_request *parsed, parsed_prompt *prompt,
                        ls_error *error) {
    if (!parsed->echo || !parsed->wants_text)
        return true;
    if (!get_tokenizer(reader, error))
        return false;
    size_t bytes = 0;
    char *raw = ls_tokenizer_bytes(reader->tokenizer, prompt->tokens.ids, prompt->tokens.count,
                                   /*skip_special=*/false, &bytes);
    prompt->echo.bytes = 0;
    ls_append_valid_utf8(&prompt->echo, (ls_span){raw, bytes});
    free(raw);
    return true;
}

/* Reads a prompt of token ids, and detokenizes it if it is to be echoed as text. */
static bool read_token_prompt(request_reader *reader, ls_fields *fields, json_t *prompt,
                              const parsed_request *parsed, parsed_prompt *result) {
    if (!json_is_array(prompt))
        ls_fields_reject(fields, "prompt", prompt, "text or a list of token ids");
    int count = 0;
    result->tokens.ids = ls_read_tokens(fields, "prompt", prompt, &count);
    result->tokens.count = count;
    return !fields->failed && echo_tokens(reader, parsed, result, fields->error);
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

/* Refuses tools that the template would not show to the model, or whose calls could not be parsed.
 * Either would make the tools silently useless. */
static bool check_tool_support(const ls_chat *chat, ls_reply_format format, ls_error *error) {
    if (!ls_chat_takes_tools(chat))
        return ls_fail(error, "this model's chat template takes no tools; leave `tools` out");
    if (format.tool_calls == LS_TOOL_CALLS_NONE)
        return ls_fail(error, "this model's tool calls are in no known format, so they cannot be "
                              "parsed; tokenize the chat and send its ids as a prompt to get the "
                              "raw text");
    return true;
}

/* Renders the request's messages and tools with the chat template, and tokenizes them as its only
 * prompt. It also sets the reasoning and tool-call format in which the reply is to be parsed. */
static bool read_chat(request_reader *reader, ls_fields *fields, request_purpose purpose,
                      parsed_request *parsed) {
    const ls_chat *chat = get_chat_template(reader, fields->error);
    if (!chat)
        return false;
    bool continues = ls_field_flag(fields, "continue_final_message", false);
    read_tool_constraint(fields, &parsed->constraint);
    const char *tools_json = parsed->constraint.tools_json;
    if (tools_json)
        parsed->tool_bytes = ls_estimate_json_memory(ls_span_of(tools_json)) + strlen(tools_json);
    bool add_generation_prompt = ls_field_flag(fields, "add_generation_prompt", !continues);
    json_t *variables = read_template_variables(fields);
    parsed->single_tool_call = !ls_field_flag(fields, "parallel_tool_calls", true);
    if (ls_field_flag(fields, "add_special_tokens", false))
        ls_fields_fail(fields, "add_special_tokens must be false: the chat template adds them");

    parsed->prompt_count = 1;
    parsed->prompts = ls_alloc(1, sizeof(parsed_prompt));
    ls_chat_request request = {.messages_json = to_json_text(ls_field(fields, "messages")),
                               .tools_json = tools_json,
                               .variables_json = to_json_text(variables),
                               .add_generation_prompt = add_generation_prompt,
                               .continue_final_message = continues};
    json_decref(variables);
    bool ok = !fields->failed && ls_chat_build_prompt(chat, &request, &parsed->prompts->tokens,
                                                      &parsed->reply_format, fields->error);
    free((void *)request.messages_json);
    free((void *)request.variables_json);
    if (ok && tools_json && purpose != FOR_TOKENIZE)
        return check_tool_support(chat, parsed->reply_format, fields->error);
    return ok;
}

/* Applies vLLM's `truncate_prompt_tokens`, which keeps the last tokens of each prompt. -1 keeps as
 * many as fit. */
static bool truncate_prompts(request_reader *reader, ls_fields *fields, parsed_request *parsed) {
    int kept = ls_field_int(fields, "truncate_prompt_tokens", INT_MAX, -1, INT_MAX);
    if (kept == 0)
        ls_fields_fail(fields, "truncate_prompt_tokens must be positive, or -1 for what fits");
    if (kept < 0)
        kept = max_prompt_tokens(reader, parsed->settings.max_tokens);
    bool ok = !fields->failed;
    for (int i = 0; ok && i < parsed->prompt_count; i++) {
        ls_tokens *tokens = &parsed->prompts[i].tokens;
        if (tokens->count <= (size_t)kept)
            continue;
        int32_t *ids = ls_copy(tokens->ids + tokens->count - kept, kept, sizeof *ids);
        free(tokens->ids);
        *tokens = (ls_tokens){.ids = ids, .count = kept, .capacity = kept};
        ok = echo_tokens(reader, parsed, &parsed->prompts[i], fields->error);
    }
    return ok;
}

bool read_prompts(request_reader *reader, ls_fields *fields, request_purpose purpose,
                  parsed_request *parsed) {
    bool ok = parsed->is_chat ? read_chat(reader, fields, purpose, parsed)
                              : read_completion(reader, fields, purpose, parsed);
    return ok && truncate_prompts(reader, fields, parsed);
}
