/* MPI's start and end, for a program that uses it for nothing else. */
#ifndef LOCKSTEP_PARALLEL_GROUP_WORLD_H
#define LOCKSTEP_PARALLEL_GROUP_WORLD_H

#include "lockstep/group.h"

/* Starts MPI and makes a group of its world. If it cannot, that is a fault and ends the job. */
ls_group *ls_world_join(const ls_watch *watch);
void ls_world_leave(ls_group *group, const ls_watch *watch);

#endif
