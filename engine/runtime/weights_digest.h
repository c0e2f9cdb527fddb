/* Hashes every byte of the tensors that the model uses, while the ranks load them. The digest does
 * not depend on the rank count, or on how the tensors are spread over the checkpoint's files. */
#ifndef LOCKSTEP_ENGINE_RUNTIME_WEIGHTS_DIGEST_H
#define LOCKSTEP_ENGINE_RUNTIME_WEIGHTS_DIGEST_H

#include "engine/checkpoint/checkpoint.h"
#include "parallel/group/group.h"

/* Collective. Combines what the ranks have read since ls_checkpoint_start_hashing, and gives all of
 * them the same digest. Files of answers record it, so its value must never change. */
bool ls_digest_weights(ls_group *group, const ls_checkpoint *checkpoint, uint64_t *digest,
                       ls_error *error);

#endif
