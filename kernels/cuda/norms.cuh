/* RMSNorm and LayerNorm of one fp32 row by many threads, which reread the row from cache for each
 * pass; and writing and reading a prenorm (ls_prenorm). A quad is four consecutive floats.
 *
 * A norm with a bias is LayerNorm, one with only a gain is RMSNorm, and one without a gain does
 * nothing. */
#ifndef LOCKSTEP_KERNELS_CUDA_NORMS_CUH
#define LOCKSTEP_KERNELS_CUDA_NORMS_CUH

#include "kernels/cuda/kernel.cuh"

constexpr int NORM_THREADS = 256;

/* Applies map(element, its index in the quad) to each of four floats. */
template <typename Map>
LS_DEVICE float4 map_quad(float4 x, Map map) {
    return {map(x.x, 0), map(x.y, 1), map(x.z, 2), map(x.w, 3)};
}

/* Applies map(a's element, b's element) to each of four pairs. */
template <typename Map>
LS_DEVICE float4 map_quads(float4 a, float4 b, Map map) {
    return {map(a.x, b.x), map(a.y, b.y), map(a.z, b.z), map(a.w, b.w)};
}

/* The launch of a kernel that works through rows a quad at a time. Block x has row x. With few rows
 * latency matters, so gridDim.y blocks share a row, although each reads all of it for a norm. */
static inline launch_shape row_blocks(int rows, int columns) {
    constexpr int FEW_ROWS = 16;
    int blocks_per_row = rows <= FEW_ROWS ? LS_CEIL_DIV(columns, 4 * NORM_THREADS) : 1;
    return {dim3(rows, blocks_per_row), NORM_THREADS, REDUCTION_BYTES};
}

/* The column of a thread's first quad in such a kernel, and the distance to its next. */
LS_DEVICE int first_row_column() {
    return 4 * (blockIdx.y * NORM_THREADS + threadIdx.x);
}

LS_DEVICE int row_column_stride() {
    return 4 * gridDim.y * NORM_THREADS;
}

/* Multiplies four values, in place, by the sigmoids of `gates`. */
LS_DEVICE void apply_sigmoid_gates(ls_bf16 *values, float4 gates) {
    uint2 packed = *(const uint2 *)values;
    auto gated = [](float value, float gate) { return value * sigmoid(gate); };
    *(uint2 *)values = pack_bf16x4(map_quads(unpack_bf16(packed.x, packed.y), gates, gated));
}

/* The mean that a norm subtracts from a row (0 for RMSNorm), and the factor that it then
 * multiplies by. */
struct row_statistics {
    float mean, scale;
};

/* A whole block calls this, with REDUCTION_BYTES of shared memory. LayerNorm subtracts the mean
 * before squaring, since the mean may be far larger than the deviations. */
LS_DEVICE row_statistics block_row_statistics(const ls_norm &norm, const float *row, int columns) {
    constexpr int LOADS = 8; /* loads that share one round trip to L2 */
    int stride = blockDim.x;
    auto sum_over_row = [&](auto term) {
        float sum = 0;
#pragma unroll 1
        for (int i = threadIdx.x; i < columns / 4; i += LOADS * stride) {
            float4 quads[LOADS];
#pragma unroll
            for (int k = 0, at = i; k < LOADS; k++, at += stride)
                quads[k] = at < columns / 4 ? ((const float4 *)row)[at] : float4{};
#pragma unroll
            for (int k = 0; k < LOADS; k++)
                sum += term(quads[k], 4 * (i + k * stride));
        }
        return sum_block(sum);
    };
    if (!norm.gain)
        return {0, 1};
    float mean = 0;
    if (norm.bias)
        mean = sum_over_row([](float4 x, int) { return x.x + x.y + x.z + x.w; }) / norm.width;
    float squares = sum_over_row([&](float4 x, int column) {
        return square_sum(
            map_quad(x, [&](float n, int j) { return column + j < norm.width ? n - mean : 0; }));
    });
    return {mean, norm_scale(norm, squares)};
}

LS_DEVICE float normed_element(float x, row_statistics statistics, float gain, float bias) {
    return (x - statistics.mean) * statistics.scale * gain + bias;
}

/* Returns a row's quad at `column`, after the norm. */
LS_DEVICE float4 normed_quad(const ls_norm &norm, const float *row, row_statistics statistics,
                             int column) {
    float4 x = *(const float4 *)(row + column);
    if (!norm.gain)
        return x;
    float4 gain = *(const float4 *)(norm.gain + column);
    float4 bias = norm.bias ? *(const float4 *)(norm.bias + column) : float4{};
    const float gains[] = {gain.x, gain.y, gain.z, gain.w};
    const float biases[] = {bias.x, bias.y, bias.z, bias.w};
    return map_quad(
        x, [&](float n, int j) { return normed_element(n, statistics, gains[j], biases[j]); });
}

/* Norms a row with a whole block, which has REDUCTION_BYTES of shared memory. */
LS_DEVICE void norm_to_bf16(const ls_norm &norm, const float *row, int columns, ls_bf16 *normed) {
    row_statistics statistics = block_row_statistics(norm, row, columns);
    for (int column = 4 * threadIdx.x; column < columns; column += 4 * blockDim.x)
        *(uint2 *)(normed + column) = pack_bf16x4(normed_quad(norm, row, statistics, column));
}

/* Writes the prenorm of four columns of the residual, `x`, given their gains. A whole warp calls
 * it, in which each eight lanes have LS_TILE consecutive columns of one token. Those that have none
 * are not `present`. */
LS_DEVICE void store_prenorm(const ls_prenorm &to, int columns, int token, int column, float4 x,
                             float4 gain, bool present = true) {
    float squares = sum_lanes(square_sum(x), LS_TILE / 4);
    if (!present)
        return;
    *(uint2 *)(to.values + token * columns + column) =
        pack_bf16x4({x.x * gain.x, x.y * gain.y, x.z * gain.z, x.w * gain.w});
    /* The last tile's other lanes write the zeros that follow its sum. */
    int place = lane_index() % 8, index = (unsigned)column / LS_TILE + place;
    int sums = ls_prenorm_sums(columns);
    if (place == 0 || (column + LS_TILE >= columns && index < sums))
        to.squares[token * sums + index] = place == 0 ? squares : 0;
}

/* The gains of a prenorm's four columns. They may be loaded before wait_for_previous_kernel(). */
LS_DEVICE float4 prenorm_gains(const ls_prenorm &prenorm, int column) {
    return prenorm.gain ? *(const float4 *)(prenorm.gain + column) : float4{1, 1, 1, 1};
}

/* Finds 1 / RMS, the factor on the products of a prenorm's values, for COUNT tokens at once. A
 * whole warp calls it, in which each eight lanes have the tokens first, first + stride, and so on.
 * Those from `tokens` on are ignored. The order of the additions depends on `columns` alone. */
template <int COUNT>
LS_DEVICE void prenorm_scales(float (&scales)[COUNT], const ls_prenorm &prenorm,
                              const ls_norm &norm, int columns, int first, int stride, int tokens) {
    constexpr int LOADS = 4; /* for each token, in one round trip to L2 */
    int quads = ls_prenorm_sums(columns) / 4;
    float squares[COUNT] = {};
#pragma unroll 1
    for (int start = lane_index() % 8; start < quads; start += 8 * LOADS) {
        float4 loaded[COUNT * LOADS];
#pragma unroll
        for (int i = 0; i < COUNT * LOADS; i++) {
            int token = first + i / LOADS * stride, quad = start + i % LOADS * 8;
            loaded[i] = token < tokens && quad < quads
                            ? ((const float4 *)prenorm.squares)[token * quads + quad]
                            : float4{};
        }
#pragma unroll
        for (int i = 0; i < COUNT * LOADS; i++)
            squares[i / LOADS] += (loaded[i].x + loaded[i].y) + (loaded[i].z + loaded[i].w);
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        scales[i] = norm_scale(norm, sum_lanes(squares[i], 8));
}

#endif
