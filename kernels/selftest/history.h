/* The tokens in a cache. They go in through rope_store, as numbers that bf16 holds exactly and
 * without rotations, so the reference knows what the cache holds. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_HISTORY_H
#define LOCKSTEP_KERNELS_SELFTEST_HISTORY_H

#include "kernels/selftest/batch.h"
#include "kernels/selftest/quantise.h"

typedef enum {
    ORDINARY,
    CONSTANT_CHANNEL, /* one number of every key is 600 */
    DRIFTING_CHANNEL, /* or near it */
    MANY_ZEROS,       /* whole keys and values, anchors among them, and whole pages */
    TOKEN_KINDS,
} token_kind;

/* A row for each row of `batch`: the keys, then the values unless the cache is latent. */
typedef struct {
    host_batch batch;
    ls_kv kv; /* its shape */
    int stride;
    float *qkv;
    cached_number *cached;
} history;

/* Of all the tokens in the batch's pages, the new ones too. */
history random_history(const host_batch *batch, ls_kv kv, token_kind kind);

int history_row(const history *past, ls_row row);

/* Indices into `qkv` and `cached`. */
size_t key_index(const history *past, int row, int head);
size_t value_index(const history *past, int row, int head);

/* One call of rope_store with the batch's rows. */
void store_rows(const history *past, host_batch batch, ls_kv kv);

/* Two calls, so that some anchors are cached: the tokens before the batch, then the batch. */
void fill_cache(const history *past, const host_batch *batch, ls_kv kv);

#endif
