/* A plan for people to read. */
#include <math.h>
#include <stdlib.h>

#include "base/host.h"
#include "base/numbers.h"
#include "launch/cli/display.h"
#include "launch/plan/plan.h"

enum { BAR_CELLS = 30 };

/* Returns a bar that shows how a rank's memory is used under the load. Free it. */
static char *memory_bar(const plan_report *report, const ls_rank_summary *rank) {
    double load_bytes = rank->token_bytes * report->context * report->given->sequences;
    const struct {
        char mark;
        double bytes;
    } parts[] = {{'W', (double)rank->weight_bytes},
                 {'s', (double)(rank->scratch_bytes + report->reserve_bytes)},
                 {'K', load_bytes}};
    double share = 0;
    int cell = 0;
    char cells[BAR_CELLS + 1] = "";
    memset(cells, '.', BAR_CELLS);
    for (int i = 0; i < LS_COUNT(parts); i++) {
        share += parts[i].bytes / (double)report->given->device_bytes;
        for (; cell < fmin(round(share * BAR_CELLS), BAR_CELLS); cell++)
            cells[cell] = parts[i].mark;
    }
    return ls_format("[%s%c %.0f%%", cells, share > 1 ? '>' : ']', 100 * share);
}

static void print_variants(const plan_report *report) {
    printf("\n  layout     type  one sequence  tokens      sequences  fewest %s\n",
           report->summary.on_gpu ? "GPUs" : "ranks");
    for (int layout = 0; layout < LAYOUTS; layout++)
        for (int type = 0; type < CACHE_TYPES; type++) {
            const variant *found = &report->variants[layout][type];
            printf("%c %-11s%-6s%-14s%-12lld%-11lld", found == report->chosen ? '*' : ' ',
                   layout_names[layout], cache_type_names[type],
                   ls_size(found->sequence_bytes).text, (long long)found->cache_tokens,
                   (long long)found->max_sequences);
            if (found->fewest_ranks)
                printf("%d\n", found->fewest_ranks);
            else
                puts("none will do");
        }
}

static void print_designs(const plan_report *report) {
    puts("\n  design  KV heads  one sequence");
    for (const design *other = report->designs; other < report->designs + DESIGNS; other++) {
        printf("%c %-8s",
               other->kv_heads == (report->summary.latent_width ? 0 : report->summary.kv_heads)
                   ? '*'
                   : ' ',
               other->name);
        if (other->kv_heads)
            printf("%-10d", other->kv_heads);
        else
            fputs("latent    ", stdout);
        puts(ls_size(other->sequence_bytes).text);
    }
}

static void print_estimate(const plan_report *report) {
    const options *given = report->given;
    const estimate *step = &report->step;
    const double *phase_s = step->phase_s;
    printf("\nEstimate %.3g ms a decode step, %.0f tokens/s; not measured\n", 1e3 * step->step_s,
           given->sequences / step->step_s);
    printf("         matrices %.3g, attention %.3g, collectives %.3g, the rest %.3g\n",
           1e3 * phase_s[LS_MATRICES], 1e3 * phase_s[LS_ATTENTION], 1e3 * phase_s[LS_COLLECTIVES],
           1e3 * (phase_s[LS_SAMPLING] + phase_s[LS_HOST]));
    printf("         from %d measured rows (%s), and links of %g us and %.3g GB/s\n", step->rows,
           step->devices, given->link_microseconds, (double)given->link_bytes / 1e9);
    if (step->check_count == 0)
        puts("         unchecked: that takes rows of two rank counts");
    for (const estimate_check *check = step->checks; check < step->checks + step->check_count;
         check++)
        printf("         the %d rows of -np %d, estimated from the others: median %+.0f%%, worst "
               "%+.0f%%\n",
               check->rows, check->ranks, 100 * check->median_error, 100 * check->worst_error);
}

void print_plan_table(const plan_report *report) {
    const options *given = report->given;
    const ls_summary *summary = &report->summary;
    print_shape(stdout, given->settings.model, summary);
    printf("Devices  %d x %s (%s), of which %s is left to libraries\n", summary->ranks,
           ls_size(given->device_bytes).text, summary->on_gpu ? "cuda" : "cpu",
           ls_size(report->reserve_bytes).text);
    printf("Load     %d x %d tokens %s; memory holds %lld such sequences\n", given->sequences,
           report->context,
           report->chosen->max_sequences >= given->sequences ? "fits" : "does not fit",
           (long long)report->chosen->max_sequences);
    if (report->chosen->max_sequences >= given->sequences)
        printf("         run it with %s\n", report->options);
    if (report->context > report->model_context)
        printf("         the model itself has only %d positions\n", report->model_context);
    if (report->refusal.message[0])
        printf("         %s\n", report->refusal.message);
    putchar('\n');
    table *ranks = create_rank_table((table_column){
        .heading = "memory use",
        .meaning = "W weights, s scratch and libraries, K the KV cache that the load fills"});
    for (int i = 0; i < summary->ranks; i++) {
        char *bar = memory_bar(report, &summary->rank[i]);
        add_rank_row(ranks, i, &summary->rank[i], bar);
        free(bar);
    }
    table_print(ranks, stdout);
    table_print_legend(ranks, stdout);
    table_destroy(ranks);
    print_variants(report);
    print_designs(report);
    if (given->rates)
        print_estimate(report);
}
