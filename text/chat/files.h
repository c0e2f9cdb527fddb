/* Reads a checkpoint's chat templates and special tokens from the files that transformers uses. */
#ifndef LOCKSTEP_TEXT_CHAT_FILES_H
#define LOCKSTEP_TEXT_CHAT_FILES_H

#include <jansson.h>

#include "lockstep/error.h"

/* Both members are JSON objects whose values are strings. */
typedef struct {
    json_t *templates;      /* by name: "default", "tool_use" */
    json_t *special_tokens; /* by variable: "bos_token" and the like */
} ls_chat_files;

/* Unless `template_path` is NULL, that file is the only template. The caller frees `files`, also
 * after a failure. */
bool ls_chat_files_read(ls_chat_files *files, const char *folder, const char *template_path,
                        ls_error *error);
void ls_chat_files_free(ls_chat_files *files);

#endif
