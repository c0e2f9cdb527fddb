/* Random numbers for checks and tests. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_RANDOM_H
#define LOCKSTEP_KERNELS_SELFTEST_RANDOM_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Seeded, so that every run draws the same numbers. */
void random_seed(uint64_t seed);
int random_between(int lowest, int highest);
double random_unit(void); /* in [0, 1) */

#ifdef __cplusplus
}
#endif
#endif
