/* Jobs and their sequences, from arrival to removal. */
#include <stdlib.h>

#include "base/host.h"
#include "engine/schedule/state.h"

ls_scheduler *ls_scheduler_create(const ls_schedule_settings *settings) {
    const ls_step_limits *limits = &settings->limits;
    ls_scheduler *self = ls_alloc(1, sizeof *self);
    self->settings = *settings;
    self->pool =
        ls_pool_create(&(ls_pool_settings){limits->cp_size, settings->pages, settings->host_pages,
                                           limits->tables, settings->hash_key});
    TAILQ_INIT(&self->jobs);
    TAILQ_INIT(&self->active);
    TAILQ_INIT(&self->waiting);
    self->free_slots = ls_alloc(limits->slots, sizeof(int));
    for (int slot = limits->slots - 1; slot >= 0; slot--)
        self->free_slots[self->free_slot_count++] = slot;
    for (int flight = 0; flight < LS_STEPS_IN_FLIGHT; flight++)
        self->flights[flight] = ls_alloc(limits->samples, sizeof(ls_sample_owner));
    self->spare = ls_alloc(limits->cp_size, sizeof(int));

    ls_step_shape largest = ls_largest_step(limits);
    self->lists = ls_step_at(ls_alloc(ls_step_at(NULL, &largest).bytes, 1), &largest);
    self->copies = (ls_moves){self->lists.copies, 0, largest.copies};
    self->loads = (ls_moves){self->lists.loads, 0, largest.loads};
    self->stores = (ls_moves){self->lists.stores, 0, largest.stores};
    self->decoders = ls_alloc(limits->slots, sizeof *self->decoders);
    self->seen = ls_alloc(limits->vocabulary, sizeof(uint32_t));
    return self;
}

void ls_scheduler_destroy(ls_scheduler *scheduler) {
    if (!scheduler)
        return;
    ls_pool_destroy(scheduler->pool);
    free(scheduler->free_slots);
    for (int flight = 0; flight < LS_STEPS_IN_FLIGHT; flight++)
        free(scheduler->flights[flight]);
    free(scheduler->spare);
    free(scheduler->lists.rows);
    free(scheduler->decoders);
    free(scheduler->seen);
    free(scheduler);
}

void ls_scheduler_set_trial(ls_scheduler *scheduler, ls_trial trial) {
    scheduler->trial = trial;
}

static ls_sampling_params sample_for(const ls_request *request, int vocabulary) {
    ls_sampling_params sample = {.top_p = 1,
                                 .logprob = request->logprobs,
                                 .wants_top_logits =
                                     request->logprobs && request->top_logprobs > 0};
    if (request->beam_width > 1) {
        sample.logprob = sample.wants_top_logits = true;
        return sample;
    }
    ls_sampler sampler = request->sampler;
    sampler.top_p = sampler.top_p > 0 ? sampler.top_p : 1;
    sampler.repetition_penalty = sampler.repetition_penalty > 0 ? sampler.repetition_penalty : 1;
    sample.repetition_penalty = sampler.repetition_penalty;
    sample.frequency_penalty = sampler.frequency_penalty;
    sample.presence_penalty = sampler.presence_penalty;
    sample.penalised = request->bias_count > 0 || sampler.repetition_penalty != 1 ||
                       sampler.frequency_penalty != 0 || sampler.presence_penalty != 0;
    bool greedy = sampler.temperature < 1e-5F || sampler.top_k == 1 || sampler.top_p < 1e-30F;
    if (!greedy) {
        sample.temperature = sampler.temperature;
        sample.top_k = sampler.top_k < vocabulary ? sampler.top_k : 0;
        sample.top_p = sampler.top_p;
        sample.min_p = sampler.min_p;
    }
    return sample;
}

ls_job *ls_scheduler_add(ls_scheduler *scheduler, const ls_request *request,
                         ls_namespace name_space, int top_count, void *owner) {
    int size = request->beam_width > 1 ? request->beam_width : LS_MAX(request->choices, 1);
    int prompt_count = (int)request->prompt_tokens;
    ls_namespace own_space = {{1, ++scheduler->jobs_added}};
    ls_job *job = ls_alloc(1, sizeof *job + size * sizeof(ls_sequence));
    *job = (ls_job){.owner = owner,
                    .prompt_count = prompt_count,
                    .max_count = prompt_count + LS_MAX(request->max_tokens, 1),
                    .sample = sample_for(request, scheduler->settings.limits.vocabulary),
                    .seed = request->seed,
                    .biases = ls_copy(request->biases, request->bias_count, sizeof(ls_bias)),
                    .bias_count = request->bias_count,
                    .name_space = scheduler->settings.shares_prefixes ? name_space : own_space,
                    .of_beams = request->beam_width > 1,
                    .top_count = top_count,
                    .scored = request->prompt_logprobs ? 0 : prompt_count - 1,
                    .dormant = size,
                    .size = size};
    for (ls_sequence *sequence = job->sequences; sequence < job->sequences + size; sequence++)
        *sequence = (ls_sequence){.job = job, .count = prompt_count};
    TAILQ_INSERT_TAIL(&scheduler->jobs, job, link);

    ls_sequence *first = job->sequences;
    first->tokens = ls_copy(request->prompt, prompt_count, sizeof(int32_t));
    first->stage = LS_WAITING;
    job->dormant--;
    scheduler->waiting_count += size;
    TAILQ_INSERT_TAIL(&scheduler->waiting, first, link);
    return job;
}

/* Scores of a prompt hold wherever its sequence goes, so only the end of the job drops those. */
static void drop_samples(ls_scheduler *self, const ls_sequence *sequence, bool scores_too) {
    for (int flight = 0; flight < LS_STEPS_IN_FLIGHT; flight++)
        for (ls_sample_owner *owner = self->flights[flight];
             owner < self->flights[flight] + self->settings.limits.samples; owner++)
            if (owner->sequence == sequence && (scores_too || !owner->scores_prompt))
                owner->sequence = NULL;
}

void ls_begin_pages(ls_scheduler *scheduler, ls_sequence *sequence) {
    ls_namespace space = sequence->job->name_space;
    sequence->frequency_set = ls_frequency_set(scheduler, sequence->count);
    space.words[0] = 2 * space.words[0] + sequence->frequency_set;
    ls_pages_release(scheduler->pool, &sequence->pages);
    ls_pages_begin(scheduler->pool, &sequence->pages, space, sequence->tokens, sequence->count);
}

/* Memory for the whole length is taken only now, so that a long queue costs just its prompts. */
static void activate(ls_scheduler *self, ls_sequence *sequence) {
    const ls_job *job = sequence->job;
    if (!sequence->pages.ids) {
        sequence->pages.ids = ls_alloc(ls_pages_for(job->max_count),
                                       self->settings.limits.tables.count * sizeof(int32_t));
        sequence->tokens = ls_resize(sequence->tokens, job->max_count, sizeof(int32_t));
        if (sequence != job->sequences)
            memcpy(sequence->tokens, job->sequences->tokens, job->prompt_count * sizeof(int32_t));
    }
    ls_begin_pages(self, sequence);
    sequence->slot = self->free_slots[--self->free_slot_count];
    TAILQ_INSERT_TAIL(&self->active, sequence, link);
}

/* A token in flight is drawn again later and comes out the same: its noise follows the position. */
static void deactivate(ls_scheduler *self, ls_sequence *sequence) {
    if (sequence->drawn > 0)
        drop_samples(self, sequence, false);
    sequence->drawn = 0;
    sequence->parked = false;
    ls_pages_release(self->pool, &sequence->pages);
    self->free_slots[self->free_slot_count++] = sequence->slot;
    TAILQ_REMOVE(&self->active, sequence, link);
}

void ls_set_stage(ls_scheduler *scheduler, ls_sequence *sequence, int stage) {
    if (sequence->stage == LS_ACTIVE)
        deactivate(scheduler, sequence);
    if (sequence->stage == LS_WAITING)
        TAILQ_REMOVE(&scheduler->waiting, sequence, link);
    scheduler->waiting_count += (stage < LS_ACTIVE) - (sequence->stage < LS_ACTIVE);
    sequence->job->dormant += (stage == LS_DORMANT) - (sequence->stage == LS_DORMANT);
    sequence->stage = stage;
    scheduler->stuck = false;
    if (stage == LS_ACTIVE)
        activate(scheduler, sequence);
    if (stage == LS_WAITING)
        TAILQ_INSERT_HEAD(&scheduler->waiting, sequence, link);
}

void ls_index_pages(ls_scheduler *scheduler, ls_sequence *sequence) {
    const ls_job *job = sequence->job;
    /* What a beam has after the prompt changes with every branch. */
    int count = !job->of_beams               ? sequence->count
                : sequence == job->sequences ? job->prompt_count
                                             : 0;
    ls_pages_index(scheduler->pool, &sequence->pages, sequence->tokens, count);
}

void ls_scheduler_end(ls_scheduler *scheduler, ls_sequence *sample) {
    if (sample->stage == LS_ACTIVE && scheduler->settings.shares_prefixes)
        ls_index_pages(scheduler, sample);
    ls_set_stage(scheduler, sample, LS_ENDED);
}

void ls_scheduler_remove(ls_scheduler *scheduler, ls_job *job) {
    for (ls_sequence *sequence = job->sequences; sequence < job->sequences + job->size;
         sequence++) {
        ls_scheduler_end(scheduler, sequence);
        drop_samples(scheduler, sequence, true);
        free(sequence->tokens);
        free(sequence->pages.ids);
    }
    TAILQ_REMOVE(&scheduler->jobs, job, link);
    free(job->biases);
    free(job);
}

static void take_after(ls_scheduler *self, ls_sequence *beam, const ls_sequence *parent) {
    int prompt_count = beam->job->prompt_count;
    ls_pages_share(self->pool, &beam->pages, &parent->pages, parent->pages.tokens);
    memcpy(beam->tokens + prompt_count, parent->tokens + prompt_count,
           (parent->count - prompt_count) * sizeof(int32_t));
    beam->count = parent->count;
}

void ls_scheduler_branch(ls_scheduler *scheduler, ls_job *job, const int *parents,
                         const int32_t *tokens) {
    for (int i = 0; i < job->size; i++)
        if (parents[i] != i)
            take_after(scheduler, &job->sequences[i], &job->sequences[parents[i]]);
    for (int i = 0; i < job->size; i++) {
        ls_sequence *beam = &job->sequences[i];
        beam->tokens[beam->count++] = tokens[i];
        beam->parked = false;
    }
}

ls_sample_owner ls_commit(ls_scheduler *scheduler, int flight, int sample, int32_t token) {
    ls_sample_owner owner = scheduler->flights[flight][sample];
    scheduler->flights[flight][sample].sequence = NULL;
    if (owner.sequence && !owner.scores_prompt) {
        owner.sequence->drawn--;
        if (!owner.sequence->job->of_beams)
            owner.sequence->tokens[owner.sequence->count++] = token;
    }
    return owner;
}

ls_job *ls_scheduler_oldest(const ls_scheduler *scheduler) {
    return TAILQ_FIRST(&scheduler->jobs);
}

const ls_pool *ls_scheduler_pool(const ls_scheduler *scheduler) {
    return scheduler->pool;
}

ls_counters ls_scheduler_counters(const ls_scheduler *scheduler) {
    const ls_schedule_settings *settings = &scheduler->settings;
    ls_counters counters = scheduler->counters;
    counters.waiting = scheduler->waiting_count;
    counters.running = settings->limits.slots - scheduler->free_slot_count;
    counters.held_pages = counters.pages = (int64_t)settings->pages * settings->limits.cp_size;
    for (int cp_rank = 0; cp_rank < settings->limits.cp_size; cp_rank++)
        counters.held_pages -= ls_pool_available(scheduler->pool, cp_rank);
    return counters;
}
