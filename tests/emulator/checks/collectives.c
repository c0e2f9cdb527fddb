/* NCCL's collectives, real or emulated, at two or more ranks. With --mistakes, which real NCCL
 * would hang on, also what the emulator promises to catch. */
#include "parallel/collectives.h"

#include <stdio.h>
#include <stdlib.h>

#include "parallel/group.h"
#include "parallel/proof.h"
#include "parallel/world.h"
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
    ls_swap swaps[MAX_RANKS];
    for (int peer = 0; peer < peers; peer++)
        swaps[peer] = (ls_swap){peer, on_gpu->sent[peer], rank + 1 + excess, on_gpu->received[peer],
                                peer + 1};
    collectives->exchange(collectives, swaps, peers);
}

static void collectives_match_their_reference(void) {
    connect(ls_cuda_count(&error) < ranks);
    begin_asserted_proof(gpu.device, ls_cuda_workspace_bytes);
    ls_prove_collectives(group, collectives);
    ls_proof_end();
    collectives->close(collectives);
}

static void expect_complaint(const char *complaint) {
    receive_buffer();
    CHECK(!collectives->check(collectives, &error) && strstr(error.message, complaint),
          "no '%s' in: %s", complaint, error.message);
    collectives->close(collectives);
}

static void ranks_that_disagree_fail(void) {
    connect(false);
    collectives->all_reduce(collectives, on_gpu, rank ? COUNT : COUNT - 1, LS_SUM_FLOAT);
    expect_complaint("a sum of 36 fp32");

    connect(false);
    collectives->all_reduce(collectives, on_gpu, COUNT, rank ? LS_SUM_FLOAT : LS_SUM_UINT64);
    expect_complaint("a sum of 37 uint64");

    connect(false);
    collectives->all_reduce(collectives, on_gpu, COUNT, rank ? LS_SUM_FLOAT : LS_MAX_FLOAT);
    collectives->all_reduce(collectives, on_gpu, COUNT, rank ? LS_MAX_FLOAT : LS_SUM_FLOAT);
    expect_complaint("disagree");
}

static void messages_that_do_not_match_fail(void) {
    connect(false);
    exchange(ranks, rank == 1);
    expect_complaint("rank 1 sends 3 bytes to rank 0, which expects 2");

    connect(false);
    exchange(rank ? ranks : 1, 0);
    expect_complaint("rank 0 sends 0 bytes to rank 1, which expects 1");

    connect(false);
    if (rank)
        exchange(ranks, 0);
    else
        collectives->all_reduce(collectives, on_gpu, COUNT, LS_SUM_FLOAT);
    expect_complaint("an exchange");
}

static void host_memory_and_early_capture_fail(void) {
    connect(false);
    collectives->all_reduce(collectives, on_host, COUNT, LS_SUM_FLOAT);
    expect_complaint("device memory");

    connect(false);
    collectives->exchange(collectives, &(ls_swap){rank, on_host, 1, on_gpu, 1}, 1);
    expect_complaint("device memory");

    for (int exchanges = 0; exchanges < 2; exchanges++) {
        connect(false);
        ON_GPU(begin_graph);
        exchanges ? exchange(ranks, 0)
                  : collectives->all_reduce(collectives, on_gpu, COUNT, LS_SUM_FLOAT);
        ls_graph *graph = ON_GPU(end_graph, &error);
        ON_GPU(destroy_graph, graph);
        expect_complaint("captured before it has run");
    }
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
                            TEST(one_gpu_serves_two_ranks_only_if_shared));
    close_gpu();
    ls_world_leave(group, &watch);
    return status;
}
