/* A workload's results as a row: a flat JSON object that always has the same keys, with null for
 * what was not measured. docs/bench.md describes the keys. */
#ifndef LOCKSTEP_LAUNCH_BENCH_ROW_H
#define LOCKSTEP_LAUNCH_BENCH_ROW_H

#include "launch/bench/trial.h"
#include "launch/cli/options.h"

/* What one of a workload's --repeats measured. */
typedef struct {
    trial_result trial;
    ls_work peak_rates;      /* the roofline: the bytes and FLOPs a second of all ranks together */
    double cached_prefill_s; /* of the same prompts again; NaN without --cached-prefix */
} repeat_result;

/* A new row from given->repeats results, and from a step's phase times. */
json_t *make_row(const options *given, const ls_engine *engine, const workload *work,
                 const repeat_result *repeats, const double phase_s[LS_PHASES]);

/* A new row for a workload that did not run: its metrics are null, and its "error" is `reason`. */
json_t *make_error_row(const options *given, const ls_engine *engine, const workload *work,
                       const char *reason);

#endif
