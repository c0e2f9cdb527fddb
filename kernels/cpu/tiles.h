/* How attention is cut into tasks.
 *
 * A task is a tile of queries that share a KV head (some tokens times the group's heads) against a
 * range of keys, so a page is read once for its whole group. A tile that would keep one thread too
 * long is cut by keys into several tasks, and the thread that ends the last of them merges their
 * results.
 *
 * The tokens of a tile are a prefill chunk's, or the members of a set (ls_prefix_group). Those meet
 * the shared keys together, as a chunk does, and then each its own. */
#ifndef LOCKSTEP_KERNELS_CPU_TILES_H
#define LOCKSTEP_KERNELS_CPU_TILES_H

#include <stdatomic.h>

#include "kernels/cpu/cpu.h"

typedef struct {
    const ls_row_span *span; /* of the first token */
    int first_token, tokens; /* of the span; in a set each token has the next span */
    int shared_keys;         /* among the member's keys, as all keys here are; 0 outside a set */
    int kv_head, first_head, heads;
    int part, parts;       /* of the tile; they follow one another */
    atomic_int parts_done; /* counted in the first part */
    float *part_results;   /* [query] softmax, then [query][value_width] */
} task;

_Static_assert(sizeof(task) <= TASK_BYTES, "the workspace holds the tasks");

typedef struct {
    const ls_attention *op;
    const ls_batch *batch;
    task *tasks;
    int count;
} attention_job;

typedef struct {
    int first, end;
} key_range;

/* Some of a task's queries against some keys of one sequence. */
typedef struct {
    const int32_t *pages; /* from that of the first key on */
    int page_count, kv_head;
    key_range keys; /* they start a page */
    int first_query, end_query;
} pass;

/* The tasks lie in the device's workspace. */
attention_job ls_cpu_plan_attention(ls_device *device, const ls_batch *batch,
                                    const ls_attention *op);

key_range ls_cpu_visible_keys(const attention_job *job, const task *work, int token);

static inline int count_passes(const task *work) {
    return 1 + (work->shared_keys ? work->tokens : 0);
}

/* Pass 0 has the keys that all tokens meet, and the others each one token's own. A part takes a
 * slice of each. They take turns, so that short ones do not all fall to the same part. */
pass ls_cpu_pass_of(const attention_job *job, const task *work, int index);

#endif
