/* Filler text for generated prompts, and the seeded random numbers that choose it. */
#ifndef LOCKSTEP_LAUNCH_EVAL_PROSE_H
#define LOCKSTEP_LAUNCH_EVAL_PROSE_H

#include "base/numbers.h"
#include "base/span.h"

typedef struct {
    uint64_t key, counter;
} random_generator;

/* Returns the random stream for a seed, a `purpose` (any number that keeps the caller's streams
 * apart) and a prompt's index `sample`. So a run with more --samples starts with the same prompts
 * as one with fewer. */
static inline random_generator seeded_generator(uint64_t seed, int purpose, int sample) {
    return (random_generator){.key = ls_random(ls_random(ls_mix(seed), purpose), sample)};
}

/* The next number, from 0 to `limit` - 1. */
static inline int random_below(random_generator *generator, int limit) {
    return (int)(ls_random(generator->key, generator->counter++) % (uint64_t)limit);
}

/* Appends a random sentence about village life, which has no digits, and a space. */
void append_filler_sentence(ls_buffer *text, random_generator *generator);

#endif
