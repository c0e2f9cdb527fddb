/* Norms and activation functions, computed one SIMD vector at a time. */
#ifndef LOCKSTEP_KERNELS_CPU_NORM_ACTIVATION_H
#define LOCKSTEP_KERNELS_CPU_NORM_ACTIVATION_H

#include "kernels/cpu/vector.h"
#include "kernels/operands.h"

/* An array to be normalised, with the statistics that the norm needs. `prepare_norm` computes them,
 * and `load_normed` then reads the normalised elements. */
typedef struct {
    ls_norm norm;
    const float *values;
    float mean, scale;
} norm_input;

/* Returns the vector at element `i` minus the mean, with zeros past the norm's width. */
VECTOR_INLINE vec_f32 load_centred(const norm_input *x, int i) {
    return blend(lane_indices() < x->norm.width - i, load(x->values + i) - x->mean, splat(0));
}

/* Computes the statistics for normalising `values`: RMSNorm's, or LayerNorm's if the norm has a
 * bias. A norm without a gain (weight) does nothing. */
VECTOR_INLINE norm_input prepare_norm(ls_norm norm, const float *values) {
    norm_input x = {.norm = norm, .values = values, .mean = 0, .scale = 1};
    if (!norm.gain)
        return x;
    vec_f32 sums = {0}, squares = {0};
    if (norm.bias) {
        for (int i = 0; i < norm.width; i += LANES)
            sums += load_centred(&x, i);
        x.mean = sum_of_lanes(sums) / (float)norm.width;
    }
    for (int i = 0; i < norm.width; i += LANES)
        squares += load_centred(&x, i) * load_centred(&x, i);
    x.scale = 1 / sqrtf(sum_of_lanes(squares) / (float)norm.width + norm.epsilon);
    return x;
}

/* Returns the normalised vector at element `i`. Elements past the norm's width are unchanged. */
VECTOR_INLINE vec_f32 load_normed(const norm_input *x, int i) {
    vec_f32 raw = load(x->values + i);
    if (!x->norm.gain)
        return raw;
    vec_f32 result = (raw - x->mean) * x->scale * load(x->norm.gain + i);
    if (x->norm.bias)
        result += load(x->norm.bias + i);
    return blend(lane_indices() < x->norm.width - i, result, raw);
}

/* Returns normalised element `i` alone. */
VECTOR_INLINE float normed_element(const norm_input *x, int i) {
    if (!x->norm.gain || i >= x->norm.width)
        return x->values[i];
    float result = (x->values[i] - x->mean) * x->scale * x->norm.gain[i];
    return x->norm.bias ? result + x->norm.bias[i] : result;
}

/* Returns x * sigmoid(y). The clamp on y keeps the exponential finite. */
VECTOR_INLINE vec_f32 times_sigmoid(vec_f32 x, vec_f32 y) {
    return x / (1 + vector_exp2(-LOG2_E * vector_max(splat(-87), y)));
}

/* Returns cap * tanh(x / cap), using tanh(u) = 2 * sigmoid(2u) - 1. Near zero that subtraction
 * would lose precision, so the Taylor series is used there instead. */
VECTOR_INLINE vec_f32 soft_cap(vec_f32 x, float cap) {
    vec_f32 u = x * (1 / cap), square = u * u;
    vec_f32 series = ((-17.0F / 315 * square + 2.0F / 15) * square - 1.0F / 3) * square + 1;
    return blend(square < 0.0625F, x * series, times_sigmoid(splat(2 * cap), 2 * u) - cap);
}

/* The exact (erf) GELU. The normal distribution's tail is computed with Abramowitz and Stegun's
 * formula 7.1.26, which is accurate to 1e-7. */
VECTOR_INLINE vec_f32 gelu(vec_f32 x) {
    vec_f32 t = 1 / (1 + 0.231641888F * vector_abs(x));
    vec_f32 series = (0.530702714F * t - 0.726576013F) * t + 0.710706871F;
    series = ((series * t - 0.142248368F) * t + 0.127414796F) * t;
    vec_f32 tail = series * vector_exp2(-0.5F * LOG2_E * x * x);
    return x * blend(x < 0, tail, 1 - tail);
}

VECTOR_INLINE vec_f32 activate(ls_activation activation, vec_f32 x) {
    if (activation == LS_GELU)
        return gelu(x);
    if (activation == LS_GELU_TANH) /* the usual tanh approximation, written with a sigmoid */
        return times_sigmoid(x, 1.59576912F * (x + 0.044715F * x * x * x));
    return times_sigmoid(x, x); /* SiLU */
}

/* Combines an expert's gate projection `y` with its up projection, as ls_gate describes. */
VECTOR_INLINE vec_f32 apply_gate(ls_gate gate, vec_f32 y, vec_f32 up) {
    if (gate.limit == 0)
        return activate(gate.activation, y) * up;
    vec_f32 limit = splat(gate.limit);
    y = blend(y > limit, limit, y);
    up = blend(up > limit, limit, blend(up < -limit, -limit, up));
    return times_sigmoid(y, gate.alpha * y) * (up + 1);
}

#endif
