#include "kernels/selftest/gated_delta_steps.h"

#include "kernels/selftest/batch.h"

enum { PLANES = 3, SLOTS = 4 * MAX_DELTA_SPANS, SPARE_PAGES = 2 };

/* The relative error of the operands that lead to an output. In fp32, the errors of the decays add
 * up over hundreds of tokens. The chunked form rounds several factors of each term to bf16. */
#define RECURRENT_ERROR (64 * FP32_SLACK)
#define CHUNKED_ERROR (2 * SEVEN_SIGMA_FACTOR * BF16_ROUNDING)

/* Copies the rank's heads of the parts from `first` up to `end` out of one of the layer's rows. */
static void copy_shard(const delta_rank *rank, delta_part first, delta_part end, const float *from,
                       float *to) {
    for (delta_part part = first; part < end; part++) {
        int heads = part <= PART_K ? rank->op.key_heads : rank->op.value_heads;
        int count = heads * rank->layer->widths[part];
        memcpy(to, from + delta_column(rank->layer, part, rank->settings.first_head),
               count * sizeof *to);
        to += count;
    }
}

/* Places the layer's states among those of other layers, in a pool with some pages to spare. */
static ls_states poisoned_states(delta_shape shape, delta_rank_settings settings) {
    ls_states states = {.shape = {shape.key_width, shape.value_width, settings.drafts},
                        .pool = {.planes = PLANES, .block_bytes = settings.block_bytes},
                        .first_tile = random_between(1, 100)};
    int tiles = states.first_tile + settings.heads * ls_lay_out_state(states.shape).tiles;
    states.table_width = ls_state_pages(states.pool, tiles);
    states.pool.pages = settings.sequences * states.table_width + SPARE_PAGES;
    states.pool.data = poisoned_device_array(PLANES * states.pool.pages, settings.block_bytes);
    states.page_table = poisoned_device_array(SLOTS * states.table_width, sizeof(int32_t));
    states.snapshot_table = poisoned_device_array(SLOTS * states.table_width, sizeof(int32_t));
    return states;
}

delta_rank begin_delta_rank(const delta_layer *layer, delta_rank_settings settings) {
    delta_shape shape = layer->shape;
    int group_offset = settings.first_head % shape.group, heads = settings.heads;
    int key_heads = heads ? LS_CEIL_DIV(group_offset + heads, shape.group) : 0;
    int conv_columns = 2 * key_heads * shape.key_width + heads * shape.value_width;
    delta_rank rank = {
        .layer = layer,
        .settings = settings,
        .op = {.key_heads = key_heads,
               .value_heads = heads,
               .group = shape.group,
               .group_offset = group_offset,
               .qkvz_stride = conv_columns + heads * shape.value_width + LS_HEAD_TILE,
               .ba_stride = 2 * heads + 1,
               .a_log = uploaded(layer->a_log + settings.first_head, heads, sizeof(float)),
               .dt_bias = uploaded(layer->dt_bias + settings.first_head, heads, sizeof(float)),
               .query_scale = layer->query_scale,
               .norm = layer->norm,
               .states = poisoned_states(shape, settings),
               .output_stride = LS_ROUND_UP(heads * shape.value_width, LS_TILE)},
        .batch = {.rows = poisoned_device_array(settings.rows, sizeof(ls_row)),
                  .spans = poisoned_device_array(2 * MAX_DELTA_SPANS, sizeof(ls_row_span))}};
    ls_gated_delta *op = &rank.op;
    float *weights = host_array(LS_CONV_TAPS * conv_columns, sizeof *weights);
    for (int tap = 0; tap < LS_CONV_TAPS; tap++)
        copy_shard(&rank, PART_Q, PART_Z, layer->conv_weights + tap * layer->columns[PART_Z],
                   weights + tap * conv_columns);
    op->conv_weights = uploaded(weights, LS_CONV_TAPS * conv_columns, sizeof *weights);
    op->norm.gain = uploaded(layer->norm.gain, shape.value_width, sizeof(float));
    op->qkvz = poisoned_device_array(settings.rows * op->qkvz_stride, sizeof(float));
    op->ba = poisoned_device_array(settings.rows * op->ba_stride, sizeof(float));
    op->output = poisoned_device_array(settings.rows * op->output_stride, sizeof(ls_bf16));
    rank.pages = random_permutation(op->states.pool.pages);
    set_up_workspace(
        (ls_limits){.rows = settings.rows,
                    .spans = LS_MIN(settings.rows, MAX_DELTA_SPANS * (2 + settings.drafts)),
                    .state_heads = heads,
                    .deterministic = settings.deterministic});
    return rank;
}

void end_delta_rank(const delta_rank *rank) {
    ls_states states = rank->op.states;
    size_t blocks = (size_t)PLANES * states.pool.pages;
    states.pool.data = downloaded(states.pool.data, blocks, states.pool.block_bytes);
    for (int sequence = 0; sequence < rank->sequence_count; sequence++)
        for (int head = 0; head < rank->op.value_heads; head++)
            for (int tile = 0; tile < ls_lay_out_state(states.shape).tiles; tile++)
                memset(ls_state_tile_at(&states, rank->pages + sequence * states.table_width, head,
                                        tile),
                       POISON, LS_STATE_TILE * sizeof(float));
    expect(is_poison(states.pool.data, blocks, states.pool.block_bytes),
           "the pool was written outside the layer's states");
    if (rank->graph)
        RUN(destroy_graph, rank->graph);
}

delta_sequence new_delta_sequence(delta_rank *rank, const delta_text *text) {
    return (delta_sequence){
        .text = text, .pages = rank->pages + rank->sequence_count++ * rank->op.states.table_width};
}

delta_sequence fork_delta_sequence(delta_rank *rank, const delta_sequence *source) {
    delta_sequence fork = *source;
    fork.pages = new_delta_sequence(rank, source->text).pages;
    int count = rank->op.states.table_width;
    ls_page_move *moves = host_array(count, sizeof *moves);
    for (int i = 0; i < count; i++)
        moves[i] = (ls_page_move){.from = source->pages[i], .to = fork.pages[i]};
    RUN(copy_pages, rank->op.states.pool, uploaded(moves, count, sizeof *moves), count);
    return fork;
}

static host_batch batch_of(const delta_rank *rank, const delta_step *step) {
    batch_shape shape = {0};
    for (int i = 0; i < MAX_DELTA_SPANS; i++) {
        const delta_span *decode = &step->decodes[i], *prefill = &step->prefills[i];
        if (decode->sequence) {
            shape.contexts[i] = decode->sequence->position + 1;
            shape.drafts[i] = decode->rows - 1;
        } else if (rank->settings.uses_graph) {
            shape.contexts[i] = LS_PADDING;
        }
        if (prefill->sequence) {
            shape.chunks[i].position = prefill->sequence->position;
            shape.chunks[i].rows = prefill->rows;
        }
    }
    if (rank->settings.uses_graph) {
        shape.draft_rows = rank->settings.rows - MAX_DELTA_SPANS;
        shape.most_drafts = rank->settings.drafts;
    }
    return make_batch(&shape);
}

/* Returns what the step asks of the batch's span `index`. It has no sequence if it is padding. */
static const delta_span *span_of(const delta_step *step, const host_batch *batch, int index) {
    return index < batch->decode_spans ? &step->decodes[index]
                                       : &step->prefills[index - batch->decode_spans];
}

/* Returns a span's rows of inputs for the whole layer. */
static float *inputs_of(const delta_layer *layer, const delta_span *span) {
    size_t width = layer->columns[DELTA_PARTS];
    int right_rows = span->rows - span->wrong_rows;
    float *inputs = random_delta_inputs(layer, span->rows);
    memcpy(inputs, span->sequence->text->inputs + span->sequence->position * width,
           right_rows * width * sizeof *inputs);
    for (int head = 0; head < layer->value_heads && span->has_nan; head++)
        inputs[right_rows * width + delta_column(layer, span->nan_part, head)] = NAN;
    return inputs;
}

/* Uploads the rows' inputs, with NaN in padding rows, and poisons the output. */
static void upload_rows(const delta_rank *rank, const delta_step *step, const host_batch *batch) {
    const ls_gated_delta *op = &rank->op;
    size_t rows = batch->row_count;
    float *qkvz = host_poison(rows * op->qkvz_stride, sizeof *qkvz);
    float *ba = host_poison(rows * op->ba_stride, sizeof *ba);
    for (int index = 0; index < batch->span_count; index++) {
        const delta_span *span = span_of(step, batch, index);
        if (!span->sequence)
            continue;
        const float *inputs = inputs_of(rank->layer, span);
        for (int i = 0; i < span->rows; i++, inputs += rank->layer->columns[DELTA_PARTS]) {
            size_t row = batch->spans[index].first_row + i;
            copy_shard(rank, PART_Q, PART_B, inputs, qkvz + row * op->qkvz_stride);
            copy_shard(rank, PART_B, DELTA_PARTS, inputs, ba + row * op->ba_stride);
        }
    }
    copy_to_device((void *)op->qkvz, qkvz, rows * op->qkvz_stride, sizeof *qkvz);
    copy_to_device((void *)op->ba, ba, rows * op->ba_stride, sizeof *ba);
    copy_to_device(op->output, host_poison(rows * op->output_stride, sizeof(ls_bf16)),
                   rows * op->output_stride, sizeof(ls_bf16));
}

/* Gives the snapshots their pages, and uploads the batch and both tables. */
static void upload_spans(delta_rank *rank, const delta_step *step, const host_batch *batch) {
    size_t width = rank->op.states.table_width;
    int32_t *pages = host_poison(SLOTS * width, sizeof *pages);
    int32_t *snapshots = host_poison(SLOTS * width, sizeof *snapshots);
    for (int index = 0; index < batch->span_count; index++) {
        const delta_span *span = span_of(step, batch, index);
        int slot = batch->spans[index].slot;
        if (!span->sequence)
            continue;
        memcpy(pages + slot * width, span->sequence->pages, width * sizeof *pages);
        if (span->snapshot) {
            *span->snapshot = new_delta_sequence(rank, span->sequence->text);
            span->snapshot->position = span->snapshot_position;
            span->snapshot->may_be_rounded = !rank->settings.deterministic;
            batch->spans[index].snapshot_position = span->snapshot_position;
            memcpy(snapshots + slot * width, span->snapshot->pages, width * sizeof *snapshots);
        }
    }
    copy_to_device((void *)rank->op.states.page_table, pages, SLOTS * width, sizeof *pages);
    copy_to_device((void *)rank->op.states.snapshot_table, snapshots, SLOTS * width,
                   sizeof *snapshots);
    rank->batch = (ls_batch){.row_count = batch->row_count,
                             .span_count = batch->span_count,
                             .decode_spans = batch->decode_spans,
                             .draft_rows = batch->draft_rows,
                             .most_drafts = batch->most_drafts,
                             .rows = rank->batch.rows,
                             .spans = rank->batch.spans,
                             .host_spans = batch->spans,
                             .stripe = batch->stripe};
    copy_to_device((void *)rank->batch.rows, batch->rows, batch->row_count, sizeof(ls_row));
    copy_to_device((void *)rank->batch.spans, batch->spans, batch->span_count, sizeof(ls_row_span));
}

static void launch(delta_rank *rank) {
    if (rank->settings.uses_graph && !rank->graph && begin_recording()) {
        RUN(gated_delta, &rank->batch, &rank->op);
        rank->graph = end_recording();
    }
    if (rank->graph)
        RUN(replay, rank->graph);
    else
        RUN(gated_delta, &rank->batch, &rank->op);
}

/* Checks the output row of a sequence's next token. */
static void check_row(const delta_rank *rank, const delta_sequence *sequence, const ls_bf16 *row) {
    int position = sequence->position, width = rank->layer->shape.value_width;
    int columns = rank->op.value_heads * width;
    size_t first =
        ((size_t)position * rank->layer->value_heads + rank->settings.first_head) * width;
    double operand_error = sequence->may_be_rounded ? CHUNKED_ERROR : RECURRENT_ERROR;
    for (int i = 0; i < rank->op.output_stride; i++) {
        delta_output expected =
            i < columns ? sequence->text->expected[first + i] : (delta_output){0};
        expect_near("output", position, i, ls_from_bf16(row[i]), expected.value,
                    error_after_rounding(expected.value, operand_error * expected.sensitivity));
    }
    if (!rank->settings.deterministic)
        return;
    ls_bf16 *first_results = sequence->text->first_results + first;
    if (is_poison(first_results, columns, sizeof *row))
        memcpy(first_results, row, columns * sizeof *row);
    expect(memcmp(first_results, row, columns * sizeof *row) == 0,
           "the output at position %d has other bits than before", position);
}

void run_delta_step(delta_rank *rank, const delta_step *step) {
    host_batch batch = batch_of(rank, step);
    upload_rows(rank, step, &batch);
    upload_spans(rank, step, &batch);
    launch(rank);
    size_t stride = rank->op.output_stride;
    const ls_bf16 *output = downloaded(rank->op.output, batch.row_count * stride, sizeof *output);
    for (int index = 0; index < batch.span_count; index++) {
        const delta_span *span = span_of(step, &batch, index);
        delta_sequence *sequence = span->sequence;
        if (!sequence)
            continue;
        sequence->may_be_rounded |= index >= batch.decode_spans && !rank->settings.deterministic;
        const ls_bf16 *row = output + batch.spans[index].first_row * stride;
        for (int i = 0; i < span->rows - span->wrong_rows; i++, row += stride, sequence->position++)
            check_row(rank, sequence, row);
        for (int head = 0; head < rank->op.value_heads && span->has_nan; head++)
            expect(isnan(ls_from_bf16(row[head * rank->layer->shape.value_width])),
                   "head %d hides the NaN at position %d", head, sequence->position);
    }
}
