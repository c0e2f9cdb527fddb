/* The inner loop of every matrix product outside cuBLAS: a warp copies a slab of weights into
 * shared memory and multiplies it by a few groups of eight tokens.
 *
 * A slab is 64 bytes of each of a tile's rows: one chunk of 32 columns in bf16, two in 8 bits.
 * Weights are the MMA's M side and tokens its N side. Lane 4g + t holds a chunk's columns 8t to
 * 8t + 7 of rows g, g + 8, ... and of tokens g, g + 8, ...; the MMA takes them in another order,
 * the same on both sides, which leaves the sums as they are. In shared memory the lanes' shares
 * follow one another, so reading them meets no bank twice.
 *
 * 8-bit numbers are widened in registers, exactly, and a chunk's scales go on its fp32 sums. */
#ifndef LOCKSTEP_KERNELS_CUDA_PRODUCTS_CUH
#define LOCKSTEP_KERNELS_CUDA_PRODUCTS_CUH

#include "kernels/cuda/pages.cuh"

constexpr int TILE_ROWS = 32, CHUNK = 32;
constexpr int GROUP = 8; /* the rows or tokens in one warp-wide copy */
constexpr int GROUP_BYTES = WARP * sizeof(uint4);
/* A token's sums: the tile's rows, then four numbers that keep eight tokens in different banks. */
constexpr int SUMS_STRIDE = TILE_ROWS + 4;
static_assert(LS_TILE % CHUNK == 0, "no chunk is ragged");

/* In shared memory, each chunk's scales and then the groups of rows. */
template <bool CODED>
struct slab {
    static constexpr int CHUNKS = CODED ? 2 : 1, COLUMNS = CHUNKS * CHUNK;
    static constexpr int NUMBER_BYTES = CODED ? 1 : sizeof(ls_bf16);
    static constexpr int HEAD_BYTES = CODED ? CHUNKS * TILE_ROWS * sizeof(float) : 0;

    LS_INLINE constexpr int bytes(int rows) {
        return HEAD_BYTES + LS_CEIL_DIV(rows, GROUP) * GROUP_BYTES;
    }

    /* The last slab of an 8-bit row may lack its second chunk, which then arrives as zeros. */
    LS_DEVICE bool has_chunk(const ls_matrix &weights, int column, int chunk) {
        return !CODED || column + chunk * CHUNK < weights.columns;
    }
};

/* A matrix is row-major. An 8-bit one is followed by its scales as [run of columns][row], so that
 * those of a slab are neighbours. */
LS_INLINE float *scales_of(const ls_matrix &weights) {
    return (float *)((char *)weights.data + (size_t)weights.rows * weights.columns);
}

/* From a column to its run. */
LS_INLINE int scale_shift(const ls_matrix &weights) {
    return weights.scale_columns >= weights.columns ? 31 : 5 + weights.scale_columns / 64;
}

struct tiling {
    int gated; /* 1 if an output is made of two rows, which are then neighbours in the tile */
    int outputs;
    int scale_shift;
    size_t group_stride_bytes; /* from a lane's row to its next */
};

static inline tiling tiling_of(const ls_matrix &weights, bool gated) {
    size_t row_bytes = weights.columns * (weights.scale_columns ? 1 : sizeof(ls_bf16));
    return {gated, weights.rows >> gated, scale_shift(weights), (GROUP >> gated) * row_bytes};
}

/* Where a lane finds its share of a tile. */
template <bool CODED>
struct tile_source {
    using S = slab<CODED>;
    const char *first_row; /* the lane's, at its place in the first slab */
    int rows_from_first;   /* to the end of the tile */
    int scaled_row;        /* lane 4g + t fetches the scales of the tile's row g + 8t */

    __device__ tile_source(const ls_matrix &weights, const tiling &tiles, int output, int outputs) {
        auto matrix_row = [&](int row) {
            return output + (row >> tiles.gated) + (row & tiles.gated) * tiles.outputs;
        };
        int g = lane_index() / 4, t = lane_index() % 4, rows = outputs * (1 + tiles.gated);
        first_row = (const char *)weights.data +
                    (size_t)matrix_row(g) * weights.columns * S::NUMBER_BYTES + t * sizeof(uint4);
        rows_from_first = rows - g;
        scaled_row = matrix_row(LS_MIN(g + GROUP * t, rows - 1));
    }

    /* In bf16 a lane reads back the very 16 bytes that it copies, which needs no barrier. In 8 bits
     * it does not: a group holds its first chunk, then its second. */
    template <int ROWS>
    __device__ void fetch(char *to, const ls_matrix &weights, const tiling &tiles,
                          int column) const {
        int lane = lane_index(), chunk = lane % 4 / 2;
        int piece = CODED ? chunk * 16 + lane / 4 * 2 + lane % 2 : lane;
        const char *from = first_row + column * S::NUMBER_BYTES;
#pragma unroll
        for (int i = 0; i < ROWS / GROUP; i++, from += tiles.group_stride_bytes)
            if (i * GROUP < rows_from_first)
                copy_async((uint4 *)(to + S::HEAD_BYTES) + i * WARP + piece, from,
                           S::has_chunk(weights, column, chunk));
#pragma unroll
        for (int i = 0; CODED && i < S::CHUNKS; i++) {
            int run = LS_MIN(column + i * CHUNK, weights.columns - 1) >> tiles.scale_shift;
            copy_word_async((float *)to + i * TILE_ROWS + lane,
                            scales_of(weights) + (run * weights.rows + scaled_row));
        }
    }
};

/* Eight e4m3 numbers as bf16, in their order. The shift that puts the seven bits in their place
 * (see byte_code) leaves a copy of the sign in its own. */
LS_DEVICE uint4 widen_weights(uint2 bytes) {
    auto pair = [](uint32_t extended) {
        return multiply_pairs(extended << 4 & 0x87f087f0, code_of(LS_KV_FP8).factor);
    };
    return {pair(extend_bytes<0>(bytes.x)), pair(extend_bytes<2>(bytes.x)),
            pair(extend_bytes<0>(bytes.y)), pair(extend_bytes<2>(bytes.y))};
}

/* A lane's share of the products of ROWS rows with GROUPS groups of tokens. */
template <bool CODED, int ROWS, int GROUPS>
struct tile_sums {
    using S = slab<CODED>;
    /* Empty groups are skipped by runs, within which loads overlap the MMAs before them. */
    static constexpr int RUN_GROUPS = GROUPS > 4 ? 4 : 1;
    float products[GROUPS][ROWS / 16][4] = {};

    /* Adds a slab of `bytes` times tokens_of(chunk, group).
     *
     * Rows and tokens never mix in an MMA. So a lane that has none of its own takes what it finds,
     * which keeps branches out of the loop, and the sums that come of it are dropped. */
    template <typename Tokens>
    __device__ __forceinline__ void add(const char *data, int bytes, int tokens, Tokens tokens_of) {
#pragma unroll
        for (int chunk = 0; chunk < S::CHUNKS; chunk++) {
            uint4 rows[ROWS / GROUP];
#pragma unroll
            for (int i = 0; i < ROWS / GROUP; i++) {
                const char *group =
                    data + LS_MIN(S::HEAD_BYTES + i * GROUP_BYTES, bytes - GROUP_BYTES);
                rows[i] = CODED ? widen_weights(((const uint2 *)group)[chunk * WARP + lane_index()])
                                : ((const uint4 *)group)[lane_index()];
            }
            float4 scales =
                CODED ? ((const float4 *)data)[chunk * GROUP + lane_index() / 4] : float4{};
#pragma unroll
            for (int n = 0; n < GROUPS; n++) {
                if (n > 0 && n % RUN_GROUPS == 0 && n * GROUP >= tokens)
                    break;
                uint4 x = tokens_of(chunk, n);
#pragma unroll
                for (int m = 0; m < ROWS / 16; m++)
                    multiply(products[n][m], rows[2 * m], rows[2 * m + 1], x,
                             m ? float2{scales.z, scales.w} : float2{scales.x, scales.y});
            }
        }
    }

    /* `table` is the warp's [token][SUMS_STRIDE]. */
    __device__ __forceinline__ void publish(float *table, int tokens) const {
        int g = lane_index() / 4, t = lane_index() % 4;
#pragma unroll
        for (int n = 0; n < GROUPS; n++) {
#pragma unroll
            for (int i = 0; i < ROWS / 16 * 4; i++) {
                int token = n * GROUP + 2 * t + i % 2;
                if (token < tokens)
                    table[token * SUMS_STRIDE + i / 2 * GROUP + g] = products[n][i / 4][i % 4];
            }
        }
    }

  private:
    LS_DEVICE void multiply(float (&sums)[4], uint4 upper, uint4 lower, uint4 x, float2 scales) {
        float unscaled[4] = {};
        mma(CODED ? unscaled : sums, {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
        mma(CODED ? unscaled : sums, {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
#pragma unroll
        for (int i = 0; CODED && i < 4; i++)
            sums[i] = fmaf(unscaled[i], i < 2 ? scales.x : scales.y, sums[i]);
    }
};

/* GELU's tanh form is a sigmoid too. */
LS_DEVICE float activated(ls_activation activation, float y) {
    if (activation == LS_GELU)
        return 0.5F * y * (1 + erff(y * 0.707106781F));
    return y * sigmoid(activation == LS_SILU ? y : 1.59576912F * y * (1 + 0.044715F * y * y));
}

LS_DEVICE const float *residual_row(const ls_linear &op, int token) {
    size_t row = op.residual_rows ? op.residual_rows[token] : token;
    return op.residual + row * op.residual_stride;
}

LS_INLINE bool has_activation(const ls_linear &op) {
    return op.epilogue == LS_GATE || op.epilogue == LS_ACTIVATE;
}

/* The output that comes of y, and for a gate of its `up`, before it is stored or added. */
LS_DEVICE float linear_output(const ls_linear &op, int token, int output, float y, float up) {
    if (!has_activation(op))
        return op.cap != 0 && op.epilogue == LS_STORE ? op.cap * tanhf(__fdividef(y, op.cap)) : y;
    if (op.epilogue == LS_ACTIVATE)
        up = op.factors ? op.factors[(size_t)token * op.factor_stride + output] : 1;
    return activated(op.activation, y) * up;
}

#endif
