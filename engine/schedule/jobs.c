/* Jobs and their sequences, from arrival to removal. */
#include <stdlib.h>

#include "base/host.h"
#include "engine/schedule/state.h"

ls_scheduler *ls_scheduler_create(const ls_schedule_settings *settings) {
    const ls_step_limits *limits = &settings->limits;
    ls_scheduler *self = ls_alloc(1, sizeof *self);
    self->settings = *settings;
    self->pool =
        ls_pool_create(&(ls_pool_settings){limits->members, settings->pages, settings->host_pages,
                                           limits->tables, settings->hash_key});
    TAILQ_INIT(&self->jobs);
    TAILQ_INIT(&self->active);
    TAILQ_INIT(&self->waiting);
    self->free_slots = ls_alloc(limits->slots, sizeof(int));
    for (int slot = limits->slots - 1; slot >= 0; slot--)
        self->free_slots[self->free_slot_count++] = slot;
    for (int flight = 0; flight < LS_FLIGHTS; flight++)
        self->flights[flight] = ls_alloc(limits->draws, sizeof(ls_taker));
    self->spare = ls_alloc(limits->members, sizeof(int));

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
    for (int flight = 0; flight < LS_FLIGHTS; flight++)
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

static ls_draw draw_for(const ls_request *request, int vocabulary) {
    ls_draw draw = {.top_p = 1,
                    .logprob = request->logprobs,
                    .lists = request->logprobs && request->top_logprobs > 0};
    if (request->beam_width > 1) {
        draw.logprob = draw.lists = true;
        return draw;
    }
    ls_sampler sampler = request->sampler;
    sampler.top_p = sampler.top_p > 0 ? sampler.top_p : 1;
    sampler.repetition_penalty = sampler.repetition_penalty > 0 ? sampler.repetition_penalty : 1;
    draw.repetition_penalty = sampler.repetition_penalty;
    draw.frequency_penalty = sampler.frequency_penalty;
    draw.presence_penalty = sampler.presence_penalty;
    draw.marked = request->bias_count > 0 || sampler.repetition_penalty != 1 ||
                  sampler.frequency_penalty != 0 || sampler.presence_penalty != 0;
    bool greedy = sampler.temperature < 1e-5F || sampler.top_k == 1 || sampler.top_p < 1e-30F;
    if (!greedy) {
        draw.temperature = sampler.temperature;
        draw.top_k = sampler.top_k < vocabulary ? sampler.top_k : 0;
        draw.top_p = sampler.top_p;
        draw.min_p = sampler.min_p;
    }
    return draw;
}

ls_job *ls_scheduler_add(ls_scheduler *scheduler, const ls_request *request,
                         ls_name_space name_space, int listed, void *owner) {
    int size = request->beam_width > 1 ? request->beam_width : LS_MAX(request->choices, 1);
    int prompt_count = (int)request->prompt_tokens;
    ls_name_space own_space = {{1, ++scheduler->jobs_added}};
    ls_job *job = ls_alloc(1, sizeof *job + size * sizeof(ls_sequence));
    *job = (ls_job){.owner = owner,
                    .prompt_count = prompt_count,
                    .max_count = prompt_count + LS_MAX(request->max_tokens, 1),
                    .draw = draw_for(request, scheduler->settings.limits.vocabulary),
                    .seed = request->seed,
                    .biases = ls_copy(request->biases, request->bias_count, sizeof(ls_bias)),
                    .bias_count = request->bias_count,
                    .name_space = scheduler->settings.shares_prefixes ? name_space : own_space,
                    .of_beams = request->beam_width > 1,
                    .listed = listed,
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
static void drop_draws(ls_scheduler *self, const ls_sequence *sequence, bool scores_too) {
    for (int flight = 0; flight < LS_FLIGHTS; flight++)
        for (ls_taker *taker = self->flights[flight];
             taker < self->flights[flight] + self->settings.limits.draws; taker++)
            if (taker->sequence == sequence && (scores_too || !taker->scores_prompt))
                taker->sequence = NULL;
}

void ls_begin_pages(ls_scheduler *scheduler, ls_sequence *sequence) {
    ls_name_space space = sequence->job->name_space;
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
        drop_draws(self, sequence, false);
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
        drop_draws(scheduler, sequence, true);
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

ls_taker ls_commit(ls_scheduler *scheduler, int flight, int draw, int32_t token) {
    ls_taker taker = scheduler->flights[flight][draw];
    scheduler->flights[flight][draw].sequence = NULL;
    if (taker.sequence && !taker.scores_prompt) {
        taker.sequence->drawn--;
        if (!taker.sequence->job->of_beams)
            taker.sequence->tokens[taker.sequence->count++] = token;
    }
    return taker;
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
    counters.held_pages = counters.pages = (int64_t)settings->pages * settings->limits.members;
    for (int member = 0; member < settings->limits.members; member++)
        counters.held_pages -= ls_pool_available(scheduler->pool, member);
    return counters;
}
