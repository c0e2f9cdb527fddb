/* Sizes a run from the model's config and each rank's free memory: the batch limits, the KV cache
 * and each rank's bytes. The engine sizes itself with this code, and lockstep/plan.h offers it to
 * users. */
#ifndef LOCKSTEP_ENGINE_PLAN_PLAN_H
#define LOCKSTEP_ENGINE_PLAN_PLAN_H

#include "engine/runtime/shard.h"
#include "lockstep/plan.h"

/* What one pass of a model drafter does on a rank. */
typedef struct {
    double bytes, token_flops; /* of its matrices, with the output head */
    double cache_share;        /* the size of its KV cache, as a fraction of its target's */
    int layers;
} ls_drafter_work;

/* Page counts are per rank. All ranks get the same count, set by the one with the least room. */
typedef struct {
    ls_step_limits limits;
    int context_tokens;
    int pages, host_pages; /* of the KV cache, and of its offload space in host memory */
    int room_pages;        /* what --kv-memory gives, or else all that the memory could hold */
    size_t page_bytes;     /* on the rank with the most KV heads */
    size_t reserve_bytes;  /* left to libraries on each rank */
    int64_t parameters;
    ls_weight_format weight_format; /* of most of the layers' weights */
    ls_weight_format dense_format;  /* of most of those that are not routed experts' */
    int sequence_parallel_tokens;   /* the fewest rows of a prefill step that sends bf16 */
    ls_drafter_work drafter;        /* all zeros unless a model drafts */
    ls_rank_summary *ranks;
} ls_plan;

/* Whether Lockstep may choose or suggest the striped layout. It is the same as the replicated one
 * if the ranks divide the KV heads, and its merge of partial outputs depends on the rank count. */
bool ls_may_stripe(const ls_plan_inputs *inputs);
/* Returns the KV layout that the settings ask for, or for LS_LAYOUT_AUTO the one that it stands
 * for. The result depends on the inputs alone, so all ranks get the same. Put it in the inputs'
 * settings before you pass them to the calls below. */
ls_layout ls_choose_layout(const ls_plan_inputs *inputs);

/* Sizes the run into `plan`, which is zeroed or holds an earlier plan. Returns false if the run
 * does not fit; the plan then still says what each rank would need. Free it in either case. */
bool ls_make_plan(const ls_plan_inputs *inputs, ls_plan *plan, ls_error *error);
/* Plans the same run with the striped KV layout, in which ranks that share a KV head split its
 * pages instead of each keeping a copy. Returns false, and leaves `striped` with no pages, unless
 * that holds more tokens than `plan`. */
bool ls_plan_striped(const ls_plan_inputs *inputs, const ls_plan *plan, ls_plan *striped);
/* Sets the plan's limits, context length and page counts, or returns false if the run does not fit.
 * This is the first half of ls_make_plan, for trying many inputs quickly; it leaves the ranks'
 * summaries incomplete. It looks only at the first `sized_ranks` ranks, so fewer than all of them
 * give an upper bound on the pages. */
bool ls_size_cache(const ls_plan_inputs *inputs, int sized_ranks, ls_plan *plan, ls_error *error);
void ls_plan_free(ls_plan *plan);

/* Returns the engine's public summary, without the fields that need a device. It points into the
 * plan and the config. */
ls_summary ls_summarise_plan(const ls_plan_inputs *inputs, const ls_plan *plan);

/* How many sequences of `tokens` are sure to fit at once in `pages` pages a rank, if their first
 * `shared_tokens` are the same. */
int64_t ls_plan_sequence_capacity(const ls_plan *plan, int pages, int tokens, int shared_tokens);
/* How many tokens `pages` pages a rank hold, counted in sequences of the longest context. The
 * length matters because sliding-window layers make long sequences cheaper for each token. */
int64_t ls_plan_token_capacity(const ls_plan *plan, int pages);

#endif
