/* A new folder is written under a temporary name, and published by renaming it to its final
 * path. */
#include "engine/convert/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/host.h"

/* The lock is on a file inside the temporary folder, because NFS cannot lock a folder. */
static const char lock_name[] = ".lock";

/* The file name for an error that is about the folder itself. */
#define WHOLE_FOLDER ""

struct ls_folder {
    char *path, *temporary_path;
    int temporary_fd, lock_fd; /* descriptors of the temporary folder and its lock file, or -1 */
    bool owns_temporary;       /* this process must remove the temporary folder on closing */
};

bool ls_write_at(int file, int64_t offset, const void *data, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        ssize_t written =
            pwrite(file, (const char *)data + done, bytes - done, offset + (int64_t)done);
        if (written < 0 && errno != EINTR)
            return false;
        done += written > 0 ? written : 0;
    }
    return true;
}

bool ls_folder_write_error(const ls_folder *folder, const char *name, ls_error *error) {
    return ls_fail(error, "cannot write %s%s%s: %s", folder->path, *name ? "/" : "", name,
                   strerror(errno));
}

/* The callback for nftw. It removes any entry except the top folder and the lock file. */
static int remove_unless_lock(const char *path, const struct stat *status, int type,
                              struct FTW *place) {
    (void)status;
    (void)type;
    if (place->level > 0 && strcmp(path + place->base, lock_name) != 0)
        remove(path);
    return 0;
}

/* Removes everything in the temporary folder except the lock file. */
static void clear_temporary(const ls_folder *self) {
    enum { MAX_OPEN_FOLDERS = 4 };
    nftw(self->temporary_path, remove_unless_lock, MAX_OPEN_FOLDERS,
         FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

static bool check_path_is_free(const ls_folder *self, ls_error *error) {
    struct stat status;
    return lstat(self->path, &status) != 0 ||
           ls_fail(error, "%s exists already, and is never overwritten; name a new folder",
                   self->path);
}

/* Creates the temporary folder, or takes over one that a dead process left, and locks it. */
static bool claim_temporary(ls_folder *self, ls_error *error) {
    bool created = mkdir(self->temporary_path, 0777) == 0;
    if (created || errno == EEXIST)
        self->temporary_fd =
            open(self->temporary_path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (self->temporary_fd < 0)
        return ls_folder_write_error(self, WHOLE_FOLDER, error);
    self->lock_fd =
        openat(self->temporary_fd, lock_name, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (self->lock_fd < 0) {
        self->owns_temporary = created;
        return ls_folder_write_error(self, WHOLE_FOLDER, error);
    }
    /* On a file system without locks, only the process that created the temporary folder may use
     * it. */
    if (flock(self->lock_fd, LOCK_EX | LOCK_NB) != 0 && (errno == EWOULDBLOCK || !created))
        return ls_fail(error, "another process is writing %s; if none is, remove %s", self->path,
                       self->temporary_path);
    /* The previous holder of the lock may have just renamed this folder to the final path. */
    if (!check_path_is_free(self, error))
        return false;
    self->owns_temporary = true;
    clear_temporary(self);
    return true;
}

ls_folder *ls_folder_begin(const char *path, ls_error *error) {
    int length = (int)strlen(path);
    while (length > 1 && path[length - 1] == '/')
        length--;
    ls_folder *self = ls_alloc(1, sizeof *self);
    *self = (ls_folder){.path = ls_format("%.*s", length, path),
                        .temporary_path = ls_format("%.*s.lockstep-incomplete", length, path),
                        .temporary_fd = -1,
                        .lock_fd = -1};
    if (length == 0)
        ls_error_set(error, "the new folder's name is empty");
    else if (check_path_is_free(self, error) && claim_temporary(self, error))
        return self;
    ls_folder_close(self);
    return NULL;
}

bool ls_folder_publish(ls_folder *folder, ls_error *error) {
    /* If the path is created after this check, rename fails unless it is an empty folder. */
    if (!check_path_is_free(folder, error))
        return false;
    fsync(folder->temporary_fd);
    if (rename(folder->temporary_path, folder->path) != 0)
        return ls_folder_write_error(folder, WHOLE_FOLDER, error);
    folder->owns_temporary = false;
    unlinkat(folder->temporary_fd, lock_name, 0);
    return true;
}

void ls_folder_close(ls_folder *folder) {
    if (!folder)
        return;
    if (folder->owns_temporary) {
        clear_temporary(folder);
        unlinkat(folder->temporary_fd, lock_name, 0);
    }
    if (folder->lock_fd >= 0)
        close(folder->lock_fd);
    if (folder->temporary_fd >= 0)
        close(folder->temporary_fd);
    if (folder->owns_temporary)
        rmdir(folder->temporary_path);
    free(folder->path);
    free(folder->temporary_path);
    free(folder);
}

int ls_folder_create_file(const ls_folder *folder, const char *name, ls_error *error) {
    if (strchr(name, '/')) {
        char *subfolder = ls_format("%.*s", (int)strcspn(name, "/"), name);
        mkdirat(folder->temporary_fd, subfolder, 0777);
        free(subfolder);
    }
    int file = openat(folder->temporary_fd, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (file < 0)
        ls_folder_write_error(folder, name, error);
    return file;
}

static bool write_and_sync_file(const ls_folder *folder, const char *name, const char *data,
                                size_t bytes, ls_error *error) {
    int file = ls_folder_create_file(folder, name, error);
    if (file < 0)
        return false;
    bool ok = (ls_write_at(file, 0, data, bytes) && fsync(file) == 0) ||
              ls_folder_write_error(folder, name, error);
    close(file);
    return ok;
}

bool ls_folder_add_json(const ls_folder *folder, const char *name, const json_t *value,
                        ls_error *error) {
    /* Uses the fewest digits with which every number round-trips, so that 1e-5 stays as written. */
    char *text = NULL;
    bool round_trips = false;
    for (int digits = 15; digits <= 17 && !round_trips; digits++) {
        free(text);
        text = json_dumps(value, JSON_INDENT(2) | JSON_REAL_PRECISION(digits));
        json_t *reparsed = json_loads(text, 0, NULL);
        round_trips = json_equal(reparsed, value);
        json_decref(reparsed);
    }
    char *contents = ls_format("%s\n", text);
    bool ok = write_and_sync_file(folder, name, contents, strlen(contents), error);
    free(contents);
    free(text);
    return ok;
}

bool ls_folder_add_copy(const ls_folder *folder, const char *name, const char *from_folder,
                        ls_error *error) {
    char *path = ls_format("%s/%s", from_folder, name), *data = NULL;
    FILE *file = fopen(path, "rbe");
    struct stat status;
    bool ok = file && fstat(fileno(file), &status) == 0;
    if (ok) {
        data = ls_alloc(status.st_size, 1);
        ok = fread(data, 1, status.st_size, file) == (size_t)status.st_size;
    }
    if (ok)
        ok = write_and_sync_file(folder, name, data, status.st_size, error);
    else
        ls_error_set(error, "cannot read %s: %s", path, strerror(errno));
    if (file)
        fclose(file);
    free(data);
    free(path);
    return ok;
}
