/* A scratch pool: many host allocations that are freed together, newest first. */
#ifndef LOCKSTEP_BASE_SCRATCH_H
#define LOCKSTEP_BASE_SCRATCH_H

#include <stddef.h>

/* Zero-initialise before use. */
typedef struct {
    void **allocations;
    size_t count, capacity;
} ls_scratch;

/* Returns zeroed memory that the pool owns. Like ls_alloc, it aborts if there is none. */
void *ls_scratch_alloc(ls_scratch *pool, size_t count, size_t size)
    __attribute__((returns_nonnull));

/* Frees all that was allocated since `pool->count` had the value `mark`. */
void ls_scratch_rewind(ls_scratch *pool, size_t mark);

/* Frees everything, and leaves an empty pool. */
void ls_scratch_free(ls_scratch *pool);

#endif
