/* Speculative decoding in the scheduler: adds draft tokens to a step's decode spans, and commits
 * the verdicts on them.
 *
 * Drafts come last, and only in a step without prefills, so they take no rows from anyone. Their
 * pages are allocated at once, but their tokens count as computed only when they are accepted. So
 * the prefix cache and forks never see a rejected draft. Unused pages are released before the next
 * step is scheduled, so drafts cause no preemption either. */
#include "engine/schedule/ngram.h"
#include "engine/schedule/state.h"

/* A grammar forces text, but the model may split that into other tokens than the drafted ones. */
static const float forced_token_chance = 0.9F;
/* A model drafter's acceptance rate starts here. A rate that has stopped all drafting would never
 * change again, so it drifts back by a fraction of the difference in each step without drafts. */
static const float initial_model_rate = 0.8F, model_rate_drift = 1.0F / 256;

static bool uses_model_drafter(const ls_scheduler *self, const ls_sequence *sequence) {
    return self->settings.drafts.source == LS_DRAFTS_FROM_MODEL && !sequence->constrained;
}

/* Returns the most drafts that the sequence may have. It has none when it first samples in a slot:
 * they would delay its first token, and a model drafter's state there is still another sequence's.
 */
static int most_drafts(const ls_scheduler *self, const ls_sequence *sequence) {
    const ls_sequence_group *group = sequence->group;
    const ls_step_limits *limits = &self->settings.limits;
    int length = ls_length_with_in_flight(sequence);
    if (group->beam_search || !sequence->has_sampled_in_slot)
        return 0;
    int longest = group->max_length - 1;      /* the last token is sampled, but not computed */
    if (length <= limits->longrope_threshold) /* rows past it need other RoPE frequencies */
        longest = LS_MIN(longest, limits->longrope_threshold);
    return LS_MIN(limits->drafts, longest - length);
}

static void propose_from_model(ls_sequence *sequence, int most, ls_proposal *proposal) {
    if (sequence->model_acceptance.weight == 0)
        sequence->model_acceptance = ls_assume_acceptance(initial_model_rate);
    proposal->count = most;
    proposal->from_model = true;
    for (int i = 0; i < most; i++) {
        proposal->tokens[i] = ls_device_token_code(i + 1);
        proposal->chances[i] = sequence->model_acceptance.rate;
    }
}

/* Starts the proposal with the tokens that the constraints force. The rest of it is kept only if it
 * agrees with them. */
static void apply_forced_tokens(const ls_scheduler *self, const ls_sequence *sequence, int most,
                                ls_proposal *proposal) {
    int32_t forced[LS_MAX_DECODE_ROWS];
    int forced_count = self->settings.constraints.forced_tokens(sequence, forced, most);
    bool agrees = proposal->count >= forced_count &&
                  memcmp(proposal->tokens, forced, forced_count * sizeof *forced) == 0;
    if (!agrees)
        proposal->count = forced_count;
    for (int i = 0; i < forced_count; i++) {
        proposal->tokens[i] = forced[i];
        proposal->chances[i] = forced_token_chance;
    }
}

/* Proposes tokens from what the host knows, which does not include a token in flight. Rather than
 * wait for that one, it guesses it too, and drafts what would follow the guess. */
static void propose_from_host(const ls_scheduler *self, ls_sequence *sequence, int most,
                              ls_proposal *proposal) {
    const ls_sequence_group *group = sequence->group;
    int guessed = sequence->in_flight_tokens;
    if (!sequence->ngrams)
        sequence->ngrams = ls_ngram_create(group->prompt_length, group->max_length);
    ls_ngram_propose(sequence->ngrams, sequence->tokens, sequence->token_count, guessed + most,
                     proposal);
    if (sequence->constrained)
        apply_forced_tokens(self, sequence, guessed + most, proposal);
    proposal->count = LS_MAX(proposal->count - guessed, 0);
    if (guessed && proposal->count > 0) {
        proposal->guess = proposal->tokens[0];
        proposal->chances[1] *= proposal->chances[0];
        memmove(proposal->tokens, proposal->tokens + 1, proposal->count * sizeof(int32_t));
        memmove(proposal->chances, proposal->chances + 1, proposal->count * sizeof(float));
    }
}

/* For benchmarks with a set acceptance rate, where the tokens do not matter: makes the proposal
 * full length. The tokens vary, so that they are routed to different experts. */
static void fill_with_dummy_drafts(ls_scheduler *self, int most, ls_proposal *proposal) {
    proposal->count = most;
    for (int i = 0; i < most; i++) {
        proposal->chances[i] = self->settings.drafts.acceptance;
        if (!proposal->from_model)
            proposal->tokens[i] =
                (int32_t)(ls_random(0, self->random_draws++) % self->settings.limits.vocabulary);
    }
}

static ls_proposal propose(ls_scheduler *self, ls_sequence *sequence) {
    ls_proposal proposal = {0};
    int most = most_drafts(self, sequence);
    if (most == 0)
        return proposal;
    if (uses_model_drafter(self, sequence))
        propose_from_model(sequence, most, &proposal);
    else
        propose_from_host(self, sequence, most, &proposal);
    if (self->settings.drafts.acceptance > 0)
        fill_with_dummy_drafts(self, most, &proposal);
    return proposal;
}

/* Cuts the drafts off at the first that the constraints forbid. Asking takes time, so it is done
 * only for those that the policy has chosen. */
static void drop_forbidden(const ls_scheduler *self, const ls_sequence *sequence,
                           ls_proposal *drafts) {
    int guessed = sequence->in_flight_tokens;
    int32_t tokens[LS_MAX_DECODE_ROWS] = {drafts->guess};
    memcpy(tokens + guessed, drafts->tokens, drafts->count * sizeof *tokens);
    int allowed =
        self->settings.constraints.allowed_tokens(sequence, tokens, guessed + drafts->count);
    drafts->count = LS_MAX(allowed - guessed, 0);
}

/* Adds to the step the drafts that are allowed and that there are pages for, and drops the others.
 */
static void add_drafts(ls_scheduler *self, ls_sequence *sequence, ls_proposal *drafts) {
    if (sequence->constrained)
        drop_forbidden(self, sequence, drafts);
    ls_pages *pages = &sequence->pages;
    int end = ls_pages_reachable_length(self->pool, pages, pages->computed_tokens + drafts->count);
    drafts->count = end - pages->computed_tokens;
    ls_pages_allocate(self->pool, pages, end);
    ls_write_page_tables(self, sequence);

    ls_step_shape *shape = &self->shape;
    shape->rows += drafts->count;
    shape->samples += drafts->count;
    shape->draft_rows += drafts->count;
    shape->most_drafts = LS_MAX(shape->most_drafts, drafts->count);
    if (drafts->from_model)
        shape->model_drafts = LS_MAX(shape->model_drafts, drafts->count);
}

void ls_schedule_drafts(ls_scheduler *scheduler) {
    const ls_schedule_settings *settings = &scheduler->settings;
    int span_count = scheduler->shape.spans;
    if (settings->limits.drafts == 0 || scheduler->shape.decode_spans < span_count ||
        span_count >= ls_speculative_row_limit(&settings->limits))
        return;
    ls_draft_span *spans = scheduler->draft_spans;
    for (int i = 0; i < span_count; i++) {
        ls_decode_row row = scheduler->decode_rows[i];
        spans[i] = (ls_draft_span){.context_tokens = row.sequence->pages.computed_tokens,
                                   .shared_tokens =
                                       row.prefix_group.index > 0 ? row.prefix_group.tokens : 0,
                                   .drafts = propose(scheduler, row.sequence)};
    }
    ls_choose_draft_lengths(&settings->drafts, &settings->limits, settings->pad_batches, spans,
                            span_count);
    for (int i = 0; i < span_count; i++) {
        ls_sequence *sequence = scheduler->decode_rows[i].sequence;
        float *model_rate = &sequence->model_acceptance.rate;
        if (spans[i].drafts.count > 0)
            add_drafts(scheduler, sequence, &spans[i].drafts);
        else if (spans[i].drafts.from_model && *model_rate < initial_model_rate)
            *model_rate += (initial_model_rate - *model_rate) * model_rate_drift;
    }
}

/* Returns true with the set acceptance rate as its probability. */
static bool draw_verdict(ls_scheduler *self) {
    double uniform = (double)(ls_random(0, self->random_draws++) >> 11) * 0x1p-53;
    return uniform < self->settings.drafts.acceptance;
}

void ls_commit_draft(ls_scheduler *scheduler, ls_sample_owner *owner, bool valid) {
    ls_sequence *sequence = owner->sequence;
    ls_sequence_group *group = sequence->group;
    ls_counters *counters = &scheduler->counters;
    bool accepted = scheduler->settings.drafts.acceptance > 0 ? draw_verdict(scheduler) : valid;
    if (sequence->model_acceptance.weight > 0 && uses_model_drafter(scheduler, sequence))
        ls_update_acceptance(&sequence->model_acceptance, accepted);
    counters->drafts += owner->draft_index == 1;
    if (accepted) {
        counters->draft_tokens++;
        counters->accepted_tokens++;
        sequence->accepted_drafts++;
        sequence->pages.computed_tokens++;
        group->peak_computed_tokens =
            LS_MAX(group->peak_computed_tokens, sequence->pages.computed_tokens);
        return;
    }
    /* The tokens that are still in flight are those of this draft's row and of the rows after it.
     */
    int rejected = sequence->in_flight_tokens;
    counters->draft_tokens += rejected;
    sequence->rejected_drafts += rejected;
    sequence->in_flight_tokens = 0;
    for (int i = 0; i < rejected; i++)
        owner[i].sequence = NULL;
    ls_pages_truncate(scheduler->pool, &sequence->pages,
                      ls_pages_for_tokens(sequence->pages.computed_tokens));
}
