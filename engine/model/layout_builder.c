#include "engine/model/layout_builder.h"

ls_tensor_slice ls_head_slice(int size, ls_range heads, int width, int padded_width) {
    return (ls_tensor_slice){.full_size = size,
                             .first = heads.first * width,
                             .runs = heads.count,
                             .run_length = width,
                             .run_stride = width,
                             .padded_run_length = padded_width};
}

ls_tensor_slice ls_range_slice(int size, ls_range range) {
    return (ls_tensor_slice){.full_size = size,
                             .first = range.first,
                             .runs = 1,
                             .run_length = range.count,
                             .run_stride = range.count,
                             .padded_run_length = LS_ROUND_UP(range.count, LS_TILE)};
}

ls_tensor_slice ls_unsharded_slice(int size) {
    return ls_range_slice(size, (ls_range){.first = 0, .count = size});
}

ls_tensor_slice ls_joined_slice(int width, int count) {
    return ls_head_slice(count * width, (ls_range){.first = 0, .count = count}, width,
                         LS_ROUND_UP(width, LS_TILE));
}

ls_tensor_slice ls_slice_in_fused_tensor(ls_tensor_slice slice, int size, int offset) {
    slice.full_size = size;
    slice.first += offset;
    return slice;
}

ls_tensor_slice ls_output_rows(const ls_model *model) {
    int hidden = model->config->hidden;
    return model->is_deterministic
               ? ls_range_slice(hidden, ls_shard_width(hidden, LS_TILE, model->ranks, model->rank))
               : ls_unsharded_slice(hidden);
}

ls_weight_spec *ls_add_weight(ls_layout_builder *self, ls_weight_spec spec, ls_weight_kind kind,
                              const char *suffix) {
    spec.kind = kind;
    spec.layer = self->layer;
    spec.suffix = suffix;
    spec.value_factor = 1;
    return ls_weight_specs_add(&self->model->specs, spec, self->arena);
}

ls_matrix ls_add_matrix(ls_layout_builder *self, ls_weight_spec spec, ls_tensor_slice columns,
                        ls_matrix_role role) {
    spec.columns = columns;
    spec.role = role;
    return ls_add_weight(self, spec, LS_MATRIX, ".weight")->matrix;
}

ls_projection ls_add_projection(ls_layout_builder *self, ls_weight_spec spec,
                                ls_tensor_slice columns, bool has_bias) {
    ls_projection result = {.matrix = ls_add_matrix(self, spec, columns, LS_LINEAR_LAYER),
                            .bias = NULL};
    if (has_bias)
        result.bias = ls_add_weight(self, spec, LS_VECTOR, ".bias")->vector;
    return result;
}

ls_norm ls_add_padded_norm(ls_layout_builder *self, const char *module, int width,
                           int padded_width) {
    const ls_config *config = self->model->config;
    ls_weight_spec spec = LS_SPEC_FROM(
        {module, ls_head_slice(width, (ls_range){.first = 0, .count = 1}, width, padded_width)});
    spec.value_offset = module ? config->gain_offset : 1;
    ls_norm norm = {.gain = ls_add_weight(self, spec, LS_VECTOR, ".weight")->vector,
                    .width = width,
                    .epsilon = config->norm_epsilon};
    if (config->layer_norm)
        norm.bias = ls_add_weight(self, spec, LS_VECTOR, ".bias")->vector;
    return norm;
}

ls_norm ls_add_norm(ls_layout_builder *self, const char *module, int width) {
    return module ? ls_add_padded_norm(self, module, width, width) : (ls_norm){0};
}
