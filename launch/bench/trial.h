/* One run of a cell: its requests go through the engine's own steps, and their tokens are timed. */
#ifndef LOCKSTEP_LAUNCH_BENCH_TRIAL_H
#define LOCKSTEP_LAUNCH_BENCH_TRIAL_H

#include "lockstep/measure.h"

typedef struct {
    int context, batch;
    int new_tokens;    /* after the first, which is the prefill's */
    int shared_tokens; /* at the start of the prompts */
    /* With a rate, so many requests of mixed lengths arrive at random; else a batch at once. */
    double rate_per_s;
    int requests;
    ls_sampler sampler;
} cell;

typedef struct {
    double median, p95, p99;
} quantiles;

typedef struct {
    double prefill_s,
        decode_s; /* until all have their first token, and after; with a rate, both are all */
    double prompt_tokens, new_tokens;
    quantiles first_token_s, between_tokens_s;
    double phase_s[LS_PHASES]; /* of a step, if they were timed */
    double peak_cache_share;
    int refused;
} trial_result;

/* Trials with one seed have the same prompts. */
bool run_trial(const ls_group *group, ls_engine *engine, cell shape, ls_trial how, uint64_t seed,
               trial_result *result, ls_error *error);

/* Sorts the values. Without any, the quantiles are NaN. */
quantiles quantiles_of(double *values, size_t count);

#endif
