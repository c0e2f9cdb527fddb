/* The table of packings. A matrix has a row for each output and a column for each input, whichever
 * way round the checkpoint stores it. All packings put the first of several 4-bit numbers in the
 * lowest bits, except for AWQ. */
#include "engine/checkpoint/packings.h"

#include <stdlib.h>

#include "base/host.h"
#include "engine/checkpoint/fused_experts.h"

/* The strings that start with a dot or an underscore follow the module's name in a tensor's. */
typedef struct {
    ls_weight_format format;
    const char *elements, *element_type;
    int cell_bytes;      /* the size of `element_type` */
    ls_grid_order order; /* of the elements. Unless it is LS_ROW_MAJOR, the scales and zero points
                            are column-major. */
    const char *scales, *zero_points, *group_indices;
    int zero_point_offset;
    bool has_whole_groups; /* a row's last group cannot be short */
    /* The elements are [row][group][bytes], and one tensor holds all of a layer's experts. */
    bool is_in_blocks;
} packing_traits;

#define GPTQ_TENSORS                                                                               \
    LS_FORMAT_INT4, ".qweight", "I32", 4, LS_COLUMN_MAJOR,                                         \
        .scales = ".scales", .zero_points = ".qzeros", .group_indices = ".g_idx"

static const packing_traits packings[LS_PACKINGS] = {
    [LS_PACKING_PLAIN] = {LS_FORMAT_BF16, .elements = ".weight"},
    [LS_PACKING_FP8] = {LS_FORMAT_FP8, ".weight", "F8_E4M3", 1, LS_ROW_MAJOR,
                        .scales = ".weight_scale"},
    [LS_PACKING_AWQ] = {LS_FORMAT_INT4, ".qweight", "I32", 4, LS_AWQ_ORDER, .scales = ".scales",
                        .zero_points = ".qzeros", .has_whole_groups = true},
    [LS_PACKING_GPTQ] = {GPTQ_TENSORS, .zero_point_offset = 1},
    [LS_PACKING_GPTQ_V2] = {GPTQ_TENSORS},
    /* Its signed elements and zero points are both stored plus 8, which cancels. */
    [LS_PACKING_COMPRESSED_INT4] = {LS_FORMAT_INT4, ".weight_packed", "I32", 4, LS_ROW_MAJOR,
                                    .scales = ".weight_scale", .zero_points = ".weight_zero_point",
                                    .group_indices = ".weight_g_idx"},
    [LS_PACKING_COMPRESSED_MXFP4] = {LS_FORMAT_MXFP4, ".weight_packed", "U8", 1, LS_ROW_MAJOR,
                                     .scales = ".weight_scale", .has_whole_groups = true},
    [LS_PACKING_MXFP4_BLOCKS] = {LS_FORMAT_MXFP4, "_blocks", "U8", 1, LS_ROW_MAJOR,
                                 .scales = "_scales", .has_whole_groups = true,
                                 .is_in_blocks = true},
};

ls_weight_format ls_format_of_packing(ls_packing packing) {
    return packings[packing].format;
}

/* Whether the module is an expert's, and its tensors hold all of the layer's experts. */
static bool holds_all_experts(ls_module module, const packing_traits *packing) {
    return packing->is_in_blocks ? strchr(module.module, '*') != NULL
                                 : ls_is_fused_experts(module.module);
}

static ls_name tensor_name(const ls_weight_specs *specs, ls_module module,
                           const packing_traits *packing, const char *suffix) {
    return holds_all_experts(module, packing)
               ? ls_all_experts_tensor_name(specs, module.layer, module.module, suffix)
               : ls_tensor_name(specs, module.layer, module.module, module.expert, suffix);
}

/* Returns the tensor with the module's elements if it has that packing's name and type, or NULL. */
static const ls_tensor *find_elements(const ls_weight_specs *specs, ls_module module,
                                      const packing_traits *packing) {
    const ls_tensor *tensor = ls_checkpoint_find(
        specs->checkpoint, tensor_name(specs, module, packing, packing->elements).text);
    if (tensor && !packing->element_type)
        return tensor->type == LS_FP8 ? NULL : tensor;
    return tensor && strcmp(tensor->type_name, packing->element_type) == 0 ? tensor : NULL;
}

/* Returns the set of packings that the module's elements fit, with a bit for each. */
static unsigned fitting_packings(const ls_weight_specs *specs, ls_module module) {
    if (find_elements(specs, module, &packings[LS_PACKING_PLAIN]))
        return 1U << LS_PACKING_PLAIN;
    unsigned set = 0;
    for (int i = LS_PACKING_PLAIN + 1; i < LS_PACKINGS; i++)
        set |= find_elements(specs, module, &packings[i]) ? 1U << i : 0;
    return set;
}

ls_scheme ls_scheme_of(const ls_weight_specs *specs, ls_module module) {
    const ls_schemes *schemes = &specs->config->quantisation.schemes;
    ls_name name = ls_tensor_name(specs, module.layer, module.module, module.expert, "");
    unsigned fitting = specs->checkpoint ? fitting_packings(specs, module) : 0;
    /* If a layer's tensors fit no packing, claiming those of the declared one will say why. */
    ls_scheme scheme = {0};
    if (fitting)
        scheme = ls_scheme_with_packing(schemes, name.text, fitting);
    else if (!specs->checkpoint || module.layer != LS_NO_LAYER)
        scheme = ls_declared_scheme(schemes, name.text);
    /* No tool writes FP8 matrices transposed, as GPT-2's are, so their scales have no known shape.
     */
    return scheme.packing == LS_PACKING_FP8 && specs->config->transposed ? (ls_scheme){0} : scheme;
}

/* The state of ls_find_stored_matrix. */
typedef struct {
    const ls_weight_specs *specs;
    ls_module module;
    const packing_traits *packing;
    ls_error *error;
} finder;

/* Claims the tensor that holds `grid`, and completes the grid. A NULL `type` means any float. */
static bool claim_grid(const finder *self, const char *suffix, const char *type, ls_grid *grid) {
    ls_shape shape = {0};
    bool has_all_experts = holds_all_experts(self->module, self->packing);
    if (has_all_experts)
        shape.sizes[shape.count++] = self->specs->config->experts.count;
    if (grid->order == LS_AWQ_ORDER) {
        shape.sizes[shape.count++] = grid->cells * LS_WORD_NIBBLES;
        shape.sizes[shape.count++] = grid->rows / LS_WORD_NIBBLES;
    } else {
        shape.sizes[shape.count++] = grid->order == LS_ROW_MAJOR ? grid->rows : grid->cells;
        shape.sizes[shape.count++] = grid->order == LS_ROW_MAJOR ? grid->cells : grid->rows;
    }
    if (self->packing->is_in_blocks && strcmp(suffix, self->packing->elements) == 0) {
        enum { BLOCK_BYTES = 16 };
        shape.sizes[shape.count - 1] /= BLOCK_BYTES;
        shape.sizes[shape.count++] = BLOCK_BYTES;
    }
    ls_name name = tensor_name(self->specs, self->module, self->packing, suffix);
    ls_checkpoint *checkpoint = self->specs->checkpoint;
    if (type)
        grid->tensor = ls_checkpoint_claim_packed(checkpoint, name.text, type, grid->cell_bytes,
                                                  shape, self->error);
    else
        grid->tensor = ls_checkpoint_claim_floats(checkpoint, name.text, shape, self->error);
    if (grid->tensor && !type)
        grid->cell_bytes = ls_number_bytes(grid->tensor->type);
    if (has_all_experts)
        grid->first_byte =
            (size_t)self->module.expert * grid->rows * grid->cells * grid->cell_bytes;
    return grid->tensor;
}

static const ls_tensor *find_tensor(const finder *self, const char *suffix) {
    return ls_checkpoint_find(self->specs->checkpoint,
                              tensor_name(self->specs, self->module, self->packing, suffix).text);
}

static bool find_plain_matrix(const finder *self, ls_stored_matrix *stored) {
    for (int i = LS_PACKING_PLAIN + 1; i < LS_PACKINGS; i++) {
        const ls_tensor *quantised = find_elements(self->specs, self->module, &packings[i]);
        if (quantised && !find_elements(self->specs, self->module, self->packing))
            return ls_fail(self->error,
                           "%s: the tensor %s has the type %s, but config.json has no "
                           "quantization_config that this model can use for it",
                           quantised->path, quantised->name, quantised->type_name);
    }
    /* A weight outside the layers is never stored transposed. */
    bool is_transposed = self->specs->config->transposed && self->module.layer != LS_NO_LAYER;
    if (ls_is_fused_experts(self->module.module))
        is_transposed = ls_are_fused_experts_transposed(self->specs, self->module.layer);
    stored->cell_columns = 1;
    stored->elements = (ls_grid){.rows = self->module.rows,
                                 .cells = self->module.columns,
                                 .order = is_transposed ? LS_COLUMN_MAJOR : LS_ROW_MAJOR};
    return claim_grid(self, self->packing->elements, /*type=*/NULL, &stored->elements);
}

/* Claims FP8 scales, which are for each block, row or tensor. */
static bool claim_fp8_scales(const finder *self, ls_scheme scheme, ls_stored_matrix *stored) {
    /* Despite its name, an "inverse" scale multiplies the stored weights too. */
    const char *suffix =
        find_tensor(self, ".weight_scale_inv") ? ".weight_scale_inv" : self->packing->scales;
    const ls_tensor *found = find_tensor(self, suffix);
    if (scheme.group_columns || !found || ls_is_fused_experts(self->module.module) ||
        (found->elements != 1 && found->elements != self->module.rows))
        return claim_grid(self, suffix, /*type=*/NULL, &stored->scales);
    /* Scales for each row or tensor come in several shapes, such as [], [n] and [n, 1]. */
    if (!ls_checkpoint_claim(self->specs->checkpoint, found->name, LS_ANY_SHAPE, 0, self->error))
        return false;
    stored->group_rows = self->module.rows / (int)found->elements;
    stored->scales = (ls_grid){.tensor = found,
                               .rows = (int)found->elements,
                               .cells = 1,
                               .cell_bytes = ls_number_bytes(found->type)};
    return true;
}

/* Claims the scales, the zero points and g_idx. */
static bool claim_groups(const finder *self, ls_scheme scheme, ls_stored_matrix *stored) {
    const packing_traits *packing = self->packing;
    ls_grid_order order = packing->order == LS_ROW_MAJOR ? LS_ROW_MAJOR : LS_COLUMN_MAJOR;
    int rows = self->module.rows, groups = LS_CEIL_DIV(stored->columns, stored->group_columns);
    stored->scales = (ls_grid){.rows = LS_CEIL_DIV(rows, stored->group_rows),
                               .cells = groups,
                               .cell_bytes = 1,
                               .order = order};
    if (packing->format == LS_FORMAT_FP8)
        return claim_fp8_scales(self, scheme, stored);
    if (!claim_grid(self, packing->scales, packing->format == LS_FORMAT_MXFP4 ? "U8" : NULL,
                    &stored->scales))
        return false;

    stored->zero_points = (ls_grid){.rows = LS_CEIL_DIV(rows, LS_WORD_NIBBLES),
                                    .cells = groups,
                                    .cell_bytes = sizeof(uint32_t),
                                    .order = order};
    stored->has_awq_zero_points = packing->order == LS_AWQ_ORDER;
    stored->zero_point_offset = packing->zero_point_offset;
    if (scheme.has_zero_points &&
        !claim_grid(self, packing->zero_points, "I32", &stored->zero_points))
        return false;

    if (!packing->group_indices ||
        !(scheme.has_activation_order || find_tensor(self, packing->group_indices)))
        return true;
    stored->group_indices = ls_checkpoint_claim_packed(
        self->specs->checkpoint,
        tensor_name(self->specs, self->module, packing, packing->group_indices).text, "I32",
        sizeof(int32_t), (ls_shape){.count = 1, .sizes = {stored->columns}}, self->error);
    return stored->group_indices;
}

static bool find_quantised_matrix(const finder *self, ls_scheme scheme, ls_stored_matrix *stored) {
    const packing_traits *packing = self->packing;
    int rows = self->module.rows, columns = self->module.columns;
    stored->group_rows = scheme.group_rows;
    stored->group_columns = scheme.group_columns ? scheme.group_columns : columns;
    if (packing->has_whole_groups && columns % stored->group_columns != 0)
        return ls_fail(self->error,
                       "the quantisation's groups of %d do not divide the %d columns of %s",
                       stored->group_columns, columns, stored->name.text);
    if (packing->order == LS_AWQ_ORDER &&
        (rows % LS_WORD_NIBBLES != 0 || columns % LS_WORD_NIBBLES != 0))
        return ls_fail(self->error, "%s is %d by %d, but AWQ packs only multiples of %d",
                       stored->name.text, rows, columns, LS_WORD_NIBBLES);
    stored->cell_columns = packing->cell_bytes * 8 / ls_traits_of(packing->format).element_bits;
    stored->elements = (ls_grid){.rows = rows,
                                 .cells = LS_CEIL_DIV(columns, stored->cell_columns),
                                 .cell_bytes = packing->cell_bytes,
                                 .order = packing->order};
    return claim_grid(self, packing->elements, packing->element_type, &stored->elements) &&
           claim_groups(self, scheme, stored);
}

bool ls_find_stored_matrix(const ls_weight_specs *specs, ls_module module, ls_stored_matrix *stored,
                           ls_error *error) {
    ls_scheme scheme = ls_scheme_of(specs, module);
    finder self = {specs, module, &packings[scheme.packing], error};
    *stored = (ls_stored_matrix){
        .name = ls_tensor_name(specs, module.layer, module.module, module.expert, ""),
        .columns = module.columns,
        .format = self.packing->format};
    return scheme.packing == LS_PACKING_PLAIN ? find_plain_matrix(&self, stored)
                                              : find_quantised_matrix(&self, scheme, stored);
}

/* Checks that g_idx only reorders the columns: each group has as many as it would have without. */
static bool check_group_indices(const ls_stored_matrix *stored, const int32_t *groups,
                                ls_error *error) {
    const ls_tensor *tensor = stored->group_indices;
    int group_count = stored->scales.cells, *sizes = ls_alloc(group_count, sizeof *sizes);
    bool ok = true;
    for (int column = 0; ok && column < stored->columns; column++) {
        int group = groups[column];
        if (group < 0 || group >= group_count)
            ok = ls_fail(error,
                         "%s: the tensor %s puts column %d in group %d, but there are %d groups",
                         tensor->path, tensor->name, column, group, group_count);
        else if (++sizes[group] >
                 LS_MIN(stored->group_columns, stored->columns - group * stored->group_columns))
            ok = ls_fail(
                error,
                "%s: the tensor %s puts more columns in group %d than fit, with groups of %d",
                tensor->path, tensor->name, group, stored->group_columns);
    }
    free(sizes);
    return ok;
}

/* compressed-tensors starts g_idx as all -1, and leaves it so if it has not reordered the columns.
 */
static bool is_unset(const int32_t *groups, int columns) {
    for (int column = 0; column < columns; column++)
        if (groups[column] != -1)
            return false;
    return true;
}

int32_t *ls_read_column_groups(const ls_stored_matrix *stored, ls_error *error) {
    int32_t *groups = ls_resize(NULL, stored->columns, sizeof *groups);
    const ls_tensor *indices = stored->group_indices;
    bool ok = !indices ||
              ls_tensor_read_bytes(indices, 0, stored->columns * sizeof *groups, groups, error);
    if (ok && (!indices || is_unset(groups, stored->columns))) {
        for (int column = 0; column < stored->columns; column++)
            groups[column] = column / stored->group_columns;
        return groups;
    }
    if (ok && check_group_indices(stored, groups, error))
        return groups;
    free(groups);
    return NULL;
}
