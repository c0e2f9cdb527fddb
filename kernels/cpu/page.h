/* A head's page of the cache is made of cells (multiply.h), so that attention multiplies it as it
 * lies. First the keys, as [key_width / DEPTH][LS_PAGE_TOKENS / LANES] cells whose lanes are
 * tokens. Then the values, as [value_width / LANES] cells whose depth is the page's tokens. A
 * latent cache stores only the keys, and attention transposes them into values a few pages at a
 * time. */
#ifndef LOCKSTEP_KERNELS_CPU_PAGE_H
#define LOCKSTEP_KERNELS_CPU_PAGE_H

#include "kernels/cpu/multiply.h"

_Static_assert((int)LS_PAGE_TOKENS == (int)DEPTH, "a page of values is one step of a product");

static inline int stored_value_width(const ls_kv *kv) {
    return kv->latent ? 0 : kv->value_width;
}

static inline int key_index(int token, int i) {
    return i / DEPTH * DEPTH * LS_PAGE_TOKENS + token / LANES * CELL +
           cell_index(i % DEPTH, token % LANES);
}

static inline int value_index(const ls_kv *kv, int token, int i) {
    return LS_PAGE_TOKENS * kv->key_width + i / LANES * CELL + cell_index(token, i % LANES);
}

/* For the 8-bit types (codes.c): these store a token in a block, give its key back, and turn what a
 * block stores into a bf16 page. */
void SET(encode_token)(const ls_kv *kv, void *block, int token, const float *key,
                       const float *value);
void SET(decode_key)(const ls_kv *kv, const void *block, int token, float *key);
void SET(decode_page)(const ls_kv *kv, const void *block, ls_bf16 *page);
/* Turns the sums of a product, of queries and a page's codes of keys, into their scores. */
void SET(decode_scores)(const ls_kv *kv, const void *block, const product *job);
/* What each token's codes must be multiplied by to give its value. */
void SET(decode_value_scales)(const ls_kv *kv, const void *block, float *scales);

#endif
