/* A small all-reduce before anything is loaded. On a badly set up node, writes from one GPU to
 * another vanish without an error. */
#ifndef LOCKSTEP_PARALLEL_COLLECTIVES_STARTUP_CHECK_H
#define LOCKSTEP_PARALLEL_COLLECTIVES_STARTUP_CHECK_H

#include "parallel/collectives/collectives.h"

/* Collective, and fails on all ranks or on none. If the sum never comes, the watchdog ends the job.
 */
bool ls_try_collectives(ls_group *group, ls_device *device, ls_collectives *collectives,
                        ls_error *error);

#endif
