/* Tests each collective on the device. A round is one run of them all. Every input is a function of
 * round, rank and index, so each rank can compute every expected result. Each output has a guard
 * element at its end, which must stay unchanged.
 *
 * From the harness: `poisoned_device_array` allocates device memory filled with the byte POISON,
 * `copy_to_device` uploads to it, and `downloaded` returns a host copy. `RUN` calls a function of
 * the `device` under test, and `begin_recording` starts to capture a CUDA graph, or returns false
 * without graphs. The harness frees all arrays at the end of a case. */
#include "parallel/collectives/selftest.h"

#include "kernels/selftest/harness.h"
#include "parallel/group/group.h"

enum { GRAPH_ROUNDS = 2 };

/* The device buffers of one test case. Each output has a guard element at its end, which the
 * collectives must leave unchanged. */
typedef struct {
    ls_collectives *collectives;
    int rank, ranks;
    int count;
    float *sums, *maxima;
    uint64_t *integer_sums;
    uint8_t *gather_input, *gathered;
    ls_sendrecv *transfers; /* [rank] */
} test_buffers;

static uint64_t input_bits(int round, int rank, int index) {
    return ls_random((uint64_t)round << 32 | (uint64_t)rank, (uint64_t)index);
}

/* Maps random bits to a small integer, so that sums are exact in any order. Most are negative, so
 * that a maximum that starts from zero shows. */
static float input_float(uint64_t bits) {
    return (float)(bits % 2048) - 1536;
}

/* The size of a rank's messages in the exchange, which differs by rank so that a mix-up shows. */
static size_t exchange_bytes_from(const test_buffers *test, int rank) {
    return (size_t)test->count + rank;
}

/* Fills a message. Its contents depend on both sender and receiver, so a misrouted one shows. For
 * the all-gather, `to` is the number of ranks. */
static void fill_bytes(uint8_t *bytes, size_t count, int round, int from, int to) {
    for (size_t i = 0; i < count; i++)
        bytes[i] = (uint8_t)input_bits(round, from, (int)i + to);
}

/* Allocates the buffers for collectives of `count` elements, except `sums`, the buffer of the float
 * sum, which the caller provides. */
static test_buffers make_test_buffers(const ls_rank_info *self, ls_collectives *collectives,
                                      float *sums, int count) {
    test_buffers test = {
        .collectives = collectives,
        .rank = self->rank,
        .ranks = self->ranks,
        .count = count,
        .sums = sums,
        .maxima = poisoned_device_array(count + 1, sizeof(float)),
        .integer_sums = poisoned_device_array(count + 1, sizeof(uint64_t)),
        .gather_input = poisoned_device_array(count, 1),
        .gathered = poisoned_device_array((size_t)self->ranks * count + 1, 1),
        .transfers = host_array(self->ranks, sizeof(ls_sendrecv)),
    };
    for (int peer = 0; peer < test.ranks; peer++) {
        size_t sent = exchange_bytes_from(&test, test.rank);
        size_t received = exchange_bytes_from(&test, peer);
        test.transfers[peer] = (ls_sendrecv){.rank = peer,
                                             .send = poisoned_device_array(sent, 1),
                                             .send_bytes = sent,
                                             .receive = poisoned_device_array(received + 1, 1),
                                             .receive_bytes = received};
    }
    return test;
}

/* Uploads this rank's inputs for a round, with the reductions' guard elements. */
static void upload_inputs(const test_buffers *test, int round) {
    float *floats = host_array(test->count + 1, sizeof *floats);
    uint64_t *words = host_array(test->count + 1, sizeof *words);
    for (int i = 0; i <= test->count; i++) {
        words[i] = input_bits(round, test->rank, i);
        floats[i] = input_float(words[i]);
    }
    copy_to_device(test->sums, floats, test->count + 1, sizeof *floats);
    copy_to_device(test->maxima, floats, test->count + 1, sizeof *floats);
    copy_to_device(test->integer_sums, words, test->count + 1, sizeof *words);

    size_t sent = exchange_bytes_from(test, test->rank);
    uint8_t *bytes = host_array(sent, 1);
    fill_bytes(bytes, test->count, round, test->rank, /* to all */ test->ranks);
    copy_to_device(test->gather_input, bytes, test->count, 1);
    for (int peer = 0; peer < test->ranks; peer++) {
        fill_bytes(bytes, sent, round, test->rank, peer);
        copy_to_device((void *)test->transfers[peer].send, bytes, sent, 1);
    }
}

static void run_collectives(const test_buffers *test) {
    ls_collectives *collectives = test->collectives;
    collectives->all_reduce(collectives, test->sums, test->count, LS_SUM_FLOAT);
    collectives->all_reduce(collectives, test->maxima, test->count, LS_MAX_FLOAT);
    collectives->all_reduce(collectives, test->integer_sums, test->count, LS_SUM_UINT64);
    collectives->all_gather(collectives, test->gather_input, test->gathered, test->count);
    collectives->exchange(collectives, test->transfers, test->ranks);
}

static void check_reductions(const test_buffers *test, int round) {
    const float *sums = downloaded(test->sums, test->count + 1, sizeof *sums);
    const float *maxima = downloaded(test->maxima, test->count + 1, sizeof *maxima);
    const uint64_t *integer_sums =
        downloaded(test->integer_sums, test->count + 1, sizeof *integer_sums);
    for (int i = 0; i <= test->count; i++) {
        float sum = 0, maximum = -INFINITY;
        uint64_t total = 0;
        for (int rank = 0; rank < test->ranks; rank++) {
            /* The guard element keeps this rank's own input. */
            if (i == test->count && rank != test->rank)
                continue;
            uint64_t bits = input_bits(round, rank, i);
            sum += input_float(bits);
            maximum = LS_MAX(maximum, input_float(bits));
            total += bits;
        }
        expect_near("sum", round, i, sums[i], sum, /* tolerance */ 0);
        expect_near("maximum", round, i, maxima[i], maximum, /* tolerance */ 0);
        expect(integer_sums[i] == total, "total[%d][%d] is wrong", round, i);
    }
}

/* Checks the bytes that the all-gather and the exchange have delivered, and their guards. */
static void check_messages(const test_buffers *test, int round) {
    size_t all_bytes = (size_t)test->ranks * test->count;
    const uint8_t *all = downloaded(test->gathered, all_bytes + 1, 1);
    expect(all[all_bytes] == POISON, "the all-gather went past its end");
    /* It is longer than any rank's message. */
    uint8_t *expected = host_array(exchange_bytes_from(test, test->ranks), 1);
    for (int peer = 0; peer < test->ranks; peer++) {
        fill_bytes(expected, test->count, round, peer, /* to all */ test->ranks);
        expect(memcmp(all + (size_t)peer * test->count, expected, test->count) == 0,
               "the bytes gathered from rank %d are wrong", peer);
        size_t bytes = exchange_bytes_from(test, peer);
        const uint8_t *received = downloaded(test->transfers[peer].receive, bytes + 1, 1);
        fill_bytes(expected, bytes, round, peer, test->rank);
        expect(memcmp(received, expected, bytes) == 0 && received[bytes] == POISON,
               "the bytes received from rank %d are wrong", peer);
    }
}

/* Runs and checks all the collectives once, by replaying `graph`, or eagerly if that is NULL. */
static void run_round(const test_buffers *test, int round, ls_graph *graph) {
    upload_inputs(test, round);
    if (graph)
        RUN(replay, graph);
    else
        run_collectives(test);
    wait_for_device();
    ls_error error = {""};
    expect(test->collectives->check(test->collectives, &error), "%s", error.message);
    check_reductions(test, round);
    check_messages(test, round);
}

/* Tests several sizes, because MPI and NCCL choose their algorithm by size. Each size runs eagerly
 * before it is captured in a graph, because NCCL connects on first use, which a capture forbids. */
void ls_selftest_collectives(ls_group *group, ls_collectives *collectives) {
    static const int counts[] = {1, 37, 5003, (1 << 19) + 3};
    size_t sums_bytes = (counts[LS_COUNT(counts) - 1] + 1) * sizeof(float);
    ls_error error;
    float *sums = ls_allocate_for_all_reduce(device, collectives, sums_bytes, &error);
    if (!sums)
        ls_group_end_job(group, &error);
    for (int i = 0; i < LS_COUNT(counts); i++) {
        begin_case("collectives of %d numbers", counts[i]);
        test_buffers test = make_test_buffers(ls_group_self(group), collectives, sums, counts[i]);
        run_round(&test, /* round */ 0, /* graph */ NULL);
        if (begin_recording()) {
            run_collectives(&test);
            ls_graph *graph = end_recording();
            bool all_ranks_have_graph = ls_group_min(group, graph != NULL);
            for (int round = 1; all_ranks_have_graph && round <= GRAPH_ROUNDS; round++)
                run_round(&test, round, graph);
            RUN(destroy_graph, graph);
        }
        end_case();
    }
    ls_release_for_all_reduce(device, collectives, sums, sums_bytes);
}
