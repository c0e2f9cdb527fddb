/* The rows that `bench` and `eval` print as JSON: what they have in common, and reading those of
 * this or any earlier release. */
#ifndef LOCKSTEP_LAUNCH_RESULTS_RESULTS_H
#define LOCKSTEP_LAUNCH_RESULTS_RESULTS_H

#include <jansson.h>

#include "launch/cli/options.h"
#include "lockstep/measure.h"

/* Rows without a "format" have the first few of its keys, with the same meanings. */
enum { RESULTS_FORMAT = 1 };

extern const char *const phase_keys[LS_PHASES];

extern const char *const eval_task_names[EVAL_TASKS];
/* EVAL_TASKS for NULL, or for an unknown name. */
eval_task eval_task_named(const char *name);

#define RESULTS_HINT "results are what bench --json and eval --json print"

/* Appends a file's rows to an array. Each has its ranks and context, and a batch or a task. */
bool read_results(const char *path, json_t *rows, ls_error *error);
bool is_eval_row(const json_t *row);
/* NaN for a figure that the row lacks. */
double result_number(const json_t *row, const char *key);
/* Empty for a text that the row lacks. */
const char *result_text(const json_t *row, const char *key);

/* One that is not finite becomes null. */
void put_figure(json_t *row, const char *key, double value);
/* New objects, with some of a row's keys. */
json_t *describe_model(const ls_settings *settings, const ls_engine *engine, int context);
json_t *describe_machine(const ls_summary *summary);

#endif
