/* The layout of a KV page: its keys, then any values, each as tiles of 16 tokens by 16 elements.
 * Pages are copied to shared memory exactly as they lie in the cache.
 *
 * A bf16 tile is 512 bytes: one warp-wide copy, and one load_matrices(). Each token has 32 bytes,
 * one memory sector. Tokens 4 to 7 and 12 to 15 swap their two 16-byte halves. This swizzle spreads
 * the same half of any eight tokens over all the shared-memory banks.
 *
 * `width` is a head's dimension. An 8-bit key is zero point + scale * element, where the zero point
 * is the page's first key in bf16. To widen is to convert 8-bit elements to bf16.
 *
 * In an 8-bit tile each token has 16 bytes: elements 0 to 7 in the even bytes and 8 to 15 in the
 * odd bytes. The even and the odd bytes of a register are then two MMA operands, whether or not
 * load_matrices() transposes. The tiles are followed by the 16 tokens' scales, and for keys then by
 * the page's zero point. */
#ifndef LOCKSTEP_KERNELS_CUDA_PAGES_CUH
#define LOCKSTEP_KERNELS_CUDA_PAGES_CUH

#include "kernels/cuda/kernel.cuh"

constexpr int TILE = 16;
constexpr int TILE_BYTES = TILE * TILE * sizeof(ls_bf16);
constexpr int SCALES_BYTES = LS_PAGE_TOKENS * sizeof(ls_bf16);
static_assert(TILE == LS_PAGE_TOKENS && TILE == LS_HEAD_TILE, "a tile is one MMA operand");

/* Selects function<shape<WIDTH>> for the narrowest of three widths that holds the heads. */
#define DISPATCH_HEAD_WIDTH(function, shape, kv)                                                   \
    (LS_MAX((kv).key_width, (kv).value_width) <= 64    ? function<shape<64>>                       \
     : LS_MAX((kv).key_width, (kv).value_width) <= 128 ? function<shape<128>>                      \
                                                       : function<shape<LS_NARROW_WIDTH>>)

/* The byte offset of element `column` of `row` in a run of bf16 tiles. */
LS_DEVICE int tiled_offset(int row, int column) {
    return column / TILE * TILE_BYTES + row * 32 + (column % TILE * 2 ^ (row & 4) * 4);
}

/* The byte offset of element `column` of `row` in a run of 8-bit tiles. */
LS_DEVICE int quantised_offset(int row, int column) {
    return column / TILE * TILE * TILE + row * TILE + column % 8 * 2 + column % TILE / 8;
}

/* The byte offset of the tokens' scales, from the start of a page's 8-bit keys or values. */
LS_INLINE constexpr int scales_offset(int width) {
    return width * LS_PAGE_TOKENS;
}

/* The byte offset of the zero point, from the start of a page's 8-bit keys. */
LS_INLINE constexpr int zero_point_offset(int width) {
    return scales_offset(width) + SCALES_BYTES;
}

LS_INLINE constexpr int quantised_keys_bytes(int width) {
    return zero_point_offset(width) + width * (int)sizeof(ls_bf16);
}

/* The address of a page's values, which follow its keys. */
LS_DEVICE char *page_values(const ls_kv &kv, int head, int page) {
    return ls_head_page_at(kv, head, page) + (kv.type == LS_KV_BF16
                                                  ? kv.key_width / TILE * TILE_BYTES
                                                  : quantised_keys_bytes(kv.key_width));
}

/* The page table (vLLM's block table) of the sequence in `slot`. */
LS_DEVICE const int32_t *page_table_of(const ls_batch &batch, int slot) {
    return batch.page_table + (size_t)slot * batch.table_width;
}

/* The ID of the page that holds a sequence's key at `position`, which must be stored on this rank.
 * Under context parallelism, `page_offset` says which rank has the sequence's first page. */
LS_DEVICE int page_at(const ls_batch &batch, int slot, int page_offset, int position) {
    return page_table_of(
        batch, slot)[ls_local_keys_before(batch.stripe, page_offset, position) / LS_PAGE_TOKENS];
}

/* Both 8-bit types are stored as a sign and seven bits of magnitude, so that the same
 * branch-free code widens them to bf16 on every architecture. Shifted to the right place in a
 * bf16, the seven bits of e4m3 read as its value times 2^-120, and those of an integer as a
 * subnormal, its value times 2^-133. Multiplying by `factor` undoes that. bf16 ends at 2^127, so
 * an integer's remaining 2^6 is stored in its scale. */
struct byte_format {
    int shift;       /* from the top byte of a bf16 to that place */
    uint32_t factor; /* two bf16 */
};

/* How to widen a KV type's bytes to bf16: the shift that positions their seven bits of magnitude,
 * and then the factor, twice in bf16, which is 2^120 for FP8 and 2^127 for int8. */
LS_DEVICE byte_format byte_format_of(ls_kv_type type) {
    return type == LS_KV_FP8 ? byte_format{4, 0x7b807b80} : byte_format{8, 0x7f007f00};
}

/* The scale as a page stores it. Widening leaves an int8 element 64 times too small, since the full
 * factor does not fit in bf16, so its scale makes up for that. */
LS_DEVICE ls_bf16 stored_scale(ls_kv_type type, float scale) {
    return ls_to_bf16(type == LS_KV_FP8 ? scale : scale * 64);
}

/* Encodes an element, already divided by its scale, as a sign and seven bits of magnitude, rounding
 * to nearest even. Multiplying by 2^-120 gives a float e4m3's exponent bias, so that only its low
 * 20 bits need rounding off. Adding 2^23 leaves the rounded integer in a float's low bits. */
LS_DEVICE uint8_t quantise_element(ls_kv_type type, float element) {
    uint32_t bits = ls_float_bits(fabsf(element) * 0x1p-120F);
    uint32_t magnitude = type == LS_KV_FP8 ? (bits + 0x7ffff + (bits >> 20 & 1)) >> 20
                                           : ls_float_bits(fabsf(element) + 0x1p23F);
    return (element < 0 ? 0x80 : 0) | (magnitude & 0x7f);
}

/* Widens the two odd bytes of a word to two bf16, which are finite whatever the bytes. */
LS_DEVICE uint32_t widen_odd_bytes(byte_format format, uint32_t bytes) {
    return fma_bf16x2((bytes & 0x80008000) | (bytes & 0x7f007f00) >> format.shift, format.factor);
}

LS_DEVICE uint32_t widen_even_bytes(byte_format format, uint32_t bytes) {
    return widen_odd_bytes(format, bytes << 8);
}

/* A token's scale in both halves of a register. */
LS_DEVICE uint32_t scale_pair(const char *tiles, int width, int token) {
    return ((const ls_bf16 *)(tiles + scales_offset(width)))[token] * 0x10001U;
}

/* Dequantises one token's 16 elements at `column`, from an 8-bit tile into a bf16 tile. `scale` is
 * the token's scale in both halves of a register. KEYS is false for values, which have no zero
 * point. */
template <bool KEYS>
LS_DEVICE void widen_token(char *to, const char *from, int width, byte_format format, int token,
                           int column, uint32_t scale) {
    const uint4 *zero_point = (const uint4 *)(from + zero_point_offset(width));
    uint4 bytes = *(const uint4 *)(from + quantised_offset(token, column));
#pragma unroll
    for (int odd = 0; odd < 2; odd++) {
        auto widen = [&](uint32_t word, uint32_t base) {
            return fma_bf16x2(odd ? widen_odd_bytes(format, word) : widen_even_bytes(format, word),
                              scale, base);
        };
        uint4 base = KEYS ? zero_point[column / 8 + odd] : uint4{};
        *(uint4 *)(to + tiled_offset(token, column + 8 * odd)) = {
            widen(bytes.x, base.x), widen(bytes.y, base.y), widen(bytes.z, base.z),
            widen(bytes.w, base.w)};
    }
}

#endif
