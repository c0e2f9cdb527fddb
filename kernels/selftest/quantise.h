/* The reference for KV cache quantisation, as ls_kv_type in attention_operands.h defines it. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_QUANTISE_H
#define LOCKSTEP_KERNELS_SELFTEST_QUANTISE_H

#include "kernels/selftest/harness.h"

enum { KV_TYPES = LS_KV_INT8 + 1 };
extern const char *const kv_type_names[KV_TYPES];

/* A cached element as attention should read it. A back end may be off by at most `error`. */
typedef struct {
    float value, error;
} cached_element;

/* Computes what the cache holds for a key or a value, whose elements must be exact in bf16. For a
 * value, `zero_point` is NULL. */
void quantise(cached_element *cached, ls_kv_type type, const float *elements,
              const float *zero_point, int width);

/* Returns the largest quantisation error of an element that is at most `offset` from its zero
 * point, in a vector whose largest such offset is `largest`. */
double quantising_error(ls_kv_type type, double offset, double largest);

#endif
