/* Which sequences are active. Pages are taken as rows are written, but promised from the start: the
 * pages that all backlogs need never exceed those available, on any member. */
#include "engine/schedule/state.h"

static int cp_size(const ls_scheduler *self) {
    return self->settings.limits.cp_size;
}

static bool spare_suffices(const ls_scheduler *self, int64_t pages) {
    for (int cp_rank = 0; cp_rank < cp_size(self); cp_rank++)
        if (self->spare[cp_rank] < pages)
            return false;
    return true;
}

/* The length to promise pages for. With `ahead`, that includes the sequence's next page. */
static int promised_length(const ls_sequence *sequence, bool ahead) {
    int length = sequence->parked ? sequence->pages.tokens : sequence->count + sequence->drawn;
    return LS_MIN(length + (ahead ? LS_PAGE_TOKENS : 0), sequence->job->max_count - 1);
}

/* All but the newcomer are left their next page, or it would soon be suspended again. */
static void count_spare(ls_scheduler *self, const ls_job *newcomer) {
    for (int cp_rank = 0; cp_rank < cp_size(self); cp_rank++)
        self->spare[cp_rank] = ls_pool_available(self->pool, cp_rank);
    ls_sequence *sequence = NULL;
    TAILQ_FOREACH (sequence, &self->active, link)
        if (!sequence->parked || sequence->pages.count > 0)
            ls_pages_subtract_need(self->pool, &sequence->pages,
                                   promised_length(sequence, newcomer && sequence->job != newcomer),
                                   self->spare);
}

static void send_back(ls_scheduler *self, ls_sequence *sequence) {
    ls_job *job = sequence->job;
    for (int i = job->size - 1; job->of_beams && i >= 0; i--) {
        sequence = &job->sequences[i];
        sequence->count = job->prompt_count;
        if (i > 0)
            ls_set_stage(self, sequence, LS_DORMANT);
    }
    ls_set_stage(self, sequence, LS_WAITING);
}

static bool keeps_pages(const ls_scheduler *self) {
    return self->settings.shares_prefixes || self->settings.host_pages > 0;
}

static void suspend_youngest(ls_scheduler *self) {
    ls_sequence *youngest = TAILQ_LAST(&self->active, ls_sequences);
    if (keeps_pages(self))
        ls_index_pages(self, youngest->job->of_beams ? youngest->job->sequences : youngest);
    send_back(self, youngest);
    self->counters.preemptions++;
}

bool ls_catch_up(ls_scheduler *scheduler, ls_sequence *sequence, ls_moves *loads) {
    const ls_job *job = sequence->job;
    /* The rows that are to be scored or drawn from have to be computed. */
    int count = job->scored < job->prompt_count - 1 ? job->scored : sequence->count - 1;
    return !keeps_pages(scheduler) ||
           ls_pages_catch_up(scheduler->pool, &sequence->pages, sequence->tokens, count, loads);
}

void ls_count_cached(ls_scheduler *scheduler, ls_sequence *sequence) {
    ls_job *job = sequence->job;
    int skipped = LS_MAX(sequence->pages.tokens - job->reached, 0);
    job->reached += skipped;
    job->cached_tokens += skipped;
    scheduler->counters.cached_tokens += skipped;
}

/* The active sample that is furthest along, among those that `next` could fork from, now or later.
 */
static const ls_sequence *leading_sample(const ls_scheduler *self, const ls_sequence *next) {
    const ls_job *job = next->job;
    const ls_sequence *leader = NULL;
    for (const ls_sequence *other = job->sequences; other < job->sequences + job->size; other++)
        if (other->stage == LS_ACTIVE &&
            other->frequency_set == ls_frequency_set(self, next->count) &&
            (other->pages.tokens < job->prompt_count - 1 ||
             ls_pages_can_share(self->pool, &other->pages, job->prompt_count - 1)) &&
            (!leader || other->pages.tokens > leader->pages.tokens))
            leader = other;
    return leader;
}

static bool is_through_prompt(const ls_job *job) {
    for (const ls_sequence *sample = job->sequences; sample < job->sequences + job->size; sample++)
        if (sample->stage == LS_ACTIVE && sample->pages.tokens < job->prompt_count - 1)
            return false;
    return true;
}

static void wake_samples(ls_scheduler *self) {
    ls_sequence *sequence = NULL;
    TAILQ_FOREACH (sequence, &self->active, link) {
        ls_job *job = sequence->job;
        if (job->dormant == 0 || !is_through_prompt(job))
            continue;
        for (int i = job->size - 1; i >= 0; i--)
            if (job->sequences[i].stage == LS_DORMANT)
                ls_set_stage(self, &job->sequences[i], LS_WAITING);
    }
}

static void write_mark(ls_scheduler *self, int slot, int32_t token, int word, uint32_t value) {
    uint64_t index = ((uint64_t)slot * self->settings.limits.vocabulary + token) * 2 + word;
    self->lists.penalty_writes[self->shape.penalty_writes++] = (ls_write){index, value};
}

static bool marks_fit(const ls_scheduler *self, const ls_sequence *sequence) {
    const ls_step_limits *limits = &self->settings.limits;
    int writes = LS_MIN(sequence->count, limits->vocabulary) + sequence->job->bias_count;
    return !sequence->job->sample.penalised ||
           self->shape.penalty_writes + writes <= ls_largest_step(limits).penalty_writes;
}

/* From here on the device counts the sequence's tokens itself. */
static void write_marks(ls_scheduler *self, const ls_sequence *sequence) {
    const ls_job *job = sequence->job;
    self->lists.cleared_slots[self->shape.cleared_slots++] = sequence->slot;
    for (int i = 0; i < job->bias_count; i++)
        write_mark(self, sequence->slot, job->biases[i].token, 0,
                   ls_float_bits(job->biases[i].bias));
    for (int i = 0; i < sequence->count; i++) {
        uint32_t *seen = &self->seen[sequence->tokens[i]];
        *seen = i < job->prompt_count ? LS_IN_PROMPT : *seen + 1;
    }
    for (int i = 0; i < sequence->count; i++) {
        uint32_t *seen = &self->seen[sequence->tokens[i]];
        if (*seen)
            write_mark(self, sequence->slot, sequence->tokens[i], 1, *seen);
        *seen = 0;
    }
}

int64_t ls_beam_pages(const ls_step_limits *limits, int prompt_tokens, int max_tokens, int beams) {
    const ls_tables *tables = &limits->tables;
    int length = prompt_tokens + max_tokens - 1;
    /* Beams that outgrow the first RoPE frequencies are each computed anew. */
    bool part = prompt_tokens <= limits->short_tokens && length > limits->short_tokens;
    int shared = part ? 0 : prompt_tokens / LS_PAGE_TOKENS;
    int64_t together = LS_CEIL_DIV(shared, limits->cp_size) +
                       (int64_t)beams * LS_CEIL_DIV(ls_pages_for(length) - shared, limits->cp_size);
    int64_t windowed =
        LS_MIN(together, (int64_t)beams * LS_CEIL_DIV(ls_window_pages(tables), limits->cp_size));
    /* While they copy, every two beams may still share one more. */
    return tables->full_tables * together + (tables->count - tables->full_tables) * windowed +
           tables->count * (beams / 2);
}

/* Takes what exists of the sequence already, since that costs no pages if others hold it too, and
 * then sees whether the rest can be promised. */
static bool try_to_admit(ls_scheduler *self, ls_sequence *next, const ls_sequence *sibling) {
    ls_job *job = next->job;
    bool alone = TAILQ_EMPTY(&self->active);
    ls_set_stage(self, next, LS_ACTIVE);
    if (sibling) {
        ls_pages_share(self->pool, &next->pages, &sibling->pages, job->prompt_count - 1);
        if (keeps_pages(self))
            ls_index_pages(self, next);
    }
    ls_catch_up(self, next, NULL);
    for (int i = 1; job->of_beams && i < job->size; i++) {
        ls_set_stage(self, &job->sequences[i], LS_ACTIVE);
        job->sequences[i].parked = true;
    }

    /* Starting again is dear for beams, so they start only with room to finish. */
    const ls_step_limits *limits = &self->settings.limits;
    int64_t margin = 0;
    if (job->of_beams)
        margin = ls_beam_pages(limits, job->prompt_count, job->max_count - job->prompt_count,
                               job->size) -
                 ls_sequence_pages(&limits->tables, limits->cp_size, job->prompt_count);
    count_spare(self, job);
    if (alone || spare_suffices(self, margin))
        return true;
    send_back(self, next);
    self->stuck = true;
    return false;
}

/* LongRoPE rotates all of a sequence's keys anew once it is long. */
static void trim_pages(ls_scheduler *self) {
    ls_sequence *sequence = NULL;
    TAILQ_FOREACH (sequence, &self->active, link)
        if (ls_frequency_set(self, sequence->count) != sequence->frequency_set)
            ls_begin_pages(self, sequence);
        else
            ls_pages_slide(self->pool, &sequence->pages);
}

/* Promises are generous, but the oldest is sure to fit when it is alone. */
static bool can_suspend(const ls_scheduler *self) {
    const ls_sequence *oldest = TAILQ_FIRST(&self->active);
    const ls_sequence *youngest = TAILQ_LAST(&self->active, ls_sequences);
    return oldest->job->of_beams ? youngest->job != oldest->job : youngest != oldest;
}

void ls_admit(ls_scheduler *scheduler) {
    trim_pages(scheduler);
    bool pressed = false;
    for (count_spare(scheduler, NULL); !spare_suffices(scheduler, 0) && can_suspend(scheduler);
         count_spare(scheduler, NULL)) {
        suspend_youngest(scheduler);
        pressed = true;
    }
    wake_samples(scheduler);

    ls_sequence *next = NULL;
    while (!pressed && !scheduler->stuck && (next = TAILQ_FIRST(&scheduler->waiting))) {
        ls_job *job = next->job;
        const ls_sequence *sibling = job->size > 1 ? leading_sample(scheduler, next) : NULL;
        if (sibling && sibling->pages.tokens < job->prompt_count - 1) {
            ls_set_stage(scheduler, next, LS_DORMANT);
            continue;
        }
        if (scheduler->free_slot_count < (job->of_beams ? job->size : 1) ||
            !marks_fit(scheduler, next) || !try_to_admit(scheduler, next, sibling))
            break;
        ls_count_cached(scheduler, next);
        if (job->sample.penalised)
            write_marks(scheduler, next);
    }
}
