/* Reads config.json and generation_config.json into an ls_config.
 *
 * `fields` is the JSON object that is being read. It keeps the first error, and reading goes on
 * after one; the numbers after a key are its default, if it is optional, and its limits. `traits`
 * are the model family's LS_ flags (family.h). */
#include "engine/config/config.h"

#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>

#include "base/host.h"
#include "engine/config/draft_head.h"
#include "engine/config/generation.h"
#include "engine/config/layers.h"
#include "engine/config/other_formats.h"
#include "engine/config/reshaping.h"

static const char *string_or(const json_t *object, const char *key, const char *fallback) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : fallback;
}

/* Refuses models that have a supported model_type but compute something else. */
static void refuse_variants(ls_fields *fields, const ls_family *family) {
    /* Early Llama checkpoints spell the class LLaMAForCausalLM. */
    const char *class = json_string_value(json_array_get(ls_field(fields, "architectures"), 0));
    if (class && strcasecmp(class, family->architecture) != 0)
        ls_fields_fail(fields, "the architecture \"%s\" is not supported; %s is", class,
                       family->architecture);
    static const char *const unsupported_flags[] = {"add_cross_attention",
                                                    "use_bidirectional_attention"};
    /* A flag is on if it is true or, as Gemma 4 writes it, "all". */
    for (int i = 0; i < LS_COUNT(unsupported_flags); i++)
        if (json_is_true(ls_field(fields, unsupported_flags[i])) ||
            strcmp(string_or(fields->object, unsupported_flags[i], ""), "all") == 0)
            ls_fields_fail(fields, "the setting \"%s\" is not supported", unsupported_flags[i]);
    if (!ls_field_flag(fields, "is_causal", true))
        ls_fields_fail(fields, "the setting \"is_causal\": false is not supported, as it makes "
                               "attention bidirectional");
    if (ls_field(fields, "index_topk"))
        ls_fields_fail(fields, "the setting \"index_topk\" is not supported, as it needs sparse "
                               "attention with an indexer");
    if (family->traits & LS_USES_MLA && ls_field_flag(fields, "attention_bias", false))
        ls_fields_fail(fields, "with MLA, the setting \"attention_bias\" is not supported");
}

static ls_activation read_activation(ls_fields *fields, ls_family_traits traits) {
    static const struct {
        const char *name;
        ls_activation activation;
    } known[] = {{"silu", LS_SILU},           {"swish", LS_SILU},
                 {"gelu", LS_GELU},           {"gelu_new", LS_GELU_TANH},
                 {"gelu_fast", LS_GELU_TANH}, {"gelu_pytorch_tanh", LS_GELU_TANH}};
    const char *name =
        ls_field_text(fields, traits & LS_GEMMA_SCALES ? "hidden_activation" : "hidden_act",
                      traits & LS_GEMMA_SCALES ? "gelu_pytorch_tanh" : "silu");
    for (int i = 0; i < LS_COUNT(known); i++)
        if (strcmp(name, known[i].name) == 0)
            return known[i].activation;
    ls_fields_fail(
        fields,
        "the activation \"%s\" is not supported; silu, gelu and gelu's tanh approximations are",
        name);
    return LS_SILU;
}

/* Reads the model's main sizes. With MLA or multi-query attention, the cache has a single KV head
 * whatever the config says. */
static void read_shape(ls_fields *fields, ls_family_traits traits, ls_config *config) {
    config->layers = ls_field_size(fields, "num_hidden_layers", LS_MAX_LAYERS);
    config->hidden = ls_field_size(fields, "hidden_size", 1 << 17);
    config->vocabulary = ls_field_size(fields, "vocab_size", 1 << 22);
    int heads = ls_field_size(fields, "num_attention_heads", 1024);
    config->query_heads = heads;
    config->kv_heads = ls_field_int(fields, "num_key_value_heads", heads, 1, heads);
    if (traits & LS_READS_MULTI_QUERY)
        config->qkv_interleaved_by_head = !ls_field_flag(fields, "multi_query", true);
    bool is_multi_query = traits & LS_READS_MULTI_QUERY && !config->qkv_interleaved_by_head;
    if (traits & LS_USES_MLA || is_multi_query)
        config->kv_heads = 1;
    config->window_kv_heads = config->kv_heads;
    if (traits & LS_NEOX_STYLE) /* only --kv-heads gives it fewer KV heads */
        config->qkv_interleaved_by_head = config->kv_heads == heads;
    config->max_positions = ls_field_int(fields, "max_position_embeddings", 32768, 2, INT_MAX);
    if (heads % config->kv_heads != 0)
        ls_fields_fail(fields, "num_key_value_heads (%d) does not divide num_attention_heads (%d)",
                       config->kv_heads, heads);
}

/* Sets the features that follow from the family's traits and modules, and from the settings that it
 * reads. */
static void read_features(ls_fields *fields, ls_family_traits traits, ls_config *config) {
    config->norm_epsilon = (float)ls_field_number(fields, "rms_norm_eps", 1e-6, 0, 1);
    config->gain_offset = traits & LS_GAIN_PLUS_ONE ? 1 : 0;
    config->activation = read_activation(fields, traits);
    config->tied = ls_field_flag(fields, "tie_word_embeddings", false);
    config->layer_norm = traits & (LS_GPT2_STYLE | LS_NEOX_STYLE);
    config->parallel_residual =
        traits & LS_NEOX_STYLE && ls_field_flag(fields, "use_parallel_residual", true);
    config->transposed = traits & LS_TRANSPOSED;
    bool attention_bias =
        traits & LS_GPT2_STYLE ||
        (traits & LS_READS_ATTENTION_BIAS && ls_field_flag(fields, "attention_bias", false));
    config->qkv_bias = traits & LS_QKV_BIAS || attention_bias;
    config->output_bias = attention_bias && !(traits & LS_UNBIASED_OUTPUT);
    config->mlp_bias = traits & (LS_GPT2_STYLE | LS_NEOX_STYLE) ||
                       (traits & LS_READS_MLP_BIAS && ls_field_flag(fields, "mlp_bias", false));
    config->gated_mlp = config->names->gate;
    config->has_output_norms = config->names->mlp_output_norm;
    config->has_sinks = config->names->sinks;
    config->gated_attention =
        traits & LS_READS_ATTN_OUTPUT_GATE && ls_field_flag(fields, "attn_output_gate", true);
    config->qk_norm = traits & LS_QK_NORM || (traits & LS_READS_USE_QK_NORM &&
                                              ls_field_flag(fields, "use_qk_norm", false));
    config->qk_norm_across_heads = traits & LS_QK_NORM_ACROSS_HEADS;
    config->value_norm = config->has_layer_output_scales = traits & LS_GEMMA4_STYLE;
    config->interleaved =
        traits & LS_READS_ROPE_INTERLEAVE && ls_field_flag(fields, "rope_interleave", true);
    config->mtp_layers = ls_field_int(fields, "num_nextn_predict_layers", 0, 0, LS_MAX_LAYERS);
}

/* Reads the factors on the embedding, on each sublayer's output and on the logits, and Gemma's soft
 * caps. The factors are 1 except in Gemma, Granite and MiniCPM. */
static void read_scales(ls_fields *fields, ls_family_traits traits, ls_config *config) {
    config->embedding_scale = config->sublayer_scale = config->logit_scale = 1;
    if (traits & LS_GEMMA_SCALES) {
        config->embedding_scale = sqrtf((float)config->hidden);
        config->score_cap = (float)ls_field_number(fields, "attn_logit_softcapping", 0, 1e-3, 1e6);
        config->logit_cap = (float)ls_field_number(fields, "final_logit_softcapping", 0, 1e-3, 1e6);
    }
    if (traits & LS_GRANITE_SCALES) {
        config->embedding_scale =
            (float)ls_field_number(fields, "embedding_multiplier", 1, 1e-6, 1e6);
        config->sublayer_scale =
            (float)ls_field_number(fields, "residual_multiplier", 1, 1e-6, 1e6);
        config->logit_scale = (float)(1 / ls_field_number(fields, "logits_scaling", 1, 1e-6, 1e6));
    }
    if (traits & LS_MINICPM_SCALES) {
        double sqrt_layers = sqrt(config->layers), hidden = config->hidden;
        config->embedding_scale = (float)ls_field_number(fields, "scale_emb", 1, 1e-6, 1e6);
        config->sublayer_scale =
            (float)(ls_field_number(fields, "scale_depth", sqrt_layers, 1e-6, 1e6) / sqrt_layers);
        config->logit_scale =
            (float)(ls_field_number(fields, "dim_model_base", hidden, 1, 1e9) / hidden);
    }
}

/* Dual chunk attention is not implemented. It is ordinary attention as long as a sequence is within
 * both `chunk_size` and `original_max_position_embeddings`, so the context ends there. */
static void limit_dual_chunk_context(ls_fields *fields, ls_config *config) {
    ls_fields dual_chunk = {.object = ls_field(fields, "dual_chunk_attention_config"),
                            .error = fields->error,
                            .failed = false};
    if (fields->failed || json_object_size(dual_chunk.object) == 0)
        return;
    int chunk = ls_field_size(&dual_chunk, "chunk_size", INT_MAX);
    int original = ls_field_int(&dual_chunk, "original_max_position_embeddings", 0, 0, INT_MAX);
    int limit = original ? LS_MIN(chunk, original) : chunk;
    config->limited_by_dual_chunk = limit < config->max_positions;
    config->max_positions = LS_MIN(config->max_positions, limit);
    if (dual_chunk.failed)
        ls_fields_fail(fields, "dual_chunk_attention_config: %s", fields->error->message);
}

/* Reads config.json, after applying the changes of shape in `config->reshaping` (--layers and the
 * like). `whole_config` holds, or is, the object that `fields` is at. */
static void read_model(ls_fields *fields, json_t *whole_config, ls_config *config) {
    const ls_family *family = ls_find_family(fields);
    if (!family)
        return;
    config->family = family->name;
    config->names = family->names;
    refuse_variants(fields, family);
    ls_family_traits traits = ls_reshape(fields, family->traits, config->reshaping);
    if (config->draft_head.kind && ls_field(fields, "layer_types")) /* it applies in any family */
        traits = (traits | LS_WINDOW_FROM_LAYER) & ~LS_READS_USE_SLIDING_WINDOW;
    read_shape(fields, traits, config);
    if (fields->failed)
        return;
    read_features(fields, traits, config);
    read_scales(fields, traits, config);
    ls_read_layers(fields, traits, config);
    limit_dual_chunk_context(fields, config);
    config->model_max_positions = config->max_positions;
    ls_read_eos_tokens(fields, config);
    /* The quantisation comes last, because the advice to use another one helps only if all else is
     * supported. A multimodal config may give it outside or inside the text model's settings. */
    ls_read_quantisation(fields, &config->quantisation);
    fields->object = whole_config;
    if (!config->quantisation.method)
        ls_read_quantisation(fields, &config->quantisation);
}

static void read_model_config(ls_fields *fields, ls_config *config) {
    if (ls_is_draft_head(fields))
        ls_fields_fail(fields, "this is a draft head, which cannot run alone; give it to --draft, "
                               "along with the model that it was trained for");
    else
        read_model(fields, fields->object, config);
}

/* Parses one JSON file with `read`, and puts the file's path in front of any error. */
static bool read_file(const char *folder, const char *name, void (*read)(ls_fields *, ls_config *),
                      ls_config *config, ls_error *error) {
    json_t *object = ls_load_object(folder, name, error);
    if (!object)
        return false;
    ls_fields fields = {.object = object, .error = error, .failed = false};
    read(&fields, config);
    json_decref(object);
    return !fields.failed || ls_fail(error, "%s/%s: %s", folder, name, error->message);
}

bool ls_config_load(const char *folder, ls_reshaping reshaping, ls_config *config,
                    ls_error *error) {
    *config = (ls_config){.reshaping = reshaping,
                          .sampler = {.temperature = 1, .top_p = 1, .repetition_penalty = 1}};
    if (!ls_file_exists(folder, "config.json") && !ls_check_no_adapter_or_gguf(folder, error))
        return false;
    /* Older checkpoints have their settings for generation in config.json. */
    const char *generation_file =
        ls_file_exists(folder, "generation_config.json") ? "generation_config.json" : "config.json";
    if (!read_file(folder, "config.json", read_model_config, config, error))
        return false;
    ls_read_quantisation_file(folder, &config->quantisation);
    return read_file(folder, generation_file, ls_read_generation_config, config, error);
}

bool ls_config_load_drafter(const char *folder, const ls_config *target, ls_config *config,
                            ls_error *error) {
    *config = (ls_config){0};
    if (!ls_file_exists(folder, "config.json") && !ls_check_no_adapter_or_gguf(folder, error))
        return false;
    json_t *object = ls_load_object(folder, "config.json", error);
    if (!object)
        return false;
    ls_fields fields = {.object = object, .error = error, .failed = false};
    if (ls_is_draft_head(&fields))
        ls_read_eagle3_head(&fields, target, &config->draft_head);
    if (!fields.failed)
        read_model(&fields, object, config);
    json_decref(object);
    if (fields.failed)
        return ls_fail(error, "%s/config.json: %s", folder, error->message);
    ls_read_quantisation_file(folder, &config->quantisation);
    return true;
}

void ls_config_free(ls_config *config) {
    for (int i = 0; i < config->stop_count; i++)
        free(config->stop_strings[i]);
    free((void *)config->stop_strings);
    free(config->suppressed_tokens);
    free(config->is_suppressed);
    free(config->eos_tokens);
    ls_quantisation_free(&config->quantisation);
}
