#include "engine/checkpoint/reading.h"

#include <stdlib.h>

#include "base/host.h"

enum { PIECE_BYTES = 1 << 19 };

/* A source's tensor, with its scales if it is FP8. */
typedef struct {
    const ls_tensor *tensor, *scales;
    int block_rows, block_columns, blocks_a_row;
    bool transposed;
} origin;

static bool find_scales(const ls_weight_specs *specs, const char *name, int rows, int columns,
                        origin *from, ls_error *error) {
    ls_fp8_config fp8 = specs->config->fp8;
    if (!fp8.present || from->transposed)
        return ls_fail(
            error, "%s: the tensor %s has the type %s, for which config.json has no quantisation",
            from->tensor->path, name, from->tensor->type_name);
    /* Despite its name, an "inverse" scale multiplies the stored numbers too. */
    char *scale_name = ls_format("%s_scale_inv", name);
    if (!ls_checkpoint_find(specs->checkpoint, scale_name))
        scale_name[strlen(scale_name) - strlen("_inv")] = '\0';
    const ls_tensor *found = ls_checkpoint_find(specs->checkpoint, scale_name);
    from->block_rows = fp8.block_rows ? fp8.block_rows : found && found->elements == 1 ? rows : 1;
    from->block_columns = fp8.block_columns ? fp8.block_columns : columns;
    from->blocks_a_row = LS_CEIL_DIV(columns, from->block_columns);
    int scale_rows = LS_CEIL_DIV(rows, from->block_rows);
    /* One number for a row or a tensor is stored under several shapes. */
    bool any_shape = !fp8.block_rows && found && found->elements == scale_rows;
    from->scales = ls_checkpoint_claim(specs->checkpoint, scale_name, any_shape ? -1 : scale_rows,
                                       from->blocks_a_row, error);
    free(scale_name);
    return from->scales;
}

static bool find_origin(const ls_weight_specs *specs, const ls_weight_spec *spec, int source,
                        int item, origin *from, ls_error *error) {
    ls_name name =
        ls_tensor_name(specs, spec->layer, spec->sources[source].module, item, spec->suffix);
    int rows = spec->sources[source].rows.size, columns = spec->columns.size;
    *from = (origin){.transposed = specs->config->transposed && spec->layer >= 0 && columns > 0};
    bool turned = from->transposed || columns == 0;
    from->tensor = ls_checkpoint_claim(specs->checkpoint, name.text, turned ? columns : rows,
                                       turned ? rows : columns, error);
    if (!from->tensor)
        return false;
    if (from->tensor->type == LS_FP8)
        return find_scales(specs, name.text, rows, LS_MAX(columns, 1), from, error);
    return !spec->matrix.scale_columns ||
           ls_fail(error, "%s: the tensor %s is %s, while the first expert's is FP8",
                   from->tensor->path, name.text, from->tensor->type_name);
}

bool ls_check_weight_spec(const ls_weight_specs *specs, const ls_weight_spec *spec,
                          ls_number_type *type, ls_error *error) {
    for (int item = 0; item < (spec->kind == LS_MATRIX ? spec->stack : 1); item++)
        for (int source = 0; source < spec->source_count && spec->sources[source].module;
             source++) {
            origin from;
            if (!find_origin(specs, spec, source, item, &from, error))
                return false;
            if (spec->kind == LS_MATRIX &&
                (from.tensor->type == LS_FP16 || from.tensor->type == LS_FP32))
                *type = from.tensor->type;
        }
    return true;
}

bool ls_read_vector(const ls_weight_specs *specs, const ls_weight_spec *spec, float *values,
                    ls_error *error) {
    bool is_gain = spec->kind == LS_SCALAR || strcmp(spec->suffix, ".weight") == 0;
    for (int source = 0; source < spec->source_count; source++) {
        ls_tensor_slice side = spec->sources[source].rows;
        origin from = {0};
        if (specs->checkpoint && spec->sources[source].module &&
            !find_origin(specs, spec, source, 0, &from, error))
            return false;
        for (int run = 0; run < side.runs; run++, values += side.padded_run) {
            float *to = values + side.lead;
            if (from.tensor && !ls_tensor_read_floats(from.tensor, side.first + run * side.stride,
                                                      side.run, to, error))
                return false;
            for (int i = 0; i < side.run; i++)
                to[i] = from.tensor ? (to[i] + spec->offset) * spec->factor : (float)is_gain;
        }
    }
    return true;
}

/* Consecutive rows of a tensor, on their way to rows of `form`. */
typedef struct {
    origin from;
    ls_tensor_slice columns;
    int tensor_rows;
    size_t first_row;
    int rows;
    ls_matrix form;
    char *numbers;
    float *scales; /* for an 8-bit form */
} piece;

/* For rows that are stored as the form has them: as bytes, or in a type that becomes bf16. */
static bool copy_rows(const piece *part, ls_error *error) {
    const ls_tensor *tensor = part->from.tensor;
    ls_tensor_slice columns = part->columns;
    if (columns.run == columns.padded_run) {
        columns.run = columns.padded_run = columns.runs * columns.run;
        columns.runs = 1;
    }
    size_t first = part->first_row * columns.size, stride = part->form.columns;
    size_t number_bytes = tensor->type == LS_FP8 ? 1 : sizeof(ls_bf16);
    if (columns.run == columns.size && stride == (size_t)columns.size)
        return ls_tensor_read(tensor, first, part->rows * stride, part->numbers, error);

    /* Reading through a few thousand bytes costs less than another call to the system. */
    size_t row_bytes = columns.size * number_bytes;
    bool whole_rows = row_bytes <= (size_t)columns.runs * 8192;
    char *rows = ls_resize(NULL, whole_rows ? LS_MAX(PIECE_BYTES, row_bytes) : 0, 1);
    size_t piece_rows = LS_MAX(PIECE_BYTES / row_bytes, 1);
    memset(part->numbers, 0, part->rows * stride * number_bytes);
    ls_tensor_expect(tensor, first, (size_t)part->rows * columns.size);
    bool ok = true;
    for (size_t row = 0; ok && row < (size_t)part->rows; row++, first += columns.size) {
        if (whole_rows && row % piece_rows == 0)
            ok = ls_tensor_read(tensor, first, LS_MIN(piece_rows, part->rows - row) * columns.size,
                                rows, error);
        for (int run = 0; ok && run < columns.runs; run++) {
            char *to = part->numbers + (row * stride + run * columns.padded_run) * number_bytes;
            size_t column = columns.first + run * columns.run;
            if (whole_rows)
                memcpy(to, rows + row % piece_rows * row_bytes + column * number_bytes,
                       columns.run * number_bytes);
            else
                ok = ls_tensor_read(tensor, first + column, columns.run, to, error);
        }
    }
    free(rows);
    return ok;
}

/* The tensor's column for a local one; in padding, the last before it. */
static int stored_column(ls_tensor_slice columns, int local) {
    int run = LS_MIN(local / columns.padded_run, columns.runs - 1);
    return columns.first + run * columns.run +
           LS_MIN(local - run * columns.padded_run, columns.run - 1);
}

/* [row][count] scales, for local columns that are `pitch` apart. */
static bool gather_scales(const piece *part, int pitch, int count, float *to, ls_error *error) {
    const origin *from = &part->from;
    size_t first = part->first_row / from->block_rows * from->blocks_a_row;
    size_t end = ((part->first_row + part->rows - 1) / from->block_rows + 1) * from->blocks_a_row;
    float *stored = ls_alloc(end - first, sizeof *stored);
    bool ok = ls_tensor_read_floats(from->scales, first, end - first, stored, error);
    for (int i = 0; i < count; i++) {
        int block = stored_column(part->columns, i * pitch) / from->block_columns;
        for (size_t row = 0; row < (size_t)part->rows; row++)
            to[row * count + i] =
                stored[(part->first_row + row) / from->block_rows * from->blocks_a_row + block -
                       first];
    }
    free(stored);
    return ok;
}

static bool widen_rows(const piece *part, ls_error *error) {
    size_t count = (size_t)part->rows * part->form.columns;
    piece bytes = *part;
    bytes.numbers = ls_alloc(count, 1);
    float *scales = ls_alloc(count, sizeof *scales);
    bool ok = copy_rows(&bytes, error) && gather_scales(part, 1, part->form.columns, scales, error);
    for (size_t i = 0; i < count; i++)
        ((ls_bf16 *)part->numbers)[i] =
            ls_to_bf16(ls_from_fp8((uint8_t)bytes.numbers[i]) * scales[i]);
    free(bytes.numbers);
    free(scales);
    return ok;
}

static bool transpose_rows(const piece *part, ls_error *error) {
    ls_tensor_slice columns = part->columns;
    ls_bf16 *to = memset(part->numbers, 0, sizeof *to * part->rows * part->form.columns);
    ls_bf16 *column = ls_alloc(part->rows, sizeof *column);
    bool ok = true;
    for (int i = 0; ok && i < columns.runs * columns.run; i++) {
        ok = ls_tensor_read(part->from.tensor,
                            (size_t)(columns.first + i) * part->tensor_rows + part->first_row,
                            part->rows, column, error);
        for (size_t row = 0; row < (size_t)part->rows; row++)
            to[row * part->form.columns + i / columns.run * columns.padded_run + i % columns.run] =
                column[row];
    }
    free(column);
    return ok;
}

static bool read_piece(const piece *part, ls_error *error) {
    if (part->form.scale_columns)
        return copy_rows(part, error) &&
               gather_scales(part, part->form.scale_columns, ls_row_scales(part->form),
                             part->scales, error);
    return part->from.scales       ? widen_rows(part, error)
           : part->from.transposed ? transpose_rows(part, error)
                                   : copy_rows(part, error);
}

static bool read_sources(const ls_weight_specs *specs, const ls_weight_spec *spec, ls_matrix form,
                         int item, int top, int rows, char *staging, ls_error *error) {
    size_t row_bytes = form.columns * (form.scale_columns ? 1 : sizeof(ls_bf16));
    float *scales = (float *)(staging + rows * row_bytes);
    memset(scales, 0, sizeof *scales * rows * ls_row_scales(form));
    int run_top = 0, staged = top;
    for (int source = 0; source < spec->source_count; source++) {
        ls_tensor_slice side = spec->sources[source].rows;
        piece part = {.columns = spec->columns, .tensor_rows = side.size, .form = form};
        if (!find_origin(specs, spec, source, item, &part.from, error))
            return false;
        for (int run = 0; run < side.runs; run++, run_top += side.padded_run) {
            int first = LS_MAX(run_top + side.lead, top);
            part.rows = LS_MIN(run_top + side.lead + side.run, top + rows) - first;
            if (part.rows <= 0)
                continue;
            part.first_row = side.first + run * side.stride + first - run_top - side.lead;
            part.numbers = staging + (first - top) * row_bytes;
            part.scales = scales + (size_t)(first - top) * ls_row_scales(form);
            memset(staging + (staged - top) * row_bytes, 0, (first - staged) * row_bytes);
            if (!read_piece(&part, error))
                return false;
            staged = first + part.rows;
        }
    }
    memset(staging + (staged - top) * row_bytes, 0, (top + rows - staged) * row_bytes);
    return true;
}

/* A head's up-projection is [plain + value][latent]. Extended to the whole of a cached key, it
 * gives the head's key (`key_row`) and value. */
typedef struct {
    const ls_latent_config *mla;
    ls_latent_widths padded;
    ls_bf16 *stored;
} up_projection;

static ls_bf16 key_weight(const up_projection *up, int key_row, int column) {
    int plain_row = key_row - (up->padded.rotary_start - up->mla->plain_width);
    int rotary_row = key_row - up->padded.rotary_start;
    if (rotary_row >= 0)
        return rotary_row < up->mla->rotary_width && column == up->padded.latent + rotary_row
                   ? ls_to_bf16(1)
                   : 0;
    return plain_row >= 0 && column < up->padded.latent
               ? up->stored[plain_row * up->padded.latent + column]
               : 0;
}

static ls_bf16 value_weight(const up_projection *up, int row, int column) {
    bool inside = row < up->mla->value_width && column < up->padded.latent;
    return inside ? up->stored[(up->mla->plain_width + row) * up->padded.latent + column] : 0;
}

static bool arrange_rows(const ls_model *model, const ls_weight_spec *spec, int item, int top,
                         int rows, ls_bf16 *to, ls_error *error) {
    int run = spec->sources[0].rows.run, heads = model->heads.query.count, loaded = -1;
    up_projection up = {&model->config->mla, model->mla,
                        ls_alloc((size_t)run * model->mla.latent, sizeof *to)};
    bool ok = true;
    for (int row = top; ok && row < top + rows; row++) {
        int key_rows = spec->kind == LS_EXPAND ? heads * up.padded.query : 0;
        bool of_key = row < key_rows;
        int width = of_key ? up.padded.query : up.padded.value,
            own_row = row - (of_key ? 0 : key_rows);
        int head = spec->kind == LS_EXPAND ? own_row / width : item;
        if (head != loaded)
            ok = read_sources(&model->specs, spec, (ls_matrix){NULL, run, up.padded.latent, 0}, 0,
                              head * run, run, (char *)up.stored, error);
        loaded = head;
        for (int column = 0; column < spec->matrix.columns; column++)
            *to++ = spec->kind == LS_ABSORB ? key_weight(&up, column, row)
                    : of_key                ? key_weight(&up, own_row % width, column)
                                            : value_weight(&up, own_row % width, column);
    }
    free(up.stored);
    return ok;
}

bool ls_read_rows(const ls_model *model, const ls_weight_spec *spec, ls_matrix form, int item,
                  int top, int rows, void *staging, ls_error *error) {
    if (spec->kind == LS_MATRIX)
        return read_sources(&model->specs, spec, form, item, top, rows, staging, error);
    return arrange_rows(model, spec, item, top, rows, staging, error);
}
