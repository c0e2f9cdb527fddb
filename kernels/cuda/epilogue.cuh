/* What a linear layer does with its sums (ls_epilogue), for all the kernels that finish one. */
#ifndef LOCKSTEP_KERNELS_CUDA_EPILOGUE_CUH
#define LOCKSTEP_KERNELS_CUDA_EPILOGUE_CUH

#include "kernels/cuda/norms.cuh"

/* Applies an activation function. GELU's tanh approximation can be written with a sigmoid, like
 * SiLU. 0.7071 is 1 / sqrt(2), and 1.5958 is 2 * sqrt(2 / pi). */
LS_DEVICE float apply_activation(ls_activation activation, float y) {
    if (activation == LS_GELU)
        return 0.5F * y * (1 + erff(y * 0.707106781F));
    return y * sigmoid(activation == LS_SILU ? y : 1.59576912F * y * (1 + 0.044715F * y * y));
}

LS_INLINE bool has_activation(const ls_linear &op) {
    return op.epilogue == LS_GATE || op.epilogue == LS_ACTIVATE;
}

/* The size of one element of the output. */
LS_INLINE size_t output_element_bytes(const ls_linear &op) {
    return has_activation(op) ? sizeof(ls_bf16) : sizeof(float);
}

/* Applies LS_STORE's soft cap, if `cap` is not 0, to four outputs. */
LS_DEVICE float4 soft_capped(float4 y, float cap) {
    if (cap == 0)
        return y;
    return map_quad(y, [&](float sum, int) { return cap * tanhf(__fdividef(sum, cap)); });
}

/* What LS_ACTIVATE multiplies four of a token's activations by. */
LS_DEVICE float4 activation_factors(const ls_linear &op, size_t token, int output) {
    return op.factors ? *(const float4 *)(op.factors + token * op.factor_stride + output)
                      : float4{1, 1, 1, 1};
}

/* Returns activation(y) * by, for four outputs, as bf16. */
LS_DEVICE uint2 activated(ls_activation activation, float4 y, float4 by) {
    auto apply = [&](ls_activation known) {
        return map_quads(y, by, [&](float a, float b) { return apply_activation(known, a) * b; });
    };
    /* One branch serves all four, so that their instructions can interleave. */
    return pack_bf16x4(activation == LS_GELU
                           ? apply(LS_GELU)
                           : apply(activation == LS_SILU ? LS_SILU : LS_GELU_TANH));
}

/* Calls use() with the function that combines a gate's result with an up projection's, as ls_gate
 * describes. So one branch serves all the outputs that use() computes. */
template <typename Use>
LS_DEVICE void with_gate(const ls_gate &gate, Use use) {
    if (gate.limit != 0)
        use([&](float y, float up) {
            y = fminf(y, gate.limit);
            return y * sigmoid(gate.alpha * y) * (fmaxf(fminf(up, gate.limit), -gate.limit) + 1);
        });
    else if (gate.activation == LS_SILU)
        use([](float y, float up) { return apply_activation(LS_SILU, y) * up; });
    else
        use([](float y, float up) { return apply_activation(LS_GELU_TANH, y) * up; });
}

/* Returns the four biases from `index` on, or zeros if `bias` is NULL. */
LS_DEVICE float4 bias_quad(const float *bias, int index) {
    return bias ? *(const float4 *)(bias + index) : float4{};
}

#endif
