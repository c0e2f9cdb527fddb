/* Dense fp32 matrices in host memory, for the linear algebra of `convert`. New matrices are
 * allocated from a scratch pool, and freed when the pool is rewound. Products and solvers call
 * LAPACK, which is loaded on demand, so that no other command pays for loading it or gets its
 * threads. */
#ifndef LOCKSTEP_ENGINE_CONVERT_DENSE_H
#define LOCKSTEP_ENGINE_CONVERT_DENSE_H

#include <stddef.h>

#include "base/scratch.h"
#include "lockstep/error.h"

/* A view of a matrix: copies of the struct share the elements. One of the strides is 1. */
typedef struct {
    float *data;
    int rows, columns;
    size_t row_stride, column_stride;
} ls_dense;

#define LS_AT(matrix, row, column)                                                                 \
    ((matrix).data[(row) * (matrix).row_stride + (column) * (matrix).column_stride])

/* These return views of `a`, and copy nothing. */
ls_dense ls_transposed(ls_dense a);
ls_dense ls_rows(ls_dense a, int first, int count);
ls_dense ls_columns(ls_dense a, int first, int count);
/* The rows of one head, where each head has `width` rows. */
static inline ls_dense ls_head_rows(ls_dense a, int head, int width) {
    return ls_rows(a, head * width, width);
}

/* These return new row-major matrices. */
ls_dense ls_zeros(ls_scratch *scratch, int rows, int columns);
ls_dense ls_scaled_copy(ls_scratch *scratch, float factor, ls_dense a);

void ls_copy_elements(ls_dense to, ls_dense from);
/* to += factor * a */
void ls_add_scaled(ls_dense to, float factor, ls_dense a);
void ls_scale(ls_dense a, float factor);
void ls_scale_rows(ls_dense a, const float *factors);
double ls_trace(ls_dense a);
/* The Frobenius inner product: the sum of a[i][j] * b[i][j]. */
double ls_inner_product(ls_dense a, ls_dense b);

/* Loads LAPACK and, if it is OpenBLAS, sets its thread count. Must be called before any of the
 * functions below. */
bool ls_load_lapack(int threads, ls_error *error);

/* to += factor * a b */
void ls_add_product(ls_dense to, float factor, ls_dense a, ls_dense b);
ls_dense ls_product(ls_scratch *scratch, ls_dense a, ls_dense b);
/* a^T a */
ls_dense ls_gram(ls_scratch *scratch, ls_dense a);
/* Multiplies by a block-diagonal matrix: `blocks` is [heads * width][width], and each head of `a`
 * is multiplied by its own square block. */
ls_dense ls_block_diagonal_product(ls_scratch *scratch, ls_dense blocks, ls_dense a);

/* The functions below need a symmetric positive semi-definite matrix, and may give NaN otherwise.
 */

/* Solves `system` x = `right_sides` with ridge regularisation: each diagonal element of `system` is
 * first increased by the fraction `ridge` of itself. */
ls_dense ls_solve(ls_scratch *scratch, ls_dense system, ls_dense right_sides, float ridge);
/* A ridge just large enough to keep a nearly singular system solvable. */
#define LS_SLIGHT_RIDGE 1e-3F
/* Returns the eigenvectors of the `count` largest eigenvalues as rows, the largest first. */
ls_dense ls_principal_components(ls_scratch *scratch, ls_dense a, int count);
/* Replaces `a` by its symmetric square root. */
void ls_take_square_root(ls_scratch *scratch, ls_dense a);

#endif
