/* A request's state on the rank that schedules it. */
#ifndef LOCKSTEP_ENGINE_RUNTIME_REQUESTS_H
#define LOCKSTEP_ENGINE_RUNTIME_REQUESTS_H

#include "engine/runtime/constraints.h"
#include "engine/runtime/events.h"
#include "engine/runtime/mask_budget.h"
#include "engine/schedule/beams.h"
#include "engine/schedule/scheduler.h"

/* What is needed to turn a request's samples into events. It is its group's `owner`. */
typedef struct {
    int32_t *stop_tokens; /* sorted, with the model's end tokens unless those are ignored */
    int stop_token_count;
    int max_tokens;
    ls_beams *beams;             /* or NULL */
    ls_constraints *constraints; /* or NULL */
    ls_mask_debt *mask_debts;    /* [choice]; only with constraints */
    ls_event_stream events;
} ls_request_state;

static inline ls_choice_output ls_output_of(const ls_sequence *sequence) {
    const ls_sequence_group *group = sequence->group;
    return (ls_choice_output){.choice = (int)(sequence - group->sequences),
                              .tokens = sequence->tokens + group->prompt_length,
                              .token_count = sequence->token_count - group->prompt_length};
}

#endif
