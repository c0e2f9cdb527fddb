/* Makes random sampling steps, and checks a back end's results for them against
 * sampling_reference.c. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_SAMPLING_CHECK_H
#define LOCKSTEP_KERNELS_SELFTEST_SAMPLING_CHECK_H

#include "kernels/selftest/sharded_sampling.h"

typedef enum {
    BELL_SHAPED, /* bell-shaped around zero */
    TIED,        /* a few distinct values, both zeros among them */
    CLOSE,       /* differing only in their two lowest bytes */
    NEGATIVE,    /* so far below zero that their exponentials vanish */
    PADDING,     /* NaN, in a sample whose slot is LS_PADDING */
} logit_kind;

typedef struct {
    logit_kind logit_kind;
    float temperature;
    int top_k;
    float top_p, min_p;
    bool penalised;
} sample_spec;

/* Returns the parameters for `spec`. `index` varies the settings that a spec does not give. */
ls_sampling_params make_sample(const sample_spec *spec, int index, int slot);
/* Completes `setup`, whose shards are given, with `count` random samples made from
 * `sample_specs`. Every slot gets a penalty state, so that applying it to a sample that is not
 * penalised is detected. */
sampling_setup random_setup(sampling_setup setup, const sample_spec *sample_specs, int count);

/* Runs the step's sampling, checks all its results, and returns them. It records the accepted
 * tokens in the penalty state and `last_sampled` of `setup`, which become the expected ones. */
const ls_sampled_token *check_sampling(sampling_setup *setup);

#endif
