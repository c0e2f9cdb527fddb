/* The public tokenizer and chat calls that only convert their arguments: from C strings and JSON
 * text to the buffers and Jansson values that the rest of text/ works with. */
#include <stdlib.h>

#include "base/fields.h"
#include "text/chat/chat.h"
#include "text/tokenizer/decoder.h"

/* Turns a buffer into a terminated string that the caller frees, and stores its length in `*bytes`
 * unless that is NULL. */
static char *to_c_string(ls_buffer buffer, size_t *bytes) {
    *ls_buffer_reserve(&buffer, 1) = '\0';
    if (bytes)
        *bytes = buffer.bytes;
    return buffer.text;
}

char *ls_tokenizer_text(const ls_tokenizer *tokenizer, const int32_t *ids, size_t count,
                        size_t *bytes, ls_error *error) {
    ls_buffer text = {0};
    if (!ls_tokenizer_detokenize(tokenizer, ids, count, &text, error))
        return NULL;
    return to_c_string(text, bytes);
}

char *ls_tokenizer_bytes(const ls_tokenizer *tokenizer, const int32_t *ids, size_t count,
                         bool skip_special, size_t *bytes) {
    ls_buffer raw = {0};
    for (size_t i = 0; i < count; i++) {
        if (skip_special)
            ls_tokenizer_decode_generated(tokenizer, ids[i], &raw);
        else
            ls_tokenizer_token_bytes(tokenizer, ids[i], &raw);
    }
    return to_c_string(raw, bytes);
}

/* Appends the conversation's prompt to `tokens`. On success it sets `format`, unless that is NULL,
 * to the reasoning and tool-call markup that the reply may have. */
static bool build_prompt(const ls_chat *chat, const ls_conversation *conversation,
                         ls_tokens *tokens, ls_reply_format *format, ls_error *error) {
    ls_buffer prompt = {0};
    bool ok = ls_chat_encode(chat, conversation, &prompt, tokens, error);
    if (ok && format)
        *format = ls_chat_reply_format(chat, conversation, ls_contents(&prompt));
    free(prompt.text);
    return ok;
}

bool ls_chat_prompt(const ls_chat *chat, const ls_message *messages, size_t count,
                    ls_tokens *tokens, ls_error *error) {
    ls_conversation conversation = {.messages = json_array(), .add_generation_prompt = true};
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++) {
        json_t *message =
            json_pack("{s:s, s:s}", "role", messages[i].role, "content", messages[i].content);
        if (json_array_append_new(conversation.messages, message) != 0)
            ok = ls_fail(error, "message %zu needs a role and a content in UTF-8", i);
    }
    ok = ok && build_prompt(chat, &conversation, tokens, NULL, error);
    json_decref(conversation.messages);
    return ok;
}

/* Parses the JSON text of the ls_chat_request field `name` into `*value`. A NULL text is not an
 * error, and leaves `*value` unchanged. */
static bool parse_optional_json(const char *name, const char *text, json_t **value,
                                ls_error *error) {
    if (!text)
        return true;
    json_error_t problem;
    *value = json_loads(text, JSON_DECODE_ANY | JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &problem);
    return *value || ls_fail(error, "%s is not valid JSON: %s (line %d, column %d)", name,
                             problem.text, problem.line, problem.column);
}

static size_t optional_text_bytes(const char *text) {
    return text ? strlen(text) : 0;
}

bool ls_chat_build_prompt(const ls_chat *chat, const ls_chat_request *request, ls_tokens *tokens,
                          ls_reply_format *format, ls_error *error) {
    ls_conversation conversation = {.json_bytes = optional_text_bytes(request->messages_json) +
                                                  optional_text_bytes(request->tools_json) +
                                                  optional_text_bytes(request->variables_json),
                                    .add_generation_prompt = request->add_generation_prompt,
                                    .continue_final_message = request->continue_final_message};
    bool ok = parse_optional_json("messages_json", request->messages_json, &conversation.messages,
                                  error) &&
              parse_optional_json("tools_json", request->tools_json, &conversation.tools, error) &&
              parse_optional_json("variables_json", request->variables_json,
                                  &conversation.variables, error) &&
              build_prompt(chat, &conversation, tokens, format, error);
    json_decref(conversation.messages);
    json_decref(conversation.tools);
    json_decref(conversation.variables);
    return ok;
}

bool ls_chat_mentions(const ls_chat *chat, bool with_tools, const char *name) {
    ls_span source = ls_chat_source(chat, with_tools);
    return memmem(source.text, source.bytes, name, strlen(name)) != NULL;
}
