/* Combines the ranks' hashes of the weights. Reading a piece of a tensor adds it to `tensor->hash`,
 * in which `contents` is a hash of the bytes, and `coverage` a hash of which bytes have been read
 * and how often, or 0 if none have. */
#include "engine/runtime/weights_digest.h"

#include <stdlib.h>

#include "base/host.h"

enum { CHUNK_BYTES = 1 << 18 };

/* Collective. Merges the ranks' hashes of each tensor into `merged`. If neighbouring ranks have
 * read the very same bytes, as they do for a replicated tensor, only the first of them counts. */
static void merge_across_ranks(ls_group *group, const ls_checkpoint *checkpoint,
                               size_t tensor_count, ls_tensor_hash *merged) {
    int ranks = ls_group_self(group)->ranks;
    ls_tensor_hash *all = ls_alloc(ranks * tensor_count, sizeof *all); /* [rank][tensor] */
    for (size_t i = 0; i < tensor_count; i++)
        merged[i] = *ls_checkpoint_tensor(checkpoint, i)->hash;
    ls_group_all_gather(group, merged, all, tensor_count * sizeof *all);
    memcpy(merged, all, tensor_count * sizeof *all);
    for (size_t i = tensor_count; i < ranks * tensor_count; i++) /* from rank 1 on */
        if (all[i].coverage != all[i - tensor_count].coverage)
            ls_tensor_hash_merge(&merged[i % tensor_count], all[i]);
    free(all);
}

/* Hashes a tensor afresh. Each rank reads an equal share of its bytes, and keeps nothing but their
 * hash. */
static bool read_share_again(ls_group *group, const ls_tensor *tensor, ls_error *error) {
    const ls_rank_info *rank_info = ls_group_self(group);
    size_t offset = tensor->bytes * rank_info->rank / rank_info->ranks;
    size_t end = tensor->bytes * (rank_info->rank + 1) / rank_info->ranks;
    char *chunk = ls_resize(NULL, CHUNK_BYTES, 1);
    *tensor->hash = (ls_tensor_hash){0};
    bool ok = true;
    for (; ok && offset < end; offset += CHUNK_BYTES) {
        ok = ls_tensor_read_bytes(tensor, offset, LS_MIN(end - offset, CHUNK_BYTES), chunk, error);
        ls_group_note_progress(group); /* for the watchdog */
    }
    free(chunk);
    return ok;
}

/* Mixes a tensor's name, type and shape into the hash of its bytes. */
static uint64_t digest_tensor(const ls_tensor *tensor, ls_tensor_hash hash) {
    const char *labels[] = {tensor->name, tensor->type_name, tensor->shape};
    uint64_t digest = ls_mix(hash.contents);
    for (int i = 0; i < LS_COUNT(labels); i++)
        digest = ls_digest(digest, labels[i], strlen(labels[i]));
    return digest;
}

bool ls_digest_weights(ls_group *group, const ls_checkpoint *checkpoint, uint64_t *digest,
                       ls_error *error) {
    size_t tensor_count = ls_checkpoint_tensor_count(checkpoint);
    ls_tensor_hash *merged = ls_alloc(tensor_count, sizeof *merged);
    merge_across_ranks(group, checkpoint, tensor_count, merged);

    /* The loader reads a few small tensors in overlapping pieces, such as FP8 scales, or KV heads
     * that are replicated unevenly. Only those have to be read a second time. */
    bool ok = true;
    for (size_t i = 0; ok && i < tensor_count; i++) {
        const ls_tensor *tensor = ls_checkpoint_tensor(checkpoint, i);
        if (merged[i].coverage != 0 && !ls_tensor_hash_is_complete(merged[i], tensor->bytes))
            ok = read_share_again(group, tensor, error);
    }
    ok = ls_group_all_ok(group, ok, error);
    merge_across_ranks(group, checkpoint, tensor_count, merged);

    *digest = 0;
    for (size_t i = 0; i < tensor_count; i++)
        if (merged[i].coverage != 0) /* a tensor that no rank has read cannot change a result */
            *digest += digest_tensor(ls_checkpoint_tensor(checkpoint, i), merged[i]);
    free(merged);
    return ok;
}
