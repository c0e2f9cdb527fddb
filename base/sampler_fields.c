#include "base/sampler_fields.h"

#include <float.h>
#include <limits.h>

#include "base/numbers.h"

void ls_read_sampler(ls_fields *fields, ls_sampler *sampler) {
#define READ(name, lowest, highest)                                                                \
    sampler->name = (float)ls_field_number(fields, #name, sampler->name, lowest, highest)
    READ(temperature, 0, 1000);
    READ(top_p, 0, 1);
    READ(min_p, 0, 1);
    READ(repetition_penalty, 0.001, 1000);
    READ(frequency_penalty, -2, 2);
    READ(presence_penalty, -2, 2);
#undef READ
    /* A top_p of 0 in JSON keeps only the likeliest token, but in ls_sampler 0 means no filter. */
    if (sampler->top_p == 0)
        sampler->top_p = FLT_MIN;
    int top_k = ls_field_int(fields, "top_k", sampler->top_k, -1, INT_MAX);
    sampler->top_k = LS_MAX(top_k, 0);
}
