/* SIMD types and attributes for the emulator's few hot loops. */
#ifndef LOCKSTEP_TESTS_EMULATOR_VECTORS_H
#define LOCKSTEP_TESTS_EMULATOR_VECTORS_H

#ifdef __x86_64__
#define FOR_EACH_VECTOR_WIDTH __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FOR_EACH_VECTOR_WIDTH
#endif

/* These loops skip the sanitizers, since their operands were bounds-checked as a whole. */
#define HOT_LOOP FOR_EACH_VECTOR_WIDTH __attribute__((no_sanitize("address", "undefined")))

/* GCC would shuffle wider vectors than AVX2's one element at a time. */
typedef float floats8 __attribute__((vector_size(32), aligned(4), may_alias));
typedef unsigned words8 __attribute__((vector_size(32), aligned(2), may_alias));

/* The first and the second bf16 of each word. */
#define LOW_HALVES(words) ((floats8)((words) << 16))
#define HIGH_HALVES(words) ((floats8)((words)&0xffff0000U))

#endif
