/* A seeded random number generator for the self-test and the tests, so that every run is the
 * same. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_RANDOM_H
#define LOCKSTEP_KERNELS_SELFTEST_RANDOM_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

void random_seed(uint64_t seed);
int random_between(int lowest, int highest); /* both ends included */
double random_unit(void);                    /* in [0, 1) */

#ifdef __cplusplus
}
#endif
#endif
