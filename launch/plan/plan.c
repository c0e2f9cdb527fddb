/* `plan`: the engine's own sizing, run for devices that need not exist. */
#include "launch/plan/plan.h"

#include <stdlib.h>

#include "base/host.h"
#include "engine/hub/hub.h"
#include "engine/plan/cost.h"
#include "launch/cli/output.h"
#include "launch/commands.h"
#include "launch/results/results.h"

enum { USUAL_KV_HEADS = 8 }; /* of a GQA model */

static variant count_room(const ls_plan_inputs *inputs, int context) {
    ls_plan plan = {0};
    ls_size_cache(inputs, &plan, &(ls_error){0});
    variant found = {ls_sequence_bytes(inputs->config, inputs->settings.kv_type, 0, context),
                     ls_plan_tokens(&plan, plan.room_pages),
                     ls_plan_sequences(&plan, plan.room_pages, context), 0};
    ls_plan_free(&plan);
    return found;
}

static variant try_variant(ls_plan_inputs inputs, const plan_report *report) {
    variant found = count_room(&inputs, report->context);
    /* More ranks do not always hold more, so each count is tried unless it plainly cannot do. */
    const ls_config *config = inputs.config;
    double load_bytes = (double)found.sequence_bytes * report->given->sequences;
    for (int ranks = 1; ranks <= config->query_heads && !found.fewest_ranks; ranks++) {
        int shares =
            inputs.settings.kv_layout == LS_STRIPE ? ranks : LS_MIN(ranks, config->kv_heads);
        double least_bytes = load_bytes / shares + (double)report->summary.parameters / ranks;
        inputs.ranks = ranks;
        if (least_bytes <= (double)inputs.available_bytes[0] &&
            count_room(&inputs, report->context).max_sequences >= report->given->sequences)
            found.fewest_ranks = ranks;
    }
    return found;
}

static void compare_designs(const ls_config *config, plan_report *report) {
    ls_cache_type type = report->given->settings.kv_type;
    int groups = config->kv_heads;
    if (groups == 1 || groups == config->query_heads)
        for (groups = LS_MAX(LS_MIN(USUAL_KV_HEADS, config->query_heads / 2), 1);
             config->query_heads % groups != 0;)
            groups--;
    const design designs[DESIGNS] = {
        {"MHA", config->query_heads, 0}, {"GQA", groups, 0}, {"MQA", 1, 0}, {"MLA", 0, 0}};
    for (int i = 0; i < DESIGNS; i++) {
        report->designs[i] = designs[i];
        report->designs[i].sequence_bytes = ls_sequence_bytes(
            config, type, designs[i].kv_heads ? designs[i].kv_heads : LS_AS_LATENT,
            report->context);
    }
}

static json_t *count_or_null(int count) {
    return count > 0 ? json_integer(count) : json_null();
}

static json_t *variant_json(const variant *found, ls_layout layout, ls_cache_type type) {
    return json_pack(
        "{s:s, s:s, s:I, s:I, s:I, s:o}", "kv_layout", layout_names[layout], "kv_dtype",
        cache_type_names[type], "kv_bytes_per_sequence", (json_int_t)found->sequence_bytes,
        "max_tokens", (json_int_t)found->cache_tokens, "max_sequences",
        (json_int_t)found->max_sequences, "fewest_ranks", count_or_null(found->fewest_ranks));
}

static json_t *rank_json(const ls_rank_summary *rank, int index) {
    return json_pack("{s:i, s:i, s:i, s:i, s:i, s:i, s:I, s:I, s:I, s:I, s:f}", "rank", index,
                     "first_query_head", rank->first_query_head, "query_heads", rank->query_heads,
                     "first_kv_head", rank->first_kv_head, "kv_heads", rank->kv_heads, "copies",
                     rank->copies, "weight_bytes", (json_int_t)rank->weight_bytes, "cache_bytes",
                     (json_int_t)rank->cache_bytes, "scratch_bytes",
                     (json_int_t)rank->scratch_bytes, "offload_bytes",
                     (json_int_t)rank->offload_bytes, "kv_bytes_per_token", rank->token_bytes);
}

static json_t *estimate_json(const estimate *step, int sequences) {
    json_t *object =
        json_pack("{s:f, s:f, s:i, s:[]}", "step_s", step->step_s, "decode_tokens_per_s",
                  sequences / step->step_s, "rows", step->rows, "checks");
    json_object_set_new(object, "devices", json_string(step->devices));
    for (int phase = 0; phase < LS_PHASES; phase++)
        json_object_set_new(object, phase_keys[phase], json_real(step->phase_s[phase]));
    for (const estimate_check *check = step->checks; check < step->checks + step->check_count;
         check++)
        json_array_append_new(json_object_get(object, "checks"),
                              json_pack("{s:i, s:i, s:f, s:f}", "ranks", check->ranks, "rows",
                                        check->rows, "median_error", check->median_error,
                                        "worst_error", check->worst_error));
    return object;
}

static void print_plan_json(const plan_report *report) {
    const options *given = report->given;
    json_t *ranks = json_array(), *variants = json_array(), *designs = json_array();
    for (int i = 0; i < report->summary.ranks; i++)
        json_array_append_new(ranks, rank_json(&report->summary.rank[i], i));
    for (ls_layout layout = 0; (int)layout < LAYOUTS; layout++)
        for (ls_cache_type type = 0; (int)type < CACHE_TYPES; type++)
            json_array_append_new(variants,
                                  variant_json(&report->variants[layout][type], layout, type));
    for (const design *other = report->designs; other < report->designs + DESIGNS; other++)
        json_array_append_new(designs,
                              json_pack("{s:s, s:o, s:I}", "design", other->name, "kv_heads",
                                        count_or_null(other->kv_heads), "kv_bytes_per_sequence",
                                        (json_int_t)other->sequence_bytes));
    json_t *plan = variant_json(report->chosen, given->settings.kv_layout, given->settings.kv_type);
    json_object_update_new(
        plan, json_pack("{s:i, s:i, s:b, s:s?, s:I, s:I, s:I, s:I, s:o, s:o, s:o}", "context",
                        report->context, "sequences", given->sequences, "fits",
                        report->chosen->max_sequences >= given->sequences, "refusal",
                        report->refusal.message[0] ? report->refusal.message : NULL, "parameters",
                        (json_int_t)report->summary.parameters, "device_bytes",
                        (json_int_t)given->device_bytes, "reserve_bytes",
                        (json_int_t)report->reserve_bytes, "cache_tokens",
                        (json_int_t)report->summary.cache_tokens, "ranks", ranks, "variants",
                        variants, "designs", designs));
    json_object_set_new(plan, "options", json_string(report->options));
    if (given->rates)
        json_object_set_new(plan, "estimate", estimate_json(&report->step, given->sequences));
    write_json_line(stdout, plan);
}

static void advise(const ls_plan *plan, plan_report *report) {
    int sequences = report->given->sequences;
    int64_t pages = sequences * ls_sequence_pages(&plan->limits.tables, 1, report->context);
    pages = LS_CEIL_DIV(pages, plan->limits.cp_size);
    size_t room = sizeof report->options;
    int used = snprintf(report->options, room, "--max-context %d --max-batch %d", report->context,
                        LS_MAX(sequences, plan->limits.slots));
    if (plan->pages < pages)
        snprintf(report->options + used, room - used, " --kv-memory %.0fKiB",
                 ceil((double)plan->page_bytes * (double)pages / 1024));
}

static bool report_plan(const options *given, ls_plan_inputs inputs, plan_report *report,
                        ls_error *error) {
    size_t *available_bytes = ls_alloc(inputs.config->query_heads, sizeof(size_t));
    for (int rank = 0; rank < inputs.config->query_heads; rank++)
        available_bytes[rank] = given->device_bytes;
    inputs.available_bytes = available_bytes;

    ls_plan plan = {0};
    if (ls_make_plan(&inputs, &plan, &report->refusal))
        report->refusal.message[0] = '\0';
    report->summary = ls_summarise_plan(&inputs, &plan);
    report->reserve_bytes = plan.reserve_bytes;
    step_task task = {ls_cost_of(&inputs, &plan, ls_busiest_rank(&plan, inputs.ranks),
                                 (ls_load){given->sequences, report->context, 0, false}),
                      inputs.config->layers, given->sequences};
    link_speed link = {1e-6 * given->link_microseconds, (double)given->link_bytes};
    bool ok = !given->rates || estimate_step(given->rates, link, task, &report->step, error);
    report->chosen = &report->variants[given->settings.kv_layout][given->settings.kv_type];
    for (int i = 0; i < LAYOUTS * CACHE_TYPES; i++) {
        inputs.settings.kv_layout = i / CACHE_TYPES;
        inputs.settings.kv_type = i % CACHE_TYPES;
        report->variants[i / CACHE_TYPES][i % CACHE_TYPES] = try_variant(inputs, report);
    }
    compare_designs(inputs.config, report);
    advise(&plan, report);
    if (ok)
        (given->json ? print_plan_json : print_plan_table)(report);
    ls_plan_free(&plan);
    free(available_bytes);
    return ok;
}

bool run_plan(const options *given, ls_error *error) {
    ls_location location = {0};
    ls_config config = {0};
    ls_plan_inputs inputs = {&config,         NULL,
                             given->settings, given->settings.device != LS_DEVICE_CPU,
                             given->ranks,    NULL};
    ls_settings *settings = &inputs.settings;
    bool ok = ls_hub_locate(settings->model, LS_HUB_CONFIG, false, settings->progress, &location,
                            error) &&
              ls_config_load(location.folder, settings->reshaping, &config, error);
    plan_report report = {.given = given, .model_context = config.model_positions};
    report.context = given->context          ? given->context
                     : settings->max_context ? settings->max_context
                                             : config.max_positions;
    settings->position_limit = settings->max_context =
        LS_MAX(report.context, settings->max_context);
    if (!settings->max_batch && given->sequences > ls_default_batch(inputs.on_gpu))
        settings->max_batch = given->sequences;
    ok = ok && ls_check_settings(&config, settings, given->ranks, error) &&
         report_plan(given, inputs, &report, error);
    ls_config_free(&config);
    return ok;
}
