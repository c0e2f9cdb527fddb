#include "engine/config/reshaping.h"

#include "engine/config/config.h"

static void set(const ls_fields *fields, const char *key, int value) {
    json_object_set_new(fields->object, key, json_integer(value));
}

/* The pattern of windowed layers repeats. */
static void set_layers(ls_fields *fields, int layers) {
    set(fields, "num_hidden_layers", layers);
    json_t *old = ls_field(fields, "layer_types");
    if (json_array_size(old) == 0 || layers > LS_MAX_LAYERS)
        return;
    json_t *types = json_array();
    for (int layer = 0; layer < layers; layer++)
        json_array_append(types, json_array_get(old, layer % json_array_size(old)));
    json_object_set_new(fields->object, "layer_types", types);
}

static int head_width(ls_fields *fields, unsigned traits) {
    int even = ls_field_size(fields, "hidden_size", 1 << 17) /
               ls_field_size(fields, "num_attention_heads", 1024);
    return ls_field_int(fields, traits & LS_LATENT ? "v_head_dim" : "head_dim", even, 1,
                        LS_MAX_HEAD_WIDTH);
}

/* In DeepSeek's proportions: heads keep their width, and get half as much again for RoPE. */
static unsigned make_latent(ls_fields *fields, unsigned traits) {
    if (traits & (LS_CLASSIC | LS_GEMMA_SCALES))
        ls_fields_fail(fields, "--mla-latent needs a family with Llama's kind of layer");
    int width = head_width(fields, traits);
    set(fields, "qk_nope_head_dim", width);
    set(fields, "v_head_dim", width);
    set(fields, "qk_rope_head_dim", LS_MIN(LS_ROUND_UP(width / 2, 2), 64));
    return LS_LATENT | (traits & LS_READS_MLP_BIAS);
}

unsigned ls_reshape(ls_fields *fields, unsigned traits, ls_reshaping to) {
    if (to.layers)
        set_layers(fields, to.layers);
    if (to.kv_heads && to.latent)
        ls_fields_fail(fields, "--kv-heads and --mla-latent exclude each other");
    if (to.kv_heads) {
        int heads = ls_field_size(fields, "num_attention_heads", 1024);
        if (heads % to.kv_heads != 0)
            ls_fields_fail(fields, "--kv-heads %d does not divide its %d query heads", to.kv_heads,
                           heads);
        set(fields, "num_key_value_heads", to.kv_heads);
        set(fields, "head_dim", head_width(fields, traits));
        return traits & ~(LS_LATENT | LS_READS_MULTI_QUERY);
    }
    if (!to.latent)
        return traits;
    set(fields, "kv_lora_rank", to.latent);
    return traits & LS_LATENT ? traits : make_latent(fields, traits);
}
