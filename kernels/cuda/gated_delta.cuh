/* What the recurrent and the chunked kernels of Gated DeltaNet share: a head's state, the
 * convolution and the gates before the delta rule, and the gated norm after it.
 *
 * A warp keeps a strip of the matrix in registers: 16 values by all the keys, laid out as the
 * accumulators of mma(). Lane 4 * g + t has the strip's values 2g and 2g + 1, and keys 2t and
 * 2t + 1 of every 8. The state stores the registers as they are, 8 keys to a tile, so a warp moves
 * a tile with one 128-bit access. Narrower keys are padded with zeros in the registers.
 *
 * For everything else, a warp takes one token's query, key or value, and a lane four elements. */
#ifndef LOCKSTEP_KERNELS_CUDA_GATED_DELTA_CUH
#define LOCKSTEP_KERNELS_CUDA_GATED_DELTA_CUH

#include "kernels/cuda/kernel.cuh"

enum { QUERY, KEY, VALUE, PARTS }; /* of the convolution's channels */

constexpr int WIDTH = LS_MAX_STATE_WIDTH, EARLIER_TAPS = LS_CONV_TAPS - 1;
constexpr int STRIP_VALUES = 16, MAX_STRIPS = WIDTH / STRIP_VALUES;
constexpr int TILE_KEYS = 8, STRIP_TILES = WIDTH / TILE_KEYS;
constexpr int MAX_RING_SIZE = EARLIER_TAPS + LS_MAX_DECODE_ROWS - 1;
constexpr int MAX_STATE_TILES = MAX_STRIPS * STRIP_TILES + MAX_RING_SIZE * PARTS + 1;
static_assert(WIDTH == 4 * WARP && LS_STATE_TILE == 4 * WARP);

/* Where the tiles of one head's state are, in bytes from the pool's start. It is kept in shared
 * memory, because finding a tile takes a load and several divisions. */
struct alignas(16) tile_table {
    size_t offsets[MAX_STATE_TILES];
};

/* One value head of one span. */
struct head_task {
    const ls_gated_delta &op;
    ls_row_span span;
    int head;
    const tile_table *state; /* NULL in a kernel that does not use it */
};

LS_DEVICE ls_state_layout layout_of(const head_task &task) {
    return ls_lay_out_state(task.op.states.shape);
}

LS_DEVICE int span_end(const head_task &task) {
    return task.span.position + task.span.rows;
}

LS_DEVICE size_t row_of(const head_task &task, int position) {
    return task.span.first_row + position - task.span.position;
}

/* Looks the head's tiles up in one of the two page tables. The whole block calls it, and must pass
 * a barrier before it uses `tiles`. */
LS_DEVICE void find_tiles(const head_task &task, const int32_t *page_table, tile_table &tiles) {
    const ls_states &states = task.op.states;
    const int32_t *pages = page_table + (size_t)task.span.slot * states.table_width;
#pragma unroll 1
    for (int tile = threadIdx.x; tile < layout_of(task).tiles; tile += blockDim.x)
        tiles.offsets[tile] =
            (char *)ls_state_tile_at(&states, pages, task.head, tile) - (char *)states.pool.data;
}

/* Finds the span's state, and its snapshot if it has one. It ends with a barrier. */
LS_DEVICE void find_states(const head_task &task, tile_table &state, tile_table &snapshot) {
    find_tiles(task, task.op.states.page_table, state);
    if (task.span.snapshot_position > 0)
        find_tiles(task, task.op.states.snapshot_table, snapshot);
    __syncthreads();
}

LS_DEVICE float *tile_at(const head_task &task, const tile_table &tiles, int tile) {
    return (float *)((char *)task.op.states.pool.data + tiles.offsets[tile]);
}

LS_DEVICE float *element_at(const head_task &task, const tile_table &tiles, unsigned element) {
    return tile_at(task, tiles, element / LS_STATE_TILE) + element % LS_STATE_TILE;
}

/* Returns the number of accepted drafts that the span has to apply before its own rows. */
LS_DEVICE int unapplied_drafts(const head_task &task) {
    ls_state_shape shape = task.op.states.shape;
    if (shape.drafts == 0)
        return 0;
    int32_t applied = *(const int32_t *)element_at(task, *task.state, layout_of(task).applied);
    return ls_unapplied_drafts(shape, task.span.position, applied);
}

/* A lane's part of a strip. Element i of a tile has the lane's value i / 2 and its key i % 2. */
struct matrix_strip {
    float tiles[STRIP_TILES][4];
};

/* Returns the first of the lane's two values in a strip. */
LS_DEVICE int first_value_of(int strip) {
    return strip * STRIP_VALUES + lane_index() / 4 * 2;
}

/* Loads a strip of the matrix that has taken the tokens before `position`. */
LS_DEVICE matrix_strip load_strip(const head_task &task, int strip, int position) {
    int tiles = task.op.states.shape.key_width / TILE_KEYS;
    matrix_strip matrix;
#pragma unroll
    for (int tile = 0; tile < STRIP_TILES; tile++) {
        float4 quad = {};
        if (tile < tiles && position > 0)
            quad = ((const float4 *)tile_at(task, *task.state, strip * tiles + tile))[lane_index()];
        memcpy(matrix.tiles[tile], &quad, sizeof quad);
    }
    return matrix;
}

LS_DEVICE void store_strip(const head_task &task, const tile_table &to, int strip,
                           const matrix_strip &matrix) {
    int tiles = task.op.states.shape.key_width / TILE_KEYS;
#pragma unroll
    for (int tile = 0; tile < STRIP_TILES; tile++) {
        const float(&c)[4] = matrix.tiles[tile];
        if (tile < tiles)
            ((float4 *)tile_at(task, to, strip * tiles + tile))[lane_index()] =
                float4{c[0], c[1], c[2], c[3]};
    }
}

LS_DEVICE void decay_strip(matrix_strip &matrix, float decay) {
#pragma unroll
    for (int tile = 0; tile < STRIP_TILES; tile++)
#pragma unroll
        for (int i = 0; i < 4; i++)
            matrix.tiles[tile][i] *= decay;
}

/* A lane's four channels of the convolution. */
struct lane_channels {
    bool present; /* false past the head's width */
    int column;   /* in a row of `qkvz` */
    int in_ring;  /* in an entry of the ring buffer */
};

LS_DEVICE lane_channels channels_of(const head_task &task, int part) {
    const ls_gated_delta &op = task.op;
    int key_width = op.states.shape.key_width, offset = 4 * lane_index();
    int width = part == VALUE ? op.states.shape.value_width : key_width;
    int head = part == VALUE ? task.head : (op.group_offset + task.head) / op.group;
    return {offset < width, part * op.key_heads * key_width + head * width + offset,
            part * key_width + offset};
}

/* The columns of `qkvz` before z. */
LS_DEVICE int conv_columns(const ls_gated_delta &op) {
    return 2 * op.key_heads * op.states.shape.key_width +
           op.value_heads * op.states.shape.value_width;
}

LS_DEVICE float4 *inputs_in_ring(const head_task &task, const tile_table &tiles,
                                 lane_channels channels, unsigned position) {
    ls_state_layout layout = layout_of(task);
    int entry = layout.inputs + position % layout.ring_size * layout.channels;
    return (float4 *)element_at(task, tiles, entry + channels.in_ring);
}

/* Returns the address of the convolution's inputs for a token of the span, or in the state for one
 * before it. Like the other functions that find a lane's quad, it returns NULL for zeros. */
LS_DEVICE const float4 *inputs_at(const head_task &task, lane_channels channels, int position) {
    if (!channels.present || position < 0)
        return nullptr;
    if (position < task.span.position)
        return inputs_in_ring(task, *task.state, channels, position);
    const ls_gated_delta &op = task.op;
    return (const float4 *)(op.qkvz + row_of(task, position) * op.qkvz_stride + channels.column);
}

LS_DEVICE const float4 *weights_at(const ls_gated_delta &op, lane_channels channels, int tap) {
    const float *row = op.conv_weights + tap * conv_columns(op);
    return channels.present ? (const float4 *)(row + channels.column) : nullptr;
}

LS_DEVICE float4 load_or_zeros(const float4 *quad) {
    return quad ? *quad : float4{};
}

LS_DEVICE float4 silu(float4 x) {
    return {x.x * sigmoid(x.x), x.y * sigmoid(x.y), x.z * sigmoid(x.z), x.w * sigmoid(x.w)};
}

LS_DEVICE float4 scaled(float4 x, float factor) {
    return {x.x * factor, x.y * factor, x.z * factor, x.w * factor};
}

struct convolved {
    float4 elements;
    bool is_finite; /* whether the whole vector is */
};

/* Computes a token's query, key or value: the convolution, SiLU, and the L2 norm of a query or a
 * key. A whole warp calls it. weights(tap) and inputs(tap) return the lane's quads. */
template <typename Weights, typename Inputs>
LS_DEVICE convolved convolve(const ls_gated_delta &op, int part, Weights weights, Inputs inputs) {
    float4 sum = {};
#pragma unroll
    for (int tap = 0; tap < LS_CONV_TAPS; tap++) {
        float4 w = weights(tap), x = inputs(tap);
        sum = {fmaf(w.x, x.x, sum.x), fmaf(w.y, x.y, sum.y), fmaf(w.z, x.z, sum.z),
               fmaf(w.w, x.w, sum.w)};
    }
    float4 activated = silu(sum);
    float squares = sum_lanes(square_sum(activated));
    float norm = rsqrtf(squares + LS_L2_NORM_EPSILON) * (part == QUERY ? op.query_scale : 1);
    return {scaled(activated, part == VALUE ? 1 : norm), squares < INFINITY};
}

/* The state keeps a draft's decay as its logarithm too, which is what the chunked form needs. */
struct alignas(8) token_gates {
    float log_decay, beta;
};

LS_DEVICE token_gates *gates_in_ring(const head_task &task, unsigned position) {
    ls_state_layout layout = layout_of(task);
    return (token_gates *)element_at(task, *task.state,
                                     layout.gates + position % layout.ring_size * 2);
}

/* Returns the gates of a token of the span, or of an accepted draft before it. */
LS_DEVICE token_gates load_gates(const head_task &task, int position) {
    if (position < task.span.position)
        return *gates_in_ring(task, position);
    const ls_gated_delta &op = task.op;
    const float *row = op.ba + row_of(task, position) * op.ba_stride;
    float b = row[task.head], a = row[op.value_heads + task.head];
    return {ls_log_decay(a, op.a_log[task.head], op.dt_bias[task.head]), sigmoid(b)};
}

LS_DEVICE bool lane_has_values(const ls_gated_delta &op) {
    return 4 * lane_index() < op.states.shape.value_width;
}

LS_DEVICE const float4 *gain_at(const ls_gated_delta &op) {
    return lane_has_values(op) ? (const float4 *)op.norm.gain + lane_index() : nullptr;
}

LS_DEVICE const float4 *z_at(const head_task &task, int position) {
    const ls_gated_delta &op = task.op;
    const float *z = op.qkvz + row_of(task, position) * op.qkvz_stride + conv_columns(op) +
                     task.head * op.states.shape.value_width;
    return lane_has_values(op) ? (const float4 *)z + lane_index() : nullptr;
}

/* Writes the gated norm of a token's q S. A whole warp calls it. The last head also zeroes the
 * row's padding. */
LS_DEVICE void write_output(const head_task &task, int position, float4 result, float4 gain,
                            float4 z) {
    const ls_gated_delta &op = task.op;
    int width = op.states.shape.value_width;
    float scale = norm_scale(op.norm, sum_lanes(square_sum(result)));
    float4 x = scaled(result, scale), gate = silu(z);
    uint2 *output =
        (uint2 *)(op.output + row_of(task, position) * op.output_stride + task.head * width);
    if (lane_has_values(op))
        output[lane_index()] = pack_bf16x4({x.x * gain.x * gate.x, x.y * gain.y * gate.y,
                                            x.z * gain.z * gate.z, x.w * gain.w * gate.w});
    int padding = task.head == op.value_heads - 1 ? op.output_stride - op.value_heads * width : 0;
#pragma unroll 1
    for (int quad = lane_index(); quad < padding / 4; quad += WARP)
        output[width / 4 + quad] = {};
}

/* Copies the convolution's inputs of the tokens from `first` up to `end` to a state's ring buffer,
 * and records that its matrix has taken `applied` tokens. */
LS_DEVICE void store_inputs(const head_task &task, const tile_table &to, int first, int end,
                            int applied) {
#pragma unroll 1
    for (int item = warp_index(); item < (end - first) * PARTS; item += blockDim.x / WARP) {
        int position = first + item / PARTS;
        lane_channels channels = channels_of(task, item % PARTS);
        if (channels.present)
            *inputs_in_ring(task, to, channels, position) = *inputs_at(task, channels, position);
    }
    if (threadIdx.x == 0)
        *(int32_t *)element_at(task, to, layout_of(task).applied) = applied;
}

/* Writes all but the matrices of the span's snapshot and of its state, whose matrix has taken
 * `applied` tokens. It overwrites the ring buffer, so nothing may still need the old entries. The
 * whole block calls it. */
LS_DEVICE void complete_states(const head_task &task, const tile_table &snapshot, int applied) {
    if (int end = task.span.snapshot_position; end > 0) {
        store_inputs(task, snapshot, LS_MAX(end - EARLIER_TAPS, 0), end, /* applied */ end);
        __syncthreads(); /* an early snapshot takes some of the old entries */
    }
    store_inputs(task, *task.state, LS_MAX(applied - EARLIER_TAPS, task.span.position),
                 span_end(task), applied);
}

#endif
