/* Runs and times one trial: one run of a workload, which is either a fixed batch that is submitted
 * at once, or a serving load with Poisson arrivals. A phase is a part of a step's time, such as
 * GEMMs or attention; the engine keeps a running total, or clock, for each. */
#include "launch/bench/trial.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/numbers.h"
#include "launch/api/request_output.h"
#include "launch/job.h"

/* Each prompt of a serving load starts with one of this many prefixes. */
enum { SERVING_PREFIXES = 4 };

/* The random streams that shape a serving load. */
typedef enum { ARRIVAL_GAP, PROMPT_LENGTH, OUTPUT_LENGTH } random_stream;

typedef struct {
    double *seconds;
    size_t count, capacity;
} latency_list;

typedef struct trial trial;

typedef struct {
    trial *owner;
    double last_event_s; /* when the request arrived, and later when its last token did */
    bool has_first_token;
    /* With drafts, one step gives several tokens. These are of the latest step that gave any. */
    uint64_t step;
    int step_tokens;
    double step_s;
} request_timer;

struct trial {
    const ls_group *group;
    ls_engine *engine;
    workload work;
    uint64_t seed;
    request_timer *timers; /* [request] */
    latency_list ttfts, itls;
    trial_result result;
    bool logits_not_finite;
    uint64_t step; /* counts all steps from 1 */

    /* The engine's phase clocks when timing started, and the steps and sleep since then. */
    uint64_t start_clocks_ns[LS_PHASES];
    int steps;
    double slept_s;
};

static int compare_doubles(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

/* Returns the quantile at `probability` (0 to 1), interpolated between the two nearest values. */
static double quantile(const double *sorted, size_t count, double probability) {
    double position = probability * (double)(count - 1);
    double fraction = position - floor(position);
    return sorted[(size_t)floor(position)] * (1 - fraction) +
           sorted[(size_t)ceil(position)] * fraction;
}

quantiles quantiles_of(double *values, size_t count) {
    if (count == 0)
        return (quantiles){NAN, NAN, NAN};
    qsort(values, count, sizeof *values, compare_doubles);
    return (quantiles){.median = quantile(values, count, 0.5),
                       .p95 = quantile(values, count, 0.95),
                       .p99 = quantile(values, count, 0.99)};
}

static void add_latency(latency_list *list, double seconds) {
    list->seconds = ls_reserve(list->seconds, &list->capacity, list->count + 1, sizeof(double));
    list->seconds[list->count++] = seconds;
}

/* Records the inter-token latency of a token that came `gap_s` after the one before. The tokens
 * that one step gives a request arrive one after the other, and share its time equally. */
static void add_inter_token_latency(request_timer *timer, double gap_s) {
    latency_list *list = &timer->owner->itls;
    if (timer->step != timer->owner->step) {
        timer->step = timer->owner->step;
        timer->step_tokens = 0;
        timer->step_s = 0;
    }
    timer->step_tokens++;
    timer->step_s += gap_s;
    add_latency(list, gap_s);
    for (size_t i = list->count - timer->step_tokens; i < list->count; i++)
        list->seconds[i] = timer->step_s / timer->step_tokens;
}

/* The engine's callback for each token: records the request's TTFT, or one inter-token latency. */
static void record_token(void *context, const ls_event *event) {
    request_timer *timer = context;
    double now_s = ls_seconds();
    if (timer->has_first_token)
        add_inter_token_latency(timer, now_s - timer->last_event_s);
    else
        add_latency(&timer->owner->ttfts, now_s - timer->last_event_s);
    timer->last_event_s = now_s;
    timer->has_first_token = true;
    timer->owner->logits_not_finite |= event->state == LS_BROKEN;
}

/* Returns a request's uniform number in (0, 1), made from 52 random bits. It ignores the trial's
 * seed, so that every trial of a workload has the same arrivals and lengths. */
static double uniform_draw(random_stream stream, int request) {
    return ((double)(ls_random(stream, request) >> 12) + 0.5) * 0x1p-52;
}

/* A length from half of `max_length` to all of it. */
static int random_length(int max_length, random_stream stream, int request) {
    return (int)ceil(max_length * (1 + uniform_draw(stream, request)) / 2);
}

/* Returns a new prompt of random tokens for request number `index`. The first shared_tokens come
 * from a seed that requests share: one for a fixed batch, and one of SERVING_PREFIXES in a serving
 * load. */
static ls_tokens random_prompt(const trial *self, int index, uint64_t own_seed) {
    const workload *work = &self->work;
    bool is_serving = is_serving_load(work);
    int length = is_serving ? random_length(work->context, PROMPT_LENGTH, index) : work->context;
    uint64_t prefix_seed = ls_random(self->seed, is_serving ? index % SERVING_PREFIXES : 0);
    int32_t *ids = ls_alloc(length, sizeof *ids);
    for (int i = 0; i < length; i++) {
        uint64_t seed = i < work->shared_tokens ? prefix_seed : own_seed;
        ids[i] = (int32_t)(ls_random(seed, i) % ls_engine_summary(self->engine)->vocabulary);
    }
    return (ls_tokens){.ids = ids, .count = length};
}

/* Submits request number `index`. A real prompt's reply ends at EOS, because what a model writes
 * past that point repeats itself, and would flatter any drafter. */
static void submit_request(trial *self, int index, double arrival_s) {
    const workload *work = &self->work;
    const prompt_list *real = work->prompts;
    uint64_t own_seed = ls_random(self->seed, SERVING_PREFIXES + index);
    ls_tokens prompt =
        real ? real->items[index % real->count] : random_prompt(self, index, own_seed);
    int new_tokens = work->new_tokens;
    if (is_serving_load(work) && !real)
        new_tokens = random_length(work->new_tokens, OUTPUT_LENGTH, index);
    self->timers[index] = (request_timer){.owner = self, .last_event_s = arrival_s};
    ls_request request = {.prompt = prompt.ids,
                          .prompt_tokens = prompt.count,
                          .max_tokens = 1 + new_tokens,
                          .sampler = work->sampler,
                          .seed = own_seed,
                          .ignore_eos = !real,
                          .on_event = record_token,
                          .context = &self->timers[index]};
    if (ls_engine_submit(self->engine, &request, &(ls_error){0}))
        self->result.prompt_tokens += (double)prompt.count;
    else
        self->result.refused_requests++;
    if (!real)
        free(prompt.ids);
}

/* Runs one engine step, and tracks the KV cache's peak use. */
static void run_step(trial *self) {
    step_or_abort(self->group, self->engine);
    ls_counters counters = ls_engine_counters(self->engine);
    double cache_share = (double)counters.held_pages / (double)counters.pages;
    self->result.peak_cache_share = fmax(self->result.peak_cache_share, cache_share);
    self->steps++;
    self->step++;
}

static void start_phase_timing(trial *self) {
    ls_engine_read_clocks(self->engine, self->start_clocks_ns);
    self->steps = 0;
    self->slept_s = 0;
}

/* Sets the mean time of each phase in the steps since start_phase_timing. */
static void finish_phase_timing(trial *self) {
    uint64_t clocks_ns[LS_PHASES];
    ls_engine_read_clocks(self->engine, clocks_ns);
    for (int phase = 0; phase < LS_PHASES; phase++) {
        double seconds = 1e-9 * (double)(clocks_ns[phase] - self->start_clocks_ns[phase]);
        if (phase == LS_HOST)
            seconds -= self->slept_s; /* waiting for an arrival is no part of a step */
        self->result.phase_s[phase] = seconds / self->steps;
    }
}

/* Submits the batch of requests from number `first` on, and times its prefill and then its
 * decoding. */
static void run_fixed_batch(trial *self, int first) {
    double start_s = ls_seconds();
    int end = first + self->work.batch;
    for (int index = first; index < end; index++)
        submit_request(self, index, start_s);
    while (self->ttfts.count + self->result.refused_requests < (size_t)end)
        run_step(self);
    double prefill_end_s = ls_seconds();
    start_phase_timing(self);
    while (ls_engine_requests(self->engine) > 0)
        run_step(self);
    self->result.prefill_s += prefill_end_s - start_s;
    self->result.decode_s += ls_seconds() - prefill_end_s;
    self->result.new_tokens = (double)self->itls.count;
}

/* Submits requests at Poisson arrival times, and steps the engine between them. A request's TTFT
 * counts from when it was due, even if a running step delayed its submission. */
static void run_serving_load(trial *self) {
    double start_s = ls_seconds(), due_s = start_s;
    bool is_timing_phases = false;
    int submitted = 0;
    while (submitted < self->work.requests || ls_engine_requests(self->engine) > 0) {
        double now_s = ls_seconds();
        if (submitted < self->work.requests && now_s >= due_s) {
            submit_request(self, submitted++, due_s);
            /* The gap to the next arrival is exponential: -log(u) / rate. */
            due_s -= log(uniform_draw(ARRIVAL_GAP, submitted)) / self->work.arrivals_per_s;
        } else if (ls_engine_requests(self->engine) > 0) {
            run_step(self);
            /* Until the first token, the engine's clocks may still be the previous trial's. */
            if (!is_timing_phases && self->ttfts.count > 0) {
                start_phase_timing(self);
                is_timing_phases = true;
            }
        } else {
            usleep((useconds_t)(1e6 * fmin(due_s - now_s, 1)));
            self->slept_s += ls_seconds() - now_s;
        }
    }
    self->result.prefill_s = ls_seconds() - start_s;
    self->result.decode_s = self->result.prefill_s;
    self->result.new_tokens = (double)(self->ttfts.count + self->itls.count);
}

bool run_trial(const ls_group *group, ls_engine *engine, workload work, ls_trial mode,
               uint64_t seed, trial_result *result, ls_error *error) {
    trial self = {.group = group, .engine = engine, .work = work, .seed = seed, .step = 1};
    self.timers = ls_alloc(work.requests, sizeof *self.timers);
    ls_engine_set_trial(engine, mode);
    ls_counters before = ls_engine_counters(engine);
    if (is_serving_load(&work))
        run_serving_load(&self);
    else
        for (int first = 0; first < work.requests; first += work.batch)
            run_fixed_batch(&self, first);
    finish_phase_timing(&self);

    *result = self.result;
    ls_counters after = ls_engine_counters(engine);
    result->drafts = (double)(after.drafts - before.drafts);
    result->draft_tokens = (double)(after.draft_tokens - before.draft_tokens);
    result->accepted_tokens = (double)(after.accepted_tokens - before.accepted_tokens);
    result->ttft_s = quantiles_of(self.ttfts.seconds, self.ttfts.count);
    result->itl_s = quantiles_of(self.itls.seconds, self.itls.count);
    free(self.ttfts.seconds);
    free(self.itls.seconds);
    free(self.timers);
    return !self.logits_not_finite || ls_fail(error, NON_FINITE_LOGITS_MESSAGE);
}
