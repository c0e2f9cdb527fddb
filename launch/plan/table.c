/* Prints a plan as text and tables, for `plan` without --json.
 *
 * The load is the sequences that the user wants to run at once. A variant is one choice of KV
 * layout and KV cache type. A design is a kind of attention that the model might have had. */
#include <math.h>
#include <stdlib.h>

#include "base/host.h"
#include "base/numbers.h"
#include "launch/cli/display.h"
#include "launch/plan/advice.h"
#include "launch/plan/plan.h"

enum { BAR_CELLS = 30, INDENT = 2 };

/* Draws a rank's memory use under the load, such as "[WWWsKK....] 60%": weights, scratch with
 * libraries, recurrent states, and keys and values. The bar ends with '>' if the load overflows the
 * device. The caller frees it. */
static char *memory_bar(const plan_report *report, const ls_rank_summary *rank) {
    double sequences = replica_sequences(report->asked, report->planned.replicas);
    const struct {
        char letter;
        double bytes;
    } parts[] = {{'W', (double)rank->weight_bytes},
                 {'s', (double)(rank->scratch_bytes + report->reserve_bytes)},
                 {'R', sequences * (double)rank->state_bytes},
                 {'K', sequences * rank->token_bytes * report->asked->context}};
    double share = 0;
    int cell = 0;
    char cells[BAR_CELLS + 1] = "";
    memset(cells, '.', BAR_CELLS);
    for (int i = 0; i < LS_COUNT(parts); i++) {
        share += parts[i].bytes / (double)report->asked->device_bytes;
        for (; cell < fmin(round(share * BAR_CELLS), BAR_CELLS); cell++)
            cells[cell] = parts[i].letter;
    }
    return ls_format("[%s%c %.0f%%", cells, share > 1 ? '>' : ']', 100 * share);
}

static void print_ranks(const plan_report *report) {
    table *ranks = create_rank_table((table_column){
        .heading = "memory use",
        .meaning = report->summary.linear_attention_layers
                       ? "W weights, s scratch and libraries; of the load, R recurrent states, K "
                         "keys and values"
                       : "W weights, s scratch and libraries, K the KV cache that the load fills"});
    for (int i = 0; i < report->summary.ranks; i++) {
        char *bar = memory_bar(report, &report->summary.rank[i]);
        add_rank_row(ranks, i, &report->summary.rank[i], bar);
        free(bar);
    }
    print_with_legend_and_destroy(ranks);
}

static const table_column sequences_column = {
    .heading = "sequences",
    .meaning = "how many sequences of the load's length are sure to fit at once",
    .right_aligned = true};

static table_column fewest_ranks_column(const plan_report *report) {
    return (table_column){
        .heading = report->summary.on_gpu ? "fewest GPUs" : "fewest ranks",
        .meaning = "the smallest number that holds the whole load, without adding replicas",
        .right_aligned = true};
}

/* Adds a row's cells for the two columns above. */
static void add_fit(table *variants, int64_t sequences, int fewest_ranks) {
    table_add(variants, "%lld", (long long)sequences);
    if (fewest_ranks)
        table_add(variants, "%d", fewest_ranks);
    else
        table_add(variants, "never fits");
}

static void print_weight_variants(const plan_report *report) {
    const table_column columns[] = {
        {.heading = "weights", .meaning = "--weights, to which loading converts them; * is chosen"},
        {.heading = "format", .meaning = "in which most of the layers' weights are then held"},
        {.heading = "size", .meaning = "of all ranks' weights together", .right_aligned = true},
        sequences_column,
        fewest_ranks_column(report),
    };
    table *variants = table_create(columns, LS_COUNT(columns), INDENT);
    for (int type = 0; type < WEIGHT_TYPES; type++) {
        const weight_variant *variant = &report->weight_variants[type];
        if (type == (int)report->asked->given->settings.weights)
            table_star_row(variants);
        table_add(variants, "%s", weight_type_names[type]);
        table_add(variants, "%s", variant->format);
        table_add(variants, "%s", ls_size(variant->weight_bytes).text);
        add_fit(variants, variant->sequences, variant->fewest_ranks);
    }
    print_with_legend_and_destroy(variants);
}

static void print_variants(const plan_report *report) {
    const table_column columns[] = {
        {.heading = "layout",
         .meaning = "--kv-layout, which copies or splits a KV head that ranks share; * is chosen"},
        {.heading = "type", .meaning = "--kv-dtype, in which keys and values are stored"},
        {.heading = "one sequence",
         .meaning = "one copy of the KV cache of a sequence of the load, with any recurrent state",
         .right_aligned = true},
        {.heading = "tokens",
         .meaning = "what --kv-memory holds, or else all the memory that the model leaves",
         .right_aligned = true},
        sequences_column,
        fewest_ranks_column(report),
    };
    table *variants = table_create(columns, LS_COUNT(columns), INDENT);
    for (int layout = LS_REPLICATE; layout < LAYOUTS; layout++)
        for (int type = 0; type < CACHE_TYPES; type++) {
            const cache_variant *variant = &report->variants[layout][type];
            if (variant == report->chosen)
                table_star_row(variants);
            table_add(variants, "%s", layout_names[layout]);
            table_add(variants, "%s", cache_type_names[type]);
            table_add(variants, "%s", ls_size(variant->sequence_bytes).text);
            table_add(variants, "%lld", (long long)variant->capacity.tokens);
            add_fit(variants, variant->capacity.sequences, variant->fewest_ranks);
        }
    print_with_legend_and_destroy(variants);
}

static void print_designs(const plan_report *report) {
    const table_column columns[] = {
        {.heading = "design",
         .meaning = "the same layers and query heads with this attention; * is the model's own"},
        {.heading = "KV heads",
         .meaning =
             "in each layer that has them; MLA caches one latent vector a token in their place",
         .right_aligned = true},
        {.heading = "one sequence",
         .meaning = "one copy of the KV cache of a sequence of the load, in the chosen type",
         .right_aligned = true},
        {.heading = "recurrent state",
         .meaning = "the part of that which the hybrid's Gated DeltaNet layers keep at any length",
         .right_aligned = true},
    };
    table *designs = table_create(columns, LS_COUNT(columns), INDENT);
    for (int i = 0; i < DESIGNS; i++) {
        const attention_design *design = &report->designs[i];
        if (design->is_own)
            table_star_row(designs);
        table_add(designs, "%s", design->name);
        if (design->kv_heads)
            table_add(designs, "%d", design->kv_heads);
        else
            table_add(designs, "latent");
        table_add(designs, "%s", ls_size(design->sequence_bytes).text);
        table_add(designs, "%s", design->state_bytes ? ls_size(design->state_bytes).text : "");
    }
    print_with_legend_and_destroy(designs);
}

static const char *device_name(const plan_question *asked) {
    if (!asked->model.on_gpu)
        return "cpu";
    return asked->given->gpu ? asked->gpu->name : "cuda";
}

static const char *describe_fewest(const plan_question *asked, const arrangement *way) {
    int node_gpus = asked->given->node_gpus;
    if (way->ranks <= node_gpus)
        return "the fewest that hold the load";
    if (way->ranks > way->replicas * node_gpus)
        return "the fewest whole nodes that hold the load";
    return "the fewest that hold the load with each replica in one node";
}

static void print_context_note(const plan_question *asked, bool fits) {
    int model_context = ls_planner_max_context(asked->planner);
    if (!fits && !asked->given->context && !asked->given->settings.max_context)
        puts("         that is the model's longest context; give --context if less will do");
    if (asked->context > model_context)
        printf("         the model itself has only %d positions\n", model_context);
}

/* Says whether the load fits, and what striping has to do with that. */
static void print_load(const plan_report *report) {
    const plan_question *asked = report->asked;
    const arrangement *planned = &report->planned;
    int wanted = asked->given->sequences;
    ls_cache_type type = asked->given->settings.kv_type;
    long long replicated = report->variants[LS_REPLICATE][type].capacity.sequences;
    long long striped = report->variants[LS_STRIPE][type].capacity.sequences;
    printf("Load     %d x %d tokens %s; memory holds %lld such sequences\n", wanted, asked->context,
           planned->fits ? "fits" : "does not fit", (long long)planned->sequences);
    if (planned->layout == LS_STRIPE && planned->fits && replicated < wanted)
        printf("         striping the KV cache makes it fit: %lld sequences, against %lld "
               "replicated\n",
               striped, replicated);
    else if (planned->layout == LS_REPLICATE && striped > replicated &&
             asked->given->settings.determinism != LS_DETERMINISM_ON)
        printf("         --kv-layout stripe would %shold %lld\n",
               !planned->fits && striped >= wanted ? "make it fit, and " : "", striped);
    if (planned->fits)
        printf("         run it with %s\n", planned->options);
    print_context_note(asked, planned->fits);
    if (report->refusal.message[0])
        printf("         %s\n", report->refusal.message);
}

/* Says what a model drafter adds to the ranks' figures, if there is one. */
static void print_drafter(const plan_report *report) {
    size_t bytes = 0;
    for (int rank = 0; rank < report->summary.ranks; rank++)
        bytes += report->summary.rank[rank].drafter_weight_bytes;
    if (bytes > 0)
        printf(
            "Drafter  %s (%s): %s of the ranks' weights, and a part of their cache and scratch\n",
            report->asked->given->settings.draft, report->summary.drafter, ls_size(bytes).text);
}

void print_plan_table(const plan_report *report) {
    const plan_question *asked = report->asked;
    const arrangement *planned = &report->planned, *recommended = &report->recommended;
    print_shape(stdout, asked->given->settings.model, &report->summary);
    print_drafter(report);
    printf("Devices  %d x %s (%s), of which %s is left to libraries\n", planned->ranks,
           ls_size(asked->device_bytes).text, device_name(asked),
           ls_size(report->reserve_bytes).text);
    if (planned->replicas > 1)
        printf("         as %d replicas; the table of ranks shows one\n", planned->replicas);
    print_load(report);
    print_ranks(report);
    print_weight_variants(report);
    print_variants(report);
    print_designs(report);

    const arrangements *compared = &report->compared;
    if (compared->count > 1)
        print_arrangements(asked, compared->items, compared->count, recommended);
    /* --rates asks about the planned run, whether or not it fits. */
    if (asked->given->rates || recommended->fits)
        print_estimate(asked, asked->given->rates ? planned : recommended);
    print_advice(asked, recommended,
                 recommended->ranks == planned->ranks ? NULL : describe_fewest(asked, recommended));
}

void print_rank_counts(const plan_question *asked, const arrangement *best,
                       const arrangement *recommended) {
    const options *given = asked->given;
    print_shape(stdout, given->settings.model, &asked->model);
    printf("Devices  %s each (%s)\n", ls_size(asked->device_bytes).text, device_name(asked));
    printf("Load     %d x %d tokens\n", given->sequences, asked->context);
    bool is_listed = false;
    for (int i = 0; i < given->rank_counts.count; i++)
        is_listed |= best[i].fits;
    print_context_note(asked, is_listed);
    print_arrangements(asked, best, given->rank_counts.count, recommended);
    if (recommended->fits)
        print_estimate(asked, recommended);
    print_advice(asked, recommended,
                 is_listed ? "the fewest of these that hold the load"
                           : describe_fewest(asked, recommended));
}
