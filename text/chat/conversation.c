/* Builds a chat template's variables from a conversation, and renders the prompt. */
#include "base/fields.h"
#include "text/chat/messages.h"
#include "text/jinja/text.h"

/* For continue_final_message, this tag is appended to the last message, and the rendered prompt is
 * cut where the tag appears. Its trailing space shows whether the template trims messages. */
static const char continuation_tag[] = "CONTINUE_FINAL_MESSAGE_TAG ";

typedef struct {
    const ls_template_profile *profile;
    const ls_conversation *conversation;
} render_input;

/* Adds `chat_template_kwargs`, which may not replace a variable that is already set. */
static void add_request_variables(ls_run *r, ls_table *variables, json_t *json) {
    if (ls_is_absent(json))
        return;
    if (!json_is_object(json))
        ls_raise(r, "`chat_template_kwargs` must be an object");
    const ls_table *given = ls_from_json(r, json, true).table;
    for (size_t i = 0; i < given->count; i++)
        if (ls_table_get(r, variables, given->keys[i]).kind != LS_ABSENT)
            ls_raise(r, "`chat_template_kwargs` may not set `%.*s`",
                     LS_EXCERPT(ls_bytes_of(given->keys[i])));
    ls_table_update(r, variables, given);
}

static ls_value make_variables(ls_run *r, const void *context) {
    const render_input *input = context;
    const ls_template_profile *profile = input->profile;
    const ls_conversation *conversation = input->conversation;
    if (conversation->continue_final_message && conversation->add_generation_prompt)
        ls_raise(r, "`continue_final_message` needs `add_generation_prompt` to be false");
    ls_value variables = ls_from_json(r, profile->special_tokens, false);
    ls_value suffix = ls_literal(conversation->continue_final_message ? continuation_tag : "");
    ls_table_set(r, variables.table, ls_literal("messages"),
                 ls_adapt_messages(r, profile, conversation->messages, suffix));
    ls_table_set(r, variables.table, ls_literal("tools"),
                 ls_adapt_tools(r, profile, conversation->tools));
    ls_table_set(r, variables.table, ls_literal("add_generation_prompt"),
                 ls_boolean(conversation->add_generation_prompt));
    add_request_variables(r, variables.table, conversation->variables);
    if (!json_object_get(conversation->variables, "documents"))
        ls_table_set(r, variables.table, ls_literal("documents"), ls_none());
    return variables;
}

/* Truncates the prompt at the last continuation tag that the client did not write itself. If the
 * template has trimmed the message, the white space before the tag is removed too. */
static bool cut_at_continuation_tag(ls_tainted_text *prompt, ls_error *error) {
    ls_span text = ls_contents(&prompt->text),
            tag = {continuation_tag, strlen(continuation_tag) - 1};
    for (size_t end = text.bytes; end-- > 0;) {
        ls_span rest = ls_slice(text, end, text.bytes);
        if (!ls_begins_with(rest, tag) || prompt->taint.text[end])
            continue;
        bool trimmed = !ls_begins_with(rest, ls_span_of(continuation_tag));
        size_t before = end;
        while (trimmed && before && ls_is_python_space(ls_previous_character(text, &before)))
            end = before;
        prompt->text.bytes = end;
        prompt->taint.bytes = end;
        return true;
    }
    return ls_fail(error,
                   "`continue_final_message`: the chat template leaves out the last message");
}

bool ls_render_conversation(const ls_template_profile *profile, const ls_conversation *conversation,
                            ls_bounds bounds, ls_tainted_text *prompt, ls_error *error) {
    return ls_template_render(profile->template, bounds, make_variables,
                              &(render_input){profile, conversation}, prompt, error) &&
           (!conversation->continue_final_message || cut_at_continuation_tag(prompt, error));
}
