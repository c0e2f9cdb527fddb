#include "launch/eval/arguments.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/host.h"
#include "base/numbers.h"
#include "launch/eval/rules.h"
#include "launch/results/results.h"

enum { MAX_DOCUMENTS = 1000 };

/* Those in which sides may differ. */
static const char *const side_options[] = {"kv-dtype", "kv-layout", "kv-memory", "kv-offload",
                                           "device"};

static const char *option_named(const char *assignment) {
    size_t length = strcspn(assignment, "=");
    for (int i = 0; assignment[length] && i < LS_COUNT(side_options); i++)
        if (strlen(side_options[i]) == length && memcmp(assignment, side_options[i], length) == 0)
            return side_options[i];
    return NULL;
}

/* Settings are taken from the end, since a folder's name may have commas too. */
bool side_settings(const options *given, int side, ls_settings *settings, ls_error *error) {
    options changed = *given;
    char *model = ls_format("%s", side > 0 ? given->eval.versus.values[side - 1] : "");
    bool ok = true;
    while (ok && *model) {
        char *comma = strrchr(model, ','), *last = comma ? comma + 1 : model;
        const char *name = option_named(last);
        if (!name)
            break;
        ok = set_option(&changed, name, strchr(last, '=') + 1, error);
        *(comma ? comma : model) = '\0';
    }
    *settings = changed.settings;
    settings->model = ls_format("%s", *model ? model : given->settings.model);
    free(model);
    return ok;
}

static bool check_sides(const options *parsed, ls_error *error) {
    for (int i = 0; i < parsed->eval.versus.count; i++) {
        const char *versus = parsed->eval.versus.values[i];
        ls_settings settings;
        bool ok = side_settings(parsed, i + 1, &settings, error);
        /* No hub name has this sign, and none starts like an option. */
        bool misspelled = !*versus || *versus == '-' || strchr(settings.model, '=');
        if (ok && misspelled && access(settings.model, F_OK) != 0)
            ok = ls_fail(error, "expected a model, settings such as kv-dtype=int8, or both");
        free((char *)settings.model);
        if (!ok)
            return ls_fail(error, "--versus %s: %s", versus, error->message);
    }
    return true;
}

static bool check_sizes(const eval_options *given, ls_error *error) {
    int most_samples = given->task == RETRIEVAL ? MAX_DOCUMENTS : RULE_SAMPLES;
    if (given->samples > most_samples)
        return ls_fail(error, "--samples is at most %d for %s", most_samples, given->task_name);
    if (given->depths > MAX_DEPTHS)
        return ls_fail(error, "--depths is at most %d", MAX_DEPTHS);
    for (int i = 0; i < given->contexts.count; i++)
        for (int earlier = 0; earlier < i; earlier++)
            if (given->contexts.values[earlier] == given->contexts.values[i])
                return ls_fail(error, "--context has %d twice", given->contexts.values[i]);
    return true;
}

bool check_eval(options *parsed, ls_error *error) {
    eval_options *given = &parsed->eval;
    given->task = eval_task_named(given->task_name);
    if (given->task == EVAL_TASKS)
        return ls_fail(error, "eval needs a TASK before its MODEL: perplexity, retrieval or "
                              "instructions");
    bool scores = given->task == PERPLEXITY, retrieves = given->task == RETRIEVAL;
    const struct {
        const char *name;
        bool is_given, applies;
    } uses[] = {{"text", given->text, scores},
                {"max-text", given->max_text_bytes, scores},
                {"stride", given->stride, scores},
                {"repeat-bos", given->repeat_bos, scores},
                {"context", given->contexts.count, scores || retrieves},
                {"depths", given->depths, retrieves},
                {"samples", given->samples, !scores},
                {"seed", json_object_get(parsed->defaults, "seed"), !scores},
                {"no-chat", given->no_chat, !scores},
                {"answers", given->answers, !scores}};
    for (int i = 0; i < LS_COUNT(uses); i++)
        if (uses[i].is_given && !uses[i].applies)
            return ls_fail(error, "--%s does not apply to eval %s", uses[i].name, given->task_name);
    if (scores && (!given->text || given->contexts.count > 1))
        return ls_fail(error, "eval perplexity needs --text FILE, and takes one --context");
    if (given->answers && !parsed->json)
        return ls_fail(error, "--answers goes with --json");
    return check_sizes(given, error) && (!parsed->settings.model || check_sides(parsed, error));
}
