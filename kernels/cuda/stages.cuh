/* Pages on their way to the tensor cores: a block of four warps copies a run of them into shared
 * memory, a stage of a few pages at a time, and reads them from there as operands of the MMA.
 *
 * The kernels are built for a few widths. A narrower head is padded with zeros on its way into
 * shared memory, which costs arithmetic but no bandwidth. */
#ifndef LOCKSTEP_KERNELS_CUDA_STAGES_CUH
#define LOCKSTEP_KERNELS_CUDA_STAGES_CUH

#include "kernels/cuda/pages.cuh"

constexpr int WARPS = 4, THREADS = WARPS * WARP;
constexpr int PIECE_BYTES = sizeof(uint4); /* what a lane copies at once */

template <int WIDTH>
struct staging {
    static constexpr int TILES = WIDTH / TILE;
    static constexpr int HEAD_BYTES =
        TILES * TILE_BYTES;                           /* of 16 queries, keys or values in bf16 */
    static constexpr int PAGES = WIDTH > 128 ? 2 : 4; /* of a stage */
    static constexpr int KEYS = PAGES * LS_PAGE_TOKENS;

    /* A warp looks after one page of each stage, or half of one. */
    LS_DEVICE int own_page() { return warp_index() % PAGES; }
    LS_DEVICE bool owns_keys() { return PAGES == WARPS || warp_index() < PAGES; }
    LS_DEVICE bool owns_values() { return PAGES == WARPS || warp_index() >= PAGES; }
};

struct range {
    int first, end;
};

LS_DEVICE bool holds(range keys, int key) {
    return (unsigned)(key - keys.first) < (unsigned)(keys.end - keys.first);
}

/* Copies 16 rows of a bf16 head, by a warp: from each lane, a piece to every tile. */
template <int WIDTH>
LS_DEVICE void fetch_head(char *to, const char *from, int tile_stride_bytes, int width,
                          bool present) {
#pragma unroll
    for (int tile = 0; tile < staging<WIDTH>::TILES; tile++)
        copy_async(to + tile * TILE_BYTES, from + tile * tile_stride_bytes,
                   present && tile * TILE < width);
}

/* What a lane names to load_matrices() for a bf16 tile's quarters, column by column. */
LS_DEVICE int by_columns() {
    return tiled_offset(lane_index() % 16, lane_index() / 16 * 8);
}

LS_DEVICE int by_rows() {
    return tiled_offset(lane_index() / 16 * 8 + lane_index() % 8, lane_index() & 8);
}

/* A bf16 page in shared memory. */
template <int KEY_WIDTH, int OWN_VALUE_WIDTH = KEY_WIDTH>
struct plain_page {
    static constexpr bool CODED = false;
    static constexpr int WIDTH = KEY_WIDTH, VALUE_WIDTH = OWN_VALUE_WIDTH;
    static constexpr int VALUES_OFFSET = staging<WIDTH>::HEAD_BYTES;
    static constexpr int BYTES = VALUES_OFFSET + staging<VALUE_WIDTH>::HEAD_BYTES;
    const char *data;

    /* Copies a page's keys or values, by a warp. Tokens outside `wanted` arrive as zeros: the cache
     * may hold NaN there, and 0 * NaN is NaN. */
    template <bool KEYS>
    LS_DEVICE void fetch(char *to, const char *from, int width, range wanted) {
        int piece = lane_index() * PIECE_BYTES;
        fetch_head<(KEYS ? WIDTH : VALUE_WIDTH)>(to + piece, from + piece, TILE_BYTES, width,
                                                 holds(wanted, lane_index() / 2));
    }

    /* The right operands for a tile: of tokens 0 to 7, then of the others. */
    __device__ __forceinline__ uint4 keys(const ls_kv &, int tile) const {
        return load_matrices(data + by_rows() + tile * TILE_BYTES);
    }

    /* Of numbers 0 to 7, then of the others. */
    __device__ __forceinline__ uint4 values(const ls_kv &, int tile) const {
        return load_matrices_transposed(data + VALUES_OFFSET + by_columns() + tile * TILE_BYTES);
    }

    /* The lane's two weights in an octet of tokens, ready to meet the values. */
    __device__ __forceinline__ uint32_t weights(int, const float *pair) const {
        return pack(pair[0], pair[1]);
    }
};

/* The same for an 8-bit page, widened in registers. One load serves two tiles, so they must be read
 * in order. */
template <int HEAD_WIDTH>
struct coded_page {
    static constexpr bool CODED = true;
    static constexpr int WIDTH = HEAD_WIDTH, VALUE_WIDTH = WIDTH;
    static constexpr int VALUES_OFFSET = coded_keys_bytes(WIDTH);
    static constexpr int BYTES = VALUES_OFFSET + zero_point_offset(WIDTH);
    const char *data;
    uint4 loaded = {}, zero_point = {};
    uint32_t scales[2] = {}; /* of keys g and g + 8 */

    /* Unwanted tokens come along, since only their scales can be NaN. */
    template <bool KEYS>
    LS_DEVICE void fetch(char *to, const char *from, int width, range wanted) {
        auto fetch_run = [&](int to_offset, int room_bytes, int from_offset, int bytes) {
#pragma unroll
            for (int first = 0; first < room_bytes; first += WARP * PIECE_BYTES) {
                int piece = first + lane_index() * PIECE_BYTES;
                if (first + WARP * PIECE_BYTES <= room_bytes || piece < room_bytes)
                    copy_async(to + to_offset + piece, from + from_offset + piece,
                               wanted.end > 0 && piece < bytes);
            }
        };
        constexpr int ANCHOR_NUMBER_BYTES = KEYS ? sizeof(ls_bf16) : 0;
        fetch_run(0, scales_offset(WIDTH), 0, scales_offset(width));
        fetch_run(scales_offset(WIDTH), SCALES_BYTES + WIDTH * ANCHOR_NUMBER_BYTES,
                  scales_offset(width), SCALES_BYTES + width * ANCHOR_NUMBER_BYTES);
    }

    __device__ __forceinline__ uint4 keys(const ls_kv &kv, int tile) {
        if (tile == 0) {
            scales[0] = scale_pair(data, WIDTH, lane_index() / 4);
            scales[1] = scale_pair(data, WIDTH, lane_index() / 4 + 8);
        }
        if (tile % 2 == 0) {
            loaded = load_matrices(data + tile * TILE * TILE + lane_index() * PIECE_BYTES);
            /* All the rows of a matrix are the same eight numbers. */
            zero_point = load_matrices(data + zero_point_offset(WIDTH) +
                                       (2 * tile + lane_index() / 8) * PIECE_BYTES);
        }
        uint4 numbers = widened(kv, tile);
        uint2 base = half_of(zero_point, tile);
        return {multiply_pairs(numbers.x, scales[0], base.x),
                multiply_pairs(numbers.z, scales[0], base.y),
                multiply_pairs(numbers.y, scales[1], base.x),
                multiply_pairs(numbers.w, scales[1], base.y)};
    }

    __device__ __forceinline__ uint4 values(const ls_kv &kv, int tile) {
        if (tile % 2 == 0)
            loaded = load_matrices_transposed(data + VALUES_OFFSET + tile * TILE * TILE +
                                              lane_index() * PIECE_BYTES);
        return widened(kv, tile);
    }

    /* The values' scales go on the weights, which are fewer. An unseen token weighs exactly 0. */
    __device__ __forceinline__ uint32_t weights(int octet, const float *pair) const {
        const char *all = data + VALUES_OFFSET + scales_offset(WIDTH);
        float2 scale = unpack(((const uint32_t *)all)[4 * octet + lane_index() % 4]);
        return pack(pair[0] == 0 ? 0 : pair[0] * scale.x, pair[1] == 0 ? 0 : pair[1] * scale.y);
    }

  private:
    LS_DEVICE uint2 half_of(uint4 both, int tile) {
        return tile % 2 ? uint2{both.z, both.w} : uint2{both.x, both.y};
    }

    /* The tile's quarters, column by column. */
    __device__ __forceinline__ uint4 widened(const ls_kv &kv, int tile) const {
        byte_code code = code_of(kv.type);
        uint2 bytes = half_of(loaded, tile);
        return {widen_even(code, bytes.x), widen_even(code, bytes.y), widen_odd(code, bytes.x),
                widen_odd(code, bytes.y)};
    }
};

/* Picks the instance of a template that suits the cache's pages. */
#define FOR_PAGES(function, kv)                                                                    \
    ((kv).type == LS_KV_BF16 ? FOR_HEAD_WIDTH(function, plain_page, kv)                            \
                             : FOR_HEAD_WIDTH(function, coded_page, kv))

/* A warp's part in the copying of a run of keys. */
struct page_stream {
    const int32_t *table;
    int kv_head;
    range keys;
    int next_key;  /* the first of the warp's next page */
    int next_page; /* looked up a stage early, so that no copy waits for its address */
};

LS_DEVICE int look_up(const page_stream &stream) {
    return stream.next_key < stream.keys.end ? stream.table[stream.next_key / LS_PAGE_TOKENS] : 0;
}

LS_DEVICE int page_start(int key) {
    return key & -LS_PAGE_TOKENS;
}

/* Reads only the page table, so it may precede wait_for_inputs(). */
LS_DEVICE page_stream open_pages(const int32_t *table, int kv_head, range keys, int own_page) {
    int key = page_start(keys.first) + own_page * LS_PAGE_TOKENS;
    page_stream stream = {table, kv_head, keys, key, 0};
    stream.next_page = look_up(stream);
    return stream;
}

/* Starts the copies of the next stage, if there is one, and makes a group of them even if not. */
template <typename Page>
LS_DEVICE void fetch_stage(char *stage, page_stream &stream, const ls_kv &kv) {
    using S = staging<Page::WIDTH>;
    int page = stream.next_page;
    range wanted = {stream.keys.first - stream.next_key, stream.keys.end - stream.next_key};
    int stage_key = stream.next_key - S::own_page() * LS_PAGE_TOKENS;
    if (stage_key < stream.keys.end) {
        stream.next_key += S::KEYS;
        stream.next_page = look_up(stream);
        char *to = stage + S::own_page() * Page::BYTES;
        if (S::owns_keys())
            Page::template fetch<true>(to, ls_block_at(kv, stream.kv_head, page), kv.key_width,
                                       wanted);
        if (S::owns_values())
            Page::template fetch<false>(to + Page::VALUES_OFFSET,
                                        page_values(kv, stream.kv_head, page), kv.value_width,
                                        wanted);
    }
    commit_copies();
}

#endif
