/* Reading the rows that `bench --json` has written, with this or any earlier release. */
#ifndef LOCKSTEP_LAUNCH_RESULTS_H
#define LOCKSTEP_LAUNCH_RESULTS_H

#include <jansson.h>

#include "lockstep/measure.h"

/* Rows without a "format" have the first few of its keys, with the same meanings. */
enum { RESULTS_FORMAT = 1 };

extern const char *const phase_keys[LS_PHASES];

/* Appends a file's rows to an array. Each has its ranks, context and batch. */
bool read_results(const char *path, json_t *rows, ls_error *error);
/* NaN for a figure that the row lacks. */
double result_number(const json_t *row, const char *key);

#endif
