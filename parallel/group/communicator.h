/* The inside of a group, for the files of this floor that speak MPI. */
#ifndef LOCKSTEP_PARALLEL_GROUP_COMMUNICATOR_H
#define LOCKSTEP_PARALLEL_GROUP_COMMUNICATOR_H

#include <mpi.h>
#include <stdatomic.h>

#include "parallel/watchdog/watchdog.h"

struct ls_group {
    ls_rank_info self;
    MPI_Comm world, node;
    ls_watchdog *watchdog;
    bool claimed, abandoned;   /* by an engine, and by its creator */
    _Atomic uint64_t meetings; /* collectives that this rank has entered */
    _Atomic uint64_t pulses;
};

/* Counts a collective, and gives the communicator for it. */
static inline MPI_Comm ls_meet(ls_group *group) {
    atomic_fetch_add_explicit(&group->meetings, 1, memory_order_relaxed);
    return group->world;
}

#endif
