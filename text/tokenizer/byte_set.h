/* A set of byte values, as a bitmap. */
#ifndef LOCKSTEP_TEXT_TOKENIZER_BYTE_SET_H
#define LOCKSTEP_TEXT_TOKENIZER_BYTE_SET_H

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    uint64_t words[4];
} ls_byte_set;

#define LS_ALL_BYTES ((ls_byte_set){{UINT64_MAX, UINT64_MAX, UINT64_MAX, UINT64_MAX}})

static inline bool ls_bytes_has(const ls_byte_set *set, unsigned byte) {
    return set->words[byte / 64] >> byte % 64 & 1;
}

static inline void ls_bytes_add(ls_byte_set *set, int byte) {
    set->words[byte / 64] |= 1ULL << byte % 64;
}

static inline ls_byte_set ls_bytes_or(ls_byte_set a, ls_byte_set b) {
    for (int i = 0; i < 4; i++)
        a.words[i] |= b.words[i];
    return a;
}

static inline ls_byte_set ls_bytes_and(ls_byte_set a, ls_byte_set b) {
    for (int i = 0; i < 4; i++)
        a.words[i] &= b.words[i];
    return a;
}

static inline ls_byte_set ls_bytes_without(ls_byte_set a, ls_byte_set b) {
    for (int i = 0; i < 4; i++)
        a.words[i] &= ~b.words[i];
    return a;
}

/* Returns the set's lowest byte, or -1 if it is empty. */
static inline int ls_bytes_lowest(ls_byte_set set) {
    for (int i = 0; i < 4; i++)
        if (set.words[i])
            return 64 * i + __builtin_ctzll(set.words[i]);
    return -1;
}

#endif
