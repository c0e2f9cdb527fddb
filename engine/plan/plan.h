/* The sizes of a run, from a config alone. The engine sizes itself with this, and `plan` prints it.
 */
#ifndef LOCKSTEP_ENGINE_PLAN_PLAN_H
#define LOCKSTEP_ENGINE_PLAN_PLAN_H

#include "engine/runtime/shard.h"

typedef struct {
    ls_step_limits limits;
    int context_tokens;
    int pages, host_pages; /* of each rank; as many as the tightest one has room for */
    int room_pages;        /* that --kv-memory gives, or else all that the memory could hold */
    size_t page_bytes;     /* on the rank with the most KV heads */
    size_t reserve_bytes;
    int64_t parameters;
    ls_rank_summary *ranks;
} ls_plan;

/* Refuses what the model rules out, whatever the memory. Applies the settings' position limit. */
bool ls_check_settings(ls_config *config, const ls_settings *settings, int ranks, ls_error *error);

int ls_default_batch(bool on_gpu);

/* Replaces a zeroed or an earlier plan. If the run does not fit, the plan still has its sizes. */
bool ls_make_plan(const ls_plan_inputs *inputs, ls_plan *plan, ls_error *error);
/* What striping would make of the same memory. False, and no pages, unless that is more. */
bool ls_plan_striped(const ls_plan_inputs *inputs, const ls_plan *plan, ls_plan *striped);
/* The first half of ls_make_plan, for trying many: it fills in no rank. */
bool ls_size_cache(const ls_plan_inputs *inputs, ls_plan *plan, ls_error *error);
void ls_plan_free(ls_plan *plan);

/* One copy of a sequence's cache, unrounded: with `other_kv_heads` 0 the model's own, else what it
 * would be with so many KV heads, or with DeepSeek's latent. */
enum { LS_AS_LATENT = -1 };
size_t ls_sequence_bytes(const ls_config *config, ls_cache_type type, int other_kv_heads,
                         int tokens);
/* What a decode step reads of one copy, which is more where layers share a cache, from the token
 * `first` on. */
size_t ls_attended_bytes(const ls_config *config, ls_cache_type type, int first, int tokens);

/* All that follows from the plan alone. It points into the plan and the config. */
ls_summary ls_summarise_plan(const ls_plan_inputs *inputs, const ls_plan *plan);

/* The sequences of a length, and the tokens of the longest ones, that so many pages on each rank
 * hold. */
int64_t ls_plan_sequences(const ls_plan *plan, int pages, int tokens);
int64_t ls_plan_tokens(const ls_plan *plan, int pages);

#endif
