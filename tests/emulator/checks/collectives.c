/* NCCL's collectives, real or emulated, at two or more ranks. With --mistakes, which real NCCL
 * would hang on, also what the emulator promises to catch. */
#include "parallel/collectives.h"

#include <stdio.h>
#include <stdlib.h>

#include "parallel/group.h"
#include "parallel/world.h"
#include "tests/emulator/checks/gpu.h"

enum { COUNT = 37, MAX_RANKS = 16 };

typedef struct {
    float sums[COUNT + 1], maxima[COUNT + 1]; /* the last ones take no part */
    uint64_t totals[COUNT];
    char own[3], all[MAX_RANKS][3];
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

static void communicate(void) {
    collectives->all_reduce(collectives, on_gpu->sums, COUNT, LS_SUM_FLOAT);
    collectives->all_reduce(collectives, on_gpu->maxima, COUNT, LS_MAX_FLOAT);
    collectives->all_reduce(collectives, on_gpu->totals, COUNT, LS_SUM_UINT64);
    collectives->all_gather(collectives, on_gpu->own, on_gpu->all, sizeof on_gpu->own);
    exchange(ranks, 0);
}

static void send_inputs(int round) {
    for (int i = 0; i <= COUNT; i++) {
        on_host->sums[i] = (float)(round + i * rank);
        on_host->maxima[i] = (float)(i % ranks == rank ? -round : -round - 1 - rank);
    }
    for (int i = 0; i < COUNT; i++)
        on_host->totals[i] = (1ULL << 59) + UINT32_MAX + round + i;
    memset(on_host->own, round + rank, sizeof on_host->own);
    for (int peer = 0; peer < ranks; peer++)
        memset(on_host->sent[peer], round + 5 * rank + peer, sizeof *on_host->sent);
    memset(on_host->received, 0, sizeof on_host->received);
    send_buffer();
}

static void check_results(int round) {
    CHECK(receive_buffer() && collectives->check(collectives, &error), "%s", error.message);
    for (int i = 0; i < COUNT; i++) {
        int sum = round * ranks + i * ranks * (ranks - 1) / 2;
        CHECK(on_host->sums[i] == (float)sum, "sum %d is %g", i, on_host->sums[i]);
        CHECK(on_host->maxima[i] == (float)-round, "maximum %d is %g", i, on_host->maxima[i]);
        CHECK(on_host->totals[i] == ranks * ((1ULL << 59) + UINT32_MAX + round + i), "total %d", i);
    }
    CHECK(on_host->sums[COUNT] == (float)(round + COUNT * rank), "the sum went past its end");
    for (int other = 0; other < ranks; other++)
        CHECK(on_host->all[other][0] == round + other && on_host->all[other][2] == round + other,
              "the bytes of rank %d are wrong", other);
    for (int peer = 0; peer < ranks; peer++)
        for (int i = 0; i <= MAX_RANKS; i++)
            CHECK(on_host->received[peer][i] == (i <= peer ? round + 5 * peer + rank : 0),
                  "byte %d from rank %d is wrong", i, peer);
}

static void collectives_run_eagerly_and_in_a_graph(void) {
    connect(ls_cuda_count(&error) < ranks);
    send_inputs(1);
    communicate();
    check_results(1);

    ON_GPU(begin_graph);
    communicate();
    ls_graph *graph = ON_GPU(end_graph, &error);
    for (int round = 2; CHECK(graph, "%s", error.message) && round < 4; round++) {
        send_inputs(round);
        ON_GPU(replay, graph);
        check_results(round);
    }
    ON_GPU(destroy_graph, graph);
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
        exchanges ? exchange(ranks, 0) : communicate();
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
    int status = RUN_SUITE(TEST(collectives_run_eagerly_and_in_a_graph));
    if (count == 2 && strcmp(arguments[1], "--mistakes") == 0)
        status |= RUN_SUITE(TEST(ranks_that_disagree_fail), TEST(messages_that_do_not_match_fail),
                            TEST(host_memory_and_early_capture_fail),
                            TEST(one_gpu_serves_two_ranks_only_if_shared));
    close_gpu();
    ls_world_leave(group, &watch);
    return status;
}
