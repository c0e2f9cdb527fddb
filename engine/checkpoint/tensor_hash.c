/* A multilinear hash: the sum, modulo 2^64, of each 32-bit word times an odd random key for its
 * position. That key is the product of two, one for the word's block and one for its place in the
 * block, so the inner loop is a dot product with a small table. Two tensors that differ get the
 * same hash with a probability of about 2^-31 at worst, and never if only one word differs.
 *
 * Hashes such as xxHash do not fit here, because they must see the bytes in order. */
#include "engine/checkpoint/tensor_hash.h"

#include <pthread.h>

#include "base/numbers.h"

enum { WORD_BYTES = 4, BLOCK_WORDS = 1024 };
enum { WORD_KEY_SEED = 1, BLOCK_KEY_SEED = 2, COVERAGE_SEED = 3 };

#ifdef __x86_64__
#define FOR_EACH_VECTOR_WIDTH __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FOR_EACH_VECTOR_WIDTH
#endif

static _Alignas(64) uint32_t word_keys[BLOCK_WORDS];

static void make_word_keys(void) {
    for (int i = 0; i < BLOCK_WORDS; i++)
        word_keys[i] = (uint32_t)ls_random(WORD_KEY_SEED, i) | 1;
}

FOR_EACH_VECTOR_WIDTH static uint64_t dot_product(const char *words, const uint32_t *keys,
                                                  size_t count) {
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t word;
        memcpy(&word, words + i * WORD_BYTES, WORD_BYTES);
        sum += (uint64_t)word * keys[i];
    }
    return sum;
}

/* Hashes `count` words that lie in one block, from the tensor's word `first` on. */
static uint64_t hash_words(size_t first, const char *words, size_t count) {
    uint64_t block_key = ls_random(BLOCK_KEY_SEED, first / BLOCK_WORDS) | 1;
    return block_key * dot_product(words, word_keys + first % BLOCK_WORDS, count);
}

/* The hashes of adjacent ranges add up to that of their union, since the inner terms cancel. */
static uint64_t hash_range(size_t first_byte, size_t end_byte) {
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
    hash->coverage += hash_range(first_byte, first_byte + bytes);
}

void ls_tensor_hash_merge(ls_tensor_hash *hash, ls_tensor_hash other) {
    hash->contents += other.contents;
    hash->coverage += other.coverage;
}

bool ls_tensor_hash_is_complete(ls_tensor_hash hash, size_t tensor_bytes) {
    return hash.coverage == hash_range(0, tensor_bytes);
}
