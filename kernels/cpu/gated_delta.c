/* Gated DeltaNet (ls_gated_delta). A task is one value head of one span. It takes the span's tokens
 * in chunks: first the convolution and the gates, then the delta rule (delta_rule.h), and then the
 * gated norm. Decode uses the rule's recurrent form. So does prefill on a deterministic device,
 * which therefore gives the same bits. */
#include "kernels/cpu/delta_rule.h"
#include "kernels/cpu/head_state.h"

enum { QUERY, KEY, VALUE, PARTS }; /* of the convolution's channels */

enum {
    MIN_CHUNK_TOKENS = 8, /* for fewer, the recurrent form is faster */
    EARLIER_TAPS = LS_CONV_TAPS - 1,
    PREFETCH_ROWS = 4, /* rows lie too far apart for the hardware's prefetcher */
};

typedef struct {
    const ls_gated_delta *op;
    const ls_row_span *span;
    int head;
    ls_state_layout layout;
    /* Each part's width, and where it begins in a row of `qkvz` and in a ring buffer's entry. */
    int widths[PARTS], columns[PARTS], channels[PARTS];
    int conv_columns; /* of `qkvz`: all before z */
    bool may_round;   /* whether the chunked form of the rule may be used */
    head_state state;
    /* The convolution's inputs before the span, read from the state: entry i is the token at
     * span->position - 1 - i. */
    _Alignas(CACHE_LINE_BYTES) float earlier_inputs[MAX_RING_SIZE][MAX_CHANNELS];
} head_task;

typedef struct {
    const ls_batch *batch;
    const ls_gated_delta *op;
    bool prefills_in_chunks;
} delta_job;

static int matrix_tiles(const head_task *task) {
    return task->layout.inputs / LS_STATE_TILE;
}

static void copy_matrix(const head_task *task, const head_state *to) {
    for (int tile = 0; tile < matrix_tiles(task); tile++)
        for (int i = 0; i < LS_STATE_TILE; i += LANES)
            store(to->tiles[tile] + i, load(task->state.tiles[tile] + i));
}

static void prefetch_floats(const float *start, int count) {
    for (int i = 0; i < count; i += CACHE_LINE_BYTES / (int)sizeof(float))
        __builtin_prefetch(start + i);
}

/* These two return where a token's entries in the ring buffers begin, in the state's elements. */
static int inputs_in_ring(const head_task *task, int position) {
    return task->layout.inputs + position % task->layout.ring_size * task->layout.channels;
}

static int gates_in_ring(const head_task *task, int position) {
    return task->layout.gates + position % task->layout.ring_size * 2;
}

static size_t row_of(const head_task *task, int position) {
    return (size_t)task->span->first_row + position - task->span->position;
}

/* Returns one part of the convolution's inputs for a token of the span, or one just before it. */
static const float *inputs_at(const head_task *task, int position, int part) {
    if (position < task->span->position)
        return task->earlier_inputs[task->span->position - 1 - position] + task->channels[part];
    return task->op->qkvz + row_of(task, position) * task->op->qkvz_stride + task->columns[part];
}

static const float *z_at(const head_task *task, int position) {
    return task->op->qkvz + row_of(task, position) * task->op->qkvz_stride + task->conv_columns +
           task->head * task->widths[VALUE];
}

/* Returns the gates of a token of the span, or of an accepted draft before it. */
static delta_gates gates_at(const head_task *task, int position) {
    if (position < task->span->position) {
        const float *stored = element_at(&task->state, gates_in_ring(task, position));
        return (delta_gates){.decay = stored[0], .beta = stored[1]};
    }
    const ls_gated_delta *op = task->op;
    const float *row = op->ba + row_of(task, position) * op->ba_stride;
    float b = row[task->head], a = row[op->value_heads + task->head];
    float log_decay = ls_log_decay(a, op->a_log[task->head], op->dt_bias[task->head]);
    /* A negligible decay becomes 0, because subnormal products are slow on some processors. */
    return (delta_gates){.decay = log_decay < -40 ? 0 : expf(log_decay),
                         .beta = 1 / (1 + expf(-b))};
}

/* Prepares the state for the span, and returns the position of the first token to apply. */
static int load_state(head_task *task) {
    int position = task->span->position, unapplied = 0;
    if (position == 0) {
        for (int tile = 0; tile < matrix_tiles(task); tile++)
            memset(task->state.tiles[tile], 0, LS_STATE_TILE * sizeof(float));
    } else {
        int32_t applied;
        memcpy(&applied, element_at(&task->state, task->layout.applied), sizeof applied);
        unapplied = ls_unapplied_drafts(task->op->states.shape, position, applied);
    }
    for (int i = 0; i < unapplied + EARLIER_TAPS; i++) {
        if (i >= position) { /* before the sequence's start */
            memset(task->earlier_inputs[i], 0, task->layout.channels * sizeof(float));
            continue;
        }
        int first = inputs_in_ring(task, position - 1 - i);
        for (int channel = 0; channel < task->layout.channels; channel += LANES)
            store(task->earlier_inputs[i] + channel,
                  load(element_at(&task->state, first + channel)));
    }
    return position - unapplied;
}

/* Completes a state whose matrix has taken `applied` tokens. The tokens from there up to `end` are
 * drafts. The state already has the inputs of the tokens before `first_missing`. */
static void store_state(const head_task *task, const head_state *state, int first_missing,
                        int32_t applied, int end) {
    for (int position = LS_MAX(applied - EARLIER_TAPS, first_missing); position < end; position++)
        for (int part = 0; part < PARTS; part++) {
            const float *inputs = inputs_at(task, position, part);
            int first = inputs_in_ring(task, position) + task->channels[part];
            for (int i = 0; i < task->widths[part]; i += LANES)
                store(element_at(state, first + i), load(inputs + i));
        }
    for (int position = applied; position < end; position++) {
        delta_gates gates = gates_at(task, position);
        memcpy(element_at(state, gates_in_ring(task, position)), &gates, sizeof gates);
    }
    memcpy(element_at(state, task->layout.applied), &applied, sizeof applied);
}

/* Computes the convolution and SiLU for one part of a token. Returns the result's sum of squares.
 */
static float convolve(const head_task *task, int position, int part, float *result) {
    const float *weights = task->op->conv_weights + task->columns[part], *inputs[LS_CONV_TAPS];
    for (int tap = 0; tap < LS_CONV_TAPS; tap++)
        inputs[tap] = inputs_at(task, position - EARLIER_TAPS + tap, part);
    int width = task->widths[part], tap_stride = task->conv_columns;
    vec_f32 squares = {0};
    for (int i = 0; i < width; i += LANES) {
        vec_f32 sum = {0};
        UNROLLED
        for (int tap = 0; tap < LS_CONV_TAPS; tap++)
            sum = multiply_add(load(weights + tap * tap_stride + i), load(inputs[tap] + i), sum);
        vec_f32 activated = activate(LS_SILU, sum);
        store(result + i, activated);
        squares = multiply_add(activated, activated, squares);
    }
    return sum_of_lanes(squares);
}

static void l2_normalise(float *values, int width, float sum_of_squares, float scale) {
    float factor = scale / sqrtf(sum_of_squares + LS_L2_NORM_EPSILON);
    for (int i = 0; i < width; i += LANES)
        store(values + i, load(values + i) * factor);
}

static void prepare_token(const head_task *task, int position, delta_token *token) {
    float query_squares = convolve(task, position, QUERY, token->query);
    float key_squares = convolve(task, position, KEY, token->key);
    convolve(task, position, VALUE, token->value);
    l2_normalise(token->query, task->widths[QUERY], query_squares, task->op->query_scale);
    l2_normalise(token->key, task->widths[KEY], key_squares, /* scale */ 1);
    token->gates = gates_at(task, position);
}

/* Writes the gated norm of a token's result. The last head also zeroes the row's padding. */
static void write_output(const head_task *task, int position, const float *result) {
    const ls_gated_delta *op = task->op;
    int width = task->widths[VALUE];
    ls_bf16 *output = op->output + row_of(task, position) * op->output_stride + task->head * width;
    const float *z = z_at(task, position);
    norm_input normed = prepare_norm(op->norm, result);
    for (int i = 0; i < width; i += LANES)
        store_bf16(output + i, load_normed(&normed, i) * activate(LS_SILU, load(z + i)));
    if (task->head == op->value_heads - 1)
        memset(output + width, 0, (op->output_stride - op->value_heads * width) * sizeof *output);
}

/* Applies the tokens from `first` up to `end` to the matrix of `state`, and writes the outputs of
 * those that belong to the span. Meanwhile it prefetches the matrix of `next`. */
static void advance(const head_task *task, const head_state *state, const head_state *next,
                    int first, int end) {
    delta_token tokens[CHUNK_TOKENS];
    for (; first < end; first += CHUNK_TOKENS) {
        int count = LS_MIN(end - first, CHUNK_TOKENS);
        for (int i = 0; i < count; i++) {
            for (int part = 0; part < PARTS && first + i + PREFETCH_ROWS < end; part++)
                prefetch_floats(inputs_at(task, first + i + PREFETCH_ROWS, part),
                                task->widths[part]);
            prepare_token(task, first + i, &tokens[i]);
        }
        if (HAS_DELTA_CHUNK && task->may_round && count >= MIN_CHUNK_TOKENS)
            ISA(delta_chunk)(task->op->states.shape, state->tiles, tokens, count);
        else
            ISA(delta_rule)(task->op->states.shape, state->tiles, next->tiles, tokens, count);
        for (int i = LS_MAX(task->span->position - first, 0); i < count; i++) {
            if (first + i + PREFETCH_ROWS < end)
                prefetch_floats(z_at(task, first + i + PREFETCH_ROWS), task->widths[VALUE]);
            write_output(task, first + i, tokens[i].output);
        }
    }
}

/* Sets all of the task but `earlier_inputs`, which is too large to be zeroed for every head. */
static void begin_task(head_task *task, const ls_gated_delta *op, const ls_row_span *span,
                       int head) {
    ls_state_shape shape = op->states.shape;
    int key_head = (op->group_offset + head) / op->group;
    task->op = op;
    task->span = span;
    task->head = head;
    task->layout = ls_lay_out_state(shape);
    task->may_round = false;
    task->conv_columns = 0;
    for (int part = 0; part < PARTS; part++) {
        int width = part == VALUE ? shape.value_width : shape.key_width;
        task->widths[part] = width;
        task->channels[part] = part * shape.key_width;
        task->columns[part] = task->conv_columns + (part == VALUE ? head : key_head) * width;
        task->conv_columns += (part == VALUE ? op->value_heads : op->key_heads) * width;
    }
    task->state = ls_cpu_find_state(&op->states, op->states.page_table, span->slot, head);
}

/* Computes the outputs of the drafts from `first` up to `end` on a copy of the matrix. */
static void verify_drafts(const head_task *task, int first, int end) {
    _Alignas(CACHE_LINE_BYTES) float matrix[MAX_MATRIX_TILES][LS_STATE_TILE];
    head_state copy;
    for (int tile = 0; tile < matrix_tiles(task); tile++)
        copy.tiles[tile] = matrix[tile];
    copy_matrix(task, &copy);
    advance(task, &copy, &copy, first, end);
}

/* The items are numbered as [span][head]. */
static void decode_head(const void *context, int item) {
    const delta_job *job = context;
    const ls_gated_delta *op = job->op;
    const ls_row_span *spans = job->batch->spans, *span = &spans[item / op->value_heads];
    if (span->slot == LS_PADDING)
        return;
    head_task task;
    begin_task(&task, op, span, item % op->value_heads);

    /* This thread will probably take the next item too. */
    int next_item = item + 1, next_span = next_item / op->value_heads;
    if (next_span == job->batch->decode_spans || spans[next_span].slot == LS_PADDING)
        next_item = item;
    head_state next =
        ls_cpu_find_state(&op->states, op->states.page_table,
                          spans[next_item / op->value_heads].slot, next_item % op->value_heads);
    for (int tile = matrix_tiles(&task); tile < task.layout.tiles; tile++)
        prefetch_floats(next.tiles[tile], LS_STATE_TILE);

    int first_draft = span->position + 1, end = span->position + span->rows;
    advance(&task, &task.state, &next, load_state(&task), first_draft);
    if (first_draft < end)
        verify_drafts(&task, first_draft, end);
    store_state(&task, &task.state, span->position, /* applied */ first_draft, end);
}

/* The items are numbered as [head][span], so that the threads get equal shares of long spans. */
static void prefill_head(const void *context, int item) {
    const delta_job *job = context;
    const ls_gated_delta *op = job->op;
    int prefill_spans = job->batch->span_count - job->batch->decode_spans;
    const ls_row_span *span = &job->batch->spans[job->batch->decode_spans + item % prefill_spans];
    head_task task;
    begin_task(&task, op, span, item / prefill_spans);
    task.may_round = job->prefills_in_chunks;
    int applied = load_state(&task), end = span->position + span->rows;
    if (span->snapshot_position > 0) {
        advance(&task, &task.state, &task.state, applied, span->snapshot_position);
        applied = span->snapshot_position;
        head_state snapshot =
            ls_cpu_find_state(&op->states, op->states.snapshot_table, span->slot, task.head);
        copy_matrix(&task, &snapshot);
        store_state(&task, &snapshot, /* first_missing */ 0, applied, /* end */ applied);
    }
    advance(&task, &task.state, &task.state, applied, end);
    store_state(&task, &task.state, span->position, /* applied */ end, end);
}

void ISA(gated_delta)(ls_device *device, const ls_batch *batch, const ls_gated_delta *op) {
    bool has_whole_strips = op->states.shape.value_width % (2 * LANES) == 0;
    delta_job job = {batch, op, .prefills_in_chunks = has_whole_strips && !device->deterministic};
    int prefill_spans = batch->span_count - batch->decode_spans;
    ls_cpu_parallel_for(device, /* use_threads */ true, batch->decode_spans * op->value_heads,
                        decode_head, &job);
    ls_cpu_parallel_for(device, /* use_threads */ true, prefill_spans * op->value_heads,
                        prefill_head, &job);
}
