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

/* In a model that has a sliding window, returns whether `layer` uses it. The config's layer_types
 * decides, or without that list the family's rule. Gemma 4's last layer never does. */
static bool has_sliding_window(ls_fields *fields, unsigned traits, int layer, int layers) {
    json_t *types = ls_field(fields, "layer_types");
    if (traits & LS_GEMMA4_STYLE && layer == layers - 1)
        return false;
    if (!types && traits & LS_WINDOW_PATTERN)
        return (layer + 1) % ls_field_size(fields, "sliding_window_pattern", INT_MAX) != 0;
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
static void read_windows(ls_fields *fields, unsigned traits, ls_config *config) {
    bool windowed = traits & (LS_WINDOW_EVERYWHERE | LS_WINDOW_FROM_LAYER | LS_WINDOW_PATTERN) &&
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

/* Returns the head width of Gemma 4's full-attention layers. Published configs give it as
 * global_head_dim, but transformers saves it as a per_layer_config entry for each such layer. If
 * that has no entries, the width is `window_width`, the sliding-window layers'. */
static int read_full_attention_head_width(ls_fields *fields, const ls_config *config,
                                          int window_width) {
    json_t *overrides = ls_field(fields, "per_layer_config"), *settings = NULL;
    if (!overrides)
        return ls_field_size(fields, "global_head_dim", MAX_HEAD_DIM);
    int width = 0, entries = 0, full_layers = 0;
    bool consistent = true;
    const char *key = NULL;
    json_object_foreach (overrides, key, settings) {
        long layer = strtol(key, NULL, 10);
        json_int_t head_dim = json_integer_value(json_object_get(settings, "head_dim"));
        bool is_full_layer =
            layer >= 0 && layer < config->layers && config->layer[layer].kind == LS_FULL_ATTENTION;
        bool only_head_dim =
            json_object_size(settings) == 1 && head_dim > 0 && head_dim <= MAX_HEAD_DIM;
        if (!is_full_layer || !only_head_dim || (width != 0 && head_dim != width))
            consistent = false;
        width = (int)head_dim;
        entries++;
    }
    for (int layer = 0; layer < config->layers; layer++)
        full_layers += config->layer[layer].kind == LS_FULL_ATTENTION;
    bool covers_full_layers = consistent && entries == full_layers;
    if (entries > 0 && !covers_full_layers)
        ls_fields_reject(fields, "per_layer_config", overrides, "one head_dim for all full layers");
    return covers_full_layers ? width : window_width;
}

/* Reads the width of a query or key head for each layer class. The two differ only in Gemma 4. */
static void read_head_widths(ls_fields *fields, unsigned traits, ls_config *config) {
    int *widths = config->head_widths;
    if (traits & LS_USES_MLA)
        widths[LS_FULL_ATTENTION] = read_mla(fields, config);
    else
        widths[LS_FULL_ATTENTION] =
            ls_field_int(fields, "head_dim", config->hidden / config->query_heads, 1, INT_MAX);
    widths[LS_SLIDING_WINDOW] = widths[LS_FULL_ATTENTION];
    if (traits & LS_GEMMA4_STYLE)
        widths[LS_FULL_ATTENTION] =
            read_full_attention_head_width(fields, config, widths[LS_SLIDING_WINDOW]);
    for (int kind = 0; kind < LS_ATTENTION_KINDS; kind++)
        if (widths[kind] < 1 || widths[kind] > MAX_HEAD_DIM)
            ls_fields_fail(fields, "a head_dim of %d is not supported; it is at most %d",
                           widths[kind], MAX_HEAD_DIM);
}

/* Reads how positions are encoded, by learned embeddings or by RoPE, and the context limit. Where
 * all layers share one RoPE (`layers_share_rope`), its scaling may raise that limit. */
static void read_positions(ls_fields *fields, unsigned traits, ls_config *config) {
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
                                       .width = config->mla.latent ? config->mla.rotary_width
                                                                   : config->head_widths[kind],
                                       .max_positions = config->max_positions},
                     &config->ropes[kind]);
    /* `short_tokens` is set only by LongRoPE. */
    if (config->layers_share_rope)
        config->max_positions = (int)fmin(config->ropes[LS_FULL_ATTENTION].context_length, INT_MAX);
    else if (config->ropes[LS_FULL_ATTENTION].short_tokens ||
             config->ropes[LS_SLIDING_WINDOW].short_tokens)
        ls_fields_fail(fields, "the RoPE type \"longrope\" is not supported in a model whose "
                               "sliding-window layers have their own RoPE");
    config->max_positions = LS_MIN(config->max_positions, LS_MAX_POSITIONS);
}

/* Returns the factor on a layer's query-key products, which is usually 1 / sqrt(head_dim). With MLA
 * it includes YaRN's correction (`mla_score_factor`). */
static float score_scale(ls_fields *fields, unsigned traits, const ls_config *config, int layer) {
    int kind = config->layer[layer].kind;
    double width =
        kind == LS_LINEAR_ATTENTION ? config->delta_net.key_width : config->head_widths[kind];
    if (traits & LS_GEMMA_SCALES)
        width = ls_field_number(fields, "query_pre_attn_scalar", width, 1e-6, 1e9);
    double scale = 1 / sqrt(width);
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
static void read_expert_gate(ls_fields *fields, unsigned traits, ls_config *config) {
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
 * family has experts if it has a name for the router's tensor. */
static void read_mlps(ls_fields *fields, unsigned traits, ls_config *config) {
    if (config->names->router) {
        read_experts(fields, config);
        read_expert_gate(fields, traits, config);
    }
    for (int index = 0; index < described_layers(config); index++) {
        ls_layer_config *layer = &config->layer[index];
        layer->has_experts = config->names->router && has_experts(fields, index);
        if (layer->has_experts && config->names->shared_output_gate)
            layer->intermediate =
                ls_field_size(fields, "shared_expert_intermediate_size", MAX_INTERMEDIATE);
        else if (layer->has_experts)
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

/* Reads Gemma 4's per-layer embeddings and KV cache sharing. The last num_kv_shared_layers layers
 * compute no keys or values, and read the cache of the last earlier layer of their class. */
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
        layer->kv_layer = last_with_cache[layer->kind];
        if (layer->kv_layer < 0)
            ls_fields_fail(fields,
                           "num_kv_shared_layers leaves layer %d without an earlier layer of its "
                           "type whose KV cache it could read",
                           index);
    }
}

void ls_read_layers(ls_fields *fields, unsigned traits, ls_config *config) {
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
