#include "engine/draft/batches.h"

#include <string.h>

#include "base/arena.h"

enum { NO_STATE = -1, NO_SPAN = -1 };

ls_draft_batch ls_draft_batch_at(void *base, const ls_step_shape *shape) {
    ls_arena arena = {.base = base};
    ls_draft_batch batch = {.shape = *shape};
    LS_ARENA_ALLOC(&arena, batch.rows, shape->rows);
    LS_ARENA_ALLOC(&arena, batch.spans, shape->spans);
    LS_ARENA_ALLOC(&arena, batch.samples, shape->samples);
    LS_ARENA_ALLOC(&arena, batch.sample_rows, shape->samples);
    LS_ARENA_ALLOC(&arena, batch.states_read, shape->rows);
    LS_ARENA_ALLOC(&arena, batch.states_written, shape->rows);
    batch.bytes = arena.used_bytes;
    return batch;
}

typedef struct {
    const ls_draft_inputs *inputs;
    ls_draft_batch batch;
    int rows, spans; /* written so far */
} batch_writer;

__attribute__((nonnull(3))) static batch_writer begin_batch(const ls_draft_inputs *inputs,
                                                            ls_step_shape shape, void *base) {
    return (batch_writer){.inputs = inputs, .batch = ls_draft_batch_at(base, &shape)};
}

/* Starts a span of the sequence that has `target_span`, without rows yet. */
static void add_span(batch_writer *out, ls_row_span target_span, int position) {
    out->batch.spans[out->spans++] =
        (ls_row_span){.slot = target_span.slot, .first_row = out->rows, .position = position};
}

/* Adds a row to the latest span, and returns the row's index. */
static int add_row(batch_writer *out, ls_row_span target_span, int32_t token) {
    ls_row_span *span = &out->batch.spans[out->spans - 1];
    int frequency_set = out->inputs->step.rows[target_span.first_row].frequency_set;
    out->batch.rows[out->rows] =
        (ls_row){.token = token,
                 .slot = span->slot,
                 .position = span->position + span->rows++,
                 .frequency_set = out->inputs->has_long_rope ? frequency_set : 0};
    out->batch.states_read[out->rows] = out->batch.states_written[out->rows] = NO_STATE;
    return out->rows++;
}

/* Pads the rest of the batch. If it has samples, each of its spans has one. */
static ls_draft_batch end_batch(const batch_writer *out) {
    ls_draft_batch batch = out->batch;
    ls_step arrays = {.rows = batch.rows,
                      .spans = batch.spans,
                      .samples = batch.samples,
                      .sample_rows = batch.sample_rows};
    ls_pad_step(&arrays, &batch.shape, out->spans, out->rows, /* first_sample */ out->spans);
    for (int row = out->rows; row < batch.shape.rows; row++)
        batch.states_read[row] = batch.states_written[row] = NO_STATE;
    return batch;
}

ls_draft_batch ls_write_padding_batch(const ls_step_shape *shape, void *base) {
    batch_writer out = begin_batch(/* inputs */ NULL, *shape, base);
    return end_batch(&out);
}

/* Returns where a draft head keeps a slot's hidden state of this position. */
static int32_t state_index(const ls_draft_inputs *inputs, int slot, int position) {
    int states = ls_states_per_slot(inputs->limits);
    return slot * states + position % states;
}

/* A draft head's input for a row is the token of the row after it. If that is a rejected draft, the
 * head's cache entry is wrong until the first draft of the next step overwrites it. */
static ls_draft_batch write_rows_with_next_tokens(const ls_draft_inputs *inputs, void *base) {
    ls_step_shape shape = *inputs->shape;
    shape.samples = 0;
    batch_writer out = begin_batch(inputs, shape, base);
    for (int index = 0; index < shape.spans; index++) {
        ls_row_span span = inputs->step.spans[index];
        if (span.slot == LS_PADDING)
            break;
        add_span(&out, span, span.position);
        for (int i = 0; i < span.rows; i++) {
            int row = add_row(&out, span,
                              i + 1 < span.rows ? inputs->step.rows[span.first_row + i + 1].token
                                                : inputs->step.drafter_spans[index].next_token);
            if (span.rows - i <= ls_states_per_slot(inputs->limits))
                out.batch.states_written[row] = state_index(inputs, span.slot, span.position + i);
        }
    }
    return end_batch(&out);
}

static ls_draft_batch write_prefill_chunks(const ls_draft_inputs *inputs, void *base) {
    const ls_step_shape *target = inputs->shape;
    ls_step_shape shape = {.rows = target->rows - target->decode_spans - target->draft_rows,
                           .spans = target->spans - target->decode_spans};
    batch_writer out = begin_batch(inputs, shape, base);
    for (int index = target->decode_spans; index < target->spans; index++) {
        ls_row_span span = inputs->step.spans[index];
        add_span(&out, span, span.position);
        for (int i = 0; i < span.rows; i++)
            add_row(&out, span, inputs->step.rows[span.first_row + i].token);
    }
    return end_batch(&out);
}

ls_draft_batch ls_write_following_batch(const ls_draft_inputs *inputs, void *base) {
    return inputs->is_draft_head ? write_rows_with_next_tokens(inputs, base)
                                 : write_prefill_chunks(inputs, base);
}

/* Returns whether the step's span `index` wants this draft from the model drafter. */
static bool wants_draft(const ls_draft_inputs *inputs, int index, int draft) {
    ls_row_span span = inputs->step.spans[index];
    return span.slot != LS_PADDING && draft < span.rows &&
           inputs->step.rows[span.first_row + draft].token == ls_device_token_code(draft);
}

/* Returns how many tokens the drafter must catch up on before it drafts for span `index`. */
static int skipped_count(const ls_draft_inputs *inputs, int index) {
    return wants_draft(inputs, index, 1) ? inputs->step.drafter_spans[index].skipped_count : 0;
}

/* Starts a span with the `count` tokens that the drafter has skipped before span `index`. */
static void add_skipped_tokens(batch_writer *out, int index, int count) {
    const ls_step *step = &out->inputs->step;
    ls_row_span span = step->spans[index];
    add_span(out, span, span.position - count);
    for (int i = 0; i < count; i++)
        add_row(out, span, step->skipped_tokens[step->drafter_spans[index].first_skipped + i]);
}

ls_draft_batch ls_write_catch_up_batch(const ls_draft_inputs *inputs, void *base) {
    ls_step_shape shape = {0};
    for (int index = 0; index < inputs->shape->decode_spans; index++)
        if (skipped_count(inputs, index) > 1) {
            shape.rows += skipped_count(inputs, index);
            shape.spans++;
        }
    batch_writer out = begin_batch(inputs, shape, base);
    for (int index = 0; index < inputs->shape->decode_spans; index++)
        if (skipped_count(inputs, index) > 1)
            add_skipped_tokens(&out, index, skipped_count(inputs, index));
    return end_batch(&out);
}

ls_step_shape ls_drafting_shape(int spans, int rows_per_span) {
    return (ls_step_shape){.rows = spans * rows_per_span,
                           .spans = spans,
                           .decode_spans = spans,
                           .draft_rows = spans * (rows_per_span - 1),
                           .most_drafts = rows_per_span - 1,
                           .samples = spans};
}

/* A smaller model samples its last draft, but does not cache it. If that draft is accepted, it is
 * the one skipped token, and becomes an extra row in the next step's first pass. */
static bool takes_skipped_token(const ls_draft_inputs *inputs, int index, int draft) {
    return draft == 1 && skipped_count(inputs, index) == 1;
}

static ls_step_shape shape_for_draft(const ls_draft_inputs *inputs, int draft) {
    int spans = 0, extra_rows = 0;
    for (int index = 0; index < inputs->shape->decode_spans; index++) {
        spans += wants_draft(inputs, index, draft);
        extra_rows += takes_skipped_token(inputs, index, draft);
    }
    if (inputs->pads_for_graph)
        spans = ls_padded_to_power_of_two(spans, ls_most_drafting_spans(inputs->limits));
    ls_step_shape shape = ls_drafting_shape(spans, extra_rows > 0 ? 2 : 1);
    if (!inputs->pads_for_graph) {
        shape.rows = spans + extra_rows;
        shape.draft_rows = extra_rows;
    }
    shape.filters = inputs->shape->filters;
    shape.passes = inputs->shape->passes;
    return shape;
}

/* A draft is sampled with the settings and the noise of the token that it must equal. */
static ls_sampling_params draft_sample(const ls_draft_inputs *inputs, ls_sampling_params sample,
                                       int draft) {
    sample.proposed_draft = (uint8_t)draft;
    sample.draft_index = 0;
    sample.penalised &= inputs->has_penalties;
    sample.logprob = sample.wants_top_logits = sample.masked = false;
    return sample;
}

/* Draft j follows the token in the span's row j - 1. A draft head takes that token one position
 * earlier, together with the hidden state of that position. */
ls_draft_batch ls_write_drafting_batch(const ls_draft_inputs *inputs, int draft, void *base) {
    batch_writer out = begin_batch(inputs, shape_for_draft(inputs, draft), base);
    for (int index = 0; index < inputs->shape->decode_spans; index++) {
        if (!wants_draft(inputs, index, draft))
            continue;
        ls_row_span span = inputs->step.spans[index];
        int target_row = span.first_row + draft - 1, sample = out.spans;
        int position = span.position + draft - 1 - inputs->is_draft_head;
        if (takes_skipped_token(inputs, index, draft))
            add_skipped_tokens(&out, index, 1);
        else
            add_span(&out, span, position);
        int row = add_row(&out, span, inputs->step.rows[target_row].token);
        out.batch.states_read[row] = state_index(inputs, span.slot, position);
        out.batch.states_written[row] = state_index(inputs, span.slot, position + 1);
        out.batch.samples[sample] = draft_sample(inputs, inputs->step.samples[target_row], draft);
        out.batch.sample_rows[sample] = row;
    }
    return end_batch(&out);
}

/* A draft head caches every row, and a smaller model every row of a prefill chunk. */
static bool fills_page(const ls_draft_inputs *inputs, int index, int page) {
    ls_row_span span = inputs->step.spans[index];
    if (inputs->shape->dummy_prefill)
        return false;
    return inputs->is_draft_head || (index >= inputs->shape->decode_spans &&
                                     (page + 1) * LS_PAGE_TOKENS <= span.position + span.rows);
}

int ls_list_pages_to_blank(const ls_draft_inputs *inputs, int32_t blank_page, int *span_of_slot,
                           ls_page_move *moves) {
    const ls_step_limits *limits = inputs->limits;
    for (int slot = 0; slot < limits->slots; slot++)
        span_of_slot[slot] = NO_SPAN;
    for (int index = 0; index < inputs->shape->spans; index++)
        if (inputs->step.spans[index].slot != LS_PADDING)
            span_of_slot[inputs->step.spans[index].slot] = index;
    int count = 0;
    for (int i = 0; i < inputs->shape->page_writes; i++) {
        ls_word_write write = inputs->step.page_writes[i];
        if (write.index >= ls_kv_table_entries(limits))
            continue; /* a page of the target's recurrent state */
        int index = span_of_slot[write.index / limits->table_width % limits->slots];
        int page = (int)(write.index % limits->table_width);
        bool is_new =
            index != NO_SPAN && page * LS_PAGE_TOKENS >= inputs->step.spans[index].position;
        if (is_new && !fills_page(inputs, index, page))
            moves[count++] = (ls_page_move){blank_page, (int32_t)write.value};
    }
    return count;
}
