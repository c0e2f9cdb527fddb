/* One repository on the hub, over HTTP. Requests are retried after transient failures. */
#ifndef LOCKSTEP_ENGINE_HUB_REMOTE_H
#define LOCKSTEP_ENGINE_HUB_REMOTE_H

#include <jansson.h>
#include <stddef.h>
#include <stdint.h>

#include "engine/hub/names.h"
#include "engine/hub/settings.h"
#include "lockstep/error.h"
#include "lockstep/progress.h"

typedef struct ls_remote ls_remote;

/* The settings and the repository's name must outlive the result. `progress` gets a notice
 * whenever the hub makes a request wait. */
ls_remote *ls_remote_create(const ls_hub_settings *settings, const char *repository,
                            ls_progress progress, ls_error *error);
void ls_remote_destroy(ls_remote *remote);

/* Whether the last failure lay with the network or the server, not with what was asked for. */
bool ls_remote_is_down(const ls_remote *remote);

/* Finds the commit that a revision stands for, from the headers of a request for `likely_file`. The
 * file need not exist. A `quick` request has a few seconds in all and is not retried, for a caller
 * that can do without the answer. */
bool ls_remote_resolve(ls_remote *remote, const char *revision, const char *likely_file, bool quick,
                       char commit[LS_SHA1_DIGITS + 1], ls_error *error);

/* Returns a new JSON array with the paths of all the commit's files. It is empty if the hub gives
 * no list; some mirrors serve only the files themselves. The paths have not been validated. */
json_t *ls_remote_list_files(ls_remote *remote, const char *commit);

typedef struct {
    const char *commit, *name;
    bool exists;
    char etag[LS_SHA256_DIGITS + 1];
    uint64_t bytes;
} ls_remote_file;

/* Asks the hub about `file->name` at `file->commit`, and fills in the other fields. */
bool ls_remote_describe(ls_remote *remote, ls_remote_file *file, ls_error *error);

/* Receives a file's bytes in order. The offset returns to 0 if the server cannot resume. */
typedef struct {
    bool (*write)(void *context, uint64_t offset, const char *data, size_t bytes, ls_error *error);
    void *context;
} ls_sink;

/* Delivers the file from `offset` to its end, and never more than that. */
bool ls_remote_download(ls_remote *remote, const ls_remote_file *file, uint64_t offset,
                        ls_sink sink, ls_error *error);

#endif
