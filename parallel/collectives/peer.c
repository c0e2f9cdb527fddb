/* Sends each collective through peer memory, or hands it to NCCL. That choice depends only on what
 * all the ranks involved know, so they make it alike. A mailbox is the memory on a GPU into which
 * the other GPUs store; kernels/cuda/peer_protocol.cuh has the protocol. */
#include "parallel/collectives/peer.h"

#include <stdlib.h>

#include "base/host.h"
#include "kernels/cuda/peer_memory.h"
#include "parallel/collectives/awake_clock.h"
#include "parallel/group/group.h"

enum { WORD_BYTES = sizeof(uint32_t) };

typedef struct {
    ls_collectives base; /* its `wrapped` are NCCL's */
    ls_group *group;
    ls_device *device;
    uint64_t *clock_ns; /* in pinned host memory, for the kernels */
    ls_awake_clock *clock;
    double patience_s;
    size_t max_sum_bytes;
    int job_ranks[LS_MAX_PEERS]; /* [rank]: its number in messages */
} peer_collectives;

/* The mailboxes serve one stream, so work on the device's second one is NCCL's at any size. */
static bool suits_mailboxes(const peer_collectives *self, size_t bytes, size_t max_bytes) {
    return bytes <= max_bytes && !self->device->is_overlapping;
}

/* Runs `op` on `bytes` of values, unless that is NCCL's job. Returns whether it did. */
static bool try_all_reduce(peer_collectives *self, ls_peer_all_reduce op, size_t bytes) {
    if (!suits_mailboxes(self, bytes, self->max_sum_bytes))
        return false;
    op.words = (int)(bytes / WORD_BYTES);
    ls_cuda_peer_all_reduce(self->device, &op);
    return true;
}

static void all_reduce(ls_collectives *base, void *values, size_t count, ls_reduction reduction) {
    static const ls_peer_reduction reductions[] = {[LS_SUM_FLOAT] = LS_PEER_SUM_FLOAT,
                                                   [LS_MAX_FLOAT] = LS_PEER_MAX_FLOAT,
                                                   [LS_SUM_UINT64] = LS_PEER_SUM_UINT64};
    peer_collectives *self = (peer_collectives *)base;
    size_t bytes = count * (reduction == LS_SUM_UINT64 ? sizeof(uint64_t) : sizeof(float));
    ls_peer_all_reduce op = {.values = values, .reduction = reductions[reduction]};
    if (!try_all_reduce(self, op, bytes))
        base->wrapped->all_reduce(base->wrapped, values, count, reduction);
}

static bool all_reduce_with_prenorm(ls_collectives *base, float *values, int rows, int columns,
                                    ls_prenorm prenorm) {
    ls_peer_all_reduce op = {
        .values = values, .reduction = LS_PEER_SUM_FLOAT, .prenorm = prenorm, .columns = columns};
    return try_all_reduce((peer_collectives *)base, op, sizeof(float) * rows * columns);
}

/* Fusing was measured to win with one token, and to lose where a block has a few times as many
 * sums. */
static bool fuses_all_reduce(ls_collectives *base, int rows, int columns) {
    const peer_collectives *self = (peer_collectives *)base;
    return rows == 1 && suits_mailboxes(self, sizeof(float) * columns, self->max_sum_bytes);
}

static void add_transfer(ls_peer_exchange *op, ls_sendrecv transfer) {
    op->transfers[op->count++] =
        (ls_peer_transfer){.rank = transfer.rank,
                           .send = {(void *)transfer.send, (int)transfer.send_bytes},
                           .receive = {transfer.receive, (int)transfer.receive_bytes}};
}

static void all_gather(ls_collectives *base, const void *own, void *all, size_t bytes) {
    peer_collectives *self = (peer_collectives *)base;
    if (!suits_mailboxes(self, bytes, LS_MAX_PEER_MESSAGE_BYTES)) {
        base->wrapped->all_gather(base->wrapped, own, all, bytes);
        return;
    }
    ls_peer_exchange op = {0};
    for (int rank = 0; rank < ls_group_self(self->group)->ranks; rank++)
        add_transfer(&op, (ls_sendrecv){rank, own, bytes, (char *)all + rank * bytes, bytes});
    ls_cuda_peer_exchange(self->device, &op);
}

/* A rank knows only its own transfers, so each pair of ranks chooses for itself, by the longer of
 * its two messages. */
static void exchange(ls_collectives *base, const ls_sendrecv *transfers, int count) {
    peer_collectives *self = (peer_collectives *)base;
    ls_peer_exchange op = {0};
    ls_sendrecv for_nccl[LS_MAX_PEERS];
    for (int i = 0; i < count; i++) {
        size_t longer_bytes = LS_MAX(transfers[i].send_bytes, transfers[i].receive_bytes);
        if (suits_mailboxes(self, longer_bytes, LS_MAX_PEER_MESSAGE_BYTES))
            add_transfer(&op, transfers[i]);
        else
            for_nccl[i - op.count] = transfers[i];
    }
    if (op.count > 0)
        ls_cuda_peer_exchange(self->device, &op);
    if (op.count < count)
        base->wrapped->exchange(base->wrapped, for_nccl, count - op.count);
}

static bool check(ls_collectives *base, ls_error *error) {
    peer_collectives *self = (peer_collectives *)base;
    ls_peer_alarm alarm = ls_cuda_peer_alarm(self->device);
    if (!alarm.is_raised)
        return base->wrapped->check(base->wrapped, error);
    return ls_fail(error,
                   "rank %d's part of a collective did not reach rank %d through peer memory "
                   "within %g s (--rank-timeout): the sender is stuck, or stores between the GPUs "
                   "are lost, which --all-reduce nccl avoids",
                   self->job_ranks[alarm.sender], self->job_ranks[alarm.waiter], self->patience_s);
}

static void *allocate(ls_collectives *base, size_t bytes, ls_error *error) {
    peer_collectives *self = (peer_collectives *)base;
    return ls_allocate_for_all_reduce(self->device, base->wrapped, bytes, error);
}

static void release(ls_collectives *base, void *memory, size_t bytes) {
    peer_collectives *self = (peer_collectives *)base;
    ls_release_for_all_reduce(self->device, base->wrapped, memory, bytes);
}

void ls_peer_collectives_unwrap(ls_collectives *peer) {
    peer_collectives *self = (peer_collectives *)peer;
    ls_cuda_unmap_mailboxes(self->device);
    ls_group_barrier(self->group); /* a mailbox must outlive its mappings */
    ls_cuda_close_mailbox(self->device);
    ls_awake_clock_stop(self->clock);
    if (self->clock_ns)
        self->device->kernels->release_staging(self->device, self->clock_ns,
                                               sizeof *self->clock_ns);
    free(self);
}

static void close_collectives(ls_collectives *base) {
    ls_collectives *nccl = base->wrapped;
    ls_peer_collectives_unwrap(base);
    nccl->close(nccl);
}

void ls_peer_collectives_set_patience(ls_collectives *peer, double seconds) {
    peer_collectives *self = (peer_collectives *)peer;
    self->patience_s = seconds;
    ls_cuda_set_peer_patience(self->device, self->clock_ns, seconds);
}

void ls_peer_collectives_limit_sums(ls_collectives *peer, size_t bytes) {
    peer_collectives *self = (peer_collectives *)peer;
    self->max_sum_bytes = LS_MIN(self->max_sum_bytes, bytes);
}

static bool start_clock(peer_collectives *self, ls_error *error) {
    self->clock_ns =
        self->device->kernels->allocate_staging(self->device, sizeof *self->clock_ns, error);
    self->clock = self->clock_ns ? ls_awake_clock_start(self->clock_ns, error) : NULL;
    return self->clock;
}

/* Collective. Allocates this rank's mailbox, and maps those of the others. */
static bool connect_mailboxes(ls_group *group, ls_device *device, ls_error *error) {
    const ls_rank_info *self = ls_group_self(group);
    ls_mailbox_handle own, handles[LS_MAX_PEERS];
    if (!ls_group_all_ok(group, ls_cuda_open_mailbox(device, self->rank, self->ranks, &own, error),
                         error))
        return false;
    ls_group_all_gather(group, &own, handles, sizeof own);
    return ls_group_all_ok(group, ls_cuda_map_mailboxes(device, handles, error), error);
}

ls_collectives *ls_peer_collectives_open(ls_group *group, ls_device *device, ls_collectives *nccl,
                                         ls_error *error) {
    peer_collectives *self = ls_alloc(1, sizeof *self);
    *self = (peer_collectives){.base = {.all_reduce = all_reduce,
                                        .all_reduce_with_prenorm = all_reduce_with_prenorm,
                                        .fuses_all_reduce = fuses_all_reduce,
                                        .all_gather = all_gather,
                                        .exchange = exchange,
                                        .check = check,
                                        .close = close_collectives,
                                        .allocate = allocate,
                                        .release = release,
                                        .wrapped = nccl},
                               .group = group,
                               .device = device,
                               .max_sum_bytes = LS_MAX_PEER_SUM_BYTES};
    if (!ls_group_all_ok(group, start_clock(self, error), error) ||
        !connect_mailboxes(group, device, error)) {
        ls_peer_collectives_unwrap(&self->base);
        return NULL;
    }
    ls_group_all_gather(group, &ls_group_self(group)->job_rank, self->job_ranks, sizeof(int));
    ls_peer_collectives_set_patience(&self->base, ls_group_timeout_s(group));
    return &self->base;
}
