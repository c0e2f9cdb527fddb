/* The ranks that decode together.
 *
 * Ranks wait for one another many times a step, so none can go on once another has failed, died or
 * hung. Each has a watchdog thread that sees this and ends its process with status 1. Watchdogs
 * speak TCP with rank 0's: on one node over loopback, and otherwise over any interface that reaches
 * it. They make no MPI call, so MPI_THREAD_FUNNELED is enough. When a node is cut off, they also
 * kill the mpirun or the daemon that started their process, which would wait until TCP gives up. */
#ifndef LOCKSTEP_GROUP_H
#define LOCKSTEP_GROUP_H

#include <mpi.h>

#include "lockstep/error.h"

LS_BEGIN_PUBLIC

typedef struct ls_group ls_group;

typedef struct {
    /* How long a rank may be silent, or all may work without advancing. 0 is 300. */
    double timeout_s;
    /* Called on one rank, from any thread, just before the job ends. May be NULL. */
    void (*on_fault)(void *context, const ls_error *fault);
    void *context;
} ls_watch;

/* Both are collective, and the first fails on all ranks or on none. The group works on a duplicate
 * of the communicator, and lasts until its engine is destroyed too. Without a `watch`, a fault is
 * written to standard error. `destroy` accepts NULL. */
ls_group *ls_group_create(MPI_Comm communicator, const ls_watch *watch, ls_error *error);
void ls_group_destroy(ls_group *group);

/* In the group's communicator. */
int ls_group_rank(const ls_group *group);

/* Ends the job for an error that leaves the other ranks waiting. `on_fault` gets it, with this
 * rank's number and host. */
__attribute__((noreturn)) void ls_group_abort(const ls_group *group, const ls_error *error);

LS_END_PUBLIC

#endif
