/* The `plan` command: works out whether a load fits on devices that need not exist, how fast it
 * runs and how best to run it, and compares weight formats, KV layouts, cache types and kinds of
 * attention. It uses only the library's public planning.
 *
 * `given` is the parsed command line. A deployment is the engine's memory plan for one replica. */
#include "launch/plan/plan.h"

#include <stdlib.h>
#include <string.h>

#include "base/host.h"
#include "base/numbers.h"
#include "launch/commands.h"
#include "launch/results/results.h"

enum { USUAL_GQA_KV_HEADS = 8 };

/* The capacity of the planned ranks and replicas with other settings. */
static ls_capacity capacity_with(const plan_report *report, const ls_settings *settings) {
    ls_capacity one = capacity_on(report->asked, settings, report->summary.ranks);
    int replicas = report->planned.replicas;
    return (ls_capacity){.tokens = one.tokens * replicas, .sequences = one.sequences * replicas};
}

/* The fewest ranks with which the planned number of replicas hold the load, or 0. */
static int fewest_ranks_with(const plan_report *report, const ls_settings *settings) {
    const plan_question *asked = report->asked;
    int replicas = report->planned.replicas;
    return replicas * ls_planner_fewest_ranks(asked->planner, settings, asked->device_bytes,
                                              replica_sequences(asked, replicas), asked->context);
}

/* Fills in the report's capacities for every combination of KV layout and KV cache type. */
static void compare_cache_variants(plan_report *report) {
    const plan_question *asked = report->asked;
    ls_settings settings = replica_settings(asked, report->planned.replicas);
    report->chosen = &report->variants[report->planned.layout][settings.kv_type];
    for (int layout = LS_REPLICATE; layout < LAYOUTS; layout++)
        for (int type = 0; type < CACHE_TYPES; type++) {
            settings.kv_layout = layout;
            settings.kv_type = type;
            report->variants[layout][type] =
                (cache_variant){.sequence_bytes = ls_planner_sequence_bytes(
                                    asked->planner, type, LS_OWN_ATTENTION, asked->context),
                                .capacity = capacity_with(report, &settings),
                                .fewest_ranks = fewest_ranks_with(report, &settings)};
        }
}

/* Fills in the weights' size, and the capacity that they leave, for every value of --weights. */
static bool compare_weight_variants(plan_report *report, ls_error *error) {
    const plan_question *asked = report->asked;
    for (int type = 0; type < WEIGHT_TYPES; type++) {
        ls_settings settings = replica_settings(asked, report->planned.replicas);
        settings.weights = type;
        weight_variant *variant = &report->weight_variants[type];
        variant->fewest_ranks = fewest_ranks_with(report, &settings);
        ls_deployment *deployment = ls_deployment_create(
            asked->planner, &settings, report->summary.ranks, asked->device_bytes, error);
        if (!deployment)
            return false;
        const ls_summary *summary = ls_deployment_summary(deployment);
        variant->format = summary->weight_format;
        for (int rank = 0; rank < summary->ranks; rank++)
            variant->weight_bytes += summary->rank[rank].weight_bytes * report->planned.replicas;
        settings.kv_layout = summary->kv_layout;
        variant->sequences = capacity_with(report, &settings).sequences;
        ls_deployment_destroy(deployment);
    }
    return true;
}

/* The KV heads to show for GQA: the model's own if it is a GQA model, or else a usual number that
 * divides its query heads. */
static int gqa_kv_heads(const ls_summary *summary) {
    if (summary->kv_heads != 1 && summary->kv_heads != summary->query_heads)
        return summary->kv_heads;
    int kv_heads = LS_MAX(LS_MIN(USUAL_GQA_KV_HEADS, summary->query_heads / 2), 1);
    while (summary->query_heads % kv_heads != 0)
        kv_heads--;
    return kv_heads;
}

/* Fills in how large a sequence's KV cache would be with each kind of attention. */
static void compare_attention_designs(plan_report *report) {
    const plan_question *asked = report->asked;
    const ls_summary *summary = &report->summary;
    const struct {
        const char *name;
        int attention; /* as ls_planner_sequence_bytes takes it */
    } designs[DESIGNS] = {{"MHA", summary->query_heads},
                          {"GQA", gqa_kv_heads(summary)},
                          {"MQA", 1},
                          {"MLA", LS_MLA_ATTENTION},
                          {"hybrid", LS_HYBRID_ATTENTION}};
    ls_cache_type type = asked->given->settings.kv_type;
    int own_kv_heads = summary->latent_width ? 0 : summary->kv_heads;
    for (int i = 0; i < DESIGNS; i++) {
        int attention = designs[i].attention;
        report->designs[i] = (attention_design){
            .name = designs[i].name,
            .kv_heads = attention == LS_HYBRID_ATTENTION ? own_kv_heads : LS_MAX(attention, 0),
            .is_own = strcmp(designs[i].name, design_name(summary)) == 0,
            .sequence_bytes =
                ls_planner_sequence_bytes(asked->planner, type, attention, asked->context),
            .state_bytes =
                ls_planner_sequence_bytes(asked->planner, type, attention, /*tokens=*/0)};
    }
}

/* Fills in the best arrangement of the planned ranks, or if none fits, one with enough ranks. */
static bool recommend(plan_report *report, ls_error *error) {
    if (!compare_arrangements(report->asked, report->planned.ranks, &report->compared, error))
        return false;
    report->recommended = report->compared.items[report->compared.best];
    return report->recommended.fits ||
           find_smallest_arrangement(report->asked, &report->recommended, error);
}

static bool plan_rank_count(const plan_question *asked, int ranks, ls_error *error) {
    plan_report report = {.asked = asked};
    ls_deployment *deployment =
        arrange(asked, ranks, default_replicas(asked, ranks), &report.planned, error);
    if (!deployment)
        return false;
    ls_deployment_fits(deployment, &report.refusal);
    report.summary = *ls_deployment_summary(deployment);
    report.reserve_bytes = ls_deployment_reserve_bytes(deployment);
    compare_cache_variants(&report);
    compare_attention_designs(&report);
    bool ok = compare_weight_variants(&report, error) && recommend(&report, error);
    if (ok && asked->given->json)
        print_plan_json(&report);
    else if (ok)
        print_plan_table(&report);
    ls_deployment_destroy(deployment);
    return ok;
}

/* Recommends the fewest of the listed rank counts that hold the load, or else one that does. */
static bool compare_rank_counts(const plan_question *asked, ls_error *error) {
    const int_list *counts = &asked->given->rank_counts;
    arrangement *best = ls_alloc(counts->count, sizeof *best), recommended = {0};
    bool ok = true;
    for (int i = 0; ok && i < counts->count; i++) {
        arrangements compared;
        ok = compare_arrangements(asked, counts->values[i], &compared, error);
        if (ok)
            best[i] = compared.items[compared.best];
        if (best[i].fits && (!recommended.fits || best[i].ranks < recommended.ranks))
            recommended = best[i];
    }
    ok = ok && (recommended.fits || find_smallest_arrangement(asked, &recommended, error));
    if (ok)
        print_rank_counts(asked, best, &recommended);
    free(best);
    return ok;
}

static bool answer(const ls_planner *planner, const options *given, ls_error *error) {
    plan_question asked = {.given = given, .planner = planner, .gpu = find_gpu(given->gpu, error)};
    asked.device_bytes = free_device_bytes(given, asked.gpu);
    asked.context = given->context ? given->context : given->settings.max_context;
    if (asked.context == 0)
        asked.context = ls_planner_max_context(planner);
    ls_settings settings = replica_settings(&asked, 1);
    ls_deployment *alone = ls_deployment_create(planner, &settings, 1, asked.device_bytes, error);
    if (!alone)
        return false;
    asked.model = *ls_deployment_summary(alone);

    const int_list *counts = &given->rank_counts;
    bool ok = true;
    if (counts->count > 1 && !given->json)
        ok = compare_rank_counts(&asked, error);
    else
        for (int i = 0; ok && i < counts->count; i++)
            ok = plan_rank_count(&asked, counts->values[i], error);
    ls_deployment_destroy(alone);
    return ok;
}

bool run_plan(const options *given, ls_error *error) {
    ls_planner *planner = ls_planner_create(&given->settings, error);
    bool ok = planner && answer(planner, given, error);
    ls_planner_destroy(planner);
    return ok;
}
