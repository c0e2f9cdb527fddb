/* Matrices on the host, for algebra that reads like its equations. Results are taken from a pile,
 * and go together when that is cut back. Products and solutions are LAPACK's, which is loaded on
 * demand, so that no other command pays for it or gets its threads. */
#ifndef LOCKSTEP_ENGINE_CONVERT_DENSE_H
#define LOCKSTEP_ENGINE_CONVERT_DENSE_H

#include <stddef.h>

#include "lockstep/error.h"

/* A view: copies of it share the numbers. One of the strides is 1. */
typedef struct {
    float *numbers;
    int rows, columns;
    size_t row_stride, column_stride;
} ls_dense;

#define LS_AT(matrix, row, column)                                                                 \
    ((matrix).numbers[(row) * (matrix).row_stride + (column) * (matrix).column_stride])

/* Start from zeros. */
typedef struct {
    void **blocks;
    size_t count, capacity;
} ls_pile;

/* Zeroed. */
void *ls_pile_take(ls_pile *pile, size_t count, size_t size);
/* Frees all that was taken since the pile had this count. With 0 nothing is left to free. */
void ls_pile_cut(ls_pile *pile, size_t count);

/* Views. */
ls_dense ls_turned(ls_dense a);
ls_dense ls_rows(ls_dense a, int first, int count);
ls_dense ls_columns(ls_dense a, int first, int count);
/* Of `width` rows each. */
static inline ls_dense ls_head(ls_dense a, int head, int width) {
    return ls_rows(a, head * width, width);
}

/* New matrices, row by row. */
ls_dense ls_zeros(ls_pile *pile, int rows, int columns);
ls_dense ls_scaled(ls_pile *pile, float factor, ls_dense a);

void ls_put(ls_dense to, ls_dense from);
/* to += factor * a */
void ls_add(ls_dense to, float factor, ls_dense a);
void ls_scale(ls_dense a, float factor);
void ls_add_to_diagonal(ls_dense a, float amount);
double ls_trace(ls_dense a);
/* The sum of the products of their numbers. */
double ls_inner(ls_dense a, ls_dense b);

/* Comes before all below. */
bool ls_load_lapack(int threads, ls_error *error);

/* to += factor * a b */
void ls_add_product(ls_dense to, float factor, ls_dense a, ls_dense b);
ls_dense ls_product(ls_pile *pile, ls_dense a, ls_dense b);
/* a^T a */
ls_dense ls_gram(ls_pile *pile, ls_dense a);
/* The x of `system` x = `sides`, for a positive definite system, which is overwritten. For any
 * other, as one that is not finite, it is NaN. */
ls_dense ls_solve(ls_pile *pile, ls_dense system, ls_dense sides);
/* Turns a symmetric matrix into its eigenvectors, one a row. Returns the values, smallest first. */
float *ls_diagonalise(ls_pile *pile, ls_dense a);

#endif
