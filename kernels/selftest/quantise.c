/* An 8-bit KV cache stores an element as zero_point + scale * q, where q is an int8 or an FP8
 * (e4m3) number. Each vector has its own scale. Keys have a zero point for each element; values
 * have none. */
#include "kernels/selftest/quantise.h"

const char *const kv_type_names[KV_TYPES] = {"bf16", "fp8", "int8"};

/* Returns the distance between adjacent representable values near `number`. e4m3 has three bits of
 * mantissa, and its lowest exponent is -6. */
static double spacing_at(ls_kv_type type, double number) {
    return type == LS_KV_INT8 ? 1 : ldexp(1, ilogb(fmax(fabs(number), 0x1p-6)) - 3);
}

/* Returns `number` after quantisation and dequantisation, with the error that a back end may
 * have. */
static cached_element quantise_and_dequantise(ls_kv_type type, double number, double zero_point,
                                              double scale) {
    double spacing = scale * spacing_at(type, (number - zero_point) / scale);
    double steps = (number - zero_point) / spacing, rounded_offset = rint(steps) * spacing;
    /* A back end may round the dequantised element to bf16, unless it equals its zero point, which
     * is bf16 already. A near tie may be quantised either way in fp32. */
    double bf16_error = rounded_offset ? BF16_ROUNDING * fmax(fabs(zero_point + rounded_offset),
                                                              fabs(rounded_offset))
                                       : 0;
    bool near_tie = 0.5 - fabs(steps - rint(steps)) <= FP32_SLACK * fabs(steps);
    return (cached_element){
        (float)(zero_point + rounded_offset),
        (float)(near_tie ? error_after_rounding(number, 2 * spacing) : bf16_error)};
}

void quantise(cached_element *cached, ls_kv_type type, const float *elements,
              const float *zero_point, int width) {
    float largest = 0;
    for (int i = 0; i < width; i++)
        largest = fmaxf(largest, fabsf(elements[i] - (zero_point ? zero_point[i] : 0)));
    double scale = ls_from_bf16(ls_kv_scale(type, largest));
    for (int i = 0; i < width; i++)
        cached[i] =
            type == LS_KV_BF16
                ? (cached_element){elements[i], 0}
                : quantise_and_dequantise(type, elements[i], zero_point ? zero_point[i] : 0, scale);
}

double quantising_error(ls_kv_type type, double offset, double largest) {
    if (type == LS_KV_BF16)
        return 0;
    double scale = ls_from_bf16(ls_kv_scale(type, (float)largest));
    /* Half a step. In e4m3 that is at most 1/16 of the magnitude, or of the smallest normal one. */
    return type == LS_KV_INT8 ? scale / 2 : fmax(offset, scale * 0x1p-6) / 16;
}
