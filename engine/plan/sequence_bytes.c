/* A layer's `kind` says whether it has full, sliding-window or linear attention. `mla.latent` is
 * the width of the MLA latent, or 0 without MLA. */
#include "engine/plan/sequence_bytes.h"

#include "engine/config/reshaping.h"
#include "engine/model/model.h"

/* The bytes of one head that caches either a key and a value for each token, or a latent. */
static size_t head_bytes(const ls_config *config, ls_cache_type type, int kind, bool is_latent,
                         int tokens) {
    const ls_latent_config *mla = &config->mla;
    int width = config->head_widths[kind];
    ls_kv kv = {.key_width = width,
                .value_width = mla->latent ? mla->value_width : width,
                .type = ls_kv_type_of(type),
                .latent = is_latent};
    /* A model without MLA is given DeepSeek's latent and rotary key, which together are
     * LS_MAX_HEAD_WIDTH wide. */
    if (is_latent)
        kv.key_width = mla->latent ? mla->latent + mla->rotary_width : LS_MAX_HEAD_WIDTH;
    int kept_tokens = kind == LS_SLIDING_WINDOW ? LS_MIN(tokens, config->window) : tokens;
    return ls_head_page_bytes(kv) * kept_tokens / LS_PAGE_TOKENS;
}

size_t ls_kv_head_bytes(const ls_config *config, ls_cache_type type, int kind, int tokens) {
    return head_bytes(config, type, kind, config->mla.latent > 0, tokens);
}

/* The bytes of one layer that has keys and values. */
static size_t layer_bytes(const ls_config *config, ls_cache_type type, int kv_heads, int kind,
                          int tokens) {
    if (kv_heads == LS_OWN_ATTENTION)
        return ls_kv_heads_of_class(config, kind) * ls_kv_head_bytes(config, type, kind, tokens);
    bool is_latent = kv_heads == LS_MLA_ATTENTION;
    return (is_latent ? 1 : kv_heads) * head_bytes(config, type, kind, is_latent, tokens);
}

/* The bytes of every value head's matrix and of its convolution's inputs, without room for drafts.
 */
static size_t state_bytes(ls_delta_net_config net) {
    ls_state_layout layout = ls_lay_out_state(
        (ls_state_shape){.key_width = net.key_width, .value_width = net.value_width});
    return (size_t)net.layers * net.value_heads * layout.gates * sizeof(float);
}

/* The bytes if a model without linear attention had it where Qwen3.5 does. If its head widths
 * differ, that of the sliding-window layers is the config's head_dim. */
static size_t hybrid_bytes(const ls_config *config, ls_cache_type type, int tokens) {
    int full_layers = config->layers / LS_USUAL_FULL_ATTENTION_INTERVAL;
    ls_delta_net_config net = ls_delta_net_replacing(
        config->query_heads,
        config->mla.latent ? config->mla.value_width : config->head_widths[LS_SLIDING_WINDOW]);
    net.layers = config->layers - full_layers;
    return state_bytes(net) +
           full_layers * layer_bytes(config, type, LS_OWN_ATTENTION, LS_FULL_ATTENTION, tokens);
}

size_t ls_sequence_bytes(const ls_config *config, ls_cache_type type, int kv_heads, int tokens) {
    if (kv_heads == LS_HYBRID_ATTENTION && config->delta_net.layers == 0)
        return hybrid_bytes(config, type, tokens);
    if (kv_heads == LS_HYBRID_ATTENTION)
        kv_heads = LS_OWN_ATTENTION;
    size_t bytes = 0;
    for (int layer = 0; layer < config->layers; layer++)
        if (config->layer[layer].kv_layer == layer) /* it has a KV cache of its own */
            bytes += layer_bytes(config, type, kv_heads, config->layer[layer].kind, tokens);
    if (kv_heads == LS_OWN_ATTENTION)
        return bytes + state_bytes(config->delta_net);
    return bytes + config->delta_net.layers *
                       layer_bytes(config, type, kv_heads, LS_FULL_ATTENTION, tokens);
}
