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
void ls_scale_rows(ls_dense a, const float *factors);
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
/* Each run of rows of `a`, times the square matrix that `squares` has in those rows. */
ls_dense ls_product_by_head(ls_pile *pile, ls_dense squares, ls_dense a);

/* These take symmetric matrices with no negative eigenvalue. From others they may make NaN. */

/* The x of `system` x = `sides`, once the system's diagonal is raised by the share `ridge`. */
ls_dense ls_solve(ls_pile *pile, ls_dense system, ls_dense sides, float ridge);
/* One that only keeps a nearly singular system solvable. */
#define LS_SLIGHT_RIDGE 1e-3F
/* The eigenvectors of the largest values, one a row, the largest first. */
ls_dense ls_principal_components(ls_pile *pile, ls_dense a, int count);
/* Turns it into its symmetric square root. */
void ls_take_root(ls_pile *pile, ls_dense a);

#endif
