/* The tokenizer, and prompts for simple chats. lockstep/chat.h adds chats with tools and reasoning.
 *
 * None of these calls needs a group or an engine. A tokenizer and a chat are constant once loaded,
 * so threads may share them. */
#ifndef LOCKSTEP_TEXT_H
#define LOCKSTEP_TEXT_H

#include <stddef.h>
#include <stdint.h>

#include "lockstep/error.h"

LS_BEGIN_PUBLIC

typedef struct ls_tokenizer ls_tokenizer;
/* A checkpoint's chat template, ready to turn conversations into prompts. */
typedef struct ls_chat ls_chat;

/* A growing list of token ids. Start with a zeroed one, and free() its `ids` in the end. A call
 * that fails to append to it leaves its contents as they were. */
typedef struct {
    int32_t *ids;
    size_t count, capacity;
} ls_tokens;

/* One message of a chat. Both strings are UTF-8; usual roles are "system", "user", "assistant". */
typedef struct {
    const char *role, *content;
} ls_message;

/* Loads the tokenizer.json, or else the tiktoken.model, in a model's folder, such as the `folder`
 * of an engine's summary, with the added tokens of tokenizer_config.json, special_tokens_map.json
 * and added_tokens.json. Returns a tokenizer that the caller destroys, or NULL. */
ls_tokenizer *ls_tokenizer_open(const char *folder, ls_error *error);
/* Frees a tokenizer. Accepts NULL. */
void ls_tokenizer_destroy(ls_tokenizer *tokenizer);

/* Tokenizes UTF-8 text and appends its ids to `tokens`, together with the special tokens (such as
 * BOS) that the tokenizer's post-processor puts around a text. Added tokens that are spelled out in
 * the text, special ones too, get their own ids. */
bool ls_tokenizer_encode(const ls_tokenizer *tokenizer, const char *text, size_t bytes,
                         ls_tokens *tokens, ls_error *error);
/* Works as ls_tokenizer_encode does, but adds no BOS or other post-processor tokens. This is
 * add_special_tokens=False in transformers. */
bool ls_tokenizer_encode_no_special(const ls_tokenizer *tokenizer, const char *text, size_t bytes,
                                    ls_tokens *tokens, ls_error *error);

/* Detokenizes the ids of a whole text, special tokens included. Returns a terminated UTF-8 string
 * that the caller frees, or NULL if the tokenizer lacks one of the ids. The text may itself hold
 * NUL, so its length is stored in `bytes`, unless that is NULL. */
char *ls_tokenizer_text(const ls_tokenizer *tokenizer, const int32_t *ids, size_t count,
                        size_t *bytes, ls_error *error);
/* Returns the raw bytes that tokens stand for in the middle of a text, as logprobs report them: a
 * leading space is kept, and the bytes need not be whole UTF-8 characters. An id that the tokenizer
 * lacks has no bytes. With `skip_special`, special tokens have none either, as in generated text;
 * the tags around reasoning and tool calls are kept even then.
 *
 * The call cannot fail. The caller frees the result, which is terminated but may itself hold NUL,
 * so its length is stored in `bytes`, unless that is NULL. */
char *ls_tokenizer_bytes(const ls_tokenizer *tokenizer, const int32_t *ids, size_t count,
                         bool skip_special, size_t *bytes);

/* Loads the folder's chat_template.jinja, or else the template in its tokenizer_config.json,
 * chat_template.json or processor_config.json. Returns a chat that the caller destroys, or NULL.
 * The tokenizer must outlive the chat. */
ls_chat *ls_chat_load(const char *folder, const ls_tokenizer *tokenizer, ls_error *error);
/* Frees a chat. Accepts NULL. */
void ls_chat_destroy(ls_chat *chat);

/* Applies the chat template to the messages, and appends to `tokens` the prompt that asks for the
 * assistant's next message. A control token that is spelled out in a message is encoded as
 * ordinary text, so that a user cannot forge a turn. */
bool ls_chat_prompt(const ls_chat *chat, const ls_message *messages, size_t count,
                    ls_tokens *tokens, ls_error *error);

LS_END_PUBLIC

#endif
