/* The inner loop of decode and prefill attention for MLA's latent cache, and for heads of more than
 * 256 elements.
 *
 * Layout: the accumulators for 16 queries by 512 value columns are too many for one warp. So a warp
 * group of four warps shares a tile of 16 queries, and each warp takes a quarter of the columns of
 * the queries (which stay in its registers), the keys and the values. The warps add their partial
 * scores through shared memory, all in the same order, so each keeps the same online softmax. A
 * block has one or two warp groups.
 *
 * A tile is 16 tokens or queries by 16 elements. To widen is to convert 8-bit elements to bf16. A
 * lane's row r, 0 or 1, is the warp group's query 8r + lane / 4.
 *
 * A stage is one page, copied as it lies in the cache. A latent page is read once, and serves as
 * keys and, transposed, as values. An 8-bit page is widened once per block. Shared memory holds the
 * partial scores, that widened page, and a ring buffer of two to four stages. A narrower head
 * repeats its last tile: the extra keys meet zeros in the queries, and the extra values are
 * dropped.
 *
 * Limited by: bandwidth for up to 32 queries per block, and beyond that the tensor cores. */
#ifndef LOCKSTEP_KERNELS_CUDA_ATTENTION_WIDE_CUH
#define LOCKSTEP_KERNELS_CUDA_ATTENTION_WIDE_CUH

#include "kernels/cuda/attention.cuh"

constexpr int MAX_WARP_GROUPS = LS_WIDE_JOB_QUERIES / TILE,
              MAX_WIDE_THREADS = MAX_WARP_GROUPS * THREADS;
constexpr int QUARTER_KEY_TILES = LS_MAX_HEAD_WIDTH / TILE / WARPS;
constexpr int QUARTER_VALUES = LS_MAX_VALUE_WIDTH / WARPS;
constexpr int WARP_GROUP_SCORES_BYTES = WARPS * TILE * LS_PAGE_TOKENS * sizeof(float);

/* Whether attention over this cache needs this file's inner loop. */
LS_INLINE bool is_wide_or_latent(const ls_kv &kv) {
    return kv.latent || LS_MAX(kv.key_width, kv.value_width) > LS_NARROW_WIDTH;
}

struct wide_plan {
    int warp_groups;
    int stages, stage_bytes;
    int ring_offset, shared_bytes;
};

/* Sizes a block for `queries` queries, and gives its ring buffer as many stages as fit. An SM's
 * registers hold two warp groups, as one block or as two, and a block gets the matching share of
 * shared memory. */
static inline wide_plan plan_wide(const ls_cuda *cuda, ls_kv kv, int queries) {
    wide_plan plan = {};
    plan.warp_groups = queries > TILE ? MAX_WARP_GROUPS : 1;
    plan.stage_bytes = LS_ROUND_UP((int)ls_head_page_bytes(kv), 128);
    plan.ring_offset = plan.warp_groups * WARP_GROUP_SCORES_BYTES;
    if (kv.type != LS_KV_BF16) {
        kv.type = LS_KV_BF16;
        plan.ring_offset += ls_head_page_bytes(kv);
    }
    int room_bytes =
        cuda->sm_shared_bytes * plan.warp_groups / MAX_WARP_GROUPS - cuda->reserved_shared_bytes;
    int fitting = (room_bytes - plan.ring_offset) / plan.stage_bytes;
    plan.stages = LS_MAX(LS_MIN(fitting, 4), 2);
    plan.shared_bytes = plan.ring_offset + plan.stages * plan.stage_bytes;
    return plan;
}

LS_DEVICE int warp_group_index() {
    return warp_index() / WARPS;
}

LS_DEVICE int warp_column_quarter() {
    return warp_index() % WARPS;
}

/* A warp's quarter of the values of a bf16 page. */
struct quarter_page {
    const char *data; /* the lane's address in the first tile of values */

    /* The MMA's B operands for tile `tile` of this warp's quarter of the values. */
    __device__ __forceinline__ uint4 values(const ls_kv &kv, int tile) const {
        tile = LS_MIN(warp_column_quarter() * (QUARTER_VALUES / TILE) + tile,
                      kv.value_width / TILE - 1);
        return load_matrices_transposed(data + tile * TILE_BYTES);
    }

    /* Packs the lane's two softmax weights as an MMA operand. */
    __device__ __forceinline__ uint32_t weights(int, const float *pair) const {
        return pack_bf16(pair[0], pair[1]);
    }
};

/* Starts copying the next page, if there is one, with the whole block. bf16 tokens outside the
 * stream's keys are filled with zeros, since the cache may hold NaN there. */
LS_DEVICE void fetch_page(char *stage, page_stream &stream, const ls_kv &kv) {
    if (stream.next_key < stream.keys.end) {
        const char *from = ls_head_page_at(kv, stream.kv_head, stream.next_page);
        bool present =
            kv.type != LS_KV_BF16 || contains(stream.keys, stream.next_key + lane_index() / 2);
        stream.next_key += LS_PAGE_TOKENS;
        stream.next_page = next_page_id(stream);
        int bytes = ls_head_page_bytes(kv);
        for (int at = threadIdx.x * LANE_COPY_BYTES; at < bytes; at += blockDim.x * LANE_COPY_BYTES)
            copy_async(stage + at, from + at, present);
    }
    commit_copies();
}

/* Dequantises a page's keys or values with the whole block. A thread takes one token's part of a
 * tile at a time. KEYS is false for values. Unless `wanted`, this thread's token gets a scale of
 * zero, since its stored scale may be NaN. */
template <bool KEYS>
LS_DEVICE void widen_tiles(char *to, const char *from, int width, ls_kv_type type, bool wanted) {
    int token = threadIdx.x % TILE;
    uint32_t scale = wanted ? scale_pair(from, width, token) : 0;
    for (int column = threadIdx.x - token; column < width; column += blockDim.x)
        widen_token<KEYS>(to, from, width, byte_format_of(type), token, column, scale);
}

/* Dequantises an 8-bit page into a bf16 page, with the whole block. `token_wanted` says whether
 * this thread's token, threadIdx.x % 16, is among the keys to attend to. */
LS_DEVICE void widen_page(char *to, const char *from, const ls_kv &kv, bool token_wanted) {
    widen_tiles<true>(to, from, kv.key_width, kv.type, token_wanted);
    if (!kv.latent)
        widen_tiles<false>(to + kv.key_width / TILE * TILE_BYTES,
                           from + quantised_keys_bytes(kv.key_width), kv.value_width, kv.type,
                           token_wanted);
}

struct nothing_after_page {
    __device__ void operator()(softmax<QUARTER_VALUES, 1> &, int) const {}
};

/* One warp's part of its warp group's attention. */
class wide_attention {
    uint4 queries[QUARTER_KEY_TILES];
    softmax<QUARTER_VALUES, 1> state;

  public:
    __device__ __forceinline__ void start_with_sink(int r, float score) {
        state.start_with_sink(r, score);
    }

    /* Attends to a range of keys. The warp group's query i is at query_of(i), which is NULL if
     * there is none, and sees the keys in keys_of(i). After each page it calls after_page(the
     * online softmax, the page's first key). */
    template <typename Query, typename Keys, typename AfterPage = nothing_after_page>
    __device__ __forceinline__ void attend(const ls_attention &op, const wide_plan &plan,
                                           page_stream stream, Query query_of, Keys keys_of,
                                           AfterPage after_page = {}) {
        char *ring = shared_memory() + plan.ring_offset;
        int free_stage = 0;
        for (; free_stage < plan.stages - 1; free_stage++)
            fetch_page(ring + free_stage * plan.stage_bytes, stream, op.kv);
        load_queries(op.kv, query_of(lane_index() / 4), query_of(lane_index() / 4 + 8));

        for (int key = page_first_key(stream.keys.first); key < stream.keys.end;
             key += LS_PAGE_TOKENS) {
            wait_for_page(plan);
            fetch_page(ring + free_stage * plan.stage_bytes, stream, op.kv);
            /* The next stage in the ring is the oldest. It has arrived, and is free again once
             * it has been used. */
            free_stage = free_stage + 1 < plan.stages ? free_stage + 1 : 0;
            const char *page = ring + free_stage * plan.stage_bytes;
            if (op.kv.type != LS_KV_BF16) {
                char *widened = shared_memory() + plan.warp_groups * WARP_GROUP_SCORES_BYTES;
                widen_page(widened, page, op.kv, contains(stream.keys, key + threadIdx.x % TILE));
                __syncthreads();
                page = widened;
            }
            float scores[1][2][4] = {};
            score(scores[0], op.kv, page);
            int values_offset = op.kv.latent ? 0 : op.kv.key_width / TILE * TILE_BYTES;
            quarter_page values = {page + values_offset + column_order_offset()};
            state.accumulate(scores, op, &values, key, keys_of, false);
            after_page(state, key);
        }
    }

    /* Normalises row r and calls store(column, two values) for the lane's columns in this warp's
     * quarter. Returns the row's base-2 log-sum-exp. */
    template <typename Store>
    __device__ __forceinline__ float finish(const ls_kv &kv, int r, Store store) const {
        return state.finish(r, [&](int column, float2 pair) {
            column += warp_column_quarter() * QUARTER_VALUES;
            if (column < kv.value_width)
                store(column, pair);
        });
    }

    /* Normalises row r and writes it to `output`, unless that is NULL. */
    __device__ __forceinline__ void store(const ls_attention &op, int r, ls_bf16 *output) const {
        float log2_sum = finish(op.kv, r, [&](int column, float2 pair) {
            if (output)
                *(uint32_t *)(output + column) = pack_bf16(pair.x, pair.y);
        });
        if (output && lane_stores_log_sum_exp())
            store_log_sum_exp(op, output, log2_sum);
    }

    /* All the lanes that share a row have its log-sum-exp. This picks the one that stores it. */
    LS_DEVICE bool lane_stores_log_sum_exp() {
        return warp_column_quarter() == 0 && lane_index() % 4 == 0;
    }

  private:
    /* Waits until the oldest page in flight has arrived for the whole block. The number of copies
     * to leave pending must be a compile-time constant, hence the cases. */
    LS_DEVICE void wait_for_page(const wide_plan &plan) {
        if (plan.stages == 4)
            wait_for_copies<2>();
        else if (plan.stages == 3)
            wait_for_copies<1>();
        else
            wait_for_copies<0>();
        __syncthreads();
    }

    /* Loads this warp's quarter of the queries into registers, as MMA A operands. `upper` and
     * `lower` are the lane's two queries, lane / 4 and lane / 4 + 8, or NULL for zeros. */
    __device__ __forceinline__ void load_queries(const ls_kv &kv, const ls_bf16 *upper,
                                                 const ls_bf16 *lower) {
#pragma unroll
        for (int i = 0; i < QUARTER_KEY_TILES; i++) {
            int column =
                (warp_column_quarter() * QUARTER_KEY_TILES + i) * TILE + lane_index() % 4 * 2;
            auto pair = [&](const ls_bf16 *query, int offset) {
                return query && column < kv.key_width ? *(const uint32_t *)(query + column + offset)
                                                      : 0;
            };
            queries[i] = {pair(upper, 0), pair(lower, 0), pair(upper, 8), pair(lower, 8)};
        }
    }

    /* Computes the scores of one page, by adding up the four warps' partial dot products. The
     * barrier in wait_for_page() keeps a warp from overwriting partial scores that another warp
     * still reads. */
    __device__ __forceinline__ void score(float (&scores)[2][4], const ls_kv &kv,
                                          const char *page) const {
        float warp_scores[2][4] = {};
#pragma unroll
        for (int i = 0; i < QUARTER_KEY_TILES; i++) {
            int tile =
                LS_MIN(warp_column_quarter() * QUARTER_KEY_TILES + i, kv.key_width / TILE - 1);
            uint4 k = load_matrices(page + row_order_offset() + tile * TILE_BYTES);
            mma(warp_scores[0], queries[i], k.x, k.y);
            mma(warp_scores[1], queries[i], k.z, k.w);
        }
        float4 *partial =
            (float4 *)(shared_memory() + warp_group_index() * WARP_GROUP_SCORES_BYTES) +
            lane_index();
#pragma unroll
        for (int key_group = 0; key_group < 2; key_group++)
            partial[(2 * warp_column_quarter() + key_group) * WARP] = {
                warp_scores[key_group][0], warp_scores[key_group][1], warp_scores[key_group][2],
                warp_scores[key_group][3]};
        __syncthreads();
#pragma unroll
        for (int i = 0; i < 2 * WARPS; i++) {
            float4 part = partial[i * WARP];
            float *sums = scores[i % 2];
            sums[0] += part.x;
            sums[1] += part.y;
            sums[2] += part.z;
            sums[3] += part.w;
        }
    }
};

#endif
