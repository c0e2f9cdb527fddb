/* Validates the names that become parts of paths and URLs. Every name from the user, the server or
 * a shard index is checked here first, so that none can lead out of the cache. */
#ifndef LOCKSTEP_ENGINE_HUB_NAMES_H
#define LOCKSTEP_ENGINE_HUB_NAMES_H

#include <stdbool.h>

enum { LS_SHA1_DIGITS = 40, LS_SHA256_DIGITS = 64 };

typedef struct {
    char repository[200]; /* "owner/name" or "name" */
    char revision[200];   /* a branch, tag or commit */
} ls_hub_name;

/* Reads "owner/name@revision". The revision is "main" unless given. */
bool ls_parse_hub_name(const char *text, ls_hub_name *name);

/* Whether the text is a plain file name, with no folder. */
bool ls_is_file_name(const char *text);
/* Whether the text is a full git commit id, in lower-case hexadecimal. */
bool ls_is_commit(const char *text);
/* Whether the text is a git blob's SHA-1 or a large file's SHA-256, in hexadecimal. */
bool ls_is_etag(const char *text);

#endif
