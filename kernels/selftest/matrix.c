#include "kernels/selftest/matrix.h"

enum { E4M3_SIGN = 0x80, E4M3_LARGEST = 0x7e, E4M3_LARGEST_SUBNORMAL = 0x07 };

static double e4m3_value(int code) {
    int exponent = code >> 3 & 15, fraction = code & 7;
    double magnitude = (exponent ? (8 + fraction) << (exponent - 1) : fraction) * 0x1p-9;
    return code & E4M3_SIGN ? -magnitude : magnitude;
}

static size_t numbers_bytes(ls_matrix matrix, int rows) {
    return (size_t)rows * matrix.columns * (matrix.scale_columns ? 1 : sizeof(ls_bf16));
}

static void *numbers_of(ls_matrix host, int row) {
    return (char *)host.data + numbers_bytes(host, row);
}

static float *scales_of(ls_matrix host, int row) {
    return (float *)numbers_of(host, host.rows) + row * ls_row_scales(host);
}

/* Small codes would vanish beside large ones, so some rows have only subnormal ones. */
static void fill_8_bit_row(ls_matrix host, int row, double bound) {
    static const int ranges[][2] = {
        {0x68, E4M3_LARGEST}, {0, E4M3_LARGEST_SUBNORMAL}, {0, E4M3_LARGEST}, {0, 0x17}};
    const int *range = ranges[random_between(0, LS_COUNT(ranges) - 1)];
    uint8_t *codes = numbers_of(host, row);
    for (int i = 0; i < host.columns; i++) {
        int drawn = random_between(2 * range[0], 2 * range[1] + 1);
        codes[i] = (uint8_t)(drawn / 2 + drawn % 2 * E4M3_SIGN);
    }
    for (int i = 0; i < ls_row_scales(host); i++)
        scales_of(host, row)[i] = (float)((1 + random_float(0.7)) * bound / e4m3_value(range[1]));
}

ls_matrix random_stack(int rows, int columns, int scale_columns, int count) {
    ls_matrix first = {NULL, rows, columns, scale_columns};
    double bound = 2 / sqrt(LS_MAX(columns, 1));
    first.data = scale_columns ? host_array(count, ls_matrix_bytes(first))
                               : random_bf16s((size_t)count * rows * columns, bound);
    for (int i = 0; scale_columns && i < count * rows; i++)
        fill_8_bit_row(ls_stacked(first, i / rows), i % rows, bound);
    return first;
}

/* In pieces of random height and from the bottom up, so that a piece that spills shows. */
static void upload_pieces(ls_matrix to, ls_matrix host) {
    for (int end = host.rows; end > 0;) {
        int first = LS_TILE * random_between(0, end / LS_TILE - 1);
        ls_matrix piece = host;
        piece.rows = end - first;
        piece.data = staging_array(ls_matrix_bytes(piece), 1);
        memcpy(piece.data, numbers_of(host, first), numbers_bytes(host, piece.rows));
        memcpy(scales_of(piece, 0), scales_of(host, first),
               sizeof(float) * piece.rows * ls_row_scales(host));
        RUN(upload_rows, to, first, piece.rows, piece.data);
        end = first;
    }
}

ls_matrix uploaded_stack(ls_matrix host, int count) {
    ls_matrix first = host;
    first.data = poisoned(count, ls_matrix_bytes(host));
    for (int i = count - 1; i >= 0; i--)
        upload_pieces(ls_stacked(first, i), ls_stacked(host, i));
    finish();
    return first;
}

ls_matrix uploaded_random_matrix(int rows, int columns) {
    return uploaded_stack(random_stack(rows, columns, 0, 1), 1);
}

bounded reference_product(ls_matrix host, int row, const bounded *x) {
    const void *numbers = numbers_of(host, row);
    const float *scales = scales_of(host, row);
    exact_sum sum = {0};
    double squared_error = 0;
    for (int i = 0; i < host.columns; i++) {
        double weight = host.scale_columns ? e4m3_value(((const uint8_t *)numbers)[i]) *
                                                 scales[i / host.scale_columns]
                                           : ls_from_bf16(((const ls_bf16 *)numbers)[i]);
        add_term(&sum, weight * x[i].value);
        double error = weight * x[i].error;
        squared_error += error * error;
    }
    double widening = host.scale_columns ? rounded_terms_error(&sum) : 0;
    return (bounded){sum.value, hypot(sqrt(squared_error), widening) + FP32_SLACK * sum.magnitudes};
}

bounded plus(bounded sum, double addend, int terms) {
    return (bounded){sum.value + addend, sum.error + 0x1p-22 * sqrt(terms + 1) * fabs(addend)};
}

static double activated(ls_activation activation, double y) {
    if (activation == LS_SILU)
        return y / (1 + exp(-y));
    if (activation == LS_GELU)
        return y / 2 * erfc(-y / sqrt(2));
    return y / 2 * (1 + tanh(sqrt(2 / acos(-1)) * (y + 0.044715 * y * y * y)));
}

bounded reference_activation(ls_activation activation, bounded y, bounded factor) {
    double steepest = activation == LS_SILU ? 1.1 : 1.13;
    double gate = activated(activation, y.value), value = gate * factor.value;
    double gate_error = steepest * y.error + FP32_SLACK * fabs(y.value);
    double error = gate_error * (fabs(factor.value) + factor.error) + fabs(gate) * factor.error;
    return (bounded){value, narrowed_error(value, error)};
}
