/* A projection is one of attention's Q, K, V and output matrices, with its bias as an extra last
 * column. A module is a linear layer as the checkpoint stores it, and may fuse Q, K and V.
 * `config->transposed` marks GPT-2, whose matrices are stored [inputs][outputs]. */
#include "engine/convert/projections.h"

/* A linear module of the checkpoint: a weight tensor and its bias. A fused one holds several
 * projections. */
typedef struct {
    const char *name;
    int first_projection, projection_count; /* among LS_QUERY to LS_OUTPUT */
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
static int list_modules(const ls_weight_specs *specs, int layer, int kv_heads,
                        linear_module modules[LS_PROJECTIONS]) {
    const ls_config *config = specs->config;
    const ls_names *names = config->names;
    const char *module_names[LS_PROJECTIONS] = {names->query, names->key, names->value,
                                                names->output};
    int count = 0;
    for (int i = 0; i < LS_PROJECTIONS; i++) {
        if (!ls_checkpoint_find(
                specs->checkpoint,
                ls_tensor_name(specs, layer, module_names[i], LS_NO_EXPERT, ".weight").text))
            continue;
        if (count == 0 || strcmp(module_names[i], modules[count - 1].name) != 0)
            modules[count++] = (linear_module){
                .name = module_names[i],
                .first_projection = i,
                .inputs = i == LS_OUTPUT ? projection_rows(config, layer, /*kv_heads=*/0, LS_QUERY)
                                         : config->hidden,
                .has_bias = i == LS_OUTPUT ? config->output_bias : config->qkv_bias};
        modules[count - 1].projection_count++;
        modules[count - 1].rows += projection_rows(config, layer, kv_heads, i);
    }
    return count;
}

/* Reads a tensor as fp32 into `to`, whose shape it must have. A vector is read into one column. */
static bool read_tensor(const ls_weight_specs *specs, ls_name name, bool is_vector,
                        ls_scratch *scratch, ls_dense to, ls_error *error) {
    const ls_tensor *tensor =
        ls_checkpoint_claim(specs->checkpoint, name.text, is_vector ? LS_VECTOR_SHAPE : to.rows,
                            is_vector ? to.rows : to.columns, error);
    size_t mark = scratch->count;
    ls_dense contiguous = ls_zeros(scratch, to.rows, to.columns);
    bool ok = tensor && ls_tensor_read_floats(tensor, 0, tensor->elements, contiguous.data, error);
    ls_copy_elements(to, contiguous);
    ls_scratch_rewind(scratch, mark);
    return ok;
}

/* Reads a module, and splits it into the projections that it holds. */
static bool read_module(const ls_weight_specs *specs, int layer, linear_module module,
                        ls_scratch *scratch, ls_projections *result, ls_error *error) {
    const ls_config *config = specs->config;
    ls_dense weights_and_bias = ls_zeros(scratch, module.rows, module.inputs + module.has_bias);
    ls_dense weights = ls_columns(weights_and_bias, 0, module.inputs);
    if (!read_tensor(specs, ls_tensor_name(specs, layer, module.name, LS_NO_EXPERT, ".weight"),
                     /*is_vector=*/false, scratch,
                     config->transposed ? ls_transposed(weights) : weights, error) ||
        (module.has_bias &&
         !read_tensor(specs, ls_tensor_name(specs, layer, module.name, LS_NO_EXPERT, ".bias"),
                      /*is_vector=*/true, scratch, ls_columns(weights_and_bias, module.inputs, 1),
                      error)))
        return false;
    /* Some fused tensors hold Q, K and V of head 0, then those of head 1, and so on. */
    bool interleaved_by_head = config->qkv_interleaved_by_head && module.projection_count > 1;
    int width = result->head_width, first_row = 0;
    for (int part = 0; part < module.projection_count; part++) {
        int rows = projection_rows(config, layer, config->kv_heads, module.first_projection + part);
        ls_dense *to = &result->matrices[module.first_projection + part];
        *to = interleaved_by_head ? ls_zeros(scratch, rows, weights_and_bias.columns)
                                  : ls_rows(weights_and_bias, first_row, rows);
        for (int head = 0; interleaved_by_head && head < config->query_heads; head++)
            ls_copy_elements(
                ls_head_rows(*to, head, width),
                ls_head_rows(weights_and_bias, head * module.projection_count + part, width));
        first_row += rows;
    }
    return true;
}

bool ls_read_projections(const ls_weight_specs *specs, int layer, ls_scratch *scratch,
                         ls_projections *result, ls_error *error) {
    *result = (ls_projections){.head_width = head_width(specs->config, layer)};
    linear_module modules[LS_PROJECTIONS];
    int count = list_modules(specs, layer, specs->config->kv_heads, modules);
    for (int i = 0; i < count; i++)
        if (!read_module(specs, layer, modules[i], scratch, result, error))
            return false;
    return true;
}

void ls_plan_projections(const ls_weight_specs *specs, int layer, int kv_heads, ls_output *output) {
    linear_module modules[LS_PROJECTIONS];
    int count = list_modules(specs, layer, kv_heads, modules);
    for (const linear_module *module = modules; module < modules + count; module++) {
        ls_output_plan_replace(
            output, ls_tensor_name(specs, layer, module->name, LS_NO_EXPERT, ".weight").text,
            module->rows, module->inputs);
        if (module->has_bias)
            ls_output_plan_replace(
                output, ls_tensor_name(specs, layer, module->name, LS_NO_EXPERT, ".bias").text,
                LS_VECTOR_SHAPE, module->rows);
    }
    if (!specs->config->transposed)
        return;
    const ls_names *names = specs->config->names;
    ls_output_plan_transpose(output,
                             ls_tensor_name(specs, layer, names->up, LS_NO_EXPERT, ".weight").text);
    ls_output_plan_transpose(
        output, ls_tensor_name(specs, layer, names->down, LS_NO_EXPERT, ".weight").text);
    /* Old GPT-2 checkpoints store their causal masks as tensors, which GPTBigCode does not have. */
    ls_output_plan_drop(output, ls_tensor_name(specs, layer, "attn", LS_NO_EXPERT, ".bias").text);
    ls_output_plan_drop(output,
                        ls_tensor_name(specs, layer, "attn", LS_NO_EXPERT, ".masked_bias").text);
}

bool ls_write_projections(const ls_weight_specs *specs, int layer,
                          const ls_projections *projections, ls_output *output, ls_error *error) {
    linear_module modules[LS_PROJECTIONS];
    int count =
        list_modules(specs, layer, /*kv_heads=*/0, modules); /* their `rows` are not needed */
    for (const linear_module *module = modules; module < modules + count; module++) {
        ls_name weight = ls_tensor_name(specs, layer, module->name, LS_NO_EXPERT, ".weight");
        ls_name bias = ls_tensor_name(specs, layer, module->name, LS_NO_EXPERT, ".bias");
        for (int i = module->first_projection;
             i < module->first_projection + module->projection_count; i++) {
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
