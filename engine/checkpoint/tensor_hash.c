/* A multilinear hash: the sum, modulo 2^64, of each 32-bit word times an odd random key for its
 * position. That key is the product of two, one for the word's block and one for its place in the
 * block, so the inner loop is a dot product with a small table. Two tensors that differ get the
 * same hash with a probability of about 2^-31 at worst, and never if only one word differs.
 *
 * Hashes such as xxHash do not fit here, because they must see the bytes in order. */
#include "engine/checkpoint/tensor_hash.h"

#include <pthread.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "base/numbers.h"

enum { WORD_BYTES = 4, BLOCK_WORDS = 1024 };
enum { WORD_KEY_SEED = 1, BLOCK_KEY_SEED = 2, COVERAGE_SEED = 3 };

static _Alignas(64) uint32_t word_keys[BLOCK_WORDS];

static void make_word_keys(void) {
    for (int i = 0; i < BLOCK_WORDS; i++)
        word_keys[i] = (uint32_t)ls_random(WORD_KEY_SEED, i) | 1;
}

static uint64_t dot_product(const char *words, const uint32_t *keys, size_t count) {
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t word;
        memcpy(&word, words + i * WORD_BYTES, WORD_BYTES);
        sum += (uint64_t)word * keys[i];
    }
    return sum;
}

#ifdef __x86_64__
/* Returns the sum of words[i] * keys[i], several times as fast as what GCC makes of the plain
 * loop. mul_epu32 multiplies only the even 32-bit lanes, so the odd ones are shifted down for a
 * second product. */
__attribute__((target("avx2"))) static uint64_t
dot_product_avx2(const char *words, const uint32_t *keys, size_t count) {
    enum { LANES = 8 };
    __m256i sums = _mm256_setzero_si256();
    size_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        __m256i word = _mm256_loadu_si256((const void *)(words + i * WORD_BYTES));
        __m256i key = _mm256_loadu_si256((const void *)(keys + i));
        __m256i even = _mm256_mul_epu32(word, key);
        __m256i odd = _mm256_mul_epu32(_mm256_srli_epi64(word, 32), _mm256_srli_epi64(key, 32));
        sums = _mm256_add_epi64(sums, _mm256_add_epi64(even, odd));
    }
    uint64_t parts[4];
    _mm256_storeu_si256((void *)parts, sums);
    return parts[0] + parts[1] + parts[2] + parts[3] +
           dot_product(words + i * WORD_BYTES, keys + i, count - i);
}

/* Returns the sum of words[i] * keys[i], from the even and the odd 32-bit lanes in turn. It leaves
 * its last words to the AVX2 version, so tests on such a processor run all three versions. */
__attribute__((target("avx512f"))) static uint64_t
dot_product_avx512(const char *words, const uint32_t *keys, size_t count) {
    enum { LANES = 16 };
    __m512i sums = _mm512_setzero_si512();
    size_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        __m512i word = _mm512_loadu_si512(words + i * WORD_BYTES);
        __m512i key = _mm512_loadu_si512(keys + i);
        __m512i even = _mm512_mul_epu32(word, key);
        __m512i odd = _mm512_mul_epu32(_mm512_srli_epi64(word, 32), _mm512_srli_epi64(key, 32));
        sums = _mm512_add_epi64(sums, _mm512_add_epi64(even, odd));
    }
    uint64_t parts[8], sum = dot_product_avx2(words + i * WORD_BYTES, keys + i, count - i);
    _mm512_storeu_si512(parts, sums);
    for (int part = 0; part < LS_COUNT(parts); part++)
        sum += parts[part];
    return sum;
}
#endif

/* Hashes `count` words that lie in one block, from the tensor's word `first` on. */
static uint64_t hash_words(size_t first, const char *words, size_t count) {
    uint64_t block_key = ls_random(BLOCK_KEY_SEED, first / BLOCK_WORDS) | 1;
    const uint32_t *keys = word_keys + first % BLOCK_WORDS;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f"))
        return block_key * dot_product_avx512(words, keys, count);
    if (__builtin_cpu_supports("avx2"))
        return block_key * dot_product_avx2(words, keys, count);
#endif
    return block_key * dot_product(words, keys, count);
}

/* Hashes which bytes a range covers, without their contents. The hashes of adjacent ranges add up
 * to that of their union, since the inner terms cancel. */
static uint64_t coverage_of_range(size_t first_byte, size_t end_byte) {
    return ls_random(COVERAGE_SEED, end_byte) - ls_random(COVERAGE_SEED, first_byte);
}

void ls_tensor_hash_add(ls_tensor_hash *hash, size_t first_byte, const void *data, size_t bytes) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_word_keys);
    for (size_t done = 0; done < bytes;) {
        const char *next = (const char *)data + done;
        size_t word = (first_byte + done) / WORD_BYTES, byte = (first_byte + done) % WORD_BYTES;
        size_t words = LS_MIN((bytes - done) / WORD_BYTES, BLOCK_WORDS - word % BLOCK_WORDS);
        if (byte == 0 && words > 0) {
            hash->contents += hash_words(word, next, words);
            done += words * WORD_BYTES;
        } else { /* the piece has only part of this word, so add one byte with zeros around it */
            char padded[WORD_BYTES] = {0};
            padded[byte] = *next;
            hash->contents += hash_words(word, padded, 1);
            done++;
        }
    }
    hash->coverage += coverage_of_range(first_byte, first_byte + bytes);
}

void ls_tensor_hash_merge(ls_tensor_hash *hash, ls_tensor_hash other) {
    hash->contents += other.contents;
    hash->coverage += other.coverage;
}

bool ls_tensor_hash_is_complete(ls_tensor_hash hash, size_t tensor_bytes) {
    return hash.coverage == coverage_of_range(0, tensor_bytes);
}
