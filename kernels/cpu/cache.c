/* rope_store, from the QKV projection to queries and cache pages; and read_keys, back from them. */
#include "kernels/cpu/page.h"

/* A row's rotations, with cosines and sines apart so that the loop over them vectorises. */
typedef struct {
    int pairs;
    float cos[LS_MAX_HEAD_WIDTH / 2], sin[LS_MAX_HEAD_WIDTH / 2];
} rotation;

static void norm_head(ls_norm norm, const float *head, int width, float *x) {
    normed from = measure(norm, head);
    for (int i = 0; i < width; i += LANES)
        store(x + i, load_normed(&from, i));
}

VECTOR_INLINE void rotate_pairs(const rotation *turn, float *restrict first, float *restrict second,
                                const int stride) {
    for (int i = 0; i < turn->pairs; i++) {
        float a = first[i * stride], b = second[i * stride];
        first[i * stride] = a * turn->cos[i] - b * turn->sin[i];
        second[i * stride] = b * turn->cos[i] + a * turn->sin[i];
    }
}

static void norm_and_rotate(const ls_rope_store *op, ls_norm norm, const rotation *turn,
                            const float *qkv, int head, float *x) {
    int width = op->kv.key_width;
    norm_head(norm, qkv + head * width, width, x);
    float *rotary = x + op->rotary_start;
    if (op->interleaved)
        rotate_pairs(turn, rotary, rotary + 1, 2);
    else
        rotate_pairs(turn, rotary, rotary + op->pairs, 1);
    for (int i = 0; op->smoothing && i < width; i += LANES)
        store(x + i, load(x + i) * load(op->smoothing + head * width + i));
}

static void store_key(const ls_kv *kv, ls_bf16 *page, int token, const float *key) {
    ls_bf16 narrowed[DEPTH];
    for (int i = 0; i < kv->key_width; i += DEPTH) {
        store_all_bf16(narrowed, key + i, DEPTH);
        for (int k = 0; k < DEPTH; k += 2)
            memcpy(page + key_index(token, i) + cell_index(k, 0), narrowed + k, 2 * sizeof *page);
    }
}

static void store_values(const ls_kv *kv, ls_bf16 *page, int token, const float *values) {
    for (int i = 0; i < stored_value_width(kv); i += LANES) {
        ls_bf16 narrowed[LANES];
        store_bf16(narrowed, load(values + i));
        words fresh = (words)load_bf16(narrowed);
        words *pairs = (words *)(page + value_index(kv, token & ~1, i));
        *pairs = token % 2 ? (*pairs & 0xffff) | fresh : (*pairs & 0xffff0000) | fresh >> 16;
    }
}

static void store_token(const ls_kv *kv, ls_bf16 *page, int token, const float *key,
                        const float *values) {
    if (kv->type != LS_KV_BF16) {
        SET(encode_token)(kv, page, token, key, values);
        return;
    }
    /* Attention multiplies a whole page of values, the unwritten ones by zero; NaN would stay. */
    if (token == 0)
        memset(page + (kv->latent ? 0 : value_index(kv, 0, 0)), 0,
               sizeof *page * LS_PAGE_TOKENS * kv->value_width);
    store_key(kv, page, token, key);
    store_values(kv, page, token, values);
}

/* The block that has a key of this member's. */
static ls_bf16 *block_of(const ls_batch *batch, const ls_kv *kv, int slot, int head, int key) {
    int page = batch->page_table[(size_t)slot * batch->table_width + key / LS_PAGE_TOKENS];
    return (ls_bf16 *)ls_block_at(*kv, head, page);
}

static void store_row(const batch_job *job, int index) {
    const ls_rope_store *op = job->op;
    const ls_kv *kv = &op->kv;
    ls_row row = job->batch->rows[index];
    rotation turn;
    turn.pairs = op->pairs;
    const float *rotations = op->rotations + (size_t)index * op->pairs * 2;
    for (int i = 0; i < turn.pairs; i++) {
        turn.cos[i] = rotations[2 * i];
        turn.sin[i] = rotations[2 * i + 1];
    }

    const float *qkv = op->qkv + (size_t)index * op->qkv_stride;
    float x[LS_MAX_HEAD_WIDTH];
    for (int head = 0; head < op->query_heads; head++) {
        norm_and_rotate(op, op->query_norm, &turn, qkv, head, x);
        store_all_bf16(ls_vector_at(op->queries, index, head), x, kv->key_width);
    }
    if (!ls_has_key(job->batch->stripe, row.page_offset, row.position))
        return;

    int key = ls_keys_before(job->batch->stripe, row.page_offset, row.position);
    const float *values = qkv + (op->query_heads + kv->heads) * kv->key_width;
    float value[LS_MAX_HEAD_WIDTH];
    for (int head = 0; head < kv->heads; head++) {
        norm_and_rotate(op, op->key_norm, &turn, qkv, op->query_heads + head, x);
        if (!kv->latent)
            norm_head(op->value_norm, values + head * kv->value_width, kv->value_width, value);
        store_token(kv, block_of(job->batch, kv, row.slot, head, key), key % LS_PAGE_TOKENS, x,
                    value);
    }
}

static bool shares_page_with_last(const ls_batch *batch, int index) {
    const ls_row *rows = batch->rows;
    return index > 0 && index < batch->row_count && rows[index].slot == rows[index - 1].slot &&
           rows[index].position % LS_PAGE_TOKENS != 0;
}

/* Tokens share the words of a page, so a page's first row brings the others along. */
static void store_rows(const void *context, int index) {
    const batch_job *job = context;
    if (job->batch->rows[index].slot == LS_PADDING || shares_page_with_last(job->batch, index))
        return;
    do
        store_row(job, index++);
    while (shares_page_with_last(job->batch, index));
}

void SET(rope_store)(ls_device *device, const ls_batch *batch, const ls_rope_store *op) {
    ls_cpu_share(device, batch->row_count > 2, batch->row_count, store_rows,
                 &(batch_job){batch, op});
}

static void read_key(const void *context, int index) {
    const batch_job *job = context;
    const ls_read_keys *op = job->op;
    ls_row_span span = job->batch->spans[op->span];
    float *output = op->output + (size_t)index * op->output_stride;
    memset(output, 0, op->output_stride * sizeof *output);
    if (!ls_has_key(job->batch->stripe, span.page_offset, op->first + index))
        return;
    int key = ls_keys_before(job->batch->stripe, span.page_offset, op->first + index);
    int token = key % LS_PAGE_TOKENS;
    const ls_bf16 *block = block_of(job->batch, &op->kv, span.slot, 0, key);
    if (op->kv.type != LS_KV_BF16) {
        SET(decode_key)(&op->kv, block, token, output);
        return;
    }
    for (int i = 0; i < op->kv.key_width; i += DEPTH)
        for (int k = 0; k < DEPTH; k++)
            output[i + k] = ls_from_bf16(block[key_index(token, i) + cell_index(k, 0)]);
}

void SET(read_keys)(ls_device *device, const ls_batch *batch, const ls_read_keys *op) {
    ls_cpu_share(device, true, op->count, read_key, &(batch_job){batch, op});
}
