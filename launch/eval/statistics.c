#include "launch/eval/statistics.h"

#include <math.h>

/* The method of batch means: the means of long blocks are nearly independent, even where
 * neighbouring values are not. */
enum { BLOCKS = 16, MIN_BLOCK_VALUES = 16 };
static const double student_quantile = 2.1314; /* for BLOCKS - 1 degrees of freedom */
static const double normal_quantile = 1.96;

/* Returns the mean of values[i] - subtracted[i] for i in [begin, end). `subtracted` may be NULL. */
static double mean_between(const float *values, const float *subtracted, size_t begin, size_t end) {
    double sum = 0;
    for (size_t i = begin; i < end; i++)
        sum += (double)values[i] - (subtracted ? subtracted[i] : 0);
    return sum / (double)(end - begin);
}

/* The margin is Student's t interval over the means of BLOCKS consecutive blocks. */
mean_estimate mean_of_series(const float *values, const float *subtracted, size_t count) {
    double mean = mean_between(values, subtracted, 0, count), squared_deviations = 0;
    if (count < (size_t)BLOCKS * MIN_BLOCK_VALUES)
        return (mean_estimate){mean, NAN};
    for (size_t block = 0; block < BLOCKS; block++) {
        double block_mean =
            mean_between(values, subtracted, block * count / BLOCKS, (block + 1) * count / BLOCKS);
        squared_deviations += (block_mean - mean) * (block_mean - mean);
    }
    return (mean_estimate){mean,
                           student_quantile * sqrt(squared_deviations / (BLOCKS - 1) / BLOCKS)};
}

interval wilson_interval(int passed, int samples) {
    double z_squared = normal_quantile * normal_quantile;
    double centre = (passed + z_squared / 2) / (samples + z_squared);
    double margin = normal_quantile / (samples + z_squared) *
                    sqrt((double)passed * (samples - passed) / samples + z_squared / 4);
    /* At the two ends the bound is exact, whatever the rounding. */
    return (interval){.low = passed == 0 ? 0 : centre - margin,
                      .high = passed == samples ? 1 : centre + margin};
}

double mcnemar_p_value(int lost, int gained) {
    int changed = lost + gained;
    /* The lower tail of the binomial distribution with p = 1/2, which the two-sided test doubles.
     */
    double tail = 0;
    for (int k = 0; k <= lost && k <= gained; k++)
        tail +=
            exp(lgamma(changed + 1) - lgamma(k + 1) - lgamma(changed - k + 1) - changed * M_LN2);
    return fmin(2 * tail, 1);
}
