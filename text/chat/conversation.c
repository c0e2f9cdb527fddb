/* Builds a chat template's variables from a conversation, and renders the prompt.
 *
 * A template's "profile" is the parsed template with the shape of conversation that it needs. `run`
 * is the context of one rendering; ls_raise ends it with an error and does not return. LS_ABSENT
 * means no value at all, unlike Python's None and Jinja's Undefined. Text is "tainted" if it came
 * from the request, so that it may not become a control token. */
#include "base/fields.h"
#include "text/chat/history.h"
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
static void add_request_variables(ls_run *run, ls_table *variables, json_t *json) {
    if (ls_is_absent(json))
        return;
    if (!json_is_object(json))
        ls_raise(run, "`chat_template_kwargs` must be an object");
    const ls_table *given = ls_from_json(run, json, /*tainted=*/true).table;
    for (size_t i = 0; i < given->count; i++)
        if (ls_table_get(run, variables, given->keys[i]).kind != LS_ABSENT)
            ls_raise(run, "`chat_template_kwargs` may not set `%.*s`",
                     LS_EXCERPT(ls_bytes_of(given->keys[i])));
    ls_table_update(run, variables, given);
}

/* Returns the dictionary of the template's variables, as transformers passes them: the special
 * tokens, messages, tools and so on. `context` is a render_input. */
static ls_value make_variables(ls_run *run, const void *context) {
    const render_input *input = context;
    const ls_template_profile *profile = input->profile;
    const ls_conversation *conversation = input->conversation;
    if (conversation->continue_final_message && conversation->add_generation_prompt)
        ls_raise(run, "`continue_final_message` needs `add_generation_prompt` to be false");
    ls_value variables = ls_from_json(run, profile->special_tokens, /*tainted=*/false);
    ls_value suffix =
        ls_literal_string(conversation->continue_final_message ? continuation_tag : "");
    ls_table_set(run, variables.table, ls_literal_string("messages"),
                 ls_adapt_messages(run, profile, conversation->messages, suffix));
    ls_table_set(run, variables.table, ls_literal_string("tools"),
                 ls_adapt_tools(run, profile, conversation->tools));
    ls_table_set(run, variables.table, ls_literal_string("add_generation_prompt"),
                 ls_boolean(conversation->add_generation_prompt));
    add_request_variables(run, variables.table, conversation->variables);
    ls_place_tools(run, profile, variables);
    if (!json_object_get(conversation->variables, "documents"))
        ls_table_set(run, variables.table, ls_literal_string("documents"), ls_none());
    return variables;
}

/* Implements continue_final_message: truncates the prompt at the last untainted `continuation_tag`,
 * which was appended to the last message. If the tag has lost its trailing space, the template
 * trims messages, so the white space before the tag is removed too. */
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
                            ls_template_limits limits, ls_tainted_text *prompt, ls_error *error) {
    return ls_template_render(profile->template, limits, make_variables,
                              &(render_input){profile, conversation}, prompt, error) &&
           (!conversation->continue_final_message || cut_at_continuation_tag(prompt, error));
}
