/* Collectives on GPU memory: NCCL's, on the device's own stream, so that graphs can hold them. */
#include "parallel/collectives.h"

#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/host.h"
#include "base/symbols.h"
#include "parallel/group.h"
#include "parallel/survey.h"

#define FUNCTIONS(X)                                                                               \
    X(ncclAllGather)                                                                               \
    X(ncclAllReduce)                                                                               \
    X(ncclCommAbort)                                                                               \
    X(ncclCommDestroy)                                                                             \
    X(ncclCommGetAsyncError)                                                                       \
    X(ncclCommInitRank)                                                                            \
    X(ncclGetErrorString)                                                                          \
    X(ncclGetLastError)                                                                            \
    X(ncclGetUniqueId)                                                                             \
    X(ncclGetVersion)                                                                              \
    X(ncclGroupEnd)                                                                                \
    X(ncclGroupStart)                                                                              \
    X(ncclRecv)                                                                                    \
    X(ncclSend)

static struct { FUNCTIONS(LS_SYMBOL_POINTER) } nccl;

typedef struct {
    ls_collectives base;
    ls_group *group;
    ncclComm_t communicator;
    cudaStream_t stream;
    bool failed;
    ls_error error; /* the first */
} nccl_collectives;

static bool explain(ncclComm_t communicator, ncclResult_t result, const char *action,
                    ls_error *error) {
    if (result == ncclSuccess)
        return true;
    /* This is the process's last warning, which may be an old and harmless one. */
    const char *warning = nccl.ncclGetLastError(communicator);
    return ls_fail(error, "NCCL failed to %s: %s; its last warning: %s; NCCL_DEBUG=INFO tells more",
                   action, nccl.ncclGetErrorString(result), warning && *warning ? warning : "none");
}

static bool succeeded(nccl_collectives *self, ncclResult_t result, const char *action) {
    self->failed = self->failed || !explain(self->communicator, result, action, &self->error);
    return !self->failed;
}

/* A step whose network has failed never ends, so the watchdog's thread asks this too. Of a
 * blocking communicator, the question only reads a word. */
static bool is_healthy(void *communicator, ls_error *error) {
    ncclResult_t state = ncclSuccess;
    return explain(communicator, nccl.ncclCommGetAsyncError(communicator, &state), "report",
                   error) &&
           explain(communicator, state, "communicate", error);
}

static void all_reduce(ls_collectives *base, void *values, size_t count, ls_reduction reduction) {
    nccl_collectives *self = (nccl_collectives *)base;
    ncclDataType_t type = reduction == LS_SUM_UINT64 ? ncclUint64 : ncclFloat32;
    ncclRedOp_t operation = reduction == LS_MAX_FLOAT ? ncclMax : ncclSum;
    succeeded(self,
              nccl.ncclAllReduce(values, values, count, type, operation, self->communicator,
                                 self->stream),
              "all-reduce");
}

static void all_gather(ls_collectives *base, const void *own, void *all, size_t bytes) {
    nccl_collectives *self = (nccl_collectives *)base;
    succeeded(self,
              nccl.ncclAllGather(own, all, bytes, ncclUint8, self->communicator, self->stream),
              "all-gather");
}

/* The group becomes one kernel, so no send waits for a receive that is queued behind it. */
static void exchange(ls_collectives *base, const ls_swap *swaps, int count) {
    nccl_collectives *self = (nccl_collectives *)base;
    succeeded(self, nccl.ncclGroupStart(), "exchange");
    for (const ls_swap *swap = swaps; swap < swaps + count; swap++) {
        succeeded(self,
                  nccl.ncclSend(swap->send, swap->send_bytes, ncclUint8, swap->rank,
                                self->communicator, self->stream),
                  "send");
        succeeded(self,
                  nccl.ncclRecv(swap->receive, swap->receive_bytes, ncclUint8, swap->rank,
                                self->communicator, self->stream),
                  "receive");
    }
    succeeded(self, nccl.ncclGroupEnd(), "exchange");
}

static bool check(ls_collectives *base, ls_error *error) {
    nccl_collectives *self = (nccl_collectives *)base;
    self->failed = self->failed || !is_healthy(self->communicator, &self->error);
    if (self->failed)
        *error = self->error;
    return !self->failed;
}

/* After a failure, an orderly end could wait for ever for the other ranks. */
static void close_collectives(ls_collectives *base) {
    nccl_collectives *self = (nccl_collectives *)base;
    ls_group_probe(self->group, (ls_probe){0});
    if (self->communicator)
        (self->failed ? nccl.ncclCommAbort : nccl.ncclCommDestroy)(self->communicator);
    free(self);
}

/* NCCL refuses two ranks on one GPU of one host, so each poses as a host of its own, and they talk
 * over loopback sockets. */
static void pose_as_own_host(int rank) {
    char *host = ls_format("lockstep-rank-%d", rank);
    setenv("NCCL_HOSTID", host, 1);
    free(host);
    static const char *const settings[][2] = {
        {"NCCL_NET", "Socket"},     {"NCCL_SOCKET_IFNAME", "lo"}, {"NCCL_IB_DISABLE", "1"},
        {"NCCL_MNNVL_ENABLE", "0"}, {"NCCL_NVLS_ENABLE", "0"},    {"NCCL_MAX_CTAS", "2"},
    };
    for (int i = 0; i < LS_COUNT(settings); i++)
        setenv(settings[i][0], settings[i][1], 1);
}

static bool connect_ranks(nccl_collectives *self, ls_group *group) {
    const ls_member *member = ls_group_self(group);
    const char *names[] = {FUNCTIONS(LS_SYMBOL_NAME) NULL};
    ncclUniqueId id = {0};
    bool ready = ls_load_symbols(LS_NCCL_SONAME, names, &nccl, &self->error) ||
                 ls_fail(&self->error, "cannot load NCCL: %s", self->error.message);
    if (ready && member->rank == 0)
        ready = succeeded(self, nccl.ncclGetUniqueId(&id), "start");
    if (!ls_group_agree(group, ready, &self->error))
        return false;
    ls_group_broadcast(group, &id, sizeof id);
    ncclResult_t result =
        nccl.ncclCommInitRank(&self->communicator, member->ranks, id, member->rank);
    return ls_group_agree(group, succeeded(self, result, "connect the ranks"), &self->error);
}

ls_collectives *ls_nccl_open(ls_group *group, ls_device *device, bool share_gpu, ls_error *error) {
    if (share_gpu)
        pose_as_own_host(ls_group_self(group)->rank);
    nccl_collectives *self = ls_alloc(1, sizeof *self);
    self->base = (ls_collectives){all_reduce, all_gather, exchange, check, close_collectives};
    self->stream = device->stream;
    self->group = group;
    if (connect_ranks(self, group)) {
        ls_group_probe(group, (ls_probe){is_healthy, self->communicator});
        return &self->base;
    }
    *error = self->error;
    self->failed = true;
    close_collectives(&self->base);
    return NULL;
}

ls_version_text ls_nccl_version(void) {
    ls_version_text version = {""};
    int code = 0;
    if (nccl.ncclGetVersion && nccl.ncclGetVersion(&code) == ncclSuccess)
        snprintf(version.text, sizeof version.text, "%d.%d.%d", code / 10000, code / 100 % 100,
                 code % 100);
    return version;
}
