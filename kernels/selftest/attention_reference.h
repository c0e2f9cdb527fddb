/* Textbook attention in double precision, with a bound on the error of each result. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_ATTENTION_REFERENCE_H
#define LOCKSTEP_KERNELS_SELFTEST_ATTENTION_REFERENCE_H

#include "kernels/selftest/history.h"
#include "kernels/selftest/vectors.h"

/* The inputs and the output of a run of attention. */
typedef struct {
    ls_attention op; /* the reference uses only its settings, not its arrays */
    const kv_history *past;
    host_vectors queries, output;
    const float *sinks; /* [query head], on the host; NULL for none */
    int merges;         /* merges of partial outputs that led to `output`; each adds a rounding */
} attention_result;

/* Returns random queries for the batch's rows. Those of padding rows are NaN. */
host_vectors random_queries(const host_batch *batch, int heads, int width);

/* Gives the result and its operation random sinks, of which each outweighs up to thousands of keys.
 */
void add_random_sinks(attention_result *result);

/* Compares the output of each of the batch's rows with the reference. Unless the result is a merged
 * one, only the keys on the batch's context-parallel (CP) rank count. */
void check_attention_result(const attention_result *result, const host_batch *batch);

#endif
