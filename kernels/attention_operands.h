/* A layer's KV cache, and the arguments of the operations that write and read it. The conventions
 * are those of operands.h. */
#ifndef LOCKSTEP_KERNELS_ATTENTION_OPERANDS_H
#define LOCKSTEP_KERNELS_ATTENTION_OPERANDS_H

#include <math.h>

#include "kernels/operands.h"

/* The element type of a KV cache.
 *
 * An 8-bit cache stores a key as zero_point + scale * elements, and a value as scale * elements.
 * The zero point is the bf16 key of the page's first token. Subtracting it removes the large,
 * nearly constant outlier channels that trained models have. Each key and each value has its own
 * bf16 scale, which is ls_kv_scale of the largest magnitude to be stored, and its elements are
 * rounded to nearest. Attention may round the dequantised elements to bf16. */
typedef enum {
    LS_KV_BF16,
    LS_KV_FP8, /* e4m3, up to 448 */
    LS_KV_INT8,
} ls_kv_type;

/* One layer's KV cache. A head page is one KV head's keys and values for the tokens of one page,
 * in a layout that the back end chooses. Tokens that have not been written may hold anything,
 * including NaN. A page's tokens are first written in order. After a page has been copied, or
 * drafts have been rejected, writing may resume in it from any token. */
typedef struct {
    void *data;
    int heads;
    size_t head_stride_bytes, page_stride_bytes; /* multiples of 32 */
    int key_width;
    int value_width;
    ls_kv_type type;
    /* Set for MLA: values are neither passed in nor stored, because a token's value is the first
     * `value_width` elements of its (dequantised) key, which is wider than that. */
    bool latent;
} ls_kv;

/* Returns the size of one KV head's keys and values for one page of tokens. A latent (MLA) cache
 * stores no values. */
LS_INLINE size_t ls_head_page_bytes(ls_kv kv) {
    size_t elements = (size_t)LS_PAGE_TOKENS * (kv.key_width + (kv.latent ? 0 : kv.value_width));
    if (kv.type == LS_KV_BF16)
        return elements * sizeof(ls_bf16);
    /* One byte for each element, plus the zero point, the key scales and the value scales. */
    return elements + (kv.key_width + 2 * LS_PAGE_TOKENS) * sizeof(ls_bf16);
}

/* Returns the address of one KV head's keys and values in page `page` of the cache. */
LS_INLINE char *ls_head_page_at(ls_kv kv, int head, int page) {
    return (char *)kv.data + head * kv.head_stride_bytes + page * kv.page_stride_bytes;
}

/* An element of a key or value is storable if its magnitude is below this limit, which NaN's is
 * not. Neither rounding nor subtracting a zero point can then make it infinite. */
#define LS_KV_LIMIT 0x1p126F

/* Returns the scale that maps a vector's largest magnitude to the largest FP8 (448) or INT8 (127).
 * It is raised by 1/128, so that rounding it to bf16 cannot make an element overflow, and is never
 * zero. */
LS_INLINE ls_bf16 ls_kv_scale(ls_kv_type type, float largest) {
    float scale = largest * (type == LS_KV_FP8 ? 1.0F / 448 : 1.0F / 127);
    return scale < 1e-30F ? ls_to_bf16(1e-30F) : ls_to_bf16(scale * (1 + 1.0F / 128));
}

/* A rank's query heads, or its key heads. All numbers count the whole model's heads. */
typedef struct {
    int total;
    int first, count; /* those that the rank holds */
    /* Those of them whose squares the rank contributes. Each head is counted by one rank. */
    int first_counted, counted;
    /* An RMSNorm across all `total` heads, or none. Its width is that of all those heads without
     * their padding, but its gain is [count][head_width]. */
    ls_norm norm;
} ls_head_set;

/* Scales queries and keys before `rope_store`, by factors that one head alone does not determine.
 *
 * A norm across heads takes two operations, between which the ranks sum `squares`. Every element
 * is zero on all ranks but one, so that sum is exact, and no bit depends on the number of ranks.
 *
 * `square_heads` writes all of `squares`: for each counted head the sum of its elements' squares,
 * and zeros elsewhere. A row has the queries' entries, then the keys', and then padding.
 *
 * `scale_heads` applies the norms in place. It also multiplies the queries at position p by
 *     1 + position_beta * log(1 + floor(p / position_period))
 * as Llama 4 and Ministral 3 do. It reads `squares` only for a norm. */
typedef struct {
    float *qkv; /* [row][qkv_stride]: the query heads, and then the key heads */
    int qkv_stride;
    int head_width; /* a multiple of LS_HEAD_TILE; any padding is zero */
    ls_head_set queries, keys;
    float *squares; /* [row][squares_stride] */
    int squares_stride;
    float position_beta;
    int position_period; /* 0 if the queries do not depend on their position */
} ls_query_key_scaling;

/* Returns the place, among a row's heads, of the one whose squares go to entry `entry`. It is
 * negative if the rank does not count that head, or if the entry is padding. */
LS_INLINE int ls_head_of_square(const ls_query_key_scaling *op, int entry) {
    bool is_query = entry < op->queries.total;
    ls_head_set set = is_query ? op->queries : op->keys;
    int head = is_query ? entry : entry - op->queries.total;
    if (head < set.first_counted || head >= set.first_counted + set.counted)
        return -1;
    return (is_query ? 0 : op->queries.count) + head - set.first;
}

LS_INLINE float ls_position_factor(const ls_query_key_scaling *op, int position) {
    int periods = op->position_period ? position / op->position_period : 0;
    return 1 + op->position_beta * logf(1 + (float)periods);
}

/* Everything between the QKV projection and attention. It normalises each head, applies RoPE to the
 * queries and keys, writes the queries to `queries`, and stores in the cache the keys and values of
 * the rows whose pages are on this rank. Either head count may be 0.
 *
 * RoPE rotates `pairs` pairs of elements. Counting from `rotary_start`, pair i is elements i and
 * pairs + i, or if `interleaved`, elements 2i and 2i + 1. A pair lies either wholly inside or
 * wholly outside a norm's width.
 *
 * The bits that are stored for a row do not depend on how the rows are divided among calls.
 *
 * A span's rows are consecutive, so the zero point of an 8-bit page is either in the cache already
 * or is the key that lies position % LS_PAGE_TOKENS rows earlier in the batch.
 *
 * If an element of a head's key or value is not storable (LS_KV_LIMIT), the token is stored as
 * invalid: its key gives NaN scores, and its value is finite. Such an element is zero in a zero
 * point. So attention gives NaN for exactly the rows that see the token. A NaN value would reach
 * the earlier rows of its chunk too, as 0 * NaN, and with them pages that other requests share. */
typedef struct {
    const float *qkv; /* [row][qkv_stride]: the query heads, the key heads, the value heads */
    int qkv_stride;
    int query_heads;
    ls_norm query_norm, key_norm, value_norm; /* gains are as wide as the heads */
    const float *rotations;                   /* the output of `rope_table` */
    int pairs;
    int rotary_start; /* a multiple of 16 */
    bool interleaved;
    /* Per-channel smoothing factors, as in SmoothQuant, by which the queries and keys are
     * multiplied last. The shape is [query_heads + kv.heads][key_width]. NULL for none. */
    const float *smoothing;
    ls_vectors queries;
    ls_kv kv;
} ls_rope_store;

/* Reads a prefill span's keys back from a cache that has one head and is not striped. output[i] is
 * the (dequantised) key at position first + i. */
typedef struct {
    ls_kv kv;
    int span;         /* an index into the batch's spans */
    int first, count; /* `first` is a multiple of LS_PAGE_TOKENS */
    float *output;    /* [count][output_stride]; zeros past key_width */
    int output_stride;
} ls_read_keys;

/* Causal paged attention for MHA, GQA, MQA and MLA.
 *
 * Query head h attends to KV head (group_offset + h) / group, so a rank may hold only a part of its
 * first and last GQA groups. A row at position p sees the keys at positions max(0, p - window + 1)
 * to p; pages that lie wholly before the window may be missing from the page table. Only the keys
 * on this CP rank count, and a row that sees none of them gets zeros and a log-sum-exp of
 * -infinity. A back end may round the softmax weights to bf16 before it multiplies the values by
 * them.
 *
 * An attention sink is a learned score that joins each of its head's softmaxes, as if it came from
 * a key whose value is zero. It is neither scaled nor capped, and it counts in the log-sum-exp. So
 * of several results that will be merged, exactly one must be computed with the sinks. */
typedef struct {
    ls_vectors queries;
    int query_heads;
    int group; /* query heads for each KV head */
    int group_offset;
    ls_kv kv;
    int window;         /* the sliding window, in tokens; 0 for none */
    float scale;        /* multiplies each query-key product */
    float cap;          /* soft cap: a scaled score s becomes cap * tanh(s / cap); 0 for none */
    const float *sinks; /* [query_heads], finite; or NULL */
    /* For prefill spans only, the cache may hold just a segment of the sequence: `segment_keys`
     * keys, of which key i is the sequence's key segment_first + i. Both are 0 for an ordinary
     * cache. */
    int segment_first, segment_keys;
    ls_vectors output;
    /* If set, each output vector is followed by its log-sum-exp, which `merge` needs: an fp32 that
     * holds the natural logarithm of the sum of exp(scaled score). */
    bool with_log_sum_exp;
} ls_attention;

enum { LS_LOG_SUM_EXP_ELEMENTS = 8 }; /* the space reserved for a log-sum-exp, in bf16 elements */

/* Merges attention results over disjoint sets of keys, such as those of different CP ranks. The
 * result is the mean of the parts' outputs, each weighted by the exponential of its log-sum-exp. If
 * no part has seen a key, the result is zeros and a log-sum-exp of -infinity. The output may be the
 * first part itself. */
typedef struct {
    ls_vectors parts;   /* the first part; every part has log-sum-exps */
    size_t part_stride; /* in elements */
    int part_count;
    int rows, heads, width;
    ls_vectors output;
    bool with_log_sum_exp;
} ls_merge;

/* Copies some pages of one layer's cache, as they are stored, so that they can be sent to another
 * rank: for every KV head, page pages[i] of `from` becomes page i of `to`. The two caches differ
 * only in their memory and its strides. */
typedef struct {
    ls_kv from, to;
    const int32_t *pages; /* [count] */
    int count;            /* may be 0 */
} ls_pack_pages;

#endif
