/* Everything that one rank keeps on its device, and the arenas that hold it. Laying it out needs no
 * device, which is how `plan` sizes memory. */
#ifndef LOCKSTEP_ENGINE_RUNTIME_SHARD_H
#define LOCKSTEP_ENGINE_RUNTIME_SHARD_H

#include "engine/runtime/runner.h"

/* The inputs from which all memory sizes follow. */
typedef struct {
    const ls_config *config;
    ls_checkpoint *checkpoint;     /* NULL until it has been opened */
    const ls_draft_model *drafter; /* NULL unless a model drafts */
    ls_settings settings;
    bool on_gpu;
    int ranks;
    int threads;                   /* the most that any CPU rank has; 0 if that is not known */
    const size_t *available_bytes; /* [rank]: free device memory */
} ls_plan_inputs;

typedef struct {
    ls_model model;
    ls_runner runner;
    ls_drafter drafter;                           /* in use if `runner.drafter` is set */
    ls_arena weights, cache, scratch, all_reduce; /* device memory */
    ls_arena staging, offload;                    /* host memory */
    size_t drafter_weight_bytes;                  /* of `weights` */
} ls_shard;

/* Describes the rank's part of the model, without any device memory yet. The shard points into
 * itself, so it must not be moved or copied afterwards. */
void ls_shard_init(ls_shard *shard, const ls_plan_inputs *inputs, const ls_step_limits *limits,
                   int rank);
/* Accepts a zeroed shard, and leaves one. */
void ls_shard_free(ls_shard *shard);

/* Places every buffer in its arena, with `pages` of KV cache and `host_pages` for its offload.
 * Before the arenas are allocated, this only finds their sizes. */
void ls_shard_lay_out(ls_shard *shard, int pages, int host_pages);
/* Collective. Allocates the arenas at the sizes last found, and lays them out again. */
bool ls_shard_allocate(ls_shard *shard, ls_device *device, ls_collectives *collectives,
                       ls_error *error);
/* For the CPU back end: writes to all memory but the weights, so that the system commits it now. */
void ls_shard_prefault(ls_shard *shard);

#endif
