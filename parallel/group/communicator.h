/* The definition of ls_group, for the files in parallel/ that call MPI themselves. */
#ifndef LOCKSTEP_PARALLEL_GROUP_COMMUNICATOR_H
#define LOCKSTEP_PARALLEL_GROUP_COMMUNICATOR_H

#include <mpi.h>
#include <stdatomic.h>

#include "parallel/watchdog/watchdog.h"

struct ls_group {
    ls_rank_info self;
    MPI_Comm all_ranks_comm, node_comm; /* the latter has only the ranks on this node */
    ls_watchdog *watchdog;
    bool claimed_by_engine;
    bool destroy_requested; /* its creator has called ls_group_destroy */

    /* The watchdog takes a change in either counter as progress. */
    _Atomic uint64_t collective_count; /* collectives that this rank has entered */
    _Atomic uint64_t progress_count;   /* calls of ls_group_note_progress */
};

/* Tells the watchdog that this rank is entering a collective, and returns the communicator for it.
 */
static inline MPI_Comm ls_enter_collective(ls_group *group) {
    atomic_fetch_add_explicit(&group->collective_count, 1, memory_order_relaxed);
    return group->all_ranks_comm;
}

#endif
