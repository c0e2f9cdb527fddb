#include "kernels/selftest/random.h"

#include "base/numbers.h"

static uint64_t random_key, random_counter;

void random_seed(uint64_t seed) {
    random_key = ls_mix(seed);
    random_counter = 0;
}

int random_between(int lowest, int highest) {
    return lowest + (int)(random_unit() * ((double)highest - lowest + 1));
}

double random_unit(void) {
    /* The top 53 bits of a hash of the counter fill a double's mantissa. */
    return (double)(ls_random(random_key, random_counter++) >> 11) * 0x1p-53;
}
