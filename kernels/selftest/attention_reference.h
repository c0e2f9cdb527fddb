/* Attention as its textbook says it, in double precision, with a bound on each result's error. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_ATTENTION_REFERENCE_H
#define LOCKSTEP_KERNELS_SELFTEST_ATTENTION_REFERENCE_H

#include "kernels/selftest/history.h"
#include "kernels/selftest/vectors.h"

typedef struct {
    ls_attention op; /* for its settings */
    const history *past;
    host_vectors queries, output;
    int merges; /* of partial outputs, each of which was rounded on the way */
} attention_result;

/* Those of padding rows stay NaN. */
host_vectors random_queries(const host_batch *batch, int heads, int width);

/* Checks the rows of the batch's spans. Unless the result is merged, only the keys of the batch's
 * member count. */
void check_attention_result(const attention_result *result, const host_batch *batch);

#endif
