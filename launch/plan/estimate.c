/* The model behind the estimate: a layer's matrices, and its attention, each take a fixed time plus
 * a multiple of their roofline time. Both coefficients are fitted to the measured rows whose batch
 * size is nearest, because different batch sizes run different kernels.
 *
 * A row is one measurement from `bench --json`. A step's time is the sum of its phases: matrices,
 * attention, collectives, sampling and the host. A rate is one rank's peak bytes/s and FLOP/s. */
#include "launch/plan/estimate.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/host.h"
#include "launch/bench/trial.h"
#include "launch/results/results.h"

/* One result row of `bench`. */
typedef struct {
    step_work work;
    int ranks;
    ls_work rate; /* the peak rates of one rank */
    double phase_s[LS_PHASES];
    double prefill_share; /* of the roofline; NaN if the row has no prefill */
    double step_s;        /* NaN for a shard that ran alone, with --shard-of */
} measurement;

typedef struct {
    measurement *items;
    size_t count;
    link_speed link;
} measurements;

/* Reads one JSON row into `to`. Returns false for a row that lacks phase times or peak rates,
 * whose counts are implausible, or whose steps also verified drafts. */
static bool read_measurement(const json_t *row, measurement *to) {
#define NUMBER(key) result_number(row, key)
    if (json_object_get(row, "draft"))
        return false;
    double ranks = NUMBER("ranks"), layers = NUMBER("layers"), collectives = NUMBER("collectives");
    if (!(layers >= 1 && layers < 1e6 && collectives >= 0 && collectives < 1e6))
        return false;
    to->work.cost = (ls_cost){.matrices = {NUMBER("matrix_bytes"), NUMBER("matrix_flops")},
                              .attention = {NUMBER("attention_bytes"), NUMBER("attention_flops")},
                              .collectives = (int)collectives,
                              .sent_bytes = NUMBER("sent_bytes")};
    to->work.layers = (int)layers;
    to->work.batch = (int)NUMBER("batch");
    to->work.context = (int)NUMBER("context");
    to->ranks = (int)ranks;
    to->prefill_share = NUMBER("prefill_limit_share");
    to->rate = (ls_work){NUMBER("read_bytes_per_s") / ranks, NUMBER("flops_per_s") / ranks};
    to->step_s = NUMBER("shard_of") > 0 ? NAN : NUMBER("between_tokens_s");
    for (int phase = 0; phase < LS_PHASES; phase++)
        to->phase_s[phase] = NUMBER(phase_keys[phase]);
#undef NUMBER
    return to->phase_s[LS_MATRICES] > 0 && to->phase_s[LS_ATTENTION] > 0 && to->rate.bytes > 0 &&
           to->rate.flops > 0;
}

/* The roofline time of one layer in a phase, which is LS_MATRICES or LS_ATTENTION. */
static double layer_roofline_s(const step_work *work, int phase, ls_work rate) {
    return ls_limit_s(phase == LS_MATRICES ? work->cost.matrices : work->cost.attention, rate) /
           work->layers;
}

/* Fits a layer's time in a phase as fixed_s + factor * roofline, and predicts the phase's time for
 * `work`. To minimise relative errors, each row's equation is divided by its measured time, which
 * gives fixed_s * u + factor * v = 1, and these are solved by least squares. */
static double predict_phase(const measurement *rows, size_t count, int phase, const step_work *work,
                            ls_work rate) {
    double sum_uu = 0, sum_uv = 0, sum_vv = 0, sum_u = 0, sum_v = 0;
    double shortest_s = INFINITY, longest_s = 0;
    for (const measurement *row = rows; row < rows + count; row++) {
        double roofline_s = layer_roofline_s(&row->work, phase, row->rate);
        double u = row->work.layers / row->phase_s[phase];
        double v = u * roofline_s;
        sum_uu += u * u;
        sum_uv += u * v;
        sum_vv += v * v;
        sum_u += u;
        sum_v += v;
        shortest_s = fmin(shortest_s, roofline_s);
        longest_s = fmax(longest_s, roofline_s);
    }
    double fixed_s = (sum_u * sum_vv - sum_v * sum_uv) / (sum_uu * sum_vv - sum_uv * sum_uv);
    double factor = (sum_v - fixed_s * sum_uv) / sum_vv;
    /* A fixed time can be told from the factor only if the rows differ enough in size. */
    if (longest_s < 1.5 * shortest_s || !(fixed_s > 0 && factor > 0)) {
        fixed_s = 0;
        factor = sum_v / sum_vv;
    }
    return work->layers * (fixed_s + factor * layer_roofline_s(work, phase, rate));
}

/* Copies to `nearest` the rows whose batch size is nearest to `batch` by ratio, leaving out those
 * measured on `excluded_ranks` ranks. Returns their number. */
static size_t find_nearest(const measurements *all, int excluded_ranks, int batch,
                           measurement *nearest) {
    size_t count = 0;
    double least_distance = INFINITY;
    for (const measurement *row = all->items; row < all->items + all->count; row++) {
        double distance = fabs(log((double)row->work.batch / batch));
        if (row->ranks == excluded_ranks || distance > least_distance)
            continue;
        if (distance < least_distance)
            count = 0;
        least_distance = distance;
        nearest[count++] = *row;
    }
    return count;
}

/* Predicts each phase's time for `work` into `phase_s`, from the rows that were not measured on
 * `excluded_ranks` ranks; 0 excludes none. Returns the step's time, or NaN if there are no such
 * rows. */
static double predict_step(const measurements *all, int excluded_ranks, const step_work *work,
                           double *phase_s) {
    measurement *nearest = ls_alloc(all->count, sizeof *nearest);
    size_t count = find_nearest(all, excluded_ranks, work->batch, nearest);
    /* The rates, the sampling time per sequence and the host's time are means over those rows. */
    ls_work rate = {0};
    phase_s[LS_SAMPLING] = phase_s[LS_HOST] = 0;
    for (const measurement *row = nearest; row < nearest + count; row++) {
        rate.bytes += row->rate.bytes / (double)count;
        rate.flops += row->rate.flops / (double)count;
        phase_s[LS_SAMPLING] +=
            row->phase_s[LS_SAMPLING] * work->batch / row->work.batch / (double)count;
        phase_s[LS_HOST] += row->phase_s[LS_HOST] / (double)count;
    }
    phase_s[LS_MATRICES] = predict_phase(nearest, count, LS_MATRICES, work, rate);
    phase_s[LS_ATTENTION] = predict_phase(nearest, count, LS_ATTENTION, work, rate);
    phase_s[LS_COLLECTIVES] = work->cost.collectives * all->link.latency_s +
                              work->cost.sent_bytes / all->link.bytes_per_s;
    free(nearest);
    double step_s = 0;
    for (int phase = 0; phase < LS_PHASES; phase++)
        step_s += phase_s[phase];
    return step_s;
}

/* Predicts the rows that were measured on `ranks` ranks from all the others, and returns the median
 * and the worst relative error. */
static estimate_check cross_validate(const measurements *all, int ranks) {
    estimate_check check = {.ranks = ranks};
    double *errors = ls_alloc(all->count, sizeof *errors), phase_s[LS_PHASES];
    for (const measurement *row = all->items; row < all->items + all->count; row++) {
        if (row->ranks != ranks)
            continue;
        double error = predict_step(all, ranks, &row->work, phase_s) / row->step_s - 1;
        if (!isfinite(error))
            continue;
        errors[check.rows++] = error;
        if (fabs(error) > fabs(check.worst_error))
            check.worst_error = error;
    }
    check.median_error = quantiles_of(errors, check.rows).median;
    free(errors);
    return check;
}

/* Returns the rates of the prefill whose prompts are nearest to `context` by ratio. The rows are
 * sorted, so of equally near ones it takes that with the fewest ranks and collectives. */
static ls_work nearest_prefill_rate(const measurements *all, int context) {
    ls_work rate = {0};
    double least_distance = INFINITY;
    for (const measurement *row = all->items; row < all->items + all->count; row++) {
        double distance = fabs(log((double)row->work.context / context));
        if (row->prefill_share > 0 && distance < least_distance) {
            least_distance = distance;
            rate = (ls_work){row->rate.bytes * row->prefill_share,
                             row->rate.flops * row->prefill_share};
        }
    }
    return rate;
}

static int compare_ranks(const void *a, const void *b) {
    return ((const measurement *)a)->ranks - ((const measurement *)b)->ranks;
}

/* Appends a device's name to the estimate's list, unless it is there already. */
static void note_device(step_estimate *result, const char *device) {
    size_t used = strlen(result->devices);
    if (!strstr(result->devices, device))
        snprintf(result->devices + used, sizeof result->devices - used, "%s%s", used ? "; " : "",
                 device);
}

/* Appends to `all` the usable rows whose weights have the given format, or with NULL any format. */
static void collect_measurements(const json_t *rows, const char *weight_format, measurements *all,
                                 step_estimate *result) {
    for (size_t i = 0; i < json_array_size(rows); i++) {
        const json_t *row = json_array_get(rows, i);
        if (weight_format && strcmp(result_text(row, "weights"), weight_format) != 0)
            continue;
        if (read_measurement(row, &all->items[all->count])) {
            note_device(result, result_text(row, "device"));
            all->count++;
        }
    }
}

bool estimate_step(const char *results_path, link_speed link, step_work work, step_estimate *result,
                   ls_error *error) {
    json_t *rows = json_array();
    bool ok = read_results(results_path, rows, error);
    measurements all = {.items = ls_alloc(json_array_size(rows), sizeof(measurement)),
                        .link = link};
    *result = (step_estimate){0};
    if (ok)
        collect_measurements(rows, work.weight_format, &all, result);
    if (ok && all.count == 0)
        collect_measurements(rows, /* weight_format */ NULL, &all, result);
    json_decref(rows);
    result->rows = (int)all.count;
    qsort(all.items, all.count, sizeof(measurement), compare_ranks);

    result->step_s = predict_step(&all, 0, &work, result->phase_s);
    result->prefill_rate = nearest_prefill_rate(&all, work.context);
    for (size_t i = 0; i < all.count && result->check_count < MAX_CHECKS; i++) {
        if (i > 0 && all.items[i].ranks == all.items[i - 1].ranks)
            continue;
        estimate_check check = cross_validate(&all, all.items[i].ranks);
        if (check.rows > 0)
            result->checks[result->check_count++] = check;
    }
    free(all.items);
    if (ok && !isfinite(result->step_s))
        return ls_fail(error,
                       "%s has no row of a fixed batch with phase times; write some with "
                       "bench --json",
                       results_path);
    return ok;
}
