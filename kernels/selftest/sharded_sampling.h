/* Runs one step's sampling as several ranks would, but on one device. The host does the work of the
 * collectives. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_SHARDED_SAMPLING_H
#define LOCKSTEP_KERNELS_SELFTEST_SHARDED_SAMPLING_H

#include "kernels/selftest/harness.h"

enum { MAX_SHARDS = 5 };

/* A step's sampling inputs over the whole vocabulary, on the host, and how they are sharded. */
typedef struct {
    int shards;
    /* Shard i has the tokens in [shard_bounds[i], shard_bounds[i + 1]). */
    int shard_bounds[MAX_SHARDS + 1];
    int sample_count;
    ls_sampling_params *samples;
    float *logits; /* [sample][vocabulary] */
    int top_count; /* 0 for no top logits */
    int slots;
    ls_token_penalty *penalty_state; /* [slot][vocabulary] */
    int32_t *last_sampled;           /* [slot][LS_MAX_DECODE_ROWS] */
    bool *allowed; /* the masks, [sample_count][vocabulary]; may be NULL if no sample has one */
    int32_t *token_map; /* [vocabulary], or NULL */
} sampling_setup;

static inline int vocabulary_size(const sampling_setup *setup) {
    return setup->shard_bounds[setup->shards];
}

/* Returns the sample's mask, or NULL if it has none. */
static inline bool *allowed_tokens(const sampling_setup *setup, const ls_sampling_params *sample) {
    return sample->masked ? setup->allowed + (size_t)sample->mask_index * vocabulary_size(setup)
                          : NULL;
}

/* Runs all the sampling operations, and returns a host copy of each shard's results. `samples`,
 * `logits` and `gathered_candidates` are left out, and `max_scores` holds the values from before
 * the all-reduce. Whatever no operation wrote is POISON. */
const ls_sampling *run_sharded_sampling(const sampling_setup *setup);

#endif
