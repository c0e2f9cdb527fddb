/* Host tensors for ls_vectors operands. They are stored by row or by head, with gaps between the
 * vectors that operations must not write. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_VECTORS_H
#define LOCKSTEP_KERNELS_SELFTEST_VECTORS_H

#include "kernels/selftest/harness.h"

typedef struct {
    ls_vectors host;
    int rows, heads, width;
    bool with_log_sum_exp;
    size_t elements; /* the array's length, including the gaps */
} host_vectors;

/* Both return vectors that are filled with POISON and have random gaps. `by_head` stores them
 * [head][row] instead of [row][head]; `poisoned_vectors` chooses that at random. `with_log_sum_exp`
 * leaves room after each vector for attention's log-sum-exp. */
host_vectors poisoned_vectors_with_layout(bool by_head, int rows, int heads, int width,
                                          bool with_log_sum_exp);
host_vectors poisoned_vectors(int rows, int heads, int width, bool with_log_sum_exp);

/* Fills all the heads of a row with random values in (-1, 1). */
void randomise_row(host_vectors *vectors, int row);

/* Copies the vectors, with their gaps, to the device. */
ls_vectors uploaded_vectors(const host_vectors *vectors);

/* Downloads vectors that have the shape and layout of `like`, and fails the case if a gap between
 * them was written. */
host_vectors downloaded_vectors(host_vectors like, ls_vectors on_device);

double element_of(const host_vectors *vectors, int row, int head, int index);
/* Returns the fp32 log-sum-exp that is stored right after a vector's elements. */
float log_sum_exp_of(const host_vectors *vectors, int row, int head);

#endif
