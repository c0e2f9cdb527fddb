/* A bump allocator that lays out arrays in one block, each at a multiple of 256 bytes. With a NULL
 * base it only counts bytes, so the same code can first size the block and then lay it out. */
#ifndef LOCKSTEP_BASE_ARENA_H
#define LOCKSTEP_BASE_ARENA_H

#include "base/numbers.h"

typedef struct {
    char *base;
    size_t used_bytes;
} ls_arena;

/* Returns space for `count` items of `size` bytes, or NULL if the arena is only counting. */
static inline void *ls_arena_alloc(ls_arena *arena, size_t count, size_t size) {
    void *array = arena->base ? arena->base + arena->used_bytes : NULL;
    arena->used_bytes += LS_ROUND_UP(count * size, 256);
    return array;
}

/* Points `pointer` at `count` new elements of its own type. */
#define LS_ARENA_ALLOC(arena, pointer, count)                                                      \
    ((pointer) = ls_arena_alloc(arena, count, sizeof *(pointer)))

#endif
