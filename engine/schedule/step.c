/* The layout and the size limits of a step: the flat block that describes one forward pass. A row
 * is one token to compute, a span is one sequence's rows, and a slot is a running sequence's place
 * in the batch. A sample is a new token or a prompt logprob. Each sequence has `tables.count` page
 * tables, of `table_width` entries each. */
#include "engine/schedule/step.h"

#include "base/arena.h"

ls_step ls_step_at(void *base, const ls_step_shape *shape) {
    ls_arena arena = {.base = base};
    ls_step step;
    LS_ARENA_ALLOC(&arena, step.rows, shape->rows);
    LS_ARENA_ALLOC(&arena, step.spans, shape->spans);
    LS_ARENA_ALLOC(&arena, step.samples, shape->samples);
    LS_ARENA_ALLOC(&arena, step.sample_rows, shape->samples);
    LS_ARENA_ALLOC(&arena, step.page_writes, shape->page_writes);
    LS_ARENA_ALLOC(&arena, step.cleared_slots, shape->cleared_slots);
    LS_ARENA_ALLOC(&arena, step.penalty_writes, shape->penalty_writes);
    LS_ARENA_ALLOC(&arena, step.copies, shape->copies);
    LS_ARENA_ALLOC(&arena, step.swap_ins, shape->swap_ins);
    LS_ARENA_ALLOC(&arena, step.swap_outs, shape->swap_outs);
    step.bytes = arena.used_bytes;
    return step;
}

int ls_bulk_page_write_budget(const ls_step_limits *limits) {
    return 4 * limits->table_width;
}

ls_step_shape ls_largest_step(const ls_step_limits *limits) {
    int table_count = limits->tables.count;
    /* In each table, a step allocates pages for its rows, rounded up once for each sequence.
     * Copy-on-write may replace one more page of each sequence. */
    int new_pages = limits->rows / LS_PAGE_TOKENS + limits->slots;
    return (ls_step_shape){.rows = limits->rows,
                           .spans = limits->slots,
                           .samples = limits->samples,
                           .page_writes =
                               (new_pages + limits->slots + ls_bulk_page_write_budget(limits)) *
                               table_count,
                           .cleared_slots = limits->slots,
                           /* Enough for one sequence: a bias and a count for each token. */
                           .penalty_writes = 2 * limits->vocabulary,
                           .copies = limits->slots * table_count,
                           .swap_ins = new_pages * table_count,
                           /* As many as the next step can allocate, for its rows and its swap-ins,
                            * in equal shares for the context-parallel ranks. */
                           .swap_outs = LS_ROUND_UP(2 * new_pages, limits->cp_size) * table_count};
}

/* The sizes are 1, 2, 4, the multiples of 8 up to 32 and of 16 up to 128, and then four sizes for
 * each doubling. */
int ls_padded_batch(int sequences, int slots) {
    int multiple = 16;
    if (sequences <= 2)
        multiple = 1;
    else if (sequences <= 4)
        multiple = 4;
    else if (sequences <= 32)
        multiple = 8;
    while (8 * multiple < sequences)
        multiple *= 2;
    return LS_MIN(LS_ROUND_UP(sequences, multiple), slots);
}

void ls_pad_step(const ls_step *step, const ls_step_shape *shape, int first_row) {
    for (int row = first_row; row < shape->rows; row++) {
        step->rows[row] = (ls_row){.slot = LS_PADDING};
        step->spans[row] = (ls_row_span){.slot = LS_PADDING, .first_row = row, .rows = 1};
        step->samples[row] = (ls_sampling_params){.slot = LS_PADDING, .top_p = 1 /* off */};
        step->sample_rows[row] = row;
    }
}
