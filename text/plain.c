/* The forms of the tokenizer and the chat that the library's users call: folders and C strings. */
#include <stdlib.h>

#include "base/fields.h"
#include "text/chat/chat.h"

ls_tokenizer *ls_tokenizer_open(const char *folder, ls_error *error) {
    char *path = ls_format("%s/tokenizer.json", folder);
    ls_tokenizer *tokenizer = NULL;
    if (ls_file_exists(folder, "tokenizer.json"))
        tokenizer = ls_tokenizer_load(path, error);
    else
        ls_error_set(error, "text needs %s, which does not exist; give token ids", path);
    free(path);
    return tokenizer;
}

char *ls_tokenizer_text(const ls_tokenizer *tokenizer, const int32_t *ids, size_t count,
                        size_t *bytes, ls_error *error) {
    ls_buffer text = {0};
    if (!ls_tokenizer_detokenize(tokenizer, ids, count, &text, error))
        return NULL;
    *ls_room(&text, 1) = '\0';
    if (bytes)
        *bytes = text.bytes;
    return text.text;
}

bool ls_chat_prompt(const ls_chat *chat, const ls_message *messages, size_t count,
                    ls_tokens *tokens, ls_error *error) {
    ls_conversation conversation = {.messages = json_array(), .add_generation_prompt = true};
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++) {
        json_t *message =
            json_pack("{ssss}", "role", messages[i].role, "content", messages[i].content);
        ok = json_array_append_new(conversation.messages, message) == 0 ||
             ls_fail(error, "message %zu needs a role and a content in UTF-8", i);
    }
    ls_buffer text = {0};
    ok = ok && ls_chat_encode(chat, &conversation, &text, tokens, error);
    free(text.text);
    json_decref(conversation.messages);
    return ok;
}
