/* Samples from a forward pass's logits, which are sharded by vocabulary and are never gathered.
 * kernels/sampling.h explains the algorithm. */
#ifndef LOCKSTEP_ENGINE_MODEL_SAMPLER_H
#define LOCKSTEP_ENGINE_MODEL_SAMPLER_H

#include "engine/model/pass.h"

/* Points `sampling` at the pass's logits and tokens, which must have been laid out, and places its
 * intermediate results and `sampled` in the arena. The penalty state, the masks and the top logits
 * are left to the caller. */
void ls_sampler_lay_out(ls_sampling *sampling, const ls_pass *pass, int ranks, size_t samples,
                        ls_arena *arena);

/* Collective. Launches the sampling of `sampling->samples`. `filters` says whether any of them uses
 * top-k, top-p or min-p, and bit i of `passes` whether any needs pass i of the radix select. */
void ls_sample(const ls_pass *pass, const ls_sampling *sampling, bool filters, unsigned passes);

#endif
