#include "launch/plan/advice.h"

#include <math.h>
#include <stdlib.h>

#include "base/host.h"
#include "base/numbers.h"

typedef struct {
    char text[48];
} short_text;

/* Such as "7.34 ms" or "2.10 s"; empty for NaN. */
static short_text format_time(double seconds) {
    short_text time = {""};
    double value = seconds < 1 ? 1e3 * seconds : seconds;
    if (!isnan(seconds))
        snprintf(time.text, sizeof time.text, "%.*f %s", (value < 10) + (value < 100), value,
                 seconds < 1 ? "ms" : "s");
    return time;
}

/* Such as "1 GPU" or "8 GPUs as 2 replicas of 4". */
static short_text describe_arrangement(const plan_question *asked, const arrangement *way) {
    short_text words;
    int used = snprintf(words.text, sizeof words.text, "%d %s%s", way->ranks,
                        asked->model.on_gpu ? "GPU" : "rank", way->ranks == 1 ? "" : "s");
    if (way->replicas > 1)
        snprintf(words.text + used, sizeof words.text - used, " as %d replicas of %d",
                 way->replicas, way->ranks / way->replicas);
    return words;
}

void print_with_legend_and_destroy(table *finished) {
    putchar('\n');
    table_print(finished, stdout);
    table_print_legend(finished, stdout);
    table_destroy(finished);
}

void print_arrangements(const plan_question *asked, const arrangement *ways, int count,
                        const arrangement *recommended) {
    char *load_meaning = ls_format("to prefill every prompt, and then generate %d tokens for each",
                                   asked->given->output_tokens);
    table_column columns[] = {
        {.heading = asked->model.on_gpu ? "GPUs" : "ranks"},
        {.heading = "replicas",
         .meaning = "--replicas, the tensor-parallel groups that share the load; * is recommended"},
        {.heading = "layout"},
        {.heading = "sequences",
         .meaning = "how many of the load's length are sure to fit at once"},
        {.heading = "first token", .meaning = "for one prompt of that length, on an idle replica"},
        {.heading = "next token", .meaning = "one decode step, with the whole load running"},
        {.heading = "tokens/s", .meaning = "that those steps generate, in all replicas together"},
        {.heading = "whole load", .meaning = load_meaning},
    };
    enum { FIRST_FIGURE = 3, FIRST_ESTIMATE = 4 };
    for (int i = FIRST_FIGURE; i < LS_COUNT(columns); i++) {
        columns[i].right_aligned = true;
        columns[i].hidden_if_empty = i >= FIRST_ESTIMATE;
    }
    table *rows = table_create(columns, LS_COUNT(columns), 2);
    for (const arrangement *way = ways; way < ways + count; way++) {
        if (way->ranks == recommended->ranks && way->replicas == recommended->replicas)
            table_star_row(rows);
        table_add(rows, "%d", way->ranks);
        table_add(rows, "%d", way->replicas);
        table_add(rows, "%s", layout_names[way->layout]);
        table_add(rows, "%lld", (long long)way->sequences);
        if (!way->fits) {
            table_end_row(rows, "does not fit");
            continue;
        }
        const speed_estimate *speed = &way->speed;
        table_add(rows, "%s", format_time(speed->first_token_s).text);
        table_add(rows, "%s", format_time(speed->step.step_s).text);
        table_add_number(rows, asked->given->sequences / speed->step.step_s, 0, "");
        table_add(rows, "%s", format_time(speed->load_s).text);
    }
    print_with_legend_and_destroy(rows);
    free(load_meaning);
}

static void print_measured_basis(const step_estimate *step) {
    printf("         from %d measured rows (%s)\n", step->rows, step->devices);
    if (step->check_count == 0)
        puts("         its accuracy is unknown: checking it needs rows from two rank counts");
    for (const estimate_check *check = step->checks; check < step->checks + step->check_count;
         check++)
        printf("         error in predicting the %d rows of -np %d from the other rows: median "
               "%+.0f%%, worst %+.0f%%\n",
               check->rows, check->ranks, 100 * check->median_error, 100 * check->worst_error);
}

/* Says how far the calibration reaches. docs/plan.md has the details. */
static void print_calibrated_basis(const plan_question *asked) {
    enum { LONGEST_MEASURED_PROMPT = 4096 };
    const ls_summary *model = &asked->model;
    if (asked->gpu == find_gpu(NULL, NULL))
        printf("         from the %s's published rates and a calibration on one such GPU\n",
               asked->gpu->name);
    else
        printf("         from the %s's published rates; only the H100 is calibrated, so this is "
               "rough\n",
               asked->gpu->name);
    if (!model->fp8_weights && strcmp(model->weight_format, "bf16") != 0)
        puts("         no whole model has been timed with 4-bit weights, only their kernels");
    if (model->fp8_weights || model->experts || asked->context > LONGEST_MEASURED_PROMPT)
        puts("         FP8, experts and long prompts may be faster: their kernels postdate the "
             "calibration");
}

static void print_links(const options *given, const ls_links *links) {
    bool uses_peer_memory = links->peer_latency_s > 0;
    bool is_given = given->link_microseconds > 0 && given->link_bytes;
    printf("         links of %.3g us%s and %.3g GB/s: %s\n",
           1e6 * (uses_peer_memory ? links->peer_latency_s : links->latency_s),
           uses_peer_memory ? " (peer memory)" : "", links->sum_bytes_per_s / 1e9,
           is_given ? "as given" : "published figures, not measured");
}

void print_estimate(const plan_question *asked, const arrangement *way) {
    const options *given = asked->given;
    const speed_estimate *speed = &way->speed;
    const double *phase_s = speed->step.phase_s;
    if (isnan(speed->step.step_s))
        return;
    printf("\nEstimate %.3g ms a decode step, %.0f tokens/s, on %s; not measured\n",
           1e3 * speed->step.step_s, given->sequences / speed->step.step_s,
           describe_arrangement(asked, way).text);
    printf("         matrices %.3g ms, attention %.3g ms, collectives %.3g ms, sampling and "
           "host %.3g ms\n",
           1e3 * phase_s[LS_MATRICES], 1e3 * phase_s[LS_ATTENTION], 1e3 * phase_s[LS_COLLECTIVES],
           1e3 * (phase_s[LS_SAMPLING] + phase_s[LS_HOST]));
    if (!isnan(speed->first_token_s))
        printf("         %s to the first token of a prompt of %d tokens\n",
               format_time(speed->first_token_s).text, asked->context);
    if (given->rates)
        print_measured_basis(&speed->step);
    else
        print_calibrated_basis(asked);
    if (way->ranks > way->replicas)
        print_links(given, &speed->links);
}

/* Writes a word so that a shell reads it back unchanged. */
static void write_shell_word(FILE *file, const char *word) {
    static const char plain[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
                                "0123456789_-./@:+=,";
    if (!word[strspn(word, plain)]) {
        fputs(word, file);
        return;
    }
    fputc('\'', file);
    for (; *word; word++)
        if (*word == '\'')
            fputs("'\\''", file);
        else
            fputc(*word, file);
    fputc('\'', file);
}

/* Writes those of the user's settings that an arrangement's own options leave out. */
static void write_settings(FILE *file, const ls_settings *settings) {
    if (settings->device == LS_DEVICE_CPU)
        fputs(" --device cpu", file);
    if (settings->weights != LS_WEIGHTS_AUTO)
        fprintf(file, " --weights %s", weight_type_names[settings->weights]);
    if (settings->draft) {
        fputs(" --draft ", file);
        write_shell_word(file, settings->draft);
    }
    if (settings->draft_weights != LS_WEIGHTS_AUTO)
        fprintf(file, " --draft-weights %s", weight_type_names[settings->draft_weights]);
    if (settings->draft_tokens)
        fprintf(file, " --draft-tokens %d", settings->draft_tokens);
    if (settings->kv_type != LS_CACHE_BF16)
        fprintf(file, " --kv-dtype %s", cache_type_names[settings->kv_type]);
    if (settings->kv_bytes)
        fprintf(file, " --kv-memory %zu", settings->kv_bytes);
    if (settings->kv_offload_bytes)
        fprintf(file, " --kv-offload %zu", settings->kv_offload_bytes);
    if (settings->max_step_tokens)
        fprintf(file, " --max-step-tokens %d", settings->max_step_tokens);
    if (settings->sequence_parallel_tokens)
        fprintf(file, " --sequence-parallel-tokens %d", settings->sequence_parallel_tokens);
    if (settings->all_reduce == LS_ALL_REDUCE_NCCL)
        fputs(" --all-reduce nccl", file);
    if (settings->determinism == LS_DETERMINISM_ON)
        fputs(" --deterministic", file);
}

char *serve_command(const plan_question *asked, const arrangement *way) {
    const ls_settings *settings = &asked->given->settings;
    if (!way->fits || ls_is_reshaped(settings->reshaping) ||
        asked->context > ls_planner_max_context(asked->planner))
        return NULL;
    char *line = NULL;
    size_t bytes = 0;
    FILE *file = open_memstream(&line, &bytes);
    if (!file)
        return NULL;
    if (way->ranks > 1)
        fprintf(file, "mpirun -np %d ", way->ranks);
    fputs("lockstep serve ", file);
    write_shell_word(file, settings->model);
    fprintf(file, " %s", way->options);
    write_settings(file, settings);
    fclose(file);
    return line;
}

void print_advice(const plan_question *asked, const arrangement *recommended,
                  const char *why_so_many) {
    if (!recommended->fits) {
        puts("\nAdvice   no number of these devices holds the load; try a shorter --context, "
             "--kv-dtype int8,\n         --weights int4 or larger devices");
        return;
    }
    printf("\nAdvice   use %s", describe_arrangement(asked, recommended).text);
    if (recommended->layout == LS_STRIPE)
        fputs(", with a striped KV cache", stdout);
    if (why_so_many)
        printf(": %s", why_so_many);
    putchar('\n');
    char *line = serve_command(asked, recommended);
    if (line)
        printf("         %s\n", line);
    free(line);
}
