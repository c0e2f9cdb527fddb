/* The operands of a product, in the form that the instruction set multiplies fastest.
 *
 * A factor is an activation. A lane of `weight_pairs` holds the weights for two consecutive
 * factors. They are loaded from bf16, or from 2 * LANES pairs of e4m3 numbers. Those come out exact
 * and 256 times smaller; only the portable set gets there by multiplying subnormal numbers, which
 * can be slow. */
#ifndef LOCKSTEP_KERNELS_CPU_FACTORS_H
#define LOCKSTEP_KERNELS_CPU_FACTORS_H

#include "kernels/cpu/vector.h"

#ifdef __AVX512BF16__
typedef ls_bf16 factor;
typedef words weight_pairs;

VECTOR_INLINE void store_factors(factor *to, floats values) {
    store_bf16(to, values);
}

VECTOR_INLINE floats load_factors(const factor *from) {
    return load_bf16(from);
}

VECTOR_INLINE floats add_products(floats sums, weight_pairs weights, const factor two[2]) {
    int32_t both;
    memcpy(&both, two, sizeof both);
    return _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh)_mm512_set1_epi32(both));
}

VECTOR_INLINE weight_pairs bf16_pairs(words pairs) {
    return pairs;
}

/* Of numbers that bf16 holds exactly. */
VECTOR_INLINE weight_pairs float_pairs(floats first, floats second) {
    return (words)first >> 16 | (words)second;
}

/* Where a lane's pair is stored, so that interleaving bytes puts it in that lane. */
static inline int fp8_pair_place(int lane) {
    return lane % LANES / 4 * 8 + lane / LANES * 4 + lane % 4;
}

/* The bf16 of e4m3 number n, over 256. Below 8, n is subnormal and bf16 needs it normalised. */
#define FP8_BITS(n)                                                                                \
    ((n) >= 8   ? 0x3800 + 16 * (n)                                                                \
     : (n) >= 4 ? 0x3780 + 32 * (n)                                                                \
     : (n) >= 2 ? 0x3700 + 64 * (n)                                                                \
                : 0x3700 * (n))
#define FP8_BYTE(n, shift) (FP8_BITS(n) >> (shift)&0xff)
#define FP8_4(n, shift)                                                                            \
    FP8_BYTE(n, shift), FP8_BYTE((n) + 1, shift), FP8_BYTE((n) + 2, shift), FP8_BYTE((n) + 3, shift)
#define FP8_16(n, shift)                                                                           \
    FP8_4(n, shift), FP8_4((n) + 4, shift), FP8_4((n) + 8, shift), FP8_4((n) + 12, shift)
#define FP8_64(n, shift)                                                                           \
    FP8_16(n, shift), FP8_16((n) + 16, shift), FP8_16((n) + 32, shift), FP8_16((n) + 48, shift)

/* The low bytes of the 128 magnitudes, then their high bytes. */
_Alignas(64) static const uint8_t fp8_tables[] = {FP8_64(0, 0), FP8_64(64, 0), FP8_64(0, 8),
                                                  FP8_64(64, 8)};

VECTOR_INLINE void load_fp8_pairs(const char *from, weight_pairs *left, weight_pairs *right) {
    const __m512i *tables = (const __m512i *)fp8_tables;
    __m512i codes = _mm512_loadu_si512(from);
    __m512i low = _mm512_permutex2var_epi8(tables[0], codes, tables[1]);
    __m512i high = _mm512_permutex2var_epi8(tables[2], codes, tables[3]);
    high = (__m512i)((words)high | ((words)codes & 0x80808080));
    *left = (words)_mm512_unpacklo_epi8(low, high);
    *right = (words)_mm512_unpackhi_epi8(low, high);
}
#else
typedef float factor;
typedef struct {
    floats first, second;
} weight_pairs;

VECTOR_INLINE void store_factors(factor *to, floats values) {
    store(to, values);
}

VECTOR_INLINE floats load_factors(const factor *from) {
    return load(from);
}

VECTOR_INLINE floats add_products(floats sums, weight_pairs weights, const factor two[2]) {
    sums += weights.first * two[0];
    return sums + weights.second * two[1];
}

VECTOR_INLINE weight_pairs bf16_pairs(words pairs) {
    return (weight_pairs){(floats)(pairs << 16), (floats)(pairs & 0xffff0000)};
}

VECTOR_INLINE weight_pairs float_pairs(floats first, floats second) {
    return (weight_pairs){first, second};
}

static inline int fp8_pair_place(int lane) {
    return lane;
}

typedef int16_t shorts VECTOR_OF(int32_t);

/* Widens the numbers in the high bytes, by way of fp16 as load_fp8_over_256 does. */
VECTOR_INLINE void widen_high_bytes(shorts codes, floats *left, floats *right) {
    shorts bits = codes >> 1 & (int16_t)0xbf80;
#if defined(__AVX512F__)
    *left = _mm512_cvtph_ps(_mm512_castsi512_si256((__m512i)bits));
    *right = _mm512_cvtph_ps(_mm512_extracti64x4_epi64((__m512i)bits, 1));
#elif defined(__AVX2__)
    *left = _mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)bits));
    *right = _mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)bits, 1));
#else
    masks first = {bits[0], bits[1], bits[2], bits[3]}, last = {bits[4], bits[5], bits[6], bits[7]};
    *left = (floats)((words)first << 13 & 0x87f00000) * 0x1p112F;
    *right = (floats)((words)last << 13 & 0x87f00000) * 0x1p112F;
#endif
}

VECTOR_INLINE void load_fp8_pairs(const char *from, weight_pairs *left, weight_pairs *right) {
    words codes = *(const words *)from;
    widen_high_bytes((shorts)(codes << 8), &left->first, &right->first);
    widen_high_bytes((shorts)codes, &left->second, &right->second);
}
#endif

#endif
