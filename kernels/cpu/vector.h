/* A thin SIMD layer over the instruction set being compiled for: the compiler's vector types, and
 * the few operations for which intrinsics beat plain vector code.
 *
 * A vector has LANES lanes. Where no intrinsics are used, LANES is 4. */
#ifndef LOCKSTEP_KERNELS_CPU_VECTOR_H
#define LOCKSTEP_KERNELS_CPU_VECTOR_H

#include <math.h>
#include <stdbool.h>

#include "base/numbers.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

/* LANES is the number of floats in a vector. PANEL_ROWS is the number of rows that the matrix
 * product computes at once: two accumulators for each row, plus the operands, fill the
 * registers. */
#if defined(__AVX512F__)
enum { LANES = 16, PANEL_ROWS = 12 };
#elif defined(__AVX2__)
enum { LANES = 8, PANEL_ROWS = 5 };
#else
enum { LANES = 4, PANEL_ROWS = 4 };
#endif

#define VECTOR_INLINE static inline __attribute__((always_inline))
#define VECTOR_OF(type) __attribute__((vector_size(LANES * sizeof(type)), aligned(1), may_alias))

/* Fully unrolls a loop over an array of registers, whose trip count is constant after inlining.
 * Clang gets no count: with one it would unroll before inlining, and leave the array in memory. */
#ifdef __clang__
#define UNROLLED _Pragma("unroll")
#else
#define UNROLLED _Pragma("GCC unroll 12")
#endif

typedef float vec_f32 VECTOR_OF(float);
typedef int32_t
    vec_mask VECTOR_OF(int32_t); /* a comparison's result: each lane is all ones or zero */
typedef uint32_t vec_u32 VECTOR_OF(uint32_t);
typedef uint16_t vec_u16 VECTOR_OF(uint32_t); /* two halves in each lane */
typedef ls_bf16 vec_bf16 VECTOR_OF(ls_bf16);

VECTOR_INLINE vec_f32 load(const float *from) {
    return *(const vec_f32 *)from;
}

VECTOR_INLINE void store(float *to, vec_f32 values) {
    *(vec_f32 *)to = values;
}

/* Broadcasts a value to all lanes. Subtracting zero keeps the sign of -0, which adding would
 * not. */
VECTOR_INLINE vec_f32 splat(float value) {
    return value - (vec_f32){0};
}

/* Returns {0, 1, ..., LANES - 1}. */
VECTOR_INLINE vec_mask lane_indices(void) {
    static const int32_t indices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const vec_mask *)indices;
}

/* Takes each lane from `yes` where the mask is set, and from `no` elsewhere. */
VECTOR_INLINE vec_f32 blend(vec_mask mask, vec_f32 yes, vec_f32 no) {
    return (vec_f32)((mask & (vec_mask)yes) | (~mask & (vec_mask)no));
}

/* Returns a * b + c, fused wherever the processor can. The compiler may fuse that expression in one
 * inlined copy and not in another, so code whose copies must give the same bits calls this. */
VECTOR_INLINE vec_f32 multiply_add(vec_f32 a, vec_f32 b, vec_f32 c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__FMA__) || defined(__ARM_FEATURE_FMA) || defined(FP_FAST_FMAF)
    return (vec_f32){fmaf(a[0], b[0], c[0]), fmaf(a[1], b[1], c[1]), fmaf(a[2], b[2], c[2]),
                     fmaf(a[3], b[3], c[3])};
#else
    return a * b + c;
#endif
}

VECTOR_INLINE vec_f32 vector_abs(vec_f32 values) {
    return (vec_f32)((vec_u32)values & 0x7fffffff);
}

/* In a lane where either operand is NaN, the result is `b`. */
VECTOR_INLINE vec_f32 vector_max(vec_f32 a, vec_f32 b) {
#if defined(__AVX512F__)
    return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
    return _mm256_max_ps(a, b);
#else
    return blend(a > b, a, b);
#endif
}

/* Returns whether any lane of the mask is set. */
VECTOR_INLINE bool any_lane(vec_mask mask) {
#if defined(__AVX512F__)
    return _mm512_movepi32_mask((__m512i)mask);
#elif defined(__AVX2__)
    return _mm256_movemask_ps((__m256)mask);
#else
    return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

/* Exchanges lane i with lane i ^ distance: one step of a butterfly reduction. */
VECTOR_INLINE vec_f32 swap_lanes(vec_f32 values, int distance) {
#if defined(__AVX512F__)
    return _mm512_permutexvar_ps((__m512i)(lane_indices() ^ distance), values);
#elif defined(__AVX2__)
    return _mm256_permutevar8x32_ps(values, (__m256i)(lane_indices() ^ distance));
#else
    return (vec_f32){values[distance], values[1 ^ distance], values[2 ^ distance],
                     values[3 ^ distance]};
#endif
}

VECTOR_INLINE float sum_of_lanes(vec_f32 values) {
    UNROLLED
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        values += swap_lanes(values, distance);
    return values[0];
}

VECTOR_INLINE float max_of_lanes(vec_f32 values) {
    UNROLLED
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        values = vector_max(values, swap_lanes(values, distance));
    return values[0];
}

#define LOG2_E 1.44269504F

/* Returns 2^x with a relative error below 3e-7, for x up to 126. Results below 2^-60 are flushed to
 * zero, so that products with them never become subnormal. */
VECTOR_INLINE vec_f32 vector_exp2(vec_f32 x) {
    /* Adding this rounds x to an integer, and leaves it in the low bits as a biased exponent. */
    const float rounder = 0x1.8p23F + 127;
    vec_f32 rounded = x + rounder;
    vec_f32 f = x - (rounded - rounder); /* in [-0.5, 0.5]; a polynomial gives 2^f */
    vec_f32 series = 1.32764717e-3F * f + 9.67554133e-3F;
    series = ((series * f + 5.55071327e-2F) * f + 2.40221197e-1F) * f + 6.93146967e-1F;
    vec_f32 power = (series * f + 1.00000007F) * (vec_f32)((vec_u32)rounded << 23);
    return (vec_f32)((vec_mask)power & ~(x < -60));
}

/* Loads LANES bf16 elements as fp32, of which a bf16 is the upper half. */
VECTOR_INLINE vec_f32 load_bf16(const ls_bf16 *from) {
#if defined(__AVX512F__)
    vec_u32 wide = (vec_u32)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from));
#elif defined(__AVX2__)
    vec_u32 wide = (vec_u32)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from));
#else
    vec_u32 wide = __builtin_convertvector(*(const vec_bf16 *)from, vec_u32);
#endif
    return (vec_f32)(wide << 16);
}

/* Rounds to the nearest bf16, with ties to even. NaN stays NaN. */
VECTOR_INLINE void store_bf16(ls_bf16 *to, vec_f32 values) {
#ifdef __AVX512BF16__
    *(vec_bf16 *)to = (vec_bf16)_mm512_cvtneps_pbh(values);
#else
    vec_u32 bits = (vec_u32)values;
    /* A NaN becomes all ones, since rounding could turn it into an infinity. Otherwise, adding just
     * under half a unit, plus the lowest kept bit, rounds ties to even. */
    vec_u32 is_nan = (vec_u32)((vec_mask)(bits & 0x7fffffff) > 0x7f800000);
    bits = (bits + 0x7fff + (bits >> 16 & 1)) | is_nan;
    *(vec_bf16 *)to = __builtin_convertvector(bits >> 16, vec_bf16);
#endif
}

/* Rounds two vectors to bf16, with ties away from zero, and packs them into the low and the high
 * half of each lane. */
VECTOR_INLINE vec_u32 pack_bf16_pairs(vec_f32 first, vec_f32 second) {
    return ((vec_u32)first + 0x8000) >> 16 | (((vec_u32)second + 0x8000) & 0xffff0000);
}

/* Exchanges the lanes of `a` whose index has the bit `distance` set with the lanes of `b` whose
 * index has it clear. This is one step of a transpose. */
VECTOR_INLINE void exchange_lanes(vec_f32 *a, vec_f32 *b, int distance) {
    vec_mask has_bit = (lane_indices() & distance) != 0;
#if defined(__AVX512F__)
    /* In the permutation, indices from LANES up select from `b`. */
    vec_mask for_a = lane_indices() ^ (has_bit & (LANES | distance));
    vec_f32 new_a = _mm512_permutex2var_ps(*a, (__m512i)for_a, *b);
    *b = _mm512_permutex2var_ps(*a, (__m512i)(for_a ^ distance), *b);
#else
    vec_f32 new_a = blend(has_bit, swap_lanes(*b, distance), *a);
    *b = blend(has_bit, *b, swap_lanes(*a, distance));
#endif
    *a = new_a;
}

/* Swaps the middle two of every four bf16 elements. */
VECTOR_INLINE vec_u32 swap_middle_bf16(vec_u32 pairs) {
#ifdef __AVX2__
    const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15);
#endif
#if defined(__AVX512F__)
    return (vec_u32)_mm512_shuffle_epi8((__m512i)pairs, _mm512_broadcast_i32x4(order));
#elif defined(__AVX2__)
    return (vec_u32)_mm256_shuffle_epi8((__m256i)pairs, _mm256_broadcastsi128_si256(order));
#else
    vec_u32 other = (vec_u32)swap_lanes((vec_f32)pairs, 1);
    return (vec_u32)blend((lane_indices() & 1) != 0, (vec_f32)(other >> 16 | (pairs & 0xffff0000)),
                          (vec_f32)(other << 16 | (pairs & 0xffff)));
#endif
}

/* Transposes a LANES by LANES matrix of bf16 whose rows are interleaved in pairs: element (i, j)
 * moves from [i / 2][j][i % 2] to [j / 2][i][j % 2]. */
VECTOR_INLINE void transpose_pairs(const vec_u32 *from, vec_u32 *to) {
    vec_f32 rows[LANES / 2];
    UNROLLED
    for (int i = 0; i < LANES / 2; i++)
        rows[i] = (vec_f32)swap_middle_bf16(from[i]);
    UNROLLED
    for (int distance = 1; distance < LANES / 2; distance *= 2) {
        UNROLLED
        for (int i = 0; i < LANES / 2; i++)
            if (!(i & distance))
                exchange_lanes(&rows[i], &rows[i + distance], 2 * distance);
    }
    UNROLLED
    for (int i = 0; i < LANES / 2; i++)
        to[i] = (vec_u32)rows[i];
}

VECTOR_INLINE vec_f32 load_int8(const int8_t *from) {
#if defined(__AVX512F__)
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from)));
#elif defined(__AVX2__)
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from)));
#else
    return (vec_f32){from[0], from[1], from[2], from[3]};
#endif
}

/* Loads one unsigned byte into each lane. */
VECTOR_INLINE vec_u32 load_bytes(const uint8_t *from) {
#if defined(__AVX512F__)
    return (vec_u32)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)from));
#elif defined(__AVX2__)
    return (vec_u32)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)from));
#else
    return (vec_u32){from[0], from[1], from[2], from[3]};
#endif
}

/* Converts lanes that hold signed integers. */
VECTOR_INLINE vec_f32 int32_to_float(vec_u32 integers) {
    return __builtin_convertvector((vec_mask)integers, vec_f32);
}

/* Stores the low 16 bits of each lane. */
VECTOR_INLINE void store_low_halves(int16_t *to, vec_u32 lanes) {
    *(vec_bf16 *)to = __builtin_convertvector(lanes, vec_bf16);
}

#ifdef __AVX512F__
enum { LOOKS_UP_SIGNED_HALVES = true };
#else
enum { LOOKS_UP_SIGNED_HALVES = false };
#endif

/* Replaces each half of each lane by the table's entry for one of its four nibbles. The entries
 * must not be negative unless LOOKS_UP_SIGNED_HALVES. */
VECTOR_INLINE vec_u32 look_up_halves(const int8_t table[16], vec_u32 halves, int nibble) {
#if defined(__AVX512F__)
    vec_u16 indices = (vec_u16)halves >> 4 * nibble;
    /* The permutation reads five bits of an index, so it gets the table twice. */
    __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table));
    return (vec_u32)_mm512_permutexvar_epi16((__m512i)indices, _mm512_cvtepi8_epi16(entries));
#elif defined(__AVX2__)
    __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table));
    /* The shuffle looks up a nibble of both bytes, so nibbles 0 and 2 share one, as do 1 and 3. */
    vec_u16 indices = (vec_u16)halves >> 4 * (nibble % 2) & 0x0f0f;
    vec_u16 bytes = (vec_u16)_mm256_shuffle_epi8(entries, (__m256i)indices);
    return nibble < 2 ? (vec_u32)(bytes & 0xff) : (vec_u32)(bytes >> 8);
#else
    vec_u32 indices = halves >> 4 * nibble;
    for (int lane = 0; lane < LANES; lane++)
        indices[lane] = table[indices[lane] & 15] | table[indices[lane] >> 16 & 15] << 16;
    return indices;
#endif
}

#ifdef __AVX512VNNI__
enum { HAS_INT16_DOT_PRODUCT = true };
#else
enum { HAS_INT16_DOT_PRODUCT = false };
#endif

/* Adds to each lane the dot product of its two halves of `pairs` with two signed inputs. The halves
 * are below 2^15, and may be negative only with LOOKS_UP_SIGNED_HALVES. The sums are in two's
 * complement. */
VECTOR_INLINE vec_u32 add_int16_products(vec_u32 sums, vec_u32 pairs, const int16_t inputs[2]) {
#ifdef __AVX2__
    int32_t both;
    memcpy(&both, inputs, sizeof both);
#if defined(__AVX512VNNI__)
    sums = (vec_u32)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)pairs, _mm512_set1_epi32(both));
#elif defined(__AVX512F__)
    sums += (vec_u32)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi32(both));
#else
    sums += (vec_u32)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi32(both));
#endif
    /* This keeps the compiler from regrouping the additions, for which it has too few registers. */
    __asm__("" : "+v"(sums));
    return sums;
#else
    return sums + (pairs & 0xffff) * (uint32_t)inputs[0] + (pairs >> 16) * (uint32_t)inputs[1];
#endif
}

/* Loads e4m3 elements, divided by 256. Shifted into place, an e4m3's bits are those of an fp16 that
 * is 256 times smaller, so the hardware's fp16 conversion does the work. The masks keep the sign
 * and the 7 bits of magnitude. The portable code builds an fp32 instead, and 2^112 corrects its
 * exponent's bias from 15 to 127. */
VECTOR_INLINE vec_f32 load_fp8_over_256(const int8_t *from) {
#if defined(__AVX512F__)
    vec_bf16 bits = (vec_bf16)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
    return _mm512_cvtph_ps((__m256i)(bits << 7 & 0xbf80));
#elif defined(__AVX2__)
    vec_bf16 bits = (vec_bf16)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i *)from));
    return _mm256_cvtph_ps((__m128i)(bits << 7 & 0xbf80));
#else
    vec_u32 bits = (vec_u32)(vec_mask){from[0], from[1], from[2], from[3]};
    return (vec_f32)(bits << 20 & 0x87f00000) * 0x1p112F;
#endif
}

/* Loads elements of an 8-bit KV cache, without their scale. FP8 ones come out divided by 256. */
VECTOR_INLINE vec_f32 load_quantised(const bool fp8, const int8_t *from) {
    if (fp8)
        return load_fp8_over_256(from);
    return load_int8(from);
}

#endif
