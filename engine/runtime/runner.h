/* The model runner: runs steps on this rank's device. A step is the forward pass and then sampling.
 * A decode-only step replays them as CUDA graphs. If it has masks or drafts, each is a graph of
 * its own, so that the host can work out the masks while the forward pass runs. */
#ifndef LOCKSTEP_ENGINE_RUNTIME_RUNNER_H
#define LOCKSTEP_ENGINE_RUNTIME_RUNNER_H

#include "engine/draft/drafter.h"
#include "engine/model/pass.h"
#include "engine/runtime/graphs.h"
#include "engine/schedule/step.h"

typedef struct {
    ls_pass pass;
    ls_drafter *drafter; /* NULL unless a model drafts; the shard owns it */
    ls_step_limits limits;
    ls_sampling sampling;
    bool on_gpu;
    ls_page_pool offload; /* the KV cache's offload pool, in pinned host memory */

    /* Device memory. */
    void *workspace;
    void *step; /* the current ls_step's arrays */
    int32_t *page_table;
    uint32_t *masks;              /* `sampling.masks` */
    uint32_t *checksum;           /* the output of the memory bandwidth measurement */
    ls_top_logit *all_top_logits; /* [rank][sample][top_count] */

    /* Pinned host memory, one set for each fence: a step to upload, and its downloaded results. */
    void *staged_steps[LS_FENCES];
    uint32_t *staged_masks[LS_FENCES];
    ls_sampled_token *staged_tokens[LS_FENCES];
    ls_top_logit *staged_top_logits[LS_FENCES];
    uint64_t *staged_clocks[LS_FENCES];

    ls_graph_cache graphs;
    bool has_graphs; /* for all padded shapes; false on a device without graphs */
} ls_runner;

/* Prepares a runner for ls_runner_lay_out, which needs no device or collectives. The caller sets
 * those in `pass` before warming up. */
void ls_runner_init(ls_runner *runner, const ls_model *model, bool on_gpu, int ranks,
                    const ls_step_limits *limits);
/* Places the runner's device buffers in `scratch`, and its pinned host buffers in `staging`. On
 * arenas that have no memory yet, this only adds up their sizes. */
void ls_runner_lay_out(ls_runner *runner, ls_arena *scratch, ls_arena *staging);

/* Collective. Initialises the buffers, has NCCL make every connection that a step can need, and
 * captures graphs for each padded shape.
 * It fills `notice` if a kernel has failed its start-up check and a slower one takes its place. */
bool ls_runner_warm_up(ls_runner *runner, ls_error *notice, ls_error *error);
/* Accepts a zeroed runner. */
void ls_runner_free(ls_runner *runner);

/* Collective. Launches the step in staged_steps[fence], without waiting for a GPU. After
 * ls_runner_wait on that fence, its results are in the other staged_ arrays. */
void ls_runner_start(ls_runner *runner, int fence, const ls_step_shape *shape);
/* Collective. These two do the same in two calls, for a step whose samples have masks. `masks` is
 * [mask][ls_mask_words(vocabulary)], and need not outlive the call. */
void ls_runner_start_forward(ls_runner *runner, int fence, const ls_step_shape *shape);
void ls_runner_start_sampling(ls_runner *runner, int fence, const ls_step_shape *shape,
                              const uint32_t *masks, int mask_count);
/* Waits for the step that was started on `fence`. Returns false if the device or a collective has
 * failed. */
bool ls_runner_wait(ls_runner *runner, int fence, ls_error *error);

/* Waits for all work that the device has been given. `fence` must not be in use by a step. */
bool ls_runner_drain(ls_runner *runner, int fence, ls_error *error);

#endif
