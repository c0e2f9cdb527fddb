/* Textbook sampling in double precision, which sorts the whole vocabulary to apply the filters. A
 * token's score is its logit after logit bias and penalties. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_SAMPLING_REFERENCE_H
#define LOCKSTEP_KERNELS_SELFTEST_SAMPLING_REFERENCE_H

#include "kernels/selftest/harness.h"

/* A filter's threshold. One that depends on exponentials may move a little in fp32, so it is a
 * range: scores below `lenient` are certainly rejected, and scores from `strict` up are certainly
 * kept. */
typedef struct {
    double lenient, strict;
} threshold_range;

typedef struct {
    const ls_sampling_params *sample;
    const float *logits;
    double *scores;              /* after bias, penalties and mask */
    threshold_range top_k_top_p; /* the threshold of top-k and top-p */
    threshold_range all_filters; /* the threshold of all three filters */
} reference_sample;

/* Computes a sample's scores and thresholds over the whole vocabulary. `allowed` is its mask, or
 * NULL. */
reference_sample make_reference_sample(const ls_sampling_params *sample, const float *logits,
                                       const ls_token_penalty *penalty_state, const bool *allowed,
                                       int vocabulary);

/* Returns the winner among the tokens in [first, end) that are certainly kept, or LS_NO_TOKEN. */
int reference_winner(const reference_sample *reference, int first, int end);
/* Returns whether a back end may, within rounding errors, sample `token` from the tokens in [first,
 * end). LS_NO_TOKEN is acceptable if the filters may reject them all. */
bool reference_may_win(const reference_sample *reference, int token, int first, int end);

/* Returns score / temperature plus the token's Gumbel noise; the highest one is sampled. It is just
 * the score in greedy sampling, and 0 if the sample's token is forced. */
double reference_perturbed_logit(const reference_sample *reference, int token);

/* Returns the `top_count` highest logits in [first, end), in the order that ls_top_logit
 * defines. */
const ls_top_logit *reference_top_logits(const float *logits, int first, int end, int top_count);

/* The highest score in [first, end), and the log-sum-exp of logits. Both are -infinity for no
 * tokens. */
double reference_max_score(const reference_sample *reference, int first, int end);
double reference_log_sum_exp(const float *logits, int count);

#endif
