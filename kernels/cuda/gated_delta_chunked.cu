/* Gated DeltaNet's prefill on the tensor cores, in chunks of 64 tokens (the WY form of the delta
 * rule). Let Q, K and V have a row for each token of a chunk, let S be the matrix before it, and
 * let D[i][j] be the decay after token j up to and including token i. Then
 *
 *     A      = diag(beta) (D * K K^T), below the diagonal
 *     T      = inverse(I + A) diag(beta)
 *     P      = D * Q K^T, on and below the diagonal
 *     deltas = T (V - diag(decay_from_start) K S)
 *     output = diag(decay_from_start) Q S + P deltas
 *     next S = the whole chunk's decay * S + K^T diag(decay_to_end) deltas
 *
 * `prepare_chunks` (gated_delta_prepare.cuh) computes the first three lines for all chunks at once.
 * `scan_chunks` computes the others, one chunk after another, and `norm_outputs` applies the gated
 * norm. If the scratch cannot hold all the chunks, the three run in several rounds.
 *
 * Layout of the scan: a warp keeps a strip of one head's matrix in its fp32 accumulators for a
 * span's whole run of chunks. It computes the transposes of the lines above, so each product's
 * result is the next one's first operand without leaving the registers. Strips do not depend on
 * each other, so a head is divided among up to four blocks if that puts more SMs to work. A block
 * copies the next chunk's operands to shared memory while it multiplies.
 *
 * Limited by: the scan's chain of chunks. For each, a warp issues 232 MMAs (0.95 MFLOP) and reads
 * 58 KiB of shared memory, and a block pulls 42 KiB from L2, which takes an H100's SM 0.7 us. The
 * norm is limited by bandwidth, with 8 bytes for each output. */
#include "kernels/cuda/gated_delta_prepare.cuh"

constexpr int STAGES = 2, MIN_SCAN_WARPS = 2;

struct scan_stage {
    chunk_keys keys;
    chunk_factors factors;
};

struct scan_memory {
    scan_stage stages[STAGES];
    tile_table state, snapshot;
};

/* The strip's 16 values by a chunk's tokens, laid out as matrix_strip is with tokens for keys. */
constexpr int TOKEN_TILES = CHUNK / TILE_KEYS;
typedef float token_tiles[TOKEN_TILES][4];

/* The lane's two values, in bf16, for its two tokens of each tile. */
struct lane_values {
    uint32_t pairs[TOKEN_TILES][2];
};

LS_DEVICE int first_token_of(int tile) {
    return tile * TILE_KEYS + lane_index() % 4 * 2;
}

LS_DEVICE uint32_t &value_pair(prepared_chunk &prepared, int token, int strip) {
    return *(uint32_t *)&prepared.values[token][first_value_of(strip)];
}

LS_DEVICE lane_values load_values(prepared_chunk &prepared, int strip) {
    lane_values values;
#pragma unroll
    for (int tile = 0; tile < TOKEN_TILES; tile++)
#pragma unroll
        for (int i = 0; i < 2; i++)
            values.pairs[tile][i] = value_pair(prepared, first_token_of(tile) + i, strip);
    return values;
}

template <typename Operands>
LS_DEVICE void start_copying(Operands &shared, const Operands &global) {
#pragma unroll 4
    for (unsigned piece = threadIdx.x; piece < sizeof shared / sizeof(uint4); piece += blockDim.x)
        copy_async((uint4 *)&shared + piece, (const uint4 *)&global + piece);
}

/* Rounds the two tiles of accumulators that make up a block to the first operand of mma(). */
LS_DEVICE uint4 as_operand(const float (*tiles)[4], int block) {
    const float(&left)[4] = tiles[2 * block], (&right)[4] = tiles[2 * block + 1];
    return {pack_bf16(left[0], left[1]), pack_bf16(left[2], left[3]), pack_bf16(right[0], right[1]),
            pack_bf16(right[2], right[3])};
}

/* Adds a * b to a block of the sums. */
LS_DEVICE void add_product(float (*sums)[4], int block, uint4 a, const operand_block &b) {
    uint4 quarters = load_matrices_transposed(&b.pieces[lane_index()]);
    mma(sums[2 * block], a, quarters.x, quarters.z);
    mma(sums[2 * block + 1], a, quarters.y, quarters.w);
}

/* Adds a * b^T to a block of the sums. */
LS_DEVICE void add_product_with_transpose(token_tiles &sums, int block, uint4 a,
                                          const operand_block &b) {
    uint4 quarters = load_matrices(&b.pieces[lane_index()]);
    mma(sums[2 * block], a, quarters.x, quarters.y);
    mma(sums[2 * block + 1], a, quarters.z, quarters.w);
}

/* Multiplies each token's elements by that token's factor. */
LS_DEVICE void scale_tokens(token_tiles &tiles, const float *factors) {
#pragma unroll
    for (int tile = 0; tile < TOKEN_TILES; tile++) {
        float2 pair = *(const float2 *)(factors + first_token_of(tile));
#pragma unroll
        for (int i = 0; i < 4; i++)
            tiles[tile][i] *= i % 2 ? pair.y : pair.x;
    }
}

/* Adds diag(decay_from_start) X S to zeros, where X is the chunk's queries or its keys. */
LS_DEVICE void read_matrix(const scan_stage &stage, int part, const matrix_strip &matrix,
                           token_tiles &sums) {
#pragma unroll
    for (int key_block = 0; key_block < KEY_BLOCKS; key_block++)
#pragma unroll
        for (int block = 0; block < TOKEN_BLOCKS; block++)
            add_product_with_transpose(sums, block, as_operand(matrix.tiles, key_block),
                                       stage.keys.parts[part][block][key_block]);
    scale_tokens(sums, stage.factors.decay_from_start);
}

/* Adds what each token writes into the matrix to `deltas`. */
LS_DEVICE void compute_deltas(const scan_stage &stage, const lane_values &values,
                              const matrix_strip &matrix, token_tiles &deltas) {
    token_tiles errors = {};
    read_matrix(stage, KEY, matrix, errors);
#pragma unroll
    for (int tile = 0; tile < TOKEN_TILES; tile++)
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float2 pair = unpack_bf16(values.pairs[tile][i % 2]);
            errors[tile][i] = (i / 2 ? pair.y : pair.x) - errors[tile][i];
        }
#pragma unroll
    for (int earlier = 0; earlier < TOKEN_BLOCKS; earlier++)
#pragma unroll
        for (int block = earlier; block < TOKEN_BLOCKS; block++)
            add_product(deltas, block, as_operand(errors, earlier),
                        stage.factors.inverse[triangle_index(block, earlier)]);
}

/* Writes the strip's part of each token's q S over its values, where it awaits the norm. */
LS_DEVICE void write_results(const scan_stage &stage, const matrix_strip &matrix,
                             const token_tiles &deltas, prepared_chunk &prepared, int strip) {
    token_tiles results = {};
    read_matrix(stage, QUERY, matrix, results);
#pragma unroll
    for (int earlier = 0; earlier < TOKEN_BLOCKS; earlier++)
#pragma unroll
        for (int block = earlier; block < TOKEN_BLOCKS; block++)
            add_product_with_transpose(results, block, as_operand(deltas, earlier),
                                       stage.factors.scores[triangle_index(block, earlier)]);
#pragma unroll
    for (int tile = 0; tile < TOKEN_TILES; tile++)
#pragma unroll
        for (int i = 0; i < 2; i++)
            value_pair(prepared, first_token_of(tile) + i, strip) =
                pack_bf16(results[tile][i], results[tile][2 + i]);
}

LS_DEVICE void update_matrix(const scan_stage &stage, token_tiles &deltas, matrix_strip &matrix) {
    decay_strip(matrix, stage.factors.decay_from_start[CHUNK - 1]);
    scale_tokens(deltas, stage.factors.decay_to_end);
#pragma unroll
    for (int block = 0; block < TOKEN_BLOCKS; block++)
#pragma unroll
        for (int key_block = 0; key_block < KEY_BLOCKS; key_block++)
            add_product(matrix.tiles, key_block, as_operand(deltas, block),
                        stage.keys.parts[KEY][block][key_block]);
}

/* Block (x, y, z) takes some strips of value head y through run z. */
static __global__ void __launch_bounds__(MAX_STRIPS *WARP)
    scan_chunks(ls_gated_delta op, const __grid_constant__ chunk_plan plan) {
    launch_dependents();
    scan_memory &shared = *(scan_memory *)shared_memory();
    int first = plan.run_starts[blockIdx.z], last = plan.run_starts[blockIdx.z + 1] - 1;
    const head_task task = {op, plan.spans[plan.chunks[first].span], (int)blockIdx.y,
                            &shared.state};
    int strip = blockIdx.x * (blockDim.x / WARP) + warp_index();
    bool has_strip = strip * STRIP_VALUES < op.states.shape.value_width;
    int head_with_keys = first_head_of_group(op, task.head);
    auto prepared = [&](int index, int head) -> prepared_chunk & {
        return plan.prepared[index * op.value_heads + head];
    };
    auto start_stage = [&](int index) {
        scan_stage &stage = shared.stages[index % STAGES];
        start_copying(stage.keys, prepared(index, head_with_keys).keys);
        start_copying(stage.factors, prepared(index, task.head).factors);
        commit_copies();
    };
    find_states(task, shared.state, shared.snapshot);
    wait_for_previous_kernel(); /* an earlier round may have written the matrix */
    start_stage(first);
    matrix_strip matrix = load_strip(task, strip, has_strip ? plan.chunks[first].position : 0);
    lane_values values = load_values(prepared(first, task.head), strip);

#pragma unroll 1
    for (int index = first; index <= last; index++) {
        wait_for_copies<0>();
        __syncthreads();
        if (index < last)
            start_stage(index + 1);
        if (!has_strip)
            continue;
        const scan_stage &stage = shared.stages[index % STAGES];
        span_chunk chunk = plan.chunks[index];
        token_tiles deltas = {};
        compute_deltas(stage, values, matrix, deltas);
        values = load_values(prepared(LS_MIN(index + 1, last), task.head), strip);
        write_results(stage, matrix, deltas, prepared(index, task.head), strip);
        update_matrix(stage, deltas, matrix);
        if (chunk.position + chunk.rows == task.span.snapshot_position)
            store_strip(task, shared.snapshot, strip, matrix);
    }
    if (has_strip)
        store_strip(task, shared.state, strip, matrix);
    if (blockIdx.x == 0 && plan.chunks[last].position + plan.chunks[last].rows == span_end(task))
        complete_states(task, shared.snapshot, /* applied */ span_end(task));
}

/* Block (x, y) norms value head x of chunk y, with a warp for every eight rows. */
static __global__ void __launch_bounds__(CHUNK_THREADS)
    norm_outputs(ls_gated_delta op, const __grid_constant__ chunk_plan plan) {
    launch_dependents();
    span_chunk chunk = plan.chunks[blockIdx.y];
    const head_task task = {op, plan.spans[chunk.span], (int)blockIdx.x, /* state */ nullptr};
    const prepared_chunk &prepared = plan.prepared[blockIdx.y * op.value_heads + task.head];
    int first_token = warp_index() * WARP_TOKENS;
    int first = chunk.position + first_token, end = chunk.position + chunk.rows;
    float4 gain = load_or_zeros(gain_at(op)), z[WARP_TOKENS] = {};
    uint2 results[WARP_TOKENS] = {};
    wait_for_previous_kernel();
#pragma unroll
    for (int i = 0; i < WARP_TOKENS; i++)
        if (first + i < end && lane_has_values(op)) {
            results[i] = ((const uint2 *)prepared.values[first_token + i])[lane_index()];
            z[i] = *z_at(task, first + i);
        }
#pragma unroll
    for (int i = 0; i < WARP_TOKENS; i++)
        if (first + i < end)
            write_output(task, first + i, unpack_bf16(results[i].x, results[i].y), gain, z[i]);
}

static void launch_scan(ls_cuda *cuda, const ls_gated_delta &op, const chunk_plan &plan, int runs) {
    int longest_run = 0;
    for (int run = 0; run < runs; run++)
        longest_run = LS_MAX(longest_run, plan.run_starts[run + 1] - plan.run_starts[run]);
    /* Each block of a head copies the same operands, so heads are divided only to use idle SMs. */
    int busy_heads = op.value_heads * plan.run_starts[runs] / longest_run;
    int strips = op.states.shape.value_width / STRIP_VALUES, warps = MAX_STRIPS;
    while (warps > MIN_SCAN_WARPS &&
           (warps / 2 >= strips || busy_heads * LS_CEIL_DIV(strips, warps / 2) <= cuda->sm_count))
        warps /= 2;
    launch_on_larger_half(
        cuda,
        {dim3(LS_CEIL_DIV(strips, warps), op.value_heads, runs), warps * WARP, sizeof(scan_memory)},
        scan_chunks, op, plan);
}

/* Runs the three kernels on the plan's first `count` chunks. */
static void run_round(ls_cuda *cuda, const ls_gated_delta &op, chunk_plan &plan, int count) {
    int runs = 0;
    for (int i = 0; i < count; i++)
        if (i == 0 || plan.chunks[i].span != plan.chunks[i - 1].span)
            plan.run_starts[runs++] = i;
    plan.run_starts[runs] = count;
    dim3 blocks(op.value_heads, count);
    launch(cuda, {blocks, CHUNK_THREADS, sizeof(prepare_memory)}, prepare_chunks, op, plan);
    launch_scan(cuda, op, plan, runs);
    launch(cuda, {blocks, CHUNK_THREADS}, norm_outputs, op, plan);
}

void ls_cuda_chunked_delta(ls_cuda *cuda, const ls_batch *batch, const ls_gated_delta *op) {
    chunk_plan plan = {batch->spans, (prepared_chunk *)cuda->scratch, {}, {}};
    int fitting = (int)(cuda->scratch_bytes / (op->value_heads * sizeof(prepared_chunk)));
    int capacity = LS_MIN(fitting, chunk_plan::MAX_CHUNKS), count = 0;
    auto add_chunk = [&](int span, int position, int rows) {
        if (count == capacity) {
            run_round(cuda, *op, plan, count);
            count = 0;
        }
        plan.chunks[count++] = {position, (uint16_t)rows, (uint16_t)span};
    };
    for (int i = batch->decode_spans; i < batch->span_count; i++) {
        const ls_row_span &span = batch->host_spans[i];
        if (span.slot == LS_PADDING)
            continue;
        if (span.position > 0 && op->states.shape.drafts > 0)
            add_chunk(i, span.position, /* rows */ 0);
        for (int position = span.position, end = position + span.rows; position < end;) {
            int limit = position < span.snapshot_position ? span.snapshot_position : end;
            int rows = LS_MIN(limit - position, CHUNK);
            add_chunk(i, position, rows);
            position += rows;
        }
    }
    if (count > 0)
        run_round(cuda, *op, plan, count);
}
