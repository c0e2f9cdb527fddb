/* Norming a row of fp32 by many threads, which read it again from cache for each pass. */
#ifndef LOCKSTEP_KERNELS_CUDA_NORMS_CUH
#define LOCKSTEP_KERNELS_CUDA_NORMS_CUH

#include "kernels/cuda/kernel.cuh"

constexpr int NORM_THREADS = 256;

template <typename Map>
LS_DEVICE float4 map_quad(float4 x, Map map) {
    return {map(x.x, 0), map(x.y, 1), map(x.z, 2), map(x.w, 3)};
}

/* What a norm takes off a row's numbers, and what it then multiplies them by. */
struct row_measure {
    float mean, scale;
};

/* The thread takes quads first, first + stride, ..., and sum_threads() adds what the row's threads
 * found. LayerNorm takes the mean off before it squares, since the mean may dwarf the rest. */
template <typename Sum>
LS_DEVICE row_measure measure_row(const ls_norm &norm, const float *row, int columns, int first,
                                  int stride, Sum sum_threads) {
    constexpr int LOADS = 8; /* that share a round trip to L2 */
    auto sum_over_row = [&](auto term) {
        float sum = 0;
#pragma unroll 1
        for (int i = first; i < columns / 4; i += LOADS * stride) {
            float4 quads[LOADS];
#pragma unroll
            for (int k = 0, at = i; k < LOADS; k++, at += stride)
                quads[k] = at < columns / 4 ? ((const float4 *)row)[at] : float4{};
#pragma unroll
            for (int k = 0; k < LOADS; k++)
                sum += term(quads[k], 4 * (i + k * stride));
        }
        return sum_threads(sum);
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

LS_DEVICE float4 normed_quad(float4 x, row_measure row, float4 gain, float4 bias) {
    const float gains[] = {gain.x, gain.y, gain.z, gain.w};
    const float biases[] = {bias.x, bias.y, bias.z, bias.w};
    return map_quad(
        x, [&](float n, int j) { return (n - row.mean) * row.scale * gains[j] + biases[j]; });
}

/* The new residual, given the normed branch. */
LS_DEVICE float4 with_branch(const ls_add_sublayer &op, float4 residual, float4 normed) {
    const float sublayer[] = {normed.x, normed.y, normed.z, normed.w};
    return map_quad(residual, [&](float x, int j) {
        return (x + op.sublayer_scale * sublayer[j]) * op.sum_scale;
    });
}

/* Calls store(i, quad) for the thread's quads of the normed row, by a whole block. It takes
 * REDUCTION_BYTES of shared memory. */
template <typename Store>
LS_DEVICE void norm_row(const ls_norm &norm, const float *row, int columns, Store store) {
    row_measure measure = measure_row(norm, row, columns, threadIdx.x, blockDim.x,
                                      [](float sum) { return sum_block(sum); });
    for (int i = threadIdx.x; i < columns / 4; i += blockDim.x) {
        float4 y = ((const float4 *)row)[i];
        if (norm.gain)
            y = normed_quad(y, measure, ((const float4 *)norm.gain)[i],
                            norm.bias ? ((const float4 *)norm.bias)[i] : float4{});
        store(i, y);
    }
}

LS_DEVICE void norm_to_bf16(const ls_norm &norm, const float *row, int columns, ls_bf16 *normed) {
    norm_row(norm, row, columns, [&](int i, float4 y) { ((uint2 *)normed)[i] = pack_quad(y); });
}

#endif
