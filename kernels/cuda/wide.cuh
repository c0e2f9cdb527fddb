/* Attention over latent caches and heads of more than 256 numbers, for decode and prefill alike.
 *
 * Limit: bandwidth for up to 32 queries a block, and past that the tensor cores.
 *
 * Layout: the sums of 16 queries by 512 values are too many for a warp. So a crew of four warps has
 * a tile of 16 queries, and each warp a quarter of the columns: of the queries, which stay in its
 * registers, of the keys, and of the values. They add their partial scores through shared memory,
 * all in the same order, and each keeps the same running softmax. A block is one crew or two.
 *
 * A stage is a page, copied as it lies in the cache. A latent page is read once and serves as keys
 * and, transposed, as values. An 8-bit page is widened once for the block. Shared memory holds the
 * partial scores, that widened page, and a ring of two to four stages. Narrower heads repeat their
 * last tile, against zeros of the queries and into values that are dropped. */
#ifndef LOCKSTEP_KERNELS_CUDA_WIDE_CUH
#define LOCKSTEP_KERNELS_CUDA_WIDE_CUH

#include "kernels/cuda/attention.cuh"

constexpr int MAX_CREWS = LS_WIDE_JOB_QUERIES / TILE, MAX_WIDE_THREADS = MAX_CREWS * THREADS;
constexpr int QUARTER_KEY_TILES = LS_MAX_HEAD_WIDTH / TILE / WARPS;
constexpr int QUARTER_VALUES = LS_MAX_VALUE_WIDTH / WARPS;
constexpr int CREW_SCORES_BYTES = WARPS * TILE * LS_PAGE_TOKENS * sizeof(float);

LS_INLINE bool is_wide(const ls_kv &kv) {
    return kv.latent || LS_MAX(kv.key_width, kv.value_width) > LS_NARROW_WIDTH;
}

struct wide_plan {
    int crews;
    int stages, stage_bytes;
    int ring_offset, shared_bytes;
};

/* The registers hold two crews on an SM, as one block or two. */
static inline wide_plan plan_wide(const ls_cuda *cuda, ls_kv kv, int queries) {
    wide_plan plan = {};
    plan.crews = queries > TILE ? MAX_CREWS : 1;
    plan.stage_bytes = LS_ROUND_UP((int)ls_block_bytes(kv), 128);
    plan.ring_offset = plan.crews * CREW_SCORES_BYTES;
    if (kv.type != LS_KV_BF16) {
        kv.type = LS_KV_BF16;
        plan.ring_offset += ls_block_bytes(kv);
    }
    int room_bytes = cuda->sm_shared_bytes * plan.crews / MAX_CREWS - cuda->reserved_shared_bytes;
    int fitting = (room_bytes - plan.ring_offset) / plan.stage_bytes;
    plan.stages = LS_MAX(LS_MIN(fitting, 4), 2);
    plan.shared_bytes = plan.ring_offset + plan.stages * plan.stage_bytes;
    return plan;
}

LS_DEVICE int own_crew() {
    return warp_index() / WARPS;
}

LS_DEVICE int own_quarter() {
    return warp_index() % WARPS;
}

/* A warp's quarter of the values of a bf16 page. */
struct quarter_page {
    const char *data; /* the lane's place in the first tile of values */

    __device__ __forceinline__ uint4 values(const ls_kv &kv, int tile) const {
        tile = LS_MIN(own_quarter() * (QUARTER_VALUES / TILE) + tile, kv.value_width / TILE - 1);
        return load_matrices_transposed(data + tile * TILE_BYTES);
    }

    __device__ __forceinline__ uint32_t weights(int, const float *pair) const {
        return pack(pair[0], pair[1]);
    }
};

/* Starts the copy of the next page, if there is one, by the block. Unwanted bf16 tokens arrive as
 * zeros, since the cache may hold NaN there. */
LS_DEVICE void fetch_page(char *stage, page_stream &stream, const ls_kv &kv) {
    if (stream.next_key < stream.keys.end) {
        const char *from = ls_block_at(kv, stream.kv_head, stream.next_page);
        bool present =
            kv.type != LS_KV_BF16 || holds(stream.keys, stream.next_key + lane_index() / 2);
        stream.next_key += LS_PAGE_TOKENS;
        stream.next_page = look_up(stream);
        int bytes = ls_block_bytes(kv);
        for (int at = threadIdx.x * PIECE_BYTES; at < bytes; at += blockDim.x * PIECE_BYTES)
            copy_async(stage + at, from + at, present);
    }
    commit_copies();
}

/* By the block. A thread takes one token's part of a tile at a time. */
template <bool KEYS>
LS_DEVICE void widen_tiles(char *to, const char *from, int width, ls_kv_type type, bool wanted) {
    int token = threadIdx.x % TILE;
    uint32_t scale = wanted ? scale_pair(from, width, token) : 0;
    for (int column = threadIdx.x - token; column < width; column += blockDim.x)
        widen_token<KEYS>(to, from, width, code_of(type), token, column, scale);
}

LS_DEVICE void widen_page(char *to, const char *from, const ls_kv &kv, bool token_wanted) {
    widen_tiles<true>(to, from, kv.key_width, kv.type, token_wanted);
    if (!kv.latent)
        widen_tiles<false>(to + kv.key_width / TILE * TILE_BYTES,
                           from + coded_keys_bytes(kv.key_width), kv.value_width, kv.type,
                           token_wanted);
}

/* A warp's part in the attention of its crew. */
class wide_attention {
    uint4 queries[QUARTER_KEY_TILES];
    softmax<QUARTER_VALUES, 1> state;

  public:
    /* Attends to a run of keys. The crew's query i is query_of(i), or NULL; it sees keys_of(i). */
    template <typename Query, typename Keys>
    __device__ __forceinline__ void attend(const ls_attention &op, const wide_plan &plan,
                                           page_stream stream, Query query_of, Keys keys_of) {
        char *ring = shared_memory() + plan.ring_offset;
        int vacant = 0;
        for (; vacant < plan.stages - 1; vacant++)
            fetch_page(ring + vacant * plan.stage_bytes, stream, op.kv);
        load_queries(op.kv, query_of(lane_index() / 4), query_of(lane_index() / 4 + 8));

        for (int key = page_start(stream.keys.first); key < stream.keys.end;
             key += LS_PAGE_TOKENS) {
            wait_for_page(plan);
            fetch_page(ring + vacant * plan.stage_bytes, stream, op.kv);
            vacant = vacant + 1 < plan.stages ? vacant + 1 : 0;
            const char *page = ring + vacant * plan.stage_bytes;
            if (op.kv.type != LS_KV_BF16) {
                char *widened = shared_memory() + plan.crews * CREW_SCORES_BYTES;
                widen_page(widened, page, op.kv, holds(stream.keys, key + threadIdx.x % TILE));
                __syncthreads();
                page = widened;
            }
            float scores[1][2][4] = {};
            score(scores[0], op.kv, page);
            int values_offset = op.kv.latent ? 0 : op.kv.key_width / TILE * TILE_BYTES;
            quarter_page values = {page + values_offset + by_columns()};
            state.fold(scores, op, &values, key, keys_of, false);
        }
    }

    /* As softmax::finish, for the warp's columns. */
    template <typename Store>
    __device__ __forceinline__ float finish(const ls_kv &kv, int r, Store store) const {
        return state.finish(r, [&](int column, float2 pair) {
            column += own_quarter() * QUARTER_VALUES;
            if (column < kv.value_width)
                store(column, pair);
        });
    }

    /* Ends row r in its output, unless that is NULL. */
    __device__ __forceinline__ void store(const ls_attention &op, int r, ls_bf16 *output) const {
        float log2_sum = finish(op.kv, r, [&](int column, float2 pair) {
            if (output)
                *(uint32_t *)(output + column) = pack(pair.x, pair.y);
        });
        if (output && keeps_log_sum_exp())
            store_log_sum_exp(op, output, log2_sum);
    }

    LS_DEVICE bool keeps_log_sum_exp() { return own_quarter() == 0 && lane_index() % 4 == 0; }

  private:
    LS_DEVICE void wait_for_page(const wide_plan &plan) {
        if (plan.stages == 4)
            wait_for_copies<2>();
        else if (plan.stages == 3)
            wait_for_copies<1>();
        else
            wait_for_copies<0>();
        __syncthreads();
    }

    __device__ __forceinline__ void load_queries(const ls_kv &kv, const ls_bf16 *upper,
                                                 const ls_bf16 *lower) {
#pragma unroll
        for (int i = 0; i < QUARTER_KEY_TILES; i++) {
            int column = (own_quarter() * QUARTER_KEY_TILES + i) * TILE + lane_index() % 4 * 2;
            auto pair = [&](const ls_bf16 *query, int offset) {
                return query && column < kv.key_width ? *(const uint32_t *)(query + column + offset)
                                                      : 0;
            };
            queries[i] = {pair(upper, 0), pair(lower, 0), pair(upper, 8), pair(lower, 8)};
        }
    }

    /* The wait for the next page keeps a warp from overwriting scores that another still reads. */
    __device__ __forceinline__ void score(float (&scores)[2][4], const ls_kv &kv,
                                          const char *page) const {
        float own[2][4] = {};
#pragma unroll
        for (int i = 0; i < QUARTER_KEY_TILES; i++) {
            int tile = LS_MIN(own_quarter() * QUARTER_KEY_TILES + i, kv.key_width / TILE - 1);
            uint4 k = load_matrices(page + by_rows() + tile * TILE_BYTES);
            mma(own[0], queries[i], k.x, k.y);
            mma(own[1], queries[i], k.z, k.w);
        }
        float4 *partial =
            (float4 *)(shared_memory() + own_crew() * CREW_SCORES_BYTES) + lane_index();
#pragma unroll
        for (int octet = 0; octet < 2; octet++)
            partial[(2 * own_quarter() + octet) * WARP] = {own[octet][0], own[octet][1],
                                                           own[octet][2], own[octet][3]};
        __syncthreads();
#pragma unroll
        for (int i = 0; i < 2 * WARPS; i++) {
            float4 part = partial[i * WARP];
            float *sums = scores[i % 2];
            sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
        }
    }
};

#endif
