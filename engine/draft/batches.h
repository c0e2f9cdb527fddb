/* Derives the batches of a model drafter's passes from the step that the scheduler wrote for its
 * target. Every rank does this on its host, which knows every position; only tokens may be codes
 * for those that are on the device. */
#ifndef LOCKSTEP_ENGINE_DRAFT_BATCHES_H
#define LOCKSTEP_ENGINE_DRAFT_BATCHES_H

#include "engine/schedule/step.h"

/* One pass's inputs, as a flat block. A batch with no rows is not run. */
typedef struct {
    ls_step_shape shape; /* only the counts of rows, spans and samples, and the filters */
    ls_row *rows;
    ls_row_span *spans;
    ls_sampling_params *samples;
    int32_t *sample_rows;
    int32_t *states_read, *states_written; /* [row]; see ls_kept_states */
    size_t bytes;
} ls_draft_batch;

/* Returns pointers to the arrays of a batch that starts at `base`, which may be NULL. */
ls_draft_batch ls_draft_batch_at(void *base, const ls_step_shape *shape);

/* The target's step, and what else the batches depend on. */
typedef struct {
    ls_step step;
    const ls_step_shape *shape;
    const ls_step_limits *limits;
    bool is_draft_head;
    bool has_long_rope;  /* the drafter has LongRoPE's second set of frequencies */
    bool has_penalties;  /* its logits line up with the target's penalty state */
    bool pads_for_graph; /* drafting batches are padded to a power of two, or to the most spans */
} ls_draft_inputs;

/* Returns the most spans that can have drafts in one step. */
static inline int ls_most_drafting_spans(const ls_step_limits *limits) {
    return LS_MIN(limits->slots, ls_speculative_row_limit(limits) / 2);
}

/* Returns how many hidden states a draft head keeps for a slot: those of its latest positions, of
 * which the last accepted one is the next to be read. */
static inline int ls_states_per_slot(const ls_step_limits *limits) {
    return 1 + limits->drafts;
}

/* Each of the following writes a batch at `base`. */

/* The pass that follows the target's. For a draft head it has all of the target's rows, each with
 * the next token. For a smaller model it has the prefill chunks. */
ls_draft_batch ls_write_following_batch(const ls_draft_inputs *inputs, void *base);
/* The pass in which a smaller model catches up on the tokens that it has skipped. A single one is
 * left to the first draft's pass. */
ls_draft_batch ls_write_catch_up_batch(const ls_draft_inputs *inputs, void *base);
/* The pass that proposes draft number `draft`, from 1, of each span that has one. */
ls_draft_batch ls_write_drafting_batch(const ls_draft_inputs *inputs, int draft, void *base);

/* Returns the shape of a drafting batch whose spans have `rows_per_span` rows at most: 1 or 2. */
ls_step_shape ls_drafting_shape(int spans, int rows_per_span);
/* A decode batch of nothing but padding, for warming up. */
ls_draft_batch ls_write_padding_batch(const ls_step_shape *shape, void *base);

/* Appends to `moves` a copy of `blank_page` onto each page that the step newly gives to a sequence
 * and that the drafter will not fill, and returns their number. So no sequence's drafts depend on
 * what another has left in a page. `span_of_slot` is scratch, [slots]. */
int ls_list_pages_to_blank(const ls_draft_inputs *inputs, int32_t blank_page, int *span_of_slot,
                           ls_page_move *moves);

#endif
