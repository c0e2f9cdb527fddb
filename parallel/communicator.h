/* The inside of a group, for the files of this floor that speak MPI. */
#ifndef LOCKSTEP_PARALLEL_COMMUNICATOR_H
#define LOCKSTEP_PARALLEL_COMMUNICATOR_H

#include <mpi.h>
#include <semaphore.h>

#include "parallel/group.h"

struct ls_group {
    ls_member self;
    MPI_Comm world, node;
    sem_t *bells; /* [node rank] on rank 0's node, if it has other ranks; else NULL */
    MPI_Win bell_window;
};

/* Collective on the node. Memory that its ranks share, until they free the window. */
void *ls_share_on_node(const ls_group *group, size_t alignment, size_t bytes, MPI_Win *window);

#endif
