/* Creates a folder atomically. The files are written to a temporary folder,
 * PATH.lockstep-incomplete, which is renamed to PATH at the end. If a killed process left that
 * folder behind, the next one empties it. */
#ifndef LOCKSTEP_ENGINE_CONVERT_FOLDER_H
#define LOCKSTEP_ENGINE_CONVERT_FOLDER_H

#include <jansson.h>
#include <stdint.h>

#include "lockstep/error.h"

typedef struct ls_folder ls_folder;

/* Creates and locks the temporary folder for `path`. Returns NULL if the path exists, or if another
 * process is creating it. */
ls_folder *ls_folder_begin(const char *path, ls_error *error);
/* Renames the temporary folder to its final path. Call it once all files are synced to disk. */
bool ls_folder_publish(ls_folder *folder, ls_error *error);
/* Removes the files unless they were published. Accepts NULL. */
void ls_folder_close(ls_folder *folder);

/* Returns a file descriptor that the caller writes to and closes, or -1. `name` may have one
 * subfolder in front, which is created. */
int ls_folder_create_file(const ls_folder *folder, const char *name, ls_error *error);
bool ls_folder_add_json(const ls_folder *folder, const char *name, const json_t *value,
                        ls_error *error);
/* Copies the file `from_folder`/`name` under the same name. */
bool ls_folder_add_copy(const ls_folder *folder, const char *name, const char *from_folder,
                        ls_error *error);

/* Like pwrite, but writes all the bytes. On failure, errno has the cause. */
bool ls_write_at(int file, int64_t offset, const void *data, size_t bytes);
/* Sets `error` to "cannot write NAME" with the cause in errno, and returns false. An empty `name`
 * stands for the folder itself. */
bool ls_folder_write_error(const ls_folder *folder, const char *name, ls_error *error);

#endif
