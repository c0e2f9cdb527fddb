/* Runs steps of `gated_delta` on the device as one rank would, and checks their outputs. States are
 * opaque, so a state is checked by continuing from it. Slots change from step to step, pages are
 * shuffled, and all memory starts as POISON. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_GATED_DELTA_STEPS_H
#define LOCKSTEP_KERNELS_SELFTEST_GATED_DELTA_STEPS_H

#include "kernels/selftest/gated_delta_reference.h"

enum { MAX_DELTA_SPANS = 5 }; /* of each kind, in a step */

typedef struct {
    int first_head, heads; /* the rank's value heads */
    int drafts;            /* see ls_state_shape */
    int block_bytes;
    int sequences, rows; /* the most in the whole case, and the most in a step */
    bool deterministic;
    /* Whether all steps are padded to one shape, and replay one graph if the device has graphs. */
    bool uses_graph;
} delta_rank_settings;

typedef struct {
    const delta_layer *layer;
    delta_rank_settings settings;
    ls_gated_delta op;
    ls_batch batch;
    ls_graph *graph;
    const int32_t *pages; /* [sequence][table_width] */
    int sequence_count;
} delta_rank;

typedef struct {
    const delta_text *text;
    int position; /* the tokens of the text that it has taken */
    const int32_t *pages;
    bool may_be_rounded; /* a prefill may have used bf16 */
} delta_sequence;

/* A sequence's next `rows` tokens. The last `wrong_rows` of them are not those of its text. */
typedef struct {
    delta_sequence *sequence;
    int rows, wrong_rows;
    bool has_nan; /* in the first wrong row's `nan_part`, for every head */
    delta_part nan_part;
    delta_sequence *snapshot; /* if set, it becomes a new sequence at `snapshot_position` */
    int snapshot_position;
} delta_span;

/* Each list ends at its first entry without a sequence. */
typedef struct {
    delta_span decodes[MAX_DELTA_SPANS], prefills[MAX_DELTA_SPANS];
} delta_step;

delta_rank begin_delta_rank(const delta_layer *layer, delta_rank_settings settings);
/* Checks that nothing in the pool has been written but this layer's states. */
void end_delta_rank(const delta_rank *rank);

delta_sequence new_delta_sequence(delta_rank *rank, const delta_text *text);
/* Returns a new sequence that has a copy of the pages of `source`. */
delta_sequence fork_delta_sequence(delta_rank *rank, const delta_sequence *source);

/* Runs a step, checks its outputs, and advances its sequences by the rows that were not wrong. */
void run_delta_step(delta_rank *rank, const delta_step *step);

#endif
