/* The 8-bit caches. A block has the cells of a bf16 page, each as [DEPTH][LANES] bytes; then the
 * anchor, the keys' scales and the values' scales. Few queries multiply the codes as they lie,
 * and apply the rest afterwards. Many, and those of a latent cache, have a few pages at a time
 * decoded into L1. */
#include "kernels/cpu/page.h"

typedef struct {
    int8_t *codes;
    ls_bf16 *zero_point, *key_scales, *value_scales;
} block_parts;

static block_parts parts_of(const ls_kv *kv, const void *block) {
    ls_bf16 *zero_point =
        (ls_bf16 *)block + LS_PAGE_TOKENS / 2 * (kv->key_width + stored_value_width(kv));
    return (block_parts){(int8_t *)block, zero_point, zero_point + kv->key_width,
                         zero_point + kv->key_width + LS_PAGE_TOKENS};
}

/* DEPTH codes of a key from number i on, LANES apart. */
static int8_t *key_column(block_parts parts, int token, int i) {
    return parts.codes + key_index(token / LANES * LANES, i) + token % LANES;
}

/* Adding this leaves the nearest whole number in the low bits. */
#define ROUNDER 0x1.8p23F

static words nearest_fp8(floats x) {
    words sign = (words)x >> 24 & 0x80, bits = (words)x & 0x7fffffff;
    words normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
    floats subnormal = (floats)bits * 512 + ROUNDER;
    return sign | ((words)choose((floats)bits < 0x1p-6F, subnormal, (floats)normal) & 0x7f);
}

/* Returns the scale. Code i goes to the low byte of codes[i]. */
static ls_bf16 encode(ls_kv_type type, const float *x, int count, uint32_t *codes) {
    floats largest = {0};
    for (int i = 0; i < count; i += LANES)
        largest = larger(magnitude(load(x + i)), largest);
    ls_bf16 scale = ls_kv_scale(type, lane_max(largest));
    for (int i = 0; i < count; i += LANES) {
        floats scaled = load(x + i) / ls_from_bf16(scale);
        if (type == LS_KV_FP8)
            *(words *)(codes + i) = nearest_fp8(scaled);
        else
            *(words *)(codes + i) = (words)(scaled + ROUNDER);
    }
    return scale;
}

void SET(encode_token)(const ls_kv *kv, void *block, int token, const float *key,
                       const float *value) {
    block_parts parts = parts_of(kv, block);
    if (token == 0) {
        memset(block, 0, ls_block_bytes(*kv)); /* unwritten values must not be NaN */
        store_all_bf16(parts.zero_point, key, kv->key_width);
    }
    float difference[LS_MAX_HEAD_WIDTH] = {0};
    uint32_t codes[LS_MAX_HEAD_WIDTH] = {0};
    for (int i = 0; i < kv->key_width; i += LANES)
        store(difference + i, load(key + i) - load_bf16(parts.zero_point + i));
    parts.key_scales[token] = encode(kv->type, difference, kv->key_width, codes);
    for (int i = 0; i < kv->key_width; i += DEPTH) {
        int8_t *column = key_column(parts, token, i);
        for (int k = 0; k < DEPTH; k++)
            column[k * LANES] = (int8_t)codes[i + k];
    }
    if (kv->latent)
        return;
    parts.value_scales[token] = encode(kv->type, value, kv->value_width, codes);
    for (int i = 0; i < kv->value_width; i += LANES) {
        int8_t *row = parts.codes + value_index(kv, 0, i) + token * LANES;
        for (int lane = 0; lane < LANES; lane++)
            row[lane] = (int8_t)codes[i + lane];
    }
}

/* What load_codes gives is this many times too small. */
static float code_unit(const ls_kv *kv) {
    return kv->type == LS_KV_FP8 ? 256 : 1;
}

void SET(decode_scores)(const ls_kv *kv, const void *block, const product *job) {
    const block_parts parts = parts_of(kv, block);
    const int steps = job->steps;
    floats scales[LS_PAGE_TOKENS / LANES];
    for (int i = 0; i < LS_COUNT(scales); i++)
        scales[i] = load_bf16(parts.key_scales + i * LANES) * code_unit(kv);
    for (int row = 0; row < job->rows; row++) {
        floats products[DEPTH / LANES] = {0}, sums = {0};
        for (int step = 0; step < steps; step++)
            for (int i = 0; i < DEPTH / LANES; i++)
                products[i] +=
                    load_factors(job->band + step * BAND_STEP + row * DEPTH + i * LANES) *
                    load_bf16(parts.zero_point + step * DEPTH + i * LANES);
        for (int i = 0; i < DEPTH / LANES; i++)
            sums += products[i];
        float zero_point_score = lane_sum(sums), *scores = job->sums + row * job->sums_stride;
        for (int i = 0; i < LS_COUNT(scales); i++)
            store(scores + i * LANES, load(scores + i * LANES) * scales[i] + zero_point_score);
    }
}

void SET(decode_value_scales)(const ls_kv *kv, const void *block, float *scales) {
    for (int token = 0; token < LS_PAGE_TOKENS; token += LANES)
        store(scales + token, load_bf16(parts_of(kv, block).value_scales + token) * code_unit(kv));
}

void SET(decode_key)(const ls_kv *kv, const void *block, int token, float *key) {
    block_parts parts = parts_of(kv, block);
    bool fp8 = kv->type == LS_KV_FP8;
    float scale = ls_from_bf16(parts.key_scales[token]) * code_unit(kv);
    for (int i = 0; i < kv->key_width; i += DEPTH) {
        int8_t codes[DEPTH];
        for (int k = 0; k < DEPTH; k++)
            codes[k] = key_column(parts, token, i)[k * LANES];
        for (int k = 0; k < DEPTH; k += LANES)
            store(key + i + k,
                  load_codes(fp8, codes + k) * scale + load_bf16(parts.zero_point + i + k));
    }
}

VECTOR_INLINE void decode_as(const bool fp8, const ls_kv *kv, block_parts parts, words *to) {
    const int key_width = kv->key_width, value_width = stored_value_width(kv);
    const int8_t *from = parts.codes;
    float zero_point[LS_MAX_HEAD_WIDTH], value_scales[LS_PAGE_TOKENS];
    for (int i = 0; i < key_width; i += LANES)
        store(zero_point + i, load_bf16(parts.zero_point + i));
    SET(decode_value_scales)(kv, from, value_scales);

    for (int i = 0; i < key_width; i += DEPTH)
        for (int token = 0; token < LS_PAGE_TOKENS; token += LANES) {
            floats scales = load_bf16(parts.key_scales + token) * code_unit(kv);
            for (int k = 0; k < DEPTH; k += 2, from += 2 * LANES)
                *to++ = pair_up(load_codes(fp8, from) * scales + zero_point[i + k],
                                load_codes(fp8, from + LANES) * scales + zero_point[i + k + 1]);
        }
    for (int i = 0; i < value_width; i += LANES)
        for (int token = 0; token < LS_PAGE_TOKENS; token += 2, from += 2 * LANES)
            *to++ = pair_up(load_codes(fp8, from) * value_scales[token],
                            load_codes(fp8, from + LANES) * value_scales[token + 1]);
}

void SET(decode_page)(const ls_kv *kv, const void *block, ls_bf16 *page) {
    if (kv->type == LS_KV_FP8)
        decode_as(true, kv, parts_of(kv, block), (words *)page);
    else
        decode_as(false, kv, parts_of(kv, block), (words *)page);
}
