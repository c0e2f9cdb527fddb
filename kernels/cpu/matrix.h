/* The product of a weight matrix (weights.h) with a block of tokens, one strip of STRIP_WIDTH
 * outputs at a time.
 *
 * The tokens are first packed into panels of up to PANEL_ROWS tokens, in the form that the matrix's
 * format needs, and in the order of its stored columns. */
#ifndef LOCKSTEP_KERNELS_CPU_MATRIX_H
#define LOCKSTEP_KERNELS_CPU_MATRIX_H

#include "kernels/cpu/weights.h"

/* One token's input to a matrix: `bf16` if that is set, and otherwise fp32 values after a norm. */
typedef struct {
    const ls_bf16 *bf16;
    const float *values;
    ls_norm norm;
} token_input;

/* Up to BLOCK_TOKENS rows of activations, packed into panels. */
typedef struct {
    void *panels;
    int tokens;
    bool deterministic; /* if set, a token's results do not depend on the number of tokens */
} token_block;

/* Returns the tokens in each of a block's panels but the last. The panels are about equally full,
 * since one with few tokens has too few sums to hide the multipliers' latency, and too little time
 * for its share of the prefetching. */
static inline int tokens_per_panel(token_block block) {
    return LS_CEIL_DIV(block.tokens, LS_CEIL_DIV(block.tokens, PANEL_ROWS));
}

/* Returns a token's row among the panels, each of which has room for PANEL_ROWS. */
static inline int packed_row(token_block block, int token) {
    return token / tokens_per_panel(block) * PANEL_ROWS + token % tokens_per_panel(block);
}

/* The most room that a packed activation takes, in any format. */
enum { MAX_PACKED_BYTES = sizeof(float) };

/* Packs `input` for `matrix`, as token `token` of the block. */
void ISA(pack_token)(token_block, int token, const ls_matrix *matrix, const token_input *input);

/* Computes sums[token] = weights * activations[token] + bias for one strip. `bias` may be NULL.
 * `next` is the strip that this thread will probably multiply next, in a matrix of the same shape.
 * The start of that strip is prefetched as this one ends. */
void ISA(multiply_strip)(const weight_strip *weights, const weight_strip *next, const float *bias,
                         token_block, strip_sums *sums);

/* A run is the rows of some consecutive strips. */
typedef struct {
    int first, end;
} row_run;

/* Returns run `index` of the `count` nearly equal runs into which `rows` rows are divided. */
static inline row_run run_at(int rows, int index, int count) {
    int64_t strips = rows / STRIP_WIDTH;
    return (row_run){(int)(strips * index / count) * STRIP_WIDTH,
                     (int)(strips * (index + 1) / count) * STRIP_WIDTH};
}

/* A gated matrix has the gate's rows and then the up projection's, and every jump between the two
 * halves costs bandwidth. So a thread multiplies a run of one half and then the same run of the
 * other. This returns the number of runs in a half: a multiple of `multiple` if there are enough
 * strips, and so many that a run's strips times `tokens` are at most BLOCK_TOKENS. */
int ISA(gate_run_count)(ls_matrix, int tokens, int multiple);

/* Multiplies by a run of the gate and of the up projection, into `gates` and `ups`, which are
 * [strip][token]. `bias` is the whole matrix's, or NULL. The strip `next` is prefetched. */
void ISA(multiply_gate_and_up)(const ls_matrix *, row_run, const weight_strip *next,
                               const float *bias, token_block, strip_sums *gates, strip_sums *ups);

/* Returns whether an elementwise pass over this many activations is worth several threads. */
static inline bool is_worth_threading(int tokens, int columns) {
    return tokens * columns > 32768;
}

#endif
