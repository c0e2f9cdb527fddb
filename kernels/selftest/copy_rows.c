/* Checks `copy_rows`: output[output_rows[i]] = norm(input[input_rows[i]]). */
#include "kernels/selftest/checks.h"
#include "kernels/selftest/norm.h"

typedef enum { IN_ORDER, SHUFFLED, IN_PLACE } row_order;

typedef struct {
    int rows, columns;
    int normed_width; /* 0: no norm */
    row_order order;
} copy_rows_case;

/* Returns a shuffled list of the rows, in which the entry `missing` is negative. */
static int32_t *shuffled_rows(int rows, int missing) {
    int32_t *list = random_permutation(rows);
    list[missing] = -1;
    return list;
}

/* `actual` is the whole output. Rows and columns that were not to be written must be untouched. */
static void check_copied_rows(const ls_copy_rows *host, const float *actual) {
    double *expected = host_array(host->columns, sizeof *expected);
    const float *zeros = host_array(host->columns, sizeof *zeros);
    bool *is_written = host_array(host->count, sizeof *is_written);
    for (int i = 0; i < host->count; i++) {
        int from = host->input_rows ? host->input_rows[i] : i;
        int to = host->output_rows ? host->output_rows[i] : i;
        if (to < 0)
            continue;
        is_written[to] = true;
        reference_norm(expected, from < 0 ? zeros : host->input + from * host->input_stride,
                       host->columns, host->norm);
        for (int column = 0; column < host->columns; column++)
            expect_near("output", to, column, actual[to * host->output_stride + column],
                        expected[column], FP32_SLACK * fabs(expected[column]));
    }
    for (int row = 0; row < host->count; row++) {
        int written = is_written[row] ? host->columns : 0;
        expect(is_poison(actual + row * host->output_stride + written,
                         host->output_stride - written, sizeof *actual),
               "row %d was written past column %d", row, written);
    }
}

static void check_copy_rows(copy_rows_case c) {
    begin_case("copy_rows: %d rows, %d columns, norm width %d, order %d", c.rows, c.columns,
               c.normed_width, c.order);
    set_up_workspace((ls_limits){.rows = c.rows, .matrix_columns = c.columns});
    int input_stride = c.columns + LS_TILE;
    float *input = host_poison((size_t)c.rows * input_stride, sizeof *input);
    for (int row = 0; row < c.rows; row++) {
        memset(input + row * input_stride, 0, c.columns * sizeof *input);
        fill_norm_input(input + row * input_stride, c.normed_width ? c.normed_width : c.columns);
    }
    ls_copy_rows host = {.input = input,
                         .input_stride = input_stride,
                         .output_stride = c.order == IN_PLACE ? input_stride : 2 * c.columns,
                         .input_rows = c.order == SHUFFLED ? shuffled_rows(c.rows, 0) : NULL,
                         .output_rows = c.order == SHUFFLED ? shuffled_rows(c.rows, 1) : NULL,
                         .count = c.rows,
                         .columns = c.columns,
                         .norm = random_norm(c.normed_width, c.columns)};
    size_t outputs = (size_t)c.rows * host.output_stride;
    float *device_input = uploaded(input, (size_t)c.rows * input_stride, sizeof *input);
    ls_copy_rows op = host;
    op.input = device_input;
    op.output = c.order == IN_PLACE ? device_input : poisoned_device_array(outputs, sizeof *input);
    op.input_rows = uploaded_if_any(host.input_rows, c.rows, sizeof(int32_t));
    op.output_rows = uploaded_if_any(host.output_rows, c.rows, sizeof(int32_t));
    op.norm = uploaded_norm(host.norm, c.columns);
    RUN(copy_rows, &op);
    check_copied_rows(&host, downloaded(op.output, outputs, sizeof *input));
    end_case();
}

void copy_rows_norms_and_places_rows(void) {
    static const copy_rows_case cases[] = {
        {1, 32, 0, IN_ORDER},  {3, 96, 75, IN_ORDER},     {5, 4096, 4096, SHUFFLED},
        {67, 64, 0, SHUFFLED}, {2, 5376, 5376, IN_PLACE},
    };
    for (int i = 0; i < LS_COUNT(cases); i++)
        check_copy_rows(cases[i]);
}
