/* A new folder that appears whole or not at all. Its files gather in PATH.lockstep-incomplete,
 * which is renamed at the end. What a killed process leaves there, the next one clears. */
#ifndef LOCKSTEP_ENGINE_CONVERT_FOLDER_H
#define LOCKSTEP_ENGINE_CONVERT_FOLDER_H

#include <jansson.h>
#include <stdint.h>

#include "lockstep/error.h"

typedef struct ls_folder ls_folder;

/* Fails if anything has the path, or if another process is making it. */
ls_folder *ls_folder_begin(const char *path, ls_error *error);
/* For once all files are on the disk. */
bool ls_folder_publish(ls_folder *folder, ls_error *error);
/* Removes the files unless they were published. Accepts NULL. */
void ls_folder_close(ls_folder *folder);

/* A descriptor to write to and close, or -1. A name may start with one folder. */
int ls_folder_create_file(const ls_folder *folder, const char *name, ls_error *error);
bool ls_folder_add_json(const ls_folder *folder, const char *name, const json_t *value,
                        ls_error *error);
bool ls_folder_add_copy(const ls_folder *folder, const char *name, const char *from_folder,
                        ls_error *error);

/* Leaves the cause of a failure in errno. */
bool ls_write_at(int file, int64_t offset, const void *data, size_t bytes);
/* Reports errno for a file of the folder, and returns false. */
bool ls_folder_fail(const ls_folder *folder, const char *name, ls_error *error);

#endif
