/* Reads the settings that can differ from layer to layer: attention, positions and the MLP.
 *
 * `fields` is the JSON object that is being read. It keeps the first error, and reading goes on
 * after one; the numbers after a key are its default, if it is optional, and its limits. `traits`
 * are the model family's LS_ flags (family.h). A layer's class, or `kind`, is full attention
 * (LS_FULL_ATTENTION) or sliding-window attention (LS_SLIDING_WINDOW). A head's width is its
 * head_dim. */
#include "engine/config/layers.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>

#include "engine/config/delta_net.h"

enum { MAX_HEAD_DIM = 512, MAX_INTERMEDIATE = 1 << 19 };

/* Returns whether a layer of SmolLM3 has no RoPE. Despite its name, no_rope_layers has a 1 for each
 * layer that does have it. */
static bool skips_rope(ls_fields *fields, int layer) {
    json_t *list = ls_field(fields, "no_rope_layers"), *entry = json_array_get(list, layer);
    if (!list)
        return (layer + 1) % ls_field_int(fields, "no_rope_layer_interval", 4, 1, INT_MAX) == 0;
    if (!json_is_integer(entry) && !json_is_boolean(entry))
        ls_fields_reject(fields, "no_rope_layers", list, "a list with 0 or 1 for each layer");
    return !json_is_true(entry) && json_integer_value(entry) == 0;
}

/* In a model that has a sliding window, returns whether `layer` uses it. The config's layer_types
 * decides, or without that list the family's rule. Gemma 4's last layer never does. */
static bool has_sliding_window(ls_fields *fields, ls_family_traits traits, int layer, int layers) {
    json_t *types = ls_field(fields, "layer_types");
    if (traits & LS_GEMMA4_STYLE && layer == layers - 1)
        return false;
    if (!types && traits & LS_WINDOW_PATTERN)
        return (layer + 1) % ls_field_size(fields, "sliding_window_pattern", INT_MAX) != 0;
    if (!types && traits & LS_READS_NO_ROPE_LAYERS)
        return skips_rope(fields, layer);
    if (!types)
        return traits & LS_WINDOW_EVERYWHERE ||
               layer >= ls_field_int(fields, "max_window_layers", 28, 0, INT_MAX);
    if (json_array_size(types) != (size_t)layers)
        ls_fields_reject(fields, "layer_types", types, "a list with an entry for each layer");
    const char *type = json_string_value(json_array_get(types, layer));
    bool sliding = type && strcmp(type, "sliding_attention") == 0;
    if (!sliding && (!type || strcmp(type, "full_attention") != 0))
        ls_fields_reject(fields, "layer_types", json_array_get(types, layer),
                         "full_attention or sliding_attention");
    return sliding;
}

/* Reads the sliding window's size, and marks the layers that use it. Also gives each layer its own
 * KV cache (`kv_layer`), which read_gemma4_layers may change later. */
static void read_windows(ls_fields *fields, ls_family_traits traits, ls_config *config) {
    bool windowed = traits & (LS_WINDOW_EVERYWHERE | LS_WINDOW_FROM_LAYER | LS_WINDOW_PATTERN |
                              LS_READS_NO_ROPE_LAYERS) &&
                    (!(traits & LS_READS_USE_SLIDING_WINDOW) ||
                     ls_field_flag(fields, "use_sliding_window", false));
    int window = windowed ? ls_field_int(fields, "sliding_window", 0, 1, INT_MAX) : 0;
    for (int layer = 0; layer < config->layers; layer++) {
        config->layer[layer].kv_layer = layer;
        if (window > 0 && has_sliding_window(fields, traits, layer, config->layers)) {
            config->layer[layer].kind = LS_SLIDING_WINDOW;
            config->window = LS_MIN(window, LS_MAX_POSITIONS);
        }
    }
}

/* Reads MLA's sizes, and returns the width of a head's query and key: the part without RoPE
 * ("nope") plus the rotary part. A cached key is the latent plus the rotary part, and must fit in
 * LS_MAX_HEAD_WIDTH. */
static int read_mla(ls_fields *fields, ls_config *config) {
    ls_latent_config *mla = &config->mla;
    mla->latent = ls_field_size(fields, "kv_lora_rank", MAX_HEAD_DIM);
    mla->query_rank = ls_field_int(fields, "q_lora_rank", 0, 0, 1 << 16);
    mla->nope_width = ls_field_size(fields, "qk_nope_head_dim", MAX_HEAD_DIM / 2);
    mla->rotary_width = ls_field_size(fields, "qk_rope_head_dim", LS_MAX_HEAD_WIDTH - MAX_HEAD_DIM);
    mla->value_width =
        ls_field_int(fields, "v_head_dim", config->hidden / config->query_heads, 1, MAX_HEAD_DIM);
    if (mla->value_width < 1 || mla->value_width > MAX_HEAD_DIM)
        ls_fields_fail(fields, "a v_head_dim of %d is not supported", mla->value_width);
    return mla->nope_width + mla->rotary_width;
}

/* Returns the settings in which Gemma 4's full-attention layers differ from the others, as
 * transformers saves them: as an entry of per_layer_config for each such layer. NULL means none. */
static json_t *full_attention_overrides(ls_fields *fields, const ls_config *config,
                                        json_t *by_layer) {
    json_t *common = json_object_iter_value(json_object_iter(by_layer)), *settings = NULL;
    size_t full_layers = 0, matches = 0;
    const char *key = NULL;
    json_object_foreach (by_layer, key, settings) {
        long layer = strtol(key, NULL, 10);
        matches += layer >= 0 && layer < config->layers &&
                   config->layer[layer].kind == LS_FULL_ATTENTION && json_equal(settings, common);
    }
    for (int layer = 0; layer < config->layers; layer++)
        full_layers += config->layer[layer].kind == LS_FULL_ATTENTION;
    size_t known_settings = (json_object_get(common, "head_dim") != NULL) +
                            (json_object_get(common, "num_key_value_heads") != NULL);
    if (common && (matches != full_layers || matches != json_object_size(by_layer) ||
                   known_settings != json_object_size(common)))
        ls_fields_reject(fields, "per_layer_config", by_layer,
                         "one head_dim and num_key_value_heads for all full layers");
    return common;
}

/* Reads the head width and the KV heads of Gemma 4's full-attention layers. Published configs have
 * settings named "global" for them. --kv-heads applies to all layers. */
static void read_full_attention_heads(ls_fields *fields, ls_config *config) {
    int *width = &config->head_widths[LS_FULL_ATTENTION], kv_heads = config->kv_heads;
    json_t *by_layer = ls_field(fields, "per_layer_config");
    if (by_layer) {
        json_t *overrides = full_attention_overrides(fields, config, by_layer);
        ls_fields own = {.object = overrides, .error = fields->error, .failed = fields->failed};
        *width = ls_field_int(&own, "head_dim", *width, 1, MAX_HEAD_DIM);
        kv_heads = ls_field_int(&own, "num_key_value_heads", kv_heads, 1, kv_heads);
        fields->failed = own.failed;
    } else {
        *width = ls_field_size(fields, "global_head_dim", MAX_HEAD_DIM);
        if (ls_field_flag(fields, "attention_k_eq_v", false) && !config->reshaping.kv_heads)
            kv_heads = ls_field_int(fields, "num_global_key_value_heads", kv_heads, 1, kv_heads);
    }
    if (!config->reshaping.kv_heads)
        config->kv_heads = kv_heads;
    if (config->window_kv_heads % config->kv_heads != 0)
        ls_fields_fail(fields,
                       "the %d KV heads of the full-attention layers do not divide the %d of the "
                       "sliding-window layers",
                       config->kv_heads, config->window_kv_heads);
}

/* Reads the width of a query or key head for each layer class. The two differ only in Gemma 4. */
static void read_head_widths(ls_fields *fields, ls_family_traits traits, ls_config *config) {
    int *widths = config->head_widths;
    if (traits & LS_USES_MLA)
        widths[LS_FULL_ATTENTION] = read_mla(fields, config);
    else
        widths[LS_FULL_ATTENTION] =
            ls_field_int(fields, "head_dim", config->hidden / config->query_heads, 1, INT_MAX);
    widths[LS_SLIDING_WINDOW] = widths[LS_FULL_ATTENTION];
    if (traits & LS_GEMMA4_STYLE)
        read_full_attention_heads(fields, config);
    for (int kind = 0; kind < LS_ATTENTION_KINDS; kind++)
        if (widths[kind] < 1 || widths[kind] > MAX_HEAD_DIM)
            ls_fields_fail(fields, "a head_dim of %d is not supported; it is at most %d",
                           widths[kind], MAX_HEAD_DIM);
}

/* Reads how positions are encoded, by learned embeddings or by RoPE, and the context limit. Where
 * all layers share one RoPE (`layers_share_rope`), its scaling may raise that limit. */
static void read_positions(ls_fields *fields, ls_family_traits traits, ls_config *config) {
    config->layers_share_rope = !(traits & LS_SEPARATE_WINDOW_ROPE);
    if (traits & LS_GPT2_STYLE) {
        config->max_positions = LS_MIN(config->max_positions, LS_MAX_POSITIONS);
        config->learned_positions = config->max_positions;
        return;
    }
    static const char *const types[LS_ATTENTION_KINDS] = {"full_attention", "sliding_attention"};
    for (int kind = 0; kind < LS_ATTENTION_KINDS; kind++)
        ls_read_rope(fields,
                     (ls_rope_request){.layer_type = config->layers_share_rope ? NULL : types[kind],
                                       .is_separate_window_rope =
                                           !config->layers_share_rope && kind == LS_SLIDING_WINDOW,
                                       .allows_partial = traits & LS_PARTIAL_ROPE,
                                       .scales_queries = traits & LS_READS_LLAMA_4_SCALING,
                                       .width = config->mla.latent ? config->mla.rotary_width
                                                                   : config->head_widths[kind],
                                       .max_positions = config->max_positions},
                     &config->ropes[kind]);
    for (int layer = 0; traits & LS_READS_NO_ROPE_LAYERS && layer < config->layers; layer++)
        config->layer[layer].skips_rope = skips_rope(fields, layer);
    /* `short_tokens` is set only by LongRoPE and by dynamic scaling. */
    if (config->layers_share_rope)
        config->max_positions = (int)fmin(config->ropes[LS_FULL_ATTENTION].context_length, INT_MAX);
    else if (config->ropes[LS_FULL_ATTENTION].short_tokens ||
             config->ropes[LS_SLIDING_WINDOW].short_tokens)
        ls_fields_fail(
            fields,
            "the RoPE types \"longrope\" and \"dynamic\" are not supported in a model whose "
            "sliding-window layers have their own RoPE");
    config->max_positions = LS_MIN(config->max_positions, LS_MAX_POSITIONS);
}

/* Returns the factor on a layer's query-key products, which is usually 1 / sqrt(head_dim). With MLA
 * it includes YaRN's correction (`mla_score_factor`). */
static float score_scale(ls_fields *fields, ls_family_traits traits, const ls_config *config,
                         int layer) {
    int kind = config->layer[layer].kind;
    double width =
        kind == LS_LINEAR_ATTENTION ? config->delta_net.key_width : config->head_widths[kind];
    if (traits & LS_GEMMA_SCALES)
        width = ls_field_number(fields, "query_pre_attn_scalar", width, 1e-6, 1e9);
    double scale = 1 / sqrt(width);
    if (traits & LS_GRANITE_SCALES)
        scale = ls_field_number(fields, "attention_multiplier", 1, 1e-9, 1e6);
    if (traits & LS_GPT2_STYLE && !ls_field_flag(fields, "scale_attn_weights", true))
        scale = 1;
    if (traits & LS_GPT2_STYLE && ls_field_flag(fields, "scale_attn_by_inverse_layer_idx", false))
        scale /= layer + 1;
    return (float)(traits & LS_USES_MLA ? scale * config->ropes[LS_FULL_ATTENTION].mla_score_factor
                                        : scale);
}

/* Reads the routed experts' sizes and the router's settings. DeepSeek's routers split the experts
 * into `groups`, keep a token's best `kept_groups`, and choose the top k among those. */
static void read_experts(ls_fields *fields, ls_config *config) {
    ls_expert_config *experts = &config->experts;
    experts->count = ls_field_size(fields, "num_experts", LS_MAX_EXPERTS);
    experts->top_k = ls_field_size(fields, "num_experts_per_tok",
                                   LS_MIN(LS_MAX_EXPERTS_PER_TOKEN, experts->count));
    experts->width = ls_field_size(
        fields,
        ls_field(fields, "moe_intermediate_size") ? "moe_intermediate_size" : "intermediate_size",
        MAX_INTERMEDIATE);
    experts->sigmoid = strcmp(ls_field_text(fields, "scoring_func", "softmax"), "sigmoid") == 0;
    experts->normalised = ls_field_flag(fields, "norm_topk_prob", false);
    experts->scale = (float)ls_field_number(fields, "routed_scaling_factor", 1, 1e-6, 1e6);
    experts->groups = experts->kept_groups = 1;

    const char *method = ls_field_text(fields, "topk_method", "greedy");
    if (strcmp(method, experts->sigmoid ? "noaux_tc" : "group_limited_greedy") == 0) {
        experts->groups = ls_field_size(fields, "n_group", 32);
        experts->kept_groups = ls_field_size(fields, "topk_group", experts->groups);
    } else if (strcmp(method, "greedy") != 0) {
        ls_fields_fail(fields, "the topk_method \"%s\" is not supported", method);
    }
    int group_size = experts->count / experts->groups;
    if (experts->count % experts->groups != 0 ||
        experts->kept_groups * group_size < experts->top_k || (experts->sigmoid && group_size < 2))
        ls_fields_fail(fields,
                       "n_group and topk_group cannot choose from %d experts in equal groups with "
                       "a num_experts_per_tok of %d",
                       experts->count, experts->top_k);
}

/* Reads what each routed expert computes between its two matrix products. */
static void read_expert_gate(ls_fields *fields, ls_family_traits traits, ls_config *config) {
    ls_expert_config *experts = &config->experts;
    experts->has_biases = traits & LS_BIASED_EXPERTS;
    experts->interleaves_gate_up = traits & LS_INTERLEAVED_GATE_UP;
    experts->gate.activation = config->activation;
    if (config->activation == LS_GELU)
        ls_fields_fail(
            fields,
            "experts are supported only with the activation silu, or gelu's tanh approximation");
    if (traits & LS_CLAMPED_SWIGLU) {
        experts->gate.limit = (float)ls_field_number(fields, "swiglu_limit", 7, 1e-6, 1e30);
        experts->gate.alpha = (float)ls_field_number(fields, "swiglu_alpha", 1.702, 1e-6, 1e6);
    }
}

/* Whether a layer of a mixture-of-experts model has routed experts, rather than a dense MLP. */
static bool has_experts(ls_fields *fields, int layer) {
    json_t *type = json_array_get(ls_field(fields, "mlp_layer_types"), layer);
    if (type)
        return strcmp(ls_string_span(type).text, "sparse") == 0;
    json_t *dense = ls_field(fields, "mlp_only_layers");
    for (size_t i = 0; i < json_array_size(dense); i++)
        if (json_integer_value(json_array_get(dense, i)) == layer)
            return false;
    return layer >= ls_field_int(fields, "first_k_dense_replace", 0, 0, INT_MAX) &&
           (layer + 1) % ls_field_int(fields, "decoder_sparse_step", 1, 1, INT_MAX) == 0;
}

/* The config describes the model's layers, and the first MTP layer if there is one. */
static int described_layers(const ls_config *config) {
    return config->layers + (config->mtp_layers > 0);
}

/* Decides which layers have routed experts, and reads the width of each layer's dense MLP. In a
 * layer with routed experts, that MLP is all its shared experts together, and may have width 0. A
 * family has experts if it has a name for the router's tensor. Side experts are optional, and leave
 * the dense MLP as it is. */
static void read_mlps(ls_fields *fields, ls_family_traits traits, ls_config *config) {
    bool has_side_experts = config->names->side_experts;
    if (has_side_experts ? ls_field_flag(fields, "enable_moe_block", false)
                         : config->names->router != NULL) {
        read_experts(fields, config);
        read_expert_gate(fields, traits, config);
        config->experts.has_own_norms = has_side_experts;
        config->experts.gates_shared_expert = config->names->shared_output_gate;
    }
    for (int index = 0; index < described_layers(config); index++) {
        ls_layer_config *layer = &config->layer[index];
        layer->has_experts = config->experts.count > 0 && has_experts(fields, index);
        if (layer->has_experts && config->experts.gates_shared_expert)
            layer->intermediate =
                ls_field_size(fields, "shared_expert_intermediate_size", MAX_INTERMEDIATE);
        else if (layer->has_experts && !has_side_experts)
            layer->intermediate =
                config->names->shared_up
                    ? config->experts.width * ls_field_int(fields, "n_shared_experts", 0, 0, 16)
                    : 0;
        else if (traits & LS_GPT2_STYLE)
            layer->intermediate =
                ls_field_int(fields, "intermediate_size", 4 * config->hidden, 1, MAX_INTERMEDIATE);
        else
            layer->intermediate = ls_field_size(fields, "intermediate_size", MAX_INTERMEDIATE);
    }
}

/* Reads Gemma 4's per-layer embeddings, keys as values, and KV cache sharing. The last
 * num_kv_shared_layers layers compute no keys or values, and read the cache of the last earlier
 * layer of their class. */
static void read_gemma4_layers(ls_fields *fields, ls_config *config) {
    config->per_layer_embedding_width =
        ls_field_int(fields, "hidden_size_per_layer_input", 0, 0, 4096);
    if (config->per_layer_embedding_width > 0)
        config->per_layer_vocabulary = ls_field_size(fields, "vocab_size_per_layer_input", 1 << 22);
    if (config->per_layer_embedding_width > 0 && config->per_layer_vocabulary < config->vocabulary)
        ls_fields_fail(fields, "vocab_size_per_layer_input is less than vocab_size");
    int first_sharing =
        config->layers - ls_field_int(fields, "num_kv_shared_layers", 0, 0, config->layers);
    int last_with_cache[LS_ATTENTION_KINDS] = {-1, -1}; /* -1: none so far */
    for (int index = 0; index < config->layers; index++) {
        ls_layer_config *layer = &config->layer[index];
        if (index < first_sharing)
            last_with_cache[layer->kind] = index;
        else if (ls_field_flag(fields, "use_double_wide_mlp", false))
            layer->intermediate *= 2;
        layer->has_keys_as_values =
            layer->kind == LS_FULL_ATTENTION && ls_field_flag(fields, "attention_k_eq_v", false);
        layer->kv_layer = last_with_cache[layer->kind];
        if (layer->kv_layer < 0)
            ls_fields_fail(fields,
                           "num_kv_shared_layers leaves layer %d without an earlier layer of its "
                           "type whose KV cache it could read",
                           index);
    }
}

void ls_read_layers(ls_fields *fields, ls_family_traits traits, ls_config *config) {
    read_windows(fields, traits, config);
    if (traits & LS_HYBRID)
        ls_read_delta_net(fields, config);
    read_head_widths(fields, traits, config);
    if (fields->failed)
        return;
    read_positions(fields, traits, config);
    read_mlps(fields, traits, config);
    if (traits & LS_GEMMA4_STYLE)
        read_gemma4_layers(fields, config);
    for (int layer = 0; layer < described_layers(config); layer++)
        config->layer[layer].score_scale = score_scale(fields, traits, config, layer);
}
