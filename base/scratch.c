#include "base/scratch.h"

#include <stdlib.h>

#include "base/host.h"

void *ls_scratch_alloc(ls_scratch *pool, size_t count, size_t size) {
    pool->allocations =
        ls_reserve(pool->allocations, &pool->capacity, pool->count + 1, sizeof *pool->allocations);
    void *memory = ls_alloc(count, size);
    pool->allocations[pool->count++] = memory;
    return memory;
}

void ls_scratch_rewind(ls_scratch *pool, size_t mark) {
    while (pool->count > mark)
        free(pool->allocations[--pool->count]);
}

void ls_scratch_free(ls_scratch *pool) {
    ls_scratch_rewind(pool, 0);
    free(pool->allocations);
    *pool = (ls_scratch){0};
}
