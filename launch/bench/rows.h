/* A cell's results as a row: a flat JSON object that has the same keys in every row, null for what
 * was not measured. docs/bench.md describes them. */
#ifndef LOCKSTEP_LAUNCH_BENCH_ROWS_H
#define LOCKSTEP_LAUNCH_BENCH_ROWS_H

#include "launch/bench/trial.h"
#include "launch/cli/options.h"

/* One repeat of a cell. */
typedef struct {
    trial_result trial;
    ls_work rate;
    double cached_prefill_s; /* NaN unless it was measured */
} repeat;

/* Without repeats, the row says `why`. */
json_t *make_row(const options *given, const ls_engine *engine, cell shape, const repeat *repeats,
                 int count, const double phase_s[LS_PHASES], const char *why);

/* As a line of a table, of JSON or of CSV. The first one comes with the heading. */
void print_row(const options *given, json_t *row, bool first);

#endif
