/* The CPU's layout of one head's page of the KV cache. It consists of the matrix product's
 * fragments (multiply.h), so attention can multiply by it in place:
 *
 *   - first the keys, as [key_width / K_STEP][LS_PAGE_TOKENS / LANES] fragments, in which the lanes
 *     are tokens and k runs along the head;
 *   - then the values, as [value_width / LANES] fragments, in which k runs over the page's tokens.
 *
 * A latent (MLA) cache stores only the keys. Attention transposes them into the values' layout, a
 * few pages at a time.
 *
 * A fragment is K_STEP by LANES elements, where k is the dimension that the product sums over. */
#ifndef LOCKSTEP_KERNELS_CPU_PAGE_H
#define LOCKSTEP_KERNELS_CPU_PAGE_H

#include "kernels/cpu/multiply.h"

_Static_assert((int)LS_PAGE_TOKENS == (int)K_STEP,
               "a page of values must be one step of the matrix product");

/* Returns the elements stored for each value: none in a latent cache, which reuses the keys. */
static inline int stored_value_width(const ls_kv *kv) {
    return kv->latent ? 0 : kv->value_width;
}

/* Returns the index in a bf16 page of element `i` of a token's key. */
static inline int key_index(int token, int i) {
    return i / K_STEP * K_STEP * LS_PAGE_TOKENS + token / LANES * FRAGMENT_ELEMENTS +
           fragment_index(i % K_STEP, token % LANES);
}

/* Returns the index in a bf16 page of element `i` of a token's value. */
static inline int value_index(const ls_kv *kv, int token, int i) {
    return LS_PAGE_TOKENS * kv->key_width + i / LANES * FRAGMENT_ELEMENTS +
           fragment_index(token, i % LANES);
}

/* The rest is for 8-bit caches (quantised_cache.c). `head_page` is one head's quantised page. */

/* Quantises a token's key and value into the page. A latent cache ignores `value`. The key of an
 * `invalid` token (see ls_rope_store) gets a scale of NaN. */
void ISA(quantise_token)(const ls_kv *kv, void *head_page, int token, const float *key,
                         const float *value, bool invalid);
void ISA(dequantise_key)(const ls_kv *kv, const void *head_page, int token, float *key);
/* Dequantises the whole page into a bf16 page. */
void ISA(dequantise_page)(const ls_kv *kv, const void *head_page, ls_bf16 *page);
/* `args` describes a finished product of queries with the page's raw 8-bit keys. This turns its
 * sums into the true query-key products, by applying the keys' scales and the zero point. */
void ISA(dequantise_scores)(const ls_kv *kv, const void *head_page, const multiply_args *args);
/* Writes, for each token of the page, the factor that turns what load_quantised returns for its
 * value into the true value. */
void ISA(read_value_scales)(const ls_kv *kv, const void *head_page, float *scales);

#endif
