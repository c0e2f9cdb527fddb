/* One repository in the cache that all Hugging Face clients share:
 *
 *     models--OWNER--NAME/blobs/ETAG               a file's bytes
 *                         snapshots/COMMIT/FILE    a relative link to its blob
 *                         refs/REVISION            the commit that a branch or tag was last seen at
 *                         .no_exist/COMMIT/FILE    empty: the commit has no such file
 *                         trees/COMMIT.json        all the commit's files; huggingface_hub writes
 * it .locks/models--OWNER--NAME/ETAG.lock         held with flock while the blob is written
 *
 * Reading takes no lock and writes nothing. The locks only save processes from downloading the same
 * file: the cache stays correct on a file system where they exclude nobody. */
#ifndef LOCKSTEP_ENGINE_HUB_CACHE_H
#define LOCKSTEP_ENGINE_HUB_CACHE_H

#include "engine/hub/blob.h"

typedef struct {
    char *folder, *locks;
} ls_hub_cache;

/* Works out the paths for "owner/name" under the cache's `root`. It does not touch the disk. */
ls_hub_cache ls_hub_cache_open(const char *root, const char *repository);
void ls_hub_cache_close(ls_hub_cache *cache);

/* The path of a file in a snapshot, or of the snapshot if `file` is NULL. The caller frees it. */
char *ls_hub_cache_path(const ls_hub_cache *cache, const char *commit, const char *file);

/* ABSENT means that the hub is known not to have the file; UNKNOWN, that it may have it. */
typedef enum { LS_FILE_UNKNOWN, LS_FILE_CACHED, LS_FILE_ABSENT } ls_file_state;
ls_file_state ls_hub_cache_lookup(const ls_hub_cache *cache, const char *commit, const char *file);

/* Downloads a file that the hub has described, or records that the commit has no such file. If
 * another process is downloading it, this one sleeps until that has finished. */
bool ls_hub_cache_add(const ls_hub_cache *cache, ls_remote *remote, const ls_remote_file *file,
                      ls_progress progress, ls_error *error);

/* Reads the commit that a branch or tag was last seen at; empty if the cache has no record. */
void ls_hub_cache_read_ref(const ls_hub_cache *cache, const char *revision,
                           char commit[LS_SHA1_DIGITS + 1]);
/* Records, atomically, that a branch or tag is at `commit`. */
bool ls_hub_cache_write_ref(const ls_hub_cache *cache, const char *revision, const char *commit,
                            ls_error *error);

#endif
