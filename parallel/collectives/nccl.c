/* Collectives on GPU memory: NCCL's, on the device's own stream, so that graphs can hold them. */
#include "parallel/collectives/collectives.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/host.h"
#include "base/process.h"
#include "base/symbols.h"
#include "parallel/collectives/nccl_compat.h"
#include "parallel/group/group.h"
#include "parallel/placement/node_info.h"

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

#define WINDOW_FUNCTIONS(X)                                                                        \
    X(ncclCommWindowDeregister)                                                                    \
    X(ncclCommWindowRegister)                                                                      \
    X(ncclMemAlloc)                                                                                \
    X(ncclMemFree)

static struct { FUNCTIONS(LS_SYMBOL_POINTER) } nccl;
static struct { WINDOW_FUNCTIONS(LS_SYMBOL_POINTER) } windows;

typedef struct {
    ls_collectives base;
    ls_group *group;
    ls_device *device;
    ncclComm_t communicator;
    pthread_mutex_t in_use; /* NCCL allows a communicator one thread at a time */
    bool failed;
    ls_error error; /* the first */

    /* NCCL has kernels of lower latency for all-reduces in a symmetric window. One is enough. */
    bool has_windows;
    void *window_memory;
    ncclWindow_t window;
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

static bool is_healthy(ncclComm_t communicator, ls_error *error) {
    ncclResult_t state = ncclSuccess;
    return explain(communicator, nccl.ncclCommGetAsyncError(communicator, &state), "report",
                   error) &&
           explain(communicator, state, "communicate", error);
}

static nccl_collectives *enter(ls_collectives *base) {
    nccl_collectives *self = (nccl_collectives *)base;
    pthread_mutex_lock(&self->in_use);
    return self;
}

static void leave(nccl_collectives *self) {
    pthread_mutex_unlock(&self->in_use);
}

/* A step whose network has failed never ends, so the watchdog's thread asks too. It must not wait
 * for a call that is stuck. */
static bool probe(void *context, ls_error *error) {
    nccl_collectives *self = context;
    if (pthread_mutex_trylock(&self->in_use) != 0)
        return true;
    bool healthy = is_healthy(self->communicator, error);
    leave(self);
    return healthy;
}

static void all_reduce(ls_collectives *base, void *values, size_t count, ls_reduction reduction) {
    nccl_collectives *self = enter(base);
    ncclDataType_t type = reduction == LS_SUM_UINT64 ? ncclUint64 : ncclFloat32;
    ncclRedOp_t operation = reduction == LS_MAX_FLOAT ? ncclMax : ncclSum;
    succeeded(self,
              nccl.ncclAllReduce(values, values, count, type, operation, self->communicator,
                                 self->device->stream),
              "all-reduce");
    leave(self);
}

static void all_gather(ls_collectives *base, const void *own, void *all, size_t bytes) {
    nccl_collectives *self = enter(base);
    succeeded(
        self,
        nccl.ncclAllGather(own, all, bytes, ncclUint8, self->communicator, self->device->stream),
        "all-gather");
    leave(self);
}

/* The group becomes one kernel, so no send waits for a receive that is queued behind it. */
static void exchange(ls_collectives *base, const ls_sendrecv *swaps, int count) {
    nccl_collectives *self = enter(base);
    succeeded(self, nccl.ncclGroupStart(), "exchange");
    for (const ls_sendrecv *swap = swaps; swap < swaps + count; swap++) {
        succeeded(self,
                  nccl.ncclSend(swap->send, swap->send_bytes, ncclUint8, swap->rank,
                                self->communicator, self->device->stream),
                  "send");
        succeeded(self,
                  nccl.ncclRecv(swap->receive, swap->receive_bytes, ncclUint8, swap->rank,
                                self->communicator, self->device->stream),
                  "receive");
    }
    succeeded(self, nccl.ncclGroupEnd(), "exchange");
    leave(self);
}

static bool check(ls_collectives *base, ls_error *error) {
    nccl_collectives *self = enter(base);
    self->failed = self->failed || !is_healthy(self->communicator, &self->error);
    leave(self);
    if (self->failed)
        *error = self->error;
    return !self->failed;
}

/* Windows came with 2.27. From 2.28.0 to 2.30.6 their kernels start early without waiting for their
 * input, and now and then give a wrong sum. */
static bool load_safe_windows(void) {
    const char *names[] = {WINDOW_FUNCTIONS(LS_SYMBOL_NAME) NULL};
    int version = 0;
    nccl.ncclGetVersion(&version);
    bool safe = version >= NCCL_VERSION(2, 30, 7) ||
                (version >= NCCL_VERSION(2, 27, 0) && version < NCCL_VERSION(2, 28, 0));
    return safe && ls_load_symbols(LS_NCCL_SONAME, names, &windows, &(ls_error){""});
}

/* Windows change only while the GPU is idle, and on the thread's current one, which this makes it.
 * The device keeps any error. */
static void drain(ls_device *device) {
    device->kernels->signal(device, 0);
    device->kernels->wait(device, 0, &(ls_error){""});
}

static void close_window(nccl_collectives *self) {
    enter(&self->base);
    if (self->window)
        succeeded(self, windows.ncclCommWindowDeregister(self->communicator, self->window),
                  "close a window");
    if (self->window_memory)
        succeeded(self, windows.ncclMemFree(self->window_memory), "free a window");
    self->window = NULL;
    self->window_memory = NULL;
    leave(self);
}

/* On all ranks or on none. Where the GPUs cannot reach one another's memory, NCCL reports success
 * and gives no window. */
static bool open_window(nccl_collectives *self, size_t bytes) {
    bytes = LS_ROUND_UP(LS_MAX(bytes, 1), NCCL_WIN_REQUIRED_ALIGNMENT);
    drain(self->device);
    void *memory = NULL;
    if (windows.ncclMemAlloc(&memory, bytes) == ncclSuccess)
        self->window_memory = memory;
    if (ls_group_min(self->group, self->window_memory != NULL)) {
        ncclWindow_t window = NULL;
        enter(&self->base);
        ncclResult_t result = windows.ncclCommWindowRegister(self->communicator, memory, bytes,
                                                             &window, NCCL_WIN_COLL_SYMMETRIC);
        leave(self);
        self->window = result == ncclSuccess ? window : NULL;
        if (ls_group_min(self->group, self->window != NULL))
            return true;
    }
    close_window(self);
    return false;
}

static void *allocate(ls_collectives *base, size_t bytes, ls_error *error) {
    nccl_collectives *self = (nccl_collectives *)base;
    if (self->has_windows && !self->window && (self->has_windows = open_window(self, bytes)))
        return self->window_memory;
    return self->device->kernels->allocate(self->device, bytes, error);
}

static void release(ls_collectives *base, void *memory, size_t bytes) {
    nccl_collectives *self = (nccl_collectives *)base;
    drain(self->device);
    if (memory == self->window_memory)
        close_window(self);
    else
        self->device->kernels->release(self->device, memory, bytes);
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
    ls_set_variable("NCCL_HOSTID", host);
    free(host);
    static const char *const settings[][2] = {
        {"NCCL_NET", "Socket"},     {"NCCL_SOCKET_IFNAME", "lo"}, {"NCCL_IB_DISABLE", "1"},
        {"NCCL_MNNVL_ENABLE", "0"}, {"NCCL_NVLS_ENABLE", "0"},    {"NCCL_MAX_CTAS", "2"},
    };
    for (int i = 0; i < LS_COUNT(settings); i++)
        ls_set_variable(settings[i][0], settings[i][1]);
}

/* The variable overrides what a program asks for, and calls would return before their work is on
 * the stream. Only once NCCL has started does the environment also hold the settings of its files.
 */
static bool check_blocking(ls_error *error) {
    const char *setting = getenv("NCCL_COMM_BLOCKING");
    char *end = NULL;
    return !setting || strtol(setting, &end, 0) != 0 || end == setting ||
           ls_fail(error, "Lockstep needs NCCL's calls to block; unset NCCL_COMM_BLOCKING, in the "
                          "environment and in nccl.conf");
}

static bool connect_ranks(nccl_collectives *self, ls_group *group) {
    const ls_rank_info *rank_info = ls_group_self(group);
    const char *names[] = {FUNCTIONS(LS_SYMBOL_NAME) NULL};
    ncclUniqueId id = {0};
    bool ready = ls_load_symbols(LS_NCCL_SONAME, names, &nccl, &self->error) ||
                 ls_fail(&self->error, "cannot load NCCL: %s", self->error.message);
    if (ready && rank_info->rank == 0)
        ready = succeeded(self, nccl.ncclGetUniqueId(&id), "start");
    if (!ls_group_agree(group, ready, &self->error))
        return false;
    ls_group_broadcast(group, &id, sizeof id);
    self->has_windows = ls_group_min(group, load_safe_windows());
    ncclResult_t result =
        nccl.ncclCommInitRank(&self->communicator, rank_info->ranks, id, rank_info->rank);
    ready = check_blocking(&self->error) && succeeded(self, result, "connect the ranks");
    return ls_group_agree(group, ready, &self->error);
}

ls_collectives *ls_nccl_open(ls_group *group, ls_device *device, bool share_gpu, ls_error *error) {
    if (share_gpu)
        pose_as_own_host(ls_group_self(group)->rank);
    nccl_collectives *self = ls_alloc(1, sizeof *self);
    *self = (nccl_collectives){
        .base = {all_reduce, all_gather, exchange, check, close_collectives, allocate, release},
        .group = group,
        .device = device,
        .in_use = PTHREAD_MUTEX_INITIALIZER};
    if (connect_ranks(self, group)) {
        ls_group_probe(group, (ls_probe){probe, self});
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
