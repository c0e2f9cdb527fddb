/* Edits a config's JSON (`fields`) to give the model another depth or kind of attention. `traits`
 * are the model family's LS_ flags (family.h). Among them, LS_LATENT means MLA. */
#include "engine/config/reshaping.h"

#include "engine/config/config.h"

static void set_int(const ls_fields *fields, const char *key, int value) {
    json_object_set_new(fields->object, key, json_integer(value));
}

/* Sets the number of layers. The pattern in layer_types is repeated or cut to fit. */
static void set_layers(ls_fields *fields, int layers) {
    set_int(fields, "num_hidden_layers", layers);
    json_t *old = ls_field(fields, "layer_types");
    if (json_array_size(old) == 0 || layers > LS_MAX_LAYERS)
        return;
    json_t *types = json_array();
    for (int layer = 0; layer < layers; layer++)
        json_array_append(types, json_array_get(old, layer % json_array_size(old)));
    json_object_set_new(fields->object, "layer_types", types);
}

/* Returns the model's head_dim, or with MLA its v_head_dim. */
static int head_width(ls_fields *fields, unsigned traits) {
    int default_width = ls_field_size(fields, "hidden_size", 1 << 17) /
                        ls_field_size(fields, "num_attention_heads", 1024);
    return ls_field_int(fields, traits & LS_LATENT ? "v_head_dim" : "head_dim", default_width, 1,
                        LS_MAX_HEAD_WIDTH);
}

/* Gives a model MLA in DeepSeek's proportions: heads keep their width, and get a RoPE part of half
 * that width, up to 64. Returns the new traits. */
static unsigned convert_to_mla(ls_fields *fields, unsigned traits) {
    if (traits & (LS_GPT2_STYLE | LS_GEMMA_SCALES))
        ls_fields_fail(
            fields, "--mla-latent needs a model with Llama-style layers, not GPT-2's or Gemma's");
    int width = head_width(fields, traits);
    set_int(fields, "qk_nope_head_dim", width);
    set_int(fields, "v_head_dim", width);
    set_int(fields, "qk_rope_head_dim", LS_MIN(LS_ROUND_UP(width / 2, 2), 64));
    return LS_LATENT | (traits & LS_READS_MLP_BIAS);
}

unsigned ls_reshape(ls_fields *fields, unsigned traits, ls_reshaping to) {
    if (to.layers)
        set_layers(fields, to.layers);
    if (to.kv_heads && to.latent)
        ls_fields_fail(fields, "--kv-heads and --mla-latent cannot be used together");
    if (to.kv_heads) {
        int heads = ls_field_size(fields, "num_attention_heads", 1024);
        if (heads % to.kv_heads != 0)
            ls_fields_fail(fields, "--kv-heads %d does not divide its %d query heads", to.kv_heads,
                           heads);
        set_int(fields, "num_key_value_heads", to.kv_heads);
        set_int(fields, "head_dim", head_width(fields, traits));
        return traits & ~(LS_LATENT | LS_READS_MULTI_QUERY);
    }
    if (!to.latent)
        return traits;
    set_int(fields, "kv_lora_rank", to.latent);
    return traits & LS_LATENT ? traits : convert_to_mla(fields, traits);
}
