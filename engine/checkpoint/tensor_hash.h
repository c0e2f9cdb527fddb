/* A hash of a tensor's bytes that can be computed from pieces of any size, in any order, and on
 * different ranks. So the loader hashes what it reads anyway, however the tensor is sharded. The
 * hash is not cryptographic. Files of answers record it, so its value must never change. */
#ifndef LOCKSTEP_ENGINE_CHECKPOINT_TENSOR_HASH_H
#define LOCKSTEP_ENGINE_CHECKPOINT_TENSOR_HASH_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Starts zeroed. Both members are sums over the pieces. */
typedef struct {
    uint64_t contents; /* a hash of the bytes */
    uint64_t coverage; /* a hash of which bytes have been added, and how often; 0 for none */
} ls_tensor_hash;

/* Adds a piece that starts at byte `first_byte` of the tensor. */
void ls_tensor_hash_add(ls_tensor_hash *hash, size_t first_byte, const void *data, size_t bytes);
/* Adds all the pieces that `other` has hashed. */
void ls_tensor_hash_merge(ls_tensor_hash *hash, ls_tensor_hash other);
/* Tells whether each byte of a tensor of this size has been added exactly once. */
bool ls_tensor_hash_is_complete(ls_tensor_hash hash, size_t tensor_bytes);

#endif
