/* The arguments of the operations in kernels.h, and what each operation computes. Those that use
 * the KV cache are in attention_operands.h, and those with a recurrent state in
 * recurrent_operands.h.
 *
 * Pointers are to device memory unless they are marked "host". Arrays of floating-point elements
 * are aligned to 64 bytes, or to 16 bytes in an ls_vectors. Shapes are written [outer][inner]. A
 * "row" of activations belongs to one token of the batch, and a "width" is a vector's length, such
 * as head_dim. */
#ifndef LOCKSTEP_KERNELS_OPERANDS_H
#define LOCKSTEP_KERNELS_OPERANDS_H

#include "kernels/weight_format.h"

/* The loader pads dimensions with zeros to multiples of the two tile sizes, so that no kernel has
 * to handle a partial tile of a width. */
enum {
    LS_TILE = 32,            /* divides a matrix's rows and its columns */
    LS_HEAD_TILE = 16,       /* divides a head's width (head_dim) */
    LS_MAX_HEAD_WIDTH = 576, /* the widest key; a value's width is at most 512 */
    LS_PAGE_TOKENS = 16,     /* tokens in a page of the KV cache: vLLM's block size */
};

/* A normalisation of a vector's first `width` elements. Without a bias it is RMSNorm, x * gain /
 * sqrt(mean(x^2) + epsilon). With a bias it is LayerNorm: the mean is subtracted from x first, and
 * the bias is added last.
 *
 * Elements past `width` are left unchanged. Except in `rope_store` they are zero padding, and the
 * gain and the bias are padded with zeros too. */
typedef struct {
    const float *gain; /* the norm's weight; NULL for no norm */
    int width;
    float epsilon;
    const float *bias; /* supported only by `linear` */
} ls_norm;

/* The residual x, prepared for the matrix products that follow its next RMSNorm. Since
 *     weights * norm(x) = weights * (gain * x) / sqrt(mean(x^2) + epsilon),
 * a product can take gain * x as plain bf16, and divide its sums at the end. The operation that
 * writes x can write both arrays as it goes, because no element depends on the rest of its row. The
 * norm then needs no launch. bf16 has fp32's range, so large activations lose nothing by being
 * rounded before the division.
 *
 * Only a back end that has `write_prenorm` is given a prenorm, for at most LS_PRENORM_TOKENS
 * tokens. An operation's `next_prenorm` is one that it must write. Its `prenorm` is one that has
 * been written from its residual and its norm's gain, and which it may read instead of them. */
typedef struct {
    const float *gain; /* [columns]; NULL for a product without a norm */
    ls_bf16 *values;   /* [token][columns]: gain * x; NULL if there is no prenorm */
    /* [token][ls_prenorm_sums]: the sum of x^2 over each LS_TILE columns, and then zeros. */
    float *squares;
} ls_prenorm;

enum { LS_PRENORM_TOKENS = 64 };

LS_INLINE int ls_prenorm_sums(int columns) {
    return LS_ROUND_UP(columns / LS_TILE, 4);
}

/* Writes the prenorm of a residual whose last writer could not, such as an all-reduce. */
typedef struct {
    const float *residual; /* [token][columns] */
    int tokens, columns;   /* `columns` is a multiple of LS_TILE */
    ls_prenorm output;
} ls_write_prenorm;

/* Cascade attention. Consecutive decode spans may form a prefix group: they have the same
 * `page_offset` and, in layers without a sliding window, the same keys and values at their first
 * `tokens` positions. Attention may then read that shared prefix once, through the first span's
 * pages. All fields are zero in a span that belongs to no group. */
typedef struct {
    int32_t tokens; /* a multiple of LS_PAGE_TOKENS, and at most any span's `position` */
    int32_t index;  /* of this span in the group */
    int32_t size;   /* the number of spans in the group: two or more */
} ls_prefix_group;

/* A span is one sequence's part of a step: consecutive rows, one for each of its new tokens. */
typedef struct {
    int32_t slot; /* the sequence's index in the page table and other per-sequence state */
    int32_t first_row;
    int32_t rows;
    int32_t position;    /* of the first new token, which equals the number of cached tokens */
    int32_t page_offset; /* see ls_stripe */
    ls_prefix_group prefix_group;
    /* A prefill span may save its sequence's recurrent states as they are after this many tokens,
     * which is more than `position` and at most position + rows. 0 for no snapshot. */
    int32_t snapshot_position;
} ls_row_span;

enum {
    /* The slot of padding rows, which only fill a batch up to the size of a captured graph. They
     * neither read nor write the cache or any per-slot state. Their outputs are unspecified, and
     * never affect another row. */
    LS_PADDING = -1,
    /* Stands for the token that `global_argmax` last chose for the row's slot. It lets the host
     * submit a step before it has seen the previous step's tokens. */
    LS_LAST_SAMPLED = -1,
    /* The most rows of a decode span: its sequence's latest token, and then the draft tokens. */
    LS_MAX_DECODE_ROWS = 16,
};

/* One new token of a step. `slot` and `page_offset` are copied from its span. */
typedef struct {
    int32_t token;
    int32_t slot;
    int32_t position;
    int32_t page_offset;
    int32_t frequency_set; /* see ls_rope_table */
} ls_row;

/* Context parallelism (CP). The `cp_size` ranks of a CP group store each sequence's pages
 * round-robin: page j is on CP rank (page_offset + j) % cp_size. A rank's page table lists only its
 * own pages, so the rank numbers its own keys consecutively from 0. Without context parallelism,
 * `cp_size` is 1, `cp_rank` is 0, and a key's number is its position. */
typedef struct {
    int cp_size, cp_rank;
} ls_stripe;

/* Returns how many of a sequence's keys before `position` this rank stores, given that page j is on
 * context-parallel rank (page_offset + j) % cp_size. If the key at `position` is on this rank too,
 * the result is also its index among the rank's keys. */
LS_INLINE int ls_local_keys_before(ls_stripe stripe, int page_offset, int position) {
    if (stripe.cp_size == 1)
        return position;
    /* Pages are counted from one round before this rank's first page, so that the rank's own pages
     * are the multiples of `cp_size`. */
    int page = position / LS_PAGE_TOKENS +
               (page_offset + stripe.cp_size - 1 - stripe.cp_rank) % stripe.cp_size + 1;
    int round = page / stripe.cp_size;
    bool is_own_page = page % stripe.cp_size == 0;
    return is_own_page ? (round - 1) * LS_PAGE_TOKENS + position % LS_PAGE_TOKENS
                       : round * LS_PAGE_TOKENS;
}

/* Returns whether this rank stores the key at `position`. With context parallelism, a sequence's
 * pages go round-robin to the ranks, starting with rank `page_offset`. */
LS_INLINE bool ls_is_key_local(ls_stripe stripe, int page_offset, int position) {
    return (page_offset + position / LS_PAGE_TOKENS) % stripe.cp_size == stripe.cp_rank;
}

/* The sequences and tokens of a step. The first `decode_spans` spans are decode spans, whose rows
 * come first: each has a row for its sequence's latest token, and one for each of its draft tokens.
 * The other spans are prefill chunks of any length. A batch may hold only some of its
 * step's spans: they then keep their row numbers, and operations leave the other rows alone.
 *
 * A graph is replayed with different contents in `spans` and `rows`, so a kernel's launch
 * parameters may depend on `host_spans` only for the prefill chunks. `rows`, `spans`, `host_spans`
 * and `page_table` are filled before the step's first operation starts, and do not change until its
 * last operation ends. */
typedef struct {
    int row_count;
    int span_count;
    int decode_spans;
    /* The decode spans lie within the first decode_spans + draft_rows rows, and none has more than
     * 1 + most_drafts. If both are 0, decode span i is row i. Otherwise, padding spans come last
     * and own no rows, and the rows that no span owns come last and are padding. */
    int draft_rows, most_drafts;
    const ls_row *rows;
    const ls_row_span *spans;
    const ls_row_span *host_spans; /* a host copy of `spans`, valid only during the call */
    /* The block table, [slot][table_width]: the index in the cache of each of a sequence's pages.
     * Entries past a sequence's end are garbage. If `table_width` is 0, all slots share one
     * table. */
    const int32_t *page_table;
    int table_width;
    ls_stripe stripe;
} ls_batch;

/* Returns the number of rows that the decode spans take, with their padding. */
LS_INLINE int ls_decode_rows(const ls_batch *batch) {
    return batch->decode_spans + batch->draft_rows;
}

/* Returns the most rows that one of the decode spans can have. */
LS_INLINE int ls_most_span_rows(const ls_batch *batch) {
    return LS_MIN(1 + batch->most_drafts, ls_decode_rows(batch));
}

/* A strided bf16 tensor of shape [row][head][width]. The strides are in elements, and are multiples
 * of 8. */
typedef struct {
    ls_bf16 *data;
    size_t row_stride, head_stride;
} ls_vectors;

/* Returns the address of one head's vector for token `row` in a [row][head][width] tensor. */
LS_INLINE ls_bf16 *ls_vector_at(ls_vectors vectors, int row, int head) {
    return vectors.data + row * vectors.row_stride + head * vectors.head_stride;
}

/* The embedding lookup in this rank's shard of a table, which may be quantised but has no
 * `column_order`. The shard's first `count` rows are the
 * entries from `first` on.
 *
 * output[row] = scale * table[token - first] if the shard has the row's token, and zeros otherwise.
 * With `by_position`, for learned position embeddings, the row's position is looked up instead of
 * its token, and the result is added to the output. */
typedef struct {
    ls_matrix table;
    int first;
    int count;
    float scale;
    bool by_position;
    const int32_t *last_sampled; /* [slot][LS_MAX_DECODE_ROWS]: see ls_device_token_code */
    float *output;               /* [row][table.columns] */
} ls_embed;

/* Computes the step's RoPE table, which `rope_store` applies:
 *     rotations[row][i] = {cos(angle), sin(angle)} * amplitude
 * where angle = position * frequencies[frequency_set][i], rounded to fp32. The position and the set
 * of frequencies are the row's. */
typedef struct {
    const float *frequencies; /* [set][pairs] */
    int pairs;
    float amplitude;
    float *rotations; /* [row][pairs][2] */
} ls_rope_table;

typedef enum { LS_SILU, LS_GELU_TANH, LS_GELU } ls_activation;

/* What `linear` does with its result y. */
typedef enum {
    /* fp32 output[token][rows] = y, or with a soft cap, cap * tanh(y / cap). */
    LS_STORE,
    /* fp32 output[token][rows] += y. It requires x to come from `input`. */
    LS_ADD,
    /* A gated activation such as SwiGLU, with the gate's rows first and then the up projection's:
     * bf16 output[token][rows / 2] = activation(y[i]) * y[rows / 2 + i]. It requires x to come from
     * `residual`, and rows / 2 to be a multiple of LS_TILE. */
    LS_GATE,
    /* bf16 output[token][rows] = activation(y), multiplied elementwise by `factors` if that is set.
     * It requires x to come from `residual`. */
    LS_ACTIVATE,
    /* bf16 output[token][rows] = y. It requires x to come from `input`, and takes no bias. Only a
     * back end that has `sum_partials` is given it. Such a back end also accepts `input` with
     * LS_GATE and LS_ACTIVATE. */
    LS_STORE_BF16,
} ls_epilogue;

/* A linear layer, y = weights * x + bias, fused with a norm before it and an epilogue after it.
 *
 * x is `input` if that is set. Otherwise x is `residual` after `norm`, and a back end may round it
 * to bf16 either before or after the norm's scaling. With 4-bit weights the CPU rounds x to 16-bit
 * integers instead, with one scale for each token and group of columns, and does not round the
 * weights.
 *
 * The sums are fp32. With LS_GATE and LS_ACTIVATE, a back end may round each finished sum of
 * weights * x to bf16, once. It adds the bias after that, in fp32, so a large bias is not rounded
 * and costs the sum none of its bits. */
typedef struct {
    ls_matrix weights;
    const float *bias; /* [rows], or NULL */
    int tokens;
    ls_norm norm;
    const float *residual; /* [row][residual_stride]; the first weights.columns are read */
    int residual_stride;
    const int32_t *residual_rows; /* [token]: the row to read; NULL for 0, 1, 2, ... */
    const ls_bf16 *input;         /* [token][columns] */
    ls_epilogue epilogue;
    ls_activation activation;
    float cap;            /* the soft cap of LS_STORE; 0 for none */
    const float *factors; /* [token][factor_stride], for LS_ACTIVATE; or NULL */
    int factor_stride;    /* a multiple of LS_TILE */
    void *output;
    /* Sums the output over the ranks, before `next_prenorm` is written. Only where the collectives'
     * `fuses_all_reduce` allows it, with `input`, and with LS_ADD or an LS_STORE that has no cap.
     */
    bool all_reduce;
    ls_prenorm prenorm;      /* never with LayerNorm, `residual_rows` or a `column_order` */
    ls_prenorm next_prenorm; /* of the output; only with LS_ADD or `all_reduce` */
    ls_matrix next_weights;  /* a hint: the next matrix that the device will read, if any */
} ls_linear;

/* A batched matrix product with one matrix for each head, with which MLA absorbs its
 * up-projections: output[row][head] = ls_stacked(weights, head) * input[row][head]. The weights are
 * bf16, and have at most LS_MAX_HEAD_WIDTH columns. */
typedef struct {
    ls_matrix weights;
    int rows, heads;
    ls_vectors input, output; /* weights.columns and weights.rows wide, respectively */
} ls_per_head;

/* Adds a sublayer's output (attention's or the MLP's) to the residual stream, in models that
 * normalise or scale that output after its all-reduce:
 *     residual = (residual + sublayer_scale * norm(sublayer)) * sum_scale */
typedef struct {
    float *residual;       /* [row][columns] */
    const float *sublayer; /* [row][columns] */
    int rows, columns;     /* `columns` is a multiple of LS_TILE */
    ls_norm norm;
    float sublayer_scale, sum_scale;
    ls_prenorm next_prenorm; /* of the new residual */
} ls_add_sublayer;

/* Copies rows of activations, through an optional RMSNorm, for a draft head:
 *     output[output_rows[i]] = norm(input[input_rows[i]])
 * A negative input row stands for zeros, and nothing is written for a negative output row. A row
 * may be copied onto itself; no other rows overlap. Widths and strides are multiples of LS_TILE. */
typedef struct {
    const float *input; /* [row][input_stride] */
    float *output;      /* [row][output_stride] */
    int input_stride, output_stride;
    const int32_t *input_rows, *output_rows; /* [count]; NULL for 0, 1, 2, ... */
    int count, columns;
    ls_norm norm;
} ls_copy_rows;

/* The output gate of gated attention: values = values * sigmoid(gates), element by element. */
typedef struct {
    ls_bf16 *values;    /* [row][value_stride] */
    const float *gates; /* [row][gate_stride] */
    int value_stride, gate_stride;
    int rows, columns; /* `columns` and both strides are multiples of LS_HEAD_TILE */
} ls_sigmoid_gate;

enum { LS_MAX_EXPERTS = 512, LS_MAX_EXPERTS_PER_TOKEN = 16 };

typedef struct {
    int32_t expert;
    float weight;
} ls_routed_expert;

/* The router of a mixture-of-experts layer, which selects each token's top-k experts.
 *
 * An expert's score is the softmax or the sigmoid of its logit, and its selection score is that
 * score plus its bias. The experts are divided into `groups` equal, consecutive groups, of which
 * the best `kept_groups` are kept. A group is ranked by its highest selection score, or with
 * `sigmoid` by the sum of its two highest. Of the kept groups' experts, the `top_k` with the
 * highest selection scores are chosen. Ties go to the lower index.
 *
 * A chosen expert's weight is its score times `scale`. If `normalised`, it is also divided by the
 * sum of the chosen experts' scores plus 1e-20. Its entry of `expert_scales` multiplies it last. A
 * token's experts are always distinct, even if its logits are NaN. */
typedef struct {
    const float *logits; /* [token][stride] */
    int stride;
    int tokens, experts, top_k;
    bool sigmoid, normalised;
    const float *bias;       /* [experts], or NULL */
    int groups, kept_groups; /* at most 32; both 1 without groups */
    float scale;
    const float *expert_scales; /* [experts], or NULL */
    ls_routed_expert *output;   /* [token][top_k], in any order */
    /* [token][shared_columns]: the activations of a shared expert that has a gate. A token's are
     * multiplied by the sigmoid of its logit number `experts`, which follows the routed ones. */
    ls_bf16 *shared_activations;
    int shared_columns; /* a multiple of LS_TILE; 0 if there is no such gate */
} ls_route;

/* How an expert combines the results of its gate and up projections. Usually it computes
 * activation(gate) * up. With a `limit` it computes gpt-oss's clamped SwiGLU instead:
 *     g * sigmoid(alpha * g) * (u + 1)
 * where g = min(gate, limit), and u is `up` clamped to the range from -limit to limit. */
typedef struct {
    ls_activation activation; /* LS_SILU or LS_GELU_TANH */
    float limit, alpha;       /* both 0 without a clamp */
} ls_gate;

/* `experts` can run in two halves, between which the ranks gather the activations. */
typedef enum {
    LS_WHOLE_EXPERTS,
    /* Only writes `gated`, as [token][top_k][gate_up.rows / 2]. It ignores `down` and `output`. */
    LS_EXPERTS_GATE_UP,
    /* Reads `gated`, as [token][top_k][down.columns]. It ignores `gate_up`, the norm and the
     * residual. `down` may have fewer rows than the model is wide, or none. */
    LS_EXPERTS_DOWN,
} ls_experts_stage;

/* The routed experts of a mixture-of-experts layer:
 *     output[token] = sum over the token's experts of weight * (down * gated + down_bias)
 * where `gated` is what `gate` makes of the two halves of gate_up * norm(residual) + gate_up_bias,
 * with the roundings of LS_GATE. The output may be the residual itself, and the experts'
 * intermediate width may be 0. A back end may round each expert's down * gated to bf16.
 *
 * A back end reads a routed expert's weights once for many tokens, and never reads the weights of
 * an expert that has no tokens. The order of the sum is fixed, and launch parameters do not depend
 * on the routing. */
typedef struct {
    ls_matrix gate_up, down;   /* expert 0's matrices; see ls_stacked */
    const float *gate_up_bias; /* [expert][gate_up.rows], or NULL */
    const float *down_bias;    /* [expert][down.rows], or NULL */
    ls_gate gate;
    int experts, tokens, top_k;
    const ls_routed_expert *routed; /* [token][top_k] */
    ls_norm norm;
    const float *residual; /* [token][gate_up.columns] */
    /* [token][gate_up.columns]: if set, the normalised residual, which then is not read. Only a
     * back end that has `sum_partials` is given it, and only with LS_WHOLE_EXPERTS. */
    const ls_bf16 *input;
    ls_experts_stage stage;  /* a deterministic device gets the two halves, and no other does */
    ls_bf16 *gated;          /* between the halves; its second index is that of `routed` */
    bool adds;               /* add to the output instead of overwriting it */
    float *output;           /* [token][down.rows] */
    ls_prenorm prenorm;      /* written before the `route` that gave `routed` */
    ls_prenorm next_prenorm; /* of the output; it may have the same arrays as `prenorm` */
    bool all_reduce;         /* as in ls_linear */
} ls_experts;

/* The memory of a whole KV cache, on the device or in staging, as [plane][page] blocks. A plane
 * belongs to one KV head of one or more layers, so copying a page means copying one block in every
 * plane. `block_bytes` is a multiple of 32. */
typedef struct {
    void *data;
    int planes, pages;
    size_t block_bytes;
} ls_page_pool;

/* A copy of page `from` over page `to`. */
typedef struct {
    int32_t from, to;
} ls_page_move;

/* One update that `scatter` applies: words[index] = value. */
typedef struct {
    uint64_t index;
    uint32_t value;
} ls_word_write;

/* The largest operands that a run will use, which determine the size of a back end's workspace. */
typedef struct {
    int rows;           /* in a batch, and also the tokens of a `linear` */
    int spans;          /* in a batch; also its ls_decode_rows, and the samples of a step */
    int matrix_columns; /* the larger of `columns` and `gathered_columns` */
    int gate_rows;      /* rows of a matrix whose epilogue is LS_GATE or LS_ACTIVATE */
    int query_heads;
    int head_width;
    int vocabulary;              /* tokens in this rank's shard, with padding */
    int quantised_input_columns; /* of a `linear` whose matrix `quantises_activations` */
    size_t widened_elements;     /* rows * columns of a `linear`'s quantised matrix, or 0 */
    int top_k;                   /* experts for each token; 0 in a dense model */
    int experts, hidden;
    int expert_width;   /* the columns of an expert's `down`, and at least half of its `gate_up` */
    int state_heads;    /* value heads of a Gated DeltaNet layer; 0 if there is none */
    bool deterministic; /* see ls_device */
} ls_limits;

#endif
