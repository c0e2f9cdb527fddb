/* Templates disagree on the shape of a conversation with tool calls. A dialect is a template with
 * the shape that it understands. */
#ifndef LOCKSTEP_TEXT_CHAT_DIALECT_H
#define LOCKSTEP_TEXT_CHAT_DIALECT_H

#include "text/chat/chat.h"
#include "text/jinja/template.h"

typedef enum {
    LS_ARGUMENTS_AS_GIVEN,
    LS_ARGUMENTS_AS_OBJECT,
    LS_ARGUMENTS_AS_TEXT
} ls_arguments_form;

/* The content of a message that has calls and no text. */
typedef enum { LS_CONTENT_LEFT_OUT, LS_CONTENT_EMPTY, LS_CONTENT_NONE } ls_no_content_form;

/* With all settings zero, a conversation reaches the template as transformers would pass it. */
typedef struct {
    ls_template *template;
    json_t *special_tokens;
    ls_arguments_form arguments;
    ls_no_content_form no_content;
    bool lacks_developer, lacks_calls;
    bool short_ids;          /* of calls: nine letters and digits */
    bool text_apart;         /* a message has text or calls, not both */
    bool single_calls;       /* a message has one call, and its result comes next */
    bool needs_descriptions; /* of tools */
} ls_dialect;

/* dialect.c. Finds the settings by rendering samples, which it appends to `samples`. */
void ls_learn_dialect(ls_dialect *dialect, ls_buffer *samples);

/* conversation.c. Checks the conversation, and replaces the contents of `prompt`. */
bool ls_render_conversation(const ls_dialect *dialect, const ls_conversation *conversation,
                            ls_bounds bounds, ls_marked *prompt, ls_error *error);

#endif
