/* A quantised matrix keeps its format if it can. In order of preference:
 *   1. its columns stay in place, in the widest groups that each lie within one stored group;
 *   2. its columns are gathered by group, with padding;
 *   3. it is dequantised to bf16.
 * A matrix is scattered if it has an activation order (GPTQ's desc_act), so that a group's columns
 * are not consecutive. */
#include "engine/checkpoint/formats.h"

#include <stdlib.h>

#include "engine/checkpoint/quantise.h"
#include "engine/checkpoint/slices.h"

enum { WIDEST_GROUP = 128 };

static int greatest_common_divisor(int a, int b) {
    while (b) {
        int remainder = a % b;
        a = b;
        b = remainder;
    }
    return a;
}

/* Returns the storage that fits two matrices, which is bf16 if no quantised one does. */
static ls_storage merge(ls_storage a, ls_storage b) {
    bool is_scattered = a.is_scattered || b.is_scattered;
    if (a.format != b.format || (is_scattered && a.group_columns != b.group_columns))
        return (ls_storage){0};
    return (ls_storage){.format = a.format,
                        .group_rows = greatest_common_divisor(a.group_rows, b.group_rows),
                        .group_columns = greatest_common_divisor(a.group_columns, b.group_columns),
                        .has_fp8_activations = a.has_fp8_activations && b.has_fp8_activations,
                        .is_scattered = is_scattered,
                        .order_digest = ls_mix(a.order_digest) + b.order_digest};
}

/* Looks at a module's g_idx, if it has one. If that fails, ls_weights_check will say why. */
static void inspect_column_order(const ls_weight_specs *specs, ls_module module,
                                 ls_storage *storage) {
    ls_stored_matrix stored;
    ls_error ignored;
    if (!ls_find_stored_matrix(specs, module, &stored, &ignored) || !stored.group_indices)
        return;
    int32_t *groups = ls_read_column_groups(&stored, &ignored);
    if (!groups)
        return;
    for (int column = 1; column < module.columns; column++)
        storage->is_scattered |= groups[column] < groups[column - 1];
    if (storage->is_scattered)
        storage->order_digest = ls_digest(0, groups, module.columns * sizeof *groups);
    free(groups);
}

static ls_storage storage_of_one(const ls_weight_specs *specs, ls_module module) {
    ls_scheme scheme = ls_scheme_of(specs, module);
    ls_storage storage = {.format = ls_format_of_packing(scheme.packing),
                          .group_rows = scheme.group_rows,
                          .group_columns = scheme.group_columns,
                          .has_fp8_activations = scheme.has_fp8_activations};
    if (specs->checkpoint)
        inspect_column_order(specs, module, &storage);
    else
        storage.is_scattered = scheme.has_activation_order && scheme.group_columns > 0 &&
                               scheme.group_columns < module.columns;
    return storage;
}

/* A model is laid out many times, once or more for each rank, and may have tens of thousands of
 * experts' modules. So what is slow to work out is cached, as JSON strings of its bytes. */
static bool read_cache(const ls_weight_specs *specs, ls_name key, void *value, size_t bytes) {
    const char *cached =
        json_string_value(json_object_get(specs->config->quantisation.storage_cache, key.text));
    if (cached)
        memcpy(value, cached, bytes);
    return cached;
}

static void write_cache(const ls_weight_specs *specs, ls_name key, const void *value,
                        size_t bytes) {
    json_object_set_new(specs->config->quantisation.storage_cache, key.text,
                        json_stringn_nocheck(value, bytes));
}

ls_storage ls_module_storage(const ls_weight_specs *specs, ls_module module) {
    ls_storage storage = {0};
    if (!specs->config->quantisation.storage_cache || specs->weights == LS_WEIGHTS_BF16)
        return storage;
    ls_name key = ls_tensor_name(specs, module.layer, module.module, LS_NO_EXPERT,
                                 specs->checkpoint ? " stored" : " declared");
    if (read_cache(specs, key, &storage, sizeof storage))
        return storage;
    int experts = strchr(module.module, '*') ? specs->config->experts.count : 1;
    for (module.expert = 0; module.expert < experts; module.expert++) {
        ls_storage next = storage_of_one(specs, module);
        storage = module.expert == 0 ? next : merge(storage, next);
    }
    write_cache(specs, key, &storage, sizeof storage);
    return storage;
}

/* Returns the storage that fits all of a spec's sources. They share one order of columns. */
static ls_storage storage_of_spec(const ls_weight_specs *specs, const ls_weight_spec *spec) {
    ls_storage first = ls_module_storage(specs, ls_source_module(spec, 0, LS_NO_EXPERT)),
               all = first;
    for (int source = 1; source < spec->source_count; source++) {
        ls_storage next = ls_module_storage(specs, ls_source_module(spec, source, LS_NO_EXPERT));
        all = next.order_digest == first.order_digest ? merge(all, next) : (ls_storage){0};
    }
    return all;
}

/* Returns the shape that --weights gives a matrix, if that has fewer bits than `format`. Otherwise
 * it returns a bf16 one. */
static ls_matrix requested_shape(const ls_weight_specs *specs, ls_matrix bf16_shape,
                                 ls_weight_format format, bool is_output_head) {
    ls_matrix requested = ls_quantised_shape(bf16_shape, specs->weights, is_output_head);
    bool is_smaller =
        ls_traits_of(requested.format).element_bits < ls_traits_of(format).element_bits;
    return is_smaller ? requested : bf16_shape;
}

bool ls_may_be_quantised(const ls_weight_specs *specs, ls_module module) {
    return specs->weights == LS_WEIGHTS_FP8 || specs->weights == LS_WEIGHTS_INT4 ||
           ls_module_storage(specs, module).format != LS_FORMAT_BF16;
}

/* Returns the most columns that any rank gets if `width` is cut at multiples of `multiple`. */
static int largest_share(int width, int multiple, int ranks) {
    return LS_MIN(LS_CEIL_DIV(LS_CEIL_DIV(width, multiple), ranks) * multiple, width);
}

int ls_column_multiple(const ls_weight_specs *specs, ls_module module, int ranks) {
    ls_storage storage = ls_module_storage(specs, module);
    ls_matrix requested =
        requested_shape(specs, (ls_matrix){.rows = module.rows, .columns = module.columns},
                        storage.format, /*is_output_head=*/false);
    if (storage.format == LS_FORMAT_BF16 && !ls_is_quantised(requested))
        return LS_TILE;
    int group_columns =
        ls_is_quantised(requested) ? requested.group_columns : storage.group_columns;
    int multiple = LS_TILE;
    if (group_columns > 0 && group_columns != LS_WHOLE_ROW)
        multiple = LS_MAX(greatest_common_divisor(group_columns, WIDEST_GROUP), LS_TILE);
    /* A quantised row is padded to a multiple of LS_SLAB_COLUMNS. Avoiding that padding is worth
     * giving the busiest rank 3% more columns. */
    int share = largest_share(module.columns, multiple, ranks);
    return largest_share(module.columns, LS_SLAB_COLUMNS, ranks) <= share + share / 32
               ? LS_SLAB_COLUMNS
               : multiple;
}

/* Whether each run of `width` columns, counted from the first, has columns of one group only. */
static bool groups_line_up(const int *groups, int columns, int width) {
    for (int first = 0; first < columns; first += width)
        if (ls_index_span(groups + first, LS_MIN(width, columns - first)).count > 1)
            return false;
    return true;
}

/* Returns a spec's matrix in its stored format, with `groups` as its columns' stored groups. It
 * returns the bf16 matrix if gathering would take as much memory as that. */
static ls_matrix fit_groups(const ls_weight_spec *spec, const int *groups) {
    ls_matrix matrix = spec->matrix;
    matrix.format = spec->storage.format;
    if (matrix.format == LS_FORMAT_FP8 && spec->storage.group_columns == 0) {
        matrix.group_columns = LS_WHOLE_ROW;
        return matrix;
    }
    int widest = matrix.format == LS_FORMAT_MXFP4 ? LS_TILE : WIDEST_GROUP;
    /* The experts of a stack are scattered in different ways, and `groups` are the first one's. */
    bool must_gather = spec->storage.is_scattered && !spec->columns.sorted_by && matrix.columns > 0;
    for (matrix.group_columns = widest; matrix.group_columns >= LS_TILE; matrix.group_columns /= 2)
        if (!must_gather && groups_line_up(groups, matrix.columns, matrix.group_columns))
            return matrix;

    ls_matrix smallest = spec->matrix;
    for (matrix.group_columns = widest; matrix.group_columns >= LS_TILE;
         matrix.group_columns /= 2) {
        free(ls_sort_by_group(groups, matrix.columns, matrix.group_columns,
                              &matrix.gathered_columns));
        if (ls_matrix_bytes(matrix) < ls_matrix_bytes(smallest))
            smallest = matrix;
    }
    return smallest;
}

/* Whether every LS_SCALE_BLOCK rows of a spec's FP8 matrix lie within one block of one source. */
static bool shares_scales_in_blocks(const ls_weight_spec *spec) {
    bool holds = spec->matrix.group_columns == LS_SCALE_BLOCK && !spec->matrix.gathered_columns &&
                 spec->storage.group_rows % LS_SCALE_BLOCK == 0;
    int rows = 0;
    for (int source = 0; source < spec->source_count; source++) {
        ls_tensor_slice slice = spec->sources[source].rows;
        bool are_runs_adjacent = slice.run_stride == slice.run_length;
        bool are_runs_whole_blocks =
            slice.run_length % LS_SCALE_BLOCK == 0 && slice.run_stride % LS_SCALE_BLOCK == 0;
        bool keeps_blocks =
            (are_runs_whole_blocks || (are_runs_adjacent && slice.gap.length == 0)) &&
            slice.gap.length % LS_SCALE_BLOCK == 0 && slice.padded_run_length == slice.run_length &&
            !slice.sorted_by && !slice.skipped;
        holds = holds && keeps_blocks && rows % LS_SCALE_BLOCK == 0 &&
                slice.first % LS_SCALE_BLOCK == 0;
        rows += slice.runs * slice.run_length;
    }
    return holds && rows == spec->matrix.rows; /* a row of padding would have scales of zero */
}

/* Names all that fit_groups depends on. Most layers and many ranks have the same. */
static ls_name key_of_fit(const ls_weight_spec *spec) {
    ls_tensor_slice slice = spec->columns;
    ls_storage storage = spec->storage;
    ls_name key;
    snprintf(key.text, sizeof key.text, "%d %d: %d %d %d %d %d %d %d %d: %d %d %d %llx",
             spec->matrix.rows, spec->matrix.columns, slice.full_size, slice.first, slice.runs,
             slice.run_length, slice.run_stride, slice.leading_zeros, slice.padded_run_length,
             slice.sorted_by != NULL, storage.format, storage.group_columns, storage.is_scattered,
             (unsigned long long)storage.order_digest);
    return key;
}

static void keep_stored_format(const ls_weight_specs *specs, ls_weight_spec *spec) {
    spec->storage = storage_of_spec(specs, spec);
    if (spec->storage.format == LS_FORMAT_BF16)
        return;
    ls_name key = key_of_fit(spec);
    if (!read_cache(specs, key, &spec->matrix, sizeof spec->matrix)) {
        int *groups = ls_local_groups(specs, spec, LS_NO_EXPERT, &(ls_error){0});
        if (groups)
            spec->matrix = fit_groups(spec, groups);
        free(groups);
        write_cache(specs, key, &spec->matrix, sizeof spec->matrix);
    }
    if (spec->matrix.format == LS_FORMAT_FP8 && !specs->is_deterministic) {
        spec->matrix.has_block_scales = shares_scales_in_blocks(spec);
        spec->matrix.quantises_activations = spec->storage.has_fp8_activations;
    }
}

void ls_choose_format(const ls_weight_specs *specs, ls_weight_spec *spec) {
    if (spec->role == LS_KEPT_IN_BF16)
        return;
    ls_matrix bf16_shape = spec->matrix;
    bool is_output_head = spec->role == LS_OUTPUT_HEAD;
    /* A tied head is the embedding too, which cannot gather its columns. */
    if (!is_output_head || !specs->config->tied)
        keep_stored_format(specs, spec);
    ls_matrix requested = requested_shape(specs, bf16_shape, spec->matrix.format, is_output_head);
    spec->quantises_on_load = ls_is_quantised(requested);
    if (spec->quantises_on_load)
        spec->matrix = requested;
}
