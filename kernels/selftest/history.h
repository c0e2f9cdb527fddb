/* A history is the random keys and values of all the tokens in a test's KV cache. They are stored
 * through `rope_store`, without RoPE and as values that bf16 represents exactly, so the reference
 * knows exactly what the cache holds. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_HISTORY_H
#define LOCKSTEP_KERNELS_SELFTEST_HISTORY_H

#include "kernels/selftest/batch.h"
#include "kernels/selftest/quantise.h"

/* What the random keys and values look like. */
typedef enum {
    ORDINARY,
    CONSTANT_CHANNEL, /* one element of every key is 600: an outlier channel */
    DRIFTING_CHANNEL, /* that element varies a little around 600 */
    MANY_ZEROS,       /* some keys, values, zero points and whole pages are all zero */
    KV_PATTERNS,
} kv_pattern;
extern const char *const kv_pattern_names[KV_PATTERNS];

/* Both arrays have a row for each row of `batch`: the token's keys, and then its values unless the
 * cache is latent. */
typedef struct {
    host_batch batch;
    ls_kv kv; /* only the shape is used */
    int stride;
    float *qkv;             /* what is given to `rope_store` */
    cached_element *cached; /* what the cache should then hold */
} kv_history;

/* Returns a history of all the tokens in the batch's pages, including its new ones. */
kv_history random_history(const host_batch *batch, ls_kv kv, kv_pattern pattern);

/* A token with an element that no cache can store (see LS_KV_LIMIT). */
typedef struct {
    float number; /* the element; 0 for no bad token */
    int position;
    bool in_value; /* or else in the key */
} bad_token;

/* Puts the bad number into the last KV head of every sequence's token at that position. In
 * `cached`, that head's key then starts with NaN. */
void plant_bad_token(kv_history *history, bad_token bad);

/* Returns the history's row for the token with this slot and position. */
int history_row(const kv_history *history, ls_row row);

/* These return where a head's key and value start in `qkv` and in `cached`. */
size_t key_index(const kv_history *history, int row, int head);
size_t value_index(const kv_history *history, int row, int head);

/* Returns a copy of the rows of `qkv` that belong to the batch's rows, in the batch's order. */
const float *history_rows(const kv_history *history, const host_batch *batch);

/* Stores the batch's rows in the cache, with one call of `rope_store`. */
void store_rows_in_cache(const kv_history *history, host_batch batch, ls_kv kv);

/* Stores first the tokens before the batch, and then the batch's own. Using two calls makes the
 * second find some zero points in the cache. */
void fill_cache(const kv_history *history, const host_batch *batch, ls_kv kv);

#endif
