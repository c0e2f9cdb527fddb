/* Sampling as its textbook says it: in double precision, by sorting the whole vocabulary. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_SAMPLING_REFERENCE_H
#define LOCKSTEP_KERNELS_SELFTEST_SAMPLING_REFERENCE_H

#include "kernels/selftest/rig.h"

/* A cut that rests on exponentials may fall a little to either side in fp32. Scores under `lenient`
 * are certainly out, and those from `strict` up are certainly in. */
typedef struct {
    double lenient, strict;
} cut;

typedef struct {
    const ls_sampling_params *sample;
    const float *logits;
    double *scores; /* after bias and penalties */
    cut searched;   /* by top-k and top-p */
    cut filtered;   /* and by min-p */
} reference_sample;

reference_sample reference_filter(const ls_sampling_params *sample, const float *logits,
                                  const ls_token_penalty *penalty_state, int vocabulary);

/* Whether `token` may win among the tokens from `first` to before `end`. LS_NO_TOKEN may if the
 * filters leave none of them. */
bool reference_may_win(const reference_sample *reference, int token, int first, int end);

double reference_perturbed_logit(const reference_sample *reference, int token);

/* The first `top_count` of the tokens from `first` to before `end`, in the order of a shortlist. */
const ls_top_logit *reference_shortlist(const float *logits, int first, int end, int top_count);

/* Both are -infinity for no tokens. */
double reference_peak(const reference_sample *reference, int first, int end);
double reference_log_sum_exp(const float *logits, int count);

#endif
