/* How far a figure can be trusted. Intervals hold the true value 95 times in 100. */
#ifndef LOCKSTEP_LAUNCH_EVAL_STATISTICS_H
#define LOCKSTEP_LAUNCH_EVAL_STATISTICS_H

#include <stddef.h>

typedef struct {
    double value;
    double margin; /* half of the interval; NaN if the series is too short for one */
} mean;

/* Of `values`, less `others` unless that is NULL. Neighbours may be correlated. */
mean mean_of_series(const float *values, const float *others, size_t count);

typedef struct {
    double low, high;
} interval;

/* Wilson's, for the share that passes. */
interval share_interval(int passed, int samples);

/* The chance of a split at least this uneven, were a loss and a gain equally likely: McNemar's
 * exact test. */
double chance_of_split(int lost, int gained);

#endif
