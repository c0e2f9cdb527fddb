/* A cache's layout is the back end's own, so attention reads it back: in a window of one, a row's
 * output is its own value, and a query with a single 1 makes the log-sum a number of its key. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_PROBE_H
#define LOCKSTEP_KERNELS_SELFTEST_PROBE_H

#include "kernels/selftest/batch.h"

enum { PROBE_GROUP = LS_HEAD_TILE }; /* the query heads that it takes for each KV head */

/* [row][head][width]; they mean nothing in rows that the member does not store. */
typedef struct {
    float *keys, *values;
} cache_contents;

cache_contents read_back(const host_batch *batch, ls_kv kv);

/* Fails the case unless all but the blocks in which the batch has a row is still poison. */
void check_other_pages(const host_batch *batch, ls_kv kv);

#endif
