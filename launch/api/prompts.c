#include "launch/api/prompts.h"

#include <stdlib.h>

#include "text/unicode.h"

enum { MAX_SEQUENCES = 1024 }; /* of a body with several prompts */

static bool read_prompt(request_reader *reader, ls_fields *fields, json_t *prompt,
                        const parsed_request *parsed, parsed_prompt *result) {
    if (json_is_string(prompt)) {
        ls_span text = {json_string_value(prompt), json_string_length(prompt)};
        bool framed = ls_field_flag(fields, "add_special_tokens", true);
        if (parsed->echo)
            ls_append(&result->echo, text);
        return !fields->failed && need_tokenizer(reader, fields->error) &&
               (framed ? ls_tokenizer_encode : ls_tokenizer_encode_bare)(
                   reader->tokenizer, text.text, text.bytes, &result->tokens, fields->error);
    }
    if (!json_is_array(prompt))
        ls_fields_reject(fields, "prompt", prompt, "text or a list of token ids");
    int count = 0;
    result->tokens.ids = ls_read_tokens(fields, "prompt", prompt, &count);
    result->tokens.count = count;
    if (fields->failed || !parsed->echo || !parsed->wants_text)
        return !fields->failed;
    if (!need_tokenizer(reader, fields->error))
        return false;
    ls_buffer bytes = {0};
    for (int i = 0; i < count; i++)
        ls_tokenizer_spell(reader->tokenizer, result->tokens.ids[i], &bytes);
    ls_append_valid(&result->echo, ls_contents(&bytes));
    free(bytes.text);
    return true;
}

static bool read_completion(request_reader *reader, ls_fields *fields, request_purpose purpose,
                            parsed_request *parsed) {
    json_t *prompt = ls_field(fields, "prompt"), *first = json_array_get(prompt, 0);
    bool several = json_is_string(first) || json_is_array(first);
    size_t count = several ? json_array_size(prompt) : 1;
    if (several && purpose != FOR_COMPLETION)
        ls_fields_reject(fields, "prompt", prompt, "one text or one list of token ids");
    if (count > 1 && count * parsed->settings.choices > MAX_SEQUENCES)
        ls_fields_fail(fields, "%zu prompts with n %d are more than %d sequences", count,
                       parsed->settings.choices, MAX_SEQUENCES);
    if (fields->failed)
        return false;
    parsed->prompts = ls_alloc(parsed->prompt_count = (int)count, sizeof(parsed_prompt));
    for (size_t i = 0; i < count; i++)
        if (!read_prompt(reader, fields, several ? json_array_get(prompt, i) : prompt, parsed,
                         &parsed->prompts[i]))
            return false;
    return true;
}

static bool mentions(ls_span source, const char *name) {
    return memmem(source.text, source.bytes, name, strlen(name));
}

/* NULL if the model is not to call any. */
static json_t *read_tools(ls_fields *fields) {
    json_t *tools = ls_field(fields, "tools"), *choice = ls_field(fields, "tool_choice");
    const char *word = json_is_string(choice) ? json_string_value(choice) : choice ? "" : "auto";
    if (strcmp(word, "auto") != 0 && strcmp(word, "none") != 0)
        ls_fields_reject(fields, "tool_choice", choice, "\"auto\" or \"none\"");
    if (tools && !json_is_array(tools))
        ls_fields_reject(fields, "tools", tools, "a list");
    return json_array_size(tools) > 0 && strcmp(word, "auto") == 0 ? tools : NULL;
}

/* A new object. */
static json_t *read_variables(ls_fields *fields, ls_span source) {
    json_t *given = ls_field(fields, "chat_template_kwargs"), *variables = json_object();
    if (given && json_object_update(variables, given) != 0)
        ls_fields_reject(fields, "chat_template_kwargs", given, "an object");
    if (!ls_field_text(fields, "reasoning_effort", NULL))
        return variables;
    if (!mentions(source, "reasoning_effort"))
        ls_fields_fail(fields, "this model's chat template has no use for reasoning_effort");
    json_object_set(variables, "reasoning_effort", ls_field(fields, "reasoning_effort"));
    return variables;
}

/* Tools that the model never sees, or calls that nobody reads, would be dropped in silence. */
static bool check_tools(ls_span source, ls_call_form calls, ls_error *error) {
    if (!mentions(source, "tools"))
        return ls_fail(error, "this model's chat template takes no tools");
    return calls != LS_NO_CALLS ||
           ls_fail(error, "this model's tool calls have neither the Hermes nor the Llama 3 form; "
                          "tokenize the chat and send its ids as a prompt");
}

static bool read_chat(request_reader *reader, ls_fields *fields, request_purpose purpose,
                      parsed_request *parsed) {
    if (!need_chat(reader, fields->error))
        return false;
    bool continues = ls_field_flag(fields, "continue_final_message", false);
    ls_conversation conversation = {.messages = ls_field(fields, "messages"),
                                    .tools = read_tools(fields),
                                    .add_generation_prompt =
                                        ls_field_flag(fields, "add_generation_prompt", !continues),
                                    .continue_final_message = continues};
    ls_span source = ls_chat_source(reader->chat, conversation.tools);
    conversation.variables = read_variables(fields, source);
    parsed->one_call = !ls_field_flag(fields, "parallel_tool_calls", true);
    if (ls_field_flag(fields, "add_special_tokens", false))
        ls_fields_fail(fields, "add_special_tokens must be false: the chat template adds them");

    ls_buffer text = {0};
    parsed->prompts = ls_alloc(parsed->prompt_count = 1, sizeof(parsed_prompt));
    bool ok = !fields->failed && ls_chat_encode(reader->chat, &conversation, &text,
                                                &parsed->prompts->tokens, fields->error);
    parsed->reply_form = ls_reply_form_of(source, ls_contents(&text));
    free(text.text);
    json_decref(conversation.variables);
    if (!conversation.tools)
        parsed->reply_form.calls = LS_NO_CALLS;
    return ok && (!conversation.tools || purpose == FOR_TOKENS ||
                  check_tools(source, parsed->reply_form.calls, fields->error));
}

bool read_prompts(request_reader *reader, ls_fields *fields, request_purpose purpose,
                  parsed_request *parsed) {
    return (parsed->is_chat ? read_chat : read_completion)(reader, fields, purpose, parsed);
}
