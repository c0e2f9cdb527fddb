/* The kinds of input to the fused linear kernel. For each, a warp copies 32 columns (a chunk) of
 * every token into a stage of its ring buffer, and turns them into MMA operands (see matmul.cuh).
 *
 * A group is eight tokens, and lane 4g + t handles columns 8t to 8t + 7 of a group's token g.
 * `area` is the chunk's place in shared memory. A quad is four floats, a gain is a norm's weight,
 * and a sublayer is the attention or MLP whose output is added to the residual. */
#ifndef LOCKSTEP_KERNELS_CUDA_LINEAR_INPUTS_CUH
#define LOCKSTEP_KERNELS_CUDA_LINEAR_INPUTS_CUH

#include "kernels/cuda/matmul.cuh"
#include "kernels/cuda/norms.cuh"

/* The fused kernel's operands: a linear layer, optionally after adding a sublayer's output to
 * the residual (see ls_sublayer_linear), or for one token's routed experts. */
struct fused_op : ls_linear {
    ls_add_sublayer sublayer;
    float *sum;
    const ls_routed_expert *routed; /* see ls_cuda_linear_routed; or NULL, with a top_k of 1 */
    int top_k;
};

struct chunk_position {
    int column;
    bool in_first_tile; /* of the whole matrix, so true in only one block */
};

/* Input that is already bf16. In shared memory it is laid out like the weights. */
template <int GROUPS>
struct bf16_input {
    static constexpr int TOKEN_GROUPS = GROUPS;
    static constexpr bool NORMED = false, SCALES_IN_EPILOGUE = false;
    const ls_bf16 *first_token;

    static int chunk_bytes(int tokens) { return LS_CEIL_DIV(tokens, GROUP) * GROUP_BYTES; }

    /* Points at the lane's columns of its token in the first group. */
    __device__ explicit bf16_input(const fused_op &op)
        : first_token(op.input + lane_index() / 4 * op.weights.columns + lane_index() % 4 * 8) {}

    /* Starts copying every token's chunk at `column`, or zeros if the chunk is not `present`. */
    __device__ void fetch(char *area, const ls_linear &op, int column, bool present) const {
#pragma unroll
        for (int i = 0; i < GROUPS; i++)
            if (i * GROUP + lane_index() / 4 < op.tokens)
                copy_async((uint4 *)area + i * WARP + lane_index(),
                           first_token + (i * GROUP * op.weights.columns + column), present);
    }

    /* Does nothing, since this input needs no norm. */
    LS_DEVICE void compute_statistics(const fused_op &, float *) {}

    /* Returns the lane's MMA operand for a group of tokens. */
    LS_DEVICE uint4 fragment(const char *area, const fused_op &, chunk_position, int group,
                             float &) {
        return ((const uint4 *)area)[group * WARP + lane_index()];
    }
};

enum norm_form { RMS_NORM, LAYER_NORM, SUBLAYER_AND_RMS_NORM };

/* Input that is the fp32 residual, normed on the fly. A stage holds one chunk of several
 * vectors, each copied by eight lanes: the gain and the tokens, then either LayerNorm's bias, or
 * the sublayer norm's gain and the sublayer's output for each token.
 *
 * RMSNorm's scale can be applied in the epilogue. The scales of LayerNorm and of the sublayer's
 * norm cannot, since something is added after them. So every block first computes the statistics
 * of those rows for itself. */
template <norm_form FORM>
struct normed_input {
    static constexpr int TOKEN_GROUPS = 1;
    static constexpr bool NORMED = true, SCALES_IN_EPILOGUE = FORM != LAYER_NORM;
    static constexpr bool ADDS_SUBLAYER = FORM == SUBLAYER_AND_RMS_NORM;
    static constexpr int COPIES = 3, QUADS = CHUNK / 4;
    const float *sources[COPIES];
    row_statistics statistics = {}; /* of the token in the lane's fragments */

    /* The number of vectors in a stage: the gain and the tokens, plus either LayerNorm's bias, or
     * the sublayer's gain and its output for each token. */
    LS_INLINE constexpr int vectors(int tokens) {
        return ADDS_SUBLAYER ? 2 * (1 + tokens) : 1 + tokens + (FORM == LAYER_NORM);
    }

    static int chunk_bytes(int tokens) {
        static_assert(vectors(ADDS_SUBLAYER ? (int)LS_SUBLAYER_LINEAR_ROWS : GROUP) <= 4 * COPIES,
                      "every vector needs eight lanes to copy it");
        return vectors(tokens) * CHUNK * sizeof(float);
    }

    /* Finds where this lane copies from: eight lanes share a vector, so each of the warp's COPIES
     * copies covers four vectors. It runs before wait_for_previous_kernel(), and prefetches the
     * gain, which the weights have evicted from L2 since the last step. */
    __device__ explicit normed_input(const fused_op &op) {
#pragma unroll
        for (int i = 0; i < COPIES; i++)
            sources[i] = vector_at(op, LS_MIN(4 * i + lane_index() / 8, vectors(op.tokens) - 1)) +
                         lane_index() % 8 * 4;
        if (warp_index() == 0)
            prefetch_bytes(op.norm.gain, op.weights.columns * sizeof(float));
    }

    __device__ void fetch(char *area, const ls_linear &op, int column, bool present) const {
#pragma unroll
        for (int i = 0; i < COPIES; i++)
            if (4 * i + lane_index() / 8 < vectors(op.tokens))
                copy_async((float4 *)area + i * WARP + lane_index(), sources[i] + column, present);
    }

    /* Computes the norm's statistics with the whole block, for all tokens at once: each token gets
     * the same few lanes of every warp. `shared_sums` is shared memory with one float per thread.
     * Plain RMSNorm needs none here, since its scale is applied in the epilogue. */
    __device__ __forceinline__ void compute_statistics(const fused_op &op, float *shared_sums) {
        if (FORM == RMS_NORM)
            return;
        int lanes = WARP, warps = blockDim.x / WARP;
        while (lanes * op.tokens > WARP)
            lanes /= 2;
        auto sum_threads = [&](float thread_sum) {
            shared_sums[threadIdx.x] = sum_lanes(thread_sum, lanes);
            __syncthreads();
            float sum = 0;
            for (int warp = 0; warp < warps; warp++)
                sum += shared_sums[warp * WARP + lane_index()];
            __syncthreads();
            return sum;
        };
        int token = LS_MIN(lane_index() / lanes, op.tokens - 1);
        row_statistics row = compute_row_statistics(
            ADDS_SUBLAYER ? op.sublayer.norm : op.norm,
            ADDS_SUBLAYER ? sublayer_row(op, token) : residual_row(op, token), op.weights.columns,
            warp_index() * lanes + lane_index() % lanes, warps * lanes, sum_threads);
        int owner_lane = LS_MIN(lane_index() / 4, op.tokens - 1) * lanes;
        statistics = {ADDS_SUBLAYER ? 0 : __shfl_sync(ALL_LANES, row.mean, owner_lane),
                      __shfl_sync(ALL_LANES, row.scale, owner_lane)};
    }

    /* Returns the lane's MMA operand, eight normed columns of its token, and adds their squares to
     * `squares`. With SCALES_IN_EPILOGUE they are only multiplied by the gain, and the epilogue
     * divides by the RMS. With ADDS_SUBLAYER the sublayer's normed output is added first. */
    __device__ __forceinline__ uint4 fragment(const char *area, const fused_op &op,
                                              chunk_position place, int, float &squares) const {
        const float4 *gain = (const float4 *)area + lane_index() % 4 * 2;
        const float4 *token_quads = gain + LS_MIN(1 + lane_index() / 4, op.tokens) * QUADS;
        /* The distance from the gain to the first vector after the tokens. */
        int extra_offset = (1 + op.tokens) * QUADS;
        uint2 halves[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            float4 x = token_quads[i];
            if (ADDS_SUBLAYER) {
                x = add_sublayer_output(op.sublayer, x,
                                        normed_quad(token_quads[extra_offset + i], statistics,
                                                    gain[extra_offset + i], {}));
                store_new_residual(op, place, i, x);
            }
            squares += square_sum(x);
            halves[i] = pack_bf16x4(
                SCALES_IN_EPILOGUE
                    ? float4{x.x * gain[i].x, x.y * gain[i].y, x.z * gain[i].z, x.w * gain[i].w}
                    : normed_quad(x, statistics, gain[i], gain[extra_offset + i]));
        }
        return {halves[0].x, halves[0].y, halves[1].x, halves[1].y};
    }

  private:
    LS_DEVICE const float *sublayer_row(const fused_op &op, int token) {
        return op.sublayer.sublayer + token * op.weights.columns;
    }

    /* The source of vector number `vector` of a stage. The gain comes first, then the tokens'
     * residuals, and then either LayerNorm's bias, or the sublayer's gain and its output for each
     * token. */
    LS_DEVICE const float *vector_at(const fused_op &op, int vector) {
        if (FORM == RMS_NORM || vector <= op.tokens)
            return vector == 0 ? op.norm.gain : residual_row(op, vector - 1);
        if (FORM == LAYER_NORM)
            return op.norm.bias;
        int token = vector - op.tokens - 2;
        return token < 0 ? op.sublayer.norm.gain : sublayer_row(op, token);
    }

    /* Stores the first or second `half` of the lane's eight columns of the new residual, in
     * `op.sum`. Every block computes it, but only the block with the matrix's first tile stores
     * it. */
    LS_DEVICE void store_new_residual(const fused_op &op, chunk_position place, int half,
                                      float4 sum) {
        int token = lane_index() / 4, column = place.column + lane_index() % 4 * 8 + half * 4;
        if (place.in_first_tile && token < op.tokens)
            *(float4 *)(op.sum + (token * op.weights.columns + column)) = sum;
    }
};

#endif
