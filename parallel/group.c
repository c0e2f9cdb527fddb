#include "parallel/communicator.h"

#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/host.h"

enum { WAKE_TAG = 1 };

const ls_member *ls_group_self(const ls_group *group) {
    return &group->self;
}

void ls_group_abort(const ls_group *group) {
    MPI_Abort(group->world, EXIT_FAILURE);
    abort();
}

void *ls_share_on_node(const ls_group *group, size_t alignment, size_t bytes, MPI_Win *window) {
    MPI_Aint own_bytes = group->self.node_rank == 0 ? (MPI_Aint)(bytes + alignment) : 0;
    char *memory = NULL;
    int unit = 1;
    MPI_Win_allocate_shared(own_bytes, unit, MPI_INFO_NULL, group->node, &memory, window);
    MPI_Win_shared_query(*window, 0, &own_bytes, &unit, &memory);
    return memory + -(uintptr_t)memory % alignment;
}

static void hang_bells(ls_group *group) {
    const ls_member *self = &group->self;
    int first_rank = self->rank;
    MPI_Bcast(&first_rank, 1, MPI_INT, 0, group->node);
    if (first_rank > 0 || self->node_ranks == 1)
        return;
    group->bells = ls_share_on_node(group, _Alignof(sem_t), self->node_ranks * sizeof(sem_t),
                                    &group->bell_window);
    sem_init(&group->bells[self->node_rank], true, 0);
    MPI_Barrier(group->node);
}

ls_group *ls_group_join(void) {
    /* Alone, Open MPI would start a daemon, which needs ssh, and probe networks for 200 ms. */
    if (!getenv("PMIX_RANK") && !getenv("PMI_RANK")) {
        setenv("OMPI_MCA_ess_singleton_isolated", "1", 0);
        setenv("OMPI_MCA_pml", "ob1", 0);
        setenv("OMPI_MCA_btl", "self", 0);
    }
    int provided = 0;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided);

    ls_group *group = ls_alloc(1, sizeof *group);
    ls_member *self = &group->self;
    MPI_Comm_dup(MPI_COMM_WORLD, &group->world);
    MPI_Comm_rank(group->world, &self->rank);
    MPI_Comm_size(group->world, &self->ranks);
    MPI_Comm_split_type(group->world, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &group->node);
    MPI_Comm_rank(group->node, &self->node_rank);
    MPI_Comm_size(group->node, &self->node_ranks);
    gethostname(self->host, sizeof self->host - 1);
    hang_bells(group);
    return group;
}

void ls_group_leave(ls_group *group) {
    if (group->bells)
        MPI_Win_free(&group->bell_window);
    MPI_Comm_free(&group->node);
    MPI_Comm_free(&group->world);
    MPI_Finalize();
    free(group);
}

void ls_group_barrier(ls_group *group) {
    MPI_Barrier(group->world);
}

void ls_group_broadcast(ls_group *group, void *data, size_t bytes) {
    MPI_Bcast(data, (int)bytes, MPI_BYTE, 0, group->world);
}

void ls_group_gather(ls_group *group, const void *own, void *all, size_t bytes) {
    MPI_Allgather(own, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE, group->world);
}

void ls_group_gather_node(ls_group *group, const void *own, void *all, size_t bytes) {
    MPI_Allgather(own, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE, group->node);
}

int ls_group_least(ls_group *group, int value) {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_MIN, group->world);
    return value;
}

/* Blocking MPI calls spin, and would take a core from the rank that is waited for. */
static void sleep_until_done(MPI_Request *request, int nap_microseconds) {
    const double spin_seconds = 0.002;
    double start = ls_seconds();
    for (int done = 0; !done;) {
        MPI_Request_get_status(*request, &done, MPI_STATUS_IGNORE);
        if (!done && ls_seconds() - start > spin_seconds)
            usleep(nap_microseconds);
    }
}

/* No bell reaches another node, so a rank there looks for the message now and then. */
void ls_group_sleep(ls_group *group) {
    MPI_Request request;
    MPI_Irecv(NULL, 0, MPI_BYTE, 0, WAKE_TAG, group->world, &request);
    if (group->bells)
        while (sem_wait(&group->bells[group->self.node_rank]) != 0)
            continue; /* a signal came */
    else
        sleep_until_done(&request, 5000);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

void ls_group_wake(ls_group *group) {
    for (int node_rank = 1; node_rank < group->self.node_ranks; node_rank++)
        sem_post(&group->bells[node_rank]);
    for (int rank = 1; rank < group->self.ranks; rank++)
        MPI_Send(NULL, 0, MPI_BYTE, rank, WAKE_TAG, group->world);
}

bool ls_group_agree(ls_group *group, bool ok, ls_error *error) {
    const ls_member *self = &group->self;
    int first_failed = ok ? self->ranks : self->rank;
    MPI_Request request;
    MPI_Iallreduce(MPI_IN_PLACE, &first_failed, 1, MPI_INT, MPI_MIN, group->world, &request);
    sleep_until_done(&request, 500);
    MPI_Wait(&request, MPI_STATUS_IGNORE);

    if (first_failed == self->ranks)
        return true;
    if (self->rank == first_failed && first_failed > 0)
        ls_error_set(error, "rank %d on %s: %s", self->rank, self->host, error->message);
    MPI_Bcast(error, sizeof *error, MPI_BYTE, first_failed, group->world);
    return false;
}
