/* Seeded choices, and filler text. */
#ifndef LOCKSTEP_LAUNCH_EVAL_PROSE_H
#define LOCKSTEP_LAUNCH_EVAL_PROSE_H

#include "base/numbers.h"
#include "text/span.h"

typedef struct {
    uint64_t key, rolls;
} dice;

/* Each seed, purpose and sample has numbers of its own, so more samples extend fewer. */
static inline dice dice_for(uint64_t seed, int purpose, int sample) {
    return (dice){ls_random(ls_random(ls_mix(seed), purpose), sample), 0};
}

/* From 0 to `sides` - 1. */
static inline int roll(dice *self, int sides) {
    return (int)(ls_random(self->key, self->rolls++) % (uint64_t)sides);
}

/* Appends a sentence about village life, without digits, and a space. */
void add_filler(ls_buffer *text, dice *chance);

#endif
