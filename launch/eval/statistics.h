/* Confidence intervals and significance tests for eval's metrics. All intervals are of 95%. */
#ifndef LOCKSTEP_LAUNCH_EVAL_STATISTICS_H
#define LOCKSTEP_LAUNCH_EVAL_STATISTICS_H

#include <stddef.h>

typedef struct {
    double value;
    double margin; /* half of the interval's width; NaN if the series is too short for one */
} mean_estimate;

/* The mean of values[i], or of values[i] - subtracted[i] unless `subtracted` is NULL. The margin
 * holds even if neighbouring values are correlated, as the logprobs of a text are. */
mean_estimate mean_of_series(const float *values, const float *subtracted, size_t count);

typedef struct {
    double low, high;
} interval;

/* Wilson's score interval for the pass rate. */
interval wilson_interval(int passed, int samples);

/* McNemar's exact test: the chance of a split between lost and gained answers at least this uneven,
 * if a loss and a gain were equally likely. */
double mcnemar_p_value(int lost, int gained);

#endif
