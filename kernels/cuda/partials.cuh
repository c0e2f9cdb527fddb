/* Merges partial attention results over disjoint sets of keys. Each thread handles four columns
 * of a head. */
#ifndef LOCKSTEP_KERNELS_CUDA_PARTIALS_CUH
#define LOCKSTEP_KERNELS_CUDA_PARTIALS_CUH

#include "kernels/cuda/kernel.cuh"

/* The maximum of no scores. With minus infinity, a difference of two maxima would be NaN. */
constexpr float NO_MAX_SCORE = -1e30F;

/* `values` and `sum` are sums of weights 2^(score - max_score). */
struct partial_attention {
    float4 values;
    float max_score, sum;
};

LS_DEVICE partial_attention empty_partial() {
    return {{}, NO_MAX_SCORE, 0};
}

LS_DEVICE partial_attention combine(partial_attention a, partial_attention b) {
    float max_score = fmaxf(a.max_score, b.max_score), p = fast_exp2(a.max_score - max_score),
          q = fast_exp2(b.max_score - max_score);
    return {{a.values.x * p + b.values.x * q, a.values.y * p + b.values.y * q,
             a.values.z * p + b.values.z * q, a.values.w * p + b.values.w * q},
            max_score,
            a.sum * p + b.sum * q};
}

/* combine_parts() merges read(i) for i = first, first + stride, ... below `end`, with this many
 * loads in flight. */
constexpr int PARTIAL_LOADS = 4;

template <typename Read>
LS_DEVICE partial_attention combine_parts(int first, int stride, int end, Read read) {
    partial_attention merged = empty_partial();
    for (; first < end; first += stride * PARTIAL_LOADS) {
        partial_attention loaded[PARTIAL_LOADS];
#pragma unroll
        for (int i = 0; i < PARTIAL_LOADS; i++)
            loaded[i] = first + i * stride < end ? read(first + i * stride) : empty_partial();
#pragma unroll
        for (partial_attention part : loaded)
            merged = combine(merged, part);
    }
    return merged;
}

/* Divides the values by the sum, so that max_score becomes the base-2 log-sum-exp. Without any
 * key, the result is zeros and minus infinity. */
LS_DEVICE partial_attention normalized(partial_attention b) {
    float scale = b.sum == 0 ? 0 : 1 / b.sum;
    return {{b.values.x * scale, b.values.y * scale, b.values.z * scale, b.values.w * scale},
            b.max_score + log2f(b.sum),
            1};
}

LS_DEVICE void store_values(ls_bf16 *to, partial_attention b) {
    *(uint2 *)to = pack_bf16x4(b.values);
}

#endif
