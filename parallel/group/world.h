/* Initialises and finalises MPI, for a program that uses MPI only through Lockstep. */
#ifndef LOCKSTEP_PARALLEL_GROUP_WORLD_H
#define LOCKSTEP_PARALLEL_GROUP_WORLD_H

#include "lockstep/group.h"

/* Tells whether mpirun or srun has started this process as a rank, or as one of several tasks. */
bool ls_world_has_launcher(void);

/* Initialises MPI, and returns a group of all ranks. On failure it calls `watch->on_fault` and
 * exits. */
ls_group *ls_world_join(const ls_watch *watch);
/* Collective. Destroys the group, and finalises MPI. */
void ls_world_leave(ls_group *group, const ls_watch *watch);

#endif
