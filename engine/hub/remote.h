/* One repository on the hub, over HTTP. Requests are retried after transient failures. */
#ifndef LOCKSTEP_ENGINE_HUB_REMOTE_H
#define LOCKSTEP_ENGINE_HUB_REMOTE_H

#include <stddef.h>
#include <stdint.h>

#include "engine/hub/names.h"
#include "engine/hub/settings.h"
#include "lockstep/error.h"

typedef struct ls_remote ls_remote;

/* The settings and the repository's name must outlive the result. */
ls_remote *ls_remote_create(const ls_hub_settings *settings, const char *repository,
                            ls_error *error);
void ls_remote_destroy(ls_remote *remote);

/* Whether the last failure lay with the network or the server, not with what was asked for. */
bool ls_remote_is_down(const ls_remote *remote);

/* Finds the commit that a revision stands for, from the headers of a request for `likely_file`. The
 * file need not exist. */
bool ls_remote_resolve(ls_remote *remote, const char *revision, const char *likely_file,
                       char commit[LS_SHA1_DIGITS + 1], ls_error *error);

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
