#include "tests/unit/simulator.h"

#include <stdlib.h>

#include "base/host.h"
#include "tests/support/suite.h"

static const ls_bias the_bias = {7, 0.5F};

ls_schedule_settings settings_for(int slots, int rows, int context_pages, int pages) {
    return (ls_schedule_settings){
        .limits = {.slots = slots, .rows = rows, .table_width = context_pages}, .pages = pages};
}

void set_drafter_share(ls_step_costs *costs, double share) {
    for (int rows = 1; rows <= LS_MAX_SPECULATIVE_ROWS; rows++)
        costs->drafter_rows[rows] = share * costs->rows[rows];
    costs->drafter_attention = share;
}

ls_step_costs costs_with_free_rows(int free_rows) {
    ls_step_costs costs = {.drafting = 0.05};
    for (int rows = 1; rows <= LS_MAX_SPECULATIVE_ROWS; rows++)
        costs.rows[rows] = LS_MAX((double)rows / free_rows, 1);
    set_drafter_share(&costs, 0.1);
    return costs;
}

static int force_random_tokens(const ls_sequence *sequence, int32_t *tokens, int most) {
    CU_ASSERT(sequence->constrained);
    int count = random_between(0, 1) ? 0 : random_between(1, most);
    for (int i = 0; i < count; i++)
        tokens[i] = random_between(0, 3) == 0 ? 1 : 0;
    return count;
}

static int allow_random_tokens(const ls_sequence *sequence, const int32_t *tokens, int count) {
    CU_ASSERT(sequence->constrained && tokens[count - 1] >= 0);
    return random_between(0, 1) ? count : random_between(0, count);
}

simulator *simulator_create(ls_schedule_settings settings, bool overlaps) {
    ls_step_limits *limits = &settings.limits;
    limits->vocabulary = SIMULATED_VOCABULARY;
    limits->samples = limits->samples ? limits->samples : limits->slots + limits->rows;
    limits->cp_size = LS_MAX(limits->cp_size, 1);
    limits->tables =
        limits->tables.count ? limits->tables : (ls_tables){.count = 1, .full_attention_tables = 1};
    settings.constraints = (ls_constraint_hooks){force_random_tokens, allow_random_tokens};
    ls_step_shape largest = ls_largest_step(limits);
    simulator *self = ls_alloc(1, sizeof *self);
    self->settings = settings;
    self->overlaps = overlaps;
    self->scheduler = ls_scheduler_create(&settings);
    self->device = device_create(&settings);
    self->step = ls_alloc(ls_step_at(NULL, &largest).bytes, 1);
    for (int step_index = 0; step_index < LS_STEPS_IN_FLIGHT; step_index++)
        self->results[step_index] = ls_alloc(limits->samples, sizeof(device_sample));
    return self;
}

void simulator_drain(simulator *self) {
    for (int steps = 0; self->live_requests > 0 && !self->fault && steps < 200000; steps++)
        simulator_step(self);
}

event_counts simulator_finish(simulator *self) {
    simulator_drain(self);
    CHECK(!self->fault, "step %d: %s", self->steps, self->fault);
    CHECK(self->fault || self->live_requests == 0, "%d requests never end", self->live_requests);
    for (int i = 0; i < self->request_count; i++) {
        if (self->requests[i].group)
            simulator_cancel(self, &self->requests[i]);
        free(self->requests[i].tokens);
    }
    const ls_pool *pool = ls_scheduler_pool(self->scheduler);
    for (int cp_rank = 0; cp_rank < self->settings.limits.cp_size; cp_rank++)
        CHECK(ls_pool_available_pages(pool, cp_rank) == self->settings.pages, "pages are lost");
    ls_counters counters = ls_scheduler_counters(self->scheduler);
    CU_ASSERT_EQUAL(counters.waiting, 0);
    CU_ASSERT_EQUAL(counters.accepted_tokens, self->events.accepted_drafts);
    CU_ASSERT_EQUAL(counters.draft_tokens, counters.accepted_tokens + self->events.rejected_drafts);

    event_counts events = self->events;
    events.preemptions = counters.preemptions;
    events.evictions = ls_pool_evictions(pool);
    ls_scheduler_destroy(self->scheduler);
    device_destroy(self->device);
    for (int step_index = 0; step_index < LS_STEPS_IN_FLIGHT; step_index++)
        free(self->results[step_index]);
    free(self->step);
    free(self);
    return events;
}

simulated_request *simulator_add(simulator *self, request_spec spec) {
    simulated_request *added = &self->requests[self->request_count++];
    int32_t *prompt = ls_alloc(spec.prompt_tokens, sizeof *prompt);
    for (int i = 0; i < spec.prompt_tokens; i++) {
        uint64_t key = i < spec.shared_tokens ? spec.prefix_id : 1000 + self->request_count;
        prompt[i] = (int32_t)(ls_random(ls_mix(key), i) % SIMULATED_VOCABULARY);
    }
    if (spec.earlier_turn) {
        int count = LS_MIN(spec.shared_tokens, spec.earlier_turn->token_count);
        memcpy(prompt, spec.earlier_turn->tokens,
               LS_MIN(count, spec.prompt_tokens) * sizeof *prompt);
    }
    ls_request request = {.prompt = prompt,
                          .prompt_tokens = spec.prompt_tokens,
                          .max_tokens = spec.max_tokens,
                          .sampler = {.temperature = 1, .top_p = 1, .repetition_penalty = 1},
                          .seed = self->request_count,
                          .choices = spec.samples,
                          .beam_width = spec.beams,
                          .priority = spec.priority,
                          .prompt_logprobs = spec.scores,
                          .biases = &the_bias,
                          .bias_count = spec.biased && !spec.beams};
    *added = (simulated_request){.spec = spec, .samples_left = LS_MAX(spec.samples, 1)};
    added->group = ls_scheduler_add(self->scheduler, &request, (ls_namespace){{3, spec.tenant}},
                                    spec.beams, added);
    for (int i = 0; i < added->group->sequence_count; i++)
        added->group->sequences[i].constrained = spec.constrained;
    free(prompt);
    self->live_requests++;
    self->events.arrivals++;
    self->events.forks += added->samples_left - 1;
    return added;
}

static void end_request(simulator *self, simulated_request *ended) {
    ended->cached_tokens = ended->group->cached_tokens;
    self->events.reuses += ended->cached_tokens > 0;
    self->events.partial_page_reuses += ended->cached_tokens % LS_PAGE_TOKENS > 0;
    const ls_sequence *first = &ended->group->sequences[0];
    ended->token_count = first->token_count;
    ended->tokens = ls_copy(first->tokens, first->token_count, sizeof *first->tokens);
    for (int i = 0; i < ended->group->sequence_count; i++)
        self->events.rejected_drafts += ended->group->sequences[i].rejected_drafts;
    ls_scheduler_remove(self->scheduler, ended->group);
    ended->group = NULL;
    self->live_requests--;
}

void simulator_cancel(simulator *self, simulated_request *request) {
    self->events.cancels++;
    end_request(self, request);
}

/* expected_hash, with the RoPE frequencies of a sequence of `length` tokens. */
static uint64_t hash_of(const simulator *self, int length, uint64_t key, const int32_t *tokens,
                        int count, const ls_token_penalty *penalty_state) {
    const ls_step_limits *limits = &self->settings.limits;
    int frequency_set = limits->longrope_threshold > 0 && length > limits->longrope_threshold;
    return expected_hash(&limits->tables, frequency_set, key, tokens, count, penalty_state);
}

static void check_sample(simulator *self, const ls_sequence *sequence, int count, uint64_t hash) {
    const ls_sequence_group *group = sequence->group;
    const simulated_request *owner = group->owner;
    ls_token_penalty penalty_state[SIMULATED_VOCABULARY] = {0};
    penalty_state[the_bias.token].bias = the_bias.bias;
    for (int i = 0; i < count; i++) {
        uint32_t *seen = &penalty_state[sequence->tokens[i]].seen;
        *seen = i < group->prompt_length ? LS_IN_PROMPT : *seen + 1;
    }
    uint64_t sample_key = ls_mix(group->seed) ^ ls_mix(sequence - group->sequences);
    if (hash != hash_of(self, count, ls_random(sample_key, count), sequence->tokens, count,
                        group->sampling.penalised ? penalty_state : NULL))
        self->fault = "a sample is wrong";
    if (owner->spec.scores && owner->scores != group->prompt_length - 1)
        self->fault = "a token comes before the prompt's scores";
}

/* Some beams survive, and the others continue from those. */
static void fork_random_beams(simulator *self, ls_sequence_group *group, bool first) {
    int parents[16], survivors[16] = {0}, survivor_count = 0;
    int32_t tokens[16];
    for (int i = 0; i < group->sequence_count; i++) {
        bool survives =
            first ? i == 0
                  : random_between(0, 1) || (i == group->sequence_count - 1 && !survivor_count);
        parents[i] = survives ? survivors[survivor_count++] = i : -1;
        tokens[i] = random_between(0, SIMULATED_VOCABULARY - 1);
    }
    for (int i = 0; i < group->sequence_count; i++)
        if (parents[i] < 0) {
            parents[i] = survivors[random_between(0, survivor_count - 1)];
            self->events.forks++;
        }
    ls_scheduler_fork_beams(self->scheduler, group, parents, tokens);
}

static void take_token(simulator *self, ls_sequence *sequence, uint64_t hash) {
    ls_sequence_group *group = sequence->group;
    simulated_request *owner = group->owner;
    int count = sequence->token_count - !owner->spec.beams,
        generated = count + 1 - group->prompt_length;
    if (self->settings.drafts.acceptance == 0) /* or else wrong drafts are accepted too */
        check_sample(self, sequence, count, hash);
    if (!owner->first_token_step)
        owner->first_token_step = owner->last_token_step = self->steps;
    owner->longest_gap_steps =
        LS_MAX(owner->longest_gap_steps, self->steps - owner->last_token_step);
    owner->last_token_step = self->steps;

    bool ends = generated == owner->spec.max_tokens || generated == owner->spec.stop_after;
    if (owner->spec.beams && generated > 1 && ++owner->beams_sampled < group->sequence_count)
        return;
    owner->beams_sampled = 0;
    if (ends && (owner->spec.beams || --owner->samples_left == 0))
        end_request(self, owner);
    else if (ends)
        ls_scheduler_finish(self->scheduler, sequence);
    else if (owner->spec.beams)
        fork_random_beams(self, group, generated == 1);
}

static void commit_oldest(simulator *self) {
    int step_index =
        (self->next_step_index + LS_STEPS_IN_FLIGHT - self->steps_in_flight--) % LS_STEPS_IN_FLIGHT;
    for (int sample = 0; sample < self->samples[step_index]; sample++) {
        uint64_t hash = self->results[step_index][sample].hash;
        ls_sample_owner owner =
            ls_commit(self->scheduler, step_index, sample, token_of(hash),
                      self->results[step_index][sample].valid && !self->rejects_all_drafts);
        self->events.accepted_drafts += owner.sequence && owner.draft_index > 0;
        if (owner.sequence && owner.is_prompt_logprob) {
            int count = ++((simulated_request *)owner.sequence->group->owner)->scores;
            const int32_t *tokens = owner.sequence->tokens;
            if (hash != hash_of(self, owner.sequence->group->prompt_length, tokens[count], tokens,
                                count, NULL))
                self->fault = "a score is wrong";
        } else if (owner.sequence) {
            take_token(self, owner.sequence, hash);
        }
    }
}

void simulator_step(simulator *self) {
    int step_index = self->next_step_index;
    self->steps++;
    bool started = ls_schedule(self->scheduler, step_index, self->step, &self->shape);
    if (started) {
        ls_step step = ls_step_at(self->step, &self->shape);
        const char *fault =
            device_run(self->device, &step, &self->shape, self->results[step_index]);
        self->fault = fault ? fault : self->fault;
        self->samples[step_index] = self->shape.samples;
        self->next_step_index = (step_index + 1) % LS_STEPS_IN_FLIGHT;
        self->steps_in_flight++;
        int held =
            self->settings.pages - ls_pool_available_pages(ls_scheduler_pool(self->scheduler), 0);
        self->events.most_pages = LS_MAX(self->events.most_pages, held);
        self->events.rows += self->shape.rows;
        self->events.copies += self->shape.copies;
        for (int span = 0; span < self->shape.spans; span++)
            self->events.snapshots += step.spans[span].snapshot_position > 0;
        self->events.swap_ins += self->shape.swap_ins;
        self->events.swap_outs += self->shape.swap_outs;
    }
    bool stays_in_flight = started && self->overlaps && self->shape.draft_rows == 0;
    while (self->steps_in_flight > stays_in_flight)
        commit_oldest(self);
}
