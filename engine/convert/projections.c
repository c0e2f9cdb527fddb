/* A projection is one of attention's Q, K, V and output matrices, with its bias as an extra last
 * column. A module is a linear layer as the checkpoint stores it, and may fuse Q, K and V.
 * `config->transposed` marks GPT-2, whose matrices are stored [inputs][outputs]. */
#include "engine/convert/projections.h"

/* A linear module of the checkpoint: a weight tensor and its bias. A fused one holds several
 * projections. */
typedef struct {
    const char *name;
    int first, count; /* the projections that it holds, from LS_QUERY to LS_OUTPUT */
    int rows, inputs;
    bool has_bias;
} linear_module;

static int head_width(const ls_config *config, int layer) {
    return config->head_widths[config->layer[layer].kind];
}

/* The rows of one projection's matrix, in a model with `kv_heads` KV heads. */
static int projection_rows(const ls_config *config, int layer, int kv_heads, int projection) {
    if (projection == LS_OUTPUT)
        return config->hidden;
    int heads = projection == LS_QUERY ? config->query_heads : kv_heads;
    return heads * head_width(config, layer);
}

/* Lists the layer's attention modules that the checkpoint has, and returns their number.
 * Consecutive projections with the same module name are fused. `kv_heads` affects only the modules'
 * `rows`. */
static int list_modules(const ls_weight_specs *source, int layer, int kv_heads,
                        linear_module modules[LS_PROJECTIONS]) {
    const ls_config *config = source->config;
    const ls_names *names = config->names;
    const char *module_names[LS_PROJECTIONS] = {names->query, names->key, names->value,
                                                names->output};
    int count = 0;
    for (int i = 0; i < LS_PROJECTIONS; i++) {
        if (!ls_checkpoint_find(source->checkpoint,
                                ls_tensor_name(source, layer, module_names[i], 0, ".weight").text))
            continue;
        if (count == 0 || strcmp(module_names[i], modules[count - 1].name) != 0)
            modules[count++] = (linear_module){
                .name = module_names[i],
                .first = i,
                .inputs =
                    i == LS_OUTPUT ? projection_rows(config, layer, 0, LS_QUERY) : config->hidden,
                .has_bias = i == LS_OUTPUT ? config->output_bias : config->qkv_bias};
        modules[count - 1].count++;
        modules[count - 1].rows += projection_rows(config, layer, kv_heads, i);
    }
    return count;
}

/* Reads a tensor as fp32 into `to`, whose shape it must have. A vector is read into one column. */
static bool read_tensor(const ls_weight_specs *source, ls_name name, bool is_vector,
                        ls_scratch *scratch, ls_dense to, ls_error *error) {
    const ls_tensor *tensor =
        ls_checkpoint_claim(source->checkpoint, name.text, is_vector ? 0 : to.rows,
                            is_vector ? to.rows : to.columns, error);
    size_t mark = scratch->count;
    ls_dense stored = ls_zeros(scratch, to.rows, to.columns);
    bool ok = tensor && ls_tensor_read_floats(tensor, 0, tensor->elements, stored.data, error);
    ls_copy_elements(to, stored);
    ls_scratch_rewind(scratch, mark);
    return ok;
}

/* Reads a module, and splits it into the projections that it holds. */
static bool read_module(const ls_weight_specs *source, int layer, linear_module from,
                        ls_scratch *scratch, ls_projections *result, ls_error *error) {
    const ls_config *config = source->config;
    ls_dense all = ls_zeros(scratch, from.rows, from.inputs + from.has_bias);
    ls_dense weights = ls_columns(all, 0, from.inputs);
    if (!read_tensor(source, ls_tensor_name(source, layer, from.name, 0, ".weight"), false, scratch,
                     config->transposed ? ls_transposed(weights) : weights, error) ||
        (from.has_bias && !read_tensor(source, ls_tensor_name(source, layer, from.name, 0, ".bias"),
                                       true, scratch, ls_columns(all, from.inputs, 1), error)))
        return false;
    /* Some fused tensors hold Q, K and V of head 0, then those of head 1, and so on. */
    bool by_head = config->qkv_by_head && from.count > 1;
    int width = result->head_width, first_row = 0;
    for (int part = 0; part < from.count; part++) {
        int rows = projection_rows(config, layer, config->kv_heads, from.first + part);
        ls_dense *to = &result->matrices[from.first + part];
        *to = by_head ? ls_zeros(scratch, rows, all.columns) : ls_rows(all, first_row, rows);
        for (int head = 0; by_head && head < config->query_heads; head++)
            ls_copy_elements(ls_head_rows(*to, head, width),
                             ls_head_rows(all, head * from.count + part, width));
        first_row += rows;
    }
    return true;
}

bool ls_read_projections(const ls_weight_specs *source, int layer, ls_scratch *scratch,
                         ls_projections *result, ls_error *error) {
    *result = (ls_projections){.head_width = head_width(source->config, layer)};
    linear_module modules[LS_PROJECTIONS];
    int count = list_modules(source, layer, source->config->kv_heads, modules);
    for (int i = 0; i < count; i++)
        if (!read_module(source, layer, modules[i], scratch, result, error))
            return false;
    return true;
}

void ls_plan_projections(const ls_weight_specs *source, int layer, int kv_heads,
                         ls_output *output) {
    linear_module modules[LS_PROJECTIONS];
    int count = list_modules(source, layer, kv_heads, modules);
    for (const linear_module *module = modules; module < modules + count; module++) {
        ls_output_replace(output, ls_tensor_name(source, layer, module->name, 0, ".weight").text,
                          module->rows, module->inputs);
        if (module->has_bias)
            ls_output_replace(output, ls_tensor_name(source, layer, module->name, 0, ".bias").text,
                              0, module->rows);
    }
    if (!source->config->transposed)
        return;
    const ls_names *names = source->config->names;
    ls_output_transpose(output, ls_tensor_name(source, layer, names->up, 0, ".weight").text);
    ls_output_transpose(output, ls_tensor_name(source, layer, names->down, 0, ".weight").text);
    /* Old GPT-2 checkpoints store their causal masks as tensors, which GPTBigCode does not have. */
    ls_output_drop(output, ls_tensor_name(source, layer, "attn", 0, ".bias").text);
    ls_output_drop(output, ls_tensor_name(source, layer, "attn", 0, ".masked_bias").text);
}

bool ls_write_projections(const ls_weight_specs *source, int layer,
                          const ls_projections *projections, ls_output *output, ls_error *error) {
    linear_module modules[LS_PROJECTIONS];
    int count = list_modules(source, layer, 0, modules); /* their `rows` are not needed */
    for (const linear_module *module = modules; module < modules + count; module++) {
        ls_name weight = ls_tensor_name(source, layer, module->name, 0, ".weight");
        ls_name bias = ls_tensor_name(source, layer, module->name, 0, ".bias");
        for (int i = module->first; i < module->first + module->count; i++) {
            ls_dense matrix = projections->matrices[i];
            if (!ls_output_append(output, weight.text, ls_columns(matrix, 0, module->inputs),
                                  error) ||
                (module->has_bias &&
                 !ls_output_append(output, bias.text,
                                   ls_transposed(ls_columns(matrix, module->inputs, 1)), error)))
                return false;
        }
    }
    return true;
}
