/* The first kernel of the chunked delta rule (gated_delta_chunked.cu). It computes all that does
 * not depend on the matrix, for every chunk at once, and leaves it in the scratch.
 *
 * Layout: block (x, y) takes value head x of chunk y. A warp convolves eight tokens. The warps then
 * share out the 16 x 16 blocks of Q K^T and K K^T on or below the diagonal. Last, four lanes solve
 * for each column of T by forward substitution in fp32. T's elements are at most 1, however alike
 * the keys are, whereas the powers of A in a series for the inverse can reach 10^17.
 *
 * Limited by: bandwidth. A head of 128 by 128 reads 96 KiB and writes 58 KiB. The other value heads
 * of its group find the queries and keys in L2, and do not write them, which leaves 32 and 26 KiB.
 * The products are 1.3 MFLOP on the tensor cores, and the solve about 0.2 MFLOP. */
#ifndef LOCKSTEP_KERNELS_CUDA_GATED_DELTA_PREPARE_CUH
#define LOCKSTEP_KERNELS_CUDA_GATED_DELTA_PREPARE_CUH

#include "kernels/cuda/gated_delta.cuh"

constexpr int CHUNK = LS_DELTA_CHUNK_TOKENS;
constexpr int WARP_TOKENS = 8, CHUNK_WARPS = CHUNK / WARP_TOKENS,
              CHUNK_THREADS = CHUNK_WARPS * WARP;

/* The operands of the products are stored in blocks of 16 x 16. */
constexpr int BLOCK_SIZE = 16, TOKEN_BLOCKS = CHUNK / BLOCK_SIZE, KEY_BLOCKS = WIDTH / BLOCK_SIZE;
constexpr int TRIANGLE_BLOCKS = TOKEN_BLOCKS * (TOKEN_BLOCKS + 1) / 2;

/* A block is its four 8 x 8 quarters, the upper two first. Piece i is then the row that lane i
 * passes to ldmatrix, without bank conflicts. */
struct operand_block {
    uint4 pieces[WARP];

    __device__ __forceinline__ ls_bf16 *at(int row, int column) {
        return (ls_bf16 *)&pieces[row / 8 * 16 + column / 8 * 8 + row % 8] + column % 8;
    }
};

/* The index of a block among those on or below the diagonal. */
LS_DEVICE int triangle_index(int row, int column) {
    return row * (row + 1) / 2 + column;
}

/* What the value heads of a group have in common, as [token][key]. */
struct chunk_keys {
    operand_block parts[2][TOKEN_BLOCKS][KEY_BLOCKS]; /* QUERY and KEY */
};

/* What depends on a value head's gates. */
struct chunk_factors {
    operand_block inverse[TRIANGLE_BLOCKS]; /* T, with each block transposed */
    operand_block scores[TRIANGLE_BLOCKS];  /* P */
    float decay_from_start[CHUNK];          /* up to and including each token */
    float decay_to_end[CHUNK];              /* after each token */
};

/* One head of one chunk in the scratch. Only the first head of a group has `keys`. Tokens past the
 * chunk's end are zeros, with a decay of 1. */
struct prepared_chunk {
    chunk_keys keys;
    chunk_factors factors;
    ls_bf16 values[CHUNK][WIDTH]; /* the scan replaces them with its results */
};
static_assert(sizeof(prepared_chunk) == LS_DELTA_CHUNK_BYTES);

/* Consecutive rows of a span. A chunk without rows stands for the accepted drafts before the span,
 * whose number only the GPU knows. */
struct span_chunk {
    int position;
    uint16_t rows, span;
};

/* The chunks of one round of launches. A run is all of them that belong to one span. This is a
 * kernel's argument, so it must leave room for the operation within 4 KiB. */
struct chunk_plan {
    static constexpr int MAX_CHUNKS = 256;
    const ls_row_span *spans;
    prepared_chunk *prepared; /* [chunk][value head] */
    span_chunk chunks[MAX_CHUNKS];
    uint16_t run_starts[MAX_CHUNKS + 1]; /* and then the end of the last run */
};
static_assert(sizeof(ls_gated_delta) + sizeof(chunk_plan) <= 4096 - 64);

/* Returns the first of this rank's value heads that has the same queries and keys as `head`. */
LS_DEVICE int first_head_of_group(const ls_gated_delta &op, int head) {
    return LS_MAX(head - (op.group_offset + head) % op.group, 0);
}

/* Rows are padded, so that neighbouring ones start in different banks. */
struct prepare_memory {
    tile_table state;
    ls_bf16 parts[2][CHUNK][WIDTH + 8];   /* QUERY and KEY */
    float a_transposed[CHUNK][CHUNK + 4]; /* only the blocks on or below A's diagonal are written */
    float log2_decay[CHUNK];              /* from the chunk's start, with the token's own */
    float beta[CHUNK];
    /* For each part, and then for the gates. What is not finite has been replaced by zeros, since
     * even a factor of 0 would carry it into earlier rows. */
    bool is_finite[PARTS + 1][CHUNK];
};

/* Computes one part of the warp's tokens, of the chunk's `count` from position `first` on. */
LS_DEVICE void convolve_tokens(const head_task &task, int first, int count, int part,
                               prepare_memory &shared, prepared_chunk &prepared) {
    int first_token = warp_index() * WARP_TOKENS;
    lane_channels channels = channels_of(task, part);
    float4 weights[LS_CONV_TAPS], inputs[EARLIER_TAPS + WARP_TOKENS];
#pragma unroll
    for (int tap = 0; tap < LS_CONV_TAPS; tap++)
        weights[tap] = load_or_zeros(weights_at(task.op, channels, tap));
#pragma unroll
    for (int i = 0; i < EARLIER_TAPS + WARP_TOKENS; i++) {
        int token = first_token - EARLIER_TAPS + i;
        inputs[i] =
            load_or_zeros(token < count ? inputs_at(task, channels, first + token) : nullptr);
    }
#pragma unroll
    for (int i = 0; i < WARP_TOKENS; i++) {
        int token = first_token + i;
        convolved vector = {{}, true};
        if (token < count)
            vector = convolve(
                task.op, part, [&](int tap) { return weights[tap]; },
                [&](int tap) { return inputs[i + tap]; });
        uint2 packed = vector.is_finite ? pack_bf16x4(vector.elements) : uint2{};
        if (part == VALUE)
            ((uint2 *)prepared.values[token])[lane_index()] = packed;
        else
            ((uint2 *)shared.parts[part][token])[lane_index()] = packed;
        if (lane_index() == 0)
            shared.is_finite[part][token] = vector.is_finite;
    }
}

/* One warp computes the gates, and sums the logarithms of the decays. Every decay that is used is
 * the exponential of a difference that is at most 0, so none can overflow. */
LS_DEVICE void accumulate_decays(const head_task &task, int first, int count,
                                 prepare_memory &shared, chunk_factors &factors) {
    /* A smaller decay forgets no more, and would cost the differences of the sums their bits. */
    constexpr float LEAST_LOG2_DECAY = -40;
    float total = 0;
#pragma unroll 1
    for (int token = lane_index(); token < CHUNK; token += WARP) {
        token_gates gates = token < count ? load_gates(task, first + token) : token_gates{};
        bool is_finite = gates.log_decay <= 0 && gates.beta >= 0;
        float own = is_finite ? fmaxf(gates.log_decay * LOG2_E, LEAST_LOG2_DECAY) : 0;
        float sum = total + warp_prefix_sum(own);
        total = __shfl_sync(ALL_LANES, sum, WARP - 1);
        shared.log2_decay[token] = sum;
        shared.beta[token] = is_finite ? gates.beta : 0;
        shared.is_finite[PARTS][token] = is_finite;
    }
    for (int token = lane_index(); token < CHUNK; token += WARP) {
        factors.decay_from_start[token] = fast_exp2(shared.log2_decay[token]);
        factors.decay_to_end[token] = fast_exp2(total - shared.log2_decay[token]);
    }
}

/* Returns the lane's piece (see operand_block) of a block of the queries or the keys. */
LS_DEVICE const uint4 *piece_of(const prepare_memory &shared, int part, int token_block,
                                int key_block) {
    int lane = lane_index(), token = token_block * BLOCK_SIZE + lane / 16 * 8 + lane % 8;
    return (const uint4 *)&shared.parts[part][token][key_block * BLOCK_SIZE + lane / 8 % 2 * 8];
}

LS_DEVICE void store_keys(const prepare_memory &shared, chunk_keys &keys) {
    static_assert(CHUNK_WARPS == KEY_BLOCKS);
#pragma unroll
    for (int part = QUERY; part <= KEY; part++)
#pragma unroll
        for (int block = 0; block < TOKEN_BLOCKS; block++)
            keys.parts[part][block][warp_index()].pieces[lane_index()] =
                *piece_of(shared, part, block, warp_index());
}

LS_DEVICE bool is_token_finite(const prepare_memory &shared, int token) {
    return shared.is_finite[QUERY][token] && shared.is_finite[KEY][token] &&
           shared.is_finite[VALUE][token] && shared.is_finite[PARTS][token];
}

/* Computes a block of P if `part` is QUERY, and of A if it is KEY. A token that was not finite gets
 * NaN on P's diagonal, which reaches only its own output. */
LS_DEVICE void multiply_by_keys(int part, int row_block, int column_block, prepare_memory &shared,
                                chunk_factors &factors) {
    float products[2][4] = {};
#pragma unroll
    for (int key_block = 0; key_block < KEY_BLOCKS; key_block++) {
        uint4 a = load_matrices(piece_of(shared, part, row_block, key_block));
        uint4 b = load_matrices(piece_of(shared, KEY, column_block, key_block));
        mma(products[0], {a.x, a.z, a.y, a.w}, b.x, b.y);
        mma(products[1], {a.x, a.z, a.y, a.w}, b.z, b.w);
    }
    operand_block &scores = factors.scores[triangle_index(row_block, column_block)];
#pragma unroll
    for (int quarter = 0; quarter < 4; quarter++) {
        int row = quarter / 2 * 8 + lane_index() / 4;
        int column = quarter % 2 * 8 + lane_index() % 4 * 2;
        int token = row_block * BLOCK_SIZE + row;
        float pair[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int other = column_block * BLOCK_SIZE + column + i;
            float decay = fast_exp2(shared.log2_decay[token] - shared.log2_decay[other]);
            pair[i] = other <= token ? decay * products[quarter % 2][quarter / 2 * 2 + i] : 0;
            if (part == KEY)
                shared.a_transposed[other][token] =
                    other < token ? shared.beta[token] * pair[i] : 0;
            else if (other == token && !is_token_finite(shared, token))
                pair[i] = NAN;
        }
        if (part == QUERY)
            *(uint32_t *)scores.at(row, column) = pack_bf16(pair[0], pair[1]);
    }
}

/* Solves (I + A) T = diag(beta). A column's four lanes each have four rows of every block. Once a
 * row is final, its lane hands it to the others, and all subtract it from their later rows. */
LS_DEVICE void solve_for_inverse(int count, const prepare_memory &shared, chunk_factors &factors) {
    int column = threadIdx.x / 4, first_row = threadIdx.x % 4 * 4;
    float rows[TOKEN_BLOCKS][4];
#pragma unroll
    for (int block = 0; block < TOKEN_BLOCKS; block++)
#pragma unroll
        for (int i = 0; i < 4; i++)
            rows[block][i] = block * BLOCK_SIZE + first_row + i == column ? shared.beta[column] : 0;

#pragma unroll
    for (int block = 0; block < TOKEN_BLOCKS; block++) {
#pragma unroll 1
        for (int owner = 0; owner < 4; owner++) {
            int first_solved = block * BLOCK_SIZE + 4 * owner;
            if (first_solved < warp_index() * WARP / 4 || first_solved >= count)
                continue; /* these rows are zeros in all the warp's columns */
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float solved = __shfl_sync(ALL_LANES, rows[block][i], lane_index() / 4 * 4 + owner);
                const float *a_column = shared.a_transposed[first_solved + i] + first_row;
#pragma unroll
                for (int later = block; later < TOKEN_BLOCKS; later++) {
                    float4 a = *(const float4 *)(a_column + later * BLOCK_SIZE);
                    rows[later][0] -= a.x * solved;
                    rows[later][1] -= a.y * solved;
                    rows[later][2] -= a.z * solved;
                    rows[later][3] -= a.w * solved;
                }
            }
        }
        if (int column_block = column / BLOCK_SIZE; column_block <= block) {
            operand_block &to = factors.inverse[triangle_index(block, column_block)];
            *(uint2 *)to.at(column % BLOCK_SIZE, first_row) =
                pack_bf16x4({rows[block][0], rows[block][1], rows[block][2], rows[block][3]});
        }
    }
}

static __global__ void __launch_bounds__(CHUNK_THREADS, 2)
    prepare_chunks(ls_gated_delta op, const __grid_constant__ chunk_plan plan) {
    launch_dependents();
    prepare_memory &shared = *(prepare_memory *)shared_memory();
    span_chunk chunk = plan.chunks[blockIdx.y];
    const head_task task = {op, plan.spans[chunk.span], (int)blockIdx.x, &shared.state};
    prepared_chunk &prepared = plan.prepared[blockIdx.y * op.value_heads + task.head];
    if (chunk.position - EARLIER_TAPS < task.span.position) {
        find_tiles(task, op.states.page_table, shared.state);
        __syncthreads();
    }
    wait_for_previous_kernel();
    int count = chunk.rows > 0 ? chunk.rows : unapplied_drafts(task);
    int first = chunk.position + chunk.rows - count;

    if (warp_index() == CHUNK_WARPS - 1)
        accumulate_decays(task, first, count, shared, prepared.factors);
#pragma unroll 1
    for (int part = 0; part < PARTS; part++)
        convolve_tokens(task, first, count, part, shared, prepared);
    __syncthreads();

    if (task.head == first_head_of_group(op, task.head))
        store_keys(shared, prepared.keys);
#pragma unroll 1
    for (int item = warp_index(); item < 2 * TRIANGLE_BLOCKS; item += CHUNK_WARPS) {
        int row_block = 0, column_block = item / 2;
        while (column_block > row_block)
            column_block -= ++row_block;
        multiply_by_keys(item % 2 ? KEY : QUERY, row_block, column_block, shared, prepared.factors);
    }
    __syncthreads();

    solve_for_inverse(count, shared, prepared.factors);
}

#endif
