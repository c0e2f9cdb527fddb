/* A sample is one token to be chosen. A decode span has a sample for its sequence's next token, and
 * one more for each of its drafts. Either all of a span's samples have masks, or none has. */
#include "engine/runtime/masks.h"

#include <stdlib.h>

#include "engine/runtime/engine.h"
#include "engine/runtime/requests.h"

static ls_constraints *constraints_of(const ls_sequence *sequence) {
    return ((const ls_request_state *)sequence->group->owner)->constraints;
}

static ls_mask_debt *debt_of(const ls_sequence *sequence) {
    const ls_request_state *request = sequence->group->owner;
    return &request->mask_debts[sequence - sequence->group->sequences];
}

static int forced_tokens(const ls_sequence *sequence, int32_t *tokens, int most) {
    return ls_constraints_forced_tokens(constraints_of(sequence), ls_output_of(sequence), tokens,
                                        most);
}

static int allowed_tokens(const ls_sequence *sequence, const int32_t *tokens, int count) {
    return ls_constraints_allowed_tokens(constraints_of(sequence), ls_output_of(sequence), tokens,
                                         count);
}

const ls_constraint_hooks ls_request_constraint_hooks = {forced_tokens, allowed_tokens};

/* Returns the sequences that owe time for their masks, in an array that the caller frees. */
static ls_sequence **list_debtors(const ls_engine *engine, size_t *count) {
    ls_sequence **debtors = NULL;
    size_t capacity = 0;
    for (ls_sequence_group *group = ls_scheduler_oldest_group(engine->scheduler); group;
         group = TAILQ_NEXT(group, link))
        for (int i = 0; constraints_of(group->sequences) && i < group->sequence_count; i++)
            if (debt_of(&group->sequences[i])->seconds > 0) {
                debtors = (ls_sequence **)ls_reserve((void *)debtors, &capacity, *count + 1,
                                                     sizeof(ls_sequence *));
                debtors[(*count)++] = &group->sequences[i];
            }
    return debtors;
}

static void renew_grammar_work(const ls_engine *engine) {
    for (ls_sequence_group *group = ls_scheduler_oldest_group(engine->scheduler); group;
         group = TAILQ_NEXT(group, link))
        if (constraints_of(group->sequences))
            ls_constraints_begin_step(constraints_of(group->sequences));
}

void ls_pause_slow_sequences(ls_engine *engine) {
    if (engine->constrained_requests > 0)
        renew_grammar_work(engine);
    if (!engine->has_mask_debts)
        return;
    size_t count = 0;
    ls_sequence **debtors = list_debtors(engine, &count);
    ls_mask_debt **debts = (ls_mask_debt **)ls_alloc(count, sizeof(ls_mask_debt *));
    for (size_t i = 0; i < count; i++)
        debts[i] = debt_of(debtors[i]);
    ls_repay_mask_debts(debts, count, &engine->mask_seconds_granted);
    engine->has_mask_debts = false;
    for (size_t i = 0; i < count; i++) {
        debtors[i]->paused = debt_of(debtors[i])->seconds > 0;
        engine->has_mask_debts |= debtors[i]->paused;
    }
    free((void *)debts);
    free((void *)debtors);
}

int ls_assign_masks(const ls_engine *engine, int fence, const ls_step_shape *shape) {
    if (engine->constrained_requests == 0)
        return 0;
    ls_step step = ls_step_at(engine->shard.runner.staged_steps[fence], shape);
    const ls_sample_owner *owners = ls_sample_owners(engine->scheduler, fence);
    int count = 0;
    for (int i = 0; i < shape->samples; i++) {
        const ls_sequence *sequence = owners[i].sequence;
        if (!sequence || owners[i].is_prompt_logprob || !constraints_of(sequence))
            continue;
        int span_position = step.rows[step.sample_rows[i]].position - owners[i].draft_index;
        if (ls_constraints_need_mask(constraints_of(sequence),
                                     span_position + 1 - sequence->group->prompt_length)) {
            step.samples[i].masked = true;
            step.samples[i].mask_index = count++;
        }
    }
    return count;
}

/* Copies the drafts of the span that begins with sample `first`, and returns their number. */
static int read_drafts(const ls_sampling_params *samples, int sample_count, int first,
                       int32_t drafts[LS_MAX_DECODE_ROWS]) {
    int count = 0;
    for (int i = first + 1; i < sample_count && samples[i].draft_index > 0; i++)
        drafts[count++] = samples[i].draft_token;
    return count;
}

void ls_fill_masks(ls_engine *engine, int fence, const ls_step_shape *shape, uint32_t *masks) {
    const ls_sampling_params *samples =
        ls_step_at(engine->shard.runner.staged_steps[fence], shape).samples;
    const ls_sample_owner *owners = ls_sample_owners(engine->scheduler, fence);
    size_t words = ls_mask_words(engine->config.vocabulary);
    double deadline = ls_seconds() + LS_MASK_SECONDS_PER_STEP;
    for (int i = 0; i < shape->samples; i++) {
        if (!samples[i].masked || samples[i].draft_index > 0)
            continue;
        int32_t drafts[LS_MAX_DECODE_ROWS];
        int draft_count = read_drafts(samples, shape->samples, i, drafts);
        uint32_t *span_masks = masks + samples[i].mask_index * words;
        const ls_sequence *sequence = owners[i].sequence;
        if (!sequence) { /* it has finished since the step was scheduled */
            memset(span_masks, 0xff, (1 + draft_count) * words * sizeof *masks);
            continue;
        }
        double start = ls_seconds();
        ls_constraints_fill_masks(constraints_of(sequence), ls_output_of(sequence), drafts,
                                  draft_count, deadline, span_masks);
        *debt_of(sequence) = ls_new_mask_debt(ls_seconds() - start, engine->mask_seconds_granted);
        engine->has_mask_debts = true;
    }
}
