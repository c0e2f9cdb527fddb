#include "kernels/proof/checks.h"
#include "kernels/proof/norm.h"

typedef struct {
    int rows, columns;
    int normed_width; /* 0: no norm */
    float branch_scale, sum_scale;
} branch_case;

static void check_add_branch(branch_case c) {
    begin_case("add_branch of %d rows, %d columns, a norm of %d", c.rows, c.columns,
               c.normed_width);
    use_limits((ls_limits){.rows = c.rows, .matrix_columns = c.columns});
    size_t count = (size_t)c.rows * c.columns;
    const float *residual = random_floats(count, 2);
    float *branch = host_array(count, sizeof *branch);
    for (int row = 0; row < c.rows; row++)
        fill_norm_input(branch + row * c.columns, c.normed_width ? c.normed_width : c.columns);
    ls_norm norm = random_norm(c.normed_width, c.columns);
    ls_add_branch op = {
        .residual = uploaded(residual, count, sizeof *residual),
        .branch = uploaded(branch, count, sizeof *branch),
        .rows = c.rows,
        .columns = c.columns,
        .norm = uploaded_norm(norm, c.columns),
        .branch_scale = c.branch_scale,
        .sum_scale = c.sum_scale,
    };
    RUN(add_branch, &op);

    const float *actual = downloaded(op.residual, count, sizeof *actual);
    double *normed = host_array(c.columns, sizeof *normed);
    for (int row = 0; row < c.rows; row++) {
        reference_norm(normed, branch + row * c.columns, c.columns, norm);
        for (int i = 0; i < c.columns; i++) {
            exact_sum sum = {0};
            add_term(&sum, (double)residual[row * c.columns + i] * c.sum_scale);
            add_term(&sum, normed[i] * c.branch_scale * c.sum_scale);
            expect_near("residual", row, i, actual[row * c.columns + i], sum.value,
                        FP32_SLACK * sum.magnitudes);
        }
    }
    end_case();
}

void add_branch_norms_and_scales(void) {
    static const branch_case cases[] = {
        {1, 32, 32, 1, 1},           {1, 5376, 5376, 1, 0.6F}, {3, 96, 75, 0.3F, 1.7F},
        {2, 2560, 0, 0.178F, 1},     {9, 1056, 1050, 1, 1},    {67, 64, 0, 2, 0.5F},
        {131, 160, 160, 0.7F, 0.9F},
    };
    for (int i = 0; i < LS_COUNT(cases); i++)
        check_add_branch(cases[i]);
}
