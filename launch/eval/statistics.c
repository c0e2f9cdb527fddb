#include "launch/eval/statistics.h"

#include <math.h>

/* The means of long blocks are nearly independent, even where neighbouring values are not. */
enum { BLOCKS = 16, LEAST_BLOCK_VALUES = 16 };
static const double student_quantile = 2.1314; /* for BLOCKS - 1 degrees of freedom */
static const double normal_quantile = 1.96;

static double mean_between(const float *values, const float *others, size_t begin, size_t end) {
    double sum = 0;
    for (size_t i = begin; i < end; i++)
        sum += (double)values[i] - (others ? others[i] : 0);
    return sum / (double)(end - begin);
}

mean mean_of_series(const float *values, const float *others, size_t count) {
    double whole = mean_between(values, others, 0, count), squares = 0;
    if (count < (size_t)BLOCKS * LEAST_BLOCK_VALUES)
        return (mean){whole, NAN};
    for (size_t block = 0; block < BLOCKS; block++) {
        double part =
            mean_between(values, others, block * count / BLOCKS, (block + 1) * count / BLOCKS);
        squares += (part - whole) * (part - whole);
    }
    return (mean){whole, student_quantile * sqrt(squares / (BLOCKS - 1) / BLOCKS)};
}

interval share_interval(int passed, int samples) {
    double prior = normal_quantile * normal_quantile;
    double centre = (passed + prior / 2) / (samples + prior);
    double margin = normal_quantile / (samples + prior) *
                    sqrt((double)passed * (samples - passed) / samples + prior / 4);
    return (interval){passed == 0 ? 0 : centre - margin, passed == samples ? 1 : centre + margin};
}

double chance_of_split(int lost, int gained) {
    int changed = lost + gained;
    double tail = 0;
    for (int fewer = 0; fewer <= lost && fewer <= gained; fewer++)
        tail += exp(lgamma(changed + 1) - lgamma(fewer + 1) - lgamma(changed - fewer + 1) -
                    changed * M_LN2);
    return fmin(2 * tail, 1);
}
