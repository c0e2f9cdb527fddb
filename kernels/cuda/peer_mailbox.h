/* The memory through which the GPUs of one node send each other small messages. Each rank has a
 * mailbox on its GPU, which all the others have mapped. peer_protocol.cuh explains its use. */
#ifndef LOCKSTEP_KERNELS_CUDA_PEER_MAILBOX_H
#define LOCKSTEP_KERNELS_CUDA_PEER_MAILBOX_H

#include <stdint.h>

/* A word is 32 bits of a message. */
enum {
    LS_MAX_PEERS = 8, /* ranks, including this one */
    LS_ONE_SHOT_WORDS = 1 << 16,
    LS_TWO_SHOT_WORDS = 1 << 19,
    LS_EXCHANGE_WORDS = 1 << 16, /* each way, between two ranks */
    LS_ADDER_WORDS = 32,         /* consecutive words that one rank adds up in a two-shot sum */
    /* Larger sums and messages go through NCCL. */
    LS_MAX_PEER_SUM_BYTES = LS_TWO_SHOT_WORDS * sizeof(uint32_t),
    LS_MAX_PEER_MESSAGE_BYTES = LS_EXCHANGE_WORDS * sizeof(uint32_t),
};

/* A word in the low half, and in the high half the number of the use that it belongs to. */
typedef uint64_t ls_cell;

/* It starts as zeros, and is never cleared. Each pattern of traffic has columns and counts of its
 * own, so that every use of a column writes the same cells. */
typedef struct {
    ls_cell one_shot[2][LS_MAX_PEERS][LS_ONE_SHOT_WORDS];  /* [use % 2][sender][column] */
    ls_cell exchanged[2][LS_MAX_PEERS][LS_EXCHANGE_WORDS]; /* likewise */
    /* A two-shot sum needs one buffer for each shot, since each shot waits for the other. */
    ls_cell terms[LS_TWO_SHOT_WORDS + LS_MAX_PEERS * LS_ADDER_WORDS], sums[LS_TWO_SHOT_WORDS];
    /* How often each column has been used. Only the mailbox's own rank touches these. */
    uint32_t one_shot_uses[LS_ONE_SHOT_WORDS], two_shot_uses[LS_TWO_SHOT_WORDS];
    uint32_t exchange_uses[LS_MAX_PEERS][LS_EXCHANGE_WORDS];
    /* 0, until a rank gives up waiting for a sender: then 1 + rank * LS_MAX_PEERS + sender. */
    uint64_t alarm;
} ls_mailbox;

/* What a kernel knows of its peers. */
typedef struct {
    ls_mailbox *mailboxes[LS_MAX_PEERS]; /* [rank] */
    ls_mailbox *own;                     /* NULL if the device has no peers */
    int rank, ranks;
    const uint64_t *host_clock_ns; /* in pinned host memory, where the host advances it */
    uint64_t patience_ns;          /* the longest that a kernel waits for a word, by that clock */
} ls_peers;

#endif
