/* The gated delta rule on one head's matrix, in its two forms.
 *
 * The matrix is stored as [strip][key][column]. A strip is two vectors' worth of value columns, or
 * one at the end of an odd width. Columns do not depend on each other, so a strip stays in L1 while
 * it takes all the tokens of a call. */
#ifndef LOCKSTEP_KERNELS_CPU_DELTA_RULE_H
#define LOCKSTEP_KERNELS_CPU_DELTA_RULE_H

#include "kernels/cpu/isa.h"

enum { CHUNK_TOKENS = 32 };

/* The chunked form is compiled only with the bf16 dot product, without which it is the slower. */
#ifdef __AVX512BF16__
enum { HAS_DELTA_CHUNK = true };
#else
enum { HAS_DELTA_CHUNK = false };
#endif

typedef struct {
    float decay, beta;
} delta_gates;

/* One token's operands for one head, after the convolution and the L2 norms. */
typedef struct {
    _Alignas(CACHE_LINE_BYTES) float query[LS_MAX_STATE_WIDTH];
    float key[LS_MAX_STATE_WIDTH];
    float value[LS_MAX_STATE_WIDTH];
    float output[LS_MAX_STATE_WIDTH];
    delta_gates gates;
} delta_token;

/* Applies `count` tokens to the matrix in `tiles`, one by one in fp32, and writes their outputs. No
 * bit depends on how the tokens are divided among calls. Meanwhile it prefetches the matrix in
 * `next_tiles`. */
void ISA(delta_rule)(ls_state_shape shape, float *const *tiles, float *const *next_tiles,
                     delta_token *tokens, int count);

/* Does the same for up to CHUNK_TOKENS tokens at once, with matrix products that round their
 * operands to bf16. The matrix must consist of whole strips. */
void ISA(delta_chunk)(ls_state_shape shape, float *const *tiles, delta_token *tokens, int count);

#endif
