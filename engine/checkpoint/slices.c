/* A slice (weight_spec.h) is the rank's part of one dimension of a tensor. A local index counts the
 * places of the padded slice in memory. */
#include "engine/checkpoint/slices.h"

#include <stdlib.h>

#include "base/host.h"

int32_t *ls_sort_by_group(const int *groups, int columns, int multiple, int *count) {
    ls_range span = ls_index_span(groups, columns);
    int *next_place = ls_alloc(span.count, sizeof *next_place); /* first, each group's size */
    for (int column = 0; column < columns; column++)
        if (groups[column] != LS_NO_INDEX)
            next_place[groups[column] - span.first]++;
    *count = 0;
    for (int group = 0; group < span.count; group++) {
        int size = next_place[group];
        next_place[group] = *count;
        *count += LS_ROUND_UP(size, multiple);
    }
    int32_t *order = ls_resize(NULL, *count, sizeof *order);
    for (int i = 0; i < *count; i++)
        order[i] = LS_NO_COLUMN;
    for (int column = 0; column < columns; column++)
        if (groups[column] != LS_NO_INDEX)
            order[next_place[groups[column] - span.first]++] = column;
    free(next_place);
    return order;
}

/* Returns a slice's indices as they would be without `sorted_by`. */
static int *unsorted_indices(ls_tensor_slice slice, ls_range local) {
    int *indices = ls_resize(NULL, local.count, sizeof *indices);
    for (int i = 0; i < local.count; i++)
        indices[i] = LS_NO_INDEX;
    for (int run = 0; run < slice.runs; run++) {
        int start = run * slice.padded_run_length + slice.leading_zeros - local.first;
        int end = LS_MIN(start + slice.run_length, local.count);
        int first = slice.first + run * slice.run_stride;
        if (slice.gap.length > 0)
            first += (slice.gap.earlier_runs + run) / slice.gap.runs_between * slice.gap.length;
        for (int i = LS_MAX(start, 0); i < end; i++)
            indices[i] = first + (i - start) * (1 + slice.skipped);
    }
    return indices;
}

static int32_t *read_groups_of(const ls_weight_specs *specs, ls_module module, ls_error *error) {
    ls_stored_matrix stored;
    return ls_find_stored_matrix(specs, module, &stored, error)
               ? ls_read_column_groups(&stored, error)
               : NULL;
}

/* Replaces each index but LS_NO_INDEX with its entry in `table`. */
static void look_up(int *indices, int count, const int *table) {
    for (int i = 0; i < count; i++)
        indices[i] = indices[i] == LS_NO_INDEX ? LS_NO_INDEX : table[indices[i]];
}

int *ls_slice_indices(const ls_weight_specs *specs, const ls_weight_spec *spec,
                      ls_tensor_slice slice, int expert, ls_range local, ls_error *error) {
    if (!slice.sorted_by)
        return unsorted_indices(slice, local);
    int width = slice.sorted_width;
    int32_t *groups = read_groups_of(
        specs, (ls_module){spec->layer, slice.sorted_by, expert, specs->config->hidden, width},
        error);
    if (!groups)
        return NULL;
    int32_t *order = ls_sort_by_group(groups, width, /*multiple=*/1, &(int){0});
    int *indices = unsorted_indices(slice, local);
    /* In a fused tensor, the gate and the up projection are each sorted. */
    for (int i = 0; i < local.count; i++)
        if (indices[i] != LS_NO_INDEX)
            indices[i] += order[indices[i] % width] - indices[i] % width;
    free(order);
    free(groups);
    return indices;
}

/* Returns a g_idx as GPTQ might have made it, by shuffling that of consecutive groups. */
static int32_t *random_groups(int columns, int group_columns) {
    int32_t *groups = ls_alloc(columns, sizeof *groups);
    for (int column = 0; column < columns; column++) {
        size_t other = (ls_random(columns, column) >> 32) * (column + 1) >> 32;
        groups[column] = groups[other];
        groups[other] = column / group_columns;
    }
    return groups;
}

int *ls_local_groups(const ls_weight_specs *specs, const ls_weight_spec *spec, int expert,
                     ls_error *error) {
    int columns = spec->matrix.columns, group_columns = spec->storage.group_columns;
    int *groups = unsorted_indices(spec->columns, (ls_range){0, columns});
    /* Whole rows take the same memory in any activation order, so a plan need not invent one. */
    bool has_whole_rows = spec->columns.runs * spec->columns.run_length == spec->columns.full_size;
    if (!spec->storage.is_scattered || spec->columns.sorted_by ||
        (!specs->checkpoint && has_whole_rows)) {
        for (int i = 0; i < columns; i++)
            if (groups[i] != LS_NO_INDEX)
                groups[i] = group_columns ? groups[i] / group_columns : 0;
        return groups;
    }
    /* All sources have the same g_idx. */
    int32_t *group_indices = specs->checkpoint
                                 ? read_groups_of(specs, ls_source_module(spec, 0, expert), error)
                                 : random_groups(spec->columns.full_size, group_columns);
    if (!group_indices) {
        free(groups);
        return NULL;
    }
    look_up(groups, columns, group_indices);
    free(group_indices);
    return groups;
}

int32_t *ls_column_order(const ls_weight_specs *specs, const ls_weight_spec *spec, int expert,
                         ls_error *error) {
    int *groups = ls_local_groups(specs, spec, expert, error), count = 0;
    if (!groups)
        return NULL;
    int32_t *order =
        ls_sort_by_group(groups, spec->matrix.columns, spec->matrix.group_columns, &count);
    free(groups);
    if (count == spec->matrix.gathered_columns)
        return order;
    /* Experts hold whole groups, so they all need as many columns as the first did. */
    ls_error_set(error, "the g_idx of %s has changed since the model was laid out",
                 ls_tensor_name(specs, spec->layer, spec->sources[0].module, expert, "").text);
    free(order);
    return NULL;
}

int *ls_stored_columns(const ls_weight_specs *specs, const ls_weight_spec *spec, ls_matrix layout,
                       int expert, ls_error *error) {
    _Static_assert((int)LS_NO_COLUMN == (int)LS_NO_INDEX, "a column_order is a list of indices");
    int *columns =
        ls_slice_indices(specs, spec, spec->columns, expert, (ls_range){0, layout.columns}, error);
    if (!columns || !layout.gathered_columns)
        return columns;
    int32_t *order = ls_column_order(specs, spec, expert, error);
    if (order)
        look_up(order, layout.gathered_columns, columns);
    free(columns);
    return order;
}
