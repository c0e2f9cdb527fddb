/* The inside of a scheduler. jobs.c keeps the jobs, admission.c decides which sequences hold pages,
 * and compose.c makes a step of those. */
#ifndef LOCKSTEP_ENGINE_SCHEDULE_STATE_H
#define LOCKSTEP_ENGINE_SCHEDULE_STATE_H

#include "engine/schedule/prefix_groups.h"

TAILQ_HEAD(ls_sequences, ls_sequence);

struct ls_scheduler {
    ls_schedule_settings settings;
    ls_trial trial;
    ls_pool *pool;
    TAILQ_HEAD(, ls_job) jobs;
    struct ls_sequences active, waiting; /* oldest first */
    int waiting_count;                   /* with the dormant ones */
    int *free_slots, free_slot_count;
    ls_sample_owner *flights[LS_STEPS_IN_FLIGHT]; /* [sample] */
    ls_counters counters;

    int *spare; /* [cp_rank] pages that are available and not promised */
    /* The head of the queue did not fit, and nothing has happened since that could change that. */
    bool stuck;
    uint64_t jobs_added;

    /* The step being composed: its shape so far, and its lists of changes. */
    ls_step_shape shape;
    ls_step lists;
    ls_moves copies, loads, stores;
    int rows_left, scores_left, bulk_writes_left;
    ls_decoder_row *decoders; /* [slot] */
    uint32_t *seen;           /* [vocabulary], zeros between uses */
};

static inline int ls_frequency_set(const ls_scheduler *scheduler, int length) {
    int short_tokens = scheduler->settings.limits.short_tokens;
    return short_tokens > 0 && length > short_tokens;
}

/* Whether its next rows only fill the cache. A prompt's last one is real, since it is drawn from.
 */
static inline bool ls_in_dummy_prefill(const ls_scheduler *scheduler, const ls_sequence *sequence) {
    return scheduler->trial.hollow_prefill &&
           sequence->pages.tokens < sequence->job->prompt_count - 1;
}

/* The rows that a sequence could be given now. */
static inline int ls_backlog(const ls_scheduler *scheduler, const ls_sequence *sequence) {
    const ls_job *job = sequence->job;
    int length = sequence->count + sequence->drawn;
    if (sequence->parked || length == job->max_count ||
        ls_frequency_set(scheduler, length) != sequence->frequency_set)
        return 0;
    /* The prompt's last token gives the first draw, so each sample runs that one itself. */
    bool stops_short =
        (job->dormant > 0 && !job->of_beams) || ls_in_dummy_prefill(scheduler, sequence);
    int goal = stops_short ? job->prompt_count - 1 : length;
    return LS_MAX(goal - sequence->pages.tokens, 0);
}

/* Empties a sequence's pages, and readies them for its tokens. */
void ls_begin_pages(ls_scheduler *scheduler, ls_sequence *sequence);
/* Moves a sequence to a stage and its list. One that was active gives up its pages and slot. */
void ls_set_stage(ls_scheduler *scheduler, ls_sequence *sequence, int stage);
void ls_index_pages(ls_scheduler *scheduler, ls_sequence *sequence);
/* ls_pages_catch_up, as far as the sequence may go. */
bool ls_catch_up(ls_scheduler *scheduler, ls_sequence *sequence, ls_moves *loads);
void ls_count_cached(ls_scheduler *scheduler, ls_sequence *sequence);

/* Suspends and admits sequences, so that every active one can have the pages for its backlog. */
void ls_admit(ls_scheduler *scheduler);

#endif
