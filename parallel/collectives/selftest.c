/* Tests each collective on the device. A round is one run of them all. Every input is a function of
 * round, rank and index, so each rank can compute every expected result. Each output has a guard
 * element at its end, which must stay unchanged.
 *
 * From the harness: `poisoned` allocates device memory filled with the byte POISON, `overwrite`
 * uploads to it, and `downloaded` returns a host copy. The harness frees all arrays at the end of a
 * case. */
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
} operands;

static uint64_t input_bits(int round, int rank, int index) {
    return ls_random((uint64_t)round << 32 | (uint64_t)rank, (uint64_t)index);
}

/* Maps random bits to a small integer, so that sums are exact in any order. Most are negative, so
 * that a maximum that starts from zero shows. */
static float input_float(uint64_t bits) {
    return (float)(bits % 2048) - 1536;
}

/* The size of a rank's messages in the exchange, which differs by rank so that a mix-up shows. */
static size_t sent_bytes(const operands *op, int rank) {
    return (size_t)op->count + rank;
}

/* Fills a message. Its contents depend on both sender and receiver, so a misrouted one shows. For
 * the all-gather, `to` is the number of ranks. */
static void fill_bytes(uint8_t *bytes, size_t count, int round, int from, int to) {
    for (size_t i = 0; i < count; i++)
        bytes[i] = (uint8_t)input_bits(round, from, (int)i + to);
}

/* Allocates the buffers for collectives of `count` elements, except `sums`, the buffer of the float
 * sum, which the caller provides. */
static operands make_operands(const ls_rank_info *self, ls_collectives *collectives, float *sums,
                              int count) {
    operands op = {
        .collectives = collectives,
        .rank = self->rank,
        .ranks = self->ranks,
        .count = count,
        .sums = sums,
        .maxima = poisoned(count + 1, sizeof(float)),
        .integer_sums = poisoned(count + 1, sizeof(uint64_t)),
        .gather_input = poisoned(count, 1),
        .gathered = poisoned((size_t)self->ranks * count + 1, 1),
        .transfers = host_array(self->ranks, sizeof(ls_sendrecv)),
    };
    for (int peer = 0; peer < op.ranks; peer++) {
        size_t sent = sent_bytes(&op, op.rank), received = sent_bytes(&op, peer);
        op.transfers[peer] = (ls_sendrecv){.rank = peer,
                                           .send = poisoned(sent, 1),
                                           .send_bytes = sent,
                                           .receive = poisoned(received + 1, 1),
                                           .receive_bytes = received};
    }
    return op;
}

/* Uploads this rank's inputs for a round, with the reductions' guard elements. */
static void upload_inputs(const operands *op, int round) {
    float *floats = host_array(op->count + 1, sizeof *floats);
    uint64_t *words = host_array(op->count + 1, sizeof *words);
    for (int i = 0; i <= op->count; i++) {
        words[i] = input_bits(round, op->rank, i);
        floats[i] = input_float(words[i]);
    }
    overwrite(op->sums, floats, op->count + 1, sizeof *floats);
    overwrite(op->maxima, floats, op->count + 1, sizeof *floats);
    overwrite(op->integer_sums, words, op->count + 1, sizeof *words);

    size_t sent = sent_bytes(op, op->rank);
    uint8_t *bytes = host_array(sent, 1);
    fill_bytes(bytes, op->count, round, op->rank, op->ranks);
    overwrite(op->gather_input, bytes, op->count, 1);
    for (int peer = 0; peer < op->ranks; peer++) {
        fill_bytes(bytes, sent, round, op->rank, peer);
        overwrite((void *)op->transfers[peer].send, bytes, sent, 1);
    }
}

static void run_collectives(const operands *op) {
    ls_collectives *collectives = op->collectives;
    collectives->all_reduce(collectives, op->sums, op->count, LS_SUM_FLOAT);
    collectives->all_reduce(collectives, op->maxima, op->count, LS_MAX_FLOAT);
    collectives->all_reduce(collectives, op->integer_sums, op->count, LS_SUM_UINT64);
    collectives->all_gather(collectives, op->gather_input, op->gathered, op->count);
    collectives->exchange(collectives, op->transfers, op->ranks);
}

static void check_reductions(const operands *op, int round) {
    const float *sums = downloaded(op->sums, op->count + 1, sizeof *sums);
    const float *maxima = downloaded(op->maxima, op->count + 1, sizeof *maxima);
    const uint64_t *integer_sums =
        downloaded(op->integer_sums, op->count + 1, sizeof *integer_sums);
    for (int i = 0; i <= op->count; i++) {
        float sum = 0, maximum = -INFINITY;
        uint64_t total = 0;
        for (int rank = 0; rank < op->ranks; rank++) {
            /* The guard element keeps this rank's own input. */
            if (i == op->count && rank != op->rank)
                continue;
            uint64_t bits = input_bits(round, rank, i);
            sum += input_float(bits);
            maximum = LS_MAX(maximum, input_float(bits));
            total += bits;
        }
        expect_near("sum", round, i, sums[i], sum, 0);
        expect_near("maximum", round, i, maxima[i], maximum, 0);
        expect(integer_sums[i] == total, "total[%d][%d] is wrong", round, i);
    }
}

/* Checks the bytes that the all-gather and the exchange have delivered, and their guards. */
static void check_messages(const operands *op, int round) {
    size_t all_bytes = (size_t)op->ranks * op->count;
    const uint8_t *all = downloaded(op->gathered, all_bytes + 1, 1);
    expect(all[all_bytes] == POISON, "the all-gather went past its end");
    uint8_t *expected = host_array(sent_bytes(op, op->ranks), 1);
    for (int peer = 0; peer < op->ranks; peer++) {
        fill_bytes(expected, op->count, round, peer, op->ranks);
        expect(memcmp(all + (size_t)peer * op->count, expected, op->count) == 0,
               "the bytes gathered from rank %d are wrong", peer);
        size_t bytes = sent_bytes(op, peer);
        const uint8_t *received = downloaded(op->transfers[peer].receive, bytes + 1, 1);
        fill_bytes(expected, bytes, round, peer, op->rank);
        expect(memcmp(received, expected, bytes) == 0 && received[bytes] == POISON,
               "the bytes received from rank %d are wrong", peer);
    }
}

/* Runs and checks all the collectives once, by replaying `graph`, or eagerly if that is NULL. */
static void run_round(const operands *op, int round, ls_graph *graph) {
    upload_inputs(op, round);
    if (graph)
        RUN(replay, graph);
    else
        run_collectives(op);
    wait_for_device();
    ls_error error = {""};
    expect(op->collectives->check(op->collectives, &error), "%s", error.message);
    check_reductions(op, round);
    check_messages(op, round);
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
        operands op = make_operands(ls_group_self(group), collectives, sums, counts[i]);
        run_round(&op, 0, NULL);
        if (begin_recording()) {
            run_collectives(&op);
            ls_graph *graph = end_recording();
            bool all_have_it = ls_group_min(group, graph != NULL);
            for (int round = 1; all_have_it && round <= GRAPH_ROUNDS; round++)
                run_round(&op, round, graph);
            RUN(destroy_graph, graph);
        }
        end_case();
    }
    ls_release_for_all_reduce(device, collectives, sums, sums_bytes);
}
