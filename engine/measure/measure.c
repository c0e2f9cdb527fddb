/* The measuring side of an engine. */
#include "base/host.h"
#include "engine/plan/cost.h"
#include "engine/runtime/engine.h"

ls_cost ls_engine_cost(const ls_engine *engine, int rank, ls_load load) {
    ls_plan_inputs inputs = {.config = &engine->config,
                             .settings = engine->settings,
                             .ranks = engine->shard.model.ranks};
    int first = (int)(engine->summary.rank - engine->plan.ranks);
    return ls_cost_of(&inputs, &engine->plan, first + rank, load);
}

/* The last shared page may be computed again, and windows are left out of the sharing. */
int64_t ls_engine_sequences(const ls_engine *engine, int tokens, int shared_tokens) {
    const ls_step_limits *limits = &engine->plan.limits;
    int shared_pages = LS_MAX(shared_tokens / LS_PAGE_TOKENS - 1, 0) / limits->cp_size *
                       limits->tables.full_tables;
    int64_t own_pages = ls_sequence_pages(&limits->tables, limits->cp_size, tokens) - shared_pages;
    return LS_MAX(engine->plan.pages - shared_pages, 0) / own_pages;
}

size_t ls_engine_sequence_bytes(const ls_engine *engine, int tokens) {
    return ls_sequence_bytes(&engine->config, engine->settings.kv_type, 0, tokens);
}

void ls_engine_set_trial(ls_engine *engine, ls_trial trial) {
    ls_scheduler_set_trial(engine->scheduler, trial);
}

void ls_engine_read_clocks(const ls_engine *engine, uint64_t nanoseconds[LS_PHASES]) {
    memcpy(nanoseconds, engine->clocks, sizeof engine->clocks);
}

/* Each does a round of work, and returns how much that was. */
typedef double exercise(ls_shard *shard);

static double read_weights(ls_shard *shard) {
    ls_device *device = shard->runner.pass.device;
    device->kernels->stream_memory(device, shard->weights.base, shard->weights.used_bytes,
                                   shard->runner.checksum);
    return (double)shard->weights.used_bytes;
}

static double multiply(ls_shard *shard) {
    return ls_multiply_alone(&shard->runner.pass, shard->runner.limits.rows);
}

/* All ranks at once. */
static bool time_rounds(ls_engine *self, exercise *work, int rounds, double *amount,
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

/* The best of a few tries, since a limit is what is wanted. */
static bool measure_rate(ls_engine *self, exercise *work, double *rate, ls_error *error) {
    const double try_s = 0.025;
    double amount = 0, seconds = 0, least_s = INFINITY;
    if (!time_rounds(self, work, 1, &amount, &seconds, error))
        return false;
    int rounds = ls_group_min(self->group, 1 + (int)fmin(try_s / seconds, 250));
    for (int try = 0; try < 3; try++) {
        if (!time_rounds(self, work, rounds, &amount, &seconds, error))
            return false;
        least_s = fmin(least_s, seconds);
    }
    *rate = ls_group_sum(self->group, amount) / least_s;
    return true;
}

bool ls_measure_rates(ls_engine *engine, ls_work *rate, ls_error *error) {
    return measure_rate(engine, read_weights, &rate->bytes, error) &&
           measure_rate(engine, multiply, &rate->flops, error);
}
