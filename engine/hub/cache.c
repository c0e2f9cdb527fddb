/* The Hugging Face cache on disk; cache.h shows its folders. A blob holds a file's bytes and is
 * named after its checksum (etag). A snapshot is a commit's folder of links to blobs. A ref is a
 * file with the commit that a branch or tag was last seen at. */
#include "engine/hub/cache.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/fields.h"
#include "base/host.h"
#include "engine/hub/partial.h"

ls_hub_cache ls_hub_cache_open(const char *root, const char *repository) {
    int owner_bytes = (int)strcspn(repository, "/");
    const char *rest = repository + owner_bytes;
    char *name = ls_format("models--%.*s%s%s", owner_bytes, repository, *rest ? "--" : "",
                           *rest ? rest + 1 : "");
    ls_hub_cache cache = {ls_format("%s/%s", root, name), ls_format("%s/.locks/%s", root, name)};
    free(name);
    return cache;
}

void ls_hub_cache_close(ls_hub_cache *cache) {
    free(cache->folder);
    free(cache->locks);
}

char *ls_hub_cache_path(const ls_hub_cache *cache, const char *commit, const char *file) {
    return ls_format("%s/snapshots/%s%s%s", cache->folder, commit, file ? "/" : "",
                     file ? file : "");
}

/* Returns the path of the empty marker which records that a commit has no such file. */
static char *no_exist_path(const ls_hub_cache *cache, const char *commit, const char *file) {
    return ls_format("%s/.no_exist/%s/%s", cache->folder, commit, file);
}

static char *ref_path(const ls_hub_cache *cache, const char *revision) {
    return ls_format("%s/refs/%s", cache->folder, revision);
}

/* Whether huggingface_hub has left a list of all the commit's files, and this file is not in it. */
static bool is_absent_from_tree(const ls_hub_cache *cache, const char *commit, const char *file) {
    char *path = ls_format("%s/trees/%s.json", cache->folder, commit);
    json_t *tree = json_load_file(path, 0, NULL);
    const json_t *files = json_object_get(tree, "files");
    bool is_absent = json_integer_value(json_object_get(tree, "format_version")) == 1 &&
                     json_is_object(files) && !json_object_get(files, file);
    json_decref(tree);
    free(path);
    return is_absent;
}

ls_file_state ls_hub_cache_lookup(const ls_hub_cache *cache, const char *commit, const char *file) {
    char *link = ls_hub_cache_path(cache, commit, file),
         *marker = no_exist_path(cache, commit, file);
    ls_file_state state = LS_FILE_UNKNOWN;
    if (access(link, F_OK) == 0)
        state = LS_FILE_CACHED;
    else if (access(marker, F_OK) == 0 || is_absent_from_tree(cache, commit, file))
        state = LS_FILE_ABSENT;
    free(link);
    free(marker);
    return state;
}

/* Creates the folders above `path`. It cuts `path` short at each slash in turn, and restores it. */
static bool make_parents(char *path, ls_error *error) {
    bool ok = true;
    for (char *slash = strchr(path + 1, '/'); ok && slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        ok = access(path, F_OK) == 0 || mkdir(path, 0777) == 0 || errno == EEXIST ||
             ls_fail_to_write(path, error);
        *slash = '/';
    }
    return ok;
}

static bool write_text(char *path, const char *text, ls_error *error) {
    if (!make_parents(path, error))
        return false;
    FILE *file = fopen(path, "we");
    if (file)
        fputs(text, file);
    return (file && fclose(file) == 0) || ls_fail_to_write(path, error);
}

/* Sleeps until it holds the lock. Returns a descriptor to close, or -1 on failure. */
static int lock_file(const char *path) {
    for (;;) {
        int lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
        if (lock < 0)
            return -1;
        struct stat status;
        bool failed = TEMP_FAILURE_RETRY(flock(lock, LOCK_EX)) != 0 || fstat(lock, &status) != 0;
        /* Some clients delete the file when they unlock it. A lock on a deleted file excludes
         * nobody, so open it again. */
        if (!failed && status.st_nlink > 0)
            return lock;
        close(lock);
        if (failed)
            return -1;
    }
}

/* Waits for a blob's lock. Returns a descriptor that holds the lock until it is closed, or -1 if it
 * cannot be taken, as on a file system without flock. */
static int take_lock(const ls_hub_cache *cache, const char *etag) {
    char *path = ls_format("%s/%s.lock", cache->locks, etag);
    int lock = make_parents(path, &(ls_error){0}) ? lock_file(path) : -1;
    free(path);
    return lock;
}

/* Returns a new name under which to create a link or a ref, before renaming it into place. The
 * caller frees it. Returns NULL on failure. */
static char *temporary_path(const ls_hub_cache *cache, ls_error *error) {
    char *stem = ls_format("%s/entry", cache->folder), *path = ls_new_partial_path(stem, error);
    free(stem);
    return path;
}

/* Links the file's name in the snapshot to its blob, unless a valid link is there. The rename
 * replaces a dangling link, and is safe while another process makes the same link. */
static bool link_blob(const ls_hub_cache *cache, const ls_remote_file *file, ls_error *error) {
    char *link = ls_hub_cache_path(cache, file->commit, file->name);
    bool ok = ls_has_size(link, file->bytes);
    if (!ok && make_parents(link, error)) {
        bool in_subfolder = strchr(file->name, '/');
        char *target = ls_format("%s../../blobs/%s", in_subfolder ? "../" : "", file->etag);
        char *temporary = temporary_path(cache, error);
        ok = temporary && ((symlink(target, temporary) == 0 && rename(temporary, link) == 0) ||
                           ls_fail_to_write(link, error));
        if (temporary && !ok)
            unlink(temporary);
        free(temporary);
        free(target);
    }
    free(link);
    return ok;
}

bool ls_hub_cache_add(const ls_hub_cache *cache, ls_remote *remote, const ls_remote_file *file,
                      ls_progress progress, ls_error *error) {
    if (!file->exists) {
        /* The marker only saves a later request, so failing to write it is not an error. */
        char *marker = no_exist_path(cache, file->commit, file->name);
        write_text(marker, "", &(ls_error){0});
        free(marker);
        return true;
    }
    int lock = take_lock(cache, file->etag);
    char *blob = ls_format("%s/blobs/%s", cache->folder, file->etag);
    bool ok = make_parents(blob, error) && ls_blob_download(remote, file, blob, progress, error) &&
              link_blob(cache, file, error);
    free(blob);
    if (lock >= 0)
        close(lock);
    return ok;
}

void ls_hub_cache_read_ref(const ls_hub_cache *cache, const char *revision,
                           char commit[LS_SHA1_DIGITS + 1]) {
    char *path = ref_path(cache, revision);
    FILE *file = fopen(path, "re");
    if (!file || fscanf(file, "%40s", commit) != 1 || !ls_is_commit(commit))
        commit[0] = '\0';
    if (file)
        fclose(file);
    free(path);
}

bool ls_hub_cache_write_ref(const ls_hub_cache *cache, const char *revision, const char *commit,
                            ls_error *error) {
    char *path = ref_path(cache, revision), *temporary = temporary_path(cache, error);
    bool ok = temporary && make_parents(path, error) && write_text(temporary, commit, error) &&
              (rename(temporary, path) == 0 || ls_fail_to_write(path, error));
    if (temporary && !ok)
        unlink(temporary);
    free(temporary);
    free(path);
    return ok;
}
