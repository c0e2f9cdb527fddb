/* The kinds of input to the fused linear kernel. For each, a warp copies 32 columns (a chunk) of
 * every token into a stage of its ring buffer, and turns them into MMA operands (see
 * matmul.cuh). */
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

    __device__ explicit bf16_input(const fused_op &op)
        : first_token(op.input + lane_index() / 4 * op.weights.columns + lane_index() % 4 * 8) {}

    __device__ void fetch(char *area, const ls_linear &op, int column, bool present) const {
#pragma unroll
        for (int i = 0; i < GROUPS; i++)
            if (i * GROUP + lane_index() / 4 < op.tokens)
                copy_async((uint4 *)area + i * WARP + lane_index(),
                           first_token + (i * GROUP * op.weights.columns + column), present);
    }

    LS_DEVICE void compute_statistics(const fused_op &, float *) {}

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

    LS_INLINE constexpr int vectors(int tokens) {
        return ADDS_SUBLAYER ? 2 * (1 + tokens) : 1 + tokens + (FORM == LAYER_NORM);
    }

    static int chunk_bytes(int tokens) {
        static_assert(vectors(ADDS_SUBLAYER ? (int)LS_SUBLAYER_LINEAR_ROWS : GROUP) <= 4 * COPIES,
                      "every vector needs eight lanes to copy it");
        return vectors(tokens) * CHUNK * sizeof(float);
    }

    /* Runs before wait_for_inputs(). It prefetches the gain, which the weights have evicted from
     * L2 since the last step. */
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

    /* Computes the norm's statistics with the whole block, for all tokens at once: each token
     * gets the same few lanes of every warp. `spare` is shared memory with one float per thread. */
    __device__ __forceinline__ void compute_statistics(const fused_op &op, float *spare) {
        if (FORM == RMS_NORM)
            return;
        int lanes = WARP, warps = blockDim.x / WARP;
        while (lanes * op.tokens > WARP)
            lanes /= 2;
        auto sum_threads = [&](float own) {
            spare[threadIdx.x] = sum_lanes(own, lanes);
            __syncthreads();
            float sum = 0;
            for (int warp = 0; warp < warps; warp++)
                sum += spare[warp * WARP + lane_index()];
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

    /* Returns the lane's MMA operand, eight normed columns of its token, and adds their squares
     * to `squares`. */
    __device__ __forceinline__ uint4 fragment(const char *area, const fused_op &op,
                                              chunk_position place, int, float &squares) const {
        const float4 *gain = (const float4 *)area + lane_index() % 4 * 2;
        const float4 *own = gain + LS_MIN(1 + lane_index() / 4, op.tokens) * QUADS;
        int later = (1 + op.tokens) * QUADS; /* from the gain to the vector after the tokens */
        uint2 halves[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            float4 x = own[i];
            if (ADDS_SUBLAYER) {
                x = add_sublayer_output(
                    op.sublayer, x, normed_quad(own[later + i], statistics, gain[later + i], {}));
                store_new_residual(op, place, i, x);
            }
            squares += square_sum(x);
            halves[i] = pack_bf16x4(
                SCALES_IN_EPILOGUE
                    ? float4{x.x * gain[i].x, x.y * gain[i].y, x.z * gain[i].z, x.w * gain[i].w}
                    : normed_quad(x, statistics, gain[i], gain[later + i]));
        }
        return {halves[0].x, halves[0].y, halves[1].x, halves[1].y};
    }

  private:
    LS_DEVICE const float *sublayer_row(const fused_op &op, int token) {
        return op.sublayer.sublayer + token * op.weights.columns;
    }

    /* The source of vector number `vector` of a stage. */
    LS_DEVICE const float *vector_at(const fused_op &op, int vector) {
        if (FORM == RMS_NORM || vector <= op.tokens)
            return vector == 0 ? op.norm.gain : residual_row(op, vector - 1);
        if (FORM == LAYER_NORM)
            return op.norm.bias;
        int token = vector - op.tokens - 2;
        return token < 0 ? op.sublayer.norm.gain : sublayer_row(op, token);
    }

    /* Every block computes the new residual, but only the block with the matrix's first tile
     * stores it. */
    LS_DEVICE void store_new_residual(const fused_op &op, chunk_position place, int half,
                                      float4 sum) {
        int token = lane_index() / 4, column = place.column + lane_index() % 4 * 8 + half * 4;
        if (place.in_first_tile && token < op.tokens)
            *(float4 *)(op.sum + (token * op.weights.columns + column)) = sum;
    }
};

#endif
