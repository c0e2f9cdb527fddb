/* The scheduler's bookkeeping of sequences and their groups, from arrival to removal.
 *
 * A group is one request's sequences: its `n` choices or its beams. The first prefills the prompt,
 * while the others await their fork from it. A slot is a running sequence's place in the devices'
 * page tables and penalty state. A sample is a new token or a prompt logprob, and is in flight
 * until its step has been committed. */
#include <limits.h>
#include <stdlib.h>

#include "base/host.h"
#include "engine/cache/prefix.h"
#include "engine/schedule/state.h"

ls_scheduler *ls_scheduler_create(const ls_schedule_settings *settings) {
    const ls_step_limits *limits = &settings->limits;
    ls_scheduler *self = ls_alloc(1, sizeof *self);
    self->settings = *settings;
    self->pool = ls_pool_create(&(ls_pool_settings){.cp_size = limits->cp_size,
                                                    .pages = settings->pages,
                                                    .host_pages = settings->host_pages,
                                                    .tables = limits->tables,
                                                    .hash_key = settings->hash_key});
    TAILQ_INIT(&self->groups);
    TAILQ_INIT(&self->running);
    TAILQ_INIT(&self->waiting);
    self->free_slots = ls_alloc(limits->slots, sizeof(int));
    for (int slot = limits->slots - 1; slot >= 0; slot--)
        self->free_slots[self->free_slot_count++] = slot;
    for (int i = 0; i < LS_STEPS_IN_FLIGHT; i++)
        self->sample_owners[i] = ls_alloc(limits->samples, sizeof(ls_sample_owner));
    self->spare_pages = ls_alloc(limits->cp_size, sizeof(int));

    /* A step's page table updates, page copies and so on collect in a block of the largest size.
     * ls_step_at lays the lists out in it, and with NULL only finds its size. */
    ls_step_shape largest = ls_largest_step(limits);
    self->device_updates = ls_step_at(ls_alloc(ls_step_at(NULL, &largest).bytes, 1), &largest);
    self->copies = (ls_move_list){.moves = self->device_updates.copies, .capacity = largest.copies};
    self->swap_ins =
        (ls_move_list){.moves = self->device_updates.swap_ins, .capacity = largest.swap_ins};
    self->swap_outs =
        (ls_move_list){.moves = self->device_updates.swap_outs, .capacity = largest.swap_outs};
    self->decode_rows = ls_alloc(limits->slots, sizeof *self->decode_rows);
    self->snapshot_ids = ls_alloc(ls_state_page_count(self->pool), sizeof(int32_t));
    self->seen_counts_scratch = ls_alloc(limits->vocabulary, sizeof(uint32_t));
    return self;
}

void ls_scheduler_destroy(ls_scheduler *scheduler) {
    if (!scheduler)
        return;
    ls_pool_destroy(scheduler->pool);
    free(scheduler->free_slots);
    for (int i = 0; i < LS_STEPS_IN_FLIGHT; i++)
        free(scheduler->sample_owners[i]);
    free(scheduler->spare_pages);
    free(scheduler->device_updates.rows); /* the start of the block that has all its lists */
    free(scheduler->decode_rows);
    free(scheduler->snapshot_ids);
    free(scheduler->seen_counts_scratch);
    free(scheduler);
}

/* Converts a request's sampler, in which 0 turns a setting off, to what the sampling kernels read.
 * There, a top_p of 1, a top_k of 0 and a repetition penalty of 1 are off, and a temperature of 0
 * is greedy. A beam search needs only the top logits and a logprob. */
static ls_sampling_params sampling_params_for(const ls_request *request, int vocabulary) {
    if (request->beam_width > 1)
        return (ls_sampling_params){.top_p = 1, .logprob = true, .wants_top_logits = true};
    ls_sampler sampler = request->sampler;
    sampler.top_p = sampler.top_p > 0 ? sampler.top_p : 1;
    sampler.repetition_penalty = sampler.repetition_penalty > 0 ? sampler.repetition_penalty : 1;
    ls_sampling_params params = {.top_p = 1,
                                 .logprob = request->logprobs,
                                 .wants_top_logits = request->logprobs && request->top_logprobs > 0,
                                 .repetition_penalty = sampler.repetition_penalty,
                                 .frequency_penalty = sampler.frequency_penalty,
                                 .presence_penalty = sampler.presence_penalty};
    /* The logit biases are part of the devices' penalty state. */
    params.penalised = request->bias_count > 0 || sampler.repetition_penalty != 1 ||
                       sampler.frequency_penalty != 0 || sampler.presence_penalty != 0;
    /* So small a temperature or top_p leaves only the likeliest token. */
    bool greedy = sampler.temperature < 1e-5F || sampler.top_k == 1 || sampler.top_p < 1e-30F;
    if (!greedy) {
        params.temperature = sampler.temperature;
        params.top_k = sampler.top_k < vocabulary ? sampler.top_k : 0;
        params.top_p = sampler.top_p;
        params.min_p = sampler.min_p;
    }
    return params;
}

/* Puts the sequence into a queue, behind all others of its priority. */
static void enqueue_last(struct ls_sequence_queue *queue, ls_sequence *sequence) {
    ls_sequence *before = TAILQ_LAST(queue, ls_sequence_queue);
    while (before && before->group->priority > sequence->group->priority)
        before = TAILQ_PREV(before, ls_sequence_queue, link);
    if (before)
        TAILQ_INSERT_AFTER(queue, before, sequence, link);
    else
        TAILQ_INSERT_HEAD(queue, sequence, link);
}

/* Puts the sequence into a queue, before all others of its priority. */
static void enqueue_first(struct ls_sequence_queue *queue, ls_sequence *sequence) {
    ls_sequence *after = TAILQ_FIRST(queue);
    while (after && after->group->priority < sequence->group->priority)
        after = TAILQ_NEXT(after, link);
    if (after)
        TAILQ_INSERT_BEFORE(after, sequence, link);
    else
        TAILQ_INSERT_TAIL(queue, sequence, link);
}

ls_sequence_group *ls_scheduler_add(ls_scheduler *scheduler, const ls_request *request,
                                    ls_namespace name_space, int top_logit_count, void *owner) {
    int sequence_count =
        request->beam_width > 1 ? request->beam_width : LS_MAX(request->choices, 1);
    int prompt_length = (int)request->prompt_tokens;
    scheduler->groups_added++;
    /* Without prefix caching, the group's serial number gives it a namespace that no other has. */
    if (!scheduler->settings.prefix_caching)
        name_space = (ls_namespace){.words = {1, scheduler->groups_added}};
    ls_sequence_group *group = ls_alloc(1, sizeof *group + sequence_count * sizeof(ls_sequence));
    *group = (ls_sequence_group){
        .owner = owner,
        .priority = request->priority,
        .prompt_length = prompt_length,
        .max_length = prompt_length + LS_MAX(request->max_tokens, 1),
        .sampling = sampling_params_for(request, scheduler->settings.limits.vocabulary),
        .seed = request->seed,
        .biases = ls_copy(request->biases, request->bias_count, sizeof(ls_bias)),
        .bias_count = request->bias_count,
        .name_space = name_space,
        .beam_search = request->beam_width > 1,
        .top_logit_count = top_logit_count,
        /* The prompt's last position means that no prompt logprobs are left to do. */
        .next_logprob_position = request->prompt_logprobs ? 0 : prompt_length - 1,
        .awaiting_fork_count = sequence_count - 1,
        .sequence_count = sequence_count};
    for (int i = 0; i < sequence_count; i++)
        group->sequences[i] = (ls_sequence){
            .group = group, .status = LS_SEQUENCE_AWAITING_FORK, .token_count = prompt_length};
    TAILQ_INSERT_TAIL(&scheduler->groups, group, link);

    /* Only the first sequence is queued. It prefills the prompt for all. */
    ls_sequence *first = &group->sequences[0];
    first->tokens = ls_copy(request->prompt, prompt_length, sizeof(int32_t));
    first->status = LS_SEQUENCE_WAITING;
    enqueue_last(&scheduler->waiting, first);
    if (first == TAILQ_FIRST(&scheduler->waiting))
        scheduler->admission_blocked = false;
    scheduler->waiting_count += sequence_count;
    return group;
}

/* Marks the sequence's samples in the steps in flight as unwanted. Prompt logprobs belong to the
 * whole group and are not computed again, so only the group's removal drops them. */
static void drop_in_flight_samples(ls_scheduler *self, const ls_sequence *sequence,
                                   bool prompt_logprobs_too) {
    for (int step_index = 0; step_index < LS_STEPS_IN_FLIGHT; step_index++)
        for (int sample = 0; sample < self->settings.limits.samples; sample++) {
            ls_sample_owner *owner = &self->sample_owners[step_index][sample];
            if (owner->sequence == sequence && (prompt_logprobs_too || !owner->is_prompt_logprob))
                owner->sequence = NULL;
        }
}

void ls_reset_pages(ls_scheduler *scheduler, ls_sequence *sequence) {
    sequence->rope_frequency_set = ls_rope_frequency_set(scheduler, sequence->token_count);
    /* Keys that were rotated with different RoPE frequencies must not be shared, so the frequency
     * set, 0 or 1, goes into the sequence's prefix cache namespace. */
    ls_namespace name_space = sequence->group->name_space;
    name_space.words[0] = 2 * name_space.words[0] + sequence->rope_frequency_set;
    ls_pages_release(scheduler->pool, &sequence->pages);
    ls_pages_init(scheduler->pool, &sequence->pages, name_space, sequence->tokens,
                  sequence->token_count);
}

/* Gives a sequence a slot and empty page tables. Host memory for its full length is allocated only
 * when it first runs, so that a long queue costs no more than its prompts. */
static void start_running(ls_scheduler *self, ls_sequence *sequence) {
    const ls_sequence_group *group = sequence->group;
    const ls_sequence *first = &group->sequences[0];
    if (!sequence->pages.ids) { /* it has never run */
        sequence->pages.ids = ls_alloc(ls_pages_for_tokens(group->max_length),
                                       self->settings.limits.tables.count * sizeof(int32_t));
        sequence->pages.state.ids = ls_alloc(ls_state_page_count(self->pool), sizeof(int32_t));
        sequence->tokens = ls_resize(sequence->tokens, group->max_length, sizeof(int32_t));
        if (sequence != first)
            memcpy(sequence->tokens, first->tokens, group->prompt_length * sizeof(int32_t));
    }
    ls_reset_pages(self, sequence);
    sequence->step_token_limit = INT_MAX;
    sequence->slot = self->free_slots[--self->free_slot_count];
    enqueue_last(&self->running, sequence);
}

/* Takes a sequence's pages and slot away. A token in flight is dropped. If the sequence runs again,
 * it samples the same token, because the sampling noise is a function of the position. */
static void stop_running(ls_scheduler *self, ls_sequence *sequence) {
    if (sequence->in_flight_tokens > 0)
        drop_in_flight_samples(self, sequence, /* prompt_logprobs_too */ false);
    sequence->in_flight_tokens = 0;
    sequence->beam_paused = sequence->has_sampled_in_slot = false;
    ls_ngram_destroy(sequence->ngrams);
    sequence->ngrams = NULL;
    ls_pages_release(self->pool, &sequence->pages);
    self->free_slots[self->free_slot_count++] = sequence->slot;
    TAILQ_REMOVE(&self->running, sequence, link);
}

/* Adds `delta`, +1 or -1, to the counts of waiting sequences and of those awaiting a fork, as far
 * as the sequence's status belongs to them. */
static void adjust_waiting_counts(ls_scheduler *self, const ls_sequence *sequence, int delta) {
    if (sequence->status == LS_SEQUENCE_AWAITING_FORK)
        sequence->group->awaiting_fork_count += delta;
    if (sequence->status == LS_SEQUENCE_AWAITING_FORK || sequence->status == LS_SEQUENCE_WAITING)
        self->waiting_count += delta;
}

void ls_set_status(ls_scheduler *scheduler, ls_sequence *sequence, ls_sequence_status status) {
    if (sequence->status == LS_SEQUENCE_RUNNING)
        stop_running(scheduler, sequence);
    if (sequence->status == LS_SEQUENCE_WAITING)
        TAILQ_REMOVE(&scheduler->waiting, sequence, link);
    adjust_waiting_counts(scheduler, sequence, -1);
    sequence->status = status;
    adjust_waiting_counts(scheduler, sequence, +1);
    scheduler->admission_blocked = false;
    if (status == LS_SEQUENCE_RUNNING)
        start_running(scheduler, sequence);
    if (status == LS_SEQUENCE_WAITING)
        enqueue_first(&scheduler->waiting, sequence);
}

int ls_cacheable_tokens(const ls_sequence *sequence) {
    const ls_sequence_group *group = sequence->group;
    /* A beam's output changes with every fork, so only the first beam's prompt is cached. */
    if (group->beam_search)
        return sequence == &group->sequences[0] ? group->prompt_length : 0;
    return sequence->token_count;
}

void ls_add_to_prefix_cache(ls_scheduler *scheduler, ls_sequence *sequence) {
    ls_prefix_insert(scheduler->pool, &sequence->pages, sequence->tokens,
                     ls_cacheable_tokens(sequence));
}

void ls_leave_in_prefix_cache(ls_scheduler *scheduler, ls_sequence *sequence, bool will_resume) {
    ls_add_to_prefix_cache(scheduler, sequence);
    if (sequence->pages.state.has_pages)
        ls_prefix_keep_state(scheduler->pool, &sequence->pages, sequence->tokens,
                             ls_cacheable_tokens(sequence), will_resume);
}

void ls_scheduler_finish(ls_scheduler *scheduler, ls_sequence *sequence) {
    if (sequence->status == LS_SEQUENCE_RUNNING && scheduler->settings.prefix_caching)
        ls_leave_in_prefix_cache(scheduler, sequence, /* will_resume */ false);
    ls_set_status(scheduler, sequence, LS_SEQUENCE_FINISHED);
}

void ls_scheduler_remove(ls_scheduler *scheduler, ls_sequence_group *group) {
    for (int i = 0; i < group->sequence_count; i++) {
        ls_sequence *sequence = &group->sequences[i];
        ls_scheduler_finish(scheduler, sequence);
        drop_in_flight_samples(scheduler, sequence, /* prompt_logprobs_too */ true);
        free(sequence->tokens);
        free(sequence->pages.ids);
        free(sequence->pages.state.ids);
    }
    TAILQ_REMOVE(&scheduler->groups, group, link);
    free(group->biases);
    free(group);
}

/* Replaces a beam's output and pages with those of `parent`. */
static void fork_beam(ls_scheduler *self, ls_sequence *beam, const ls_sequence *parent) {
    int prompt_length = beam->group->prompt_length;
    ls_pages_fork(self->pool, &beam->pages, &parent->pages, parent->pages.computed_tokens);
    memcpy(beam->tokens + prompt_length, parent->tokens + prompt_length,
           (parent->token_count - prompt_length) * sizeof(int32_t));
    beam->token_count = parent->token_count;
}

void ls_scheduler_fork_beams(ls_scheduler *scheduler, ls_sequence_group *group, const int *parents,
                             const int32_t *tokens) {
    for (int i = 0; i < group->sequence_count; i++)
        if (parents[i] != i)
            fork_beam(scheduler, &group->sequences[i], &group->sequences[parents[i]]);
    for (int i = 0; i < group->sequence_count; i++) {
        ls_sequence *beam = &group->sequences[i];
        beam->tokens[beam->token_count++] = tokens[i];
        beam->beam_paused = false;
    }
}

const ls_sample_owner *ls_sample_owners(const ls_scheduler *scheduler, int step_index) {
    return scheduler->sample_owners[step_index];
}

ls_sample_owner ls_commit(ls_scheduler *scheduler, int step_index, int sample_index, int32_t token,
                          bool valid) {
    ls_sample_owner *entry = &scheduler->sample_owners[step_index][sample_index];
    if (entry->sequence && entry->draft_index > 0)
        ls_commit_draft(scheduler, entry, valid);
    ls_sample_owner owner = *entry;
    entry->sequence = NULL;
    ls_sequence *sequence = owner.sequence;
    if (sequence && !owner.is_prompt_logprob) {
        sequence->in_flight_tokens--;
        if (!sequence->group->beam_search)
            sequence->tokens[sequence->token_count++] = token;
    }
    return owner;
}

ls_sequence_group *ls_scheduler_oldest_group(const ls_scheduler *scheduler) {
    return TAILQ_FIRST(&scheduler->groups);
}

const ls_pool *ls_scheduler_pool(const ls_scheduler *scheduler) {
    return scheduler->pool;
}

ls_counters ls_scheduler_counters(const ls_scheduler *scheduler) {
    const ls_schedule_settings *settings = &scheduler->settings;
    ls_counters counters = scheduler->counters;
    counters.requests = (int64_t)scheduler->groups_added;
    counters.waiting = scheduler->waiting_count;
    counters.running = settings->limits.slots - scheduler->free_slot_count;
    counters.pages = (int64_t)settings->pages * settings->limits.cp_size;
    counters.held_pages = counters.pages;
    for (int cp_rank = 0; cp_rank < settings->limits.cp_size; cp_rank++)
        counters.held_pages -= ls_pool_available_pages(scheduler->pool, cp_rank);
    return counters;
}

bool ls_scheduler_has_backlog(const ls_scheduler *scheduler) {
    return !TAILQ_EMPTY(&scheduler->waiting);
}
