/* The bytes that one sequence keeps in the cache, with the model's own attention or with another
 * design. They are those of one copy, and are not rounded up to pages. */
#ifndef LOCKSTEP_ENGINE_PLAN_SEQUENCE_BYTES_H
#define LOCKSTEP_ENGINE_PLAN_SEQUENCE_BYTES_H

#include "engine/config/config.h"
#include "lockstep/plan.h"

/* The bytes of one KV head in a LS_FULL_ATTENTION or LS_SLIDING_WINDOW layer, for a sequence of
 * `tokens`. With MLA, that head is the latent. */
size_t ls_kv_head_bytes(const ls_config *config, ls_cache_type type, int kind, int tokens);

/* The bytes of a sequence's keys, values and recurrent state. ls_planner_sequence_bytes explains
 * `kv_heads`. */
size_t ls_sequence_bytes(const ls_config *config, ls_cache_type type, int kv_heads, int tokens);

#endif
