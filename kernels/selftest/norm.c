/* An ls_norm normalises a vector's first `width` elements, and `gain` is its weight. It is
 * LayerNorm if it has a bias, RMSNorm if it has only a gain, and no norm if it has neither. */
#include "kernels/selftest/norm.h"

ls_norm random_norm(int width, int columns) {
    if (width == 0)
        return (ls_norm){0};
    float *gain = host_array(columns, sizeof *gain);
    /* Gains are near 1, and every seventh is negative. */
    for (int i = 0; i < width; i++)
        gain[i] = (1 + random_float(0.3)) * (i % 7 == 3 ? -1.0F : 1.0F);
    return (ls_norm){.gain = gain, .width = width, .epsilon = 1e-5F};
}

ls_norm random_layer_norm(int width, int columns) {
    ls_norm norm = random_norm(width, columns);
    norm.bias = memcpy(host_array(columns, sizeof(float)), random_floats(width, 0.5),
                       width * sizeof(float));
    return norm;
}

ls_norm uploaded_norm(ls_norm norm, int columns) {
    norm.gain = uploaded_if_any(norm.gain, columns, sizeof(float));
    norm.bias = uploaded_if_any(norm.bias, columns, sizeof(float));
    return norm;
}

void fill_norm_input(float *elements, int width) {
    double bound = pow(10, random_between(-3, 3));
    for (int i = 0; i < width; i++)
        elements[i] = (0.75F + random_float(0.25)) * (float)(random_between(0, 1) ? bound : -bound);
}

typedef struct {
    double mean; /* 0 for RMSNorm */
    double deviation;
} moments;

static moments mean_and_deviation(const float *elements, ls_norm norm) {
    double mean = 0, variance = 0;
    for (int i = 0; norm.bias && i < norm.width; i++)
        mean += (double)elements[i] / norm.width;
    for (int i = 0; i < norm.width; i++)
        variance += (elements[i] - mean) * (elements[i] - mean) / norm.width;
    return (moments){mean, sqrt(variance + norm.epsilon)};
}

void reference_norm(double *normed, const float *elements, int columns, ls_norm norm) {
    moments m = mean_and_deviation(elements, norm);
    for (int i = 0; i < columns; i++) {
        double bias = norm.bias ? norm.bias[i] : 0;
        if (norm.gain && i < norm.width)
            normed[i] = (elements[i] - m.mean) * norm.gain[i] / m.deviation + bias;
        else
            normed[i] = elements[i];
    }
}

/* Returns the normalised elements, each with a bound on its error once a back end has rounded it to
 * bf16. The bounds allow LayerNorm's bias to be rounded separately, and its mean to be summed in
 * fp32. They are widened to seven standard deviations, as the reference's dot product expects. */
const bounded_value *reference_normed_input(const float *elements, int columns, ls_norm norm) {
    double *normed = host_array(columns, sizeof *normed);
    reference_norm(normed, elements, columns, norm);
    moments m = mean_and_deviation(elements, norm);
    bounded_value *x = host_array(columns, sizeof *x);
    for (int i = 0; i < columns; i++) {
        double bias = norm.bias ? norm.bias[i] : 0;
        double error = BF16_ROUNDING * (fabs(normed[i] - bias) + fabs(bias));
        if (norm.gain)
            error += FP32_SLACK * fabs(m.mean * norm.gain[i]) / m.deviation;
        else if (round_to_bf16(elements[i]) == elements[i])
            error = 0;
        x[i] = (bounded_value){normed[i], SEVEN_SIGMA_FACTOR * error};
    }
    return x;
}
