/* Rank 0 gives orders and the other ranks follow them, all in lockstep. */
#include "engine/runtime/engine.h"

typedef struct {
    enum { STEP, MEASURE, REST, STOP } kind;
    ls_step_shape shape;
} order;

/* Rank 0 is about to wait for others, or is through with that. A CPU that works alone waits for
 * nobody, and its steps may take any time. */
static void expect_progress(ls_engine *self, bool expected) {
    ls_group_expect_progress(self->group,
                             expected && (self->summary.ranks > 1 || self->placement.on_gpu));
}

static bool check_loaded(const ls_engine *engine, const char *call, ls_error *error) {
    return engine->stage >= LS_LOADED ||
           ls_fail(error, "%s needs a loaded engine; call ls_engine_load first", call);
}

bool ls_may_lead(const ls_engine *engine, const char *call, ls_error *error) {
    if (ls_group_self(engine->group)->rank != 0)
        return ls_fail(error, "%s is for rank 0; the other ranks call ls_engine_follow", call);
    if (engine->stage == LS_DELIVERING)
        return ls_fail(error, "%s cannot be called from on_event", call);
    return check_loaded(engine, call, error);
}

static void give_order(ls_engine *self, order next) {
    expect_progress(self, true);
    if (!self->followers_awake)
        ls_group_wake(self->group);
    self->followers_awake = next.kind != REST;
    ls_group_broadcast(self->group, &next, sizeof next);
}

void ls_rest_if_idle(ls_engine *engine) {
    if (engine->requests == 0 && engine->followers_awake)
        give_order(engine, (order){REST, {0}});
    expect_progress(engine, false);
}

/* Shares the step that rank 0 has staged, and starts it. */
static void start_step(ls_engine *self, const ls_step_shape *shape) {
    int fence = self->next_fence;
    ls_group_broadcast(self->group, self->shard.runner.staged_steps[fence],
                       ls_step_at(NULL, shape).bytes);
    ls_runner_start(&self->shard.runner, fence, shape);
    self->next_fence = (fence + 1) % LS_FENCES;
}

static bool commit_oldest(ls_engine *self, ls_error *error) {
    const ls_runner *runner = &self->shard.runner;
    int fence = (self->next_fence + LS_FENCES - self->flights--) % LS_FENCES;
    expect_progress(self, true);
    if (!ls_runner_wait(&self->shard.runner, fence, error))
        return false;
    expect_progress(self, false); /* the events' takers may block */
    const ls_step_shape *shape = &self->shapes[fence];
    self->stage = LS_DELIVERING;
    if (shape->timed)
        memcpy(self->clocks, runner->staged_clocks[fence], sizeof self->clocks);
    for (int sample = 0; sample < shape->samples; sample++) {
        ls_result result = {.choice = runner->staged_tokens[fence][sample],
                            .select_top_logits =
                                runner->staged_top_logits[fence] + sample * shape->top_count,
                            .shard_stride = (size_t)shape->samples * shape->top_count};
        ls_sample_owner owner = ls_commit(self->scheduler, fence, sample, result.choice.token);
        if (owner.sequence)
            ls_deliver(self, owner, &result);
    }
    self->stage = LS_LOADED;
    ls_drop_cancelled(self);
    return true;
}

bool ls_engine_step(ls_engine *engine, ls_error *error) {
    if (!ls_may_lead(engine, __func__, error))
        return false;
    int fence = engine->next_fence;
    order next = {STEP, {0}};
    bool started = ls_schedule(engine->scheduler, fence, engine->shard.runner.staged_steps[fence],
                               &next.shape);
    if (started) {
        give_order(engine, next);
        start_step(engine, &next.shape);
        engine->shapes[fence] = next.shape;
        engine->flights++;
    }
    /* A GPU is left the newest step to work on while the host commits the one before. */
    int left_in_flight = started && engine->placement.on_gpu;
    if (engine->flights > left_in_flight && !commit_oldest(engine, error))
        return false;
    ls_rest_if_idle(engine);
    return true;
}

bool ls_engine_measure_rates(ls_engine *engine, ls_work *rate, ls_error *error) {
    if (!ls_may_lead(engine, __func__, error))
        return false;
    while (engine->flights > 0)
        if (!commit_oldest(engine, error))
            return false;
    give_order(engine, (order){MEASURE, {0}});
    if (!ls_measure_rates(engine, rate, error))
        return false;
    ls_rest_if_idle(engine);
    return true;
}

bool ls_engine_follow(ls_engine *engine, ls_error *error) {
    if (ls_group_self(engine->group)->rank == 0)
        return ls_fail(error, "ls_engine_follow is not for rank 0, which submits and steps");
    if (engine->stage == LS_FOLLOWED)
        return ls_fail(error, "ls_engine_follow has returned before; destroy the engine");
    if (!check_loaded(engine, __func__, error))
        return false;
    engine->stage = LS_FOLLOWED;
    for (order next = {REST, {0}}; next.kind != STOP;) {
        /* The staging that the next step goes to may still be on its way to the device. */
        if (!ls_runner_wait(&engine->shard.runner, engine->next_fence, error))
            return false;
        if (next.kind == REST)
            ls_group_sleep(engine->group);
        ls_group_broadcast(engine->group, &next, sizeof next);
        if (next.kind == STEP)
            start_step(engine, &next.shape);
        else if (next.kind == MEASURE && !ls_measure_rates(engine, &(ls_work){0}, error))
            return false;
    }
    return true;
}

void ls_stop_stepping(ls_engine *engine) {
    ls_error error;
    if (ls_group_self(engine->group)->rank == 0)
        give_order(engine, (order){STOP, {0}});
    else if (engine->stage != LS_FOLLOWED && !ls_engine_follow(engine, &error))
        ls_group_end_job(engine->group, &error);
    /* What is still in flight belongs to requests that have ended, so an error has no taker. */
    ls_device *device = engine->placement.device;
    device->kernels->join_transfers(device);
    ls_runner_drain(&engine->shard.runner, engine->next_fence, &error);
}
