#include "text/chat/chat.h"

#include "text/chat/dialect.h"
#include "text/chat/files.h"
#include "text/tokenizer/fields.h"
#include "text/tokenizer/guard.h"

struct ls_chat {
    const ls_tokenizer *tokenizer;
    ls_chat_files files;
    ls_dialect plain, tool_use; /* the second may have no template */
    ls_error tool_use_problem;  /* why, if the folder has one */
    bool *controls;
};

/* Appends to `markup` all that the template is seen to write. */
static bool load_dialect(const ls_chat *chat, ls_dialect *dialect, const json_t *source,
                         ls_buffer *markup, ls_error *error) {
    dialect->special_tokens = chat->files.special_tokens;
    dialect->template = ls_template_parse(ls_string_span(source), error);
    if (!dialect->template)
        return false;
    ls_append(markup, ls_template_literals(dialect->template));
    ls_learn_dialect(dialect, markup);
    return true;
}

static bool load(ls_chat *chat, const char *folder, ls_buffer *markup, ls_error *error) {
    if (!ls_chat_files_read(&chat->files, folder, error))
        return false;
    const json_t *plain = json_object_get(chat->files.templates, "default");
    const json_t *tool_use = json_object_get(chat->files.templates, "tool_use");
    if (!json_string_length(plain))
        return ls_fail(
            error, "this model has no chat template, so send a plain prompt instead of messages");
    if (!load_dialect(chat, &chat->plain, plain, markup, error))
        return false;
    if (tool_use)
        load_dialect(chat, &chat->tool_use, tool_use, markup, &chat->tool_use_problem);
    const char *name;
    json_t *token;
    json_object_foreach (chat->files.special_tokens, name, token)
        ls_append(markup, ls_string_span(token));
    chat->controls = ls_tokenizer_find_controls(chat->tokenizer, ls_contents(markup));
    return true;
}

bool ls_chat_exists(const char *folder) {
    ls_chat_files files;
    bool exists = !ls_chat_files_read(&files, folder, &(ls_error){0}) ||
                  json_string_length(json_object_get(files.templates, "default")) > 0;
    ls_chat_files_free(&files);
    return exists;
}

ls_chat *ls_chat_load(const char *folder, const ls_tokenizer *tokenizer, ls_error *error) {
    ls_chat *chat = ls_alloc(1, sizeof *chat);
    chat->tokenizer = tokenizer;
    ls_buffer markup = {0};
    bool ok = load(chat, folder, &markup, error);
    free(markup.text);
    if (ok)
        return chat;
    ls_chat_destroy(chat);
    return NULL;
}

void ls_chat_destroy(ls_chat *chat) {
    if (!chat)
        return;
    ls_template_destroy(chat->plain.template);
    ls_template_destroy(chat->tool_use.template);
    ls_chat_files_free(&chat->files);
    free(chat->controls);
    free(chat);
}

static const ls_dialect *dialect_for(const ls_chat *chat, bool with_tools) {
    return with_tools && chat->tool_use.template ? &chat->tool_use : &chat->plain;
}

ls_span ls_chat_source(const ls_chat *chat, bool with_tools) {
    return ls_template_source(dialect_for(chat, with_tools)->template);
}

bool ls_chat_encode(const ls_chat *chat, const ls_conversation *conversation, ls_buffer *text,
                    ls_tokens *tokens, ls_error *error) {
    bool with_tools = json_array_size(conversation->tools);
    if (with_tools && *chat->tool_use_problem.message)
        return ls_fail(error, "%s", chat->tool_use_problem.message);
    ls_marked prompt = {0};
    bool ok = ls_render_conversation(dialect_for(chat, with_tools), conversation,
                                     ls_template_bounds, &prompt, error) &&
              ls_tokenizer_encode_guarded(chat->tokenizer, &prompt, chat->controls, tokens, error);
    if (ok)
        ls_append(text, ls_contents(&prompt.text));
    ls_marked_free(&prompt);
    return ok;
}
