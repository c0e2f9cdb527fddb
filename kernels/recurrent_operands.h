/* The recurrent state of a Gated DeltaNet layer, and the arguments of the operation that advances
 * it. The conventions are those of operands.h.
 *
 * A sequence has a state for each value head of each layer, and heads share nothing. It consists of
 * - the delta rule's matrix, after some number of tokens, which are called applied;
 * - that number;
 * - the inputs of the latest tokens: those that the convolution still needs, and those of drafts.
 *
 * Drafts are not applied by the step that verifies them. The sequence's next span, whose position
 * says how many were accepted, applies those before its own rows. So a step reads and writes the
 * matrix once, and nothing has to be undone. A state that a decode span of r rows at position p
 * has written can be continued from any position from p + 1 to p + r, and so can a copy of it. */
#ifndef LOCKSTEP_KERNELS_RECURRENT_OPERANDS_H
#define LOCKSTEP_KERNELS_RECURRENT_OPERANDS_H

#include <math.h>

#include "kernels/operands.h"

enum {
    LS_CONV_TAPS = 4,         /* the convolution's kernel size; a shorter one is padded in front */
    LS_MAX_STATE_WIDTH = 128, /* the widest key or value */
    /* States are cut into tiles of this many fp32 elements, to fit the blocks of the page pool. */
    LS_STATE_TILE = 128,
};

/* The size of one head's state. */
typedef struct {
    int key_width, value_width; /* multiples of LS_HEAD_TILE */
    int drafts; /* the most draft tokens in a span; 0 without speculative decoding */
} ls_state_shape;

/* Where the parts of a head's state begin, in elements. The matrix, [key_width][value_width] in an
 * order that the back end chooses, comes first. `inputs` and `gates` are ring buffers, in which the
 * token at position p has the entry p % ring_size. */
typedef struct {
    int ring_size;
    int channels; /* of the convolution: the head's query, key and value */
    int inputs;   /* [ring_size][channels]: the convolution's inputs */
    int gates;    /* [ring_size][2]: a draft's decay (or its logarithm) and beta */
    int applied;  /* an int32: the number of applied tokens */
    int tiles;    /* of the whole state */
} ls_state_layout;

LS_INLINE ls_state_layout ls_lay_out_state(ls_state_shape shape) {
    ls_state_layout layout;
    layout.ring_size = LS_CONV_TAPS - 1 + shape.drafts;
    layout.channels = 2 * shape.key_width + shape.value_width;
    layout.inputs = shape.key_width * shape.value_width;
    layout.gates = layout.inputs + layout.ring_size * layout.channels;
    layout.applied = layout.gates + 2 * layout.ring_size;
    layout.tiles = LS_CEIL_DIV(layout.applied + 1, LS_STATE_TILE);
    return layout;
}

/* Returns how many accepted drafts a span at `position` has to apply first. A count that cannot be
 * right gives 0, so that benchmarks may decode from states that no prefill has written. */
LS_INLINE int ls_unapplied_drafts(ls_state_shape shape, int position, int32_t applied) {
    uint32_t count = (uint32_t)position - (uint32_t)applied;
    return count <= (uint32_t)LS_MIN(shape.drafts, position) ? (int)count : 0;
}

/* One layer's states. All the states that a rank holds for a sequence form one array of tiles,
 * [layer][head][tile], which is stored in pages of the KV cache's pool. It fills the first page's
 * block in every plane, then the second page's, and so on. Memory that has not been written may
 * hold anything, including NaN. */
typedef struct {
    ls_state_shape shape;
    ls_page_pool pool; /* a block has room for at least one tile */
    int first_tile;    /* of this layer's first head */
    /* [slot][table_width]: the pages of each sequence's states, and the pages to which its span's
     * snapshot goes. Both are filled before the step's first operation. Entries that the span does
     * not need may be garbage. */
    const int32_t *page_table, *snapshot_table;
    int table_width;
} ls_states;

LS_INLINE int ls_tiles_per_block(ls_page_pool pool) {
    return (int)(pool.block_bytes / (LS_STATE_TILE * sizeof(float)));
}

/* Returns the pages that hold `tiles` tiles. It reads only the pool's planes and block size. */
LS_INLINE int ls_state_pages(ls_page_pool pool, int tiles) {
    return LS_CEIL_DIV(tiles, pool.planes * ls_tiles_per_block(pool));
}

/* Returns the address of a tile of one head's state, which is aligned to 32 bytes. `pages` is the
 * sequence's row of either table. */
LS_INLINE float *ls_state_tile_at(const ls_states *states, const int32_t *pages, int head,
                                  int tile) {
    ls_page_pool pool = states->pool;
    int index = states->first_tile + head * ls_lay_out_state(states->shape).tiles + tile;
    int block = index / ls_tiles_per_block(pool), tile_in_block = index % ls_tiles_per_block(pool);
    size_t block_in_pool = (size_t)(block % pool.planes) * pool.pages + pages[block / pool.planes];
    return (float *)((char *)pool.data + block_in_pool * pool.block_bytes) +
           (size_t)tile_in_block * LS_STATE_TILE;
}

/* Everything between the input projections and the output projection of a Gated DeltaNet layer.
 * For each token and value head, with the head's matrix S:
 *
 *     q, k, v = silu(causal depthwise convolution of the projected q, k, v)
 *     q, k    = query_scale * l2norm(q), l2norm(k)
 *     decay   = exp(-exp(a_log) * softplus(a + dt_bias))
 *     beta    = sigmoid(b)
 *     S       = decay * S
 *     S       = S + outer(k, beta * (v - k S))
 *     output  = norm(q S) * silu(z)
 *
 * where l2norm(x) = x / sqrt(sum(x^2) + LS_L2_NORM_EPSILON). Value head h uses query and key head
 * (group_offset + h) / group, so a rank may hold only a part of its first and last groups.
 *
 * A span at position 0 starts from zeros, whatever its pages hold. Any other span continues the
 * state in its pages, and updates it in place. A prefill span, too, may have accepted drafts to
 * apply first. If it has a `snapshot_position`, it also writes the state as it is at that position
 * to the pages of `snapshot_table`. No two spans have a page in common, and the states were last
 * written before the step's first operation. The batch's own page table and stripe are not used.
 *
 * A NaN in a head's q, k, v, a or b makes that head's output NaN in that row, and unspecified in
 * later rows. It never reaches an earlier row, a snapshot from before it, or a span that continues
 * from before it.
 *
 * Decode spans are computed in fp32. For prefill spans, a back end that is not deterministic may
 * use the chunked form of the delta rule, and round the operands of its matrix products to bf16.
 * The matrix stays fp32 from one chunk to the next. On a deterministic device, no bit depends on
 * drafts or snapshots either. */
typedef struct {
    int key_heads, value_heads; /* both may be 0, and then nothing is done */
    int group;                  /* value heads for each key head */
    int group_offset;
    /* [row][qkvz_stride]: the query heads, the key heads, the value heads, and z for each value
     * head. The stride is a multiple of LS_HEAD_TILE. */
    const float *qkvz;
    int qkvz_stride;
    /* [row][ba_stride]: b for each value head, and then a for each. It need not be aligned. */
    const float *ba;
    int ba_stride;
    /* [LS_CONV_TAPS][the columns of `qkvz` before z]. The last tap is for the token itself. */
    const float *conv_weights;
    const float *a_log, *dt_bias; /* [value_heads] */
    float query_scale;
    ls_norm norm; /* an RMSNorm, whose gain is [value_width] and the same for all heads */
    ls_states states;
    ls_bf16 *output;   /* [row][output_stride]: the value heads, and then zeros */
    int output_stride; /* a multiple of LS_HEAD_TILE */
} ls_gated_delta;

#define LS_L2_NORM_EPSILON 1e-6F

/* Returns the logarithm of a token's decay, which flash-linear-attention calls g. */
LS_INLINE float ls_log_decay(float a, float a_log, float dt_bias) {
    float x = a + dt_bias;
    return -expf(a_log) * (x > 20 ? x : log1pf(expf(x)));
}

#endif
