/* Checks that the ranks agree. ls_group_all_ok returns whether a check has passed on all ranks, and
 * otherwise gives them all the error of the lowest rank that failed. */
#include "engine/runtime/agreement.h"

#include <stdlib.h>

#include "base/fields.h"
#include "base/host.h"
#include "base/numbers.h"
#include "engine/draft/draft_model.h"
#include "parallel/group/group.h"

/* Threads, binding and the models' paths may differ by node. */
bool ls_agree_on_settings(ls_group *group, const ls_settings *settings, ls_error *error) {
    const struct {
        const char *name;
        uint64_t value;
    } must_match[] = {
        {"--device", settings->device},
        {"--replicas", settings->replicas},
        {"--all-reduce", settings->all_reduce},
        {"--deterministic", settings->determinism},
        {"--sequence-parallel-tokens", settings->sequence_parallel_tokens},
        {"--share-gpu", settings->share_gpu},
        {"--max-context", settings->max_context},
        {"--max-batch", settings->max_batch},
        {"--max-step-tokens", settings->max_step_tokens},
        {"--kv-memory", settings->kv_bytes},
        {"--kv-offload", settings->kv_offload_bytes},
        {"--kv-layout", settings->kv_layout},
        {"--weights", settings->weights},
        {"--kv-dtype", settings->kv_type},
        {"--no-prefix-cache", settings->no_prefix_cache},
        {"--draft", ls_draft_choice_of(settings)},
        {"--draft-weights", settings->draft_weights},
        {"--draft-tokens", settings->draft_tokens},
        {"--dummy-weights", settings->dummy_weights},
        {"--layers", settings->reshaping.layers},
        {"--kv-heads", settings->reshaping.kv_heads},
        {"--mla-latent", settings->reshaping.latent},
        {"--full-attention-interval", settings->reshaping.full_attention_interval},
        {"most_sequences", settings->most_sequences},
        {"position_limit", settings->position_limit},
    };
    /* Each comparison is collective, so all of them run even after a mismatch. */
    bool ok = true;
    for (int i = 0; i < LS_COUNT(must_match); i++)
        if (!ls_group_matches_rank_0(group, must_match[i].value) && ok)
            ok =
                ls_fail(error, "its %s is not rank 0's; start all ranks alike", must_match[i].name);
    return ls_group_all_ok(group, ok, error);
}

bool ls_agree_on_digest(ls_group *group, const char *what, const char *folder, uint64_t digest,
                        ls_error *error) {
    bool ok = ls_group_matches_rank_0(group, digest) ||
              ls_fail(error, "the %s in %s differ from rank 0's; give all ranks one checkpoint",
                      what, folder);
    return ls_group_all_ok(group, ok, error);
}

uint64_t ls_digest_config(const char *folder, const char *quantisation_file) {
    const char *const names[] = {"config.json", "generation_config.json", quantisation_file};
    uint64_t digest = 0;
    for (int i = 0; i < LS_COUNT(names) && names[i]; i++) {
        /* A file that is missing or unreadable gives NULL, which is digested too. */
        json_t *object = ls_load_object(folder, names[i], &(ls_error){0});
        digest = ls_digest_json(digest, object);
        json_decref(object);
    }
    return digest;
}
