/* A make-believe device for the scheduler's steps, standing for all members of a team.
 *
 * It has two layers for each table. Where a real device keeps a key, the first keeps the token and
 * the second a hash of the tokens that it sees, and a draw hashes all of the second's and the
 * slot's marks. So any slip in pages, slots or order changes a draw. Transfers land only when the
 * next step begins. */
#ifndef LOCKSTEP_TESTS_UNIT_DEVICE_H
#define LOCKSTEP_TESTS_UNIT_DEVICE_H

#include "engine/schedule/scheduler.h"

enum { SIMULATED_VOCABULARY = 50 };

typedef struct device device;

device *device_create(const ls_schedule_settings *settings);
void device_destroy(device *self);

/* Fills in a hash for each draw. Returns what is wrong with the step, or NULL. */
const char *device_run(device *self, const ls_step *step, const ls_step_shape *shape,
                       uint64_t *hashes);

/* What a draw after these tokens must give. Its token is that modulo the vocabulary. */
uint64_t expected_hash(const ls_tables *tables, int frequency_set, uint64_t noise_key,
                       const int32_t *tokens, int count, const ls_token_penalty *penalty_state);

#endif
