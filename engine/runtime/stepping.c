/* The step loop. Rank 0 schedules each step and broadcasts a command. The other ranks, the
 * followers, wait for commands and carry them out, so all ranks run the same steps in lockstep.
 *
 * A step is staged in pinned host memory, is in flight once launched, and is committed when its
 * tokens have been given to the scheduler. Steps use the fences (CUDA events) in turn, and a
 * fence's index also selects the step's staging buffers. While there are no requests, the followers
 * sleep instead of spinning. A step's shape is the lengths of its arrays, and its samples are the
 * new tokens and prompt logprobs that it yields.
 *
 * A step's masks depend on the tokens of the step before it. So a step that has masks is launched
 * in two halves: while its forward pass runs, rank 0 commits the earlier step, works out the masks
 * and broadcasts them, and then all ranks launch the sampling.
 *
 * All of this happens within one replica: here, rank 0 is its leader. */
#include "base/host.h"
#include "engine/runtime/engine.h"
#include "engine/runtime/masks.h"

typedef struct {
    enum { STEP, MEASURE_RATES, SLEEP, STOP } kind;
    ls_step_shape shape;
    int masks;
} command;

/* Tells the watchdog whether rank 0 is waiting for other ranks or a GPU, in which case a long stall
 * is a fault. A single CPU rank waits for nobody, and its steps may take any time. */
static void expect_progress(ls_engine *self, bool expected) {
    ls_group_expect_progress(self->group,
                             expected && (self->summary.ranks > 1 || self->placement.on_gpu));
}

/* On rank 0: broadcasts a command to the followers, after waking them if they sleep. */
static void send_command(ls_engine *self, command next) {
    expect_progress(self, true);
    if (!self->followers_awake)
        ls_group_wake(self->group);
    self->followers_awake = next.kind != SLEEP;
    ls_group_broadcast(self->group, &next, sizeof next);
}

void ls_sleep_if_idle(ls_engine *engine) {
    if (engine->request_count == 0 && engine->followers_awake)
        send_command(engine, (command){.kind = SLEEP});
    expect_progress(engine, false);
}

/* Collective. Broadcasts the step that rank 0 has staged, and launches it. If it has masks, only
 * the forward pass is launched, and sample_with_masks must follow. */
static void start_step(ls_engine *self, const command *step) {
    ls_runner *runner = &self->shard.runner;
    int fence = self->next_fence;
    ls_group_broadcast(self->group, runner->staged_steps[fence],
                       ls_step_at(/* base */ NULL, &step->shape).bytes);
    if (step->masks > 0)
        ls_runner_start_forward(runner, fence, &step->shape);
    else
        ls_runner_start(runner, fence, &step->shape);
    self->next_fence = (fence + 1) % LS_FENCES;
}

/* Collective. Rank 0, which must have committed all earlier steps, works out the newest step's
 * masks and broadcasts them. Then all ranks launch its sampling. */
static void sample_with_masks(ls_engine *self, const command *step) {
    int fence = (self->next_fence + LS_FENCES - 1) % LS_FENCES;
    size_t words = step->masks * ls_mask_words(self->config.vocabulary);
    self->masks = ls_reserve(self->masks, &self->mask_capacity, words, sizeof *self->masks);
    if (self->scheduler) {
        ls_fill_masks(self, fence, &step->shape, self->masks);
        expect_progress(self, true);
    }
    ls_group_broadcast(self->group, self->masks, words * sizeof *self->masks);
    ls_runner_start_sampling(&self->shard.runner, fence, &step->shape, self->masks, step->masks);
}

/* Waits for the oldest in-flight step, gives its tokens to the scheduler, and delivers their
 * events. */
static bool commit_oldest(ls_engine *self, ls_error *error) {
    const ls_runner *runner = &self->shard.runner;
    int fence = (self->next_fence + LS_FENCES - self->steps_in_flight) % LS_FENCES;
    self->steps_in_flight--;
    expect_progress(self, true);
    if (!ls_runner_wait(&self->shard.runner, fence, error))
        return false;
    expect_progress(self, false); /* on_event may block for any time */
    const ls_step_shape *shape = &self->shapes[fence];
    self->is_delivering = true;
    if (shape->timed) /* a benchmark wants the device's times for the parts of the step */
        memcpy(self->clocks, runner->staged_clocks[fence], sizeof self->clocks);
    for (int sample = 0; sample < shape->samples; sample++) {
        ls_sample_result result = {.sampled = runner->staged_tokens[fence][sample],
                                   .top_logits =
                                       runner->staged_top_logits[fence] + sample * shape->top_count,
                                   .shard_stride = (size_t)shape->samples * shape->top_count};
        ls_sample_owner owner = ls_commit(self->scheduler, fence, sample, result.sampled.token,
                                          !result.sampled.rejected);
        if (owner.sequence)
            ls_deliver(self, owner, &result);
    }
    self->is_delivering = false;
    ls_drop_cancelled(self);
    return true;
}

/* Commits the steps in flight, except for the newest `steps_to_leave`. */
static bool commit_steps(ls_engine *self, int steps_to_leave, ls_error *error) {
    while (self->steps_in_flight > steps_to_leave)
        if (!commit_oldest(self, error))
            return false;
    return true;
}

bool ls_run_step(ls_engine *engine, ls_error *error) {
    int fence = engine->next_fence;
    command next = {.kind = STEP};
    ls_pause_slow_sequences(engine);
    bool started = ls_schedule(engine->scheduler, fence, engine->shard.runner.staged_steps[fence],
                               &next.shape);
    if (started) {
        next.masks = ls_assign_masks(engine, fence, &next.shape);
        send_command(engine, next);
        start_step(engine, &next);
        engine->shapes[fence] = next.shape;
        engine->steps_in_flight++;
    }
    if (next.masks > 0) {
        if (!commit_steps(engine, /* steps_to_leave */ 1, error))
            return false;
        sample_with_masks(engine, &next);
    }
    /* A GPU keeps working on the newest step while the host commits the one before it. But the
     * scheduler cannot go on from a step with drafts until it knows which were accepted. */
    bool runs_ahead = started && engine->placement.on_gpu && next.shape.draft_rows == 0;
    if (!commit_steps(engine, /* steps_to_leave */ runs_ahead ? 1 : 0, error))
        return false;
    ls_sleep_if_idle(engine);
    return true;
}

bool ls_engine_measure_rates(ls_engine *engine, ls_work *rate, ls_error *error) {
    if (!ls_check_rank0_call(engine, __func__, error))
        return false;
    if (engine->router)
        return ls_fail(error, "%s needs an engine of one replica", __func__);
    if (!commit_steps(engine, /* steps_to_leave */ 0, error))
        return false;
    send_command(engine, (command){.kind = MEASURE_RATES});
    if (!ls_measure_rates(engine, rate, error))
        return false;
    ls_sleep_if_idle(engine);
    return true;
}

bool ls_follow_leader(ls_engine *engine, ls_error *error) {
    for (command next = {.kind = SLEEP}; next.kind != STOP;) {
        /* Wait until the staging buffer that will receive the next step has been uploaded. */
        if (!ls_runner_wait(&engine->shard.runner, engine->next_fence, error))
            return false;
        if (next.kind == SLEEP)
            ls_group_sleep(engine->group);
        ls_group_broadcast(engine->group, &next, sizeof next);
        if (next.kind == STEP)
            start_step(engine, &next);
        if (next.masks > 0)
            sample_with_masks(engine, &next);
        if (next.kind == MEASURE_RATES && !ls_measure_rates(engine, &(ls_work){0}, error))
            return false;
    }
    return true;
}

void ls_stop_stepping(ls_engine *engine) {
    ls_error error;
    /* A rank that has not followed yet does so now, to be told to stop. */
    if (ls_group_self(engine->job)->rank > 0 && engine->stage != LS_FOLLOWING &&
        !ls_engine_follow(engine, &error))
        ls_group_end_job(engine->job, &error);
    if (ls_group_self(engine->group)->rank == 0)
        send_command(engine, (command){.kind = STOP});
    /* The in-flight steps belong to requests that have ended, so nobody is told of an error. */
    ls_device *device = engine->placement.device;
    device->kernels->join_transfers(device); /* so that the wait covers KV offload's copies */
    ls_runner_drain(&engine->shard.runner, engine->next_fence, &error);
}
