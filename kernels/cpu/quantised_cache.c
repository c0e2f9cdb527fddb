/* The FP8 and INT8 KV caches. A key is stored as zero_point + scale * elements, and a value as
 * scale * elements. Each has its own scale, and the zero point is the key of the page's first
 * token.
 *
 * A head page is one KV head's part of a page. It holds the keys and then the values in fragments
 * of [K_STEP][LANES] bytes, ordered as in a bf16 page (page.h). The zero point, the keys' scales
 * and the values' scales follow. A latent (MLA) cache stores no values.
 *
 * With few queries, attention multiplies by the 8-bit elements directly, and applies the scales and
 * the zero point afterwards. With many queries, or a latent cache, it first dequantises a few pages
 * at a time to bf16, into a buffer that stays in the CPU's cache.
 *
 * ISA(name) is the copy of a function for the instruction set being compiled. */
#include "kernels/cpu/page.h"

typedef struct {
    int8_t *elements;
    ls_bf16 *zero_point, *key_scales, *value_scales;
} page_parts;

/* Finds the arrays within a head page. The count of 8-bit elements is halved, as the pointer that
 * skips them is to bf16. */
static page_parts locate_parts(const ls_kv *kv, const void *head_page) {
    ls_bf16 *zero_point =
        (ls_bf16 *)head_page + LS_PAGE_TOKENS / 2 * (kv->key_width + stored_value_width(kv));
    return (page_parts){.elements = (int8_t *)head_page,
                        .zero_point = zero_point,
                        .key_scales = zero_point + kv->key_width,
                        .value_scales = zero_point + kv->key_width + LS_PAGE_TOKENS};
}

/* Returns the address of element `i` of a token's key, where `i` is a multiple of K_STEP. The key's
 * other elements in that fragment follow at a stride of LANES. */
static int8_t *key_element_at(page_parts parts, int token, int i) {
    return parts.elements + key_index(token / LANES * LANES, i) + token % LANES;
}

/* Adding this to a small float rounds it, and leaves that integer in the sum's low bits. */
#define ROUNDING_OFFSET 0x1.8p23F

/* Rounds each lane to the nearest e4m3, with ties to even, and returns its bits in the low byte. A
 * normal result drops 20 bits of the mantissa and changes the exponent's bias from 127 to 7; a
 * subnormal one, below 2^-6, is a whole multiple of 2^-9. */
static vec_u32 nearest_fp8(vec_f32 x) {
    vec_u32 sign = (vec_u32)x >> 24 & 0x80, bits = (vec_u32)x & 0x7fffffff;
    vec_u32 normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
    vec_f32 subnormal = (vec_f32)bits * 512 + ROUNDING_OFFSET;
    return sign | ((vec_u32)blend((vec_f32)bits < 0x1p-6F, subnormal, (vec_f32)normal) & 0x7f);
}

/* Quantises a vector, and returns its scale. Element i is put in the low byte of elements[i]. */
static ls_bf16 quantise(ls_kv_type type, const float *x, int count, uint32_t *elements) {
    vec_f32 largest = {0};
    for (int i = 0; i < count; i += LANES)
        largest = vector_max(vector_abs(load(x + i)), largest);
    ls_bf16 scale = ls_kv_scale(type, max_of_lanes(largest));
    for (int i = 0; i < count; i += LANES) {
        vec_f32 scaled = load(x + i) / ls_from_bf16(scale);
        if (type == LS_KV_FP8)
            *(vec_u32 *)(elements + i) = nearest_fp8(scaled);
        else
            *(vec_u32 *)(elements + i) = (vec_u32)(scaled + ROUNDING_OFFSET);
    }
    return scale;
}

/* Quantises a token's key and value into the page. The page's first token clears it and sets the
 * zero point. An `invalid` token, which had an element that no cache can hold, gets a key scale of
 * NaN. */
void ISA(quantise_token)(const ls_kv *kv, void *head_page, int token, const float *key,
                         const float *value, bool invalid) {
    page_parts parts = locate_parts(kv, head_page);
    if (token == 0) {
        memset(head_page, 0, ls_head_page_bytes(*kv)); /* attention reads unwritten values too */
        store_all_bf16(parts.zero_point, key, kv->key_width);
    }
    float difference[LS_MAX_HEAD_WIDTH] = {0};
    uint32_t quantised[LS_MAX_HEAD_WIDTH] = {0};
    for (int i = 0; i < kv->key_width; i += LANES)
        store(difference + i, load(key + i) - load_bf16(parts.zero_point + i));
    parts.key_scales[token] = quantise(kv->type, difference, kv->key_width, quantised);
    if (invalid)
        parts.key_scales[token] = ls_to_bf16(NAN);
    for (int i = 0; i < kv->key_width; i += K_STEP) {
        int8_t *key_bytes = key_element_at(parts, token, i);
        for (int k = 0; k < K_STEP; k++)
            key_bytes[k * LANES] = (int8_t)quantised[i + k];
    }
    if (kv->latent)
        return;
    parts.value_scales[token] = quantise(kv->type, value, kv->value_width, quantised);
    for (int i = 0; i < kv->value_width; i += LANES) {
        int8_t *value_bytes = parts.elements + value_index(kv, /* token */ 0, i) + token * LANES;
        for (int lane = 0; lane < LANES; lane++)
            value_bytes[lane] = (int8_t)quantised[i + lane];
    }
}

/* Returns the factor by which the results of load_quantised are too small: its fast FP8 conversion
 * divides by 256. */
static float load_correction_factor(const ls_kv *kv) {
    return kv->type == LS_KV_FP8 ? 256 : 1;
}

/* Loads the key or value scales of LANES tokens, as factors for the results of load_quantised. */
VECTOR_INLINE vec_f32 load_scales(const ls_kv *kv, const ls_bf16 *scales) {
    return load_bf16(scales) * load_correction_factor(kv);
}

/* Corrects, in place, the scores in args->sums, which hold query . elements for the page's keys, to
 * query . key = scale * (query . elements) + query . zero_point. `args->panel` holds the
 * queries. */
void ISA(dequantise_scores)(const ls_kv *kv, const void *head_page, const multiply_args *args) {
    const page_parts parts = locate_parts(kv, head_page);
    const int steps = args->steps;
    vec_f32 scales[LS_PAGE_TOKENS / LANES];
    for (int i = 0; i < LS_COUNT(scales); i++)
        scales[i] = load_scales(kv, parts.key_scales + i * LANES);
    for (int row = 0; row < args->rows; row++) {
        vec_f32 zero_point_products[K_STEP / LANES] = {0}, sums = {0};
        for (int step = 0; step < steps; step++)
            for (int i = 0; i < K_STEP / LANES; i++)
                zero_point_products[i] +=
                    load_panel(args->panel + index_in_panel(row, step * K_STEP) + i * LANES) *
                    load_bf16(parts.zero_point + step * K_STEP + i * LANES);
        for (int i = 0; i < K_STEP / LANES; i++)
            sums += zero_point_products[i];
        float zero_point_score = sum_of_lanes(sums);
        float *scores = args->sums + row * args->sums_stride;
        for (int i = 0; i < LS_COUNT(scales); i++)
            store(scores + i * LANES, load(scores + i * LANES) * scales[i] + zero_point_score);
    }
}

void ISA(read_value_scales)(const ls_kv *kv, const void *head_page, float *scales) {
    for (int token = 0; token < LS_PAGE_TOKENS; token += LANES)
        store(scales + token, load_scales(kv, locate_parts(kv, head_page).value_scales + token));
}

void ISA(dequantise_key)(const ls_kv *kv, const void *head_page, int token, float *key) {
    page_parts parts = locate_parts(kv, head_page);
    bool fp8 = kv->type == LS_KV_FP8;
    float scale = ls_from_bf16(parts.key_scales[token]) * load_correction_factor(kv);
    for (int i = 0; i < kv->key_width; i += K_STEP) {
        int8_t elements[K_STEP];
        for (int k = 0; k < K_STEP; k++)
            elements[k] = key_element_at(parts, token, i)[k * LANES];
        for (int k = 0; k < K_STEP; k += LANES)
            store(key + i + k,
                  load_quantised(fp8, elements + k) * scale + load_bf16(parts.zero_point + i + k));
    }
}

/* Dequantises a head page into the bf16 page at `to`. `fp8` is a constant in each inlined copy.
 * Each vector written holds, in every lane, two consecutive elements of a key, or one element of
 * two consecutive tokens' values. */
VECTOR_INLINE void dequantise_page_as(const bool fp8, const ls_kv *kv, page_parts parts,
                                      vec_u32 *to) {
    const int key_width = kv->key_width, value_width = stored_value_width(kv);
    const int latent_width = kv->latent ? kv->value_width : 0;
    const int8_t *from = parts.elements;
    float zero_point[LS_MAX_HEAD_WIDTH], value_scales[LS_PAGE_TOKENS];
    for (int i = 0; i < key_width; i += LANES)
        store(zero_point + i, load_bf16(parts.zero_point + i));
    ISA(read_value_scales)(kv, from, value_scales);

    for (int i = 0; i < key_width; i += K_STEP)
        for (int token = 0; token < LS_PAGE_TOKENS; token += LANES) {
            vec_f32 scales = load_scales(kv, parts.key_scales + token);
            /* In a latent cache these elements are values too, so the NaN scale that marks an
             * invalid token is replaced by 0. */
            if (i < latent_width)
                scales = vector_max(scales, splat(0));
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

void ISA(dequantise_page)(const ls_kv *kv, const void *head_page, ls_bf16 *page) {
    if (kv->type == LS_KV_FP8)
        dequantise_page_as(/* fp8 */ true, kv, locate_parts(kv, head_page), (vec_u32 *)page);
    else
        dequantise_page_as(/* fp8 */ false, kv, locate_parts(kv, head_page), (vec_u32 *)page);
}
