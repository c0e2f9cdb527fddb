/* Integer helpers, bf16 conversion, hashing and random numbers, for both host and GPU code. */
#ifndef LOCKSTEP_BASE_NUMBERS_H
#define LOCKSTEP_BASE_NUMBERS_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define LS_INLINE static __host__ __device__ __forceinline__
#else
#define LS_INLINE static inline
#endif

#define LS_MIN(a, b) ((a) < (b) ? (a) : (b))
#define LS_MAX(a, b) ((a) > (b) ? (a) : (b))
#define LS_CEIL_DIV(a, b) (((a) + (b)-1) / (b))
#define LS_ROUND_UP(a, b) (LS_CEIL_DIV(a, b) * (b))
#define LS_COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

/* A bfloat16: the upper 16 bits of an fp32. */
typedef uint16_t ls_bf16;

/* Reinterprets an fp32 as its 32 bits. */
LS_INLINE uint32_t ls_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Reinterprets 32 bits as an fp32. */
LS_INLINE float ls_bits_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

LS_INLINE float ls_from_bf16(ls_bf16 value) {
    return ls_bits_float((uint32_t)value << 16);
}

/* Rounds to nearest, ties to even. A NaN stays a NaN. */
LS_INLINE ls_bf16 ls_to_bf16(float value) {
    uint32_t bits = ls_float_bits(value);
    uint32_t rounded = bits + 0x7fffU + (bits >> 16 & 1U);
    return (ls_bf16)((bits & 0x7fffffffU) > 0x7f800000U ? 0x7fc0U : rounded >> 16);
}

/* Hashes 64 bits with SplitMix64's finaliser, a bijection in which every input bit affects every
 * output bit. */
LS_INLINE uint64_t ls_mix(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ULL;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebULL;
    return bits ^ bits >> 31;
}

/* Folds `count` bytes into a running hash. The hash is not cryptographic. */
static inline uint64_t ls_digest(uint64_t digest, const void *bytes, size_t count) {
    for (size_t done = 0; done < count; done += sizeof(uint64_t)) {
        uint64_t word = 0;
        memcpy(&word, (const char *)bytes + done, LS_MIN(count - done, sizeof word));
        digest = ls_mix(digest ^ word) + count;
    }
    return digest;
}

/* A counter-based generator (SplitMix64): returns element `counter` of the random stream that `key`
 * selects. */
LS_INLINE uint64_t ls_random(uint64_t key, uint64_t counter) {
    return ls_mix(key + (counter + 1) * 0x9e3779b97f4a7c15ULL);
}

#endif
