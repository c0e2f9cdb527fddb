/* What the operations of kernels.h work on. Pointers are device memory unless they say "host";
 * arrays of numbers start on 64-byte boundaries (16 for vectors of heads). Shapes are written
 * [outer][inner]. */
#ifndef LOCKSTEP_KERNELS_OPERANDS_H
#define LOCKSTEP_KERNELS_OPERANDS_H

#include <stdbool.h>

#include "base/numbers.h"

/* The loader pads with zeros to these multiples, so that no kernel has a ragged edge in a width. */
enum {
    LS_TILE = 32,            /* both sides of a matrix */
    LS_HEAD_TILE = 16,       /* the width of a head */
    LS_MAX_HEAD_WIDTH = 576, /* of a key; a value has at most 512 */
    LS_PAGE_TOKENS = 16,
};

/* rows * columns weights, in an order that is the back end's own. Either side may be 0.
 *
 * They are bf16, or with `scale_columns` e4m3 numbers times an fp32 scale for each row and each
 * `scale_columns` of its columns. That is 32, 64, 128 or at least `columns`. A back end may round
 * the product to bf16, but keeps 8 bits in memory. */
typedef struct {
    void *data;  /* ls_matrix_bytes */
    int rows;    /* outputs */
    int columns; /* inputs */
    int scale_columns;
} ls_matrix;

LS_INLINE int ls_row_scales(ls_matrix matrix) {
    return matrix.scale_columns ? LS_CEIL_DIV(matrix.columns, matrix.scale_columns) : 0;
}

/* It is proportional to the rows, so matrices of one shape can follow one another in a stack. */
LS_INLINE size_t ls_matrix_bytes(ls_matrix matrix) {
    size_t row_bytes = matrix.scale_columns ? matrix.columns + ls_row_scales(matrix) * sizeof(float)
                                            : matrix.columns * sizeof(ls_bf16);
    return matrix.rows * row_bytes;
}

LS_INLINE ls_matrix ls_stacked(ls_matrix first, int index) {
    first.data = (char *)first.data + index * ls_matrix_bytes(first);
    return first;
}

/* Over the first `width` numbers: x * gain / sqrt(mean(x^2) + epsilon). With a bias it is
 * LayerNorm: the mean is taken off x first, and the bias added last. Numbers past `width` stay as
 * they are; except in rope_store they are zero padding, and so are the gain's and the bias's. */
typedef struct {
    const float *gain; /* NULL: no norm */
    int width;
    float epsilon;
    const float *bias; /* only in `linear` */
} ls_norm;

/* Decode spans that follow one another may be a set: they have one phase, and in layers without a
 * window the same keys and values at their first `tokens` positions. Attention may then read those
 * once, through the first one's pages. Zeros: the span is in no set. */
typedef struct {
    int32_t tokens;      /* a multiple of LS_PAGE_TOKENS, and at most any member's position */
    int32_t index, size; /* this span's place in the set, and the spans in it: two or more */
} ls_prefix_group;

/* One sequence's part of a step: consecutive rows of the activations, one for each new token. */
typedef struct {
    int32_t slot; /* its row of the page table */
    int32_t first_row;
    int32_t rows;
    int32_t position;    /* of its first new token; as many tokens are cached already */
    int32_t page_offset; /* see ls_stripe */
    ls_prefix_group prefix_group;
} ls_row_span;

enum {
    /* The slot of rows that only fill a batch up to a captured size. They read and write no cache
     * or slot state. What they leave in their own rows is unspecified and touches no other row. */
    LS_PADDING = -1,
    /* In place of a token: the one that `global_argmax` last chose for the slot. */
    LS_LAST_SAMPLED = -1,
};

typedef struct {
    int32_t token;
    int32_t slot;
    int32_t position;
    int32_t page_offset;
    int32_t frequency_set; /* see ls_rotate */
} ls_row;

/* A team of `cp_size` ranks deals each sequence's pages round: page j is with member
 * (phase + j) % members. A member's page table lists only its own pages, so its keys are a sequence
 * of their own, numbered from 0. Alone, a rank is member 0 of 1 and that number is the position. */
typedef struct {
    int cp_size, cp_rank;
} ls_stripe;

/* How many of the keys before `position` this member has. */
LS_INLINE int ls_keys_before(ls_stripe stripe, int page_offset, int position) {
    if (stripe.cp_size == 1)
        return position;
    /* Counted from one round before the member's first page. */
    int page = position / LS_PAGE_TOKENS +
               (page_offset + stripe.cp_size - 1 - stripe.cp_rank) % stripe.cp_size + 1;
    int round = page / stripe.cp_size;
    return page % stripe.cp_size ? round * LS_PAGE_TOKENS
                                 : (round - 1) * LS_PAGE_TOKENS + position % LS_PAGE_TOKENS;
}

LS_INLINE bool ls_has_key(ls_stripe stripe, int page_offset, int position) {
    return (page_offset + position / LS_PAGE_TOKENS) % stripe.cp_size == stripe.cp_rank;
}

/* The first `decode_spans` spans have one row each, so span i is row i; the rest are prefill chunks
 * of any length. A batch may be a part of a step's, whose spans then
 * keep their rows' numbers and touch no others, and a table_width of 0 gives all slots one table. A
 * graph replays with other contents in `spans` and `rows`, so launches may depend on `host_spans`
 * only past the decode spans. All three arrays and the page table are complete before the step's
 * first operation starts, and constant until its last one ends. */
typedef struct {
    int row_count;
    int span_count;
    int decode_spans;
    const ls_row *rows;
    const ls_row_span *spans;
    const ls_row_span *host_spans; /* host; valid during the call only */
    const int32_t *page_table; /* [slot][table_width]; entries past a sequence's end are garbage */
    int table_width;
    ls_stripe stripe;
} ls_batch;

/* An 8-bit cache keeps a key as anchor + scale * numbers, and a value as scale * numbers. The
 * anchor is the bf16 key of the page's first token; it takes out the large, nearly constant
 * channels that trained models have. Each key and each value has its own bf16 scale, ls_kv_scale of
 * the largest magnitude to be stored, and its numbers are rounded to nearest. Attention may round
 * what it decodes to bf16. */
typedef enum {
    LS_KV_BF16,
    LS_KV_FP8, /* e4m3, up to 448 */
    LS_KV_INT8,
} ls_kv_type;

/* One layer's cache: a block of ls_block_bytes for each head and page, ordered within itself as the
 * back end likes. Unwritten tokens hold anything, NaN included. A page's tokens are first written
 * in order, and a copy of a block may be written on from any token. */
typedef struct {
    void *data;
    int heads;
    size_t head_stride_bytes, page_stride_bytes; /* multiples of 32 */
    int key_width;
    int value_width;
    ls_kv_type type;
    /* MLA: no value is stored or given; it is the start of the (decoded) key. */
    bool latent;
} ls_kv;

LS_INLINE size_t ls_block_bytes(ls_kv kv) {
    size_t numbers = (size_t)LS_PAGE_TOKENS * (kv.key_width + (kv.latent ? 0 : kv.value_width));
    return kv.type == LS_KV_BF16 ? numbers * sizeof(ls_bf16)
                                 : numbers + (kv.key_width + 2 * LS_PAGE_TOKENS) * sizeof(ls_bf16);
}

LS_INLINE char *ls_block_at(ls_kv kv, int head, int page) {
    return (char *)kv.data + head * kv.head_stride_bytes + page * kv.page_stride_bytes;
}

/* Rounded up, so that no number overflows; never zero. */
LS_INLINE ls_bf16 ls_kv_scale(ls_kv_type type, float largest) {
    float scale = largest * (type == LS_KV_FP8 ? 1.0F / 448 : 1.0F / 127);
    return scale < 1e-30F ? ls_to_bf16(1e-30F) : ls_to_bf16(scale * (1 + 1.0F / 128));
}

/* A vector for each row and head. The strides count numbers and are multiples of 8. */
typedef struct {
    ls_bf16 *data;
    size_t row_stride, head_stride;
} ls_vectors;

LS_INLINE ls_bf16 *ls_vector_at(ls_vectors vectors, int row, int head) {
    return vectors.data + row * vectors.row_stride + head * vectors.head_stride;
}

/* output[row] = scale * table[index - first] where the first `count` rows of the bf16 table hold
 * that index, else zeros. The index is the row's token. With `by_position` it is the row's
 * position, and the result is added to the output. */
typedef struct {
    ls_matrix table;
    int first;
    int count;
    float scale;
    bool by_position;
    const int32_t *last_sampled; /* [slot] */
    float *output;               /* [row][table.columns] */
} ls_embed;

/* rotations[row][i] = {cos, sin}(position * frequencies[i]) * amplitude, with that product rounded
 * to fp32, from the row's set of frequencies. */
typedef struct {
    const float *frequencies; /* [set][pairs] */
    int pairs;
    float amplitude;
    float *rotations; /* [row][pairs][2] */
} ls_rotate;

typedef enum { LS_SILU, LS_GELU_TANH, LS_GELU } ls_activation;

typedef enum {
    LS_STORE,    /* fp32 output[token][rows] = y; with a cap, cap * tanh(y / cap) */
    LS_ADD,      /* fp32 output[token][rows] += y; only from `input` */
    LS_GATE,     /* bf16 output[token][rows / 2] = activation(y[i]) * y[rows / 2 + i]; only from
                  * `residual`, and rows / 2 is a multiple of LS_TILE */
    LS_ACTIVATE, /* bf16 output[token][rows] = activation(y), times `factors` if there are any; only
                  * from `residual` */
} ls_epilogue;

/* y = weights * x + bias. x is `input` if that is set. Otherwise it is `residual`, normed if there
 * is a norm, and may be rounded to bf16 before or after the norm's scaling. */
typedef struct {
    ls_matrix weights;
    const float *bias; /* [rows], or NULL */
    int tokens;
    ls_norm norm;
    const float *residual; /* [][residual_stride], of which `columns` are read */
    int residual_stride;
    const int32_t *residual_rows; /* [token], or NULL for 0, 1, 2, ... */
    const ls_bf16 *input;         /* [token][columns] */
    ls_epilogue epilogue;
    ls_activation activation;
    float cap;            /* 0: none */
    const float *factors; /* [token][factor_stride] */
    int factor_stride;
    void *output;
} ls_linear;

/* output(row, head) = ls_stacked(weights, head) * input(row, head), with bf16 weights of at most
 * LS_MAX_HEAD_WIDTH columns. MLA absorbs its up-projections with this. */
typedef struct {
    ls_matrix weights;
    int rows, heads;
    ls_vectors input, output; /* of weights.columns and weights.rows numbers */
} ls_per_head;

/* residual = (residual + sublayer_scale * norm(branch)) * sum_scale, for a branch that is normed or
 * scaled after its all-reduce. */
typedef struct {
    float *residual;       /* [row][columns] */
    const float *sublayer; /* [row][columns] */
    int rows, columns;     /* the columns are a multiple of LS_TILE */
    ls_norm norm;
    float sublayer_scale, sum_scale;
} ls_add_sublayer;

enum { LS_SUBLAYER_LINEAR_ROWS = 4 };

/* `add_sublayer` on 1 to LS_SUBLAYER_LINEAR_ROWS rows, and then `linear` on all of those, which it
 * names as its residual. The residual itself stays as it is, since it is still read while `sum` is
 * written. */
typedef struct {
    ls_add_sublayer sublayer;
    float *sum; /* [row][columns]: the new residual */
    ls_linear linear;
} ls_sublayer_linear;

enum { LS_MAX_EXPERTS = 512, LS_MAX_EXPERTS_PER_TOKEN = 16 };

typedef struct {
    int32_t expert;
    float weight;
} ls_routed_expert;

/* Picks each token's experts. An expert's score is the softmax or the sigmoid of its logit, and its
 * merit that plus its bias. The experts form `groups` equal runs, of which the `kept_groups` best
 * stay: by their best merit, or with `sigmoid` by the sum of their two best. The `top_k` of highest
 * merit among those are taken; lower numbers win ties. A weight is the score, divided by the picks'
 * sum (plus 1e-20) if `normalised`, times `scale`. Whatever the logits, NaN too, a token's picks
 * are distinct experts. */
typedef struct {
    const float *logits; /* [token][stride] */
    int stride;
    int tokens, experts, top_k;
    bool sigmoid, normalised;
    const float *bias;       /* [experts], or NULL */
    int groups, kept_groups; /* at most 32; both 1 without groups */
    float scale;
    ls_routed_expert *output; /* [token][top_k], in any order */
} ls_route;

/* output[token] (+)= the sum over its picks of weight * down * gated, where `gated` is what LS_GATE
 * with silu gives for the expert's gate_up and the normed residual. The output may be the residual.
 * A picked expert's weights are read once for many tokens and the others' not at all. The sum's
 * order is fixed, and launches do not depend on the picks. The experts' width may be 0. */
typedef struct {
    ls_matrix gate_up, down; /* the first of each stack */
    int experts, tokens, top_k;
    const ls_routed_expert *routed; /* [token][top_k] */
    ls_norm norm;
    const float *residual; /* [token][gate_up.columns] */
    bool adds;
    float *output; /* [token][down.rows] */
} ls_experts;

/* Norms each head, rotates each query and key, writes the queries out, and stores the keys and
 * values of the rows whose pages this member has. There may be no query heads, or no KV heads. A
 * span's rows follow one another, so a page's anchor is either cached or `position %
 * LS_PAGE_TOKENS` rows up.
 *
 * Counting from `rotary_start`, pair i < pairs is the numbers i and pairs + i, or if `interleaved`
 * 2i and 2i + 1. No pair lies partly inside a norm's width. */
typedef struct {
    const float *qkv; /* [row][qkv_stride]: the query heads, the key heads, the value heads */
    int qkv_stride;
    int query_heads;
    ls_norm query_norm, key_norm, value_norm; /* gains are as wide as the heads */
    const float *rotations;
    int pairs;
    int rotary_start; /* a multiple of 16 */
    bool interleaved;
    const float *smoothing; /* [query_heads + kv.heads][key_width] factors, applied last; or NULL */
    ls_vectors queries;
    ls_kv kv;
} ls_rope_store;

/* output[i] = the (decoded) key at position first + i of one prefill span's sequence, in a cache of
 * one head; zeros where another member has it. */
typedef struct {
    ls_kv kv;
    int span;
    int first, count; /* `first` is a multiple of LS_PAGE_TOKENS */
    float *output;    /* [count][output_stride]; zeros past key_width */
    int output_stride;
} ls_read_keys;

/* Causal attention for MHA, GQA, MQA and MLA. Query head h reads KV head (group_offset + h) /
 * group, so a rank's first and last groups may be partial. A row at position p sees the keys at
 * positions max(0, p - window + 1) to p; pages wholly before the window may be gone from the table.
 * Softmax weights may be rounded to bf16 before they meet the values. Only this member's keys
 * count; a row that sees none of them gets zeros and a log-sum of minus infinity. */
typedef struct {
    ls_vectors queries;
    int query_heads;
    int group;
    int group_offset;
    ls_kv kv;
    int window; /* 0: none */
    float scale;
    float cap; /* a scaled score s becomes cap * tanh(s / cap); 0: none */
    /* For a cache that has only a segment of the keys: its key i is the sequence's key
     * `segment_first + i`, and it has `segment_keys` of them. Both 0 otherwise. Prefill spans only.
     */
    int segment_first, segment_keys;
    ls_vectors output;
    /* Each output is followed by an fp32: the natural log of the sum of exp(scaled score). */
    bool with_log_sum_exp;
} ls_attention;

enum { LS_LOG_SUM_EXP_ELEMENTS = 8 }; /* the room for that fp32, in bf16 */

/* Joins attention over disjoint sets of keys: a mean of the outputs, weighted by their sums. A row
 * of which no part has seen a key gets zeros and minus infinity. The output may be the first part.
 */
typedef struct {
    ls_vectors parts; /* the first; with log-sums */
    size_t part_stride;
    int part_count;
    int rows, heads, width;
    ls_vectors output;
    bool with_log_sum_exp;
} ls_merge;

/* A whole cache, in device memory or in staging: [plane][page] blocks, each of which holds a
 * head's page of one or more layers. `block_bytes` is a multiple of 32. */
typedef struct {
    void *data;
    int planes, pages;
    size_t block_bytes;
} ls_page_pool;

typedef struct {
    int32_t from, to;
} ls_page_move;

/* words[index] = value */
typedef struct {
    uint64_t index;
    uint32_t value;
} ls_write;

/* The largest operands of a run, which size a back end's workspace. */
typedef struct {
    int rows;  /* also the most tokens of a `linear` */
    int spans; /* also the most draws */
    int matrix_columns;
    int gate_rows; /* of a matrix whose epilogue has an activation */
    int query_heads;
    int head_width;
    int vocabulary;         /* the shard's, padded */
    size_t widened_numbers; /* rows * columns of an 8-bit matrix for `linear`; 0 without any */
    int top_k;              /* 0 without experts */
    int experts, expert_width, hidden;
} ls_limits;

#endif
