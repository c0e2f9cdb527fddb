/* Runs one step's sampling as several ranks would, all on one device, with the host in the place of
 * the collectives. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_SHARDED_SAMPLING_H
#define LOCKSTEP_KERNELS_SELFTEST_SHARDED_SAMPLING_H

#include "kernels/selftest/rig.h"

enum { MAX_SHARDS = 5 };

/* The operands over the whole vocabulary, on the host. */
typedef struct {
    int shards;
    int cuts[MAX_SHARDS + 1]; /* shard i holds the tokens from cuts[i] to before cuts[i + 1] */
    int sample_count;
    ls_sampling_params *samples;
    float *logits; /* [sample][vocabulary] */
    int top_count; /* 0: no shortlists */
    int slots;
    ls_token_penalty *penalty_state; /* [slot][vocabulary] */
} election;

static inline int vocabulary_of(const election *e) {
    return e->cuts[e->shards];
}

/* Returns each shard's operands as they end up, on the host: without draws, logits or ballot, and
 * with the peaks as they were before their reduction. What no operation wrote is poison. */
const ls_sampling *hold_election(const election *e);

#endif
