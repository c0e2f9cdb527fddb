/* Runs a model drafter on this rank's device: a smaller model, an EAGLE-3 head or an MTP layer.
 *
 * The drafter's KV cache has a page for each of its target's, under the same id. It repeats every
 * update of the page tables and every copy of a page, so prefixes, forks, preemption and offload
 * need no bookkeeping of their own. Around each of the target's steps it runs:
 *
 *     before   one pass for each draft, which samples it into the slot's tokens on the device
 *     after    one pass that caches the step's rows, while the host commits the step
 *
 * A draft head caches all rows, which takes only its input and QKV projections. A smaller model
 * caches prefill chunks, and skips the decode steps that have none of its drafts. It catches up on
 * their tokens when the sequence next drafts. */
#ifndef LOCKSTEP_ENGINE_DRAFT_DRAFTER_H
#define LOCKSTEP_ENGINE_DRAFT_DRAFTER_H

#include "engine/draft/batches.h"
#include "engine/draft/draft_model.h"
#include "engine/model/pass.h"
#include "engine/runtime/graphs.h"

/* The pinned host memory from which one step's inputs are uploaded. */
typedef struct {
    void *page_updates; /* an ls_step with only the page table writes and the page moves */
    void *following, *catch_up, *drafting[LS_MAX_DECODE_ROWS]; /* each is an ls_draft_batch */
} ls_drafter_staging;

typedef struct {
    ls_model model;
    ls_pass pass;
    ls_sampling sampling;
    const ls_pass *target;
    ls_step_limits limits;
    ls_page_pool offload;

    /* Device memory. */
    void *page_updates, *following;
    void *batch;         /* of the current pass before the target's */
    int32_t *page_table; /* never striped */
    float *states;       /* a draft head's hidden states: [slot][ls_states_per_slot][hidden] */
    int32_t *token_map;  /* `sampling.token_map` */

    ls_drafter_staging staged[LS_FENCES];
    int32_t *staged_token_map;
    int *span_of_slot;             /* host scratch */
    ls_draft_batch next_to_follow; /* staged by ls_drafter_start_step */
    ls_graph_cache graphs;
    bool has_graphs;
} ls_drafter;

/* Describes the drafter's part on the target's rank, without any device memory. A draft head also
 * asks the target's pass for its hidden states. The drafter must not be moved afterwards. */
void ls_drafter_init(ls_drafter *drafter, const ls_draft_model *source, const ls_settings *settings,
                     ls_pass *target, const ls_step_limits *limits);
/* Accepts a zeroed drafter. */
void ls_drafter_free(ls_drafter *drafter);

/* Raises the limits of the device's workspace to the drafter's. Its weights must be laid out. */
void ls_drafter_raise_limits(const ls_drafter *drafter, ls_limits *limits);
/* Returns the memory that the drafter adds to each of the target's pages on this rank. */
size_t ls_drafter_page_bytes(const ls_drafter *drafter);
/* These place its buffers, after the target's have been placed. */
void ls_drafter_lay_out(ls_drafter *drafter, const ls_sampling *target_sampling, ls_arena *scratch,
                        ls_arena *staging, ls_arena *all_reduce);
void ls_drafter_lay_out_cache(ls_drafter *drafter, ls_arena *cache, int pages, ls_arena *offload,
                              int host_pages);

/* Gives the drafter the device and the collectives of its target, and if it is a head with a
 * smaller vocabulary, reads and uploads its token map. With dummy weights, its tokens are the
 * target's first. */
bool ls_drafter_attach(ls_drafter *drafter, ls_error *error);
/* Collective. The drafter's part of ls_runner_warm_up, once the device has its workspace. */
bool ls_drafter_warm_up(ls_drafter *drafter, ls_error *notice, ls_error *error);

/* A step makes these three calls. `staged_step` is the target's.
 *
 * The first comes before the target's upload, which converts the step to this rank's page ids. The
 * second is collective, and comes after that upload. The third is collective too, and comes after
 * the step's fence; it uses no staging, which the host may then reuse. */
void ls_drafter_start_step(ls_drafter *drafter, int fence, void *staged_step,
                           const ls_step_shape *shape);
void ls_drafter_propose(ls_drafter *drafter, int fence, void *staged_step,
                        const ls_step_shape *shape);
void ls_drafter_follow(ls_drafter *drafter);

#endif
