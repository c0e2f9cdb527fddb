#include "launch/bench/trial.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/numbers.h"
#include "launch/api/outcome.h"
#include "launch/job.h"

enum { LOAD_PREFIXES = 4 };

typedef struct {
    double *values;
    size_t count, capacity;
} samples;

typedef struct trial trial;

typedef struct {
    trial *of;
    double last_s; /* its arrival, and then its last token */
    bool begun;
} client;

struct trial {
    const ls_group *group;
    ls_engine *engine;
    cell shape;
    uint64_t seed;
    client *clients;
    samples first_tokens, gaps;
    trial_result result;
    bool broken;

    /* Since the clocks were read. */
    uint64_t clocks[LS_PHASES];
    int steps;
    double slept_s;
};

static int compare_numbers(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double quantile(const double *sorted, size_t count, double share) {
    double place = share * (double)(count - 1), below = floor(place);
    return sorted[(size_t)below] * (1 - (place - below)) +
           sorted[(size_t)ceil(place)] * (place - below);
}

quantiles quantiles_of(double *values, size_t count) {
    if (count == 0)
        return (quantiles){NAN, NAN, NAN};
    qsort(values, count, sizeof *values, compare_numbers);
    return (quantiles){quantile(values, count, 0.5), quantile(values, count, 0.95),
                       quantile(values, count, 0.99)};
}

static void on_event(void *context, const ls_event *event) {
    client *to = context;
    samples *list = to->begun ? &to->of->gaps : &to->of->first_tokens;
    double now_s = ls_seconds();
    list->values = ls_reserve(list->values, &list->capacity, list->count + 1, sizeof(double));
    list->values[list->count++] = now_s - to->last_s;
    to->last_s = now_s;
    to->begun = true;
    to->of->broken |= event->state == LS_BROKEN;
}

/* In (0, 1). It does not follow the seed, so every trial of a cell has the same load. */
static double uniform(int request, int use) {
    return ((double)(ls_random(use, request) >> 12) + 0.5) * 0x1p-52;
}

/* From half of `most` to all of it. */
static int mixed_length(int most, int request, int use) {
    return (int)ceil(most * (1 + uniform(request, use)) / 2);
}

static void submit(trial *self, int index, double arrival_s) {
    cell shape = self->shape;
    bool mixed = shape.rate_per_s > 0;
    int length = mixed ? mixed_length(shape.context, index, 1) : shape.context;
    int32_t *prompt = ls_alloc(length, sizeof *prompt);
    uint64_t own = ls_random(self->seed, LOAD_PREFIXES + index);
    uint64_t shared = ls_random(self->seed, mixed ? index % LOAD_PREFIXES : 0);
    for (int i = 0; i < length; i++)
        prompt[i] = (int32_t)(ls_random(i < shape.shared_tokens ? shared : own, i) %
                              ls_engine_summary(self->engine)->vocabulary);
    self->clients[index] = (client){self, arrival_s, false};
    ls_request request = {
        .prompt = prompt,
        .prompt_tokens = length,
        .max_tokens = 1 + (mixed ? mixed_length(shape.new_tokens, index, 2) : shape.new_tokens),
        .sampler = shape.sampler,
        .seed = own,
        .ignore_eos = true,
        .on_event = on_event,
        .context = &self->clients[index]};
    if (ls_engine_submit(self->engine, &request, &(ls_error){0}))
        self->result.prompt_tokens += length;
    else
        self->result.refused++;
    free(prompt);
}

static void step(trial *self) {
    step_or_abort(self->group, self->engine);
    ls_counters now = ls_engine_counters(self->engine);
    self->result.peak_cache_share =
        fmax(self->result.peak_cache_share, (double)now.held_pages / (double)now.pages);
    self->steps++;
}

static void start_clocks(trial *self) {
    ls_engine_read_clocks(self->engine, self->clocks);
    self->steps = 0;
    self->slept_s = 0;
}

static void run_batch(trial *self) {
    double start_s = ls_seconds();
    for (int index = 0; index < self->shape.batch; index++)
        submit(self, index, start_s);
    while (self->first_tokens.count + self->result.refused < (size_t)self->shape.batch)
        step(self);
    self->result.prefill_s = ls_seconds() - start_s;
    start_clocks(self);
    while (ls_engine_requests(self->engine) > 0)
        step(self);
    self->result.decode_s = ls_seconds() - start_s - self->result.prefill_s;
    self->result.new_tokens = (double)self->gaps.count;
}

/* A request's wait counts from when it was due, also if a step was running then. */
static void run_load(trial *self) {
    double start_s = ls_seconds(), due_s = start_s;
    bool clocked = false;
    for (int next = 0; next < self->shape.requests || ls_engine_requests(self->engine) > 0;) {
        double early_s = due_s - ls_seconds();
        if (next < self->shape.requests && early_s <= 0) {
            submit(self, next++, due_s);
            due_s -= log(uniform(next, 0)) / self->shape.rate_per_s;
        } else if (ls_engine_requests(self->engine) > 0) {
            step(self);
            if (!clocked && (clocked = self->first_tokens.count > 0))
                start_clocks(self); /* by now they are this trial's */
        } else {
            usleep((useconds_t)(1e6 * fmin(early_s, 1)));
            self->slept_s += ls_seconds() - (due_s - early_s);
        }
    }
    self->result.prefill_s = self->result.decode_s = ls_seconds() - start_s;
    self->result.new_tokens = (double)(self->first_tokens.count + self->gaps.count);
}

bool run_trial(const ls_group *group, ls_engine *engine, cell shape, ls_trial how, uint64_t seed,
               trial_result *result, ls_error *error) {
    trial self = {group, engine, shape, seed,
                  .clients = ls_alloc(LS_MAX(shape.batch, shape.requests), sizeof(client))};
    ls_engine_set_trial(engine, how);
    (shape.rate_per_s > 0 ? run_load : run_batch)(&self);

    *result = self.result;
    uint64_t clocks[LS_PHASES];
    ls_engine_read_clocks(engine, clocks);
    for (int phase = 0; phase < LS_PHASES; phase++) {
        double seconds = 1e-9 * (double)(clocks[phase] - self.clocks[phase]);
        result->phase_s[phase] = (seconds - (phase == LS_HOST ? self.slept_s : 0)) / self.steps;
    }
    result->first_token_s = quantiles_of(self.first_tokens.values, self.first_tokens.count);
    result->between_tokens_s = quantiles_of(self.gaps.values, self.gaps.count);
    free(self.first_tokens.values);
    free(self.gaps.values);
    free(self.clients);
    return !self.broken || ls_fail(error, BROKEN_MESSAGE);
}
