/* Tests NCCL's collectives, real or emulated, on two or more ranks. With --mistakes it also makes
 * the mistakes that the emulator must catch, on which real NCCL would hang.
 *
 * A window is a buffer that all ranks have registered with NCCL as symmetric memory. */
#include "parallel/collectives/collectives.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/process.h"
#include "parallel/collectives/selftest.h"
#include "parallel/group/group.h"
#include "parallel/group/world.h"
#include "tests/emulator/checks/gpu.h"
#include "tests/ops/suite.h"

enum { COUNT = 37, MAX_RANKS = 16 };

typedef struct {
    char sent[MAX_RANKS][MAX_RANKS + 1], received[MAX_RANKS][MAX_RANKS + 1]; /* by peer */
} buffer;

static ls_group *group;
static ls_collectives *collectives;
static int rank, ranks;
static buffer *on_gpu, *on_host;
static ls_error error;

static void print_fault(void *unused, const ls_error *fault) {
    (void)unused;
    fprintf(stderr, "%s\n", fault->message);
}

static const ls_watch watch = {.on_fault = print_fault};

static void connect(bool share_gpu) {
    collectives = ls_nccl_open(group, gpu.device, share_gpu, &error);
    if (!collectives)
        ls_group_abort(group, &error);
}

/* Rank r sends r + 1 bytes, and `excess` more, to each of the first `peers` ranks. */
static void exchange(int peers, int excess) {
    ls_sendrecv swaps[MAX_RANKS];
    for (int peer = 0; peer < peers; peer++)
        swaps[peer] = (ls_sendrecv){peer, on_gpu->sent[peer], rank + 1 + excess,
                                    on_gpu->received[peer], peer + 1};
    collectives->exchange(collectives, swaps, peers);
}

static void collectives_match_their_reference(void) {
    connect(ls_cuda_count(&error) < ranks);
    begin_asserted_selftest(gpu.device, ls_cuda_workspace_bytes);
    ls_selftest_collectives(group, collectives);
    ls_selftest_end();
    collectives->close(collectives);
}

/* Runs the queued collectives, checks that they failed with `message`, and closes the
 * connection. */
static void expect_error(const char *message) {
    download_and_wait();
    CHECK(!collectives->check(collectives, &error) && strstr(error.message, message),
          "no '%s' in: %s", message, error.message);
    collectives->close(collectives);
}

static void ranks_that_disagree_fail(void) {
    connect(false);
    collectives->all_reduce(collectives, on_gpu, rank ? COUNT : COUNT - 1, LS_SUM_FLOAT);
    expect_error("a sum of 36 fp32");

    connect(false);
    collectives->all_reduce(collectives, on_gpu, COUNT, rank ? LS_SUM_FLOAT : LS_SUM_UINT64);
    expect_error("a sum of 37 uint64");

    connect(false);
    collectives->all_reduce(collectives, on_gpu, COUNT, rank ? LS_SUM_FLOAT : LS_MAX_FLOAT);
    collectives->all_reduce(collectives, on_gpu, COUNT, rank ? LS_MAX_FLOAT : LS_SUM_FLOAT);
    expect_error("disagree");
}

static void messages_that_do_not_match_fail(void) {
    connect(false);
    exchange(ranks, rank == 1);
    expect_error("rank 1 sends 3 bytes to rank 0, which expects 2");

    connect(false);
    exchange(rank ? ranks : 1, 0);
    expect_error("rank 0 sends 0 bytes to rank 1, which expects 1");

    connect(false);
    if (rank)
        exchange(ranks, 0);
    else
        collectives->all_reduce(collectives, on_gpu, COUNT, LS_SUM_FLOAT);
    expect_error("an exchange");
}

/* A capture is early if the collective has not yet run outside a graph. */
static void host_memory_and_early_capture_fail(void) {
    connect(false);
    collectives->all_reduce(collectives, on_host, COUNT, LS_SUM_FLOAT);
    expect_error("device memory");

    connect(false);
    collectives->exchange(collectives, &(ls_sendrecv){rank, on_host, 1, on_gpu, 1}, 1);
    expect_error("device memory");

    for (int exchanges = 0; exchanges < 2; exchanges++) {
        connect(false);
        ON_GPU(begin_graph);
        if (exchanges)
            exchange(ranks, 0);
        else
            collectives->all_reduce(collectives, on_gpu, COUNT, LS_SUM_FLOAT);
        ls_graph *graph = ON_GPU(end_graph, &error);
        ON_GPU(destroy_graph, graph);
        expect_error("captured before it has run");
    }
}

/* Finds out whether a window is in use: the emulator refuses an all-reduce at different offsets
 * on different ranks only inside a window. */
static bool sums_lie_in_a_window(void) {
    connect(false);
    float *sums = ls_allocate_for_all_reduce(gpu.device, collectives, BUFFER_BYTES - 1, &error);
    collectives->all_reduce(collectives, sums, COUNT, LS_SUM_FLOAT);
    download_and_wait();
    CHECK(collectives->check(collectives, &error), "%s", error.message);
    collectives->all_reduce(collectives, sums + (rank > 0), COUNT, LS_SUM_FLOAT);
    ls_release_for_all_reduce(gpu.device, collectives, sums, BUFFER_BYTES - 1);
    bool refused = !collectives->check(collectives, &error);
    CHECK(!refused || strstr(error.message, "at byte 4 of window 0"), "%s", error.message);
    collectives->close(collectives);
    return refused;
}

/* Only the last rank's NCCL version or window fault varies, yet every rank must come to the same
 * decision. */
static void windows_need_a_safe_version_and_success_on_every_rank(void) {
    static const struct {
        const char *version, *failure;
        bool has_window;
    } last_rank[] = {
        {"22605", "", false},
        {"22703", "", true},
        {"22707", "", true},
        {"22800", "", false},
        {"22907", "", false},
        {"23006", "", false},
        {"23007", "", true},
        {"23203", "", true},
        {"23007", "unallocated", false},
        {"23007", "refused", false},
        {"23007", "unsupported", false},
    };
    for (int i = 0; i < LS_COUNT(last_rank); i++) {
        ls_setenv("EMULATED_NCCL_VERSION", rank == ranks - 1 ? last_rank[i].version : "23007");
        ls_setenv("EMULATED_WINDOWS", rank == ranks - 1 ? last_rank[i].failure : "");
        CHECK(sums_lie_in_a_window() == last_rank[i].has_window, "%s %s", last_rank[i].version,
              last_rank[i].failure);
    }
    ls_setenv("EMULATED_WINDOWS", "");
}

/* Windows of unequal sizes must fail, and two windows at once must work. */
static void windows_keep_the_rules_of_registration(void) {
    ls_setenv("EMULATED_NCCL_VERSION", "23007");
    collectives_match_their_reference();

    connect(false);
    size_t bytes = rank ? BUFFER_BYTES : 2 * BUFFER_BYTES;
    void *unequal = ls_allocate_for_all_reduce(gpu.device, collectives, bytes, &error);
    ls_release_for_all_reduce(gpu.device, collectives, unequal, bytes);
    expect_error("a window of 16384 bytes");

    connect(false);
    void *first = ls_allocate_for_all_reduce(gpu.device, collectives, BUFFER_BYTES, &error);
    void *second = ls_allocate_for_all_reduce(gpu.device, collectives, BUFFER_BYTES, &error);
    collectives->all_reduce(collectives, first, COUNT, LS_SUM_FLOAT);
    collectives->all_reduce(collectives, second, COUNT, LS_SUM_FLOAT);
    ls_release_for_all_reduce(gpu.device, collectives, first, BUFFER_BYTES);
    ls_release_for_all_reduce(gpu.device, collectives, second, BUFFER_BYTES);
    CHECK(collectives->check(collectives, &error), "%s", error.message);
    collectives->close(collectives);
}

static void calls_that_would_not_block_are_refused(void) {
    ls_setenv("NCCL_COMM_BLOCKING", rank == 1 ? "0" : "1");
    CHECK(!ls_nccl_open(group, gpu.device, false, &error) &&
              strstr(error.message, "unset NCCL_COMM_BLOCKING"),
          "%s", error.message);
    ls_setenv("NCCL_COMM_BLOCKING", "1");
}

static void one_gpu_serves_two_ranks_only_if_shared(void) {
    close_gpu();
    open_gpu(0);
    CHECK(!ls_nccl_open(group, gpu.device, false, &error) && strstr(error.message, "same GPU"),
          "%s", error.message);
    connect(true);
    collectives->close(collectives);
}

int main(int count, char **arguments) {
    group = ls_world_join(&watch);
    rank = ls_group_self(group)->rank;
    ranks = ls_group_self(group)->ranks;
    open_gpu(rank);
    on_gpu = gpu.memory;
    on_host = gpu.staging;
    int status = RUN_SUITE(TEST(collectives_match_their_reference));
    if (count == 2 && strcmp(arguments[1], "--mistakes") == 0)
        status |= RUN_SUITE(TEST(ranks_that_disagree_fail), TEST(messages_that_do_not_match_fail),
                            TEST(host_memory_and_early_capture_fail),
                            TEST(windows_need_a_safe_version_and_success_on_every_rank),
                            TEST(windows_keep_the_rules_of_registration),
                            TEST(calls_that_would_not_block_are_refused),
                            TEST(one_gpu_serves_two_ranks_only_if_shared));
    close_gpu();
    ls_world_leave(group, &watch);
    return status;
}
