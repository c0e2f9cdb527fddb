/* A trial is one timed run of a workload. Its requests go through the engine's own scheduler, and
 * the arrival of every token is timed. */
#ifndef LOCKSTEP_LAUNCH_BENCH_TRIAL_H
#define LOCKSTEP_LAUNCH_BENCH_TRIAL_H

#include "launch/bench/prompts.h"
#include "lockstep/measure.h"

/* The requests of one row of the results: either a fixed batch that is submitted at once, or a
 * serving load, in which requests of mixed lengths arrive as a Poisson process. */
typedef struct {
    int context;           /* prompt tokens: of real prompts the mean, in a serving load the most */
    int batch;             /* sequences at once; in a serving load, the most */
    int new_tokens;        /* to decode after the first token, which the prefill gives */
    int shared_tokens;     /* the length of the prefix that prompts share */
    double arrivals_per_s; /* above 0 for a serving load */
    int requests;          /* in all; fixed batches run one after the other */
    /* Real prompts, which are used in turn and whose replies may end early. NULL for random ones.
     */
    const prompt_list *prompts;
    ls_sampler sampler;
} workload;

static inline bool is_serving_load(const workload *work) {
    return work->arrivals_per_s > 0;
}

typedef struct {
    double median, p95, p99;
} quantiles;

typedef struct {
    /* The time until every request has its first token, and the time from then to the end. In a
     * serving load the two overlap, so each is the whole trial's time. */
    double prefill_s, decode_s;
    double prompt_tokens, new_tokens;             /* summed over the requests */
    double drafts, draft_tokens, accepted_tokens; /* as in ls_counters */
    quantiles ttft_s, itl_s;                      /* time to first token, and inter-token latency */
    double phase_s[LS_PHASES]; /* the mean for a step, if the phases were timed */
    double peak_cache_share;   /* of the KV cache's pages, from 0 to 1 */
    int refused_requests;      /* that found the queue full */
} trial_result;

/* Runs the workload once, on rank 0, and fills `result`. Trials with the same seed have the same
 * prompts. Fails if the model's logits were not finite. */
bool run_trial(const ls_group *group, ls_engine *engine, workload work, ls_trial mode,
               uint64_t seed, trial_result *result, ls_error *error);

/* Returns the median, p95 and p99, which are NaN if `count` is 0. Sorts `values` in place. */
quantiles quantiles_of(double *values, size_t count);

#endif
