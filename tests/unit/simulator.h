/* Drives a scheduler and a fake device as the engine would. Every sample is checked against the
 * value that its sequence's tokens alone determine. */
#ifndef LOCKSTEP_TESTS_UNIT_SIMULATOR_H
#define LOCKSTEP_TESTS_UNIT_SIMULATOR_H

#include "tests/unit/device.h"

enum { MAX_REQUESTS = 400 };

typedef struct simulated_request simulated_request;

typedef struct {
    int prompt_tokens, max_tokens;
    int stop_after; /* new tokens, as if an end token came; 0: never */
    /* The prompt has `shared_tokens` of the common prefix `prefix_id`, and then tokens of its own.
     */
    int prefix_id, shared_tokens;
    /* A request that has ended, or NULL. Its prompt and reply then replace the common prefix. */
    const simulated_request *earlier_turn;
    int tenant, samples, beams, priority;
    bool scores;      /* it asks for prompt logprobs */
    bool biased;      /* it has a logit bias, and so a penalty state */
    bool constrained; /* its drafts are forced and trimmed at random */
} request_spec;

struct simulated_request {
    request_spec spec;
    ls_sequence_group *group; /* NULL once it has ended */
    int samples_left, beams_sampled, scores, cached_tokens;
    int first_token_step, last_token_step, longest_gap_steps;
    int32_t *tokens; /* once it has ended: its first sequence's prompt and reply */
    int token_count;
};

typedef struct {
    int64_t arrivals, cancels, forks, preemptions, swap_outs, swap_ins, evictions, reuses, rows;
    int64_t accepted_drafts, rejected_drafts, copies;
    int64_t snapshots; /* that prefill chunks took */
    int64_t partial_page_reuses;
    int most_pages; /* the most that the first context-parallel rank held at once */
} event_counts;

typedef struct {
    ls_schedule_settings settings;
    bool overlaps; /* a step is scheduled while the one before it is in flight */
    ls_scheduler *scheduler;
    device *device;
    simulated_request requests[MAX_REQUESTS];
    int request_count, live_requests, steps;
    event_counts events;
    bool rejects_all_drafts; /* as if the drafter were always wrong; not for penalties */
    const char *fault;

    void *step;
    ls_step_shape shape; /* of the last step */
    device_sample *results[LS_STEPS_IN_FLIGHT];
    int samples[LS_STEPS_IN_FLIGHT], next_step_index, steps_in_flight;
} simulator;

ls_schedule_settings settings_for(int slots, int rows, int context_pages, int pages);
/* The costs on a device where so many rows take as long as reading the weights. */
ls_step_costs costs_with_free_rows(int free_rows);
/* Makes a pass of the model drafter cost this fraction of a step without drafts. */
void set_drafter_share(ls_step_costs *costs, double share);

/* Fills in the vocabulary and the constraint hooks, and the limits `samples`, `cp_size` and
 * `tables` if they are 0. */
simulator *simulator_create(ls_schedule_settings settings, bool overlaps);
/* Checks that every request ends, that nothing went wrong and that no page is still held. Then
 * frees the simulator. */
event_counts simulator_finish(simulator *self);

simulated_request *simulator_add(simulator *self, request_spec spec);
void simulator_cancel(simulator *self, simulated_request *request);
void simulator_step(simulator *self);
/* Steps until no request is left. */
void simulator_drain(simulator *self);

#endif
