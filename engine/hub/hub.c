/* Decides which version of a model to use, and which of its files to download.
 *
 * A snapshot (`version`) is one commit of the model in the cache. If it has a `remote`, a
 * connection to the hub, the fetch_ functions download what the cache lacks; without one they only
 * check the cache. `parts` is a set of LS_HUB_ flags: config, tokenizer and weights. A revision is
 * a branch, tag or commit, and a ref is the cache's record of a branch's or tag's commit. `refresh`
 * asks the hub for the newest commit even if one is cached. */
#include "lockstep/hub.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/host.h"
#include "base/numbers.h"
#include "base/small_files.h"
#include "engine/config/other_formats.h"
#include "engine/hub/cache.h"
#include "engine/hub/notice.h"
#include "engine/hub/shard_index.h"

/* The message mentions both, because a mistyped path can look like a hub name. */
static const char not_found_message[] = "there is no such folder or cached model";

/* One commit of a model. With a remote, files that the cache lacks are downloaded. Without one, the
 * fetch_ functions only check the cache. */
typedef struct {
    const ls_hub_cache *cache;
    ls_remote *remote;
    ls_progress progress;
    char commit[LS_SHA1_DIGITS + 1];
} snapshot;

static ls_file_state cached_file_state(const snapshot *version, const char *name) {
    return ls_hub_cache_lookup(version->cache, version->commit, name);
}

/* Sets *found if the file is in the cache afterwards. A file that the model lacks is no error. */
static bool fetch_optional(const snapshot *version, const char *name, bool *found,
                           ls_error *error) {
    ls_file_state state = cached_file_state(version, name);
    *found = state == LS_FILE_CACHED;
    if (state != LS_FILE_UNKNOWN || !version->remote)
        return true;
    ls_remote_file file = {.commit = version->commit, .name = name};
    if (!ls_remote_describe(version->remote, &file, error))
        return false;
    *found = file.exists;
    return ls_hub_cache_add(version->cache, version->remote, &file, version->progress, error);
}

/* Whether the hub lists GGUF files for the model, and no safetensors. */
static bool has_only_gguf(const snapshot *version) {
    json_t *paths = ls_remote_list_files(version->remote, version->commit), *path = NULL;
    bool has_gguf = false, has_safetensors = false;
    size_t i = 0;
    json_array_foreach (paths, i, path) {
        has_gguf |= fnmatch("*.gguf", json_string_value(path), FNM_CASEFOLD) == 0;
        has_safetensors |= fnmatch("*.safetensors", json_string_value(path), 0) == 0;
    }
    json_decref(paths);
    return has_gguf && !has_safetensors;
}

/* Fails if the model is an adapter or is published as GGUF. This costs requests, so it is called
 * only to explain why a file is missing. */
static bool check_kind_of_model(const snapshot *version, ls_error *error) {
    bool is_adapter = false;
    if (fetch_optional(version, "adapter_config.json", &is_adapter, error) && is_adapter) {
        char *folder = ls_hub_cache_path(version->cache, version->commit, NULL);
        bool ok = ls_check_no_adapter_or_gguf(folder, error);
        free(folder);
        return ok;
    }
    if (version->remote && has_only_gguf(version))
        return ls_fail(error, "this repository has its weights only as GGUF files, which Lockstep "
                              "does not read; name the safetensors model that they were made from");
    return true;
}

static bool fail_as_missing(const snapshot *version, const char *what, ls_error *error) {
    return check_kind_of_model(version, error) &&
           ls_fail(error, "the %s has no %s", version->remote ? "model on the hub" : "cache", what);
}

static bool fetch_required(const snapshot *version, const char *name, ls_error *error) {
    bool found;
    return fetch_optional(version, name, &found, error) &&
           (found || fail_as_missing(version, name, error));
}

/* Fetches every weights file that the shard index names. The index must be cached already. */
static bool fetch_shards(const snapshot *version, ls_error *error) {
    char *folder = ls_hub_cache_path(version->cache, version->commit, NULL);
    ls_shard_index index;
    bool ok = ls_shard_index_read(folder, &index, error);
    for (size_t i = 0; ok && i < index.count; i++) {
        /* The name becomes part of a URL and a path, so it is held to stricter rules here. */
        if (ls_is_file_name(index.files[i]))
            ok = fetch_required(version, index.files[i], error);
        else
            ok = ls_fail(error, "%s names the shard \"%s\", which is not a plain file name",
                         LS_SHARD_INDEX_FILE, index.files[i]);
    }
    ls_shard_index_free(&index);
    free(folder);
    return ok;
}

/* Fetches the single weights file and any MTP layers beside it, or if the model has no such file,
 * the shard index and its shards. */
static bool fetch_weights(const snapshot *version, ls_error *error) {
    bool single, sharded;
    if (!fetch_optional(version, LS_WEIGHTS_FILE, &single, error))
        return false;
    if (single)
        return fetch_optional(version, LS_MTP_WEIGHTS_FILE, &(bool){0}, error);
    if (!fetch_optional(version, LS_SHARD_INDEX_FILE, &sharded, error))
        return false;
    return sharded ? fetch_shards(version, error)
                   : fail_as_missing(version,
                                     "model.safetensors or model.safetensors.index.json (Lockstep "
                                     "reads weights only as safetensors)",
                                     error);
}

/* Fetches every template that the hub lists in LS_TEMPLATE_FOLDER under a plain file name. */
static bool fetch_listed_templates(const snapshot *version, ls_error *error) {
    json_t *paths = ls_remote_list_files(version->remote, version->commit);
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(paths); i++) {
        const char *path = json_string_value(json_array_get(paths, i));
        bool found;
        if (fnmatch(LS_TEMPLATE_FOLDER "*.jinja", path, 0) == 0 &&
            ls_is_file_name(path + strlen(LS_TEMPLATE_FOLDER)))
            ok = fetch_optional(version, path, &found, error);
    }
    json_decref(paths);
    return ok;
}

/* Whether a small file belongs to `parts`, and the model may need it. */
static bool is_wanted(const snapshot *version, const ls_small_file *file, unsigned parts) {
    return (file->part & parts) &&
           (!file->replaces_tokenizer ||
            cached_file_state(version, LS_TOKENIZER_FILE) == LS_FILE_ABSENT);
}

/* Fetches the files of `parts`. `ls_small_files` lists those of the config and the tokenizer. */
static bool fetch_parts(const snapshot *version, unsigned parts, ls_error *error) {
    /* These come first, so that the cache does not count as complete while one is missing. */
    if (version->remote && (parts & LS_HUB_TOKENIZER) && !fetch_listed_templates(version, error))
        return false;
    for (int i = 0; i < LS_COUNT(ls_small_files); i++) {
        const char *name = ls_small_files[i].name;
        if (!is_wanted(version, &ls_small_files[i], parts))
            continue;
        bool found;
        bool ok = ls_small_files[i].required ? fetch_required(version, name, error)
                                             : fetch_optional(version, name, &found, error);
        if (!ok)
            return false;
    }
    if (parts == LS_HUB_TOKENIZER &&
        cached_file_state(version, LS_TOKENIZER_FILE) == LS_FILE_ABSENT &&
        cached_file_state(version, LS_TIKTOKEN_FILE) != LS_FILE_CACHED)
        return check_kind_of_model(version, error);
    return !(parts & LS_HUB_WEIGHTS) || fetch_weights(version, error);
}

/* Returns whether the cache has all required files of `parts`; if not, `error` says what is
 * missing. `version` has no remote here, so fetch_parts only checks. */
static bool is_cached(const snapshot *version, unsigned parts, ls_error *error) {
    char *folder = ls_hub_cache_path(version->cache, version->commit, NULL);
    bool exists = *version->commit && access(folder, F_OK) == 0;
    free(folder);
    return exists ? fetch_parts(version, parts, error) : ls_fail(error, "%s", not_found_message);
}

/* Returns a file of `parts` that the cache lacks and the hub may have, or NULL if there is none. */
static const char *find_unknown_file(const snapshot *version, unsigned parts) {
    for (int i = 0; i < LS_COUNT(ls_small_files); i++)
        if (is_wanted(version, &ls_small_files[i], parts) &&
            cached_file_state(version, ls_small_files[i].name) == LS_FILE_UNKNOWN)
            return ls_small_files[i].name;
    return NULL;
}

/* Resolves `revision` to a commit, stores it in `version`, and downloads its missing files. With
 * `quick` it gives up at once unless the hub answers its first request promptly. */
static bool download(snapshot *version, const char *revision, unsigned parts, bool quick,
                     ls_error *error) {
    /* The hub names the commit in its answer about a file, so ask about one that should exist. */
    const char *likely_file = parts == LS_HUB_TOKENIZER ? LS_TOKENIZER_FILE : LS_CONFIG_FILE;
    return ls_remote_resolve(version->remote, revision, likely_file, quick, version->commit,
                             error) &&
           fetch_parts(version, parts, error);
}

/* Adds the optional files of `parts` to a cached version that has the required ones. Another client
 * may have left them out, or not have recorded that the model lacks them. The version is usable
 * without them, so a failure is only a notice. */
static void complete_snapshot(const snapshot *version, const ls_hub_settings *settings,
                              const char *repository, unsigned parts) {
    if (!find_unknown_file(version, parts))
        return;
    /* Only a missing tokenizer.json is worth waiting for a hub that is slow or busy. */
    bool quick = !(parts & LS_HUB_TOKENIZER) ||
                 cached_file_state(version, LS_TOKENIZER_FILE) != LS_FILE_UNKNOWN;
    ls_error error;
    snapshot online = *version;
    online.remote = ls_remote_create(settings, repository, version->progress, &error);
    bool ok =
        online.remote && download(&online, version->commit, parts & ~LS_HUB_WEIGHTS, quick, &error);
    ls_remote_destroy(online.remote);
    const char *unknown = ok ? NULL : find_unknown_file(version, parts);
    if (unknown)
        ls_report_notice(version->progress,
                         "using the cached %s, which may lack optional files such as %s: %s",
                         repository, unknown, error.message);
}

/* Chooses the version and makes sure that the cache has its parts. On entry `version` has the
 * commit that the caller pinned, or an empty one. On success it has the commit that was chosen. */
static bool find_snapshot(snapshot *version, const ls_hub_settings *settings,
                          const ls_hub_name *name, unsigned parts, bool refresh, ls_error *error) {
    bool by_commit = ls_is_commit(name->revision);
    /* The commit that the revision names outright, or else was last seen at; empty if unknown. */
    char ref_commit[LS_SHA1_DIGITS + 1];
    if (by_commit)
        memcpy(ref_commit, name->revision, sizeof ref_commit);
    else
        ls_hub_cache_read_ref(version->cache, name->revision, ref_commit);
    bool wants_newest = !*version->commit && (refresh || !*ref_commit);
    if (!*version->commit)
        memcpy(version->commit, ref_commit, sizeof ref_commit);

    bool cached = is_cached(version, parts, error);
    if (settings->offline_variable)
        return cached || ls_fail(error, "%s; %s forbids a download (the cache is %s)",
                                 error->message, settings->offline_variable, settings->cache);
    if (cached && !refresh) {
        complete_snapshot(version, settings, name->repository, parts);
        return true;
    }

    snapshot online = *version;
    online.remote = ls_remote_create(settings, name->repository, version->progress, error);
    if (!online.remote)
        return false;
    const char *revision = wants_newest ? name->revision : version->commit;
    bool ok = download(&online, revision, parts, /*quick=*/false, error);
    bool hub_is_down = ls_remote_is_down(online.remote);
    ls_remote_destroy(online.remote);
    if (!ok && hub_is_down && !*online.commit)
        return ls_fail(error, "%s; %s", not_found_message, error->message);
    if (!ok && hub_is_down && cached) {
        ls_report_notice(version->progress, "using the cached %s without updating it: %s",
                         name->repository, error->message);
        return true;
    }
    if (!ok)
        return false;
    memcpy(version->commit, online.commit, sizeof version->commit);
    /* The ref is updated last, so that an interrupted update leaves the old version in use. */
    bool updates_ref = (wants_newest || !*ref_commit) && strcmp(ref_commit, version->commit) != 0;
    return !updates_ref ||
           ls_hub_cache_write_ref(version->cache, name->revision, version->commit, error);
}

static bool set_folder(ls_location *location, const char *folder, ls_error *error) {
    size_t bytes = strlen(folder) + 1;
    if (bytes > sizeof location->folder)
        return ls_fail(error, "the folder's path is too long");
    memmove(location->folder, folder, bytes);
    return true;
}

/* Does ls_hub_locate's work for a hub name: finds or downloads the snapshot, and stores its folder
 * and commit in `location`. A commit that `location` has on entry pins the version. */
static bool locate_on_hub(const ls_hub_name *name, const ls_hub_settings *settings, unsigned parts,
                          bool refresh, ls_progress progress, ls_location *location,
                          ls_error *error) {
    if (!settings->cache)
        return ls_fail(error, "no environment variable says where the model cache is; set HF_HOME");
    if (*location->commit && !ls_is_commit(location->commit))
        return ls_fail(error, "\"%.40s\" is not a commit", location->commit);
    ls_hub_cache cache = ls_hub_cache_open(settings->cache, name->repository);
    snapshot version = {.cache = &cache, .progress = progress};
    memcpy(version.commit, location->commit, sizeof version.commit);
    bool ok = find_snapshot(&version, settings, name, parts, refresh, error);
    if (ok) {
        char *folder = ls_hub_cache_path(&cache, version.commit, NULL);
        ok = set_folder(location, folder, error);
        if (ok)
            memcpy(location->commit, version.commit, sizeof version.commit);
        free(folder);
    }
    ls_hub_cache_close(&cache);
    return ok;
}

/* Says what a file is that was given in place of a folder. Returns false. */
static bool fail_as_file(const char *path, ls_error *error) {
    char magic[5] = "";
    int file = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    bool is_gguf = file >= 0 && read(file, magic, 4) == 4 && strcmp(magic, "GGUF") == 0;
    if (file >= 0)
        close(file);
    return ls_fail(error, "this is a %s; name a folder with config.json and safetensors weights",
                   is_gguf ? "GGUF file, which Lockstep does not read" : "file");
}

/* Does ls_hub_locate's work, without the model's name in errors. `model` is taken for a local path
 * if that exists and `location` pins no commit, and otherwise for a hub name. */
static bool locate(const char *model, unsigned parts, bool refresh, ls_progress progress,
                   ls_location *location, ls_error *error) {
    struct stat status;
    if (!*location->commit && stat(model, &status) == 0)
        return S_ISDIR(status.st_mode) ? set_folder(location, model, error)
                                       : fail_as_file(model, error);
    int stat_errno = errno;
    ls_hub_name name;
    if (!ls_parse_hub_name(model, &name))
        return ls_fail(error,
                       "%s, and not a hub name of the form owner/name or owner/name@revision",
                       stat_errno == EACCES ? strerror(stat_errno) : "no such folder");
    ls_hub_settings settings = ls_hub_settings_read();
    bool ok = locate_on_hub(&name, &settings, parts, refresh, progress, location, error);
    ls_hub_settings_free(&settings);
    return ok;
}

bool ls_hub_locate(const char *model, unsigned parts, bool refresh, ls_progress progress,
                   ls_location *location, ls_error *error) {
    return locate(model, parts, refresh, progress, location, error) ||
           ls_fail(error, "%s: %s", model, error->message);
}
