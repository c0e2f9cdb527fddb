/* A conversation as the variables of a template, and as the prompt that comes of them. */
#include "text/chat/messages.h"
#include "text/jinja/text.h"
#include "text/tokenizer/fields.h"

/* The prompt of a message that is to be continued ends where this comes out. Its last space shows
 * whether the template trims the message. */
static const char cut_here[] = "CONTINUE_FINAL_MESSAGE_TAG ";

typedef struct {
    const ls_dialect *dialect;
    const ls_conversation *conversation;
} request;

static void add_own_variables(ls_run *r, ls_table *variables, json_t *json) {
    if (ls_is_absent(json))
        return;
    if (!json_is_object(json))
        ls_raise(r, "`chat_template_kwargs` must be an object");
    const ls_table *own = ls_from_json(r, json, true).table;
    for (size_t i = 0; i < own->count; i++)
        if (ls_table_get(r, variables, own->keys[i]).kind != LS_ABSENT)
            ls_raise(r, "`chat_template_kwargs` may not set `%.*s`",
                     LS_SHOWN(ls_bytes_of(own->keys[i])));
    ls_table_update(r, variables, own);
}

static ls_value make_variables(ls_run *r, const void *context) {
    const ls_dialect *dialect = ((const request *)context)->dialect;
    const ls_conversation *c = ((const request *)context)->conversation;
    if (c->continue_final_message && c->add_generation_prompt)
        ls_raise(r, "`continue_final_message` needs `add_generation_prompt` to be false");
    ls_value variables = ls_from_json(r, dialect->special_tokens, false);
    ls_value ending = ls_literal(c->continue_final_message ? cut_here : "");
    ls_table_set(r, variables.table, ls_literal("messages"),
                 ls_adapt_messages(r, dialect, c->messages, ending));
    ls_table_set(r, variables.table, ls_literal("tools"), ls_adapt_tools(r, dialect, c->tools));
    ls_table_set(r, variables.table, ls_literal("add_generation_prompt"),
                 ls_boolean(c->add_generation_prompt));
    add_own_variables(r, variables.table, c->variables);
    if (!json_object_get(c->variables, "documents"))
        ls_table_set(r, variables.table, ls_literal("documents"), ls_none());
    return variables;
}

static bool cut_for_continuing(ls_marked *prompt, ls_error *error) {
    ls_span text = ls_contents(&prompt->text), tag = {cut_here, strlen(cut_here) - 1};
    for (size_t end = text.bytes; end-- > 0;) {
        ls_span rest = ls_slice(text, end, text.bytes);
        if (!ls_begins_with(rest, tag) || prompt->marks.text[end])
            continue;
        bool trimmed = !ls_begins_with(rest, ls_span_of(cut_here));
        for (size_t before = end;
             trimmed && before && ls_is_blank(ls_previous_character(text, &before));)
            end = before;
        prompt->text.bytes = prompt->marks.bytes = end;
        return true;
    }
    return ls_fail(error,
                   "`continue_final_message`: the chat template leaves out the last message");
}

bool ls_render_conversation(const ls_dialect *dialect, const ls_conversation *conversation,
                            ls_bounds bounds, ls_marked *prompt, ls_error *error) {
    return ls_template_render(dialect->template, bounds, make_variables,
                              &(request){dialect, conversation}, prompt, error) &&
           (!conversation->continue_final_message || cut_for_continuing(prompt, error));
}
