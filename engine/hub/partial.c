#include "engine/hub/partial.h"

#include <dirent.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/host.h"
#include "base/process.h"
#include "base/span.h"

enum { ABANDONED_AFTER_SECONDS = 7 * 24 * 3600 };

char *ls_new_partial_path(const char *path, ls_error *error) {
    uint64_t random;
    if (!ls_random_bytes(&random, sizeof random, error))
        return NULL;
    return ls_format("%s.lockstep-%016" PRIx64 ".incomplete", path, random);
}

/* Whether the file name ends as partial.h describes. Names with another client's random part are
 * left to that client. */
static bool is_partial_name(const char *name) {
    const char *suffix = strchrnul(name, '.');
    return strcmp(suffix, ".incomplete") == 0 || fnmatch(".lockstep-*.incomplete", suffix, 0) == 0;
}

typedef struct {
    char *path;
    bool is_of_target; /* otherwise it belongs to another file in the same folder */
    struct stat status;
} partial_entry;

/* Lists the partial files in the folder of `target`. Free the result with free_entries. */
static partial_entry *list_partials(const char *target, size_t *count) {
    char *folder = ls_format("%.*s", (int)(strrchr(target, '/') - target), target);
    partial_entry *entries = NULL;
    size_t capacity = 0;
    *count = 0;
    DIR *listing = opendir(folder);
    for (const struct dirent *file; listing && (file = readdir(listing));) {
        partial_entry entry;
        if (!is_partial_name(file->d_name) ||
            fstatat(dirfd(listing), file->d_name, &entry.status, 0) != 0)
            continue;
        entry.path = ls_format("%s/%s", folder, file->d_name);
        entry.is_of_target = ls_begins_with(ls_span_of(entry.path), ls_span_of(target));
        entries = ls_reserve(entries, &capacity, *count + 1, sizeof *entries);
        entries[(*count)++] = entry;
    }
    if (listing)
        closedir(listing);
    free(folder);
    return entries;
}

static void free_entries(partial_entry *entries, size_t count) {
    for (size_t i = 0; i < count; i++)
        free(entries[i].path);
    free(entries);
}

char *ls_find_longest_partial(const char *path) {
    size_t count;
    partial_entry *entries = list_partials(path, &count);
    const partial_entry *longest = NULL;
    for (size_t i = 0; i < count; i++)
        if (entries[i].is_of_target &&
            (!longest || entries[i].status.st_size > longest->status.st_size))
            longest = &entries[i];
    char *found = longest ? ls_format("%s", longest->path) : NULL;
    free_entries(entries, count);
    return found;
}

void ls_remove_partials(const char *path, const char *keep) {
    size_t count;
    partial_entry *entries = list_partials(path, &count);
    for (size_t i = 0; i < count; i++) {
        bool is_kept = keep && strcmp(entries[i].path, keep) == 0;
        bool is_abandoned = time(NULL) - entries[i].status.st_mtime > ABANDONED_AFTER_SECONDS;
        if (!is_kept && (entries[i].is_of_target || is_abandoned))
            unlink(entries[i].path);
    }
    free_entries(entries, count);
}
