/* Only the span of the wanted columns is read: the whole cells from the first of them to the last.
 * An offset is a column's place in that span, and groups are counted from the span's first. */
#include "engine/checkpoint/unpacking.h"

#include <math.h>
#include <stdlib.h>

#include "base/host.h"

/* Rows that need more than a copy pass through a buffer. It fits the CPU's cache, unless few rows
 * at a time would mean short reads. */
enum { BUFFER_BYTES = 1 << 19, COLUMN_MAJOR_BUFFER_BYTES = 16 << 20 };
enum { SYMMETRIC_ZERO_POINT = 8 };

/* Some whole rows of a grid, read in advance. */
typedef struct {
    char *cells;
    int first_row;
    size_t row_bytes;
} grid_rows;

typedef struct {
    const ls_stored_matrix *from;
    ls_matrix layout; /* after any gather */
    ls_range cells;
    int span_columns;
    int *offsets;   /* [layout.columns]; `span_columns` for padding */
    int run_length; /* if the offsets are 0, 1, 2, ... and then padding, their number; otherwise 0
                     */

    /* For a quantised source. */
    ls_range groups;
    int *group_at;      /* [span_columns] */
    int *staged_groups; /* [ls_row_scales(layout)]: the group with each staged scale, or LS_NO_INDEX
                         */
    grid_rows scales, zero_points;
    float element_values[UINT8_MAX + 1];

    /* The current row. The last element and the last weight stay zero, for padding. */
    float *row_scales, *row_zero_points; /* [groups.count] */
    uint8_t *elements;                   /* [span_columns + 1], one in each byte */
    float *weights;                      /* [span_columns + 1] */
} unpacker;

static void free_unpacker(unpacker *self) {
    void *arrays[] = {self->offsets,         self->group_at,          self->staged_groups,
                      self->scales.cells,    self->zero_points.cells, self->row_scales,
                      self->row_zero_points, self->elements,          self->weights};
    for (int i = 0; i < LS_COUNT(arrays); i++)
        free(arrays[i]);
}

/* Works out which cells to read, and where each wanted column is among them. */
static void locate_columns(unpacker *self, const int *columns, ls_range wanted) {
    int cell_columns = self->from->cell_columns;
    self->cells.first = wanted.first / cell_columns;
    self->cells.count = LS_CEIL_DIV(wanted.first + wanted.count, cell_columns) - self->cells.first;
    self->span_columns = self->cells.count * cell_columns;
    int first_column = self->cells.first * cell_columns, span_columns = self->span_columns,
        in_place = 0;
    int *offsets = self->offsets = ls_resize(NULL, self->layout.columns, sizeof *offsets);
    for (int i = 0, count = self->layout.columns; i < count; i++) {
        offsets[i] = columns[i] == LS_NO_INDEX ? span_columns : columns[i] - first_column;
        in_place += columns[i] == first_column + i;
    }
    self->run_length = in_place == span_columns ? span_columns : 0;
    self->elements = ls_alloc(span_columns + 1, sizeof *self->elements);
    self->weights = ls_alloc(span_columns + 1, sizeof *self->weights);
}

/* Works out the group of each column of the span, and the group behind each staged scale. */
static bool locate_groups(unpacker *self, ls_error *error) {
    const ls_stored_matrix *from = self->from;
    int32_t *groups = ls_read_column_groups(from, error);
    if (!groups)
        return false;
    int first_column = self->cells.first * from->cell_columns;
    int real_columns = LS_MIN(self->span_columns, from->columns - first_column);
    self->groups = ls_index_span(groups + first_column, real_columns);
    self->group_at = ls_alloc(self->span_columns, sizeof *self->group_at);
    for (int i = 0; i < real_columns; i++)
        self->group_at[i] = groups[first_column + i] - self->groups.first;
    free(groups);

    int staged_scales = ls_row_scales(self->layout);
    self->staged_groups = ls_alloc(staged_scales, sizeof *self->staged_groups);
    for (int i = 0; i < staged_scales; i++)
        self->staged_groups[i] = LS_NO_INDEX;
    for (int i = 0; staged_scales > 0 && i < self->layout.columns; i++)
        if (self->offsets[i] < self->span_columns)
            self->staged_groups[i / self->layout.group_columns] = self->group_at[self->offsets[i]];
    return true;
}

/* Reads the span's groups from a grid in which `rows_per_cell` of the matrix's rows share a cell.
 */
static bool read_group_cells(const unpacker *self, ls_grid grid, ls_range rows, int rows_per_cell,
                             grid_rows *to, ls_error *error) {
    to->first_row = rows.first / rows_per_cell;
    to->row_bytes = (size_t)self->groups.count * grid.cell_bytes;
    int count = LS_CEIL_DIV(rows.first + rows.count, rows_per_cell) - to->first_row;
    int *grid_row_numbers = ls_resize(NULL, count, sizeof *grid_row_numbers);
    for (int i = 0; i < count; i++)
        grid_row_numbers[i] = to->first_row + i;
    to->cells = ls_resize(NULL, count, to->row_bytes);
    bool ok =
        ls_read_grid(grid, grid_row_numbers, count, self->groups, to->cells, to->row_bytes, error);
    free(grid_row_numbers);
    return ok;
}

static const void *cells_of_row(grid_rows rows, int row) {
    return rows.cells + (row - rows.first_row) * rows.row_bytes;
}

/* Reads what a quantised source has besides its elements, for a range of rows. */
static bool read_groups(unpacker *self, ls_range rows, ls_error *error) {
    const ls_stored_matrix *from = self->from;
    if (!locate_groups(self, error))
        return false;
    self->row_scales = ls_alloc(self->groups.count, sizeof *self->row_scales);
    self->row_zero_points = ls_alloc(self->groups.count, sizeof *self->row_zero_points);
    for (int i = 0; from->format == LS_FORMAT_INT4 && i < self->groups.count; i++)
        self->row_zero_points[i] = SYMMETRIC_ZERO_POINT;
    for (unsigned bits = 0; bits < 1U << ls_traits_of(from->format).element_bits; bits++)
        self->element_values[bits] = ls_dequantise(from->format, bits, 1);
    return read_group_cells(self, from->scales, rows, from->group_rows, &self->scales, error) &&
           (!from->zero_points.tensor ||
            read_group_cells(self, from->zero_points, rows, LS_WORD_NIBBLES, &self->zero_points,
                             error));
}

/* Sets the current row's scales and zero points. */
static bool decode_groups(unpacker *self, int row, ls_error *error) {
    const ls_stored_matrix *from = self->from;
    const ls_tensor *tensor = from->scales.tensor;
    const uint8_t *stored = cells_of_row(self->scales, row / from->group_rows);
    float *scales = self->row_scales;
    int count = self->groups.count;
    if (from->format == LS_FORMAT_MXFP4) /* a byte is biased as an fp32's exponent is */
        for (int i = 0; i < count; i++)
            scales[i] = ls_bits_float((uint32_t)stored[i] << 23);
    else
        ls_widen_numbers(tensor->type, stored, count, scales);
    float limit = from->format == LS_FORMAT_MXFP4 ? LS_MAX_MXFP4_SCALE : LS_MAX_SCALE;
    /* The margin allows for the rounding in ls_int4_scale. */
    for (int i = 0; i < count; i++)
        if (!(fabsf(scales[i]) < limit * (1 - 0x1p-16F)))
            return ls_fail(error,
                           "%s: the tensor %s has the scale %g; a scale must be finite, and less "
                           "than %g in magnitude",
                           tensor->path, tensor->name, scales[i], limit);

    if (from->zero_points.tensor) {
        const uint32_t *words = cells_of_row(self->zero_points, row / LS_WORD_NIBBLES);
        int shift = 4 * (from->has_awq_zero_points ? ls_awq_nibble(row) : row % LS_WORD_NIBBLES);
        /* GPTQModel subtracts the offsets from a whole word, so a zero point of 0 borrows from its
         * neighbour. Adding them to the whole word undoes that. */
        uint32_t offsets = from->zero_point_offset * 0x11111111U;
        for (int i = 0; i < count; i++)
            self->row_zero_points[i] = (float)(int)((words[i] + offsets) >> shift & 15);
    }
    return true;
}

static void stage_scales(const unpacker *self, float *to, int count) {
    bool has_zero_points = self->layout.format == LS_FORMAT_INT4;
    for (int i = 0; i < count; i++) {
        int group = self->staged_groups[i];
        if (group == LS_NO_INDEX)
            to[i] = 0;
        else if (has_zero_points)
            to[i] = ls_int4_scale(self->row_scales[group],
                                  (int)self->row_zero_points[group] * LS_ZERO_POINT_STEPS);
        else
            to[i] = self->row_scales[group];
    }
}

/* Gives each quantised element of a row's cells a byte of its own, in `self->elements`. */
static void spread_elements(const unpacker *self, const uint8_t *restrict cells) {
    uint8_t *restrict elements = self->elements;
    size_t count = self->span_columns;
    if (ls_traits_of(self->from->format).element_bits == 8) {
        memcpy(elements, cells, count);
        return;
    }
    for (size_t i = 0; i < count / 2; i++) {
        elements[2 * i] = cells[i] & 15;
        elements[2 * i + 1] = cells[i] >> 4;
    }
}

/* Stages a row's elements in their own format. */
static void gather_elements(const unpacker *self, const uint8_t *cells, uint8_t *restrict to) {
    spread_elements(self, cells);
    const uint8_t *elements = self->elements;
    const int *offsets = self->offsets;
    size_t count = self->layout.columns;
    if (ls_traits_of(self->layout.format).element_bits == 8)
        for (size_t i = 0; i < count; i++)
            to[i] = elements[offsets[i]];
    else
        for (size_t i = 0; i < count / 2; i++)
            to[i] = elements[offsets[2 * i]] | elements[offsets[2 * i + 1]] << 4;
}

/* Stages a row's weights as bf16. */
static void gather_weights(const unpacker *self, const uint8_t *cells, ls_bf16 *restrict to) {
    float *restrict weights = self->weights;
    if (self->from->format == LS_FORMAT_BF16) {
        ls_widen_numbers(self->from->elements.tensor->type, cells, self->span_columns, weights);
    } else {
        spread_elements(self, cells);
        for (int i = 0; i < self->span_columns; i++) {
            int group = self->group_at[i];
            weights[i] = (self->element_values[self->elements[i]] - self->row_zero_points[group]) *
                         self->row_scales[group];
        }
    }
    for (int i = 0; i < self->run_length; i++)
        to[i] = ls_to_bf16(weights[i]);
    for (int i = self->run_length; i < self->layout.columns; i++)
        to[i] = ls_to_bf16(weights[self->offsets[i]]);
}

/* The kernels would read e4m3's two NaN bytes as ordinary numbers. */
static bool check_no_fp8_nan(const unpacker *self, int row, const uint8_t *cells, ls_error *error) {
    const ls_tensor *tensor = self->from->elements.tensor;
    bool has_nan =
        self->from->format == LS_FORMAT_FP8 &&
        (memchr(cells, 0x7f, self->span_columns) || memchr(cells, 0xff, self->span_columns));
    return !has_nan || ls_fail(error, "%s: the tensor %s has a weight that is NaN, in row %d",
                               tensor->path, tensor->name, row);
}

/* Finishes staged row `index`, which is the stored row `row`. Its `cells` have been read, either
 * into a buffer or straight into their place. */
static bool finish_row(unpacker *self, int row, const uint8_t *cells, ls_staged_rows to,
                       size_t index, ls_error *error) {
    uint8_t *elements = to.elements + index * to.row_bytes;
    float *scales = to.scales + index * to.row_scales;
    if (row == LS_NO_INDEX) {
        memset(elements, 0, to.row_bytes);
        memset(scales, 0, to.row_scales * sizeof *scales);
        return true;
    }
    if (self->staged_groups) { /* the source is quantised */
        if (!decode_groups(self, row, error) || !check_no_fp8_nan(self, row, cells, error))
            return false;
        stage_scales(self, scales, to.row_scales);
    }
    size_t read_bytes = (size_t)self->cells.count * self->from->elements.cell_bytes;
    if (cells == elements)
        memset(elements + read_bytes, 0, to.row_bytes - read_bytes);
    else if (ls_is_quantised(self->layout))
        gather_elements(self, cells, elements);
    else
        gather_weights(self, cells, (ls_bf16 *)elements);
    return true;
}

static bool read_elements(unpacker *self, const int *rows, int count, ls_staged_rows to,
                          ls_error *error) {
    ls_grid grid = self->from->elements;
    bool is_copy =
        self->run_length > 0 && (ls_is_quantised(self->layout) || grid.tensor->type == LS_BF16);
    size_t row_bytes = is_copy ? to.row_bytes : (size_t)self->cells.count * grid.cell_bytes;
    size_t buffer_bytes = grid.order == LS_ROW_MAJOR ? BUFFER_BYTES : COLUMN_MAJOR_BUFFER_BYTES;
    /* Every batch of scattered rows would pass over the whole tensor, so they make one batch. */
    bool is_one_batch =
        is_copy || (grid.order != LS_ROW_MAJOR && ls_index_span(rows, count).count > count);
    int batch_rows =
        is_one_batch ? count : (int)LS_MIN((size_t)count, buffer_bytes / row_bytes + 1);
    uint8_t *cells = is_copy ? to.elements : ls_resize(NULL, batch_rows, row_bytes);
    bool ok = true;
    for (int first = 0; ok && first < count; first += batch_rows) {
        int batch = LS_MIN(batch_rows, count - first);
        ok = ls_read_grid(grid, rows + first, batch, self->cells, cells, row_bytes, error);
        for (int i = 0; ok && i < batch; i++)
            ok = finish_row(self, rows[first + i], cells + i * row_bytes, to, first + i, error);
    }
    if (!is_copy)
        free(cells);
    return ok;
}

bool ls_unpack_rows(const ls_stored_matrix *from, const int *rows, int count, const int *columns,
                    ls_matrix layout, ls_staged_rows to, ls_error *error) {
    unpacker self = {.from = from, .layout = ls_after_gather(layout)};
    ls_range row_span = ls_index_span(rows, count),
             column_span = ls_index_span(columns, self.layout.columns);
    if (row_span.count == 0 || column_span.count == 0) {
        for (int i = 0; i < count; i++)
            finish_row(&self, LS_NO_INDEX, NULL, to, i, error);
        return true;
    }
    locate_columns(&self, columns, column_span);
    bool ok = (from->format == LS_FORMAT_BF16 || read_groups(&self, row_span, error)) &&
              read_elements(&self, rows, count, to, error);
    free_unpacker(&self);
    return ok;
}
