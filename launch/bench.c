/* `bench`: prefill and decode speed for each context and batch, through the engine's own steps. */
#include <stdlib.h>

#include "base/host.h"
#include "base/numbers.h"
#include "launch/answers.h"
#include "launch/commands.h"
#include "launch/job.h"
#include "launch/outcome.h"

typedef struct {
    ls_group *group;
    const options *given;
    ls_engine *engine;
    const ls_summary *summary;
    int runs; /* each has prompts of its own, so that it starts cold */
} bench;

typedef struct {
    int context, batch;
} cell;

typedef struct {
    int64_t tokens;
    bool broken;
} tally;

enum { PREFILL, DECODE, BANDWIDTH, WEIGHT_SHARE, MEMORY_SHARE, CACHED_SPEEDUP, FIGURES };

static const char *const figure_names[FIGURES] = {
    [PREFILL] = "prefill_tokens_per_s", [DECODE] = "decode_tokens_per_s",
    [BANDWIDTH] = "read_bytes_per_s",   [WEIGHT_SHARE] = "weight_bandwidth_share",
    [MEMORY_SHARE] = "bandwidth_share", [CACHED_SPEEDUP] = "cached_prefix_speedup",
};

static void count_event(void *context, const ls_event *event) {
    tally *seen = context;
    seen->tokens++;
    seen->broken |= event->state == LS_BROKEN;
}

static bool submit_cell(const bench *self, cell shape, int new_tokens, tally *seen,
                        ls_error *error) {
    int32_t *prompt = ls_alloc(shape.context, sizeof *prompt);
    ls_request request = {.prompt = prompt,
                          .prompt_tokens = shape.context,
                          .max_tokens = 1 + new_tokens, /* the first is the prefill's */
                          .ignore_eos = true,
                          .on_event = count_event,
                          .context = seen};
    bool ok = true;
    for (int sequence = 0; ok && sequence < shape.batch; sequence++) {
        for (int i = 0; i < shape.context; i++)
            prompt[i] = (int32_t)(ls_random(ls_random(self->runs, sequence), i) %
                                  self->summary->vocabulary);
        ok = ls_engine_submit(self->engine, &request, error);
    }
    free(prompt);
    return ok;
}

static double measure_bandwidth(const bench *self) {
    ls_error error;
    double bytes_per_s = 0;
    if (!ls_engine_measure_bandwidth(self->engine, &bytes_per_s, &error))
        ls_group_abort(self->group, &error);
    return bytes_per_s;
}

static double seconds_until_idle(const bench *self) {
    double start_s = ls_seconds();
    while (ls_engine_requests(self->engine) > 0)
        step_or_abort(self->group, self->engine);
    return ls_seconds() - start_s;
}

static bool run_cell(bench *self, cell shape, int new_tokens, double figures[FIGURES],
                     ls_error *error) {
    tally seen = {0};
    self->runs++;
    if (!submit_cell(self, shape, new_tokens, &seen, error))
        return false;
    double start_s = ls_seconds();
    while (seen.tokens < shape.batch)
        step_or_abort(self->group, self->engine);
    double prefill_s = ls_seconds() - start_s, steps_per_s = new_tokens / seconds_until_idle(self);
    if (self->given->cached_prefix) {
        if (!submit_cell(self, shape, 0, &seen, error))
            return false;
        figures[CACHED_SPEEDUP] = prefill_s / seconds_until_idle(self);
    }

    double weight_bytes = 0, cache_bytes = 0;
    ls_engine_step_bytes(self->engine, shape.batch, shape.context + (new_tokens + 1) / 2,
                         &weight_bytes, &cache_bytes);
    figures[PREFILL] = (double)shape.batch * shape.context / prefill_s;
    figures[DECODE] = steps_per_s * shape.batch;
    figures[BANDWIDTH] = measure_bandwidth(self);
    figures[WEIGHT_SHARE] = steps_per_s * weight_bytes / figures[BANDWIDTH];
    figures[MEMORY_SHARE] = steps_per_s * (weight_bytes + cache_bytes) / figures[BANDWIDTH];
    return !seen.broken || ls_fail(error, BROKEN_MESSAGE);
}

static int compare_numbers(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static bool median_figures(bench *self, cell shape, double medians[FIGURES], ls_error *error) {
    int repeats = self->given->repeats;
    double *runs = ls_alloc((size_t)FIGURES * repeats, sizeof *runs); /* [figure][repeat] */
    bool ok = true;
    for (int repeat = 0; ok && repeat < repeats; repeat++) {
        ok = run_cell(self, shape, self->given->new_tokens, medians, error);
        for (int figure = 0; figure < FIGURES; figure++)
            runs[figure * repeats + repeat] = medians[figure];
    }
    for (int figure = 0; figure < FIGURES; figure++) {
        double *sorted = runs + figure * repeats;
        qsort(sorted, repeats, sizeof *runs, compare_numbers);
        medians[figure] = (sorted[(repeats - 1) / 2] + sorted[repeats / 2]) / 2;
    }
    free(runs);
    return ok;
}

/* A cell is measured only if all its sequences run side by side to their end. */
static bool cell_fits(const bench *self, cell shape, ls_error *why) {
    const ls_summary *summary = self->summary;
    int64_t length = (int64_t)shape.context + 1 + self->given->new_tokens;
    int64_t held = ls_engine_sequences(self->engine, (int)length);
    if (held < shape.batch)
        return ls_fail(why, "does not fit: the cache holds %lld sequences of this length",
                       (long long)held);
    if (length > summary->max_context || shape.batch > summary->max_batch)
        return ls_fail(why, "does not fit: the limits are a context of %d and a batch of %d",
                       summary->max_context, summary->max_batch);
    return true;
}

/* Without figures, says `why`. */
static void print_cell(const bench *self, cell shape, const double *figures, const char *why) {
    const ls_summary *summary = self->summary;
    if (self->given->json) {
        json_t *row = json_pack("{s:i, s:i, s:i, s:i, s:s, s:I}", "ranks", summary->ranks,
                                "context", shape.context, "batch", shape.batch, "new_tokens",
                                self->given->new_tokens, "device", summary->rank[0].device,
                                "parameters", (json_int_t)summary->parameters);
        const ls_settings *settings = &self->given->settings;
        json_object_set_new(row, "kv_layout", json_string(layout_names[settings->kv_layout]));
        json_object_set_new(row, "kv_dtype", json_string(cache_type_names[settings->kv_type]));
        int shown = self->given->cached_prefix ? FIGURES : CACHED_SPEEDUP;
        for (int figure = 0; figures && figure < shown; figure++)
            json_object_set_new(row, figure_names[figure], json_real(figures[figure]));
        if (!figures)
            json_object_set_new(row, "error", json_string(why));
        write_answer(stdout, row);
    } else if (figures) {
        printf("%7d %5d %13.1f %12.1f %9.1f %8.0f%% %14.0f%%", shape.context, shape.batch,
               figures[PREFILL], figures[DECODE], figures[BANDWIDTH] / 1e9,
               100 * figures[WEIGHT_SHARE], 100 * figures[MEMORY_SHARE]);
        if (self->given->cached_prefix)
            printf(" %13.1fx", figures[CACHED_SPEEDUP]);
        putchar('\n');
    } else {
        printf("%7d %5d %s\n", shape.context, shape.batch, why);
    }
}

static bool run_cells(void *context, ls_engine *engine, ls_error *error) {
    bench *self = context;
    const options *given = self->given;
    self->engine = engine;
    self->summary = ls_engine_summary(engine);
    double figures[FIGURES] = {0};
    /* Starts the threads, and has the libraries load what a prefill needs. */
    if (!run_cell(self, (cell){LS_MIN(self->summary->max_context - 2, 64), 1}, 1, figures, error))
        return false;

    if (!given->json)
        printf("context batch prefill tok/s decode tok/s read GB/s   weights  with the cache%s\n",
               given->cached_prefix ? "  cached prefix" : "");
    for (int i = 0; i < given->contexts.count * given->batches.count; i++) {
        cell shape = {given->contexts.values[i / given->batches.count],
                      given->batches.values[i % given->batches.count]};
        ls_error why = {""};
        bool fits = cell_fits(self, shape, &why);
        if (fits && !median_figures(self, shape, figures, error))
            return false;
        print_cell(self, shape, fits ? figures : NULL, why.message);
        if (!flush_answers(stdout, error))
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
    settings.prefill_first = true;
    settings.no_prefix_cache = !given->cached_prefix;
    settings.max_queue = largest(&given->batches);
    settings.position_limit =
        LS_MAX(largest(&given->contexts) + 1 + given->new_tokens, settings.max_context);
    settings.max_batch = settings.max_batch ? settings.max_batch : largest(&given->batches);
    return run_job(group, &settings,
                   (job){.lead = run_cells, .context = &(bench){.group = group, .given = given}},
                   error);
}
