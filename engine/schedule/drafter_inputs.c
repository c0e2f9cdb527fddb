/* Tells a model drafter the tokens that it needs besides the step's rows. */
#include "engine/schedule/state.h"

/* Lists the tokens before `position` that the drafter lacks. If they are too many for one step, it
 * does without the oldest. */
static void write_skipped_tokens(const ls_step_limits *limits, const ls_sequence *sequence,
                                 int position, const ls_step *step, ls_step_shape *shape,
                                 ls_drafter_span *span) {
    int room = LS_MIN(LS_MAX(limits->rows - shape->skipped_tokens, 1), limits->most_skipped_tokens);
    span->first_skipped = shape->skipped_tokens;
    span->skipped_count = LS_MIN(position - sequence->drafter_tokens, room);
    memcpy(step->skipped_tokens + span->first_skipped,
           sequence->tokens + position - span->skipped_count,
           span->skipped_count * sizeof *sequence->tokens);
    shape->skipped_tokens += span->skipped_count;
}

/* Returns how many of the sequence's tokens a smaller model has cached after this step, if it makes
 * no drafts for the span at `position`. */
static int tokens_in_drafter(const ls_sequence *sequence, int position) {
    if (!ls_is_decoding(sequence)) /* it caches every prefill chunk */
        return sequence->pages.computed_tokens;
    /* Pages from a fork or the prefix cache come with whatever the drafter has left in them. */
    if (!sequence->has_sampled_in_slot)
        return position;
    return LS_MIN(sequence->drafter_tokens, position); /* rejected drafts do not count */
}

ls_drafter_span ls_write_drafter_inputs(const ls_step_limits *limits, ls_sequence *sequence,
                                        int model_drafts, const ls_step *step,
                                        ls_step_shape *shape) {
    int end = sequence->pages.computed_tokens, position = end - sequence->scheduled_rows;
    ls_drafter_span span = {.next_token = end < sequence->token_count ? sequence->tokens[end]
                                                                      : LS_LAST_SAMPLED};
    sequence->drafter_tokens = tokens_in_drafter(sequence, position);
    if (model_drafts > 0) {
        write_skipped_tokens(limits, sequence, position, step, shape, &span);
        sequence->drafter_tokens = position + model_drafts;
    }
    return span;
}
