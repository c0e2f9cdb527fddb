/* What an 8-bit cache makes of a key or a value, by the words of operands.h. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_QUANTISE_H
#define LOCKSTEP_KERNELS_SELFTEST_QUANTISE_H

#include "kernels/selftest/rig.h"

enum { KV_TYPES = LS_KV_INT8 + 1 };
extern const char *const kv_type_names[KV_TYPES];

/* A number as attention reads it: a back end may be off by `doubt`, and no more. */
typedef struct {
    float value, doubt;
} cached_number;

/* For numbers that bf16 holds exactly. A value has the anchor NULL. */
void quantise(cached_number *cached, ls_kv_type type, const float *numbers, const float *zero_point,
              int width);

/* The most that quantising moves a number which is at most `offset` from its anchor, in a vector
 * whose largest such offset is `largest`. */
double quantising_error(ls_kv_type type, double offset, double largest);

#endif
