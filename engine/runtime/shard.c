/* One rank's share of the model and its buffers. They lie in six arenas, each a single allocation:
 * four on the device, and two in host memory, which is pinned for a GPU. The runner launches the
 * rank's steps, and its `pass` holds the forward pass's device, collectives and buffers. */
#include "engine/runtime/shard.h"

void ls_shard_init(ls_shard *shard, const ls_plan_inputs *inputs, const ls_step_limits *limits,
                   int rank) {
    *shard = (ls_shard){0};
    ls_settings settings = inputs->settings;
    settings.determinism = ls_resolve_determinism(inputs->config, &settings, inputs->on_gpu,
                                                  inputs->ranks, inputs->threads);
    settings.draft_tokens = limits->drafts;
    ls_model_init(&shard->model, inputs->config, inputs->checkpoint, &settings, inputs->ranks,
                  rank);
    /* With --shard-of, which times one rank's share of a larger job, this rank runs alone, and so
     * samples from its own vocabulary shard only. */
    ls_runner_init(&shard->runner, &shard->model, inputs->on_gpu,
                   inputs->settings.shard_of ? 1 : inputs->ranks, limits);
    if (!inputs->drafter)
        return;
    ls_drafter_init(&shard->drafter, inputs->drafter, &settings, &shard->runner.pass, limits);
    shard->runner.drafter = &shard->drafter;
}

/* Arena indices, in the order of allocation. The all-reduce arena comes first because allocating it
 * is collective: every rank must get there before any can have failed. */
enum {
    ALL_REDUCE_ARENA,
    WEIGHTS_ARENA,
    CACHE_ARENA,
    SCRATCH_ARENA,
    STAGING_ARENA,
    OFFLOAD_ARENA,
    ARENAS,
    FIRST_HOST_ARENA = STAGING_ARENA
};

static ls_arena *arena_at(ls_shard *shard, int index) {
    ls_arena *arenas[ARENAS] = {
        [ALL_REDUCE_ARENA] = &shard->all_reduce, [WEIGHTS_ARENA] = &shard->weights,
        [CACHE_ARENA] = &shard->cache,           [SCRATCH_ARENA] = &shard->scratch,
        [STAGING_ARENA] = &shard->staging,       [OFFLOAD_ARENA] = &shard->offload};
    return arenas[index];
}

void ls_shard_free(ls_shard *shard) {
    ls_device *device = shard->runner.pass.device;
    ls_drafter_free(&shard->drafter);
    ls_runner_free(&shard->runner);
    for (int i = 0; i < ARENAS; i++) {
        const ls_arena *arena = arena_at(shard, i);
        if (!arena->base)
            continue;
        if (i == ALL_REDUCE_ARENA)
            ls_release_for_all_reduce(device, shard->runner.pass.collectives, arena->base,
                                      arena->used_bytes);
        else if (i < FIRST_HOST_ARENA)
            device->kernels->release(device, arena->base, arena->used_bytes);
        else
            device->kernels->release_staging(device, arena->base, arena->used_bytes);
    }
    ls_model_free(&shard->model);
    *shard = (ls_shard){0};
}

void ls_shard_lay_out(ls_shard *shard, int pages, int host_pages) {
    for (int i = 0; i < ARENAS; i++)
        arena_at(shard, i)->used_bytes = 0;
    ls_drafter *drafter = shard->runner.drafter;
    ls_model_lay_out(&shard->model, &shard->weights);
    size_t target_bytes = shard->weights.used_bytes;
    if (drafter)
        ls_model_lay_out(&drafter->model, &shard->weights);
    shard->drafter_weight_bytes = shard->weights.used_bytes - target_bytes;
    ls_runner_lay_out(&shard->runner, &shard->scratch, &shard->staging);
    ls_pass_lay_out_all_reduce(&shard->runner.pass, shard->runner.limits.rows, &shard->all_reduce);
    shard->runner.pass.cache = ls_lay_out_page_pool(&shard->model, &shard->cache, pages);
    shard->runner.offload = ls_lay_out_page_pool(&shard->model, &shard->offload, host_pages);
    if (!drafter)
        return;
    ls_drafter_lay_out(drafter, &shard->runner.sampling, &shard->scratch, &shard->staging,
                       &shard->all_reduce);
    ls_drafter_lay_out_cache(drafter, &shard->cache, pages, &shard->offload, host_pages);
}

bool ls_shard_allocate(ls_shard *shard, ls_device *device, ls_collectives *collectives,
                       ls_error *error) {
    shard->runner.pass.device = device;
    shard->runner.pass.collectives = collectives;
    for (int i = 0; i < ARENAS; i++) {
        ls_arena *arena = arena_at(shard, i);
        if (i == ALL_REDUCE_ARENA)
            arena->base = ls_allocate_for_all_reduce(device, collectives, arena->used_bytes, error);
        else if (i < FIRST_HOST_ARENA)
            arena->base = device->kernels->allocate(device, arena->used_bytes, error);
        else
            arena->base = device->kernels->allocate_staging(device, arena->used_bytes, error);
        if (!arena->base)
            return false;
    }
    ls_shard_lay_out(shard, shard->runner.pass.cache.pages, shard->runner.offload.pages);
    return !shard->runner.drafter || ls_drafter_attach(&shard->drafter, error);
}

/* It writes 0xff bytes, which are NaNs as floats, so that no code can come to rely on fresh memory
 * being zero. */
void ls_shard_prefault(ls_shard *shard) {
    for (int i = 0; i < ARENAS; i++)
        if (i != WEIGHTS_ARENA)
            memset(arena_at(shard, i)->base, 0xff, arena_at(shard, i)->used_bytes);
}
