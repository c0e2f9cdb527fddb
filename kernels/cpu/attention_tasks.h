/* How attention is divided into tasks for the threads.
 *
 * A tile is a set of queries that share a KV head: some tokens times the query heads of a GQA
 * group. Each page is thus read once for the whole group. A tile is normally one task. A tile that
 * would take one thread too long is split by keys into several tasks (split-KV), and the thread
 * that finishes the last split merges their results.
 *
 * A tile's tokens come from one span (a sequence's new tokens in this step), or from a prefix group
 * (decoding sequences that share a cached prefix). The tokens of a prefix group first attend to the
 * shared keys together, and then those of each span attend to its own keys (cascade attention).
 *
 * On a deterministic device, a query's arithmetic depends on its position alone. The keys are cut
 * into partitions at fixed positions. Each partition has a softmax of its own, and their results
 * are merged in order, whether one task takes them all or each is a split.
 *
 * Keys are always numbered among those that this context-parallel rank stores (see ls_stripe). */
#ifndef LOCKSTEP_KERNELS_CPU_ATTENTION_TASKS_H
#define LOCKSTEP_KERNELS_CPU_ATTENTION_TASKS_H

#include <stdatomic.h>

#include "kernels/cpu/cpu.h"

typedef struct {
    int first, end;
} key_range;

/* On a deterministic device, the online softmax takes this many keys at a time, in decode as in
 * prefill. Partitions and shared prefixes end at multiples of it. */
enum { DETERMINISTIC_BLOCK_KEYS = 64 };

/* Returns the end of the partition that holds `key`. Partitions have 512 keys at first. From 8,192
 * keys on there are eight to each doubling, so that the workspace holds a long context's splits. */
static inline int partition_end(int key) {
    int keys = 512;
    while (key / keys >= 16)
        keys *= 2;
    return LS_ROUND_UP(key + 1, keys);
}

/* One split of a tile. */
typedef struct {
    const ls_row_span *span; /* of the first token */
    int spans;               /* that the tokens belong to: more than 1 only in a prefix group */
    int first_token, tokens; /* consecutive rows; `first_token` counts from the span's first */
    int shared_keys;         /* the length of the shared prefix; 0 outside a prefix group */
    int kv_head, first_head, heads;
    int split, splits;      /* a tile's splits are consecutive tasks */
    key_range partition;    /* of a split on a deterministic device */
    atomic_int splits_done; /* used only in the tile's first split */
    float
        *split_results; /* the softmax state as [query][2], then the sums as [query][value_width] */
} attention_task;

_Static_assert(sizeof(attention_task) <= TASK_BYTES,
               "the workspace reserves TASK_BYTES for each task");

typedef struct {
    const ls_attention *op;
    const ls_batch *batch;
    attention_task *tasks;
    int task_count;
    bool deterministic;
} attention_job;

/* A pass: a range of a task's queries attending to a range of one sequence's keys. */
typedef struct {
    const int32_t *pages; /* the page table, from the entry of the first key on */
    int page_count, kv_head;
    key_range keys; /* `first` is at the start of a page */
    int first_query, end_query;
} attention_pass;

/* Divides the operation into tasks, which are stored in the device's workspace. */
attention_job ls_cpu_plan_attention(ls_device *device, const ls_batch *batch,
                                    const ls_attention *op);

/* Returns the keys that the tile's token number `token` may see, given causality and the window. */
key_range ls_cpu_visible_keys(const attention_job *job, const attention_task *task, int token);

/* Returns how many key ranges a task attends to in turn: the one that its tokens share, and in a
 * prefix group one more for each span's own keys. */
static inline int count_passes(const attention_task *task) {
    return 1 + (task->shared_keys ? task->spans : 0);
}

/* Returns a task's pass number `index`. Pass 0 has all the tile's queries and the keys that they
 * have in common. In a prefix group, pass i + 1 then has span i and its own keys. A split takes
 * one slice of each pass's pages. The slices rotate among the splits, so that the short passes do
 * not all go to the same split. On a deterministic device the slice is the split's partition. */
attention_pass ls_cpu_attention_pass(const attention_job *job, const attention_task *task,
                                     int index);

#endif
