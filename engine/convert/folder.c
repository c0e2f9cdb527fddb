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

/* A file, since NFS locks no folders. */
static const char lock_name[] = ".lock";

struct ls_folder {
    char *path, *draft_path;
    int draft, lock;
    bool owns_draft;
};

bool ls_write_at(int file, int64_t offset, const void *data, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        ssize_t put = pwrite(file, (const char *)data + done, bytes - done, offset + (int64_t)done);
        if (put < 0 && errno != EINTR)
            return false;
        done += put > 0 ? put : 0;
    }
    return true;
}

bool ls_folder_fail(const ls_folder *folder, const char *name, ls_error *error) {
    return ls_fail(error, "cannot write %s%s%s: %s", folder->path, *name ? "/" : "", name,
                   strerror(errno));
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place) {
    (void)status;
    (void)type;
    if (place->level > 0 && strcmp(path + place->base, lock_name) != 0)
        remove(path);
    return 0;
}

static void clear_draft(const ls_folder *self) {
    nftw(self->draft_path, remove_entry, 4, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

static bool is_free(const ls_folder *self, ls_error *error) {
    struct stat status;
    return lstat(self->path, &status) != 0 ||
           ls_fail(error, "%s exists already, and is never overwritten; name a new folder",
                   self->path);
}

static bool claim_draft(ls_folder *self, ls_error *error) {
    bool made = mkdir(self->draft_path, 0777) == 0;
    if (made || errno == EEXIST)
        self->draft = open(self->draft_path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (self->draft < 0)
        return ls_folder_fail(self, "", error);
    self->lock = openat(self->draft, lock_name, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (self->lock < 0) {
        self->owns_draft = made;
        return ls_folder_fail(self, "", error);
    }
    /* Some file systems have no locks. There, only the maker of a draft may use it. */
    if (flock(self->lock, LOCK_EX | LOCK_NB) != 0 && (errno == EWOULDBLOCK || !made))
        return ls_fail(error, "another process is making %s; if none is, remove %s", self->path,
                       self->draft_path);
    /* The lock's last holder may have published this very draft. */
    if (!is_free(self, error))
        return false;
    self->owns_draft = true;
    clear_draft(self);
    return true;
}

ls_folder *ls_folder_begin(const char *path, ls_error *error) {
    int length = (int)strlen(path);
    while (length > 1 && path[length - 1] == '/')
        length--;
    ls_folder *self = ls_alloc(1, sizeof *self);
    *self = (ls_folder){.path = ls_format("%.*s", length, path),
                        .draft_path = ls_format("%.*s.lockstep-incomplete", length, path),
                        .draft = -1,
                        .lock = -1};
    if ((length > 0 || ls_fail(error, "the new folder's name is empty")) && is_free(self, error) &&
        claim_draft(self, error))
        return self;
    ls_folder_close(self);
    return NULL;
}

bool ls_folder_publish(ls_folder *folder, ls_error *error) {
    /* Should something take the path after this look, rename refuses all but an empty folder. */
    if (!is_free(folder, error))
        return false;
    fsync(folder->draft);
    if (rename(folder->draft_path, folder->path) != 0)
        return ls_folder_fail(folder, "", error);
    folder->owns_draft = false;
    unlinkat(folder->draft, lock_name, 0);
    return true;
}

void ls_folder_close(ls_folder *folder) {
    if (!folder)
        return;
    if (folder->owns_draft) {
        clear_draft(folder);
        unlinkat(folder->draft, lock_name, 0);
    }
    if (folder->lock >= 0)
        close(folder->lock);
    if (folder->draft >= 0)
        close(folder->draft);
    if (folder->owns_draft)
        rmdir(folder->draft_path);
    free(folder->path);
    free(folder->draft_path);
    free(folder);
}

int ls_folder_create_file(const ls_folder *folder, const char *name, ls_error *error) {
    if (strchr(name, '/')) {
        char *inner = ls_format("%.*s", (int)strcspn(name, "/"), name);
        mkdirat(folder->draft, inner, 0777);
        free(inner);
    }
    int file = openat(folder->draft, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (file < 0)
        ls_folder_fail(folder, name, error);
    return file;
}

static bool add_file(const ls_folder *folder, const char *name, const char *data, size_t bytes,
                     ls_error *error) {
    int file = ls_folder_create_file(folder, name, error);
    if (file < 0)
        return false;
    bool ok = (ls_write_at(file, 0, data, bytes) && fsync(file) == 0) ||
              ls_folder_fail(folder, name, error);
    close(file);
    return ok;
}

bool ls_folder_add_json(const ls_folder *folder, const char *name, const json_t *value,
                        ls_error *error) {
    /* With the fewest digits that keep every number, so that 1e-5 stays as people wrote it. */
    char *text = NULL;
    bool kept = false;
    for (int digits = 15; digits <= 17 && !kept; digits++) {
        free(text);
        text = json_dumps(value, JSON_INDENT(2) | JSON_REAL_PRECISION(digits));
        json_t *read = json_loads(text, 0, NULL);
        kept = json_equal(read, value);
        json_decref(read);
    }
    char *line = ls_format("%s\n", text);
    bool ok = add_file(folder, name, line, strlen(line), error);
    free(line);
    free(text);
    return ok;
}

bool ls_folder_add_copy(const ls_folder *folder, const char *name, const char *from_folder,
                        ls_error *error) {
    char *path = ls_format("%s/%s", from_folder, name), *data = NULL;
    FILE *file = fopen(path, "rbe");
    struct stat status;
    bool ok = file && fstat(fileno(file), &status) == 0 &&
              fread(data = ls_alloc(status.st_size, 1), 1, status.st_size, file) ==
                  (size_t)status.st_size;
    ok = ok ? add_file(folder, name, data, status.st_size, error)
            : ls_fail(error, "cannot read %s: %s", path, strerror(errno));
    if (file)
        fclose(file);
    free(data);
    free(path);
    return ok;
}
