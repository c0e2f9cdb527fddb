/* A host matrix holds its elements in row-major order. They are bf16 if `scale_columns` is 0.
 * Otherwise they are FP8 (e4m3), and are followed by each row's fp32 scales, one for every
 * `scale_columns` columns. */
#include "kernels/selftest/matrix.h"

enum { E4M3_SIGN = 0x80, E4M3_LARGEST = 0x7e, E4M3_LARGEST_SUBNORMAL = 0x07 };

/* Decodes an FP8 byte that is not NaN: a sign, 4 bits of exponent with a bias of 7, and 3 bits of
 * fraction. */
static double e4m3_value(int bits) {
    int exponent = bits >> 3 & 15, fraction = bits & 7;
    double magnitude = (exponent ? (8 + fraction) << (exponent - 1) : fraction) * 0x1p-9;
    return bits & E4M3_SIGN ? -magnitude : magnitude;
}

/* Returns the size of the elements of `rows` rows, without their scales. */
static size_t bytes_of_rows(ls_matrix matrix, int rows) {
    return (size_t)rows * matrix.columns * (matrix.scale_columns ? 1 : sizeof(ls_bf16));
}

static void *row_elements(ls_matrix host, int row) {
    return (char *)host.data + bytes_of_rows(host, row);
}

static float *row_scales(ls_matrix host, int row) {
    return (float *)row_elements(host, host.rows) + row * ls_row_scales(host);
}

/* Fills a row of FP8 weights and its scales, so that the largest weights are about `bound`. Errors
 * in small weights would vanish beside large ones, so each row takes its bytes from one of
 * `ranges`, and some rows are wholly subnormal. */
static void fill_fp8_row(ls_matrix host, int row, double bound) {
    static const int ranges[][2] = {
        {0x68, E4M3_LARGEST}, {0, E4M3_LARGEST_SUBNORMAL}, {0, E4M3_LARGEST}, {0, 0x17}};
    const int *range = ranges[random_between(0, LS_COUNT(ranges) - 1)];
    uint8_t *bytes = row_elements(host, row);
    for (int i = 0; i < host.columns; i++) {
        int magnitude_and_sign = random_between(2 * range[0], 2 * range[1] + 1);
        bytes[i] = (uint8_t)(magnitude_and_sign / 2 + magnitude_and_sign % 2 * E4M3_SIGN);
    }
    for (int i = 0; i < ls_row_scales(host); i++)
        row_scales(host, row)[i] = (float)((1 + random_float(0.7)) * bound / e4m3_value(range[1]));
}

ls_matrix random_matrices(int rows, int columns, int scale_columns, int count) {
    ls_matrix first = {NULL, rows, columns, scale_columns};
    double bound = 2 / sqrt(LS_MAX(columns, 1));
    first.data = scale_columns ? host_array(count, ls_matrix_bytes(first))
                               : random_bf16s((size_t)count * rows * columns, bound);
    for (int i = 0; scale_columns && i < count * rows; i++)
        fill_fp8_row(ls_stacked(first, i / rows), i % rows, bound);
    return first;
}

/* Uploads a matrix in pieces of random height, from the last rows to the first, so that a piece
 * that writes past its end corrupts one that is already there. */
static void upload_pieces(ls_matrix to, ls_matrix host) {
    for (int end = host.rows; end > 0;) {
        int first = LS_TILE * random_between(0, end / LS_TILE - 1);
        ls_matrix piece = host;
        piece.rows = end - first;
        piece.data = staging_array(ls_matrix_bytes(piece), 1);
        memcpy(piece.data, row_elements(host, first), bytes_of_rows(host, piece.rows));
        memcpy(row_scales(piece, 0), row_scales(host, first),
               sizeof(float) * piece.rows * ls_row_scales(host));
        RUN(upload_rows, to, first, piece.rows, piece.data);
        end = first;
    }
}

ls_matrix uploaded_matrices(ls_matrix host, int count) {
    ls_matrix first = host;
    first.data = poisoned_device_array(count, ls_matrix_bytes(host));
    for (int i = count - 1; i >= 0; i--)
        upload_pieces(ls_stacked(first, i), ls_stacked(host, i));
    wait_for_device();
    return first;
}

ls_matrix uploaded_random_matrix(int rows, int columns) {
    return uploaded_matrices(random_matrices(rows, columns, 0, 1), 1);
}

bounded_value reference_row_dot(ls_matrix host, int row, const bounded_value *x) {
    const void *elements = row_elements(host, row);
    const float *scales = row_scales(host, row);
    reference_sum sum = {0};
    double squared_error = 0;
    for (int i = 0; i < host.columns; i++) {
        double weight = 0;
        if (host.scale_columns)
            weight = e4m3_value(((const uint8_t *)elements)[i]) * scales[i / host.scale_columns];
        else
            weight = ls_from_bf16(((const ls_bf16 *)elements)[i]);
        add_term(&sum, weight * x[i].value);
        double error = weight * x[i].error;
        squared_error += error * error;
    }
    /* A back end may round dequantised weights to bf16. */
    double weight_rounding = host.scale_columns ? rounded_terms_error(&sum) : 0;
    return (bounded_value){sum.value, hypot(sqrt(squared_error), weight_rounding) +
                                          FP32_SLACK * sum.sum_of_magnitudes};
}

bounded_value add_to_sum(bounded_value sum, double addend, int terms) {
    /* The fp32 roundings of the additions accumulate as a random walk. */
    return (bounded_value){sum.value + addend,
                           sum.error + 0x1p-22 * sqrt(terms + 1) * fabs(addend)};
}

static double activated(ls_activation activation, double y) {
    if (activation == LS_SILU)
        return y / (1 + exp(-y));
    if (activation == LS_GELU)
        return y / 2 * erfc(-y / sqrt(2));
    return y / 2 * (1 + tanh(sqrt(2 / acos(-1)) * (y + 0.044715 * y * y * y)));
}

/* Returns how far the activation can move if y is off by its error. That is at most the move at
 * either end of the interval, plus how far the curve can bulge between y and that end; and never
 * more than the steepest slope allows. Where the curve is flat, this is tight enough to tell the
 * two GELUs apart although y may have been rounded to bf16. */
static double activation_error(ls_activation activation, bounded_value y) {
    double max_slope = activation == LS_SILU ? 1.1 : 1.13;
    double max_curvature = activation == LS_SILU ? 0.5 : 0.8;
    double centre = activated(activation, y.value);
    double at_ends = fmax(fabs(activated(activation, y.value - y.error) - centre),
                          fabs(activated(activation, y.value + y.error) - centre));
    return fmin(at_ends + max_curvature * y.error * y.error / 8, max_slope * y.error);
}

bounded_value reference_activation(ls_activation activation, bounded_value y,
                                   bounded_value factor) {
    double gate = activated(activation, y.value), value = gate * factor.value;
    double gate_error = activation_error(activation, y) + FP32_SLACK * fabs(y.value);
    double error = gate_error * (fabs(factor.value) + factor.error) + fabs(gate) * factor.error;
    return (bounded_value){value, error_after_rounding(value, error)};
}
