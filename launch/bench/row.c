/* Builds the JSON row for one workload of `bench`. A workload is either a fixed batch or a serving
 * load, whose requests arrive over time, and it is timed once for each of the --repeats. A share is
 * a fraction from 0 to 1. set_number writes NaN as null. */
#include "launch/bench/row.h"

#include <math.h>
#include <stdlib.h>

#include "base/host.h"
#include "base/numbers.h"
#include "launch/results/results.h"

/* The first metrics of a row also have a key with "_min" and one with "_max". */
enum { METRICS_WITH_RANGE = 4 };

/* Returns a new row with the keys that say what was run. */
static json_t *describe_workload(const options *given, const ls_summary *summary,
                                 const workload *work) {
    json_t *row = json_object();
    set_integer(row, "format", RESULTS_FORMAT);
    set_integer(row, "ranks", summary->ranks);
    set_integer(row, "context", work->context);
    set_integer(row, "batch", work->batch);
    set_integer(row, "new_tokens", work->new_tokens);
    set_integer(row, "shared_tokens", work->shared_tokens);
    set_number(row, "arrivals_per_s", work->arrivals_per_s);
    set_integer(row, "requests", work->requests);
    set_integer(row, "repeats", given->repeats);
    set_flag(row, "decode_only", given->decode_only);
    set_integer(row, "shard_of", given->settings.shard_of);
    return row;
}

/* The decode step halfway through a trial, which stands for all of its decode steps. */
static ls_load mean_decode_step(const workload *work) {
    return (ls_load){.sequences = work->batch,
                     .tokens = work->context + (work->new_tokens + 1) / 2,
                     .shared_tokens = work->shared_tokens};
}

/* Returns the bytes read and the FLOPs of the GEMMs and of attention, summed over the ranks, for
 * the decode step or the prefill that `load` describes. */
static ls_cost cost_on_all_ranks(const ls_engine *engine, ls_load load) {
    ls_cost sum = {0};
    for (int rank = 0; rank < ls_engine_summary(engine)->ranks; rank++) {
        ls_cost on_rank = ls_engine_cost(engine, rank, load);
        sum.matrices = ls_add_work(sum.matrices, on_rank.matrices);
        sum.attention = ls_add_work(sum.attention, on_rank.attention);
    }
    return sum;
}

/* The most that any rank used: its weights, its scratch, and `cache_share` of its KV cache. */
static double peak_memory_bytes(const ls_summary *summary, double cache_share) {
    double peak = 0;
    for (const ls_rank_summary *rank = summary->rank; rank < summary->rank + summary->ranks; rank++)
        peak = fmax(peak, (double)(rank->weight_bytes + rank->scratch_bytes) +
                              cache_share * (double)rank->cache_bytes);
    return round(peak);
}

/* The tokens that a sequence gains in one of its steps, on average: 1 without drafts. */
static double tokens_per_step(const trial_result *trial) {
    return trial->new_tokens / (trial->new_tokens - trial->accepted_tokens);
}

/* Adds the fractions of the peak bandwidth and of the roofline speed that the trial reached;
 * ls_limit_s is the roofline time. That takes a known amount of work, so they are null for a
 * serving load, and prefill's also with a shared prefix. */
static void add_roofline_shares(json_t *metrics, const ls_engine *engine, const workload *work,
                                const trial_result *trial, ls_work peak_rates) {
    bool is_fixed_batch = !is_serving_load(work);
    double steps = trial->new_tokens / work->batch / tokens_per_step(trial);
    double steps_per_s = is_fixed_batch ? steps / trial->decode_s : NAN;
    ls_cost step = cost_on_all_ranks(engine, mean_decode_step(work));
    ls_work step_work = ls_add_work(step.matrices, step.attention);
    set_number(metrics, "weight_bandwidth_share",
               steps_per_s * step.matrices.bytes / peak_rates.bytes);
    set_number(metrics, "bandwidth_share", steps_per_s * step_work.bytes / peak_rates.bytes);
    set_number(metrics, "decode_limit_share", steps_per_s * ls_limit_s(step_work, peak_rates));

    ls_load prompts = {.sequences = work->batch, .tokens = work->context, .prefill = true};
    ls_cost prefill = cost_on_all_ranks(engine, prompts);
    double batches = (double)work->requests / work->batch;
    double roofline_s =
        batches * ls_limit_s(ls_add_work(prefill.matrices, prefill.attention), peak_rates);
    set_number(metrics, "prefill_limit_share",
               is_fixed_batch && work->shared_tokens == 0 ? roofline_s / trial->prefill_s : NAN);
}

/* A new object with the metrics of one repeat, in the order of the row's keys. */
static json_t *metrics_of_repeat(const options *given, const ls_engine *engine,
                                 const workload *work, const repeat_result *repeat) {
    trial_result trial = repeat->trial;
    double cached_speedup = trial.prefill_s / repeat->cached_prefill_s;
    if (given->decode_only) { /* a dummy prefill's times mean nothing */
        trial.prefill_s = NAN;
        trial.ttft_s = (quantiles){NAN, NAN, NAN};
    }
    json_t *metrics = json_object();
    set_number(metrics, "prefill_tokens_per_s", trial.prompt_tokens / trial.prefill_s);
    set_number(metrics, "decode_tokens_per_s", trial.new_tokens / trial.decode_s);
    set_number(metrics, "first_token_s", trial.ttft_s.median);
    set_number(metrics, "between_tokens_s", trial.itl_s.median);
    set_number(metrics, "first_token_s_p95", trial.ttft_s.p95);
    set_number(metrics, "first_token_s_p99", trial.ttft_s.p99);
    set_number(metrics, "between_tokens_s_p95", trial.itl_s.p95);
    set_number(metrics, "between_tokens_s_p99", trial.itl_s.p99);
    set_number(metrics, "peak_memory_bytes",
               peak_memory_bytes(ls_engine_summary(engine), trial.peak_cache_share));
    set_number(metrics, "refused_requests", trial.refused_requests);
    set_number(metrics, "read_bytes_per_s", repeat->peak_rates.bytes);
    set_number(metrics, "flops_per_s", repeat->peak_rates.flops);
    add_roofline_shares(metrics, engine, work, &trial, repeat->peak_rates);
    set_number(metrics, "cached_prefix_speedup", cached_speedup);
    if (ls_engine_summary(engine)->most_draft_tokens > 0) {
        set_number(metrics, "accepted_draft_share", trial.accepted_tokens / trial.draft_tokens);
        set_number(metrics, "tokens_per_draft", trial.draft_tokens / trial.drafts);
        set_number(metrics, "tokens_per_step", tokens_per_step(&trial));
    }
    return metrics;
}

static void set_number_with_suffix(json_t *row, const char *key, const char *suffix, double value) {
    char *name = ls_format("%s%s", key, suffix);
    set_number(row, name, value);
    free(name);
}

/* Returns a new object with each metric's median over `repeats`, an array of metrics_of_repeat's
 * objects. The first METRICS_WITH_RANGE metrics also get their minimum and maximum. */
static json_t *median_metrics(const json_t *repeats) {
    size_t count = json_array_size(repeats);
    double *values = ls_alloc(count, sizeof *values);
    json_t *medians = json_object(), *first_value = NULL;
    const char *key = NULL;
    int metric = 0;
    json_object_foreach (json_array_get(repeats, 0), key, first_value) {
        for (size_t i = 0; i < count; i++)
            values[i] = result_number(json_array_get(repeats, i), key);
        set_number(medians, key,
                   json_is_null(first_value) ? NAN : quantiles_of(values, count).median);
        if (metric < METRICS_WITH_RANGE) { /* quantiles_of has sorted the values */
            set_number_with_suffix(medians, key, "_min", values[0]);
            set_number_with_suffix(medians, key, "_max", values[count - 1]);
        }
        metric++;
    }
    free(values);
    return medians;
}

/* Adds the phase times of a decode step on rank 0, and the work that rank 0 does in that step.
 * `plan --rates` needs both to estimate other models and rank counts. */
static void add_step_profile(json_t *metrics, const ls_engine *engine, const workload *work,
                             const double phase_s[LS_PHASES]) {
    for (int phase = 0; phase < LS_PHASES; phase++)
        set_number(metrics, phase_keys[phase], phase_s[phase]);
    ls_cost cost = ls_engine_cost(engine, 0, mean_decode_step(work));
    const struct {
        const char *key;
        double value;
    } amounts[] = {
        {"matrix_bytes", cost.matrices.bytes},     {"matrix_flops", cost.matrices.flops},
        {"attention_bytes", cost.attention.bytes}, {"attention_flops", cost.attention.flops},
        {"collectives", cost.collectives},         {"sent_bytes", cost.sent_bytes},
    };
    /* The work of a serving load changes from step to step. */
    for (int i = 0; i < LS_COUNT(amounts); i++)
        set_number(metrics, amounts[i].key, is_serving_load(work) ? NAN : amounts[i].value);
}

/* Returns a new object with all the metrics of a row: the medians over `count` repeats, and the
 * profile of a step, whose phases (GEMMs, attention and so on) took `phase_s` seconds. */
static json_t *all_metrics(const options *given, const ls_engine *engine, const workload *work,
                           const repeat_result *repeats, int count,
                           const double phase_s[LS_PHASES]) {
    json_t *by_repeat = json_array();
    for (int i = 0; i < count; i++)
        json_array_append_new(by_repeat, metrics_of_repeat(given, engine, work, &repeats[i]));
    json_t *metrics = median_metrics(by_repeat);
    add_step_profile(metrics, engine, work, phase_s);
    json_decref(by_repeat);
    return metrics;
}

/* Returns a new object with the sampling parameters, and with the engine's options that bear on its
 * speed. An option that was not given is 0. */
static json_t *describe_settings(const ls_settings *settings, ls_sampler sampler) {
    json_t *keys = json_object();
    set_number(keys, "temperature", sampler.temperature);
    set_integer(keys, "top_k", sampler.top_k);
    set_number(keys, "top_p", sampler.top_p);
    set_number(keys, "min_p", sampler.min_p);
    set_integer(keys, "max_batch", settings->max_batch);
    set_integer(keys, "max_step_tokens", settings->max_step_tokens);
    set_integer(keys, "max_queue", settings->max_queue);
    set_integer(keys, "kv_memory_bytes", (int64_t)settings->kv_bytes);
    set_integer(keys, "kv_offload_bytes", (int64_t)settings->kv_offload_bytes);
    set_flag(keys, "share_gpu", settings->share_gpu);
    return keys;
}

/* Returns a new row that describes the workload, its metrics, the model and the machine. Takes
 * ownership of `metrics` and of `error_value`, which is a JSON string or null. */
static json_t *assemble_row(const options *given, const ls_engine *engine, const workload *work,
                            json_t *metrics, json_t *error_value) {
    const ls_summary *summary = ls_engine_summary(engine);
    json_t *row = describe_workload(given, summary, work);
    json_object_update_new(row, metrics);
    json_object_update_new(row, describe_model(&given->settings, engine, work->context));
    json_object_update_new(row, describe_machine(summary));
    json_object_set_new(row, "error", error_value);
    json_object_update_new(row, describe_settings(&given->settings, work->sampler));
    /* These come last, so that no CSV column moves. */
    set_string(row, "weights", summary->weight_format);
    /* The default is not recorded, or a report could not compare one rank with several. */
    if (given->settings.determinism == LS_DETERMINISM_ON)
        set_flag(row, "deterministic", true);
    if (given->settings.sequence_parallel_tokens)
        set_integer(row, "sequence_parallel_tokens", given->settings.sequence_parallel_tokens);
    if (given->input)
        set_string(row, "input", given->input);
    if (summary->most_draft_tokens > 0) {
        set_string(row, "draft", given->settings.draft ? given->settings.draft : summary->drafter);
        set_integer(row, "draft_tokens", given->settings.draft_tokens);
        set_number(row, "draft_acceptance", given->settings.draft_acceptance);
    }
    return row;
}

json_t *make_row(const options *given, const ls_engine *engine, const workload *work,
                 const repeat_result *repeats, const double phase_s[LS_PHASES]) {
    json_t *metrics = all_metrics(given, engine, work, repeats, given->repeats, phase_s);
    return assemble_row(given, engine, work, metrics, json_null());
}

json_t *make_error_row(const options *given, const ls_engine *engine, const workload *work,
                       const char *reason) {
    /* An empty repeat supplies the keys, which CSV needs in every row. */
    const repeat_result empty = {0};
    json_t *metrics = all_metrics(given, engine, work, &empty, 1, empty.trial.phase_s);
    json_t *value = NULL;
    const char *key = NULL;
    json_object_foreach (metrics, key, value)
        json_object_set_new(metrics, key, json_null());
    return assemble_row(given, engine, work, metrics, json_string(reason));
}
