/* From text to token ids and back. None of this needs a group or an engine. A tokenizer and a chat
 * are constant once loaded, so threads may share them. */
#ifndef LOCKSTEP_TEXT_H
#define LOCKSTEP_TEXT_H

#include <stddef.h>
#include <stdint.h>

#include "lockstep/error.h"

LS_BEGIN_PUBLIC

typedef struct ls_tokenizer ls_tokenizer;
typedef struct ls_chat ls_chat;

/* A growing list; start from zeros and free `ids`. */
typedef struct {
    int32_t *ids;
    size_t count, capacity;
} ls_tokens;

typedef struct {
    const char *role, *content;
} ls_message;

/* Reads the tokenizer.json in a model's folder, which an engine's summary names. */
ls_tokenizer *ls_tokenizer_open(const char *folder, ls_error *error);
/* Accepts NULL. */
void ls_tokenizer_destroy(ls_tokenizer *tokenizer);

/* Appends the ids of UTF-8 text, with the post-processor's (BOS) around them. Added tokens that
 * stand in the text are recognised. */
bool ls_tokenizer_encode(const ls_tokenizer *tokenizer, const char *text, size_t bytes,
                         ls_tokens *tokens, ls_error *error);
/* Returns the ids' text, special tokens included, as a UTF-8 string to free. The text may itself
 * hold NUL, so `bytes` gets its length, unless that is NULL. */
char *ls_tokenizer_text(const ls_tokenizer *tokenizer, const int32_t *ids, size_t count,
                        size_t *bytes, ls_error *error);

/* Takes the folder's chat_template.jinja, else the template in its tokenizer_config.json. The
 * tokenizer outlives the chat. */
ls_chat *ls_chat_load(const char *folder, const ls_tokenizer *tokenizer, ls_error *error);
/* Accepts NULL. */
void ls_chat_destroy(ls_chat *chat);

/* Appends the ids that ask for the assistant's next message. A control token that is typed in a
 * message stays text. */
bool ls_chat_prompt(const ls_chat *chat, const ls_message *messages, size_t count,
                    ls_tokens *tokens, ls_error *error);

LS_END_PUBLIC

#endif
