#include "engine/hub/hub.h"

#include <errno.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/host.h"
#include "base/numbers.h"
#include "engine/hub/cache.h"

static const char config_file[] = "config.json", tokenizer_file[] = "tokenizer.json",
                  weights_file[] = "model.safetensors",
                  index_file[] = "model.safetensors.index.json";

/* A mistyped path can look like a hub name. */
static const char nowhere[] = "there is no such folder or cached model";

static const struct {
    const char *name;
    unsigned part;
    bool required;
} small_files[] = {
    {config_file, LS_HUB_CONFIG, true},
    {"generation_config.json", LS_HUB_CONFIG, false},
    {"tokenizer_config.json", LS_HUB_TOKENIZER, false},
    {"special_tokens_map.json", LS_HUB_TOKENIZER, false},
    {"chat_template.jinja", LS_HUB_TOKENIZER, false},
    {tokenizer_file, LS_HUB_TOKENIZER, false},
};

/* One commit of a model, as the cache has it or, with a remote, as the hub does. */
typedef struct {
    const ls_hub_cache *cache;
    ls_remote *remote;
    ls_progress progress;
    char commit[LS_SHA1_DIGITS + 1];
} snapshot;

static ls_file_state state_of(const snapshot *s, const char *name) {
    return ls_hub_cache_lookup(s->cache, s->commit, name);
}

static bool obtain(const snapshot *s, const char *name, bool *found, ls_error *error) {
    ls_file_state state = state_of(s, name);
    *found = state == LS_FILE_CACHED;
    if (state != LS_FILE_UNKNOWN || !s->remote)
        return true;
    ls_remote_file file = {.commit = s->commit, .name = name};
    if (!ls_remote_describe(s->remote, &file, error))
        return false;
    *found = file.exists;
    return ls_hub_cache_add(s->cache, s->remote, &file, s->progress, error);
}

static bool fail_for_lack(const snapshot *s, const char *what, ls_error *error) {
    return ls_fail(error, "the %s has no %s", s->remote ? "model on the hub" : "cache", what);
}

static bool require(const snapshot *s, const char *name, ls_error *error) {
    bool found;
    return obtain(s, name, &found, error) && (found || fail_for_lack(s, name, error));
}

static bool gather_shards(const snapshot *s, ls_error *error) {
    char *path = ls_hub_cache_path(s->cache, s->commit, index_file);
    json_t *index = json_load_file(path, 0, NULL), *seen = json_object(), *shard;
    json_t *shards = json_object_get(index, "weight_map");
    bool ok = json_object_size(shards) > 0 || ls_fail(error, "%s has no valid weight_map", path);
    const char *tensor;
    json_object_foreach (shards, tensor, shard) {
        const char *name = json_is_string(shard) ? json_string_value(shard) : "";
        if (!ok || json_object_get(seen, name))
            continue;
        json_object_set(seen, name, shard);
        ok = ls_is_file_name(name)
                 ? require(s, name, error)
                 : ls_fail(error, "%s puts %s in \"%s\", which is not a plain file name",
                           index_file, tensor, name);
    }
    json_decref(seen);
    json_decref(index);
    free(path);
    return ok;
}

static bool gather_weights(const snapshot *s, ls_error *error) {
    bool single, sharded;
    if (!obtain(s, weights_file, &single, error))
        return false;
    if (single)
        return true;
    if (!obtain(s, index_file, &sharded, error))
        return false;
    return sharded ? gather_shards(s, error)
                   : fail_for_lack(s,
                                   "model.safetensors or model.safetensors.index.json (Lockstep "
                                   "reads weights only as safetensors)",
                                   error);
}

static bool gather(const snapshot *s, unsigned parts, ls_error *error) {
    for (int i = 0; i < LS_COUNT(small_files); i++) {
        const char *name = small_files[i].name;
        bool found;
        if ((small_files[i].part & parts) &&
            !(small_files[i].required ? require(s, name, error) : obtain(s, name, &found, error)))
            return false;
    }
    return !(parts & LS_HUB_WEIGHTS) || gather_weights(s, error);
}

static bool is_cached(const snapshot *s, unsigned parts, ls_error *error) {
    char *folder = ls_hub_cache_path(s->cache, s->commit, NULL);
    bool exists = *s->commit && access(folder, F_OK) == 0;
    free(folder);
    return exists ? gather(s, parts, error) : ls_fail(error, "%s", nowhere);
}

/* Whether the hub may have an optional file that the cache knows nothing of. Other clients do not
 * record every absence, but one that loaded the weights looked for the files that go with them. */
static bool is_in_doubt(const snapshot *s, unsigned parts) {
    bool has_weights =
        state_of(s, weights_file) == LS_FILE_CACHED || state_of(s, index_file) == LS_FILE_CACHED;
    for (int i = 0; i < LS_COUNT(small_files); i++) {
        const char *name = small_files[i].name;
        if ((small_files[i].part & parts) && (!has_weights || name == tokenizer_file) &&
            state_of(s, name) == LS_FILE_UNKNOWN)
            return true;
    }
    return false;
}

/* Completes the snapshot of `revision`, whose commit `s` then has. */
static bool download(snapshot *s, const char *revision, unsigned parts, ls_error *error) {
    const char *likely_file = parts == LS_HUB_TOKENIZER ? tokenizer_file : config_file;
    return ls_remote_resolve(s->remote, revision, likely_file, s->commit, error) &&
           gather(s, parts, error);
}

/* `s` comes with the commit that the caller is held to, or none, and leaves with the one found. */
static bool find_snapshot(snapshot *s, const ls_hub_settings *settings, const ls_hub_name *name,
                          unsigned parts, bool refresh, ls_error *error) {
    bool by_commit = ls_is_commit(name->revision);
    char last_seen[LS_SHA1_DIGITS + 1];
    if (by_commit)
        memcpy(last_seen, name->revision, sizeof last_seen);
    else
        ls_hub_cache_read_ref(s->cache, name->revision, last_seen);
    bool wants_newest = !*s->commit && (refresh || !*last_seen);
    if (!*s->commit)
        memcpy(s->commit, last_seen, sizeof last_seen);

    bool cached = is_cached(s, parts, error);
    if (settings->offline)
        return cached ||
               ls_fail(error, "%s, and HF_HUB_OFFLINE forbids a download (the cache is %s)",
                       error->message, settings->cache);
    if (cached && !refresh && !is_in_doubt(s, parts))
        return true;

    snapshot online = *s;
    online.remote = ls_remote_create(settings, name->repository, error);
    if (!online.remote)
        return false;
    bool ok = download(&online, wants_newest ? name->revision : s->commit, parts, error);
    bool down = ls_remote_is_down(online.remote);
    ls_remote_destroy(online.remote);
    if (!ok && down && !*online.commit)
        return ls_fail(error, "%s; %s", nowhere, error->message);
    /* What the cache has is enough if the hub is down, or if only optional files were in doubt. */
    if (!ok)
        return cached && (down || !refresh);
    memcpy(s->commit, online.commit, sizeof s->commit);
    /* The ref moves last, so that an update that breaks off leaves the old version in use. */
    bool moves = (wants_newest || !*last_seen) && strcmp(last_seen, s->commit) != 0;
    return !moves || ls_hub_cache_write_ref(s->cache, name->revision, s->commit, error);
}

static bool set_folder(ls_location *location, const char *folder, ls_error *error) {
    size_t bytes = strlen(folder) + 1;
    if (bytes > sizeof location->folder)
        return ls_fail(error, "the folder's path is too long");
    memmove(location->folder, folder, bytes);
    return true;
}

static bool locate_on_hub(const ls_hub_name *name, const ls_hub_settings *settings, unsigned parts,
                          bool refresh, ls_progress progress, ls_location *location,
                          ls_error *error) {
    if (!settings->cache)
        return ls_fail(error, "there is no place for the cache; set HF_HOME");
    if (*location->commit && !ls_is_commit(location->commit))
        return ls_fail(error, "\"%.40s\" is not a commit", location->commit);
    ls_hub_cache cache = ls_hub_cache_open(settings->cache, name->repository);
    snapshot s = {.cache = &cache, .progress = progress};
    memcpy(s.commit, location->commit, sizeof s.commit);
    bool ok = find_snapshot(&s, settings, name, parts, refresh, error);
    if (ok) {
        char *folder = ls_hub_cache_path(&cache, s.commit, NULL);
        ok = set_folder(location, folder, error);
        memcpy(location->commit, s.commit, sizeof s.commit);
        free(folder);
    }
    ls_hub_cache_close(&cache);
    return ok;
}

static bool locate(const char *model, unsigned parts, bool refresh, ls_progress progress,
                   ls_location *location, ls_error *error) {
    struct stat status;
    if (!*location->commit && stat(model, &status) == 0)
        return S_ISDIR(status.st_mode)
                   ? set_folder(location, model, error)
                   : ls_fail(error,
                             "this is a file; name a folder with config.json and safetensors "
                             "weights (Lockstep does not read GGUF)");
    int reason = errno;
    ls_hub_name name;
    if (!ls_parse_hub_name(model, &name))
        return ls_fail(error,
                       "%s, and not a hub name of the form owner/name or owner/name@revision",
                       reason == EACCES ? strerror(reason) : "no such folder");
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
