/* The layout and the size limits of a step: the flat block that describes one forward pass. A row
 * is one token to compute, a span is one sequence's rows, and a slot is a running sequence's place
 * in the batch. A sample is a new token or a prompt logprob. Each sequence has `tables.count` page
 * tables, of `table_width` entries each. */
#include "engine/schedule/step.h"

#include "base/arena.h"
#include "base/host.h"

/* With offload and a full cache, a step can allocate this many recurrent states and snapshots. */
enum { STATES_OFFLOADED_AHEAD = 4 };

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
    LS_ARENA_ALLOC(&arena, step.drafter_spans, shape->spans);
    LS_ARENA_ALLOC(&arena, step.skipped_tokens, shape->skipped_tokens);
    step.bytes = arena.used_bytes;
    return step;
}

ls_batch ls_batch_of_shape(const ls_step_shape *shape) {
    return (ls_batch){.row_count = shape->rows,
                      .span_count = shape->spans,
                      .decode_spans = shape->decode_spans,
                      .draft_rows = shape->draft_rows,
                      .most_drafts = shape->most_drafts,
                      .stripe = {.cp_size = 1}};
}

int ls_bulk_page_write_budget(const ls_step_limits *limits) {
    return 4 * limits->table_width;
}

ls_step_shape ls_largest_step(const ls_step_limits *limits) {
    int table_count = limits->tables.count;
    /* In each table, a step allocates pages for its rows, rounded up once for each sequence.
     * Copy-on-write may replace one more page of each sequence. */
    int new_pages = limits->rows / LS_PAGE_TOKENS + limits->slots;
    ls_step_shape shape = {
        .rows = limits->rows,
        .spans = limits->slots,
        .samples = limits->samples,
        .page_writes =
            (new_pages + limits->slots + ls_bulk_page_write_budget(limits)) * table_count,
        .skipped_tokens = limits->most_skipped_tokens ? limits->rows + limits->slots : 0,
        .cleared_slots = limits->slots,
        /* Enough for one sequence: a bias and a count for each token. */
        .penalty_writes = 2 * limits->vocabulary,
        .copies = limits->slots * table_count,
        .swap_ins = new_pages * table_count,
        /* As many as the next step can allocate, for its rows and its swap-ins,
         * in equal shares for the context-parallel ranks. */
        .swap_outs = LS_ROUND_UP(2 * new_pages, limits->cp_size) * table_count};
    /* Any sequence may get a new recurrent state, by a copy, and take a snapshot. */
    int state_pages = limits->tables.state_pages * limits->cp_size;
    shape.page_writes += LS_STATE_TABLES * limits->slots * state_pages;
    shape.copies += limits->slots * state_pages;
    shape.swap_ins += state_pages;
    shape.swap_outs += STATES_OFFLOADED_AHEAD * state_pages;
    return shape;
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

static int next_power_of_two(int value) {
    int power = 1;
    while (power < value)
        power *= 2;
    return power;
}

int ls_padded_to_power_of_two(int count, int most) {
    return LS_MIN(next_power_of_two(count), most);
}

int ls_speculative_row_limit(const ls_step_limits *limits) {
    return LS_MIN(LS_MIN(limits->rows, limits->samples), LS_MAX_SPECULATIVE_ROWS);
}

/* With drafts, both the spans and the rows are padded to a power of two, which keeps the graphs
 * few. The fewest rows are 4, because they take a GPU no longer than one. */
void ls_pad_shape(const ls_step_limits *limits, ls_step_shape *shape) {
    int spans = ls_padded_batch(shape->spans, limits->slots), rows = spans;
    if (shape->draft_rows > 0) {
        int row_limit = ls_speculative_row_limit(limits);
        spans = ls_padded_to_power_of_two(shape->spans, LS_MIN(limits->slots, row_limit - 1));
        rows = ls_padded_to_power_of_two(LS_MAX(LS_MAX(shape->rows, spans + 1), 4),
                                         LS_MIN(spans * (1 + limits->drafts), row_limit));
    }
    shape->spans = shape->decode_spans = spans;
    shape->rows = shape->samples = rows;
    shape->draft_rows = rows - spans;
    /* Padding spans own no rows, so the other spans' drafts may outnumber `draft_rows`. */
    int fewest_spans = next_power_of_two(spans) / 2 + 1;
    shape->most_drafts = rows > spans ? LS_MIN(rows - fewest_spans, limits->drafts) : 0;
}

static bool is_listed(const ls_step_shape *shapes, int count, const ls_step_shape *shape) {
    for (int i = count - 1; i >= 0; i--)
        if (shapes[i].spans == shape->spans && shapes[i].rows == shape->rows)
            return true;
    return false;
}

ls_step_shape *ls_padded_shapes(const ls_step_limits *limits, int *count) {
    ls_step_shape *shapes = NULL;
    *count = 0;
    for (int spans = 1; spans <= limits->slots; spans++) {
        int most_rows = LS_MIN(spans * (1 + limits->drafts), ls_speculative_row_limit(limits));
        for (int rows = spans; rows <= LS_MAX(most_rows, spans); rows++) {
            ls_step_shape shape = {.rows = rows, .spans = spans, .draft_rows = rows - spans};
            ls_pad_shape(limits, &shape);
            if (is_listed(shapes, *count, &shape))
                continue;
            shapes = ls_resize(shapes, *count + 1, sizeof *shapes);
            shapes[(*count)++] = shape;
        }
    }
    return shapes;
}

void ls_pad_step(const ls_step *step, const ls_step_shape *shape, int first_span, int first_row,
                 int first_sample) {
    bool has_drafts = shape->draft_rows > 0; /* then a padding span owns no rows */
    for (int span = first_span; span < shape->spans; span++)
        step->spans[span] = (ls_row_span){.slot = LS_PADDING,
                                          .first_row = has_drafts ? first_row : span,
                                          .rows = has_drafts ? 0 : 1};
    for (int row = first_row; row < shape->rows; row++)
        step->rows[row] = (ls_row){.slot = LS_PADDING};
    for (int sample = first_sample; sample < shape->samples; sample++) {
        step->samples[sample] = (ls_sampling_params){.slot = LS_PADDING, .top_p = 1 /* off */};
        step->sample_rows[sample] = sample;
    }
}
