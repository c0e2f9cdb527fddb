/* The CPU device's state, the sizes that bound its workspace, and its thread pool. Operations on
 * the CPU are synchronous: their work is complete when the call returns. */
#ifndef LOCKSTEP_KERNELS_CPU_CPU_H
#define LOCKSTEP_KERNELS_CPU_CPU_H

#include "kernels/kernels.h"

typedef struct ls_thread_pool ls_thread_pool;

typedef struct {
    ls_device base;
    ls_kernels kernels;
    int threads;
    ls_thread_pool *pool;
    void *workspace;        /* scratch memory, which each operation uses from its start */
    size_t split_kv_floats; /* floats at the workspace's start for attention's split-KV results */
} ls_cpu;

/* Sizes that bound the workspace, and that hold for every instruction set. A panel is the few rows
 * of activations that the matrix product keeps in registers (multiply.h). */
enum {
    MAX_PANEL_ROWS = 12,
    PANEL_ROWS_MULTIPLE = 60, /* a row count that every instruction set's panel height divides */
    /* The tokens that are multiplied by some weights while those are in the CPU's cache. */
    BLOCK_TOKENS = 9 * PANEL_ROWS_MULTIPLE,
    MAX_TILE_QUERIES = 128, /* tokens times query heads, in one attention task */
    MAX_SPLITS = 1024,      /* split-KV tasks in one call of `attention` */
    TASK_BYTES = 80,        /* at least sizeof(attention_task) */
};

enum { CACHE_LINE_BYTES = 64 };

/* A weight matrix is interleaved over this many planes: separate regions of memory that are read at
 * once, each in address order. A core's hardware prefetcher follows each stream separately, and on
 * Zen 3 four streams get 1.5 times the bandwidth of one. */
enum { PLANES = 4 };

/* Prefetches `bytes` from each of a weight matrix's PLANES regions (planes), which lie
 * `plane_bytes` apart, into L1 or only into L2. `start` is in the first plane. */
static inline __attribute__((always_inline)) void
prefetch_planes(const char *start, size_t plane_bytes, int bytes, bool into_l1) {
    for (int offset = 0; offset < bytes; offset += CACHE_LINE_BYTES)
        for (int plane = 0; plane < PLANES; plane++)
            if (into_l1)
                __builtin_prefetch(start + plane * plane_bytes + offset, 0, 3);
            else
                __builtin_prefetch(start + plane * plane_bytes + offset, 0, 2);
}

/* Returns the most rows of activations that the MoE kernel (experts.c) processes at once, as one
 * wave. In the worst case every (token, expert) pair is padded to the MAX_PANEL_ROWS rows that the
 * matrix product takes together. */
static inline size_t ls_cpu_wave_rows(int tokens, int top_k) {
    return LS_MIN((size_t)tokens * top_k * MAX_PANEL_ROWS, (size_t)BLOCK_TOKENS);
}

/* Selects each token's top-k experts, and their weights, from the router's logits. */
void ls_cpu_route(ls_device *device, const ls_route *op);
void ls_cpu_join_columns(ls_device *device, const ls_join_columns *op);
void ls_cpu_pack_pages(ls_device *device, const ls_pack_pages *op);

/* The caller frees the pool with free(). */
ls_thread_pool *ls_thread_pool_create(int threads);
/* Calls `body` on this thread while the pool's other threads spin, waiting for the jobs that `body`
 * submits. It implements ls_kernels.with_threads. */
void ls_cpu_with_threads(ls_device *device, void (*body)(void *context), void *context);

/* Tells the pool which weight matrix the next jobs read. Every step reads the matrices in the same
 * order, so idle threads can then prefetch their share of the matrix that followed it last time.
 * The threads' shares start evenly spaced over the first `divided_bytes` of each plane. */
void ls_cpu_announce_weights(ls_device *device, const void *start, size_t plane_bytes,
                             size_t divided_bytes);

typedef void ls_cpu_job(const void *context, int item);
/* Calls job(context, item) for each item from 0 to items - 1, and returns when all are done. The
 * items are spread over the pool's threads, each of which takes mostly consecutive ones. If
 * `use_threads` is false, the calling thread does them all. */
void ls_cpu_parallel_for(ls_device *device, bool use_threads, int items, ls_cpu_job *job,
                         const void *context);

#endif
