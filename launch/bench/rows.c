#include "launch/bench/rows.h"

#include <math.h>
#include <stdlib.h>

#include "base/host.h"
#include "base/numbers.h"
#include "launch/results/results.h"

static json_t *describe_cell(const options *given, const ls_summary *summary, cell shape) {
    return json_pack("{s:i, s:i, s:i, s:i, s:i, s:i, s:f, s:i, s:i, s:b, s:i}", "format",
                     RESULTS_FORMAT, "ranks", summary->ranks, "context", shape.context, "batch",
                     shape.batch, "new_tokens", shape.new_tokens, "shared_tokens",
                     shape.shared_tokens, "arrivals_per_s", shape.rate_per_s, "requests",
                     shape.rate_per_s > 0 ? shape.requests : shape.batch, "repeats", given->repeats,
                     "decode_only", given->decode_only, "shard_of", given->settings.shard_of);
}

static ls_load decode_load(cell shape) {
    return (ls_load){shape.batch, shape.context + (shape.new_tokens + 1) / 2, shape.shared_tokens,
                     false};
}

/* Of all ranks together. */
static ls_cost whole_cost(const ls_engine *engine, ls_load load) {
    ls_cost sum = {0};
    for (int rank = 0; rank < ls_engine_summary(engine)->ranks; rank++) {
        ls_cost own = ls_engine_cost(engine, rank, load);
        sum.matrices = ls_add_work(sum.matrices, own.matrices);
        sum.attention = ls_add_work(sum.attention, own.attention);
    }
    return sum;
}

static double peak_memory_bytes(const ls_summary *summary, double cache_share) {
    double most = 0;
    for (const ls_rank_summary *rank = summary->rank; rank < summary->rank + summary->ranks; rank++)
        most = fmax(most, (double)(rank->weight_bytes + rank->scratch_bytes) +
                              cache_share * (double)rank->cache_bytes);
    return round(most);
}

/* The figures of one repeat. A share of the limit needs a load whose work is known. */
static json_t *figures_of(const options *given, const ls_engine *engine, cell shape,
                          const repeat *run) {
    const trial_result *trial = &run->trial;
    double if_prefilled = given->decode_only ? NAN : 1, if_even = shape.rate_per_s > 0 ? NAN : 1;
    double steps_per_s = if_even * shape.new_tokens / trial->decode_s;
    ls_cost step = whole_cost(engine, decode_load(shape));
    ls_cost prefill = whole_cost(engine, (ls_load){shape.batch, shape.context, 0, true});
    ls_work step_work = ls_add_work(step.matrices, step.attention);
    double prefill_limit_s =
        ls_limit_s(ls_add_work(prefill.matrices, prefill.attention), run->rate);

    json_t *row = json_object();
    put_figure(row, "prefill_tokens_per_s", if_prefilled * trial->prompt_tokens / trial->prefill_s);
    put_figure(row, "decode_tokens_per_s", trial->new_tokens / trial->decode_s);
    put_figure(row, "first_token_s", if_prefilled * trial->first_token_s.median);
    put_figure(row, "between_tokens_s", trial->between_tokens_s.median);
    put_figure(row, "first_token_s_p95", if_prefilled * trial->first_token_s.p95);
    put_figure(row, "first_token_s_p99", if_prefilled * trial->first_token_s.p99);
    put_figure(row, "between_tokens_s_p95", trial->between_tokens_s.p95);
    put_figure(row, "between_tokens_s_p99", trial->between_tokens_s.p99);
    put_figure(row, "peak_memory_bytes",
               peak_memory_bytes(ls_engine_summary(engine), trial->peak_cache_share));
    put_figure(row, "refused_requests", trial->refused);
    put_figure(row, "read_bytes_per_s", run->rate.bytes);
    put_figure(row, "flops_per_s", run->rate.flops);
    put_figure(row, "weight_bandwidth_share", steps_per_s * step.matrices.bytes / run->rate.bytes);
    put_figure(row, "bandwidth_share", steps_per_s * step_work.bytes / run->rate.bytes);
    put_figure(row, "decode_limit_share", steps_per_s * ls_limit_s(step_work, run->rate));
    put_figure(row, "prefill_limit_share",
               shape.shared_tokens > 0
                   ? NAN
                   : if_prefilled * if_even * prefill_limit_s / trial->prefill_s);
    put_figure(row, "cached_prefix_speedup", trial->prefill_s / run->cached_prefill_s);
    return row;
}

/* Each figure's median over the repeats; for the first few, also its least and its greatest. */
static void put_medians(json_t *row, const json_t *all) {
    enum { WITH_SPREAD = 4 };
    size_t count = json_array_size(all), figure = 0;
    double *values = ls_alloc(count, sizeof *values);
    const char *key = NULL;
    json_t *first = NULL;
    json_object_foreach (json_array_get(all, 0), key, first) {
        for (size_t i = 0; i < count; i++)
            values[i] = result_number(json_array_get(all, i), key);
        put_figure(row, key, quantiles_of(values, json_is_null(first) ? 0 : count).median);
        for (int end = 0; figure < WITH_SPREAD && end < 2; end++) {
            char *name = ls_format("%s_%s", key, end ? "max" : "min");
            put_figure(row, name, values[end * (count - 1)]);
            free(name);
        }
        figure++;
    }
    free(values);
}

/* Rank 0's, beside its work, so that `plan` can scale them. */
static void put_phases(json_t *row, const ls_engine *engine, cell shape, const double *phase_s) {
    for (int phase = 0; phase < LS_PHASES; phase++)
        put_figure(row, phase_keys[phase], phase_s[phase]);
    ls_cost cost = ls_engine_cost(engine, 0, decode_load(shape));
    double if_even = shape.rate_per_s > 0 ? NAN : 1;
    put_figure(row, "matrix_bytes", if_even * cost.matrices.bytes);
    put_figure(row, "matrix_flops", if_even * cost.matrices.flops);
    put_figure(row, "attention_bytes", if_even * cost.attention.bytes);
    put_figure(row, "attention_flops", if_even * cost.attention.flops);
    put_figure(row, "collectives", if_even * cost.collectives);
    put_figure(row, "sent_bytes", if_even * cost.sent_bytes);
}

json_t *make_row(const options *given, const ls_engine *engine, cell shape, const repeat *repeats,
                 int count, const double phase_s[LS_PHASES], const char *why) {
    const ls_summary *summary = ls_engine_summary(engine);
    json_t *row = describe_cell(given, summary, shape), *figures = json_object();
    json_t *all = json_array();
    for (int i = 0; i < LS_MAX(count, 1); i++)
        json_array_append_new(all, figures_of(given, engine, shape, &repeats[i]));
    put_medians(figures, all);
    put_phases(figures, engine, shape, phase_s);
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach (figures, key, value)
        json_object_set(row, key, count > 0 ? value : json_null());
    json_object_update_new(row, describe_model(&given->settings, engine, shape.context));
    json_object_update_new(row, describe_machine(summary));
    json_object_set_new(row, "error", count > 0 ? json_null() : json_string(why));
    json_decref(figures);
    json_decref(all);
    return row;
}
