#include "launch/cli/vllm.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/fields.h"
#include "base/numbers.h"

enum { MAX_WANTED_RANKS = 1 << 16 };

#define ANY "*"
#define RULE(name_, values_, ...)                                                                  \
    { .name = (name_), .values = (values_), .effect = __VA_ARGS__ }
#define SAME_AS(option, value) MEANS, .text = (option), .our_value = (value)
#define INSTEAD(advice) REFUSED, .text = (advice)

#define EDIT_THE_CONFIG INSTEAD("put that in the config.json of a copy of the model's folder")
#define USE_A_PROXY INSTEAD("put a reverse proxy in front of the server")
#define MERGE_THE_ADAPTER INSTEAD("merge the adapter into the weights first")
#define USE_A_LAUNCHER INSTEAD("start the ranks of several nodes with mpirun --hostfile or srun")
#define SET_THE_SAMPLING INSTEAD("set defaults with --temperature, --top-p, --top-k and the like")

/* An option's first rule that has the value applies, and its last rule takes any value. */
static const vllm_rule rules[] = {
    RULE("max-model-len", "auto|-1", ALWAYS_SO),
    RULE("max-model-len", ANY, SAME_AS("max-context", NULL)),
    RULE("kv-cache-dtype", "auto|bfloat16", SAME_AS("kv-dtype", "bf16")),
    RULE("kv-cache-dtype", "fp8|fp8_e4m3", SAME_AS("kv-dtype", "fp8")),
    RULE("kv-cache-dtype", ANY, INSTEAD("use --kv-dtype bf16, fp8 (which is e4m3) or int8")),
    RULE("kv-cache-memory-bytes", ANY, SAME_AS("kv-memory", NULL)),
    RULE("dtype", "auto|bfloat16", ALWAYS_SO),
    RULE("dtype", "half|float16", IGNORED),
    RULE("dtype", ANY, INSTEAD("use --dtype auto, or --weights bf16, fp8 or int4")),
    RULE("quantization", "fp8", SAME_AS("weights", "fp8")),
    RULE("quantization",
         "awq|awq_marlin|gptq|gptq_marlin|compressed-tensors|modelopt|mxfp4|moe_wna16", ALWAYS_SO),
    RULE("quantization", ANY, INSTEAD("--weights fp8 or int4 quantises a model while it loads")),
    RULE("no-enable-prefix-caching", NULL, SAME_AS("no-prefix-cache", NULL)),
    RULE("disable-custom-all-reduce", NULL, SAME_AS("all-reduce", "nccl")),
    RULE("disable-uvicorn-access-log", NULL, SAME_AS("no-request-log", NULL)),
    RULE("revision", ANY, REVISION),
    RULE("speculative-config", ANY, SPECULATION),

    RULE("enable-prefix-caching", NULL, ALWAYS_SO),
    RULE("enable-chunked-prefill", NULL, ALWAYS_SO),
    RULE("async-scheduling", NULL, ALWAYS_SO),
    RULE("enable-auto-tool-choice", NULL, ALWAYS_SO),
    RULE("tool-call-parser", ANY, ALWAYS_SO),
    RULE("enable-reasoning", NULL, ALWAYS_SO),
    RULE("reasoning-parser", ANY, ALWAYS_SO),
    RULE("enable-prompt-tokens-details", NULL, ALWAYS_SO),
    RULE("enable-request-id-headers", NULL, ALWAYS_SO),
    RULE("disable-log-requests", NULL, ALWAYS_SO), /* vLLM would log their prompts */
    RULE("no-enable-log-requests", NULL, ALWAYS_SO),
    RULE("disable-log-stats", NULL, ALWAYS_SO),
    RULE("language-model-only", NULL, ALWAYS_SO),

    RULE("trust-remote-code", NULL, IGNORED),
    RULE("enforce-eager", NULL, IGNORED),
    RULE("enable-expert-parallel", NULL, IGNORED),
    RULE("compilation-config", ANY, IGNORED),
    RULE("max-seq-len-to-capture", ANY, IGNORED),
    RULE("attention-backend", ANY, IGNORED),
    RULE("moe-backend", ANY, IGNORED),
    RULE("guided-decoding-backend", ANY, IGNORED),
    RULE("block-size", ANY, IGNORED),
    RULE("swap-space", ANY, IGNORED),
    RULE("seed", ANY, IGNORED),
    RULE("tokenizer-mode", ANY, IGNORED),
    RULE("config-format", ANY, IGNORED),
    RULE("chat-template-content-format", ANY, IGNORED),
    RULE("limit-mm-per-prompt", ANY, IGNORED),
    RULE("uvicorn-log-level", ANY, IGNORED),

    RULE("load-format", "auto|safetensors", ALWAYS_SO),
    RULE("load-format", "dummy", INSTEAD("use lockstep bench --dummy-weights")),
    RULE("load-format", "mistral|fastsafetensors|runai_streamer", IGNORED),
    RULE("load-format", ANY, INSTEAD("convert the model to Hugging Face's safetensors")),
    RULE("pipeline-parallel-size", "1", ALWAYS_SO),
    RULE("pipeline-parallel-size", ANY,
         INSTEAD("use --tensor-parallel-size, which need not divide the number of heads")),
    RULE("decode-context-parallel-size", "1", ALWAYS_SO),
    RULE("decode-context-parallel-size", ANY, INSTEAD("use --kv-layout stripe")),
    RULE("distributed-executor-backend", "mp|uni", ALWAYS_SO),
    RULE("distributed-executor-backend", ANY, USE_A_LAUNCHER),
    RULE("cpu-offload-gb", "0", ALWAYS_SO),
    RULE("cpu-offload-gb", ANY, INSTEAD("make the model fit with --weights fp8 or int4")),
    RULE("generation-config", "auto", ALWAYS_SO),
    RULE("generation-config", ANY, SET_THE_SAMPLING),
    RULE("task", "auto|generate", ALWAYS_SO),
    RULE("task", ANY, INSTEAD("the server only generates text")),
    RULE("runner", "auto|generate", ALWAYS_SO),
    RULE("runner", ANY, INSTEAD("the server only generates text")),

    RULE("override-generation-config", ANY, SET_THE_SAMPLING),
    RULE("default-chat-template-kwargs", ANY,
         INSTEAD("send chat_template_kwargs with each request, or use --chat-template")),
    RULE("no-enable-chunked-prefill", NULL, INSTEAD("set --max-step-tokens to the longest prompt")),
    RULE("kv-offloading-size", ANY, INSTEAD("use --kv-offload, which is a size for each rank")),
    RULE("allowed-origins", ANY, INSTEAD("give --cors-origin for each site")),
    RULE("download-dir", ANY, INSTEAD("set HF_HUB_CACHE")),
    RULE("hf-token", ANY, INSTEAD("set HF_TOKEN")),
    RULE("config", ANY, INSTEAD("put the file's options on the command line")),
    RULE("tokenizer", ANY, INSTEAD("put its files in a copy of the model's folder")),
    RULE("rope-scaling", ANY, EDIT_THE_CONFIG),
    RULE("hf-overrides", ANY, EDIT_THE_CONFIG),
    RULE("enable-lora", NULL, MERGE_THE_ADAPTER),
    RULE("lora-modules", ANY, MERGE_THE_ADAPTER),
    RULE("ssl-keyfile", ANY, USE_A_PROXY),
    RULE("ssl-certfile", ANY, USE_A_PROXY),
    RULE("root-path", ANY, USE_A_PROXY),
    RULE("nnodes", ANY, USE_A_LAUNCHER),
    RULE("data-parallel-size-local", ANY, USE_A_LAUNCHER),
    RULE("data-parallel-address", ANY, USE_A_LAUNCHER),
};

const vllm_rule *find_vllm_rule(const char *name) {
    ls_span before_key = {name, strcspn(name, ".")};
    for (int i = 0; i < LS_COUNT(rules); i++)
        if (ls_spans_equal(before_key, ls_span_of(rules[i].name)))
            return &rules[i];
    return NULL;
}

static bool has_value(const vllm_rule *rule, const char *value) {
    if (!rule->values)
        return true;
    char *pattern = ls_format("@(%s)", rule->values);
    bool matches = fnmatch(pattern, value, FNM_EXTMATCH) == 0;
    free(pattern);
    return matches;
}

static void note_ignored(vllm_options *vllm, const char *name) {
    char *earlier = vllm->ignored;
    vllm->ignored = earlier ? ls_format("%s, --%s", earlier, name) : ls_format("--%s", name);
    free(earlier);
}

/* Adds the whole of --speculative-config to the keys so far, or with `key` only that one. */
static bool add_speculative_config(const char *key, const char *value, vllm_options *vllm,
                                   ls_error *error) {
    json_t *given = json_loads(value, key ? JSON_DECODE_ANY : 0, NULL);
    if (key)
        given = json_pack("{s:o}", key, given ? given : json_string(value));
    if (!vllm->speculative_config)
        vllm->speculative_config = json_object();
    bool ok = json_object_update(vllm->speculative_config, given) == 0;
    json_decref(given);
    return ok || ls_fail(error, "--speculative-config takes a JSON object; or use --draft");
}

bool apply_vllm_option(const char *name, const char *value, options *parsed, ls_error *error) {
    const vllm_rule *first = find_vllm_rule(name), *rule = first;
    while (!has_value(rule, value))
        rule++;
    const char *dot = strchr(name, '.');
    switch (rule->effect) {
    case IGNORED:
        note_ignored(&parsed->vllm, rule->name);
        return true;
    case MEANS:
        return set_option(parsed, rule->text, rule->our_value ? rule->our_value : value, error) ||
               ls_fail(error, "--%s: %s", rule->name, error->message);
    case REFUSED: /* the value is left out, since it may be a secret */
        return ls_fail(error, "%s--%s is not supported; %s", rule == first ? "" : "this value of ",
                       rule->name, rule->text);
    case REVISION:
        parsed->vllm.revision = value;
        return true;
    case SPECULATION:
        return add_speculative_config(dot ? dot + 1 : NULL, value, &parsed->vllm, error);
    default: /* ALWAYS_SO */
        return true;
    }
}

/* Returns the value of --draft for a `method` and a `model` of --speculative-config, or NULL. */
static const char *drafter_of(const char *method, const char *model) {
    if (fnmatch("?(*_)mtp", method, FNM_EXTMATCH) == 0)
        return "mtp";
    if (strcmp(method, "ngram") == 0)
        return "ngram";
    return fnmatch("?(eagle3|draft_model)", method, FNM_EXTMATCH) == 0 ? model : NULL;
}

/* Turns --speculative-config into --draft and --draft-tokens. Its other keys only tune the speed.
 */
static bool apply_speculative_config(options *parsed, ls_error *error) {
    ls_fields fields = {.object = parsed->vllm.speculative_config, .error = error};
    const char *method = ls_field_text(&fields, "method", "");
    const char *drafter = drafter_of(method, ls_field_text(&fields, "model", NULL));
    int tokens = ls_field_int(&fields, "num_speculative_tokens", 0, 1, INT32_MAX);
    if (fields.failed)
        return ls_fail(error, "--speculative-config: %s", error->message);
    parsed->settings.draft = drafter;
    parsed->settings.draft_tokens = tokens;
    return drafter ||
           ls_fail(error, "--speculative-config needs the method ngram or mtp, or a model "
                          "with the method draft_model or eagle3; see --draft");
}

bool finish_vllm_options(options *parsed, ls_error *error) {
    vllm_options *vllm = &parsed->vllm;
    ls_settings *settings = &parsed->settings;
    /* As in vLLM, a folder has no revisions, and the API's name for a model leaves its revision
     * out. */
    if (vllm->revision && settings->model && access(settings->model, F_OK) != 0) {
        if (parsed->served_names.count == 0)
            parsed->served_names = (text_list){{settings->model}, 1};
        vllm->model_at_revision = ls_format("%s@%s", settings->model, vllm->revision);
        settings->model = vllm->model_at_revision;
    }
    if (vllm->data_parallel_size && settings->replicas &&
        settings->replicas != vllm->data_parallel_size)
        return ls_fail(error, "--data-parallel-size and --replicas differ; give only one of them");
    settings->replicas = LS_MAX(settings->replicas, vllm->data_parallel_size);
    if ((int64_t)LS_MAX(vllm->tensor_parallel_size, 1) * LS_MAX(settings->replicas, 1) >
            MAX_WANTED_RANKS &&
        (vllm->tensor_parallel_size || vllm->data_parallel_size))
        return ls_fail(error, "--tensor-parallel-size times --data-parallel-size is at most %d",
                       MAX_WANTED_RANKS);
    return !vllm->speculative_config || apply_speculative_config(parsed, error);
}

void free_vllm_options(vllm_options *vllm) {
    json_decref(vllm->speculative_config);
    free(vllm->model_at_revision);
    free(vllm->ignored);
}

int count_wanted_ranks(const options *given) {
    const vllm_options *vllm = &given->vllm;
    if (given->wants_help || !(vllm->tensor_parallel_size || vllm->data_parallel_size))
        return 0;
    return LS_MAX(vllm->tensor_parallel_size, 1) * LS_MAX(given->settings.replicas, 1);
}

bool check_rank_count(const options *given, int ranks, ls_error *error) {
    int size = given->vllm.tensor_parallel_size, wanted = count_wanted_ranks(given);
    return size == 0 || wanted == 0 || wanted == ranks ||
           ls_fail(error,
                   "--tensor-parallel-size %d%s needs %d rank%s, but the launcher has started %d; "
                   "change either number, or leave out the launcher",
                   size, wanted > size ? " for each replica" : "", wanted, wanted == 1 ? "" : "s",
                   ranks);
}
