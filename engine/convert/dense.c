/* An ls_dense is a strided view of fp32 elements. New matrices come from a scratch pool, and
 * rewinding the pool to a `mark` frees all that was allocated since. LAPACK is called through its
 * Fortran interface: matrices are column-major, scalars are passed by address, and a call ends with
 * a 1 for the length of each string argument. */
#include "engine/convert/dense.h"

#include <float.h>
#include <math.h>

#include "base/host.h"
#include "base/numbers.h"
#include "base/symbols.h"

ls_dense ls_transposed(ls_dense a) {
    return (ls_dense){.data = a.data,
                      .rows = a.columns,
                      .columns = a.rows,
                      .row_stride = a.column_stride,
                      .column_stride = a.row_stride};
}

ls_dense ls_rows(ls_dense a, int first, int count) {
    return (ls_dense){.data = &LS_AT(a, first, 0),
                      .rows = count,
                      .columns = a.columns,
                      .row_stride = a.row_stride,
                      .column_stride = a.column_stride};
}

ls_dense ls_columns(ls_dense a, int first, int count) {
    return ls_transposed(ls_rows(ls_transposed(a), first, count));
}

ls_dense ls_zeros(ls_scratch *scratch, int rows, int columns) {
    return (ls_dense){.data = ls_scratch_alloc(scratch, (size_t)rows * columns, sizeof(float)),
                      .rows = rows,
                      .columns = columns,
                      .row_stride = columns,
                      .column_stride = 1};
}

ls_dense ls_scaled_copy(ls_scratch *scratch, float factor, ls_dense a) {
    ls_dense result = ls_zeros(scratch, a.rows, a.columns);
    ls_add_scaled(result, factor, a);
    return result;
}

#define FOR_EACH_IJ(a)                                                                             \
    for (int i = 0; i < (a).rows; i++)                                                             \
        for (int j = 0; j < (a).columns; j++)

void ls_copy_elements(ls_dense to, ls_dense from) {
    FOR_EACH_IJ(to) LS_AT(to, i, j) = LS_AT(from, i, j);
}

void ls_add_scaled(ls_dense to, float factor, ls_dense a) {
    FOR_EACH_IJ(to) LS_AT(to, i, j) += factor * LS_AT(a, i, j);
}

void ls_scale(ls_dense a, float factor) {
    FOR_EACH_IJ(a) LS_AT(a, i, j) *= factor;
}

void ls_scale_rows(ls_dense a, const float *factors) {
    FOR_EACH_IJ(a) LS_AT(a, i, j) *= factors[i];
}

double ls_trace(ls_dense a) {
    double sum = 0;
    for (int i = 0; i < a.rows; i++)
        sum += LS_AT(a, i, i);
    return sum;
}

double ls_inner_product(ls_dense a, ls_dense b) {
    double sum = 0;
    FOR_EACH_IJ(a) sum += (double)LS_AT(a, i, j) * LS_AT(b, i, j);
    return sum;
}

/* The Fortran interface, which every LAPACK has. Matrices are column-major, and the lengths of the
 * string arguments come last. */
void sgemm_(const char *a_trans, const char *b_trans, const int *rows, const int *columns,
            const int *depth, const float *alpha, const float *a, const int *a_stride,
            const float *b, const int *b_stride, const float *beta, float *c, const int *c_stride,
            size_t, size_t);
void ssyrk_(const char *triangle, const char *trans, const int *size, const int *depth,
            const float *alpha, const float *a, const int *a_stride, const float *beta, float *c,
            const int *c_stride, size_t, size_t);
void sposv_(const char *triangle, const int *size, const int *right_sides, float *a,
            const int *a_stride, float *b, const int *b_stride, int *failure, size_t);
void ssyevd_(const char *job, const char *triangle, const int *size, float *a, const int *a_stride,
             float *values, float *work, const int *work_size, int *integers,
             const int *integer_count, int *failure, size_t, size_t);

#define LAPACK_FUNCTIONS(X) X(sgemm_) X(ssyrk_) X(sposv_) X(ssyevd_)
static struct { LAPACK_FUNCTIONS(LS_SYMBOL_POINTER) } lapack;

bool ls_load_lapack(int threads, ls_error *error) {
    static const char soname[] = "liblapack.so.3";
    if (!ls_load_symbols(soname, (const char *[]){LAPACK_FUNCTIONS(LS_SYMBOL_NAME) NULL}, &lapack,
                         error))
        return ls_fail(error,
                       "--method aligned needs LAPACK; install it (on Debian, libopenblas0): %s",
                       error->message);
    void (*set_threads)(int) = NULL;
    if (ls_load_symbols(soname, (const char *[]){"openblas_set_num_threads", NULL}, &set_threads,
                        &(ls_error){0}))
        set_threads(threads);
    return true;
}

/* How a matrix is passed to BLAS. */
typedef struct {
    const char *trans; /* "N" if it is column-major, "T" (transposed) if it is row-major */
    int stride;        /* the leading dimension */
} blas_operand;

/* Describes a matrix as BLAS wants it: "N" if it is column-major or "T" (transposed) if it is
 * row-major, and its leading dimension. */
static blas_operand to_blas_operand(ls_dense a) {
    bool column_major = a.row_stride == 1 && a.column_stride >= (size_t)a.rows;
    if (column_major)
        return (blas_operand){"N", (int)a.column_stride};
    return (blas_operand){"T", (int)a.row_stride};
}

void ls_add_product(ls_dense to, float factor, ls_dense a, ls_dense b) {
    /* BLAS writes only column-major results, so a row-major one is computed as to^T += b^T a^T. */
    if (*to_blas_operand(to).trans == 'T') {
        ls_dense first = ls_transposed(b);
        b = ls_transposed(a);
        a = first;
        to = ls_transposed(to);
    }
    blas_operand left = to_blas_operand(a), right = to_blas_operand(b),
                 result = to_blas_operand(to);
    lapack.sgemm_(left.trans, right.trans, &to.rows, &to.columns, &a.columns, &factor, a.data,
                  &left.stride, b.data, &right.stride, &(float){1}, to.data, &result.stride, 1, 1);
}

ls_dense ls_product(ls_scratch *scratch, ls_dense a, ls_dense b) {
    ls_dense result = ls_zeros(scratch, a.rows, b.columns);
    ls_add_product(result, 1, a, b);
    return result;
}

ls_dense ls_gram(ls_scratch *scratch, ls_dense a) {
    ls_dense result = ls_zeros(scratch, a.columns, a.columns);
    blas_operand operand = to_blas_operand(ls_transposed(a));
    lapack.ssyrk_("U", operand.trans, &a.columns, &a.rows, &(float){1}, a.data, &operand.stride,
                  &(float){0}, result.data, &a.columns, 1, 1);
    /* ssyrk fills only one triangle of the symmetric result. */
    for (int i = 0; i < result.rows; i++)
        for (int j = 0; j < i; j++)
            LS_AT(result, j, i) = LS_AT(result, i, j);
    return result;
}

ls_dense ls_block_diagonal_product(ls_scratch *scratch, ls_dense blocks, ls_dense a) {
    ls_dense result = ls_zeros(scratch, a.rows, a.columns);
    for (int head = 0, width = blocks.columns; head < a.rows / width; head++)
        ls_add_product(ls_head_rows(result, head, width), 1, ls_head_rows(blocks, head, width),
                       ls_head_rows(a, head, width));
    return result;
}

ls_dense ls_solve(ls_scratch *scratch, ls_dense system, ls_dense right_sides, float ridge) {
    /* LAPACK overwrites a column-major copy of the right sides with the solution. */
    ls_dense result = ls_transposed(ls_scaled_copy(scratch, 1, ls_transposed(right_sides)));
    size_t mark = scratch->count;
    ls_dense regularised = ls_scaled_copy(scratch, 1, system);
    /* The floor keeps the solution near zero for an unknown that the data hardly constrains. */
    float diagonal_floor = 1e-3F * (float)ls_trace(system) / (float)system.rows;
    for (int i = 0; i < system.rows; i++)
        LS_AT(regularised, i, i) += ridge * (LS_AT(system, i, i) + diagonal_floor) + FLT_MIN;
    int failure = 0;
    lapack.sposv_("L", &system.rows, &right_sides.columns, regularised.data, &system.rows,
                  result.data, &system.rows, &failure, 1);
    if (failure)
        ls_scale(result, NAN);
    ls_scratch_rewind(scratch, mark);
    return result;
}

/* Returns the eigenvectors as rows, and sets `values` to the eigenvalues, in ascending order. If
 * LAPACK fails, the vectors are NaN. */
static ls_dense eigendecompose(ls_scratch *scratch, ls_dense a, float **values) {
    ls_dense vectors = ls_scaled_copy(scratch, 1, a);
    /* The two work arrays have the smallest sizes that ssyevd accepts. The one of floats follows
     * the eigenvalues, in the same allocation. */
    int size = a.rows, work_size = 1 + (6 + 2 * size) * size, integer_count = 3 + 5 * size;
    int failure = !isfinite(ls_inner_product(a, a));
    *values = ls_scratch_alloc(scratch, size + work_size, sizeof **values);
    if (!failure)
        lapack.ssyevd_("V", "L", &size, vectors.data, &size, *values, *values + size, &work_size,
                       ls_scratch_alloc(scratch, integer_count, sizeof(int)), &integer_count,
                       &failure, 1, 1);
    if (failure)
        ls_scale(vectors, NAN);
    return vectors;
}

ls_dense ls_principal_components(ls_scratch *scratch, ls_dense a, int count) {
    ls_dense result = ls_zeros(scratch, count, a.columns);
    size_t mark = scratch->count;
    float *values = NULL;
    ls_dense vectors = eigendecompose(scratch, a, &values);
    for (int i = 0; i < count; i++)
        ls_copy_elements(ls_rows(result, i, 1), ls_rows(vectors, a.rows - 1 - i, 1));
    ls_scratch_rewind(scratch, mark);
    return result;
}

void ls_take_square_root(ls_scratch *scratch, ls_dense a) {
    size_t mark = scratch->count;
    float *values = NULL;
    ls_dense vectors = eigendecompose(scratch, a, &values);
    /* With V the eigenvectors and D the eigenvalues, the root is (D^1/4 V)^T (D^1/4 V). */
    for (int i = 0; i < a.rows; i++)
        values[i] = powf(fmaxf(values[i], 0), 0.25F);
    ls_scale_rows(vectors, values);
    ls_copy_elements(a, ls_gram(scratch, vectors));
    ls_scratch_rewind(scratch, mark);
}
