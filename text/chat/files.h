/* What a checkpoint's folder says about chats, read as transformers reads it. */
#ifndef LOCKSTEP_TEXT_CHAT_FILES_H
#define LOCKSTEP_TEXT_CHAT_FILES_H

#include <jansson.h>

#include "lockstep/error.h"

/* Both are objects of strings. */
typedef struct {
    json_t *templates;      /* by name: "default", "tool_use" */
    json_t *special_tokens; /* by variable: "bos_token" and the like */
} ls_chat_files;

/* Free them also after a failure. */
bool ls_chat_files_read(ls_chat_files *files, const char *folder, ls_error *error);
void ls_chat_files_free(ls_chat_files *files);

#endif
