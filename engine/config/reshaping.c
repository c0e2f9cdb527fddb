/* Edits a config's JSON (`fields`) to give the model another depth or kind of attention. `traits`
 * are the model family's LS_ flags (family.h). The numbers after a key are its default, if it is
 * optional, and its limits. */
#include "engine/config/reshaping.h"

#define OTHER_LAYER_STYLES (LS_GPT2_STYLE | LS_NEOX_STYLE | LS_GEMMA_SCALES)
#define NEEDS_LLAMA_STYLE                                                                          \
    "needs a model with Llama-style layers, not GPT-2's, GPT-NeoX's or Gemma's"

static void set_int(const ls_fields *fields, const char *key, int value) {
    json_object_set_new(fields->object, key, json_integer(value));
}

/* Repeats or cuts the pattern in a list that has an entry for each layer. */
static void fit_list(ls_fields *fields, const char *key, int layers) {
    json_t *old_types = ls_field(fields, key);
    if (json_array_size(old_types) == 0 || layers > LS_MAX_LAYERS)
        return;
    json_t *types = json_array();
    for (int layer = 0; layer < layers; layer++)
        json_array_append(types, json_array_get(old_types, layer % json_array_size(old_types)));
    json_object_set_new(fields->object, key, types);
}

static void set_layers(ls_fields *fields, int layers) {
    set_int(fields, "num_hidden_layers", layers);
    fit_list(fields, "layer_types", layers);
    fit_list(fields, "no_rope_layers", layers);
}

/* Returns the model's head_dim, or with MLA its v_head_dim. */
static int head_width(ls_fields *fields, ls_family_traits traits) {
    int default_width = ls_field_size(fields, "hidden_size", 1 << 17) /
                        ls_field_size(fields, "num_attention_heads", 1024);
    return ls_field_int(fields, traits & LS_USES_MLA ? "v_head_dim" : "head_dim", default_width, 1,
                        LS_MAX_HEAD_WIDTH);
}

/* Gives a model MLA in DeepSeek's proportions: heads keep their width, and get a RoPE part of half
 * that width, up to 64. Returns the new traits. */
static ls_family_traits convert_to_mla(ls_fields *fields, ls_family_traits traits) {
    if (traits & OTHER_LAYER_STYLES)
        ls_fields_fail(fields, "--mla-latent " NEEDS_LLAMA_STYLE);
    int width = head_width(fields, traits);
    set_int(fields, "qk_nope_head_dim", width);
    set_int(fields, "v_head_dim", width);
    set_int(fields, "qk_rope_head_dim", LS_MIN(LS_ROUND_UP(width / 2, 2), 64));
    json_object_del(fields->object, "partial_rotary_factor");
    return LS_USES_MLA | (traits & LS_READS_MLP_BIAS);
}

/* Every Qwen3.5 model has 16 key heads, and values that together are as wide as attention's output.
 */
ls_delta_net_config ls_delta_net_replacing(int query_heads, int value_width) {
    enum { USUAL_KEY_HEADS = 16 };
    int width = LS_MIN(value_width, LS_MAX_STATE_WIDTH);
    int heads = query_heads * value_width / width;
    return (ls_delta_net_config){.key_heads = heads % USUAL_KEY_HEADS ? heads : USUAL_KEY_HEADS,
                                 .value_heads = heads,
                                 .key_width = width,
                                 .value_width = width,
                                 .conv_taps = LS_CONV_TAPS};
}

static void add_delta_net(ls_fields *fields, ls_family_traits traits) {
    int heads = ls_field_size(fields, "num_attention_heads", 1024);
    int width = head_width(fields, traits);
    if (fields->failed)
        return;
    ls_delta_net_config net = ls_delta_net_replacing(heads, width);
    set_int(fields, "linear_num_key_heads", net.key_heads);
    set_int(fields, "linear_num_value_heads", net.value_heads);
    set_int(fields, "linear_key_head_dim", net.key_width);
    set_int(fields, "linear_value_head_dim", net.value_width);
    set_int(fields, "linear_conv_kernel_dim", net.conv_taps);
}

/* Gives the last of every `interval` layers full attention, and the others Gated DeltaNet. A model
 * that has such layers keeps their sizes. Returns the new traits. */
static ls_family_traits set_interval(ls_fields *fields, ls_family_traits traits, int interval) {
    if (traits & OTHER_LAYER_STYLES)
        ls_fields_fail(fields, "--full-attention-interval " NEEDS_LLAMA_STYLE);
    json_object_del(fields->object, "layer_types");
    json_object_del(fields->object, "sliding_window");
    set_int(fields, "full_attention_interval", interval);
    if (interval == 1)
        return traits & ~LS_HYBRID;
    if (!(traits & LS_HYBRID))
        add_delta_net(fields, traits);
    return traits | LS_HYBRID;
}

ls_family_traits ls_reshape(ls_fields *fields, ls_family_traits traits, ls_reshaping wanted) {
    if (wanted.layers)
        set_layers(fields, wanted.layers);
    if (wanted.full_attention_interval)
        traits = set_interval(fields, traits, wanted.full_attention_interval);
    if (traits & LS_HYBRID && wanted.latent)
        ls_fields_fail(fields, "--mla-latent cannot be combined with linear attention; give "
                               "--full-attention-interval 1");
    if (traits & LS_HYBRID && traits & LS_USES_MLA && !wanted.kv_heads)
        ls_fields_fail(
            fields,
            "the model's MLA cannot be combined with linear attention; replace it with --kv-heads");
    if (wanted.kv_heads && wanted.latent)
        ls_fields_fail(fields, "--kv-heads and --mla-latent cannot be used together");
    if (wanted.kv_heads) {
        int heads = ls_field_size(fields, "num_attention_heads", 1024);
        if (heads % wanted.kv_heads != 0)
            ls_fields_fail(fields, "--kv-heads %d does not divide its %d query heads",
                           wanted.kv_heads, heads);
        set_int(fields, "num_key_value_heads", wanted.kv_heads);
        set_int(fields, "head_dim", head_width(fields, traits));
        return traits & ~(LS_USES_MLA | LS_READS_MULTI_QUERY);
    }
    if (!wanted.latent)
        return traits;
    set_int(fields, "kv_lora_rank", wanted.latent);
    return traits & LS_USES_MLA ? traits : convert_to_mla(fields, traits);
}
