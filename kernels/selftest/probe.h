/* Reads a KV cache back. Its layout is private to the back end, so this uses attention. With a
 * sliding window of one token, a row's output is its own value; and with a one-hot query, the
 * log-sum-exp is one element of its key. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_PROBE_H
#define LOCKSTEP_KERNELS_SELFTEST_PROBE_H

#include "kernels/selftest/batch.h"

enum { PROBE_GROUP = LS_HEAD_TILE }; /* the query heads that the probe uses for each KV head */

/* Both are [row][head][width]. They are meaningless for rows that are stored on another CP rank. */
typedef struct {
    float *keys, *values;
} cache_contents;

/* Returns the keys and values that the cache holds for the batch's rows. */
cache_contents read_cache_back(const host_batch *batch, ls_kv kv);

/* Fails the case if anything in the cache was written outside the blocks that hold the batch's
 * rows. */
void check_other_pages_untouched(const host_batch *batch, ls_kv kv);

#endif
