/* Gated DeltaNet token by token, in fp32: the convolution, the gates, the delta rule and the gated
 * norm in one launch. It serves decode, and on a deterministic device prefill too.
 *
 * Layout: block (x, y) takes value head x of span y, with a warp for each strip of the matrix (see
 * gated_delta.cuh). The matrix stays in registers, and is read once and written once. Tokens go in
 * passes of up to eight: the warps share out their convolutions, each warp applies them in turn to
 * its strip, and then a warp norms each token. Before its wait, a block loads the matrix and
 * applies the drafts that the last step accepted.
 *
 * A head is not divided among blocks, because the norm needs all its values. Exchanging them would
 * add two round trips to L2, which is more than the 0.3 us of arithmetic that could be shared.
 *
 * Limited by: bandwidth, once there are more heads in the batch than SMs. A head of 128 by 128
 * moves 128 KiB, which takes 5.8 us at an H100 SM's share of 3,000 GB/s. A token costs it 7 FLOPs
 * for each of 16,384 elements, in 512 cycles of the SM's 128 lanes. With fewer heads the limit is
 * latency: one round trip to L2, those cycles, and the matrix's stores. */
#include "kernels/cuda/gated_delta.cuh"

constexpr int PASS_TOKENS = 8;

struct prepared_token {
    alignas(16) float parts[PARTS][WIDTH];
    float4 z[WARP];
    float result[WIDTH]; /* q S */
    float decay, beta;
};

struct recurrent_memory {
    tile_table state, snapshot;
    float4 gain[WARP], weights[LS_CONV_TAPS][PARTS][WARP];
    float4 inputs[EARLIER_TAPS + PASS_TOKENS][PARTS][WARP]; /* of the convolution */
    prepared_token tokens[PASS_TOKENS];
};

LS_DEVICE int warp_count() {
    return blockDim.x / WARP;
}

/* Starts to copy the lane's quad of a vector to shared memory. */
LS_DEVICE void start_copy(const head_task &task, float4 (&to)[WARP], const float4 *quad) {
    copy_async(&to[lane_index()], quad ? quad : (const void *)task.op.conv_weights, quad);
}

LS_DEVICE void start_copying_weights(const head_task &task, recurrent_memory &shared) {
#pragma unroll 1
    for (int item = warp_index(); item < LS_CONV_TAPS * PARTS; item += warp_count()) {
        int tap = item / PARTS, part = item % PARTS;
        start_copy(task, shared.weights[tap][part],
                   weights_at(task.op, channels_of(task, part), tap));
    }
    if (warp_index() == 0) {
        start_copy(task, shared.gain, gain_at(task.op));
        prefetch(task.op.a_log + task.head);
        prefetch(task.op.dt_bias + task.head);
    }
}

/* Starts to copy the convolution's inputs for `count` tokens from position `first` on. */
LS_DEVICE void start_copying_inputs(const head_task &task, int first, int count,
                                    float4 (*to)[PARTS][WARP]) {
#pragma unroll 1
    for (int item = warp_index(); item < count * PARTS; item += warp_count()) {
        int i = item / PARTS, part = item % PARTS;
        start_copy(task, to[i][part], inputs_at(task, channels_of(task, part), first + i));
    }
}

/* Brings a pass's inputs into shared memory, and computes its gates. Those of drafts, which start
 * at position `applied`, also go into the state, whose old ones the earlier passes have used. */
LS_DEVICE void load_pass(const head_task &task, int first, int count, int applied,
                         recurrent_memory &shared) {
    start_copying_inputs(task, first - EARLIER_TAPS, EARLIER_TAPS, shared.inputs);
    if (first == task.span.position)
        wait_for_previous_kernel();
    start_copying_inputs(task, first, count, shared.inputs + EARLIER_TAPS);
#pragma unroll 1
    for (int i = warp_index(); i < count && first >= task.span.position; i += warp_count())
        start_copy(task, shared.tokens[i].z, z_at(task, first + i));
    commit_copies();
    if (int i = blockDim.x - 1 - threadIdx.x; i < count) {
        token_gates gates = load_gates(task, first + i);
        shared.tokens[i].decay = expf(gates.log_decay);
        shared.tokens[i].beta = gates.beta;
        if (first + i >= applied)
            *gates_in_ring(task, first + i) = gates;
    }
    wait_for_copies<0>();
}

LS_DEVICE void convolve_pass(const ls_gated_delta &op, int count, recurrent_memory &shared) {
#pragma unroll 1
    for (int item = warp_index(); item < count * PARTS; item += warp_count()) {
        int i = item / PARTS, part = item % PARTS, lane = lane_index();
        auto weights = [&](int tap) { return shared.weights[tap][part][lane]; };
        auto inputs = [&](int tap) { return shared.inputs[i + tap][part][lane]; };
        ((float4 *)shared.tokens[i].parts[part])[lane] =
            convolve(op, part, weights, inputs).elements;
    }
}

/* The last warps take the norms, so that the first can go on to complete the state. */
LS_DEVICE void write_outputs(const head_task &task, int first, int count,
                             const recurrent_memory &shared) {
#pragma unroll 1
    for (int i = warp_count() - 1 - warp_index(); i < count; i += warp_count()) {
        const prepared_token &token = shared.tokens[i];
        int lane = lane_index();
        float4 result = lane_has_values(task.op) ? ((const float4 *)token.result)[lane] : float4{};
        write_output(task, first + i, result, shared.gain[lane], token.z[lane]);
    }
}

/* Returns the lane's two elements of a query or a key for one tile. */
LS_DEVICE float2 pair_for_tile(const float *vector, int tile) {
    return ((const float2 *)(vector + tile * TILE_KEYS))[lane_index() % 4];
}

/* Returns vector * S for the lane's two values. */
LS_DEVICE float2 multiply_by_matrix(const float *vector, const matrix_strip &matrix) {
    float sums[4] = {};
#pragma unroll
    for (int tile = 0; tile < STRIP_TILES; tile++) {
        float2 pair = pair_for_tile(vector, tile);
#pragma unroll
        for (int i = 0; i < 4; i++)
            sums[i] = fmaf(i % 2 ? pair.y : pair.x, matrix.tiles[tile][i], sums[i]);
    }
    return {sum_lanes(sums[0] + sums[1], 4), sum_lanes(sums[2] + sums[3], 4)};
}

/* The delta rule for one token and the warp's strip. */
LS_DEVICE void apply_token(prepared_token &token, matrix_strip &matrix) {
    int first_value = first_value_of(warp_index());
    decay_strip(matrix, token.decay);
    float2 recalled = multiply_by_matrix(token.parts[KEY], matrix);
    float2 value = *(const float2 *)(token.parts[VALUE] + first_value);
    float delta[2] = {token.beta * (value.x - recalled.x), token.beta * (value.y - recalled.y)};
    __syncwarp(); /* makes the compiler load the key again, instead of keeping it in 32 registers */
#pragma unroll
    for (int tile = 0; tile < STRIP_TILES; tile++) {
        float2 key = pair_for_tile(token.parts[KEY], tile);
#pragma unroll
        for (int i = 0; i < 4; i++)
            matrix.tiles[tile][i] =
                fmaf(i % 2 ? key.y : key.x, delta[i / 2], matrix.tiles[tile][i]);
    }
    float2 result = multiply_by_matrix(token.parts[QUERY], matrix);
    if (lane_index() % 4 == 0)
        *(float2 *)(token.result + first_value) = result;
}

static __global__ void __launch_bounds__(MAX_STRIPS *WARP, 2)
    recurrent_delta_rule(ls_gated_delta op, const ls_row_span *spans, int decode_spans) {
    launch_dependents();
    recurrent_memory &shared = *(recurrent_memory *)shared_memory();
    const head_task task = {op, spans[blockIdx.y], (int)blockIdx.x, &shared.state};
    if (task.span.slot == LS_PADDING) {
        wait_for_previous_kernel();
        return;
    }
    int start = task.span.position, end = span_end(task);
    /* The tokens that the stored matrix will have taken. Any later ones are drafts. */
    int applied = (int)blockIdx.y < decode_spans ? start + 1 : end;
    start_copying_weights(task, shared);
    find_states(task, shared.state, shared.snapshot);
    int first = start - unapplied_drafts(task);
    matrix_strip matrix = load_strip(task, warp_index(), start);

    for (;;) {
        int count = LS_MIN((first < start ? start : end) - first, PASS_TOKENS);
        load_pass(task, first, count, applied, shared);
        __syncthreads();
        convolve_pass(op, count, shared);
        __syncthreads();
#pragma unroll 1
        for (int i = 0; i < count; i++) {
            apply_token(shared.tokens[i], matrix);
            if (first + i + 1 == task.span.snapshot_position)
                store_strip(task, shared.snapshot, warp_index(), matrix);
            if (first + i + 1 == applied)
                store_strip(task, shared.state, warp_index(), matrix);
        }
        __syncthreads();
        if (first >= start)
            write_outputs(task, first, count, shared);
        first += count;
        if (first == end)
            break;
        __syncthreads();
    }
    complete_states(task, shared.snapshot, applied);
}

void ls_cuda_gated_delta(ls_device *device, const ls_batch *batch, const ls_gated_delta *op) {
    if (op->value_heads == 0)
        return;
    ls_cuda *cuda = ls_cuda_of(device);
    int spans = device->deterministic ? batch->span_count : batch->decode_spans;
    launch_shape shape = {dim3(op->value_heads, spans),
                          op->states.shape.value_width / STRIP_VALUES * WARP,
                          sizeof(recurrent_memory)};
    if (spans * op->value_heads > cuda->sm_count)
        launch(cuda, shape, recurrent_delta_rule, *op, batch->spans, batch->decode_spans);
    else if (spans > 0)
        launch_one_block_per_sm(cuda, shape, recurrent_delta_rule, *op, batch->spans,
                                batch->decode_spans);
    if (spans < batch->span_count)
        ls_cuda_chunked_delta(cuda, batch, op);
}
