/* Textbook attention in double precision, with a bound on the error of each result. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_ATTENTION_REFERENCE_H
#define LOCKSTEP_KERNELS_SELFTEST_ATTENTION_REFERENCE_H

#include "kernels/selftest/history.h"
#include "kernels/selftest/vectors.h"

/* The inputs and the output of a run of attention. */
typedef struct {
    ls_attention op; /* the reference uses only its settings, not its arrays */
    const history *past;
    host_vectors queries, output;
    int merges; /* merges of partial outputs that led to `output`; each adds a rounding */
} attention_result;

/* The queries of padding rows are NaN. */
host_vectors random_queries(const host_batch *batch, int heads, int width);

/* Checks the output for the rows of the batch's spans. Unless the result is a merged one, only the
 * keys on the batch's CP rank count. */
void check_attention_result(const attention_result *result, const host_batch *batch);

#endif
