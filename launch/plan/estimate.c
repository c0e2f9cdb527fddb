/* The matrices and attention of a layer each take a fixed time plus a multiple of their limit. Both
 * numbers are fitted to the rows whose batch is nearest, since kernels change with the batch. */
#include "launch/plan/estimate.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/host.h"
#include "launch/bench/trial.h"
#include "launch/results/results.h"

typedef struct {
    step_task task;
    int ranks;
    ls_work rate; /* of one rank */
    double phase_s[LS_PHASES];
    double step_s; /* NaN for a shard that ran alone */
} sample;

typedef struct {
    sample *items;
    size_t count;
    link_speed link;
} evidence;

/* False for a row without phase times. */
static bool read_sample(const json_t *row, sample *to) {
#define NUMBER(key) result_number(row, key)
    double ranks = NUMBER("ranks"), layers = NUMBER("layers"), collectives = NUMBER("collectives");
    if (!(layers >= 1 && layers < 1e6 && collectives >= 0 && collectives < 1e6))
        return false;
    *to = (sample){{{{NUMBER("matrix_bytes"), NUMBER("matrix_flops")},
                     {NUMBER("attention_bytes"), NUMBER("attention_flops")},
                     (int)collectives,
                     NUMBER("sent_bytes")},
                    (int)layers,
                    (int)NUMBER("batch")},
                   (int)ranks,
                   {NUMBER("read_bytes_per_s") / ranks, NUMBER("flops_per_s") / ranks},
                   .step_s = NUMBER("shard_of") > 0 ? NAN : NUMBER("between_tokens_s")};
    for (int phase = 0; phase < LS_PHASES; phase++)
        to->phase_s[phase] = NUMBER(phase_keys[phase]);
#undef NUMBER
    return to->phase_s[LS_MATRICES] > 0 && to->phase_s[LS_ATTENTION] > 0 && to->rate.bytes > 0 &&
           to->rate.flops > 0;
}

static double layer_limit_s(const step_task *task, int phase, ls_work rate) {
    return ls_limit_s(phase == LS_MATRICES ? task->cost.matrices : task->cost.attention, rate) /
           task->layers;
}

/* By least squares of the relative errors. A fixed time shows only if the sizes differ enough. */
static double fit_phase(const sample *near, size_t count, int phase, const step_task *task,
                        ls_work rate) {
    double uu = 0, uv = 0, vv = 0, u1 = 0, v1 = 0, least = INFINITY, most = 0;
    for (const sample *each = near; each < near + count; each++) {
        double limit_s = layer_limit_s(&each->task, phase, each->rate);
        double u = each->task.layers / each->phase_s[phase], v = u * limit_s;
        uu += u * u, uv += u * v, vv += v * v, u1 += u, v1 += v;
        least = fmin(least, limit_s), most = fmax(most, limit_s);
    }
    double fixed_s = (u1 * vv - v1 * uv) / (uu * vv - uv * uv), factor = (v1 - fixed_s * uv) / vv;
    if (most < 1.5 * least || !(fixed_s > 0 && factor > 0))
        fixed_s = 0, factor = v1 / vv;
    return task->layers * (fixed_s + factor * layer_limit_s(task, phase, rate));
}

/* From the samples of other rank counts than `left_out`. Returns the sum, NaN if there are none. */
static double predict(const evidence *all, int left_out, const step_task *task, double *phase_s) {
    sample *near = ls_alloc(all->count, sizeof *near);
    size_t count = 0;
    double nearest = INFINITY;
    for (const sample *each = all->items; each < all->items + all->count; each++) {
        double distance = fabs(log((double)each->task.batch / task->batch));
        if (each->ranks == left_out || distance > nearest)
            continue;
        count = distance < nearest ? 0 : count;
        nearest = distance;
        near[count++] = *each;
    }
    ls_work rate = {0};
    phase_s[LS_SAMPLING] = phase_s[LS_HOST] = 0;
    for (const sample *each = near; each < near + count; each++) {
        rate = ls_add_work(
            rate, (ls_work){each->rate.bytes / (double)count, each->rate.flops / (double)count});
        phase_s[LS_SAMPLING] +=
            each->phase_s[LS_SAMPLING] * task->batch / each->task.batch / (double)count;
        phase_s[LS_HOST] += each->phase_s[LS_HOST] / (double)count;
    }
    phase_s[LS_MATRICES] = fit_phase(near, count, LS_MATRICES, task, rate);
    phase_s[LS_ATTENTION] = fit_phase(near, count, LS_ATTENTION, task, rate);
    phase_s[LS_COLLECTIVES] = task->cost.collectives * all->link.latency_s +
                              task->cost.sent_bytes / all->link.bytes_per_s;
    free(near);
    double sum_s = 0;
    for (int phase = 0; phase < LS_PHASES; phase++)
        sum_s += phase_s[phase];
    return sum_s;
}

static estimate_check check_rank_count(const evidence *all, int ranks) {
    estimate_check check = {.ranks = ranks};
    double *errors = ls_alloc(all->count, sizeof *errors), phase_s[LS_PHASES];
    for (const sample *each = all->items; each < all->items + all->count; each++) {
        double error = each->ranks == ranks
                           ? predict(all, ranks, &each->task, phase_s) / each->step_s - 1
                           : NAN;
        if (!isfinite(error))
            continue;
        errors[check.rows++] = error;
        check.worst_error = fabs(error) > fabs(check.worst_error) ? error : check.worst_error;
    }
    check.median_error = quantiles_of(errors, check.rows).median;
    free(errors);
    return check;
}

static int compare_ranks(const void *a, const void *b) {
    return ((const sample *)a)->ranks - ((const sample *)b)->ranks;
}

static void note_device(estimate *result, const char *device) {
    size_t used = strlen(result->devices);
    if (!strstr(result->devices, device))
        snprintf(result->devices + used, sizeof result->devices - used, "%s%s", used ? "; " : "",
                 device);
}

bool estimate_step(const char *results_path, link_speed link, step_task task, estimate *result,
                   ls_error *error) {
    json_t *rows = json_array();
    bool ok = read_results(results_path, rows, error);
    evidence all = {ls_alloc(json_array_size(rows), sizeof(sample)), 0, link};
    *result = (estimate){0};
    for (size_t i = 0; ok && i < json_array_size(rows); i++)
        if (read_sample(json_array_get(rows, i), &all.items[all.count])) {
            note_device(result, result_text(json_array_get(rows, i), "device"));
            result->rows = (int)++all.count;
        }
    json_decref(rows);
    qsort(all.items, all.count, sizeof(sample), compare_ranks);

    result->step_s = predict(&all, 0, &task, result->phase_s);
    for (size_t i = 0; i < all.count && result->check_count < MAX_CHECKS; i++) {
        if (i > 0 && all.items[i].ranks == all.items[i - 1].ranks)
            continue;
        result->checks[result->check_count] = check_rank_count(&all, all.items[i].ranks);
        result->check_count += result->checks[result->check_count].rows > 0;
    }
    free(all.items);
    return ok && (isfinite(result->step_s) ||
                  ls_fail(error, "%s has no row of a batch with phase times; run bench --json",
                          results_path));
}
