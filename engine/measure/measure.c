/* The calls of lockstep/measure.h: a step's cost, and the rates that the hardware can reach.
 *
 * `engine->shard` is this rank's part of the model, and its runner queues work on the device. */
#include "base/host.h"
#include "engine/measure/dummy_pass.h"
#include "engine/plan/cost.h"
#include "engine/plan/sequence_bytes.h"
#include "engine/runtime/engine.h"

ls_cost ls_engine_cost(const ls_engine *engine, int rank, ls_load load) {
    ls_plan_inputs inputs = {.config = &engine->config,
                             .settings = engine->settings,
                             .on_gpu = engine->placement.on_gpu,
                             .ranks = engine->shard.model.ranks};
    /* With --shard-of, one process runs a single rank of a larger plan. */
    int first_planned_rank = engine->settings.shard_of ? engine->shard.model.rank : 0;
    return ls_step_cost(&inputs, &engine->plan, first_planned_rank + rank, load);
}

int64_t ls_engine_sequences(const ls_engine *engine, int tokens, int shared_tokens) {
    return ls_plan_sequence_capacity(&engine->plan, engine->plan.pages, tokens, shared_tokens);
}

size_t ls_engine_sequence_bytes(const ls_engine *engine, int tokens) {
    return ls_sequence_bytes(&engine->config, engine->settings.kv_type, LS_OWN_ATTENTION, tokens);
}

void ls_engine_set_trial(ls_engine *engine, ls_trial trial) {
    ls_scheduler_set_trial(engine->scheduler, trial);
}

void ls_engine_read_clocks(const ls_engine *engine, uint64_t nanoseconds[LS_PHASES]) {
    memcpy(nanoseconds, engine->clocks, sizeof engine->clocks);
}

/* Queues one round of work on the device, and returns its bytes or FLOPs. */
typedef double microbenchmark(ls_shard *shard);

/* The bandwidth microbenchmark: queues one read of all this rank's weights, and returns the bytes.
 * The kernel writes a checksum only so that its reads are not optimised away. */
static double stream_weights_once(ls_shard *shard) {
    ls_device *device = shard->runner.pass.device;
    device->kernels->stream_memory(device, shard->weights.base, shard->weights.used_bytes,
                                   shard->runner.checksum);
    return (double)shard->weights.used_bytes;
}

/* The compute microbenchmark: queues one matrix product with a full step's tokens, and returns its
 * FLOPs. */
static double multiply_largest_matrix(ls_shard *shard) {
    return ls_run_benchmark_matmul(&shard->runner.pass, shard->runner.limits.rows);
}

/* Runs `work` `rounds` times on all ranks at once, and waits for the device. `amount` gets the
 * bytes or FLOPs of this rank, and `seconds` the time until the last rank finished. */
static bool time_rounds(ls_engine *self, microbenchmark *work, int rounds, double *amount,
                        double *seconds, ls_error *error) {
    ls_group_barrier(self->group);
    double start_s = ls_seconds();
    *amount = 0;
    for (int round = 0; round < rounds; round++)
        *amount += work(&self->shard);
    if (!ls_runner_drain(&self->shard.runner, self->next_fence, error))
        return false;
    ls_group_barrier(self->group);
    *seconds = ls_seconds() - start_s;
    return true;
}

/* Measures the bytes or FLOPs per second of all ranks together. One trial round shows how many
 * rounds fill a try of `try_s` seconds. A roofline needs the peak, so the fastest try counts. */
static bool measure_rate(ls_engine *self, microbenchmark *work, double *rate, ls_error *error) {
    enum { TRIES = 3, MAX_EXTRA_ROUNDS = 250 };
    const double try_s = 0.025;
    double amount = 0, seconds = 0, fastest_s = INFINITY;
    if (!time_rounds(self, work, /*rounds=*/1, &amount, &seconds, error))
        return false;
    int rounds = ls_group_min(self->group, 1 + (int)fmin(try_s / seconds, MAX_EXTRA_ROUNDS));
    for (int try = 0; try < TRIES; try++) {
        if (!time_rounds(self, work, rounds, &amount, &seconds, error))
            return false;
        fastest_s = fmin(fastest_s, seconds);
    }
    *rate = ls_group_sum(self->group, amount) / fastest_s;
    return true;
}

bool ls_measure_rates(ls_engine *engine, ls_work *rate, ls_error *error) {
    return measure_rate(engine, stream_weights_once, &rate->bytes, error) &&
           measure_rate(engine, multiply_largest_matrix, &rate->flops, error);
}
