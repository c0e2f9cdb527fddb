/* Binds a rank to the cores and memory that topology.h gives it. */
#ifndef LOCKSTEP_PARALLEL_PLACEMENT_CORES_H
#define LOCKSTEP_PARALLEL_PLACEMENT_CORES_H

#include <sched.h>

#include "parallel/placement/placement.h"

/* The cores that this rank may choose from. Open MPI's default binding is undone, unless
 * `keep_binding`. */
cpu_set_t ls_allowed_cores(bool keep_binding);

/* Collective. Binds this thread, and those that it starts, to the rank's share near `seat->bus_id`,
 * and notes that in the seat. Returns how many threads the rank should run. */
int ls_take_cores(ls_group *group, const cpu_set_t *allowed, ls_affinity *affinity);

#endif
