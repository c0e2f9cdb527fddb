/* `fields` is the JSON object that is being read. It keeps the first error, and reading goes on
 * after one; the numbers after a key are its default, if it is optional, and its limits. */
#include "engine/config/delta_net.h"

#include <limits.h>

#include "base/host.h"

enum { MAX_HEADS = 1024 };

/* The config's layer_types decides. Without that list, the last layer of every
 * full_attention_interval has full attention. */
static bool has_linear_attention(ls_fields *fields, int layer, int layers) {
    json_t *types = ls_field(fields, "layer_types");
    if (!types)
        return (layer + 1) % ls_field_int(fields, "full_attention_interval", 4, 1, INT_MAX) != 0;
    if (json_array_size(types) != (size_t)layers)
        ls_fields_reject(fields, "layer_types", types, "a list with an entry for each layer");
    const char *type = ls_string_span(json_array_get(types, layer)).text;
    bool is_linear = strcmp(type, "linear_attention") == 0;
    if (!is_linear && strcmp(type, "full_attention") != 0)
        ls_fields_reject(fields, "layer_types", json_array_get(types, layer),
                         "full_attention or linear_attention");
    return is_linear;
}

static void read_sizes(ls_fields *fields, ls_delta_net_config *net) {
    net->key_heads = ls_field_int(fields, "linear_num_key_heads", 16, 1, MAX_HEADS);
    net->value_heads = ls_field_int(fields, "linear_num_value_heads", 32, 1, MAX_HEADS);
    net->key_width = ls_field_int(fields, "linear_key_head_dim", 128, 1, LS_MAX_STATE_WIDTH);
    net->value_width = ls_field_int(fields, "linear_value_head_dim", 128, 1, LS_MAX_STATE_WIDTH);
    net->conv_taps = ls_field_int(fields, "linear_conv_kernel_dim", 4, 1, LS_CONV_TAPS);
    if (!fields->failed && net->value_heads % net->key_heads != 0)
        ls_fields_fail(fields,
                       "linear_num_key_heads (%d) does not divide linear_num_value_heads (%d)",
                       net->key_heads, net->value_heads);
}

void ls_read_delta_net(ls_fields *fields, ls_config *config) {
    for (int index = 0; index < config->layers && !fields->failed; index++) {
        if (!has_linear_attention(fields, index, config->layers))
            continue;
        config->layer[index].kind = LS_LINEAR_ATTENTION;
        config->layer[index].kv_layer = LS_NO_KV_LAYER;
        config->delta_net.layers++;
    }
    if (config->delta_net.layers == 0)
        return;
    read_sizes(fields, &config->delta_net);
    if (config->delta_net.layers == config->layers)
        ls_fields_fail(fields,
                       "none of the %d layers has full attention; a model with only linear "
                       "attention is not supported",
                       config->layers);
    if (config->activation != LS_SILU)
        ls_fields_fail(fields, "linear attention is supported only with the activation silu");
    const char *gate = ls_field_text(fields, "output_gate_type", "silu");
    if (strcmp(gate, "silu") != 0 && strcmp(gate, "swish") != 0)
        ls_fields_fail(fields, "the output_gate_type \"%s\" is not supported; silu and swish are",
                       gate);
}
