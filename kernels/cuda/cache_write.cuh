/* How a warp stores one token's key or value in the KV cache: replacing elements that are not
 * finite, finding an 8-bit page's zero point, and quantising. The decode and the prefill kernel of
 * `rope_store` share this code, so they store the same bits.
 *
 * A row is one token of the batch, and its slot identifies its sequence. A fragment is one lane's
 * part of a head (heads.cuh). pages.cuh gives a page's layout. */
#ifndef LOCKSTEP_KERNELS_CUDA_CACHE_WRITE_CUH
#define LOCKSTEP_KERNELS_CUDA_CACHE_WRITE_CUH

#include "kernels/cuda/heads.cuh"
#include "kernels/cuda/pages.cuh"

/* An 8-bit key is stored relative to its page's first key. Returns the row of that key if it is in
 * this batch, or else -1. Row `index` is token `token` of the page, in the sequence `slot`. */
LS_DEVICE int first_row_of_page(const ls_batch &batch, int index, int slot, int token) {
    return token <= index && batch.rows[index - token].slot == slot ? index - token : -1;
}

/* Quantises one token's key or value, and stores it and its scale in a page's 8-bit tiles. */
template <typename Fragment>
LS_DEVICE void store_quantised(const Fragment &fragment, int width, ls_kv_type type, char *tiles,
                               int token) {
    uint32_t largest = 0; /* compared as bits, so that a NaN wins and makes the scale NaN */
#pragma unroll
    for (float2 pair : fragment.pairs) {
        uint32_t x = ls_float_bits(fabsf(pair.x)), y = ls_float_bits(fabsf(pair.y));
        largest = LS_MAX(largest, LS_MAX(x, y));
    }
    float scale = ls_from_bf16(ls_kv_scale(type, ls_bits_float(max_lanes(largest))));
    if (lane_index() == 0)
        ((ls_bf16 *)(tiles + scales_offset(width)))[token] = stored_scale(type, scale);
#pragma unroll
    for (int round = 0; round < Fragment::ROUNDS; round++) {
        int column = lane_column(round);
        if (column < width) {
            tiles[quantised_offset(token, column)] =
                quantise_element(type, fragment.pairs[round].x / scale);
            tiles[quantised_offset(token, column + 1)] =
                quantise_element(type, fragment.pairs[round].y / scale);
        }
    }
}

/* Stores a token that has a NaN or too large an element in the 8-bit `tiles` of an MLA page. It
 * must give NaN scores, but keep a finite value. The value is the start of the key, so a NaN scale
 * would spoil both. Instead the value's elements are zeros, and the others overflow to infinity
 * when they are dequantised. A score is then NaN or +infinity, either of which makes the output
 * NaN, unless every one of the query's RoPE elements is negative. */
LS_DEVICE void store_invalid_latent(const ls_kv &kv, char *tiles, int token) {
    constexpr ls_bf16 LARGEST_SCALE = 0x7f7f;
    constexpr char LARGEST_ELEMENT = 0x7f;
    if (lane_index() == 0)
        ((ls_bf16 *)(tiles + scales_offset(kv.key_width)))[token] = LARGEST_SCALE;
#pragma unroll 1
    for (int column = lane_index(); column < kv.key_width; column += WARP)
        tiles[quantised_offset(token, column)] = column < kv.value_width ? 0 : LARGEST_ELEMENT;
}

LS_DEVICE bool is_storable(float element) {
    return fabsf(element) < LS_KV_LIMIT;
}

/* Whether a cache can hold every element of a head. A whole warp calls it. */
template <typename Fragment>
LS_DEVICE bool is_storable(const Fragment &fragment) {
    bool storable = true;
#pragma unroll
    for (float2 pair : fragment.pairs)
        storable &= is_storable(pair.x) && is_storable(pair.y);
    return __ballot_sync(ALL_LANES, storable) == ALL_LANES;
}

/* Replaces the elements that a cache cannot hold by zeros. */
template <typename Fragment>
LS_DEVICE void zero_unstorable(Fragment &fragment) {
#pragma unroll
    for (float2 &pair : fragment.pairs)
        pair = {is_storable(pair.x) ? pair.x : 0, is_storable(pair.y) ? pair.y : 0};
}

/* Makes a key give NaN scores. Only its last element is NaN, since that is no part of a latent
 * cache's value. */
template <typename Fragment>
LS_DEVICE void make_key_invalid(Fragment &key, int width) {
    zero_unstorable(key);
#pragma unroll
    for (int round = 0; round < Fragment::ROUNDS; round++)
        if (lane_column(round) + 2 == width)
            key.pairs[round].y = NAN;
}

/* Loads this lane's part of `width` floats, and zeros past them. */
template <typename Fragment>
LS_DEVICE Fragment load_fragment(const float *head, int width) {
    Fragment fragment;
#pragma unroll
    for (int round = 0; round < Fragment::ROUNDS; round++)
        fragment.pairs[round] =
            lane_column(round) < width ? *(const float2 *)(head + lane_column(round)) : float2{};
    return fragment;
}

/* Sets `zero_point` to this lane's pairs of an 8-bit page's zero point, which is the bf16 key of
 * the page's first token. `page_first_row` is that token's row if it is in this step, or else -1.
 * If it is in this step, another block may be storing the zero point right now, so this warp
 * recomputes it. `keys` is the page's 8-bit keys; the warp of the first token stores the zero point
 * there. */
template <typename Fragment, typename Transform>
LS_DEVICE void get_zero_point(uint32_t (&zero_point)[Fragment::ROUNDS], const ls_rope_store &op,
                              const Transform &transform, int row, int page_first_row, char *keys) {
    int width = op.kv.key_width;
    auto zero_point_at = [&](int column) {
        return (ls_bf16 *)(keys + zero_point_offset(width)) + column;
    };
    if (page_first_row >= 0) {
        Fragment first = transform.apply(op, page_first_row);
        zero_unstorable(first);
        if (page_first_row == row)
            store_bf16(first, width, zero_point_at);
#pragma unroll
        for (int round = 0; round < Fragment::ROUNDS; round++)
            zero_point[round] = pack_bf16(first.pairs[round].x, first.pairs[round].y);
    }
#pragma unroll
    for (int round = 0; round < Fragment::ROUNDS; round++)
        if (page_first_row < 0 && lane_column(round) < width)
            zero_point[round] = *(const uint32_t *)zero_point_at(lane_column(round));
}

template <typename Fragment>
LS_DEVICE Fragment minus_zero_point(Fragment key, const uint32_t (&zero_point)[Fragment::ROUNDS]) {
#pragma unroll
    for (int round = 0; round < Fragment::ROUNDS; round++) {
        key.pairs[round].x -= unpack_bf16(zero_point[round]).x;
        key.pairs[round].y -= unpack_bf16(zero_point[round]).y;
    }
    return key;
}

/* MLA's latent cache stores no values of its own. */
LS_INLINE int value_heads(const ls_kv &kv) {
    return kv.latent ? 0 : kv.heads;
}

#endif
