/* The thin layer over an instruction set: the compiler's vector types, and the few operations for
 * which a set has something better than their plain spelling. */
#ifndef LOCKSTEP_KERNELS_CPU_VECTOR_H
#define LOCKSTEP_KERNELS_CPU_VECTOR_H

#include <math.h>
#include <stdbool.h>

#include "base/numbers.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

/* BAND_ROWS rows of two sums each, and their operands, fill the set's registers. */
#if defined(__AVX512F__)
enum { LANES = 16, BAND_ROWS = 12 };
#elif defined(__AVX2__)
enum { LANES = 8, BAND_ROWS = 5 };
#else
enum { LANES = 4, BAND_ROWS = 4 };
#endif

#define VECTOR_INLINE static inline __attribute__((always_inline))
#define VECTOR_OF(type) __attribute__((vector_size(LANES * sizeof(type)), aligned(1), may_alias))

/* For a loop over registers, whose count is a constant once it is inlined. Given a number, clang
 * unrolls before it inlines, and leaves the registers in memory. */
#ifdef __clang__
#define UNROLLED _Pragma("unroll")
#else
#define UNROLLED _Pragma("GCC unroll 12")
#endif

typedef float floats VECTOR_OF(float);
typedef int32_t masks VECTOR_OF(int32_t); /* a comparison's result: all bits or none */
typedef uint32_t words VECTOR_OF(uint32_t);
typedef ls_bf16 halves VECTOR_OF(ls_bf16);

VECTOR_INLINE floats load(const float *from) {
    return *(const floats *)from;
}

VECTOR_INLINE void store(float *to, floats values) {
    *(floats *)to = values;
}

VECTOR_INLINE floats splat(float value) {
    return value - (floats){0};
}

VECTOR_INLINE masks lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const masks *)numbers;
}

VECTOR_INLINE floats choose(masks mask, floats yes, floats no) {
    return (floats)((mask & (masks)yes) | (~mask & (masks)no));
}

VECTOR_INLINE floats magnitude(floats values) {
    return (floats)((words)values & 0x7fffffff);
}

/* Gives `b` if either is NaN. */
VECTOR_INLINE floats larger(floats a, floats b) {
#if defined(__AVX512F__)
    return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

VECTOR_INLINE bool any(masks mask) {
#if defined(__AVX512F__)
    return _mm512_movepi32_mask((__m512i)mask);
#elif defined(__AVX2__)
    return _mm256_movemask_ps((__m256)mask);
#else
    return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

VECTOR_INLINE floats swap_lanes(floats values, int distance) {
#if defined(__AVX512F__)
    return _mm512_permutexvar_ps((__m512i)(lane_numbers() ^ distance), values);
#elif defined(__AVX2__)
    return _mm256_permutevar8x32_ps(values, (__m256i)(lane_numbers() ^ distance));
#else
    return (floats){values[distance], values[1 ^ distance], values[2 ^ distance],
                    values[3 ^ distance]};
#endif
}

VECTOR_INLINE float lane_sum(floats values) {
    UNROLLED
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        values += swap_lanes(values, distance);
    return values[0];
}

VECTOR_INLINE float lane_max(floats values) {
    UNROLLED
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        values = larger(values, swap_lanes(values, distance));
    return values[0];
}

#define LOG2_E 1.44269504F

/* 2^x within 3e-7, for x up to 126. Below 2^-60 it is 0, so that products never turn subnormal. */
VECTOR_INLINE floats power_of_two(floats x) {
    const float rounder =
        0x1.8p23F + 127; /* adding it leaves x's biased exponent in the low bits */
    floats rounded = x + rounder;
    floats f = x - (rounded - rounder);
    floats series = 1.32764717e-3F * f + 9.67554133e-3F;
    series = ((series * f + 5.55071327e-2F) * f + 2.40221197e-1F) * f + 6.93146967e-1F;
    floats power = (series * f + 1.00000007F) * (floats)((words)rounded << 23);
    return (floats)((masks)power & ~(x < -60));
}

VECTOR_INLINE floats load_bf16(const ls_bf16 *from) {
#if defined(__AVX512F__)
    words wide = (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from));
#elif defined(__AVX2__)
    words wide = (words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from));
#else
    words wide = __builtin_convertvector(*(const halves *)from, words);
#endif
    return (floats)(wide << 16);
}

VECTOR_INLINE void store_bf16(ls_bf16 *to, floats values) {
#ifdef __AVX512BF16__
    *(halves *)to = (halves)_mm512_cvtneps_pbh(values);
#else
    words bits = (words)values;
    words is_nan = (words)((masks)(bits & 0x7fffffff) > 0x7f800000);
    bits = (bits + 0x7fff + (bits >> 16 & 1)) | is_nan;
    *(halves *)to = __builtin_convertvector(bits >> 16, halves);
#endif
}

/* In order. Halves round away from zero. */
VECTOR_INLINE words pair_up(floats first, floats second) {
    return ((words)first + 0x8000) >> 16 | (((words)second + 0x8000) & 0xffff0000);
}

/* Trades the lanes of `a` that have the bit `distance` for the lanes of `b` that lack it. */
VECTOR_INLINE void trade_lanes(floats *a, floats *b, int distance) {
    masks has_bit = (lane_numbers() & distance) != 0;
#if defined(__AVX512F__)
    masks for_a = lane_numbers() ^ (has_bit & (LANES | distance));
    floats traded = _mm512_permutex2var_ps(*a, (__m512i)for_a, *b);
    *b = _mm512_permutex2var_ps(*a, (__m512i)(for_a ^ distance), *b);
#else
    floats traded = choose(has_bit, swap_lanes(*b, distance), *a);
    *b = choose(has_bit, *b, swap_lanes(*a, distance));
#endif
    *a = traded;
}

/* Swaps the middle two of every four bf16. */
VECTOR_INLINE words swap_middles(words pairs) {
#ifdef __AVX2__
    const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15);
#endif
#if defined(__AVX512F__)
    return (words)_mm512_shuffle_epi8((__m512i)pairs, _mm512_broadcast_i32x4(order));
#elif defined(__AVX2__)
    return (words)_mm256_shuffle_epi8((__m256i)pairs, _mm256_broadcastsi128_si256(order));
#else
    words other = (words)swap_lanes((floats)pairs, 1);
    return (words)choose((lane_numbers() & 1) != 0, (floats)(other >> 16 | (pairs & 0xffff0000)),
                         (floats)(other << 16 | (pairs & 0xffff)));
#endif
}

/* Of a square of bf16, LANES on a side: from [i / 2][j][i % 2] to [j / 2][i][j % 2]. */
VECTOR_INLINE void transpose_pairs(const words *from, words *to) {
    floats rows[LANES / 2];
    UNROLLED
    for (int i = 0; i < LANES / 2; i++)
        rows[i] = (floats)swap_middles(from[i]);
    UNROLLED
    for (int distance = 1; distance < LANES / 2; distance *= 2)
        UNROLLED
    for (int i = 0; i < LANES / 2; i++)
        if (!(i & distance))
            trade_lanes(&rows[i], &rows[i + distance], 2 * distance);
    UNROLLED
    for (int i = 0; i < LANES / 2; i++)
        to[i] = (words)rows[i];
}

VECTOR_INLINE floats load_int8(const int8_t *from) {
#if defined(__AVX512F__)
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from)));
#elif defined(__AVX2__)
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from)));
#else
    return (floats){from[0], from[1], from[2], from[3]};
#endif
}

/* An e4m3 number's bits are those of an fp16 that is 256 times smaller, which is what this gives.
 */
VECTOR_INLINE floats load_fp8_over_256(const int8_t *from) {
#if defined(__AVX512F__)
    halves bits = (halves)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
    return _mm512_cvtph_ps((__m256i)(bits << 7 & 0xbf80));
#elif defined(__AVX2__)
    halves bits = (halves)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i *)from));
    return _mm256_cvtph_ps((__m128i)(bits << 7 & 0xbf80));
#else
    words bits = (words)(masks){from[0], from[1], from[2], from[3]};
    return (floats)(bits << 20 & 0x87f00000) * 0x1p112F;
#endif
}

/* Of an 8-bit cache. */
VECTOR_INLINE floats load_codes(const bool fp8, const int8_t *codes) {
    if (fp8)
        return load_fp8_over_256(codes);
    return load_int8(codes);
}

#endif
