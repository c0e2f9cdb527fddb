/* Runs steps on this rank's device: the forward pass, then sampling, as one graph where it can. */
#ifndef LOCKSTEP_ENGINE_RUNTIME_RUNNER_H
#define LOCKSTEP_ENGINE_RUNTIME_RUNNER_H

#include "engine/model/pass.h"
#include "engine/schedule/step.h"

typedef struct {
    ls_graph *kinds[2][2]; /* [filters][timed]; the timed ones are recorded when first needed */
} ls_graph_set;

typedef struct {
    ls_pass pass;
    ls_step_limits limits;
    ls_sampling sampling;
    bool on_gpu;
    ls_page_pool offload; /* in staging */

    /* Device memory. */
    void *workspace;
    void *step;
    int32_t *page_table;
    uint32_t *checksum;
    ls_top_logit *all_top_logits; /* [rank][sample][top_count] */

    /* Staging, for each fence: a step on its way in and its choices on their way out. */
    void *staged_steps[LS_FENCES];
    ls_sampled_token *staged_tokens[LS_FENCES];
    ls_top_logit *staged_top_logits[LS_FENCES];
    uint64_t *staged_clocks[LS_FENCES];

    ls_graph_set *graphs; /* [padded batch], or NULL */
} ls_runner;

/* The device and the collectives, which carving does not need, are set in `pass` later. */
void ls_runner_init(ls_runner *runner, const ls_model *model, bool on_gpu, int ranks,
                    const ls_step_limits *limits);
void ls_runner_lay_out(ls_runner *runner, ls_arena *scratch, ls_arena *staging);

/* Collective. Readies the carved memory, and records a graph for each padded batch size. */
bool ls_runner_warm_up(ls_runner *runner, ls_error *error);
/* Accepts a zeroed runner. */
void ls_runner_free(ls_runner *runner);

/* Collective. Starts the step in staged_steps[fence]; after ls_runner_wait, its choices are staged.
 */
void ls_runner_start(ls_runner *runner, int fence, const ls_step_shape *shape);
bool ls_runner_wait(ls_runner *runner, int fence, ls_error *error);

/* Waits for all the work that the device has been given, by way of a fence that is free. */
bool ls_runner_drain(ls_runner *runner, int fence, ls_error *error);

#endif
