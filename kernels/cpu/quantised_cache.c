/* The FP8 and INT8 KV caches. A block holds the same fragments as a bf16 page (page.h), each as
 * [K_STEP][LANES] bytes, followed by the zero point, the keys' scales and the values' scales.
 *
 * With few queries, attention multiplies by the 8-bit elements directly, and applies the scales and
 * the zero point afterwards. With many queries, or a latent cache, it first dequantises a few pages
 * at a time to bf16, into a buffer that stays in the CPU's cache. */
#include "kernels/cpu/page.h"

typedef struct {
    int8_t *elements;
    ls_bf16 *zero_point, *key_scales, *value_scales;
} block_parts;

static block_parts parts_of(const ls_kv *kv, const void *block) {
    ls_bf16 *zero_point =
        (ls_bf16 *)block + LS_PAGE_TOKENS / 2 * (kv->key_width + stored_value_width(kv));
    return (block_parts){.elements = (int8_t *)block,
                         .zero_point = zero_point,
                         .key_scales = zero_point + kv->key_width,
                         .value_scales = zero_point + kv->key_width + LS_PAGE_TOKENS};
}

/* Returns the address of element `i` of a token's key, where `i` is a multiple of K_STEP. The key's
 * other elements in that fragment follow at a stride of LANES. */
static int8_t *key_column(block_parts parts, int token, int i) {
    return parts.elements + key_index(token / LANES * LANES, i) + token % LANES;
}

/* Adding this to a small float rounds it, and leaves that integer in the sum's low bits. */
#define ROUNDER 0x1.8p23F

/* Rounds each lane to the nearest e4m3, with ties to even, and returns its bits in the low byte. A
 * normal result drops 20 bits of the mantissa and changes the exponent's bias from 127 to 7; a
 * subnormal one, below 2^-6, is a whole multiple of 2^-9. */
static words nearest_fp8(floats x) {
    words sign = (words)x >> 24 & 0x80, bits = (words)x & 0x7fffffff;
    words normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
    floats subnormal = (floats)bits * 512 + ROUNDER;
    return sign | ((words)blend((floats)bits < 0x1p-6F, subnormal, (floats)normal) & 0x7f);
}

/* Quantises a vector, and returns its scale. Element i is put in the low byte of elements[i]. */
static ls_bf16 quantise(ls_kv_type type, const float *x, int count, uint32_t *elements) {
    floats largest = {0};
    for (int i = 0; i < count; i += LANES)
        largest = vector_max(vector_abs(load(x + i)), largest);
    ls_bf16 scale = ls_kv_scale(type, lane_max(largest));
    for (int i = 0; i < count; i += LANES) {
        floats scaled = load(x + i) / ls_from_bf16(scale);
        if (type == LS_KV_FP8)
            *(words *)(elements + i) = nearest_fp8(scaled);
        else
            *(words *)(elements + i) = (words)(scaled + ROUNDER);
    }
    return scale;
}

void ISA(quantise_token)(const ls_kv *kv, void *block, int token, const float *key,
                         const float *value) {
    block_parts parts = parts_of(kv, block);
    if (token == 0) {
        memset(block, 0, ls_block_bytes(*kv)); /* attention reads unwritten values, so no NaN */
        store_all_bf16(parts.zero_point, key, kv->key_width);
    }
    float difference[LS_MAX_HEAD_WIDTH] = {0};
    uint32_t elements[LS_MAX_HEAD_WIDTH] = {0};
    for (int i = 0; i < kv->key_width; i += LANES)
        store(difference + i, load(key + i) - load_bf16(parts.zero_point + i));
    parts.key_scales[token] = quantise(kv->type, difference, kv->key_width, elements);
    for (int i = 0; i < kv->key_width; i += K_STEP) {
        int8_t *column = key_column(parts, token, i);
        for (int k = 0; k < K_STEP; k++)
            column[k * LANES] = (int8_t)elements[i + k];
    }
    if (kv->latent)
        return;
    parts.value_scales[token] = quantise(kv->type, value, kv->value_width, elements);
    for (int i = 0; i < kv->value_width; i += LANES) {
        int8_t *row = parts.elements + value_index(kv, 0, i) + token * LANES;
        for (int lane = 0; lane < LANES; lane++)
            row[lane] = (int8_t)elements[i + lane];
    }
}

/* Returns the factor by which the results of load_quantised are too small. */
static float load_correction(const ls_kv *kv) {
    return kv->type == LS_KV_FP8 ? 256 : 1;
}

/* Loads the key or value scales of LANES tokens, as factors for the results of load_quantised. */
VECTOR_INLINE floats load_scales(const ls_kv *kv, const ls_bf16 *scales) {
    return load_bf16(scales) * load_correction(kv);
}

/* query . key = scale * (query . elements) + query . zero_point, where the product has already
 * computed query . elements. */
void ISA(dequantise_scores)(const ls_kv *kv, const void *block, const multiply_args *args) {
    const block_parts parts = parts_of(kv, block);
    const int steps = args->steps;
    floats scales[LS_PAGE_TOKENS / LANES];
    for (int i = 0; i < LS_COUNT(scales); i++)
        scales[i] = load_scales(kv, parts.key_scales + i * LANES);
    for (int row = 0; row < args->rows; row++) {
        floats products[K_STEP / LANES] = {0}, sums = {0};
        for (int step = 0; step < steps; step++)
            for (int i = 0; i < K_STEP / LANES; i++)
                products[i] +=
                    load_panel(args->panel + index_in_panel(row, step * K_STEP) + i * LANES) *
                    load_bf16(parts.zero_point + step * K_STEP + i * LANES);
        for (int i = 0; i < K_STEP / LANES; i++)
            sums += products[i];
        float zero_point_score = lane_sum(sums);
        float *scores = args->sums + row * args->sums_stride;
        for (int i = 0; i < LS_COUNT(scales); i++)
            store(scores + i * LANES, load(scores + i * LANES) * scales[i] + zero_point_score);
    }
}

void ISA(read_value_scales)(const ls_kv *kv, const void *block, float *scales) {
    for (int token = 0; token < LS_PAGE_TOKENS; token += LANES)
        store(scales + token, load_scales(kv, parts_of(kv, block).value_scales + token));
}

void ISA(dequantise_key)(const ls_kv *kv, const void *block, int token, float *key) {
    block_parts parts = parts_of(kv, block);
    bool fp8 = kv->type == LS_KV_FP8;
    float scale = ls_from_bf16(parts.key_scales[token]) * load_correction(kv);
    for (int i = 0; i < kv->key_width; i += K_STEP) {
        int8_t elements[K_STEP];
        for (int k = 0; k < K_STEP; k++)
            elements[k] = key_column(parts, token, i)[k * LANES];
        for (int k = 0; k < K_STEP; k += LANES)
            store(key + i + k,
                  load_quantised(fp8, elements + k) * scale + load_bf16(parts.zero_point + i + k));
    }
}

/* Dequantises a block into the bf16 page at `to`. `fp8` is a constant in each inlined copy. */
VECTOR_INLINE void dequantise_page_as(const bool fp8, const ls_kv *kv, block_parts parts,
                                      words *to) {
    const int key_width = kv->key_width, value_width = stored_value_width(kv);
    const int8_t *from = parts.elements;
    float zero_point[LS_MAX_HEAD_WIDTH], value_scales[LS_PAGE_TOKENS];
    for (int i = 0; i < key_width; i += LANES)
        store(zero_point + i, load_bf16(parts.zero_point + i));
    ISA(read_value_scales)(kv, from, value_scales);

    for (int i = 0; i < key_width; i += K_STEP)
        for (int token = 0; token < LS_PAGE_TOKENS; token += LANES) {
            floats scales = load_scales(kv, parts.key_scales + token);
            for (int k = 0; k < K_STEP; k += 2, from += 2 * LANES)
                *to++ = pack_bf16_pairs(load_quantised(fp8, from) * scales + zero_point[i + k],
                                        load_quantised(fp8, from + LANES) * scales +
                                            zero_point[i + k + 1]);
        }
    for (int i = 0; i < value_width; i += LANES)
        for (int token = 0; token < LS_PAGE_TOKENS; token += 2, from += 2 * LANES)
            *to++ = pack_bf16_pairs(load_quantised(fp8, from) * value_scales[token],
                                    load_quantised(fp8, from + LANES) * value_scales[token + 1]);
}

void ISA(dequantise_page)(const ls_kv *kv, const void *block, ls_bf16 *page) {
    if (kv->type == LS_KV_FP8)
        dequantise_page_as(true, kv, parts_of(kv, block), (words *)page);
    else
        dequantise_page_as(false, kv, parts_of(kv, block), (words *)page);
}
