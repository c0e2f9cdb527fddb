/* The time of a decode step on ranks that are not at hand, from `bench`'s rows for some that are.
 */
#ifndef LOCKSTEP_LAUNCH_PLAN_ESTIMATE_H
#define LOCKSTEP_LAUNCH_PLAN_ESTIMATE_H

#include <jansson.h>

#include "lockstep/measure.h"

typedef struct {
    double latency_s, bytes_per_s; /* of one collective, and of one rank's link */
} link_speed;

typedef struct {
    ls_cost cost; /* of the busiest rank */
    int layers, batch;
} step_task;

/* How estimates for the rows of one rank count, made from all other rows, compare with them. */
typedef struct {
    int ranks, rows;
    double median_error, worst_error; /* (estimate - measurement) / measurement */
} estimate_check;

enum { MAX_CHECKS = 32 };

typedef struct {
    double phase_s[LS_PHASES], step_s;
    int rows;          /* that it rests on */
    char devices[256]; /* of those rows, which need not be the planned one */
    estimate_check checks[MAX_CHECKS];
    int check_count;
} estimate;

bool estimate_step(const char *results_path, link_speed link, step_task task, estimate *result,
                   ls_error *error);

#endif
