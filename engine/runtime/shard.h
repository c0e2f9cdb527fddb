/* All that one rank keeps on its device, and the memory for it. Laying it out needs no device. */
#ifndef LOCKSTEP_ENGINE_RUNTIME_SHARD_H
#define LOCKSTEP_ENGINE_RUNTIME_SHARD_H

#include "engine/runtime/runner.h"

/* What sizes follow from. */
typedef struct {
    const ls_config *config;
    ls_checkpoint *checkpoint; /* once it is open */
    ls_settings settings;
    bool on_gpu;
    int ranks;
    const size_t *available_bytes; /* [rank] */
} ls_plan_inputs;

typedef struct {
    ls_model model;
    ls_runner runner;
    ls_arena weights, cache, scratch, sums; /* device memory */
    ls_arena staging, offload;              /* host memory */
} ls_shard;

/* The shard must stay where it is. */
void ls_shard_init(ls_shard *shard, const ls_plan_inputs *inputs, const ls_step_limits *limits,
                   int rank);
/* Accepts a zeroed shard, and leaves one. */
void ls_shard_free(ls_shard *shard);

/* Lays out the arenas from their starts. Before they are allocated, that measures them. */
void ls_shard_lay_out(ls_shard *shard, int pages, int host_pages);
/* Collective. Takes the memory that was measured, and lays it out. */
bool ls_shard_allocate(ls_shard *shard, ls_device *device, ls_collectives *collectives,
                       ls_error *error);
/* For the CPU: writes to all the memory that loading does not. */
void ls_shard_touch(ls_shard *shard);

#endif
