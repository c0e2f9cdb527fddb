/* Carves arrays out of one block. Carving from a NULL base only counts, so the code that lays
 * memory out is also the code that sizes it. */
#ifndef LOCKSTEP_BASE_ARENA_H
#define LOCKSTEP_BASE_ARENA_H

#include "base/numbers.h"

typedef struct {
    char *base;
    size_t used_bytes;
} ls_arena;

static inline void *ls_arena_alloc(ls_arena *arena, size_t count, size_t size) {
    void *array = arena->base ? arena->base + arena->used_bytes : NULL;
    arena->used_bytes += LS_ROUND_UP(count * size, 256);
    return array;
}

#define LS_ARENA_ALLOC(arena, pointer, count)                                                      \
    ((pointer) = ls_arena_alloc(arena, count, sizeof *(pointer)))

#endif
