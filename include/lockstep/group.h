/* A group: the MPI ranks that run one tensor-parallel model together.
 *
 * The ranks wait for one another many times in each step, so none can continue once another has
 * failed, died or hung. Each rank has a watchdog thread that detects this and ends its process with
 * status 1. The watchdogs connect to rank 0's over TCP: over loopback on its node, and from other
 * nodes over any interface that reaches it. They make no MPI calls, so MPI_THREAD_FUNNELED is
 * enough. When a node is unreachable, they also kill the mpirun or daemon that started their
 * process, which would otherwise wait until TCP times out. */
#ifndef LOCKSTEP_GROUP_H
#define LOCKSTEP_GROUP_H

#include <mpi.h>

#include "lockstep/error.h"

LS_BEGIN_PUBLIC

typedef struct ls_group ls_group;

/* The watchdog's settings. */
typedef struct {
    /* How long a rank may be unresponsive, or all ranks may be busy without making progress. 0
     * means 300 seconds. */
    double timeout_s;
    /* Called with the cause just before the job ends, on one rank and from any thread. May be NULL.
     */
    void (*on_fault)(void *context, const ls_error *fault);
    void *context;
} ls_watch;

/* Both calls are collective, and ls_group_create fails on all ranks or on none. The group uses a
 * duplicate of the communicator. It is freed once both it and its engine have been destroyed. If
 * `watch` is NULL, faults are written to standard error. ls_group_destroy accepts NULL. */
ls_group *ls_group_create(MPI_Comm communicator, const ls_watch *watch, ls_error *error);
void ls_group_destroy(ls_group *group);

/* Returns this process's rank in the group's communicator. */
int ls_group_rank(const ls_group *group);

/* Ends the whole job, for an error that would leave the other ranks waiting. `on_fault` receives
 * the error, prefixed with this rank's number and host. */
__attribute__((noreturn)) void ls_group_abort(const ls_group *group, const ls_error *error);

LS_END_PUBLIC

#endif
