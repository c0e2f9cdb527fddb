/* Collectives for a device whose memory is the host's.
 *
 * A decode step has two small sums a layer, and MPI's latency for them would cost a small model a
 * tenth of its speed. So on one node each rank posts its terms in shared memory and adds up
 * everyone's, in rank order, which also gives all ranks the same bits. */
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/host.h"
#include "parallel/collectives/collectives.h"
#include "parallel/group/communicator.h"

/* MPI counts in an int, which the longest steps exceed. */
enum { PIECE_ITEMS = 1 << 30 };
enum { POST_FLOATS = 32 * 1024, SPINS_BEFORE_YIELDING = 4000 };

typedef struct {
    _Alignas(128) atomic_uint round;
    _Alignas(128) float terms[POST_FLOATS];
} post;

typedef struct {
    ls_collectives base;
    ls_group *group;
    MPI_Win window;
    /* [round % 2][rank], or NULL without shared memory. A rank that has seen everyone's post of a
     * round knows that all have finished reading the round before, and may write over it. */
    post *posts;
    unsigned round;
    MPI_Request *requests; /* [2 * ranks] */
} host_collectives;

static void sum_posts(host_collectives *self, float *restrict values, size_t count) {
    const ls_rank_info *rank_info = &self->group->self;
    post *posts = self->posts + ++self->round % 2 * rank_info->ranks;
    memcpy(posts[rank_info->rank].terms, values, count * sizeof *values);
    atomic_store_explicit(&posts[rank_info->rank].round, self->round, memory_order_release);
    for (int rank = 0; rank < rank_info->ranks; rank++) {
        for (unsigned spins = 0;
             atomic_load_explicit(&posts[rank].round, memory_order_acquire) != self->round; spins++)
            if (spins > SPINS_BEFORE_YIELDING)
                sched_yield(); /* the rank may be waiting for this core */
        const float *restrict terms = posts[rank].terms;
        for (size_t i = 0; i < count; i++)
            values[i] = rank == 0 ? terms[i] : values[i] + terms[i];
    }
}

static void all_reduce(ls_collectives *base, void *values, size_t count, ls_reduction reduction) {
    host_collectives *self = (host_collectives *)base;
    MPI_Comm world = ls_meet(self->group);
    /* Every rank reads every post, so for long sums among many ranks MPI moves less. */
    int ranks = self->group->self.ranks;
    if (self->posts && reduction == LS_SUM_FLOAT && (ranks <= 3 || count * ranks <= POST_FLOATS)) {
        for (size_t done = 0; done < count; done += POST_FLOATS)
            sum_posts(self, (float *)values + done, LS_MIN(count - done, POST_FLOATS));
        return;
    }
    bool words = reduction == LS_SUM_UINT64;
    for (size_t done = 0; done < count; done += PIECE_ITEMS)
        MPI_Allreduce(MPI_IN_PLACE,
                      (char *)values + done * (words ? sizeof(uint64_t) : sizeof(float)),
                      (int)LS_MIN(count - done, PIECE_ITEMS), words ? MPI_UINT64_T : MPI_FLOAT,
                      reduction == LS_MAX_FLOAT ? MPI_MAX : MPI_SUM, world);
}

static void all_gather(ls_collectives *base, const void *own, void *all, size_t bytes) {
    ls_group_gather(((host_collectives *)base)->group, own, all, bytes);
}

static void exchange(ls_collectives *base, const ls_sendrecv *swaps, int count) {
    host_collectives *self = (host_collectives *)base;
    MPI_Comm world = ls_meet(self->group);
    for (size_t done = 0, posted = 1; posted > 0; done += PIECE_ITEMS) {
        posted = 0;
        for (const ls_sendrecv *swap = swaps; swap < swaps + count; swap++)
            if (done < swap->receive_bytes)
                MPI_Irecv((char *)swap->receive + done,
                          (int)LS_MIN(swap->receive_bytes - done, PIECE_ITEMS), MPI_BYTE,
                          swap->rank, 0, world, &self->requests[posted++]);
        for (const ls_sendrecv *swap = swaps; swap < swaps + count; swap++)
            if (done < swap->send_bytes)
                MPI_Isend((const char *)swap->send + done,
                          (int)LS_MIN(swap->send_bytes - done, PIECE_ITEMS), MPI_BYTE, swap->rank,
                          0, world, &self->requests[posted++]);
        MPI_Waitall((int)posted, self->requests, MPI_STATUSES_IGNORE);
    }
}

static bool check(ls_collectives *base, ls_error *error) {
    (void)base, (void)error; /* MPI ends the job on its errors */
    return true;
}

static void close_collectives(ls_collectives *base) {
    host_collectives *self = (host_collectives *)base;
    if (self->posts)
        MPI_Win_free(&self->window);
    free((void *)self->requests);
    free(self);
}

/* A site that selects another one-sided component, as with `--mca osc ucx`, has no shared windows.
 */
static void share_posts(host_collectives *self) {
    const ls_rank_info *rank_info = &self->group->self;
    MPI_Aint bytes = rank_info->rank == 0 ? (2 * rank_info->ranks + 1) * (MPI_Aint)sizeof(post) : 0;
    char *memory = NULL;
    int unit = 1;
    MPI_Comm node = self->group->node;
    MPI_Comm_set_errhandler(node, MPI_ERRORS_RETURN);
    int status = MPI_Win_allocate_shared(bytes, unit, MPI_INFO_NULL, node, &memory, &self->window);
    MPI_Comm_set_errhandler(node, MPI_ERRORS_ARE_FATAL);
    if (!ls_group_min(self->group, status == MPI_SUCCESS))
        return;
    MPI_Win_shared_query(self->window, 0, &bytes, &unit, &memory);
    self->posts = (post *)(memory + -(uintptr_t)memory % _Alignof(post));
    for (int parity = 0; parity < 2; parity++)
        self->posts[parity * rank_info->ranks + rank_info->rank].round = 0;
    ls_group_barrier(self->group);
}

ls_collectives *ls_host_collectives_open(ls_group *group, ls_error *error) {
    (void)error;
    host_collectives *self = ls_alloc(1, sizeof *self);
    *self = (host_collectives){
        .base = {all_reduce, all_gather, exchange, check, close_collectives, NULL, NULL},
        .group = group,
        .requests = ls_alloc(2 * group->self.ranks, sizeof(MPI_Request))};
    if (group->self.node_ranks == group->self.ranks)
        share_posts(self);
    return &self->base;
}
