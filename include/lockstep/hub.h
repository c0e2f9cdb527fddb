/* Finding a model on disk, and downloading it from the Hugging Face hub into the standard cache.
 * None of this needs MPI, a group or an engine. HF_HOME, HF_TOKEN, HF_HUB_OFFLINE and the other
 * environment variables in docs/hub.md apply as they do to huggingface_hub. */
#ifndef LOCKSTEP_HUB_H
#define LOCKSTEP_HUB_H

#include "lockstep/error.h"
#include "lockstep/progress.h"

LS_BEGIN_PUBLIC

/* The parts of a model that a caller can ask for. Combine them with `|`. */
enum {
    /* config.json, and generation_config.json if the model has one. */
    LS_HUB_CONFIG = 1,
    /* Whichever of tokenizer.json (or else tiktoken.model), tokenizer_config.json,
     * special_tokens_map.json, added_tokens.json, chat_template.jinja, chat_template.json,
     * processor_config.json and the .jinja files in additional_chat_templates the model has. */
    LS_HUB_TOKENIZER = 2,
    /* model.safetensors, or else model.safetensors.index.json and the shards that it names. */
    LS_HUB_WEIGHTS = 4,
    LS_HUB_ALL = LS_HUB_CONFIG | LS_HUB_TOKENIZER | LS_HUB_WEIGHTS
};

/* Where a model is on disk. The caller owns it and zeroes it before its first use. It holds no
 * resource, so there is nothing to free. */
typedef struct {
    char folder[4096];
    char commit[41]; /* the version of a hub model; empty for a local folder */
} ls_location;

/* Finds `model`, downloads whichever of its `parts` the cache lacks, and fills in `location`.
 *
 * `model` is a local folder, or a hub name: "owner/name" or "owner/name@revision". An existing
 * folder takes precedence, and is returned without a check of its contents.
 *
 * If `location` already has a commit, that version is used. So passing one location to several
 * calls, or copying its commit to other ranks, gives all of them the same version. Otherwise the
 * cached version is used, with no network request if the cache has the parts. If the cache does not
 * show whether the model has some optional file, the hub is asked; if that fails, the cached files
 * are used. With `refresh`, the hub is asked for its newest version first; if the hub cannot be
 * reached, a cached version that has the parts is used.
 *
 * The call blocks until the files are on disk, which includes waiting out the hub's rate limit.
 * `progress` is called on the calling thread, with the name of the file that is being downloaded,
 * and with a notice of each such wait and each fallback to the cache. No argument is kept after the
 * call returns. Any number of processes may call this at once on one cache. Where flock works
 * between them, each file is downloaded only once.
 *
 * On failure it returns false and leaves `location` unchanged. The version that was cached before
 * stays in use, and a later call resumes any partial download. */
bool ls_hub_locate(const char *model, unsigned parts, bool refresh, ls_progress progress,
                   ls_location *location, ls_error *error);

LS_END_PUBLIC

#endif
