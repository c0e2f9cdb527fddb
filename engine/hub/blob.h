/* Downloads one file so that it appears whole and checked, or not at all. */
#ifndef LOCKSTEP_ENGINE_HUB_BLOB_H
#define LOCKSTEP_ENGINE_HUB_BLOB_H

#include "engine/hub/remote.h"
#include "lockstep/progress.h"

/* Downloads into `path`.incomplete and renames that to `path`. A later call resumes an interrupted
 * download. The caller holds the lock that keeps other processes away from both paths. */
bool ls_blob_download(ls_remote *remote, const ls_remote_file *file, const char *path,
                      ls_progress progress, ls_error *error);

/* Reports errno for a path in the cache, and returns false. */
bool ls_fail_to_write(const char *path, ls_error *error);

#endif
