#include "engine/convert/projections.h"

/* A tensor of weights and its bias, and the projections that they hold. */
typedef struct {
    const char *module;
    int first, count;
    int rows, inputs;
    bool biased;
} bundle;

static int head_width(const ls_config *config, int layer) {
    return config->head_widths[config->layer[layer].kind];
}

static int rows_of(const ls_config *config, int layer, int kv_heads, int projection) {
    return projection == LS_OUTPUT ? config->hidden
                                   : (projection == LS_QUERY ? config->query_heads : kv_heads) *
                                         head_width(config, layer);
}

/* Returns how many of them the checkpoint has. */
static int list_bundles(const ls_weight_specs *source, int layer, int kv_heads,
                        bundle bundles[LS_PROJECTIONS]) {
    const ls_config *config = source->config;
    const ls_names *names = config->names;
    const char *modules[LS_PROJECTIONS] = {names->query, names->key, names->value, names->output};
    int count = 0;
    for (int i = 0; i < LS_PROJECTIONS; i++) {
        if (!ls_checkpoint_find(source->checkpoint,
                                ls_tensor_name(source, layer, modules[i], 0, ".weight").text))
            continue;
        if (count == 0 || strcmp(modules[i], bundles[count - 1].module) != 0)
            bundles[count++] = (bundle){
                .module = modules[i],
                .first = i,
                .inputs = i == LS_OUTPUT ? rows_of(config, layer, 0, LS_QUERY) : config->hidden,
                .biased = i == LS_OUTPUT ? config->output_bias : config->qkv_bias};
        bundles[count - 1].count++;
        bundles[count - 1].rows += rows_of(config, layer, kv_heads, i);
    }
    return count;
}

/* `to` gets the tensor's shape; a vector is a column. */
static bool read_tensor(const ls_weight_specs *source, ls_name name, bool vector, ls_pile *pile,
                        ls_dense to, ls_error *error) {
    const ls_tensor *tensor = ls_checkpoint_claim(
        source->checkpoint, name.text, vector ? 0 : to.rows, vector ? to.rows : to.columns, error);
    size_t mark = pile->count;
    ls_dense stored = ls_zeros(pile, to.rows, to.columns);
    bool ok = tensor && ls_tensor_read_floats(tensor, 0, tensor->elements, stored.numbers, error);
    ls_put(to, stored);
    ls_pile_cut(pile, mark);
    return ok;
}

static bool read_bundle(const ls_weight_specs *source, int layer, bundle from, ls_pile *pile,
                        ls_projections *result, ls_error *error) {
    const ls_config *config = source->config;
    ls_dense all = ls_zeros(pile, from.rows, from.inputs + from.biased);
    ls_dense weights = ls_columns(all, 0, from.inputs);
    if (!read_tensor(source, ls_tensor_name(source, layer, from.module, 0, ".weight"), false, pile,
                     config->transposed ? ls_turned(weights) : weights, error) ||
        (from.biased && !read_tensor(source, ls_tensor_name(source, layer, from.module, 0, ".bias"),
                                     true, pile, ls_columns(all, from.inputs, 1), error)))
        return false;
    for (int part = 0, top = 0, width = result->head_width; part < from.count; part++) {
        int rows = rows_of(config, layer, config->kv_heads, from.first + part);
        ls_dense *to = &result->of[from.first + part];
        bool by_head = config->qkv_by_head && from.count > 1;
        *to = by_head ? ls_zeros(pile, rows, all.columns) : ls_rows(all, top, rows);
        for (int head = 0; by_head && head < config->query_heads; head++)
            ls_put(ls_head(*to, head, width), ls_head(all, head * from.count + part, width));
        top += rows;
    }
    return true;
}

bool ls_read_projections(const ls_weight_specs *source, int layer, ls_pile *pile,
                         ls_projections *result, ls_error *error) {
    *result = (ls_projections){.head_width = head_width(source->config, layer)};
    bundle bundles[LS_PROJECTIONS];
    int count = list_bundles(source, layer, source->config->kv_heads, bundles);
    for (int i = 0; i < count; i++)
        if (!read_bundle(source, layer, bundles[i], pile, result, error))
            return false;
    return true;
}

void ls_plan_projections(const ls_weight_specs *source, int layer, int kv_heads,
                         ls_output *output) {
    bundle bundles[LS_PROJECTIONS];
    int count = list_bundles(source, layer, kv_heads, bundles);
    for (const bundle *one = bundles; one < bundles + count; one++) {
        ls_output_replace(output, ls_tensor_name(source, layer, one->module, 0, ".weight").text,
                          one->rows, one->inputs);
        if (one->biased)
            ls_output_replace(output, ls_tensor_name(source, layer, one->module, 0, ".bias").text,
                              0, one->rows);
    }
    if (!source->config->transposed)
        return;
    const ls_names *names = source->config->names;
    ls_output_turn(output, ls_tensor_name(source, layer, names->up, 0, ".weight").text);
    ls_output_turn(output, ls_tensor_name(source, layer, names->down, 0, ".weight").text);
    /* Causal masks, which only that family's old checkpoints store. */
    ls_output_drop(output, ls_tensor_name(source, layer, "attn", 0, ".bias").text);
    ls_output_drop(output, ls_tensor_name(source, layer, "attn", 0, ".masked_bias").text);
}

bool ls_write_projections(const ls_weight_specs *source, int layer,
                          const ls_projections *projections, ls_output *output, ls_error *error) {
    bundle bundles[LS_PROJECTIONS];
    int count = list_bundles(source, layer, 0, bundles);
    for (const bundle *one = bundles; one < bundles + count; one++) {
        ls_name weight = ls_tensor_name(source, layer, one->module, 0, ".weight");
        ls_name bias = ls_tensor_name(source, layer, one->module, 0, ".bias");
        for (int i = one->first; i < one->first + one->count; i++) {
            ls_dense matrix = projections->of[i];
            if (!ls_output_append(output, weight.text, ls_columns(matrix, 0, one->inputs), error) ||
                (one->biased &&
                 !ls_output_append(output, bias.text, ls_turned(ls_columns(matrix, one->inputs, 1)),
                                   error)))
                return false;
        }
    }
    return true;
}
