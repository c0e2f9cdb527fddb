/* Turns an OpenAI conversation into a prompt with the checkpoint's own Jinja chat template. These
 * are the Jansson-based calls behind lockstep/chat.h. A loaded chat is constant, so threads may
 * share it. */
#ifndef LOCKSTEP_TEXT_CHAT_CHAT_H
#define LOCKSTEP_TEXT_CHAT_CHAT_H

#include <jansson.h>

#include "base/span.h"
#include "lockstep/chat.h"
#include "text/tokenizer/tokenizer.h"

/* An ls_chat_request with its JSON parsed. The values may come unchecked from a client: encoding
 * validates them, and does not modify them. */
typedef struct {
    json_t *messages;
    json_t *tools, *variables; /* each may be NULL */
    size_t json_bytes;         /* the size of those three as JSON text */
    bool add_generation_prompt, continue_final_message;
} ls_conversation;

/* Returns the longest prompt that a template may make of a conversation of this size as JSON.
 * Without that limit, a few kilobytes of deeply nested JSON could be indented to many megabytes. */
size_t ls_chat_max_prompt_bytes(size_t json_bytes);

/* Returns the source of the template that is used for conversations with, or without, tools. */
ls_span ls_chat_source(const ls_chat *chat, bool with_tools);

/* Returns the format of the reply to a conversation that has been encoded as `prompt`. */
ls_reply_format ls_chat_reply_format(const ls_chat *chat, const ls_conversation *conversation,
                                     ls_span prompt);

/* Appends the prompt to `text` and its ids to `tokens`. Only the template can write a control
 * token: one that is spelled out in the conversation is encoded as ordinary text. */
bool ls_chat_encode(const ls_chat *chat, const ls_conversation *conversation, ls_buffer *text,
                    ls_tokens *tokens, ls_error *error);

#endif
