#include "engine/convert/dense.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "base/host.h"
#include "base/numbers.h"
#include "base/symbols.h"

void *ls_pile_take(ls_pile *pile, size_t count, size_t size) {
    pile->blocks = ls_reserve(pile->blocks, &pile->capacity, pile->count + 1, sizeof(void *));
    return pile->blocks[pile->count++] = ls_alloc(count, size);
}

void ls_pile_cut(ls_pile *pile, size_t count) {
    while (pile->count > count)
        free(pile->blocks[--pile->count]);
    if (count == 0) {
        free(pile->blocks);
        *pile = (ls_pile){0};
    }
}

ls_dense ls_turned(ls_dense a) {
    return (ls_dense){a.numbers, a.columns, a.rows, a.column_stride, a.row_stride};
}

ls_dense ls_rows(ls_dense a, int first, int count) {
    return (ls_dense){&LS_AT(a, first, 0), count, a.columns, a.row_stride, a.column_stride};
}

ls_dense ls_columns(ls_dense a, int first, int count) {
    return ls_turned(ls_rows(ls_turned(a), first, count));
}

ls_dense ls_zeros(ls_pile *pile, int rows, int columns) {
    return (ls_dense){ls_pile_take(pile, (size_t)rows * columns, sizeof(float)), rows, columns,
                      columns, 1};
}

ls_dense ls_scaled(ls_pile *pile, float factor, ls_dense a) {
    ls_dense result = ls_zeros(pile, a.rows, a.columns);
    ls_add(result, factor, a);
    return result;
}

#define FOR_EACH(a)                                                                                \
    for (int i = 0; i < (a).rows; i++)                                                             \
        for (int j = 0; j < (a).columns; j++)

void ls_put(ls_dense to, ls_dense from) {
    FOR_EACH(to) LS_AT(to, i, j) = LS_AT(from, i, j);
}

void ls_add(ls_dense to, float factor, ls_dense a) {
    FOR_EACH(to) LS_AT(to, i, j) += factor * LS_AT(a, i, j);
}

void ls_scale(ls_dense a, float factor) {
    FOR_EACH(a) LS_AT(a, i, j) *= factor;
}

void ls_scale_rows(ls_dense a, const float *factors) {
    FOR_EACH(a) LS_AT(a, i, j) *= factors[i];
}

double ls_trace(ls_dense a) {
    double sum = 0;
    for (int i = 0; i < a.rows; i++)
        sum += LS_AT(a, i, i);
    return sum;
}

double ls_inner(ls_dense a, ls_dense b) {
    double sum = 0;
    FOR_EACH(a) sum += (double)LS_AT(a, i, j) * LS_AT(b, i, j);
    return sum;
}

/* Fortran's interface, which every LAPACK has: matrices go column by column, and the lengths of
 * the strings come last. */
void sgemm_(const char *a_form, const char *b_form, const int *rows, const int *columns,
            const int *depth, const float *factor, const float *a, const int *a_stride,
            const float *b, const int *b_stride, const float *kept, float *c, const int *c_stride,
            size_t, size_t);
void ssyrk_(const char *half, const char *form, const int *size, const int *depth,
            const float *factor, const float *a, const int *a_stride, const float *kept, float *c,
            const int *c_stride, size_t, size_t);
void sposv_(const char *half, const int *size, const int *sides, float *a, const int *a_stride,
            float *b, const int *b_stride, int *failure, size_t);
void ssyevd_(const char *job, const char *half, const int *size, float *a, const int *a_stride,
             float *values, float *work, const int *work_size, int *integers,
             const int *integer_count, int *failure, size_t, size_t);

#define FUNCTIONS(X) X(sgemm_) X(ssyrk_) X(sposv_) X(ssyevd_)
static struct { FUNCTIONS(LS_SYMBOL_POINTER) } lapack;

bool ls_load_lapack(int threads, ls_error *error) {
    static const char soname[] = "liblapack.so.3";
    if (!ls_load_symbols(soname, (const char *[]){FUNCTIONS(LS_SYMBOL_NAME) NULL}, &lapack, error))
        return ls_fail(error,
                       "the method aligned needs LAPACK, as from the package libopenblas0: %s",
                       error->message);
    void (*set_threads)(int) = NULL;
    if (ls_load_symbols(soname, (const char *[]){"openblas_set_num_threads", NULL}, &set_threads,
                        &(ls_error){0}))
        set_threads(threads);
    return true;
}

/* How Fortran gets at a matrix. */
typedef struct {
    const char *form;
    int stride;
} operand;

static operand operand_of(ls_dense a) {
    return a.row_stride == 1 && a.column_stride >= (size_t)a.rows
               ? (operand){"N", (int)a.column_stride}
               : (operand){"T", (int)a.row_stride};
}

void ls_add_product(ls_dense to, float factor, ls_dense a, ls_dense b) {
    if (*operand_of(to).form == 'T') {
        ls_dense first = ls_turned(b);
        b = ls_turned(a);
        a = first;
        to = ls_turned(to);
    }
    operand left = operand_of(a), right = operand_of(b), result = operand_of(to);
    lapack.sgemm_(left.form, right.form, &to.rows, &to.columns, &a.columns, &factor, a.numbers,
                  &left.stride, b.numbers, &right.stride, &(float){1}, to.numbers, &result.stride,
                  1, 1);
}

ls_dense ls_product(ls_pile *pile, ls_dense a, ls_dense b) {
    ls_dense result = ls_zeros(pile, a.rows, b.columns);
    ls_add_product(result, 1, a, b);
    return result;
}

ls_dense ls_gram(ls_pile *pile, ls_dense a) {
    ls_dense result = ls_zeros(pile, a.columns, a.columns);
    operand factor = operand_of(ls_turned(a));
    lapack.ssyrk_("U", factor.form, &a.columns, &a.rows, &(float){1}, a.numbers, &factor.stride,
                  &(float){0}, result.numbers, &a.columns, 1, 1);
    for (int i = 0; i < result.rows; i++)
        for (int j = 0; j < i; j++)
            LS_AT(result, j, i) = LS_AT(result, i, j);
    return result;
}

ls_dense ls_product_by_head(ls_pile *pile, ls_dense squares, ls_dense a) {
    ls_dense result = ls_zeros(pile, a.rows, a.columns);
    for (int head = 0, width = squares.columns; head < a.rows / width; head++)
        ls_add_product(ls_head(result, head, width), 1, ls_head(squares, head, width),
                       ls_head(a, head, width));
    return result;
}

ls_dense ls_solve(ls_pile *pile, ls_dense system, ls_dense sides, float ridge) {
    ls_dense result = ls_turned(ls_scaled(pile, 1, ls_turned(sides)));
    size_t mark = pile->count;
    ls_dense raised = ls_scaled(pile, 1, system);
    /* An unknown of which next to nothing is seen stays near zero. */
    float least = 1e-3F * (float)ls_trace(system) / (float)system.rows;
    for (int i = 0; i < system.rows; i++)
        LS_AT(raised, i, i) += ridge * (LS_AT(system, i, i) + least) + FLT_MIN;
    int failure = 0;
    lapack.sposv_("L", &system.rows, &sides.columns, raised.numbers, &system.rows, result.numbers,
                  &system.rows, &failure, 1);
    if (failure)
        ls_scale(result, NAN);
    ls_pile_cut(pile, mark);
    return result;
}

/* Returns the eigenvectors, one a row, in the order of the values: the smallest first. */
static ls_dense diagonalise(ls_pile *pile, ls_dense a, float **values) {
    ls_dense vectors = ls_scaled(pile, 1, a);
    int size = a.rows, work_size = 1 + (6 + 2 * size) * size, integer_count = 3 + 5 * size;
    int failure = !isfinite(ls_inner(a, a));
    *values = ls_pile_take(pile, size + work_size, sizeof **values);
    if (!failure)
        lapack.ssyevd_("V", "L", &size, vectors.numbers, &size, *values, *values + size, &work_size,
                       ls_pile_take(pile, integer_count, sizeof(int)), &integer_count, &failure, 1,
                       1);
    if (failure)
        ls_scale(vectors, NAN);
    return vectors;
}

ls_dense ls_principal_components(ls_pile *pile, ls_dense a, int count) {
    ls_dense result = ls_zeros(pile, count, a.columns);
    size_t mark = pile->count;
    float *values = NULL;
    ls_dense vectors = diagonalise(pile, a, &values);
    for (int i = 0; i < count; i++)
        ls_put(ls_rows(result, i, 1), ls_rows(vectors, a.rows - 1 - i, 1));
    ls_pile_cut(pile, mark);
    return result;
}

void ls_take_root(ls_pile *pile, ls_dense a) {
    size_t mark = pile->count;
    float *values = NULL;
    ls_dense vectors = diagonalise(pile, a, &values);
    for (int i = 0; i < a.rows; i++)
        values[i] = powf(fmaxf(values[i], 0), 0.25F);
    ls_scale_rows(vectors, values);
    ls_put(a, ls_gram(pile, vectors));
    ls_pile_cut(pile, mark);
}
