/* The CPU device, as its kernels see it. Its work is done by the time a call returns. */
#ifndef LOCKSTEP_KERNELS_CPU_CPU_H
#define LOCKSTEP_KERNELS_CPU_CPU_H

#include "kernels/kernels.h"

typedef struct ls_thread_pool ls_thread_pool;

typedef struct {
    ls_device base;
    ls_kernels kernels;
    int threads;
    ls_thread_pool *team;
    void *workspace;    /* each operation uses it from the start */
    size_t part_floats; /* its room for the results of attention's parts */
} ls_cpu;

/* What bounds the workspace, in every kernel set. */
enum {
    MAX_BAND_ROWS = 12,
    WHOLE_BANDS = 60,               /* rows that fill bands of any set's height */
    BLOCK_TOKENS = 9 * WHOLE_BANDS, /* that meet a strip of weights while it is in cache */
    MAX_TILE_HEADS = 128,           /* of an attention task */
    MAX_PARTS = 1024,               /* attention tasks that are part of a tile */
    TASK_BYTES = 80,
};

/* Weights are read from this many places at once, each in address order. A core fetches ahead for
 * each such stream by itself, and on Zen 3 four get half as much again from memory as one. */
enum { PLANES = 4 };

/* The most rows in a wave of experts, where at worst each pick has a band to itself. */
static inline size_t ls_cpu_wave_rows(int tokens, int top_k) {
    return LS_MIN((size_t)tokens * top_k * MAX_BAND_ROWS, (size_t)BLOCK_TOKENS);
}

void ls_cpu_route(ls_device *device, const ls_route *op);

/* Free it with free(). */
ls_thread_pool *ls_thread_pool_create(int threads);
void ls_cpu_stand_by(ls_device *device, void (*lead)(void *context), void *context);

/* Says which matrix the next jobs read. Steps repeat, so idle threads can then fetch their share of
 * the one that came after it the last time. */
void ls_cpu_note_weights(ls_device *device, const void *start, size_t plane_bytes);

typedef void ls_cpu_job(const void *context, int item);
/* Does the items on all threads, each of which takes mostly consecutive ones; or with
 * `worth_threads` false, on this one. */
void ls_cpu_share(ls_device *device, bool worth_threads, int items, ls_cpu_job *job,
                  const void *context);

#endif
