/* Downloads one file so that it appears whole and checked, or not at all. */
#ifndef LOCKSTEP_ENGINE_HUB_BLOB_H
#define LOCKSTEP_ENGINE_HUB_BLOB_H

#include "engine/hub/remote.h"
#include "lockstep/progress.h"

/* Makes sure that `path` holds the file: unless it is there already, downloads into a partial file
 * and renames that to `path`. A later call resumes an interrupted download. Several processes may
 * do this at once, although each then downloads the file. */
bool ls_blob_download(ls_remote *remote, const ls_remote_file *file, const char *path,
                      ls_progress progress, ls_error *error);

/* Whether `path` leads to a file of that size. */
bool ls_has_size(const char *path, uint64_t bytes);

/* Reports errno for a path in the cache, and returns false. */
bool ls_fail_to_write(const char *path, ls_error *error);

#endif
