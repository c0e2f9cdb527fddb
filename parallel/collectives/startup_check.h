/* A small trial all-reduce, run before the model is loaded. On a misconfigured node, writes from
 * one GPU to another are lost without any error. */
#ifndef LOCKSTEP_PARALLEL_COLLECTIVES_STARTUP_CHECK_H
#define LOCKSTEP_PARALLEL_COLLECTIVES_STARTUP_CHECK_H

#include "parallel/collectives/collectives.h"

/* Collective. Sums known values over the ranks and checks the result, failing on all ranks or on
 * none. If the all-reduce hangs, the watchdog thread ends the job after a short timeout. */
bool ls_run_trial_all_reduce(ls_group *group, ls_device *device, ls_collectives *collectives,
                             ls_error *error);

#endif
