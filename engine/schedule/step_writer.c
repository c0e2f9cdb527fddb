/* Turns the scheduler's decisions into the flat step (step.h) that the devices read.
 *
 * A row is one token to compute, and a span is one sequence's rows. A sample is one result taken
 * from a row's logits: a new token or a prompt logprob. A slot is a running sequence's place in the
 * devices' page tables and penalty state. A sequence has several page tables, for its
 * full-attention and its sliding-window layers. A group is one request's sequences: its `n` choices
 * or its beams. */
#include "engine/schedule/state.h"

void ls_write_state_table(ls_scheduler *scheduler, int table, int slot, const int32_t *ids) {
    const ls_step_limits *limits = &scheduler->settings.limits;
    uint64_t row_start = ls_kv_table_entries(limits) +
                         ((uint64_t)table * limits->slots + slot) * limits->tables.state_pages;
    /* Each entry is written once for each context-parallel rank, which keeps only its own page. */
    for (int i = 0; i < ls_state_page_count(scheduler->pool); i++)
        scheduler->device_updates.page_writes[scheduler->shape.page_writes++] =
            (ls_word_write){.index = row_start + i / limits->cp_size, .value = ids[i]};
}

void ls_write_page_tables(ls_scheduler *scheduler, ls_sequence *sequence) {
    ls_pages *pages = &sequence->pages;
    const ls_step_limits *limits = &scheduler->settings.limits;
    for (int table = 0; table < limits->tables.count; table++) {
        /* On the devices, the tables are one array: [table][slot][page index]. A sliding-window
         * table's pages before the window are left out. */
        uint64_t table_start =
            ((uint64_t)table * limits->slots + sequence->slot) * limits->table_width;
        int first_page =
            LS_MAX(pages->uploaded_pages,
                   ls_first_attended_page(&limits->tables, table, pages->window_position));
        for (int i = first_page; i < pages->count; i++)
            scheduler->device_updates.page_writes[scheduler->shape.page_writes++] = (ls_word_write){
                .index = table_start + i, .value = *ls_page_id(scheduler->pool, pages, i, table)};
    }
    pages->uploaded_pages = pages->count;
    if (pages->state.has_pages && !pages->state.is_uploaded) {
        ls_write_state_table(scheduler, LS_LIVE_STATE_TABLE, sequence->slot, pages->state.ids);
        pages->state.is_uploaded = true;
    }
}

/* The two 32-bit words of an ls_token_penalty: a token's logit bias, and how often it was seen. */
enum { BIAS_WORD, SEEN_WORD, PENALTY_WORDS };

/* Adds to the step a write of one word of the devices' penalty state, which is laid out as
 * [slot][token][word]. */
static void write_penalty_word(ls_scheduler *self, int slot, int32_t token, int word,
                               uint32_t value) {
    uint64_t entry = (uint64_t)slot * self->settings.limits.vocabulary + token;
    self->device_updates.penalty_writes[self->shape.penalty_writes++] =
        (ls_word_write){.index = entry * PENALTY_WORDS + word, .value = value};
}

bool ls_penalty_state_fits(const ls_scheduler *scheduler, const ls_sequence *sequence) {
    const ls_step_limits *limits = &scheduler->settings.limits;
    int most_writes =
        LS_MIN(sequence->token_count, limits->vocabulary) + sequence->group->bias_count;
    return !sequence->group->sampling.penalised ||
           scheduler->shape.penalty_writes + most_writes <= ls_largest_step(limits).penalty_writes;
}

void ls_write_penalty_state(ls_scheduler *scheduler, const ls_sequence *sequence) {
    const ls_sequence_group *group = sequence->group;
    if (!group->sampling.penalised)
        return;
    scheduler->device_updates.cleared_slots[scheduler->shape.cleared_slots++] = sequence->slot;
    for (int i = 0; i < group->bias_count; i++)
        write_penalty_word(scheduler, sequence->slot, group->biases[i].token, BIAS_WORD,
                           ls_float_bits(group->biases[i].bias));
    /* A token's count is the times that it was generated, plus a flag if it is in the prompt. */
    for (int i = 0; i < sequence->token_count; i++) {
        uint32_t *seen = &scheduler->seen_counts_scratch[sequence->tokens[i]];
        *seen = i < group->prompt_length ? LS_IN_PROMPT : *seen + 1;
    }
    /* Zeroing each count as it is written lists every token once, and leaves the scratch clean. */
    for (int i = 0; i < sequence->token_count; i++) {
        uint32_t *seen = &scheduler->seen_counts_scratch[sequence->tokens[i]];
        if (*seen)
            write_penalty_word(scheduler, sequence->slot, sequence->tokens[i], SEEN_WORD, *seen);
        *seen = 0;
    }
}

typedef struct {
    ls_step step;
    ls_sample_owner *owners;  /* [sample] */
    int rows, spans, samples; /* written so far */
} step_writer;

/* Adds to the step a sample from the logits of `row`, and notes that its result goes to `sequence`.
 * Only a prompt logprob's sample is `forced` to choose a given token. */
static void write_sample(step_writer *out, ls_sequence *sequence, ls_sampling_params params,
                         int row) {
    int sample = out->samples++;
    params.slot = sequence->slot;
    out->step.samples[sample] = params;
    out->step.sample_rows[sample] = row;
    out->owners[sample] = (ls_sample_owner){.sequence = sequence,
                                            .is_prompt_logprob = params.forced,
                                            .draft_index = params.draft_index};
}

/* Adds a sample for each prompt logprob that is scheduled in the span. Such a sample is forced to
 * choose the prompt's own next token, and so yields that token's logprob. */
static void write_prompt_logprobs(step_writer *out, ls_sequence *sequence, ls_row_span span) {
    const ls_sequence_group *group = sequence->group;
    for (int i = 0; i < sequence->logprob_rows; i++) {
        int position = sequence->first_logprob_position + i;
        ls_sampling_params params = {.top_p = 1, /* off */
                                     .logprob = true,
                                     .wants_top_logits =
                                         group->top_logit_count > 0 && !group->beam_search,
                                     .forced = true,
                                     .forced_token = sequence->tokens[position + 1]};
        write_sample(out, sequence, params, span.first_row + position - span.position);
    }
}

/* Asks for the token that follows a row, which is the span's draft `draft_index` if that is
 * positive. Its random noise depends only on the request's seed, the sequence's index in its group
 * and the position, so batching and preemption do not change it. */
static void write_next_token(step_writer *out, ls_sequence *sequence, int row, int draft_index) {
    const ls_sequence_group *group = sequence->group;
    uint64_t sequence_seed = ls_mix(group->seed) ^ ls_mix((uint64_t)(sequence - group->sequences));
    ls_sampling_params params = group->sampling;
    params.noise_key = ls_random(sequence_seed, out->step.rows[row].position + 1);
    params.draft_index = draft_index;
    params.draft_token = out->step.rows[row].token;
    write_sample(out, sequence, params, row);
    sequence->in_flight_tokens++;
    sequence->has_sampled_in_slot = true;
    sequence->beam_paused = group->beam_search; /* until the search has chosen its token */
}

static void write_row(step_writer *out, const ls_sequence *sequence, int position, int32_t token) {
    out->step.rows[out->rows++] = (ls_row){.token = token,
                                           .slot = sequence->slot,
                                           .position = position,
                                           .page_offset = sequence->pages.first_cp_rank,
                                           .frequency_set = sequence->rope_frequency_set};
}

/* Writes the span, rows and samples that were scheduled for a sequence. `prefix_group` says which
 * other spans share its prefix in cascade attention, and is zero if none do. */
static void write_span(step_writer *out, ls_sequence *sequence, ls_prefix_group prefix_group) {
    int end_position = sequence->pages.computed_tokens;
    ls_row_span span = {.slot = sequence->slot,
                        .first_row = out->rows,
                        .rows = sequence->scheduled_rows,
                        .position = end_position - sequence->scheduled_rows,
                        /* With context parallelism, the rank that stores the first page. */
                        .page_offset = sequence->pages.first_cp_rank,
                        .prefix_group = prefix_group,
                        .snapshot_position = sequence->snapshot_position};
    out->step.spans[out->spans++] = span;
    for (int position = span.position; position < end_position; position++) {
        /* Only the device knows a token that the previous step is still sampling. */
        int32_t token =
            position < sequence->token_count ? sequence->tokens[position] : LS_LAST_SAMPLED;
        write_row(out, sequence, position, token);
    }
    write_prompt_logprobs(out, sequence, span);
    if (sequence->samples_token)
        write_next_token(out, sequence, out->rows - 1, /* draft_index */ 0);
    sequence->scheduled_rows = 0;
}

/* Adds the rows and samples of a sequence's drafts to its span, which was the last to be written.
 */
static void write_drafts(step_writer *out, ls_sequence *sequence, const ls_proposal *drafts) {
    out->step.spans[out->spans - 1].rows += drafts->count;
    for (int i = 0; i < drafts->count; i++) {
        write_row(out, sequence, sequence->pages.computed_tokens + i, drafts->tokens[i]);
        write_next_token(out, sequence, out->rows - 1, /* draft_index */ i + 1);
    }
}

/* Writes the spans of all scheduled sequences: first the decodes, and then the prefill chunks. */
static void write_spans(const ls_scheduler *self, step_writer *out, ls_step_shape *shape) {
    const ls_step_limits *limits = &self->settings.limits;
    for (int i = 0; i < self->shape.decode_spans; i++) {
        ls_decode_row decode = self->decode_rows[i];
        const ls_proposal *drafts =
            self->shape.draft_rows > 0 ? &self->draft_spans[i].drafts : NULL;
        int model_drafts = drafts && drafts->from_model ? drafts->count : 0;
        out->step.drafter_spans[i] =
            ls_write_drafter_inputs(limits, decode.sequence, model_drafts, &out->step, shape);
        write_span(out, decode.sequence, decode.prefix_group);
        if (drafts)
            write_drafts(out, decode.sequence, drafts);
    }
    ls_sequence *sequence = NULL;
    TAILQ_FOREACH (sequence, &self->running, link)
        if (sequence->scheduled_rows > 0) {
            out->step.drafter_spans[out->spans] =
                ls_write_drafter_inputs(limits, sequence, /* model_drafts */ 0, &out->step, shape);
            write_span(out, sequence, (ls_prefix_group){0});
        }
}

void ls_write_step(ls_scheduler *scheduler, int step_index, void *step_buffer,
                   ls_step_shape *shape) {
    step_writer out = {.step = ls_step_at(step_buffer, shape),
                       .owners = scheduler->sample_owners[step_index]};
    write_spans(scheduler, &out, shape);
    ls_pad_step(&out.step, shape, out.spans, out.rows, out.samples);
#define COPY_LIST(list)                                                                            \
    memcpy(out.step.list, scheduler->device_updates.list, shape->list * sizeof *out.step.list)
    COPY_LIST(page_writes);
    COPY_LIST(cleared_slots);
    COPY_LIST(penalty_writes);
    COPY_LIST(copies);
    COPY_LIST(swap_ins);
    COPY_LIST(swap_outs);
#undef COPY_LIST
}
