/* Making a step: sharing its rows among the active sequences, and writing it out. */
#include "engine/schedule/state.h"

static void write_page_changes(ls_scheduler *self, ls_sequence *sequence) {
    ls_pages *pages = &sequence->pages;
    const ls_step_limits *limits = &self->settings.limits;
    for (int table = 0; table < limits->tables.count; table++) {
        uint64_t row = ((uint64_t)table * limits->slots + sequence->slot) * limits->table_width;
        int first = LS_MAX(pages->sent, ls_first_page(&limits->tables, table, pages->slid_to));
        for (int i = first; i < pages->count; i++)
            self->lists.page_writes[self->shape.page_writes++] =
                (ls_write){row + i, pages->ids[i * limits->tables.count + table]};
    }
    pages->sent = pages->count;
}

static void count_sample(ls_step_shape *shape, const ls_job *job) {
    shape->samples++;
    shape->top_count = LS_MAX(shape->top_count, job->sample.wants_top_logits ? job->top_count : 0);
    if (!ls_has_filter(&job->sample))
        return;
    shape->filters = true;
    for (int pass = 0; pass < LS_PASSES; pass++)
        shape->passes |= (unsigned)ls_takes_pass(&job->sample, pass) << pass;
}

/* Of the rows from `first` on, those that can be had if some have to be scored. */
static int take_scores(ls_scheduler *self, ls_sequence *sequence, int first, int rows) {
    ls_job *job = sequence->job;
    int unscored = job->prompt_count - 1 - job->scored;
    if (unscored > self->scores_left)
        rows = LS_MIN(rows, job->scored + self->scores_left - first);
    sequence->first_scored = job->scored;
    sequence->scored_rows = LS_MAX(LS_MIN(first + rows - job->scored, unscored), 0);
    job->scored += sequence->scored_rows;
    self->scores_left -= sequence->scored_rows;
    self->shape.samples += sequence->scored_rows;
    if (sequence->scored_rows > 0 && !job->of_beams)
        self->shape.top_count = LS_MAX(self->shape.top_count, job->top_count);
    return rows;
}

static bool decodes(const ls_sequence *sequence) {
    return sequence->rows == 1 && sequence->samples;
}

/* Gives a sequence up to `most_rows`. Its pages are indexed at once, so that the next prompt can
 * share them within the same step: a layer stores all rows before it attends to any. */
static void grant(ls_scheduler *self, ls_sequence *sequence, int most_rows) {
    ls_job *job = sequence->job;
    ls_pages *pages = &sequence->pages;
    sequence->considered = true;
    if (ls_backlog(self, sequence) > 1) {
        bool ready = ls_catch_up(self, sequence, &self->loads);
        ls_count_cached(self, sequence);
        if (!ready || (self->shape.hollow && !ls_in_dummy_prefill(self, sequence)))
            return;
    }
    int unsent = pages->count - pages->sent, first = pages->tokens;
    if (unsent > self->bulk_writes_left)
        return;
    int end =
        ls_pages_reach(self->pool, pages, first + LS_MIN(ls_backlog(self, sequence), most_rows));
    int rows = take_scores(self, sequence, first, end - first);
    if (rows <= 0)
        return;

    self->bulk_writes_left -= unsent;
    self->rows_left -= rows;
    sequence->rows = rows;
    sequence->samples = first + rows == sequence->count + sequence->drawn;
    ls_pages_extend(self->pool, pages, first + rows, &self->copies);
    write_page_changes(self, sequence);
    job->reached = LS_MAX(job->reached, pages->tokens);
    if (self->settings.shares_prefixes) {
        ls_index_pages(self, sequence);
        self->stuck &= rows == 1; /* the head of the queue may begin like this prompt */
    }

    self->shape.rows += rows;
    self->shape.spans++;
    self->shape.decode_spans += decodes(sequence);
    if (sequence->samples)
        count_sample(&self->shape, job);
}

static ls_sequence *shortest_prompt(ls_scheduler *self) {
    ls_sequence *shortest = NULL, *sequence = NULL;
    TAILQ_FOREACH (sequence, &self->active, link)
        if (!sequence->considered &&
            (!shortest || ls_backlog(self, sequence) < ls_backlog(self, shortest)))
            shortest = sequence;
    return shortest;
}

/* Whether, in a trial, the others have to wait for it. */
static bool goes_first(const ls_scheduler *self, const ls_sequence *sequence) {
    if (self->trial.hollow_prefill)
        return ls_in_dummy_prefill(self, sequence);
    return self->trial.prefill_first && sequence->pages.tokens < sequence->job->prompt_count &&
           !sequence->parked;
}

static bool some_go_first(const ls_scheduler *self) {
    ls_sequence *sequence = NULL;
    TAILQ_FOREACH (sequence, &self->active, link)
        if (goes_first(self, sequence))
            return true;
    return false;
}

/* Decoding comes first. Short prompts come next, but leave the oldest prompt half of the rest. */
static void share_rows(ls_scheduler *self) {
    ls_sequence *oldest = NULL, *sequence = NULL;
    bool hold = some_go_first(self);
    self->shape.hollow = hold && self->trial.hollow_prefill;
    TAILQ_FOREACH (sequence, &self->active, link) {
        int backlog = hold && !goes_first(self, sequence) ? 0 : ls_backlog(self, sequence);
        sequence->considered = backlog == 0;
        if (backlog == 1)
            grant(self, sequence, 1);
        oldest = !oldest && backlog > 1 ? sequence : oldest;
    }
    if (!oldest)
        return;

    int promised = LS_MIN(ls_backlog(self, oldest), LS_CEIL_DIV(self->rows_left, 2));
    int unscored = oldest->job->prompt_count - 1 - oldest->job->scored;
    int promised_scores = LS_MIN(unscored, LS_CEIL_DIV(self->scores_left, 2));
    self->scores_left -= promised_scores;
    while (self->rows_left > 0 && (sequence = shortest_prompt(self))) {
        sequence = self->rows_left > promised ? sequence : oldest;
        if (sequence == oldest) {
            self->scores_left += promised_scores;
            promised = 0;
        }
        grant(self, sequence, self->rows_left - promised);
    }
}

typedef struct {
    ls_step step;
    ls_sample_owner *owners;
    int rows, spans, samples; /* written so far */
} writer;

static void write_sample(writer *out, ls_sequence *sequence, ls_sampling_params sample, int row) {
    sample.slot = sequence->slot;
    out->step.samples[out->samples] = sample;
    out->step.sample_rows[out->samples] = row;
    out->owners[out->samples++] = (ls_sample_owner){sequence, sample.forced};
}

static void write_span(writer *out, ls_sequence *sequence, ls_prefix_group prefix_group) {
    const ls_job *job = sequence->job;
    int end = sequence->pages.tokens, first = end - sequence->rows,
        page_offset = sequence->pages.page_offset;
    ls_row_span span = {sequence->slot, out->rows,   sequence->rows,
                        first,          page_offset, prefix_group};
    out->step.spans[out->spans++] = span;
    for (int position = first; position < end; position++) {
        int32_t token = position < sequence->count ? sequence->tokens[position] : LS_LAST_SAMPLED;
        out->step.rows[out->rows++] =
            (ls_row){token, span.slot, position, page_offset, sequence->frequency_set};
    }
    for (int i = 0; i < sequence->scored_rows; i++) {
        int position = sequence->first_scored + i;
        ls_sampling_params score = {.top_p = 1,
                                    .logprob = true,
                                    .wants_top_logits = job->top_count > 0 && !job->of_beams,
                                    .forced = true,
                                    .forced_token = sequence->tokens[position + 1]};
        write_sample(out, sequence, score, span.first_row + position - first);
    }
    if (sequence->samples) {
        ls_sampling_params sample = job->sample;
        uint64_t sample_key = ls_mix(job->seed) ^ ls_mix((uint64_t)(sequence - job->sequences));
        sample.noise_key = ls_random(sample_key, end);
        write_sample(out, sequence, sample, out->rows - 1);
        sequence->drawn++;
        sequence->parked = job->of_beams;
    }
    sequence->rows = 0;
}

static void write_spans(const ls_scheduler *self, writer *out) {
    int count = 0;
    ls_sequence *sequence = NULL;
    TAILQ_FOREACH (sequence, &self->active, link)
        if (decodes(sequence))
            self->decoders[count++] = (ls_decoder_row){.sequence = sequence};
    ls_find_prefix_groups(self->decoders, count, &self->settings.limits.tables);
    for (int i = 0; i < count; i++)
        write_span(out, self->decoders[i].sequence, self->decoders[i].prefix_group);
    TAILQ_FOREACH (sequence, &self->active, link)
        if (sequence->rows > 0)
            write_span(out, sequence, (ls_prefix_group){0});
}

bool ls_schedule(ls_scheduler *scheduler, int flight, void *base, ls_step_shape *shape) {
    const ls_step_limits *limits = &scheduler->settings.limits;
    scheduler->shape = (ls_step_shape){.timed = scheduler->trial.times_phases};
    scheduler->copies.count = scheduler->loads.count = scheduler->stores.count = 0;
    scheduler->rows_left = limits->rows;
    scheduler->scores_left = limits->samples - limits->slots;
    scheduler->bulk_writes_left = ls_bulk_page_writes(limits);
    ls_admit(scheduler);
    share_rows(scheduler);
    ls_pool_end_step(scheduler->pool, &scheduler->loads, &scheduler->stores);

    *shape = scheduler->shape;
    shape->copies = scheduler->copies.count;
    shape->loads = scheduler->loads.count;
    shape->stores = scheduler->stores.count;
    scheduler->counters.restored_tokens += shape->loads * LS_PAGE_TOKENS;
    if (shape->rows + shape->cleared_slots + shape->loads + shape->stores == 0)
        return false;
    if (scheduler->settings.pads && shape->decode_spans == shape->spans)
        shape->rows = shape->spans = shape->decode_spans = shape->samples =
            ls_padded_batch(shape->spans, limits->slots);

    writer out = {.step = ls_step_at(base, shape), .owners = scheduler->flights[flight]};
    write_spans(scheduler, &out);
    ls_pad_step(&out.step, shape, out.rows);
#define COPY_LIST(list)                                                                            \
    memcpy(out.step.list, scheduler->lists.list, shape->list * sizeof *out.step.list)
    COPY_LIST(page_writes);
    COPY_LIST(cleared_slots);
    COPY_LIST(penalty_writes);
    COPY_LIST(copies);
    COPY_LIST(loads);
    COPY_LIST(stores);
#undef COPY_LIST
    return true;
}
