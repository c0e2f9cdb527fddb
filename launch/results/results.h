/* Result rows are the JSON objects that `bench` and `eval` print, one a line. This file writes the
 * keys that both commands share, and reads rows for `report` and `plan --rates`. */
#ifndef LOCKSTEP_LAUNCH_RESULTS_RESULTS_H
#define LOCKSTEP_LAUNCH_RESULTS_RESULTS_H

#include <jansson.h>

#include "launch/cli/options.h"
#include "lockstep/measure.h"

/* Every row's "format". A release must read the formats of all earlier releases. */
enum { RESULTS_FORMAT = 1 };

/* The key of each phase's time in a row of `bench`. */
extern const char *const phase_keys[LS_PHASES];

extern const char *const eval_task_names[EVAL_TASKS];
/* Returns EVAL_TASKS for NULL, or for an unknown name. */
eval_task eval_task_named(const char *name);

/* Ends an error about a file that does not hold rows. */
#define RESULTS_HINT "expected the output of bench --json or eval --json"

/* Appends a file's rows to the array `rows`. Each is checked to have a known "format", "ranks",
 * "context", and either a "batch" or, in "eval", a task's name. Any other key may be missing. */
bool read_results(const char *path, json_t *rows, ls_error *error);
bool is_eval_row(const json_t *row);
/* Returns NaN if the key is missing or is not a number. */
double result_number(const json_t *row, const char *key);
/* Returns "" if the key is missing or is not a string. */
const char *result_text(const json_t *row, const char *key);

/* These set a key of a row. A number that is not finite becomes null. */
void set_number(json_t *row, const char *key, double value);
void set_integer(json_t *row, const char *key, int64_t value);
void set_flag(json_t *row, const char *key, bool value);
void set_string(json_t *row, const char *key, const char *value);

/* Names the model's kind of attention: "MHA", "GQA", "MQA", "MLA" or "hybrid". */
const char *design_name(const ls_summary *summary);
/* A new object with the keys for the model and its KV cache. `context` is the length of the
 * sequence whose cache size is recorded. */
json_t *describe_model(const ls_settings *settings, const ls_engine *engine, int context);
/* A new object with the keys for the hardware and the software. */
json_t *describe_machine(const ls_summary *summary);

#endif
