/* The scheduler's part in benchmarks (ls_trial in lockstep/measure.h). To time prefill and decode
 * apart, a trial pauses all decoding while any prompt is unfinished (`prefill_first`). It does that
 * only by lowering each sequence's step_token_limit, the position before which it stops computing,
 * so the rest of the scheduler knows nothing of trials. A dummy prefill (`hollow_prefill`) fills
 * the KV cache with made-up values instead of running the model. */
#include <limits.h>

#include "engine/schedule/state.h"

void ls_scheduler_set_trial(ls_scheduler *scheduler, ls_trial trial) {
    scheduler->trial = trial;
    ls_sequence *sequence = NULL;
    TAILQ_FOREACH (sequence, &scheduler->running, link)
        sequence->step_token_limit = INT_MAX;
}

/* Whether the sequence is in the prefill for which the others are paused. A dummy prefill stops
 * before the prompt's last token, which is computed in earnest because it is sampled from. A
 * paused beam computes nothing: it gets the prompt's pages by forking from the first beam. */
static bool is_prefilling(ls_trial trial, const ls_sequence *sequence) {
    const ls_sequence_group *group = sequence->group;
    int end = trial.hollow_prefill ? ls_last_prompt_position(group) : group->prompt_length;
    return sequence->pages.computed_tokens < end && !sequence->beam_paused;
}

void ls_apply_trial(ls_scheduler *scheduler) {
    ls_trial trial = scheduler->trial;
    scheduler->shape.timed = trial.times_phases; /* the device then times each part of the step */
    if (!trial.prefill_first && !trial.hollow_prefill)
        return;

    bool any_prefilling = false;
    ls_sequence *sequence = NULL;
    TAILQ_FOREACH (sequence, &scheduler->running, link)
        any_prefilling |= is_prefilling(trial, sequence);
    scheduler->shape.dummy_prefill = any_prefilling && trial.hollow_prefill;

    TAILQ_FOREACH (sequence, &scheduler->running, link) {
        if (any_prefilling && !is_prefilling(trial, sequence))
            sequence->step_token_limit = 0;
        else if (scheduler->shape.dummy_prefill)
            sequence->step_token_limit = ls_last_prompt_position(sequence->group);
        else
            sequence->step_token_limit = INT_MAX;
    }
}
