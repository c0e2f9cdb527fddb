#include "engine/plan/settings.h"

#include "engine/draft/draft_model.h"
#include "engine/schedule/step.h"

enum { DEFAULT_MODEL_DRAFTS = 7, MAX_COUNT_SETTING = 1 << 24 };

int ls_most_drafts(const ls_settings *settings) {
    if (ls_draft_choice_of(settings) == LS_DRAFT_OFF)
        return 0;
    if (settings->draft_tokens)
        return settings->draft_tokens;
    return ls_wants_draft_model(settings) ? DEFAULT_MODEL_DRAFTS : LS_MAX_DECODE_ROWS - 1;
}

static bool check_draft_settings(const ls_settings *settings, ls_error *error) {
    if (settings->draft && !*settings->draft)
        return ls_fail(error, "--draft takes off, ngram, mtp, or a model's folder or hub name");
    if (settings->draft_weights != LS_WEIGHTS_AUTO && !ls_wants_draft_model(settings))
        return ls_fail(error, "--draft-weights needs --draft mtp or --draft MODEL");
    if (settings->draft_tokens < 0 || settings->draft_tokens >= LS_MAX_DECODE_ROWS)
        return ls_fail(error, "--draft-tokens is %d; it must be from 1 to %d",
                       settings->draft_tokens, LS_MAX_DECODE_ROWS - 1);
    if (!(settings->draft_acceptance >= 0 && settings->draft_acceptance <= 1))
        return ls_fail(error, "--draft-acceptance is %g; it must be from 0 to 1",
                       settings->draft_acceptance);
    if (settings->draft_acceptance > 0 && !settings->dummy_weights)
        return ls_fail(error, "--draft-acceptance needs --dummy-weights");
    if (ls_most_drafts(settings) == 0 && (settings->draft_tokens || settings->draft_acceptance > 0))
        return ls_fail(error, "--draft-tokens and --draft-acceptance need a drafter; give --draft");
    return true;
}

bool ls_check_setting_ranges(const ls_settings *settings, ls_error *error) {
    if ((unsigned)settings->device > LS_DEVICE_CUDA || (unsigned)settings->kv_layout > LS_STRIPE ||
        (unsigned)settings->kv_type > LS_CACHE_INT8 ||
        (unsigned)settings->weights > LS_WEIGHTS_INT4 ||
        (unsigned)settings->draft_weights > LS_WEIGHTS_INT4)
        return ls_fail(
            error,
            "weights, draft_weights, device, kv_layout or kv_type is not one of its enum's values");
    if (settings->determinism == LS_DETERMINISM_ON && settings->kv_layout == LS_STRIPE)
        return ls_fail(error,
                       "--deterministic cannot be used with --kv-layout stripe, which merges "
                       "attention across ranks; use --kv-layout replicate");
    const struct {
        const char *name;
        int value;
    } counts[] = {{"max_context", settings->max_context},
                  {"max_batch", settings->max_batch},
                  {"max_step_tokens", settings->max_step_tokens},
                  {"most_sequences", settings->most_sequences},
                  {"max_input_tokens", settings->max_input_tokens},
                  {"max_output_tokens", settings->max_output_tokens},
                  {"max_queue", settings->max_queue},
                  {"threads", settings->threads}};
    for (int i = 0; i < LS_COUNT(counts); i++)
        if (counts[i].value < 0 || counts[i].value > MAX_COUNT_SETTING)
            return ls_fail(error, "the setting %s is %d; it must be from 0 to %d", counts[i].name,
                           counts[i].value, MAX_COUNT_SETTING);
    return check_draft_settings(settings, error);
}

bool ls_check_settings(ls_config *config, const ls_settings *settings, int ranks, ls_error *error) {
    if (settings->position_limit > 0)
        config->max_positions = LS_MIN(settings->position_limit, LS_MAX_POSITIONS);
    if (ranks > config->query_heads)
        return ls_fail(error,
                       "%d ranks are more than the model's %d query heads; start at most %d ranks",
                       ranks, config->query_heads, config->query_heads);
    if (settings->max_context > config->max_positions)
        return ls_fail(error, "--max-context %d is more than the model's %d positions; lower it",
                       settings->max_context, config->max_positions);
    return true;
}
