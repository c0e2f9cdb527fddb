/* A scheduler, a make-believe device, and the engine's part between them. Every draw is checked
 * against what its sequence's tokens alone say that it must be. */
#ifndef LOCKSTEP_TESTS_UNIT_SIMULATOR_H
#define LOCKSTEP_TESTS_UNIT_SIMULATOR_H

#include "tests/unit/device.h"

enum { MOST_JOBS = 400 };

typedef struct {
    int prompt_tokens, max_tokens;
    int stop_after; /* new tokens, as if an end token came; 0: never */
    /* The prompt is `shared_tokens` of a story that other jobs tell too, and then its own. */
    int story, shared_tokens;
    int tenant, samples, beams;
    bool scores, biased;
} job_order;

typedef struct {
    job_order order;
    ls_job *job; /* NULL once it has ended */
    int samples_left, beams_in, scores, cached_tokens;
    int first_token_step, last_token_step, longest_gap_steps;
} simulated_job;

typedef struct {
    int64_t arrivals, cancels, forks, preemptions, stores, loads, evictions, reuses, rows;
    int most_pages; /* that the first member had to hold at once */
} event_counts;

typedef struct {
    ls_schedule_settings settings;
    bool overlaps;
    ls_scheduler *scheduler;
    device *device;
    simulated_job jobs[MOST_JOBS];
    int job_count, live_jobs, steps;
    event_counts events;
    const char *fault;

    void *step;
    ls_step_shape shape; /* of the last step */
    uint64_t *hashes[LS_STEPS_IN_FLIGHT];
    int samples[LS_STEPS_IN_FLIGHT], next_flight, flights;
} simulator;

/* Fills in the vocabulary, and the draws, members and tables if they are 0. */
simulator *simulator_create(ls_schedule_settings settings, bool overlaps);
/* Checks that every job ends, that nothing went wrong and that no page is still held. */
event_counts simulator_finish(simulator *self);

simulated_job *simulator_add(simulator *self, job_order order);
void simulator_cancel(simulator *self, simulated_job *job);
void simulator_step(simulator *self);
/* Steps until no job is left. */
void simulator_drain(simulator *self);

#endif
