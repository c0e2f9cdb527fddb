#include "tests/unit/simulator.h"

#include <stdlib.h>

#include "base/host.h"
#include "tests/support/suite.h"

static const ls_bias the_bias = {7, 0.5F};

simulator *simulator_create(ls_schedule_settings settings, bool overlaps) {
    ls_step_limits *limits = &settings.limits;
    limits->vocabulary = SIMULATED_VOCABULARY;
    limits->samples = limits->samples ? limits->samples : limits->slots + limits->rows;
    limits->cp_size = LS_MAX(limits->cp_size, 1);
    limits->tables = limits->tables.count ? limits->tables : (ls_tables){1, 1, 0};
    ls_step_shape largest = ls_largest_step(limits);
    simulator *self = ls_alloc(1, sizeof *self);
    self->settings = settings;
    self->overlaps = overlaps;
    self->scheduler = ls_scheduler_create(&settings);
    self->device = device_create(&settings);
    self->step = ls_alloc(ls_step_at(NULL, &largest).bytes, 1);
    for (int flight = 0; flight < LS_STEPS_IN_FLIGHT; flight++)
        self->hashes[flight] = ls_alloc(limits->samples, sizeof(uint64_t));
    return self;
}

void simulator_drain(simulator *self) {
    for (int steps = 0; self->live_jobs > 0 && !self->fault && steps < 200000; steps++)
        simulator_step(self);
}

event_counts simulator_finish(simulator *self) {
    simulator_drain(self);
    CHECK(!self->fault, "step %d: %s", self->steps, self->fault);
    CHECK(self->fault || self->live_jobs == 0, "%d jobs never end", self->live_jobs);
    for (int i = 0; i < self->job_count; i++)
        if (self->jobs[i].job)
            simulator_cancel(self, &self->jobs[i]);
    const ls_pool *pool = ls_scheduler_pool(self->scheduler);
    for (int cp_rank = 0; cp_rank < self->settings.limits.cp_size; cp_rank++)
        CHECK(ls_pool_available(pool, cp_rank) == self->settings.pages, "pages are lost");
    CU_ASSERT_EQUAL(ls_scheduler_counters(self->scheduler).waiting, 0);

    event_counts events = self->events;
    events.preemptions = ls_scheduler_counters(self->scheduler).preemptions;
    events.evictions = ls_pool_evictions(pool);
    ls_scheduler_destroy(self->scheduler);
    device_destroy(self->device);
    for (int flight = 0; flight < LS_STEPS_IN_FLIGHT; flight++)
        free(self->hashes[flight]);
    free(self->step);
    free(self);
    return events;
}

simulated_job *simulator_add(simulator *self, job_order order) {
    simulated_job *added = &self->jobs[self->job_count++];
    int32_t *prompt = ls_alloc(order.prompt_tokens, sizeof *prompt);
    for (int i = 0; i < order.prompt_tokens; i++) {
        uint64_t key = i < order.shared_tokens ? order.story : 1000 + self->job_count;
        prompt[i] = (int32_t)(ls_random(ls_mix(key), i) % SIMULATED_VOCABULARY);
    }
    ls_request request = {.prompt = prompt,
                          .prompt_tokens = order.prompt_tokens,
                          .max_tokens = order.max_tokens,
                          .sampler = {.temperature = 1, .top_p = 1, .repetition_penalty = 1},
                          .seed = self->job_count,
                          .choices = order.samples,
                          .beam_width = order.beams,
                          .prompt_logprobs = order.scores,
                          .biases = &the_bias,
                          .bias_count = order.biased && !order.beams};
    *added = (simulated_job){.order = order, .samples_left = LS_MAX(order.samples, 1)};
    added->job = ls_scheduler_add(self->scheduler, &request, (ls_namespace){{3, order.tenant}},
                                  order.beams, added);
    free(prompt);
    self->live_jobs++;
    self->events.arrivals++;
    self->events.forks += added->samples_left - 1;
    return added;
}

static void end_job(simulator *self, simulated_job *ended) {
    ended->cached_tokens = ended->job->cached_tokens;
    self->events.reuses += ended->cached_tokens > 0;
    ls_scheduler_remove(self->scheduler, ended->job);
    ended->job = NULL;
    self->live_jobs--;
}

void simulator_cancel(simulator *self, simulated_job *job) {
    self->events.cancels++;
    end_job(self, job);
}

/* For a sequence of `length` tokens. */
static uint64_t hash_of(const simulator *self, int length, uint64_t key, const int32_t *tokens,
                        int count, const ls_token_penalty *penalty_state) {
    const ls_step_limits *limits = &self->settings.limits;
    int frequency_set = limits->short_tokens > 0 && length > limits->short_tokens;
    return expected_hash(&limits->tables, frequency_set, key, tokens, count, penalty_state);
}

static void check_sample(simulator *self, const ls_sequence *sequence, int count, uint64_t hash) {
    const ls_job *job = sequence->job;
    const simulated_job *owner = job->owner;
    ls_token_penalty penalty_state[SIMULATED_VOCABULARY] = {0};
    penalty_state[the_bias.token].bias = the_bias.bias;
    for (int i = 0; i < count; i++) {
        uint32_t *seen = &penalty_state[sequence->tokens[i]].seen;
        *seen = i < job->prompt_count ? LS_IN_PROMPT : *seen + 1;
    }
    uint64_t sample_key = ls_mix(job->seed) ^ ls_mix(sequence - job->sequences);
    if (hash != hash_of(self, count, ls_random(sample_key, count), sequence->tokens, count,
                        job->sample.penalised ? penalty_state : NULL))
        self->fault = "a draw is wrong";
    if (owner->order.scores && owner->scores != job->prompt_count - 1)
        self->fault = "a token comes before the prompt's scores";
}

/* Some beams survive, and the others continue from those. */
static void sublayer(simulator *self, ls_job *job, bool first) {
    int parents[16], survivors[16] = {0}, survivor_count = 0;
    int32_t tokens[16];
    for (int i = 0; i < job->size; i++) {
        bool survives =
            first ? i == 0 : random_between(0, 1) || (i == job->size - 1 && !survivor_count);
        parents[i] = survives ? survivors[survivor_count++] = i : -1;
        tokens[i] = random_between(0, SIMULATED_VOCABULARY - 1);
    }
    for (int i = 0; i < job->size; i++)
        if (parents[i] < 0) {
            parents[i] = survivors[random_between(0, survivor_count - 1)];
            self->events.forks++;
        }
    ls_scheduler_branch(self->scheduler, job, parents, tokens);
}

static void take_token(simulator *self, ls_sequence *sequence, uint64_t hash) {
    ls_job *job = sequence->job;
    simulated_job *owner = job->owner;
    int count = sequence->count - !owner->order.beams, made = count + 1 - job->prompt_count;
    check_sample(self, sequence, count, hash);
    if (!owner->first_token_step)
        owner->first_token_step = owner->last_token_step = self->steps;
    owner->longest_gap_steps =
        LS_MAX(owner->longest_gap_steps, self->steps - owner->last_token_step);
    owner->last_token_step = self->steps;

    bool ends = made == owner->order.max_tokens || made == owner->order.stop_after;
    if (owner->order.beams && made > 1 && ++owner->beams_in < job->size)
        return;
    owner->beams_in = 0;
    if (ends && (owner->order.beams || --owner->samples_left == 0))
        end_job(self, owner);
    else if (ends)
        ls_scheduler_end(self->scheduler, sequence);
    else if (owner->order.beams)
        sublayer(self, job, made == 1);
}

static void commit_oldest(simulator *self) {
    int flight = (self->next_flight + LS_STEPS_IN_FLIGHT - self->flights--) % LS_STEPS_IN_FLIGHT;
    for (int sample = 0; sample < self->samples[flight]; sample++) {
        uint64_t hash = self->hashes[flight][sample];
        ls_sample_owner owner =
            ls_commit(self->scheduler, flight, sample, (int32_t)(hash % SIMULATED_VOCABULARY));
        if (owner.sequence && owner.scores_prompt) {
            int count = ++((simulated_job *)owner.sequence->job->owner)->scores;
            const int32_t *tokens = owner.sequence->tokens;
            if (hash != hash_of(self, owner.sequence->job->prompt_count, tokens[count], tokens,
                                count, NULL))
                self->fault = "a score is wrong";
        } else if (owner.sequence) {
            take_token(self, owner.sequence, hash);
        }
    }
}

void simulator_step(simulator *self) {
    int flight = self->next_flight;
    self->steps++;
    bool started = ls_schedule(self->scheduler, flight, self->step, &self->shape);
    if (started) {
        ls_step step = ls_step_at(self->step, &self->shape);
        const char *fault = device_run(self->device, &step, &self->shape, self->hashes[flight]);
        self->fault = fault ? fault : self->fault;
        self->samples[flight] = self->shape.samples;
        self->next_flight = (flight + 1) % LS_STEPS_IN_FLIGHT;
        self->flights++;
        int held = self->settings.pages - ls_pool_available(ls_scheduler_pool(self->scheduler), 0);
        self->events.most_pages = LS_MAX(self->events.most_pages, held);
        self->events.rows += self->shape.rows;
        self->events.loads += self->shape.loads;
        self->events.stores += self->shape.stores;
    }
    if (self->flights > (started && self->overlaps))
        commit_oldest(self);
}
