#include "engine/convert/dense.h"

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

void ls_add_to_diagonal(ls_dense a, float amount) {
    for (int i = 0; i < a.rows; i++)
        LS_AT(a, i, i) += amount;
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
void ssyev_(const char *job, const char *half, const int *size, float *a, const int *a_stride,
            float *values, float *work, const int *work_size, int *failure, size_t, size_t);

#define FUNCTIONS(X) X(sgemm_) X(ssyrk_) X(sposv_) X(ssyev_)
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

ls_dense ls_solve(ls_pile *pile, ls_dense system, ls_dense sides) {
    ls_dense result = ls_turned(ls_scaled(pile, 1, ls_turned(sides)));
    int failure = 0, stride = operand_of(system).stride;
    lapack.sposv_("L", &system.rows, &sides.columns, system.numbers, &stride, result.numbers,
                  &system.rows, &failure, 1);
    if (failure)
        ls_scale(result, NAN);
    return result;
}

float *ls_diagonalise(ls_pile *pile, ls_dense a) {
    int failure = 0, stride = operand_of(a).stride, work_size = 64 * a.rows;
    float *values = ls_pile_take(pile, a.rows + work_size, sizeof *values);
    lapack.ssyev_("V", "L", &a.rows, a.numbers, &stride, values, values + a.rows, &work_size,
                  &failure, 1, 1);
    if (failure)
        ls_scale(a, NAN);
    return values;
}
