/* The ranks of a job, and their exchanges of host memory. MPI's own failures end the job. */
#ifndef LOCKSTEP_PARALLEL_GROUP_GROUP_H
#define LOCKSTEP_PARALLEL_GROUP_GROUP_H

#include <stddef.h>
#include <stdint.h>

#include "lockstep/error.h"

typedef struct ls_group ls_group;

typedef struct {
    int rank, ranks;           /* in the job */
    int node_rank, node_ranks; /* among the ranks that share this one's memory */
    int node;                  /* the lowest of those ranks */
    char host[64];
} ls_rank_info;

const ls_rank_info *ls_group_self(const ls_group *group);

/* An engine claims its group, so that no other shares it and ls_group_destroy waits for it. */
bool ls_group_claim(ls_group *group, ls_error *error);
void ls_group_release(ls_group *group);
/* ls_group_abort, for the floor that has no MPI headers. */
_Noreturn void ls_group_end_job(const ls_group *group, const ls_error *error);

/* For the watchdog. While rank 0 expects progress, some rank has to enter a collective, or pulse,
 * within every timeout. */
void ls_group_expect_progress(ls_group *group, bool expected);
/* Until it is called with NULL, progress is expected sooner, and the fault for none names `what`
 * and goes on with `advice`. The wait must outlive the group. */
typedef struct {
    const char *what, *advice;
} ls_short_wait;
void ls_group_expect_soon(ls_group *group, const ls_short_wait *wait);
void ls_group_note_progress(ls_group *group);
/* Has the watchdog's thread ask `check` now and then whether all is well; NULL ends that. */
typedef struct {
    bool (*check)(void *context, ls_error *error);
    void *context;
} ls_probe;
void ls_group_probe(ls_group *group, ls_probe probe);

/* The rest is collective. */

void ls_group_barrier(ls_group *group);
/* From rank 0. */
void ls_group_broadcast(ls_group *group, void *data, size_t bytes);
/* `all` is [rank][bytes]. */
void ls_group_gather(ls_group *group, const void *own, void *all, size_t bytes);
/* `all` is [node rank][bytes]. */
void ls_group_gather_node(ls_group *group, const void *own, void *all, size_t bytes);

/* Every other rank sleeps until rank 0 calls ls_group_wake. */
void ls_group_sleep(ls_group *group);
void ls_group_wake(ls_group *group);

/* The smallest, and the sum, of the ranks' values. */
int ls_group_min(ls_group *group, int value);
double ls_group_sum(ls_group *group, double value);

/* Whether this rank has rank 0's value. */
bool ls_group_matches(ls_group *group, uint64_t value);

/* Returns whether every rank is `ok`. If not, all get the error of the lowest rank that failed.
 * Ranks sleep here, so one may take long to arrive. */
bool ls_group_agree(ls_group *group, bool ok, ls_error *error);

#endif
