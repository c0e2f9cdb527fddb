/* Prints a plan as one line of JSON, for `plan --json`. docs/plan.md describes the keys.
 *
 * A variant is one choice of KV layout and KV cache type. A design is a kind of attention that the
 * model might have had: MHA, GQA, MQA, MLA or the hybrid. */
#include <math.h>
#include <stdlib.h>

#include "launch/cli/output.h"
#include "launch/plan/advice.h"
#include "launch/plan/plan.h"
#include "launch/results/results.h"

static json_t *count_or_null(int count) {
    return count > 0 ? json_integer(count) : json_null();
}

static json_t *variant_json(const cache_variant *variant, ls_layout layout, ls_cache_type type) {
    json_t *object = json_pack("{s:s, s:s}", "kv_layout", layout_names[layout], "kv_dtype",
                               cache_type_names[type]);
    set_integer(object, "kv_bytes_per_sequence", (int64_t)variant->sequence_bytes);
    set_integer(object, "max_tokens", variant->capacity.tokens);
    set_integer(object, "max_sequences", variant->capacity.sequences);
    json_object_set_new(object, "fewest_ranks", count_or_null(variant->fewest_ranks));
    return object;
}

static json_t *weight_variant_json(const weight_variant *variant, ls_weight_type type) {
    json_t *object =
        json_pack("{s:s, s:s}", "option", weight_type_names[type], "weights", variant->format);
    set_integer(object, "weight_bytes", (int64_t)variant->weight_bytes);
    set_integer(object, "max_sequences", variant->sequences);
    json_object_set_new(object, "fewest_ranks", count_or_null(variant->fewest_ranks));
    return object;
}

static json_t *rank_json(const ls_rank_summary *rank, int index) {
    json_t *object = json_object();
    set_integer(object, "rank", index);
    set_integer(object, "first_query_head", rank->first_query_head);
    set_integer(object, "query_heads", rank->query_heads);
    set_integer(object, "first_kv_head", rank->first_kv_head);
    set_integer(object, "kv_heads", rank->kv_heads);
    set_integer(object, "copies", rank->copies);
    set_integer(object, "weight_bytes", (int64_t)rank->weight_bytes);
    set_integer(object, "drafter_weight_bytes", (int64_t)rank->drafter_weight_bytes);
    set_integer(object, "cache_bytes", (int64_t)rank->cache_bytes);
    set_integer(object, "scratch_bytes", (int64_t)rank->scratch_bytes);
    set_integer(object, "offload_bytes", (int64_t)rank->offload_bytes);
    json_object_set_new(object, "kv_bytes_per_token", json_real(rank->token_bytes));
    set_integer(object, "state_bytes_per_sequence", (int64_t)rank->state_bytes);
    return object;
}

static json_t *design_json(const attention_design *design) {
    json_t *object = json_pack("{s:s}", "design", design->name);
    json_object_set_new(object, "kv_heads", count_or_null(design->kv_heads));
    set_integer(object, "kv_bytes_per_sequence", (int64_t)design->sequence_bytes);
    set_integer(object, "state_bytes_per_sequence", (int64_t)design->state_bytes);
    return object;
}

/* Adds what --rates was based on. Its "checks" are the errors of cross-validation, for each
 * measured rank count. */
static void add_measurements(json_t *estimate, const step_estimate *step) {
    json_t *checks = json_array();
    for (const estimate_check *check = step->checks; check < step->checks + step->check_count;
         check++)
        json_array_append_new(checks,
                              json_pack("{s:i, s:i, s:f, s:f}", "ranks", check->ranks, "rows",
                                        check->rows, "median_error", check->median_error,
                                        "worst_error", check->worst_error));
    set_integer(estimate, "rows", step->rows);
    json_object_set_new(estimate, "checks", checks);
    json_object_set_new(estimate, "devices", json_string(step->devices));
}

/* Adds the key "estimate" to `object`, unless there is nothing to estimate from. */
static void add_estimate(json_t *object, const plan_question *asked, const speed_estimate *speed) {
    if (isnan(speed->step.step_s))
        return;
    double sequences = asked->given->sequences;
    json_t *estimate = json_object();
    set_number(estimate, "step_s", speed->step.step_s);
    set_number(estimate, "decode_tokens_per_s", sequences / speed->step.step_s);
    for (int phase = 0; phase < LS_PHASES; phase++)
        set_number(estimate, phase_keys[phase], speed->step.phase_s[phase]);
    set_number(estimate, "first_token_s", speed->first_token_s);
    set_number(estimate, "prefill_s", speed->prefill_s);
    set_number(estimate, "prefill_collectives_s", speed->prefill_collectives_s);
    set_number(estimate, "prefill_tokens_per_s", sequences * asked->context / speed->prefill_s);
    set_number(estimate, "load_s", speed->load_s);
    if (asked->given->rates)
        add_measurements(estimate, &speed->step);
    json_object_set_new(object, "estimate", estimate);
}

static json_t *arrangement_json(const plan_question *asked, const arrangement *way) {
    json_t *object =
        json_pack("{s:i, s:i, s:s, s:b}", "ranks", way->ranks, "replicas", way->replicas,
                  "kv_layout", layout_names[way->layout], "fits", way->fits);
    set_integer(object, "max_sequences", way->sequences);
    char *line = serve_command(asked, way);
    json_object_set_new(object, "command", json_null());
    if (line)
        set_string(object, "command", line);
    free(line);
    add_estimate(object, asked, &way->speed);
    return object;
}

static void add_advice(json_t *plan, const plan_report *report) {
    json_t *compared = json_array();
    for (int i = 0; i < report->compared.count; i++)
        json_array_append_new(compared,
                              arrangement_json(report->asked, &report->compared.items[i]));
    json_object_set_new(plan, "arrangements", compared);
    const arrangement *best = &report->recommended;
    json_object_set_new(plan, "recommended",
                        best->fits ? arrangement_json(report->asked, best) : json_null());
}

void print_plan_json(const plan_report *report) {
    const plan_question *asked = report->asked;
    const options *given = asked->given;
    json_t *ranks = json_array(), *variants = json_array(), *designs = json_array();
    for (int i = 0; i < report->summary.ranks; i++)
        json_array_append_new(ranks, rank_json(&report->summary.rank[i], i));
    for (int layout = LS_REPLICATE; layout < LAYOUTS; layout++)
        for (int type = 0; type < CACHE_TYPES; type++)
            json_array_append_new(variants,
                                  variant_json(&report->variants[layout][type], layout, type));
    json_t *weight_variants = json_array();
    for (int type = 0; type < WEIGHT_TYPES; type++)
        json_array_append_new(weight_variants,
                              weight_variant_json(&report->weight_variants[type], type));
    for (int i = 0; i < DESIGNS; i++)
        json_array_append_new(designs, design_json(&report->designs[i]));

    const char *refusal = report->refusal.message;
    json_t *plan = variant_json(report->chosen, report->summary.kv_layout, given->settings.kv_type);
    /* This overrides the variant's own, since the automatic layout may be the other one there. */
    json_object_set_new(
        plan, "fewest_ranks",
        count_or_null(report->weight_variants[given->settings.weights].fewest_ranks));
    set_integer(plan, "context", asked->context);
    set_integer(plan, "sequences", given->sequences);
    json_object_set_new(plan, "fits", json_boolean(report->planned.fits));
    json_object_set_new(plan, "refusal", refusal[0] ? json_string(refusal) : json_null());
    set_integer(plan, "parameters", report->summary.parameters);
    set_string(plan, "weights", report->summary.weight_format);
    set_string(plan, "drafter", report->summary.drafter);
    json_object_set_new(plan, "gpu", given->gpu ? json_string(asked->gpu->name) : json_null());
    set_integer(plan, "replicas", report->planned.replicas);
    set_integer(plan, "device_bytes", (int64_t)asked->device_bytes);
    set_integer(plan, "reserve_bytes", (int64_t)report->reserve_bytes);
    set_integer(plan, "cache_tokens", report->summary.cache_tokens);
    json_object_set_new(plan, "ranks", ranks);
    json_object_set_new(plan, "variants", variants);
    json_object_set_new(plan, "weight_variants", weight_variants);
    json_object_set_new(plan, "designs", designs);
    json_object_set_new(plan, "options", json_string(report->planned.options));
    add_estimate(plan, asked, &report->planned.speed);
    add_advice(plan, report);
    write_json_line(stdout, plan);
}
