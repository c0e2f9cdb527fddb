/* Most families with experts are published both fused and with tensors for each expert, and some
 * checkpoints mix the two. So the tensors decide, layer by layer. */
#include "engine/checkpoint/fused_experts.h"

static const ls_expert_modules fused_modules[] = {
    {.gate = "mlp.experts.gate_up_proj[*]", .down = "mlp.experts.down_proj[*]"},
    {.gate = "experts.gate_up_proj[*]", .down = "experts.down_proj[*]"},
};

/* transformers 5 gives Mixtral's router this name when it saves the experts fused. */
#define USUAL_ROUTER "mlp.gate"

ls_name ls_all_experts_tensor_name(const ls_weight_specs *specs, int layer, const char *module,
                                   const char *suffix) {
    const char *marker = ls_is_fused_experts(module) ? "[*]" : ".*", *at = strstr(module, marker);
    ls_name all_experts;
    snprintf(all_experts.text, sizeof all_experts.text, "%.*s%s", (int)(at - module), module,
             at + strlen(marker));
    if (strncmp(suffix, ".weight", strlen(".weight")) == 0)
        suffix += strlen(".weight");
    return ls_tensor_name(specs, layer, all_experts.text, LS_NO_EXPERT, suffix);
}

static const ls_tensor *find_fused_tensor(const ls_weight_specs *specs, int layer,
                                          const char *module, const char *suffix) {
    return ls_checkpoint_find(specs->checkpoint,
                              ls_all_experts_tensor_name(specs, layer, module, suffix).text);
}

ls_expert_modules ls_find_expert_modules(const ls_weight_specs *specs, int layer) {
    const ls_names *names = specs->config->names;
    for (int i = 0; specs->checkpoint && i < LS_COUNT(fused_modules); i++) {
        ls_expert_modules fused = fused_modules[i];
        if (!find_fused_tensor(specs, layer, fused.gate, "") &&
            !find_fused_tensor(specs, layer, fused.gate, "_blocks"))
            continue;
        ls_name usual_router = ls_tensor_name(specs, layer, USUAL_ROUTER, LS_NO_EXPERT, ".weight");
        fused.router =
            ls_checkpoint_find(specs->checkpoint, usual_router.text) ? USUAL_ROUTER : names->router;
        fused.up = fused.gate;
        return fused;
    }
    return (ls_expert_modules){names->router, names->expert_gate, names->expert_up,
                               names->expert_down};
}

/* Whether the shape of a fused tensor shows that its matrices, of `rows` by `columns`, are
 * transposed. A square one's shape does not. */
static bool has_transposed_shape(const ls_weight_specs *specs, int layer, const char *module,
                                 int rows, int columns) {
    const ls_tensor *tensor = find_fused_tensor(specs, layer, module, "");
    return tensor && rows != columns &&
           ls_tensor_has_shape(tensor,
                               (ls_shape){3, {specs->config->experts.count, columns, rows}});
}

/* The two matrices cannot both be square. */
bool ls_are_fused_experts_transposed(const ls_weight_specs *specs, int layer) {
    ls_expert_modules modules = ls_find_expert_modules(specs, layer);
    int hidden = specs->config->hidden, width = specs->config->experts.width;
    return has_transposed_shape(specs, layer, modules.gate, 2 * width, hidden) ||
           has_transposed_shape(specs, layer, modules.down, hidden, width);
}
