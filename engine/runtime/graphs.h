/* The CUDA graphs that a rank has captured, each under a key that says what it runs. */
#ifndef LOCKSTEP_ENGINE_RUNTIME_GRAPHS_H
#define LOCKSTEP_ENGINE_RUNTIME_GRAPHS_H

#include "kernels/kernels.h"

/* The parts of a step, as bits. */
enum { LS_FORWARD_PART = 1, LS_SAMPLING_PART = 2 };

enum { LS_ALL_PASSES = (1 << LS_PASSES) - 1 }; /* of the radix select, as bits */

typedef struct {
    unsigned parts;
    int spans, rows; /* of the padded decode step */
    bool filters;    /* its sampling applies top-k, top-p and min-p */
    bool timed;
} ls_graph_key;

typedef struct {
    ls_graph_key key;
    ls_graph *graph;
} ls_keyed_graph;

/* A zeroed cache is empty. */
typedef struct {
    ls_keyed_graph *items;
    size_t count, capacity;
} ls_graph_cache;

/* Captures the work that `launch` submits, and stores it under `key`. Returns NULL on failure. NCCL
 * connects, and CUDA loads a kernel, on first use, and neither is allowed during a capture. So the
 * same work must have run eagerly before. */
ls_graph *ls_capture_graph(ls_graph_cache *cache, ls_device *device, ls_graph_key key,
                           void (*launch)(void *context), void *context, ls_error *error);
/* Returns NULL if no graph has the key. */
ls_graph *ls_find_graph(const ls_graph_cache *cache, ls_graph_key key);
/* Replays `graph`, or if that is NULL, submits the work eagerly by calling `launch`. */
void ls_launch(ls_device *device, ls_graph *graph, void (*launch)(void *context), void *context);
void ls_graph_cache_free(ls_graph_cache *cache, ls_device *device);

#endif
