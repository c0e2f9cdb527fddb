/* Reads a rank's part of the checkpoint's tensors into host memory.
 *
 * A weight spec describes one of a rank's weight arrays. Its sources are checkpoint tensors whose
 * rows are concatenated. A slice is the rank's part of one dimension of a tensor, with padding. A
 * stack is an array of matrices, one for each expert or head, and `stack_index` is an index into
 * it.
 */
#include "engine/checkpoint/reading.h"

#include <stdlib.h>

#include "base/host.h"
#include "engine/checkpoint/convolution.h"
#include "engine/checkpoint/fused_experts.h"
#include "engine/checkpoint/quantise.h"
#include "engine/checkpoint/slices.h"
#include "engine/checkpoint/unpacking.h"

static int padded_length(ls_tensor_slice slice) {
    return slice.runs * slice.padded_run_length;
}

static const ls_tensor *claim_vector(const ls_weight_specs *specs, const ls_weight_spec *spec,
                                     int source, ls_error *error) {
    ls_weight_source from = spec->sources[source];
    if (ls_is_fused_experts(from.module))
        return ls_checkpoint_claim(
            specs->checkpoint,
            ls_all_experts_tensor_name(specs, spec->layer, from.module, spec->suffix).text,
            spec->stack, from.rows.full_size, error);
    ls_name name = ls_tensor_name(specs, spec->layer, from.module, LS_NO_EXPERT, spec->suffix);
    return ls_checkpoint_claim(specs->checkpoint, name.text, LS_VECTOR_SHAPE, from.rows.full_size,
                               error);
}

static bool check_matrix(const ls_weight_specs *specs, ls_module module, ls_number_type *type,
                         ls_error *error) {
    ls_stored_matrix stored;
    if (!ls_find_stored_matrix(specs, module, &stored, error))
        return false;
    *type = stored.elements.tensor->type;
    if (!stored.group_indices)
        return true;
    int32_t *groups = ls_read_column_groups(&stored, error);
    bool ok = groups;
    free(groups);
    return ok;
}

bool ls_check_weight_spec(const ls_weight_specs *specs, const ls_weight_spec *spec,
                          ls_number_type *rounded_type, ls_error *error) {
    if (spec->kind == LS_CONVOLUTION)
        return ls_claim_convolution(specs, spec, error) != NULL;
    bool is_vector = spec->kind == LS_VECTOR || spec->kind == LS_SCALAR, ok = true;
    for (int expert = 0; ok && expert < (spec->kind == LS_MATRIX ? spec->stack : 1); expert++)
        for (int source = 0; ok && source < spec->source_count && spec->sources[source].module;
             source++) {
            ls_number_type type = LS_BF16;
            ok = is_vector
                     ? claim_vector(specs, spec, source, error) != NULL
                     : check_matrix(specs, ls_source_module(spec, source, expert), &type, error);
            if (spec->kind == LS_MATRIX && (type == LS_FP16 || type == LS_FP32))
                *rounded_type = type;
        }
    return ok;
}

/* Reads one source of vector `stack_index` into `values`. A source without a module has the neutral
 * value. */
static bool read_vector_source(const ls_weight_specs *specs, const ls_weight_spec *spec, int source,
                               int stack_index, float *values, ls_error *error) {
    ls_weight_source from = spec->sources[source];
    int length = padded_length(from.rows);
    int *indices =
        ls_slice_indices(specs, spec, from.rows, LS_NO_EXPERT, (ls_range){0, length}, error);
    if (!indices)
        return false;
    ls_range span = ls_index_span(indices, length);
    float *stored = ls_alloc(span.count, sizeof *stored);
    const ls_tensor *tensor = from.module ? claim_vector(specs, spec, source, error) : NULL;
    bool ok = !from.module ||
              (tensor &&
               ls_tensor_read_floats(tensor, (size_t)stack_index * from.rows.full_size + span.first,
                                     span.count, stored, error));
    for (int i = 0; i < length; i++)
        if (indices[i] != LS_NO_INDEX)
            values[i] =
                tensor ? (stored[indices[i] - span.first] + spec->value_offset) * spec->value_factor
                       : ls_neutral_value(spec);
    free(stored);
    free(indices);
    return ok;
}

bool ls_read_vector(const ls_weight_specs *specs, const ls_weight_spec *spec, float *values,
                    ls_error *error) {
    if (spec->kind == LS_CONVOLUTION)
        return ls_read_convolution(specs, spec, values, error);
    for (int stack_index = 0; stack_index < spec->stack; stack_index++) {
        float *to = values + (size_t)stack_index * (spec->vector_length / spec->stack);
        for (int source = 0; source < spec->source_count; source++) {
            if (!read_vector_source(specs, spec, source, stack_index, to, error))
                return false;
            to += padded_length(spec->sources[source].rows);
        }
    }
    return true;
}

/* Stages `rows` rows, from `first_row` on, of the matrix that the spec's sources form when their
 * padded slices are concatenated. */
static bool stage_source_rows(const ls_weight_specs *specs, const ls_weight_spec *spec,
                              ls_matrix layout, int stack_index, int first_row, int rows,
                              void *staging, ls_error *error) {
    int *columns = ls_stored_columns(specs, spec, layout, stack_index, error);
    bool ok = columns;
    for (int source = 0, source_start = 0; ok && source < spec->source_count; source++) {
        ls_tensor_slice slice = spec->sources[source].rows;
        int start = LS_MAX(source_start, first_row), end = first_row + rows;
        if (source < spec->source_count - 1) /* the last source gets the matrix's own padding too */
            end = LS_MIN(end, source_start + padded_length(slice));
        ls_range local = {start - source_start, end - start};
        source_start += padded_length(slice);
        if (local.count <= 0)
            continue;
        ls_staged_rows to = ls_staged_rows_at(layout, rows, staging);
        to.elements += (start - first_row) * to.row_bytes;
        to.scales += (size_t)(start - first_row) * to.row_scales;
        ls_stored_matrix from;
        int *source_rows = ls_slice_indices(specs, spec, slice, stack_index, local, error);
        ok = source_rows &&
             ls_find_stored_matrix(specs, ls_source_module(spec, source, stack_index), &from,
                                   error) &&
             ls_unpack_rows(&from, source_rows, local.count, columns, layout, to, error);
        free(source_rows);
    }
    free(columns);
    return ok;
}

/* A row's INT4 elements depend on the other rows of its tile. Where heads end in the middle of a
 * tile, which rows those are depends on how the ranks share the heads. So this quantises each half
 * of a tile alone, as a tile that holds it twice. */
static bool quantise_half_tiles(ls_matrix matrix, int rows, const ls_bf16 *weights, void *staging) {
    _Static_assert(LS_TILE == 2 * LS_HEAD_TILE, "a head is a whole number of half tiles");
    size_t half_elements = (size_t)LS_HEAD_TILE * matrix.columns, halves = rows / LS_HEAD_TILE;
    ls_bf16 *doubled = ls_resize(NULL, 2 * halves, half_elements * sizeof *doubled);
    for (size_t half = 0; half < 2 * halves; half++)
        memcpy(doubled + half * half_elements, weights + half / 2 * half_elements,
               half_elements * sizeof *doubled);
    void *quantised = ls_alloc((size_t)2 * rows, ls_staged_row_bytes(matrix));
    bool ok = ls_quantise_rows(matrix, 2 * rows, doubled, quantised);
    ls_staged_rows from = ls_staged_rows_at(matrix, 2 * rows, quantised);
    ls_staged_rows to = ls_staged_rows_at(matrix, rows, staging);
    for (size_t row = 0; row < (size_t)rows; row += LS_HEAD_TILE) {
        memcpy(to.elements + row * to.row_bytes, from.elements + 2 * row * to.row_bytes,
               LS_HEAD_TILE * to.row_bytes);
        memcpy(to.scales + row * to.row_scales, from.scales + 2 * row * to.row_scales,
               sizeof *to.scales * LS_HEAD_TILE * to.row_scales);
    }
    free(quantised);
    free(doubled);
    return ok;
}

/* Whether a run of any of the spec's sources may end in the middle of a tile. */
static bool has_runs_within_tiles(const ls_weight_spec *spec) {
    for (int source = 0; source < spec->source_count; source++)
        if (spec->sources[source].rows.padded_run_length % LS_TILE != 0)
            return true;
    return false;
}

/* Reads rows as bf16, and quantises them to the format that --weights gave the matrix. */
static bool quantise_source_rows(const ls_weight_specs *specs, const ls_weight_spec *spec,
                                 int stack_index, int first_row, int rows, void *staging,
                                 ls_error *error) {
    ls_matrix bf16_layout = {.rows = spec->matrix.rows, .columns = spec->matrix.columns};
    ls_bf16 *weights = ls_resize(NULL, (size_t)rows * bf16_layout.columns, sizeof *weights);
    bool ok =
        stage_source_rows(specs, spec, bf16_layout, stack_index, first_row, rows, weights, error);
    bool in_halves = specs->is_deterministic && spec->matrix.format == LS_FORMAT_INT4 &&
                     has_runs_within_tiles(spec);
    if (ok &&
        !(in_halves ? quantise_half_tiles : ls_quantise_rows)(spec->matrix, rows, weights, staging))
        ok = ls_fail(
            error,
            "%s%s has a weight that is NaN, infinite or too large for %s; load it with --weights "
            "auto",
            ls_tensor_name(specs, spec->layer, spec->sources[0].module, stack_index, "").text,
            spec->source_count > 1 ? ", or a projection that is fused with it," : "",
            ls_traits_of(spec->matrix.format).name);
    free(weights);
    return ok;
}

/* One head's part of MLA's kv_b_proj, [nope + value][latent]: W_UK and then W_UV. */
typedef struct {
    const ls_latent_config *real_widths;
    ls_latent_widths padded_widths;
    ls_bf16 *head_weights;
} kv_up_projection;

/* Returns an element of the MLA matrix that maps a cached key (the latent, then the RoPE key) to
 * one head's padded key. It is W_UK for the non-RoPE rows, which end at `rotary_start`, and the
 * identity for the RoPE rows. The rows are zero padding, then `nope_width` non-RoPE rows, and then
 * the RoPE rows. `kv_up->head_weights` is the head's W_UK and then its W_UV. */
static ls_bf16 key_weight(const kv_up_projection *kv_up, int row, int column) {
    /* `rotary_row` and `nope_row` are negative for a row before the start of their part.
     */
    int rotary_row = row - kv_up->padded_widths.rotary_start;
    if (rotary_row >= 0) {
        bool on_diagonal = rotary_row < kv_up->real_widths->rotary_width &&
                           column == kv_up->padded_widths.latent + rotary_row;
        return on_diagonal ? ls_to_bf16(1) : 0;
    }
    int nope_row = row - (kv_up->padded_widths.rotary_start - kv_up->real_widths->nope_width);
    bool inside = nope_row >= 0 && column < kv_up->padded_widths.latent;
    return inside ? kv_up->head_weights[nope_row * kv_up->padded_widths.latent + column] : 0;
}

/* Returns an element of one head's W_UV (MLA's value up-projection), or 0 in its padding. In
 * `kv_up->head_weights`, W_UV follows the `nope_width` rows of W_UK. */
static ls_bf16 value_weight(const kv_up_projection *kv_up, int row, int column) {
    bool inside = row < kv_up->real_widths->value_width && column < kv_up->padded_widths.latent;
    return inside ? kv_up->head_weights[(kv_up->real_widths->nope_width + row) *
                                            kv_up->padded_widths.latent +
                                        column]
                  : 0;
}

/* Builds rows of one of MLA's three arrangements of kv_b_proj, which holds each head's key and
 * value up-projections. LS_ABSORB is head `stack_index`'s key matrix, transposed, and LS_VALUE_UP
 * is its value matrix. LS_EXPAND is all heads' key matrices and then all their value matrices. A
 * head's key is as wide as its query. */
static bool build_mla_rows(const ls_model *model, const ls_weight_spec *spec, int stack_index,
                           int first_row, int rows, ls_bf16 *to, ls_error *error) {
    int head_rows = spec->sources[0].rows.run_length;
    ls_matrix head_layout = {.rows = head_rows, .columns = model->mla.latent};
    kv_up_projection kv_up = {.real_widths = &model->config->mla,
                              .padded_widths = model->mla,
                              .head_weights =
                                  ls_alloc((size_t)head_rows * model->mla.latent, sizeof *to)};
    int key_rows =
        spec->kind == LS_EXPAND ? model->heads.query.count * kv_up.padded_widths.query : 0;
    int loaded_head = -1;
    bool ok = true;
    for (int row = first_row; ok && row < first_row + rows; row++) {
        bool is_key = row < key_rows;
        int width = is_key ? kv_up.padded_widths.query : kv_up.padded_widths.value;
        int section_row = is_key ? row : row - key_rows;
        int head = spec->kind == LS_EXPAND ? section_row / width : stack_index;
        if (head != loaded_head)
            ok = stage_source_rows(&model->specs, spec, head_layout, /*stack_index=*/0,
                                   head * head_rows, head_rows, kv_up.head_weights, error);
        loaded_head = head;
        for (int column = 0; column < spec->matrix.columns; column++) {
            if (spec->kind == LS_ABSORB)
                *to++ = key_weight(&kv_up, column, row);
            else if (is_key)
                *to++ = key_weight(&kv_up, section_row % width, column);
            else
                *to++ = value_weight(&kv_up, section_row % width, column);
        }
    }
    free(kv_up.head_weights);
    return ok;
}

bool ls_read_rows(const ls_model *model, const ls_weight_spec *spec, ls_matrix layout,
                  int stack_index, int first_row, int rows, void *staging, ls_error *error) {
    if (spec->quantises_on_load && ls_is_quantised(layout))
        return quantise_source_rows(&model->specs, spec, stack_index, first_row, rows, staging,
                                    error);
    if (spec->kind == LS_MATRIX)
        return stage_source_rows(&model->specs, spec, layout, stack_index, first_row, rows, staging,
                                 error);
    return build_mla_rows(model, spec, stack_index, first_row, rows, staging, error);
}
