/* `bench`: warms up, repeats and profiles each cell of contexts and batches. */
#include <math.h>
#include <stdlib.h>

#include "base/host.h"
#include "base/numbers.h"
#include "engine/config/config.h"
#include "launch/bench/rows.h"
#include "launch/cli/output.h"
#include "launch/commands.h"
#include "launch/job.h"

enum { WARM_UP_TOKENS = 2, WARM_UP_PROMPT_TOKENS = 64, PROFILED_TOKENS = 16 };

typedef struct {
    const ls_group *group;
    const options *given;
    ls_engine *engine;
    uint64_t trials; /* each has prompts of its own, so that it starts cold */
} bench;

static bool try_cell(bench *self, cell shape, ls_trial how, trial_result *result, ls_error *error) {
    return run_trial(self->group, self->engine, shape, how, ls_mix(++self->trials), result, error);
}

static bool repeat_cell(bench *self, cell shape, repeat *run, ls_error *error) {
    ls_trial how = {.prefill_first = shape.rate_per_s == 0,
                    .hollow_prefill = self->given->decode_only};
    if (!try_cell(self, shape, how, &run->trial, error))
        return false;
    trial_result again = {.prefill_s = NAN};
    shape.new_tokens = 0;
    if (self->given->cached_prefix &&
        !run_trial(self->group, self->engine, shape, how, ls_mix(self->trials), &again, error))
        return false;
    run->cached_prefill_s = again.prefill_s;
    if (!ls_engine_measure_rates(self->engine, &run->rate, error))
        ls_group_abort(self->group, error);
    return true;
}

/* Touches the cell's pages, records its graphs, and has the libraries load what a prefill needs. */
static bool warm_up(bench *self, cell shape, ls_error *error) {
    trial_result ignored;
    shape.rate_per_s = 0;
    shape.new_tokens = LS_MIN(shape.new_tokens, WARM_UP_TOKENS);
    cell prompt = {LS_MIN(shape.context, WARM_UP_PROMPT_TOKENS), 1, .sampler = shape.sampler};
    return try_cell(self, prompt, (ls_trial){0}, &ignored, error) &&
           try_cell(self, shape, (ls_trial){.hollow_prefill = true, .times_phases = true}, &ignored,
                    error);
}

/* The clocks would disturb the other figures, so this is a pass of its own. */
static bool profile(bench *self, cell shape, trial_result *result, ls_error *error) {
    bool even = shape.rate_per_s == 0;
    shape.new_tokens = even ? LS_MIN(shape.new_tokens, PROFILED_TOKENS) : shape.new_tokens;
    return try_cell(self, shape, (ls_trial){.hollow_prefill = even, .times_phases = true}, result,
                    error);
}

/* A batch is measured only if all its sequences run side by side to their end. A load may queue. */
static bool cell_fits(const bench *self, cell shape, ls_error *why) {
    const ls_summary *summary = ls_engine_summary(self->engine);
    int64_t length = (int64_t)shape.context + 1 + shape.new_tokens;
    int64_t held = ls_engine_sequences(self->engine, (int)length, shape.shared_tokens);
    if (held < (shape.rate_per_s > 0 ? 1 : shape.batch))
        return ls_fail(why, "does not fit: the cache holds %lld sequences of this length",
                       (long long)held);
    if (length > summary->max_context || shape.batch > summary->max_batch)
        return ls_fail(why, "does not fit: the limits are a context of %d and a batch of %d",
                       summary->max_context, summary->max_batch);
    return true;
}

static bool run_cell(bench *self, cell shape, bool first, ls_error *error) {
    ls_error why = {""};
    int count = cell_fits(self, shape, &why) ? self->given->repeats : 0;
    repeat *repeats = ls_alloc(count, sizeof *repeats);
    trial_result profiled = {0};
    bool ok = count == 0 || warm_up(self, shape, error);
    for (int i = 0; ok && i < count; i++)
        ok = repeat_cell(self, shape, &repeats[i], error);
    if (ok && (count == 0 || (ok = profile(self, shape, &profiled, error)))) {
        json_t *row = make_row(self->given, self->engine, shape, repeats, count, profiled.phase_s,
                               why.message);
        print_row(self->given, row, first);
        json_decref(row);
    }
    free(repeats);
    return ok && flush_output(stdout, error);
}

static bool run_cells(void *context, ls_engine *engine, ls_error *error) {
    bench *self = context;
    const options *given = self->given;
    self->engine = engine;
    bool is_load = given->rate_per_s > 0;
    int_list batches =
        is_load ? (int_list){{ls_engine_summary(engine)->max_batch}, 1} : given->batches;
    cell shape = {.new_tokens = given->new_tokens,
                  .rate_per_s = given->rate_per_s,
                  .requests = given->requests,
                  .sampler = {.temperature = json_object_size(given->defaults) > 0, .top_p = 1}};
    ls_read_sampler(&(ls_fields){given->defaults, error, false}, &shape.sampler);
    for (int i = 0; i < given->contexts.count * batches.count; i++) {
        shape.context = given->contexts.values[i / batches.count];
        shape.batch = batches.values[i % batches.count];
        shape.shared_tokens = given->shared_tokens ? LS_MIN(given->shared_tokens, shape.context)
                              : is_load            ? shape.context / 4
                                                   : 0;
        if (!run_cell(self, shape, i == 0, error))
            return false;
    }
    return true;
}

static int largest(const int_list *list) {
    int most = 0;
    for (int i = 0; i < list->count; i++)
        most = LS_MAX(most, list->values[i]);
    return most;
}

bool run_bench(ls_group *group, const options *given, ls_error *error) {
    ls_settings settings = given->settings;
    bool is_load = given->rate_per_s > 0;
    settings.no_prefix_cache = !given->cached_prefix && !given->shared_tokens && !is_load;
    settings.max_queue = is_load ? settings.max_queue : largest(&given->batches);
    settings.position_limit =
        LS_MAX(largest(&given->contexts) + 1 + given->new_tokens, settings.max_context);
    settings.max_batch = settings.max_batch ? settings.max_batch : largest(&given->batches);
    bench self = {.group = group, .given = given};
    return run_job(group, &settings, (job){.lead = run_cells, .context = &self}, error);
}
