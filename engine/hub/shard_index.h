/* The index of a sharded safetensors checkpoint, which says which file holds each tensor. The hub
 * reads it to know what to download, and the checkpoint reader to know what to open. */
#ifndef LOCKSTEP_ENGINE_HUB_SHARD_INDEX_H
#define LOCKSTEP_ENGINE_HUB_SHARD_INDEX_H

#include <stddef.h>

#include "lockstep/error.h"

#define LS_WEIGHTS_FILE "model.safetensors"
/* llm-compressor puts a model's multi-token prediction layers beside that file, in this one. */
#define LS_MTP_WEIGHTS_FILE "model_mtp.safetensors"
#define LS_SHARD_INDEX_FILE "model.safetensors.index.json"

/* The names of the shard files, each once, in the order in which the index first mentions them.
 * The checkpoint digest depends on that order. */
typedef struct {
    char **files;
    size_t count;
} ls_shard_index;

/* Reads the index in `folder`. It refuses one that names no shard, or a shard in another folder.
 * Free the index also after a failure. */
bool ls_shard_index_read(const char *folder, ls_shard_index *index, ls_error *error);
void ls_shard_index_free(ls_shard_index *index);

#endif
