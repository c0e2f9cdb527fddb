#include "parallel/group/communicator.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/host.h"

const ls_rank_info *ls_group_self(const ls_group *group) {
    return &group->self;
}

static void free_group(ls_group *group) {
    MPI_Comm_free(&group->node);
    MPI_Comm_free(&group->world);
    free(group);
}

/* Before anything whose layout could differ between versions is sent. */
static bool check_version(ls_group *group, ls_error *error) {
    char leaders[64] = "";
    snprintf(leaders, sizeof leaders, "%s", ls_version);
    ls_group_broadcast(group, leaders, sizeof leaders);
    bool ok =
        strcmp(leaders, ls_version) == 0 ||
        ls_fail(error, "it runs Lockstep %s and rank 0 runs %s; install one version on all nodes",
                ls_version, leaders);
    return ls_group_agree(group, ok, error);
}

static bool check_communicator(MPI_Comm communicator, ls_error *error) {
    int started = 0, ended = 0, joins_two = 0;
    MPI_Initialized(&started);
    MPI_Finalized(&ended);
    if (!started || ended)
        return ls_fail(error, "a group needs MPI; call MPI_Init_thread first");
    if (communicator == MPI_COMM_NULL)
        return ls_fail(error, "a group needs a communicator, and this rank's is MPI_COMM_NULL");
    MPI_Comm_test_inter(communicator, &joins_two);
    return !joins_two || ls_fail(error, "a group cannot work on an intercommunicator");
}

static void write_fault(void *unused, const ls_error *fault) {
    (void)unused;
    fprintf(stderr, "lockstep: %s\n", fault->message);
}

ls_group *ls_group_create(MPI_Comm communicator, const ls_watch *watch, ls_error *error) {
    static const ls_watch default_watch = {.on_fault = write_fault};
    watch = watch ? watch : &default_watch;
    if (!check_communicator(communicator, error))
        return NULL;
    ls_group *group = ls_alloc(1, sizeof *group);
    ls_rank_info *self = &group->self;
    MPI_Comm_dup(communicator, &group->world);
    MPI_Comm_set_errhandler(group->world, MPI_ERRORS_ARE_FATAL);
    MPI_Comm_rank(group->world, &self->rank);
    MPI_Comm_size(group->world, &self->ranks);
    MPI_Comm_split_type(group->world, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &group->node);
    MPI_Comm_rank(group->node, &self->node_rank);
    MPI_Comm_size(group->node, &self->node_ranks);
    self->node = self->rank;
    MPI_Bcast(&self->node, 1, MPI_INT, 0, group->node);
    gethostname(self->host, sizeof self->host - 1);
    if (check_version(group, error) && (group->watchdog = ls_watchdog_start(group, watch, error)))
        return group;
    free_group(group);
    return NULL;
}

void ls_group_destroy(ls_group *group) {
    if (!group)
        return;
    group->abandoned = true;
    if (group->claimed)
        return;
    ls_watchdog_stop(group);
    free_group(group);
}

int ls_group_rank(const ls_group *group) {
    return group->self.rank;
}

bool ls_group_claim(ls_group *group, ls_error *error) {
    if (group->claimed)
        return ls_fail(error, "the group has an engine already; create another group");
    group->claimed = true;
    return true;
}

void ls_group_release(ls_group *group) {
    group->claimed = false;
    if (group->abandoned)
        ls_group_destroy(group);
}

void ls_group_end_job(const ls_group *group, const ls_error *error) {
    ls_group_abort(group, error);
}

void ls_group_note_progress(ls_group *group) {
    atomic_fetch_add_explicit(&group->pulses, 1, memory_order_relaxed);
}

void ls_group_barrier(ls_group *group) {
    MPI_Barrier(ls_meet(group));
}

/* MPI counts in an int. Only limits of many millions of sequences lead past that. */
static int count_of(const ls_group *group, size_t bytes) {
    if (bytes <= INT_MAX)
        return (int)bytes;
    ls_error error;
    ls_error_set(&error, "a message of %s is too long for MPI; lower --max-batch",
                 ls_size(bytes).text);
    ls_group_abort(group, &error);
}

void ls_group_broadcast(ls_group *group, void *data, size_t bytes) {
    MPI_Bcast(data, count_of(group, bytes), MPI_BYTE, 0, ls_meet(group));
}

void ls_group_gather(ls_group *group, const void *own, void *all, size_t bytes) {
    MPI_Allgather(own, count_of(group, bytes), MPI_BYTE, all, count_of(group, bytes), MPI_BYTE,
                  ls_meet(group));
}

void ls_group_gather_node(ls_group *group, const void *own, void *all, size_t bytes) {
    ls_meet(group);
    MPI_Allgather(own, count_of(group, bytes), MPI_BYTE, all, count_of(group, bytes), MPI_BYTE,
                  group->node);
}

int ls_group_min(ls_group *group, int value) {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_MIN, ls_meet(group));
    return value;
}

double ls_group_sum(ls_group *group, double value) {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_SUM, ls_meet(group));
    return value;
}

bool ls_group_matches(ls_group *group, uint64_t value) {
    uint64_t leaders = value;
    ls_group_broadcast(group, &leaders, sizeof leaders);
    return leaders == value;
}

/* Blocking MPI calls spin, and would take a core from the rank that is waited for. */
static void sleep_until_done(MPI_Request *request) {
    const double spin_seconds = 0.002;
    double start = ls_seconds();
    for (int done = 0; !done;) {
        MPI_Request_get_status(*request, &done, MPI_STATUS_IGNORE);
        if (!done && ls_seconds() - start > spin_seconds)
            usleep(500);
    }
}

bool ls_group_agree(ls_group *group, bool ok, ls_error *error) {
    const ls_rank_info *self = &group->self;
    int first_failed = ok ? self->ranks : self->rank;
    MPI_Request request;
    MPI_Iallreduce(MPI_IN_PLACE, &first_failed, 1, MPI_INT, MPI_MIN, ls_meet(group), &request);
    sleep_until_done(&request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);

    if (first_failed == self->ranks)
        return true;
    if (self->rank == first_failed && first_failed > 0)
        ls_error_set(error, "rank %d on %s: %s", self->rank, self->host, error->message);
    MPI_Bcast(error, sizeof *error, MPI_BYTE, first_failed, group->world);
    return false;
}
