/* Names, finds and removes partial files: the temporary files that are renamed into the cache once
 * they are complete.
 *
 * On Lustre, GPFS and some NFS mounts, flock can succeed for several processes at once. So every
 * partial file has a random name, PATH.lockstep-RANDOM.incomplete, and only the process that
 * created it ever writes to it. Other processes may read or delete it. PATH.incomplete, which some
 * other clients leave when they are interrupted, is read and deleted in the same way. */
#ifndef LOCKSTEP_ENGINE_HUB_PARTIAL_H
#define LOCKSTEP_ENGINE_HUB_PARTIAL_H

#include "lockstep/error.h"

/* Returns a new name for a partial file of `path`, which the caller frees, or NULL on failure. */
char *ls_new_partial_path(const char *path, ls_error *error);

/* Returns the name of the longest partial file of `path`, which the caller frees, or NULL if there
 * is none. */
char *ls_find_longest_partial(const char *path);

/* Deletes the partial files of `path`, except the one named `keep`, which may be NULL. It also
 * deletes any other partial file in that folder that has not been written to for a week. */
void ls_remove_partials(const char *path, const char *keep);

#endif
