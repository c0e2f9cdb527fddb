/* Lays out a rank's part of a layer's MLP and of its experts, which are all split along their
 * intermediate dimension. layout_builder.h explains the terms. */
#include "engine/checkpoint/formats.h"
#include "engine/checkpoint/fused_experts.h"
#include "engine/model/layout_builder.h"

/* Returns this rank's share of the intermediate dimension of the MLP that ends in the module
 * `down`. In a quantised model the shares are whole groups, which can be uneven, so the larger
 * shares rotate among the ranks by layer. A deterministic model's `down` has all the groups, so its
 * shares are simply whole tiles. */
static ls_tensor_slice intermediate_slice(const ls_model *model, int layer, const char *down,
                                          int width) {
    ls_module module = {layer, down, LS_NO_EXPERT, model->config->hidden, width};
    int multiple = LS_TILE, share_index = model->rank;
    if (!model->is_deterministic) {
        multiple = ls_column_multiple(&model->specs, module, model->ranks);
        share_index = (model->rank + layer) % model->ranks;
    }
    ls_tensor_slice slice =
        ls_range_slice(width, ls_shard_width(width, multiple, model->ranks, share_index));
    if (ls_module_storage(&model->specs, module).is_scattered) {
        slice.sorted_by = down;
        slice.sorted_width = width;
    }
    return slice;
}

/* Returns the columns of a down projection, given this rank's `own` share of the intermediate
 * dimension. A deterministic model has all of them. */
static ls_tensor_slice down_columns(const ls_model *model, ls_tensor_slice own) {
    ls_tensor_slice all = ls_unsharded_slice(own.full_size);
    all.sorted_by = own.sorted_by;
    all.sorted_width = own.sorted_width;
    return model->is_deterministic ? all : own;
}

/* Returns the sources of an MLP's first matrix: the gate's rows, if it has a gate, and then the up
 * projection's. A checkpoint that fuses the two gives them the same name. */
static ls_weight_spec gate_up_spec(const char *gate, const char *up, ls_tensor_slice intermediate) {
    if (!gate)
        return LS_SPEC_FROM({up, intermediate});
    if (strcmp(gate, up) != 0)
        return LS_SPEC_FROM({gate, intermediate}, {up, intermediate});
    return LS_SPEC_FROM(
        {gate, ls_slice_in_fused_tensor(intermediate, 2 * intermediate.full_size, 0)},
        {up, ls_slice_in_fused_tensor(intermediate, 2 * intermediate.full_size,
                                      intermediate.full_size)});
}

/* The same for a fused tensor in which the gate's rows alternate with the up projection's. */
static ls_weight_spec interleaved_gate_up_spec(const char *module, ls_tensor_slice intermediate) {
    ls_tensor_slice gate = intermediate;
    gate.full_size *= 2;
    gate.first *= 2;
    gate.skipped = 1;
    return LS_SPEC_FROM({module, gate},
                        {module, ls_slice_in_fused_tensor(gate, gate.full_size, 1)});
}

/* Returns the module that has the selection bias: the router, or else the block around it. Where
 * transformers has renamed the router, it has renamed that block too. */
static const char *selection_bias_module(const ls_names *names, const char *router) {
    if (!names->selection_bias)
        return router;
    return strcmp(router, names->router) == 0 ? names->selection_bias : "mlp";
}

/* Adds the norms and scales that side experts have of their own. The router's norm also divides by
 * sqrt(hidden), which is folded into its gain. */
static void add_side_experts_norms(ls_layout_builder *self, ls_layer *layer) {
    const ls_config *config = self->model->config;
    const ls_side_experts_names *names = config->names->side_experts;
    ls_weight_spec *gain =
        ls_add_weight(self, LS_SPEC_FROM({names->router_gain, ls_unsharded_slice(config->hidden)}),
                      LS_VECTOR, "");
    gain->value_factor = 1 / sqrtf((float)config->hidden);
    layer->router_norm.gain = gain->vector;
    layer->expert_scales =
        ls_add_weight(
            self, LS_SPEC_FROM({names->expert_scales, ls_unsharded_slice(config->experts.count)}),
            LS_VECTOR, "")
            ->vector;
    layer->experts_norm = ls_add_norm(self, names->experts_norm, config->hidden);
    layer->experts_output_norm = ls_add_norm(self, names->experts_output_norm, config->hidden);
    layer->dense_output_norm = ls_add_norm(self, names->dense_output_norm, config->hidden);
}

/* Adds the router, which is replicated, and this rank's slice of every routed expert. */
static void add_experts(ls_layout_builder *self, ls_layer *layer) {
    const ls_expert_config *experts = &self->model->config->experts;
    ls_expert_modules modules = ls_find_expert_modules(&self->model->specs, self->layer);
    ls_tensor_slice hidden = ls_unsharded_slice(self->model->config->hidden),
                    intermediate =
                        intermediate_slice(self->model, self->layer, modules.down, experts->width);
    layer->router_norm = layer->experts_norm = layer->mlp_norm;
    if (experts->has_own_norms)
        add_side_experts_norms(self, layer);
    ls_weight_spec router = LS_SPEC_FROM({modules.router, ls_unsharded_slice(experts->count)});
    const char *shared_gate = self->model->config->names->shared_output_gate;
    if (shared_gate) { /* its one row directly follows the router's */
        router.sources[0].rows.padded_run_length = experts->count;
        router.sources[router.source_count++] = (ls_weight_source){
            shared_gate, ls_head_slice(1, (ls_range){0, 1}, 1, /*padded_width=*/1)};
    }
    layer->router.matrix = ls_add_matrix(self, router, hidden, LS_KEPT_IN_BF16);
    if (experts->has_biases)
        layer->router.bias = ls_add_weight(self, router, LS_VECTOR, ".bias")->vector;
    if (experts->sigmoid) {
        router.sources[0].module =
            selection_bias_module(self->model->config->names, modules.router);
        layer->selection_bias =
            ls_add_weight(self, router, LS_VECTOR, ".e_score_correction_bias")->vector;
    }

    ls_weight_spec gate_up = experts->interleaves_gate_up
                                 ? interleaved_gate_up_spec(modules.gate, intermediate)
                                 : gate_up_spec(modules.gate, modules.up, intermediate);
    ls_weight_spec down = LS_SPEC_FROM({modules.down, ls_output_rows(self->model)});
    gate_up.stack = down.stack = experts->count;
    size_t start_bytes = self->arena->used_bytes;
    layer->expert_gate_up = ls_add_matrix(self, gate_up, hidden, LS_LINEAR_LAYER);
    layer->expert_down =
        ls_add_matrix(self, down, down_columns(self->model, intermediate), LS_LINEAR_LAYER);
    if (experts->has_biases) {
        layer->expert_gate_up_bias = ls_add_weight(self, gate_up, LS_VECTOR, "_bias")->vector;
        layer->expert_down_bias = ls_add_weight(self, down, LS_VECTOR, "_bias")->vector;
    }
    self->model->expert_bytes += self->arena->used_bytes - start_bytes;
}

/* Adds a layer's dense MLP, which in a layer with routed experts is usually its shared experts. */
static void add_mlp(ls_layout_builder *self, ls_layer *layer) {
    const ls_config *config = self->model->config;
    const ls_names *names = config->names;
    bool is_shared_experts = layer->config->has_experts && !config->experts.has_own_norms;
    const char *gate = is_shared_experts ? names->shared_gate : names->gate;
    const char *up = is_shared_experts ? names->shared_up : names->up;
    const char *down = is_shared_experts ? names->shared_down : names->down;
    ls_tensor_slice hidden = ls_unsharded_slice(config->hidden);
    ls_tensor_slice intermediate =
        intermediate_slice(self->model, self->layer, down, layer->config->intermediate);
    layer->gate_up =
        ls_add_projection(self, gate_up_spec(gate, up, intermediate), hidden, config->mlp_bias);
    layer->down = ls_add_projection(self, LS_SPEC_FROM({down, ls_output_rows(self->model)}),
                                    down_columns(self->model, intermediate), config->mlp_bias);
}

void ls_add_mlp_weights(ls_layout_builder *self, ls_layer *layer) {
    const ls_config *config = self->model->config;
    const ls_names *names = config->names;
    layer->mlp_norm = ls_add_norm(self, names->mlp_norm, config->hidden);
    if (layer->config->intermediate > 0)
        add_mlp(self, layer);
    if (layer->config->has_experts)
        add_experts(self, layer);
    layer->mlp_output_norm = ls_add_norm(self, names->mlp_output_norm, config->hidden);
}
