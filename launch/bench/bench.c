/* The `bench` command. Each pair of a context and a batch size is one workload, which is warmed up,
 * timed several times, profiled, and printed as a row. A trial is one run of a workload. A workload
 * is a fixed batch, submitted at once, or with --rate a serving load, whose requests arrive over
 * time. A dummy prefill (`hollow_prefill`) fills the KV cache with made-up values, to save time. */
#include <math.h>
#include <stdlib.h>

#include "base/host.h"
#include "base/numbers.h"
#include "base/sampler_fields.h"
#include "launch/bench/print.h"
#include "launch/bench/row.h"
#include "launch/cli/output.h"
#include "launch/commands.h"
#include "launch/job.h"

enum { WARM_UP_TOKENS = 2, WARM_UP_PROMPT_TOKENS = 64, PROFILED_TOKENS = 16 };

typedef struct {
    const ls_group *group;
    const options *given;
    ls_engine *engine;
    prompt_list prompts;  /* of --input */
    uint64_t trial_count; /* seeds the prompts */
} bench;

/* Runs a trial with prompts that no earlier one had, so that the prefix cache has none of them. */
static bool run_with_new_prompts(bench *self, workload work, ls_trial mode, trial_result *result,
                                 ls_error *error) {
    self->trial_count++;
    return run_trial(self->group, self->engine, work, mode, ls_mix(self->trial_count), result,
                     error);
}

/* Times the workload once. With --cached-prefix it then times a prefill of the same prompts, which
 * are now in the prefix cache. Last, it measures the hardware's peak rates for the roofline. */
static bool measure_repeat(bench *self, workload work, repeat_result *repeat, ls_error *error) {
    ls_trial mode = {.prefill_first = !is_serving_load(&work),
                     .hollow_prefill = self->given->decode_only};
    if (!run_with_new_prompts(self, work, mode, &repeat->trial, error))
        return false;
    repeat->cached_prefill_s = NAN;
    if (self->given->cached_prefix) {
        trial_result cached;
        uint64_t same_seed = ls_mix(self->trial_count);
        work.new_tokens = 0;
        if (!run_trial(self->group, self->engine, work, mode, same_seed, &cached, error))
            return false;
        repeat->cached_prefill_s = cached.prefill_s;
    }
    if (!ls_engine_measure_rates(self->engine, &repeat->peak_rates, error))
        ls_group_abort(self->group, error);
    return true;
}

/* A short real prefill makes the libraries load their kernels. Then a few decode steps after a
 * dummy prefill touch the workload's KV pages and capture its CUDA graphs. */
static bool warm_up(bench *self, workload work, ls_error *error) {
    trial_result ignored;
    workload short_prompt = {.context = LS_MIN(work.context, WARM_UP_PROMPT_TOKENS),
                             .batch = 1,
                             .requests = 1,
                             .sampler = work.sampler};
    if (!run_with_new_prompts(self, short_prompt, (ls_trial){0}, &ignored, error))
        return false;
    work.arrivals_per_s = 0;
    work.prompts = NULL;
    work.requests = work.batch;
    work.new_tokens = LS_MIN(work.new_tokens, WARM_UP_TOKENS);
    ls_trial mode = {.hollow_prefill = true, .times_phases = true};
    return run_with_new_prompts(self, work, mode, &ignored, error);
}

/* Times the phases of a step, in a trial of its own because reading the clocks slows the step. A
 * fixed batch needs only a few decode steps for that, after a dummy prefill of random prompts. */
static bool profile_phases(bench *self, workload work, trial_result *result, ls_error *error) {
    ls_trial mode = {.times_phases = true};
    if (!is_serving_load(&work)) {
        mode.prefill_first = true;
        mode.hollow_prefill = !work.prompts;
        work.requests = work.batch;
        work.new_tokens = LS_MIN(work.new_tokens, PROFILED_TOKENS);
    }
    return run_with_new_prompts(self, work, mode, result, error);
}

/* A fixed batch is measured only if all its sequences can run to their end without preemption. A
 * serving load may queue, so it needs room for only one. */
static bool workload_fits(const ls_engine *engine, const workload *work, ls_error *reason) {
    const ls_summary *summary = ls_engine_summary(engine);
    /* The 1 is the token that the prefill gives, which new_tokens does not count. */
    int64_t length = (int64_t)(work->prompts ? work->prompts->most_tokens : work->context) + 1 +
                     work->new_tokens;
    int64_t capacity = ls_engine_sequences(engine, (int)length, work->shared_tokens);
    if (capacity < (is_serving_load(work) ? 1 : work->batch))
        return ls_fail(reason, "does not fit: the cache holds %lld sequences of this length",
                       (long long)capacity);
    if (length > summary->max_context || work->batch > summary->max_batch)
        return ls_fail(reason, "does not fit: the limits are a context of %d and a batch of %d",
                       summary->max_context, summary->max_batch);
    return true;
}

/* Returns the workload's row, or NULL on failure. Not fitting is no failure: the row says so. */
static json_t *measure_workload(bench *self, workload work, ls_error *error) {
    ls_error reason;
    if (!workload_fits(self->engine, &work, &reason))
        return make_error_row(self->given, self->engine, &work, reason.message);
    repeat_result *repeats = ls_alloc(self->given->repeats, sizeof *repeats);
    bool ok = warm_up(self, work, error);
    for (int i = 0; ok && i < self->given->repeats; i++)
        ok = measure_repeat(self, work, &repeats[i], error);
    trial_result profile;
    json_t *row = NULL;
    if (ok && profile_phases(self, work, &profile, error))
        row = make_row(self->given, self->engine, &work, repeats, profile.phase_s);
    free(repeats);
    return row;
}

/* Builds the workload for one context and batch size. Unless --shared-prefix says otherwise, a
 * serving load has shared prefixes of a quarter of the context, and a fixed batch has none. */
static workload make_workload(const bench *self, ls_sampler sampler, int context, int batch) {
    const options *given = self->given;
    workload work = {.context = context,
                     .batch = batch,
                     .new_tokens = given->new_tokens,
                     .arrivals_per_s = given->rate_per_s,
                     .requests = given->requests,
                     .sampler = sampler};
    /* Fixed batches go through all real prompts, and the last is filled up from the start. */
    if (!is_serving_load(&work))
        work.requests = given->input ? LS_ROUND_UP(self->prompts.count, batch) : batch;
    if (given->input)
        work.prompts = &self->prompts;
    else if (given->shared_tokens)
        work.shared_tokens = LS_MIN(given->shared_tokens, context);
    else if (is_serving_load(&work))
        work.shared_tokens = context / 4;
    return work;
}

/* Rank 0's part of the job: measures and prints every workload. */
static bool run_workloads(void *bench_state, ls_engine *engine, ls_error *error) {
    bench *self = bench_state;
    const options *given = self->given;
    const ls_summary *summary = ls_engine_summary(engine);
    self->engine = engine;
    int_list contexts = given->contexts, batches = given->batches;
    if (given->input)
        contexts = (int_list){.values = {self->prompts.mean_tokens}, .count = 1};
    if (given->rate_per_s > 0)
        batches = (int_list){.values = {summary->max_batch}, .count = 1};
    /* Decoding is greedy, unless any sampling option is given. */
    ls_sampler sampler = {.temperature = json_object_size(given->defaults) > 0 ? 1 : 0, .top_p = 1};
    ls_read_sampler(&(ls_fields){.object = given->defaults, .error = error}, &sampler);

    row_printer *printer = create_row_printer(given, summary);
    bool ok = true;
    for (int i = 0; ok && i < contexts.count; i++) {
        for (int j = 0; ok && j < batches.count; j++) {
            workload work = make_workload(self, sampler, contexts.values[i], batches.values[j]);
            json_t *row = measure_workload(self, work, error);
            if (row)
                print_row(printer, row);
            ok = row && flush_output(stdout, error);
            json_decref(row);
        }
    }
    finish_row_printer(printer);
    return ok && flush_output(stdout, error);
}

static bool read_real_prompts(void *bench_state, const ls_engine *engine, ls_error *error) {
    bench *self = bench_state;
    return !self->given->input || read_prompt_list(self->given, engine, &self->prompts, error);
}

static int largest(const int_list *list) {
    int max = 0;
    for (int i = 0; i < list->count; i++)
        max = LS_MAX(max, list->values[i]);
    return max;
}

/* Sizes the engine for the largest workload, and runs all workloads. The prefix cache is on only if
 * they are meant to use it. */
bool run_bench(ls_group *group, const options *given, ls_error *error) {
    ls_settings settings = given->settings;
    bool is_serving = given->rate_per_s > 0;
    settings.no_prefix_cache =
        given->input || (!given->cached_prefix && !given->shared_tokens && !is_serving);
    /* After random tokens a model soon repeats itself, which would flatter the default drafter. */
    if (!settings.draft && !given->input)
        settings.draft = "off";
    if (!is_serving)
        settings.max_queue = largest(&given->batches);
    if (!settings.max_batch)
        settings.max_batch = largest(&given->batches);
    /* The output's quality does not matter, so contexts may exceed the model's trained length. */
    if (!given->input)
        settings.position_limit =
            LS_MAX(largest(&given->contexts) + 1 + given->new_tokens, settings.max_context);
    bench self = {.group = group, .given = given};
    job work = {.prepare = read_real_prompts, .lead = run_workloads, .context = &self};
    bool ok = run_job(group, &settings, work, error);
    free_prompt_list(&self.prompts);
    return ok;
}
