/* From an OpenAI conversation to a prompt, by way of the checkpoint's own Jinja template. A loaded
 * chat is constant, so threads may share it. */
#ifndef LOCKSTEP_TEXT_CHAT_CHAT_H
#define LOCKSTEP_TEXT_CHAT_CHAT_H

#include <jansson.h>

#include "text/span.h"
#include "text/tokenizer/tokenizer.h"

/* Straight from a request: encoding checks them all, and changes none. */
typedef struct {
    json_t *messages;
    json_t *tools, *variables; /* or NULL */
    bool add_generation_prompt, continue_final_message;
} ls_conversation;

/* False only if the folder's files can be read, and hold no template. */
bool ls_chat_exists(const char *folder);

/* The text of the template that a conversation with or without tools gets. */
ls_span ls_chat_source(const ls_chat *chat, bool with_tools);

/* Appends the prompt to `text` and its ids to `tokens`. Only the template can write a control
 * token: one that is typed in the conversation stays text. */
bool ls_chat_encode(const ls_chat *chat, const ls_conversation *conversation, ls_buffer *text,
                    ls_tokens *tokens, ls_error *error);

#endif
