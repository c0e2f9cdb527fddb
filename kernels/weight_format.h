/* A weight matrix, and the table of the number formats in which a device can hold one.
 *
 * Checkpoints' packings, such as AWQ and GPTQ, end at the loader, which turns them into these
 * formats. It hands a back end staged rows (ls_staged_rows), and the back end repacks them into a
 * layout of its own, within ls_matrix_bytes. */
#ifndef LOCKSTEP_KERNELS_WEIGHT_FORMAT_H
#define LOCKSTEP_KERNELS_WEIGHT_FORMAT_H

#include <stdbool.h>

#include "base/numbers.h"

/* In a quantised format, each group of consecutive columns in a row has a scale. */
typedef enum {
    LS_FORMAT_BF16,
    LS_FORMAT_FP8,   /* e4m3 * scale, in groups of 32, 64, 128 or LS_WHOLE_ROW columns */
    LS_FORMAT_INT4,  /* (0 to 15 - zero point) * scale, in groups of 32, 64 or 128 columns */
    LS_FORMAT_MXFP4, /* e2m1 * a power of two, in groups of 32 columns */
    LS_FORMATS
} ls_weight_format;

typedef struct {
    const char *name;
    int element_bits;
    int scale_bytes; /* of a group on the device, with its zero point */
} ls_format_traits;

/* The row is chosen without an index, which would put the table into a GPU thread's local memory.
 */
LS_INLINE ls_format_traits ls_traits_of(ls_weight_format format) {
    const ls_format_traits bf16_row = {"bf16", 16, 0}, fp8_row = {"fp8", 8, 4},
                           int4_row = {"int4", 4, 4}, mxfp4_row = {"mxfp4", 4, 1};
    switch (format) {
    case LS_FORMAT_FP8:
        return fp8_row;
    case LS_FORMAT_INT4:
        return int4_row;
    case LS_FORMAT_MXFP4:
        return mxfp4_row;
    default:
        return bf16_row;
    }
}

enum {
    LS_WHOLE_ROW = 1 << 30, /* as `group_columns`: a row has one scale */
    LS_SCALE_BLOCK = 128,   /* the rows, and the columns, of a block that shares one FP8 scale */
    /* A quantised matrix has room for a whole number of slabs of this many columns. */
    LS_SLAB_COLUMNS = 128,
    LS_NO_COLUMN = -1, /* in `column_order`: the column is padding, and its input is zero */
};

/* A scale is finite, may be negative or zero, and is less than LS_MAX_SCALE in magnitude, or
 * in MXFP4, less than LS_MAX_MXFP4_SCALE. A back end may treat one that is below LS_MIN_SCALE in
 * magnitude as zero. */
#define LS_MIN_SCALE 0x1p-60F
#define LS_MAX_SCALE 256.0F
#define LS_MAX_MXFP4_SCALE 65536.0F

/* A weight matrix, in a layout that the back end chooses. Its rows and columns are multiples of
 * LS_TILE, and either may be 0. The last group of a row may be short. A back end may round a
 * dequantised weight to bf16 when it computes, but keeps the weights in their format in memory. */
typedef struct {
    void *data;  /* of ls_matrix_bytes bytes */
    int rows;    /* output features */
    int columns; /* input features */
    ls_weight_format format;
    int group_columns; /* that share a scale; 0 in bf16 */
    /* FP8 only, with groups of LS_SCALE_BLOCK columns: every LS_SCALE_BLOCK rows, counted from the
     * first, have the same scales, and the device stores them once. */
    bool has_block_scales;
    /* The checkpoint was made to run with its activations in the weights' format, scaled for each
     * token and group. A back end may compute so where that is faster. */
    bool quantises_activations;
    /* A quantised matrix's groups need not be runs of consecutive inputs: GPTQ's activation order
     * scatters them, and a shard may start anywhere in one. The matrix then stores
     * `gathered_columns` columns, sorted by group, and stored column j multiplies input
     * column_order[j]. They are 0 and NULL in all other matrices. */
    int gathered_columns;
    const int32_t *column_order;
} ls_matrix;

LS_INLINE bool ls_is_quantised(ls_matrix matrix) {
    return matrix.format != LS_FORMAT_BF16;
}

/* Returns the matrix as it is stored: one that multiplies inputs which have been gathered already.
 */
LS_INLINE ls_matrix ls_after_gather(ls_matrix matrix) {
    if (matrix.gathered_columns)
        matrix.columns = matrix.gathered_columns;
    matrix.gathered_columns = 0;
    matrix.column_order = NULL;
    return matrix;
}

/* Returns the number of groups in each stored row, or 0 for a bf16 matrix. */
LS_INLINE int ls_row_scales(ls_matrix matrix) {
    int columns = ls_after_gather(matrix).columns;
    return ls_is_quantised(matrix) ? LS_CEIL_DIV(columns, matrix.group_columns) : 0;
}

/* Returns the number of rows that have scales of their own on the device. */
LS_INLINE int ls_scales_height(ls_matrix matrix) {
    return matrix.has_block_scales ? LS_CEIL_DIV(matrix.rows, LS_SCALE_BLOCK) : matrix.rows;
}

/* Returns a matrix's size on the device, with its scales but without its `column_order`. */
LS_INLINE size_t ls_matrix_bytes(ls_matrix matrix) {
    ls_format_traits traits = ls_traits_of(matrix.format);
    ls_matrix padded = ls_after_gather(matrix);
    if (ls_is_quantised(matrix))
        padded.columns = LS_ROUND_UP(padded.columns, LS_SLAB_COLUMNS);
    size_t scales = (size_t)ls_scales_height(matrix) * ls_row_scales(padded);
    return (size_t)matrix.rows * padded.columns * traits.element_bits / 8 +
           LS_ROUND_UP(scales * traits.scale_bytes, 128);
}

/* A stack is an array of equally shaped matrices, such as a layer's experts. Returns matrix `index`
 * of the stack that starts with `first`. */
LS_INLINE ls_matrix ls_stacked(ls_matrix first, int index) {
    first.data = (char *)first.data + index * ls_matrix_bytes(first);
    if (first.column_order)
        first.column_order += (size_t)index * first.gathered_columns;
    return first;
}

/* Staged rows are what `upload_rows` takes: some rows' stored elements in row-major order, followed
 * by their scales as fp32, [row][ls_row_scales]. Of two 4-bit elements, the first is in the low
 * half of their byte. An INT4 scale carries its zero point (ls_int4_scale). */
typedef struct {
    uint8_t *elements;
    float *scales;
    size_t row_bytes; /* of a row's elements */
    int row_scales;
} ls_staged_rows;

LS_INLINE ls_staged_rows ls_staged_rows_at(ls_matrix matrix, int rows, const void *staging) {
    size_t row_bytes =
        (size_t)ls_after_gather(matrix).columns * ls_traits_of(matrix.format).element_bits / 8;
    uint8_t *elements = (uint8_t *)staging;
    ls_staged_rows staged = {elements, (float *)(elements + rows * row_bytes), row_bytes,
                             ls_row_scales(matrix)};
    return staged;
}

/* Returns the size of one staged row, with its scales. */
LS_INLINE size_t ls_staged_row_bytes(ls_matrix matrix) {
    return (size_t)ls_after_gather(matrix).columns * ls_traits_of(matrix.format).element_bits / 8 +
           ls_row_scales(matrix) * sizeof(float);
}

/* An INT4 zero point counts in sixteenths, from 0 to 255, so that an element minus its zero point
 * is exact in bf16. It takes the low byte of its scale, whose other 24 bits hold any fp16 or bf16
 * exactly. */
enum { LS_ZERO_POINT_STEPS = 16 };

LS_INLINE float ls_int4_scale(float scale, int zero_point_sixteenths) {
    return ls_bits_float(((ls_float_bits(scale) + 0x80U) & ~0xffU) | zero_point_sixteenths);
}

LS_INLINE float ls_int4_factor(float int4_scale) {
    return ls_bits_float(ls_float_bits(int4_scale) & ~0xffU);
}

LS_INLINE float ls_int4_zero_point(float int4_scale) {
    return (float)(ls_float_bits(int4_scale) & 0xffU) / (int)LS_ZERO_POINT_STEPS;
}

/* Decodes e4m3: a sign, 4 bits of exponent with a bias of 7, and 3 bits of fraction. The two
 * patterns that mean NaN are not treated specially. */
LS_INLINE float ls_e4m3_value(unsigned bits) {
    unsigned exponent = bits >> 3 & 15U, fraction = bits & 7U;
    float magnitude = (float)(exponent ? (8 + fraction) << (exponent - 1) : fraction) * 0x1p-9F;
    return bits & 0x80U ? -magnitude : magnitude;
}

/* Decodes e2m1: a sign, and one of the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6. */
LS_INLINE float ls_e2m1_value(unsigned bits) {
    unsigned exponent = bits >> 1 & 3U, fraction = bits & 1U;
    float magnitude = (float)(exponent ? (2 + fraction) << (exponent - 1) : fraction) * 0.5F;
    return bits & 8U ? -magnitude : magnitude;
}

/* Returns the weight that an element's bits stand for, given its group's staged scale. */
LS_INLINE float ls_dequantise(ls_weight_format format, unsigned bits, float scale) {
    switch (format) {
    case LS_FORMAT_FP8:
        return ls_e4m3_value(bits) * scale;
    case LS_FORMAT_INT4:
        return ((float)bits - ls_int4_zero_point(scale)) * ls_int4_factor(scale);
    case LS_FORMAT_MXFP4:
        return ls_e2m1_value(bits) * scale;
    default:
        return ls_from_bf16((ls_bf16)bits);
    }
}

/* Returns the bits of element `column` of a staged row. */
LS_INLINE unsigned ls_staged_element(ls_weight_format format, const uint8_t *row, int column) {
    switch (ls_traits_of(format).element_bits) {
    case 4:
        return row[column / 2] >> column % 2 * 4 & 15U;
    case 8:
        return row[column];
    default:
        return ((const ls_bf16 *)row)[column];
    }
}

/* Returns the weight in a stored column of a staged row. */
LS_INLINE float ls_staged_weight(ls_matrix matrix, ls_staged_rows staged, size_t row, int column) {
    float scale = ls_is_quantised(matrix)
                      ? staged.scales[row * staged.row_scales + column / matrix.group_columns]
                      : 1;
    return ls_dequantise(
        matrix.format,
        ls_staged_element(matrix.format, staged.elements + row * staged.row_bytes, column), scale);
}

#endif
