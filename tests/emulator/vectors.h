/* SIMD types and attributes for the emulator's few hot loops. */
#ifndef LOCKSTEP_TESTS_EMULATOR_VECTORS_H
#define LOCKSTEP_TESTS_EMULATOR_VECTORS_H

#ifdef __x86_64__
#define FOR_EACH_VECTOR_WIDTH __attribute__((target_clones("avx512f", "fma", "default")))
#else
#define FOR_EACH_VECTOR_WIDTH
#endif

/* These loops skip the sanitizers, since their operands were bounds-checked as a whole. */
#define HOT_LOOP FOR_EACH_VECTOR_WIDTH __attribute__((no_sanitize("address", "undefined")))

typedef float floats16 __attribute__((vector_size(64), aligned(4), may_alias));
typedef unsigned words16 __attribute__((vector_size(64), aligned(2), may_alias));

/* The first and the second bf16 of each word. */
#define LOW_HALVES(words) ((floats16)((words) << 16))
#define HIGH_HALVES(words) ((floats16)((words)&0xffff0000U))

#endif
