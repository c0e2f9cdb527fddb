/* A fake device that runs the scheduler's steps, standing for all ranks of a context-parallel
 * group.
 *
 * It has two layers for each page table. Where a real device caches a key, the first layer caches
 * the token, and the second a hash of the tokens that it attends to. A sample hashes the second
 * layer's cache and the slot's penalty state, so any mistake in pages, slots or order changes it.
 * A recurrent state is a hash of all tokens so far, which follows the contract of the real
 * operation: it is updated in place, and drafts are applied by the next span.
 * Swaps to and from the host complete only when the next step begins. Its model drafter guesses. */
#ifndef LOCKSTEP_TESTS_UNIT_DEVICE_H
#define LOCKSTEP_TESTS_UNIT_DEVICE_H

#include "engine/schedule/scheduler.h"

enum { SIMULATED_VOCABULARY = 50 };

typedef struct device device;

device *device_create(const ls_schedule_settings *settings);
void device_destroy(device *self);

typedef struct {
    uint64_t hash;
    bool valid; /* its row holds no draft, or an accepted one */
} device_sample;

/* Fills in the result of each sample. Returns what is wrong with the step, or NULL. */
const char *device_run(device *self, const ls_step *step, const ls_step_shape *shape,
                       device_sample *results);

/* The token of a sample. Most are 0, so that drafts are often right. */
int32_t token_of(uint64_t hash);

/* The hash that a sample after these tokens must have. */
uint64_t expected_hash(const ls_tables *tables, int frequency_set, uint64_t noise_key,
                       const int32_t *tokens, int count, const ls_token_penalty *penalty_state);

#endif
