/* Loads a checkpoint's chat templates, and encodes conversations with them.
 *
 * A template's "profile" is the parsed template with the shape of conversation that it needs. It is
 * found by "probing": rendering small test conversations. `markup` collects the text that the
 * templates themselves write; the tokenizer's control tokens, such as <|im_end|>, are looked for in
 * it. Text is "tainted" if it came from the request, so that it may not become a control token. */
#include "text/chat/chat.h"

#include "base/fields.h"
#include "base/numbers.h"
#include "text/chat/files.h"
#include "text/chat/profile.h"
#include "text/chat/recognition.h"
#include "text/output/grammar.h"
#include "text/output/tools.h"
#include "text/tokenizer/guard.h"

/* A prompt may be this multiple of its conversation's size, plus the extra bytes. */
enum { PROMPT_MULTIPLE = 8, PROMPT_EXTRA_BYTES = 256 << 10 };

struct ls_chat {
    const ls_tokenizer *tokenizer;
    ls_chat_files files;
    ls_template_profile default_template;
    /* The template for conversations with tools. Its `template` is NULL if the checkpoint has none,
     * or if it failed to parse; such conversations are then refused with `tool_use_error`. */
    ls_template_profile tool_use_template;
    ls_error tool_use_error;
    bool *is_control_token; /* [token id] */
};

/* Parses and probes one template into `profile`. Appends its literal text and its probe renderings
 * to `markup`. */
static bool load_template(const ls_chat *chat, ls_template_profile *profile, const json_t *source,
                          ls_buffer *markup, ls_error *error) {
    profile->special_tokens = chat->files.special_tokens;
    profile->template = ls_template_parse(ls_string_span(source), error);
    if (!profile->template)
        return false;
    ls_append(markup, ls_template_literals(profile->template));
    ls_probe_template(profile, markup);
    return true;
}

/* Loads the default template and any tool-use template, and finds the control tokens. A
 * broken tool-use template does not fail the load: its error is kept for conversations that have
 * tools. */
static bool load_templates(ls_chat *chat, ls_buffer *markup, ls_error *error) {
    const json_t *default_source = json_object_get(chat->files.templates, "default");
    const json_t *tool_use_source = json_object_get(chat->files.templates, "tool_use");
    if (!json_string_length(default_source))
        return ls_fail(
            error, "this model has no chat template, so send a plain prompt instead of messages");
    if (!load_template(chat, &chat->default_template, default_source, markup, error))
        return false;
    if (tool_use_source)
        load_template(chat, &chat->tool_use_template, tool_use_source, markup,
                      &chat->tool_use_error);
    const char *name;
    json_t *token;
    json_object_foreach (chat->files.special_tokens, name, token)
        ls_append(markup, ls_string_span(token));
    chat->is_control_token = ls_tokenizer_find_controls(chat->tokenizer, ls_contents(markup));
    return true;
}

bool ls_chat_exists(const char *folder) {
    ls_chat_files files;
    bool exists = !ls_chat_files_read(&files, folder, NULL, &(ls_error){0}) ||
                  json_string_length(json_object_get(files.templates, "default")) > 0;
    ls_chat_files_free(&files);
    return exists;
}

ls_chat *ls_chat_load_template(const char *folder, const char *template_path,
                               const ls_tokenizer *tokenizer, ls_error *error) {
    ls_chat *chat = ls_alloc(1, sizeof *chat);
    chat->tokenizer = tokenizer;
    ls_buffer markup = {0};
    bool ok = ls_chat_files_read(&chat->files, folder, template_path, error);
    if (ok && !load_templates(chat, &markup, error))
        ok = template_path && ls_fail_in(template_path, error);
    free(markup.text);
    if (ok)
        return chat;
    ls_chat_destroy(chat);
    return NULL;
}

ls_chat *ls_chat_load(const char *folder, const ls_tokenizer *tokenizer, ls_error *error) {
    return ls_chat_load_template(folder, NULL, tokenizer, error);
}

void ls_chat_destroy(ls_chat *chat) {
    if (!chat)
        return;
    ls_template_destroy(chat->default_template.template);
    ls_template_destroy(chat->tool_use_template.template);
    ls_chat_files_free(&chat->files);
    free(chat->is_control_token);
    free(chat);
}

static const ls_template_profile *template_for(const ls_chat *chat, bool with_tools) {
    return with_tools && chat->tool_use_template.template ? &chat->tool_use_template
                                                          : &chat->default_template;
}

ls_span ls_chat_source(const ls_chat *chat, bool with_tools) {
    return ls_template_source(template_for(chat, with_tools)->template);
}

bool ls_chat_takes_tools(const ls_chat *chat) {
    return template_for(chat, /*with_tools=*/true)->tools_place != LS_TOOLS_IN_VARIABLE ||
           ls_chat_mentions(chat, /*with_tools=*/true, "tools");
}

const char *ls_chat_bos_token(const ls_chat *chat) {
    if (!ls_chat_mentions(chat, /*with_tools=*/false, "bos_token"))
        return NULL;
    return json_string_value(json_object_get(chat->files.special_tokens, "bos_token"));
}

ls_reply_format ls_chat_reply_format(const ls_chat *chat, const ls_conversation *conversation,
                                     ls_span prompt) {
    bool with_tools = json_array_size(conversation->tools) > 0;
    ls_reply_format format = ls_reply_format_after(template_for(chat, with_tools)->format, prompt,
                                                   conversation->continue_final_message);
    if (with_tools)
        ls_set_reply_tools(&format, conversation->tools);
    else
        format.tool_calls = LS_TOOL_CALLS_NONE;
    return format;
}

bool ls_reply_grammar(const ls_chat *chat, const ls_reply_format *format,
                      const ls_reply_constraint *constraint, ls_grammar **grammar,
                      ls_error *error) {
    return ls_build_reply_grammar(chat->tokenizer, format, constraint, grammar, error);
}

size_t ls_chat_max_prompt_bytes(size_t json_bytes) {
    return LS_MIN(PROMPT_MULTIPLE * json_bytes + PROMPT_EXTRA_BYTES,
                  ls_default_template_limits.text_bytes);
}

bool ls_chat_encode(const ls_chat *chat, const ls_conversation *conversation, ls_buffer *text,
                    ls_tokens *tokens, ls_error *error) {
    bool with_tools = json_array_size(conversation->tools);
    if (with_tools && *chat->tool_use_error.message)
        return ls_fail(error, "%s", chat->tool_use_error.message);
    ls_template_limits limits = ls_default_template_limits;
    limits.text_bytes = ls_chat_max_prompt_bytes(conversation->json_bytes);
    ls_tainted_text prompt = {0};
    bool ok = ls_render_conversation(template_for(chat, with_tools), conversation, limits, &prompt,
                                     error) &&
              ls_tokenizer_encode_guarded(chat->tokenizer, &prompt, chat->is_control_token, tokens,
                                          error);
    if (ok)
        ls_append(text, ls_contents(&prompt.text));
    ls_tainted_text_free(&prompt);
    return ok;
}
