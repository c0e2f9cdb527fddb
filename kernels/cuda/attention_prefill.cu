/* Attention for prefill chunks, in the manner of FlashAttention.
 *
 * Layout: a span's queries for one KV head are listed token by token, with the heads of the GQA
 * group side by side. A block takes 128 of these queries (64 for the widest heads) and streams the
 * pages that they see, so it reads a page once for the whole group. A warp has two tiles of
 * queries, so that each key and value that it loads from shared memory feeds four MMAs. The last
 * tokens see the most keys, so their blocks start first.
 *
 * A span is one sequence's chunk of the batch, and a row is one of its tokens. A tile is 16 queries
 * or keys by 16 elements. A stage is the two or four pages that a block loads at a time. To widen
 * is to convert 8-bit elements to bf16. Wide heads have more than 256 elements.
 *
 * Shared memory holds two stages of bf16 pages, then the queries. Every warp reads every page, so
 * 8-bit pages are widened once per block, from the second stage into the first.
 *
 * Latent and wide heads are listed in the same way, with 32 queries per block; attention_wide.cuh
 * has their inner loop.
 *
 * Limited by: the tensor cores, at two FLOPs per query for each element of a visible key or
 * value. */
#include "kernels/cuda/attention_wide.cuh"

constexpr int STEP_PAGES = 2, STEP_KEYS = STEP_PAGES * LS_PAGE_TOKENS;

template <typename Page>
struct prefill_shape {
    using compute_page = bf16_page<Page::WIDTH, Page::VALUE_WIDTH>;
    /* A warp takes as many tiles of queries as fit its registers. */
    static constexpr int QUERY_TILES = Page::VALUE_WIDTH > 128 ? 1 : 2;
    static constexpr int WARP_QUERIES = QUERY_TILES * TILE, BLOCK_QUERIES = WARPS * WARP_QUERIES;
    static constexpr int WARP_BYTES = QUERY_TILES * stage_shape<Page::WIDTH>::HEAD_BYTES;
    static constexpr int STAGE_BYTES = stage_shape<Page::WIDTH>::PAGES * compute_page::BYTES;
};

/* MLA's keys and values, expanded for each head. */
using expanded_mla_page = bf16_page<192, 128>;

/* The number of blocks that a span needs for each KV head. */
LS_INLINE int span_blocks(const ls_row_span &span, const ls_attention &op, int block_queries) {
    int queries = span.slot == LS_PADDING ? 0 : span.rows * largest_gqa_group(op);
    return LS_CEIL_DIV(queries, block_queries);
}

/* The queries of a span for one KV head. */
struct query_list {
    ls_row_span span;
    int first_head, heads;

    __device__ int count() const { return span.rows * heads; }
    __device__ int row(int query) const { return span.first_row + query / heads; }
    __device__ int head(int query) const { return first_head + query % heads; }
    /* Queries past the end of the list get the span's last position. */
    __device__ int position(int query) const {
        return span.position + LS_MIN(query / heads, span.rows - 1);
    }
    __device__ range keys(const ls_batch &batch, const ls_attention &op, int query) const {
        return visible_keys(batch, op, span.page_offset, position(query));
    }
};

/* This block's queries, which start at `first` in the list. The grid is sized for whole GQA
 * groups, so if the rank has only part of a group, some blocks get no queries. */
struct query_block {
    query_list list;
    int kv_head, first;

    /* Finds this block's span, KV head and first query, if each block takes `block_queries`
     * queries. The grid runs backwards, so that the last tokens start first. */
    __device__ query_block(const ls_batch &batch, const ls_attention &op, int block_queries) {
        kv_head = blockIdx.x % used_kv_heads(op);
        int block = (gridDim.x - 1 - blockIdx.x) / used_kv_heads(op);
        const ls_row_span *spans = batch.spans + batch.decode_spans;
        span_position place = find_span(
            spans, batch.span_count - batch.decode_spans, block,
            [&](const ls_row_span &span) { return span_blocks(span, op, block_queries); });
        range heads = query_heads_of_kv_head(op, kv_head);
        list = {spans[place.span], heads.first, heads.end - heads.first};
        first = (block - place.work_before) * block_queries;
    }

    /* Starts streaming the pages that any of the block's queries sees. `warp_page` is the page of a
     * stage that this warp copies. */
    __device__ page_stream open(const ls_batch &batch, const ls_attention &op, int block_queries,
                                int warp_page) const {
        range keys = {list.keys(batch, op, first).first,
                      list.keys(batch, op, first + block_queries - 1).end};
        return open_page_stream(page_table_of(batch, list.span.slot), kv_head, keys, warp_page);
    }
};

/* Returns a function that gives query i the range of keys that lane i holds. */
LS_DEVICE auto keys_by_lane(range lane_keys) {
    return [=](int query) {
        return range{__shfl_sync(ALL_LANES, lane_keys.first, query),
                     __shfl_sync(ALL_LANES, lane_keys.end, query)};
    };
}

/* Dequantises a page's keys or values, with one warp. A lane takes one token's part of every other
 * tile. KEYS is false for values. Unless `token_wanted`, the lane's token gets a scale of zero,
 * since its stored scale may be NaN. */
template <int WIDTH, bool KEYS>
LS_DEVICE void widen_head(char *to, const char *from, byte_format format, bool token_wanted) {
    int token = lane_index() % TILE;
    uint32_t scale = token_wanted ? scale_pair(from, WIDTH, token) : 0;
#pragma unroll
    for (int first = 0; first < WIDTH; first += 2 * TILE)
        widen_token<KEYS>(to, from, WIDTH, format, token, first + lane_index() / TILE * TILE,
                          scale);
}

/* Dequantises this warp's part of a stage. Tokens outside `keys` get a scale of zero, since
 * their stored scale may be NaN. */
template <int WIDTH>
LS_DEVICE void widen_stage(char *to, const char *from, ls_kv_type type, range keys, int first_key) {
    using Stage = stage_shape<WIDTH>;
    to += Stage::warp_page() * bf16_page<WIDTH>::BYTES;
    from += Stage::warp_page() * quantised_page<WIDTH>::BYTES;
    bool wanted =
        contains(keys, first_key + Stage::warp_page() * LS_PAGE_TOKENS + lane_index() % TILE);
    if (Stage::warp_copies_keys())
        widen_head<WIDTH, true>(to, from, byte_format_of(type), wanted);
    if (Stage::warp_copies_values())
        widen_head<WIDTH, false>(to + bf16_page<WIDTH>::VALUES_OFFSET,
                                 from + quantised_page<WIDTH>::VALUES_OFFSET, byte_format_of(type),
                                 wanted);
}

/* Calls visit(bf16 pages, first key) for each stage, while the next stage is being copied.
 * `arriving` is the offset of the buffer that receives the copies. bf16 stages alternate between
 * the two buffers; 8-bit stages always arrive in the second. */
template <typename Page, typename Visit>
LS_DEVICE void for_each_stage(page_stream stream, const ls_kv &kv, Visit visit) {
    constexpr int WIDTH = Page::WIDTH, STAGE_BYTES = prefill_shape<Page>::STAGE_BYTES;
    int arriving = STAGE_BYTES;
    fetch_stage<Page>(shared_memory() + arriving, stream, kv);
    for (int key = page_first_key(stream.keys.first); key < stream.keys.end;
         key += stage_shape<WIDTH>::KEYS) {
        wait_for_copies<0>();
        __syncthreads();
        if constexpr (Page::QUANTISED) {
            widen_stage<WIDTH>(shared_memory(), shared_memory() + arriving, kv.type, stream.keys,
                               key);
            __syncthreads();
        } else {
            arriving ^= STAGE_BYTES;
        }
        fetch_stage<Page>(shared_memory() + arriving, stream, kv);
        visit(shared_memory() + (arriving ^ STAGE_BYTES), key);
    }
    wait_for_copies<0>(); /* a block without keys has not yet waited for its queries */
}

/* Writes the warp's outputs. Lane i passes the row and head of the warp's query i; past the last
 * query, the row is -1. */
template <int WIDTH, int QUERY_TILES>
LS_DEVICE void store_rows(const softmax<WIDTH, QUERY_TILES> &state, const ls_attention &op, int row,
                          int head) {
#pragma unroll
    for (int r = 0; r < 2 * QUERY_TILES; r++) {
        int query = 8 * r + lane_index() / 4, query_row = __shfl_sync(ALL_LANES, row, query);
        int width = query_row >= 0 ? op.kv.value_width : 0;
        ls_bf16 *output =
            ls_vector_at(op.output, LS_MAX(query_row, 0), __shfl_sync(ALL_LANES, head, query));
        float log2_sum = state.finish(r, [&](int column, float2 pair) {
            if (column < width)
                *(uint32_t *)(output + column) = pack_bf16(pair.x, pair.y);
        });
        if (width && lane_index() % 4 == 0)
            store_log_sum_exp(op, output, log2_sum);
    }
}

/* The prefill attention kernel for all but latent and wide heads. `Page` is the format of a page in
 * shared memory. A warp attends to STEP_PAGES pages at a time, and skips those that none of its
 * queries sees. */
template <typename Page>
static __global__ void __launch_bounds__(THREADS, 2) prefill(ls_batch batch, ls_attention op) {
    constexpr int WIDTH = Page::WIDTH;
    using Stage = stage_shape<WIDTH>;
    using Prefill = prefill_shape<Page>;
    launch_dependents_and_wait();
    query_block block(batch, op, Prefill::BLOCK_QUERIES);
    const query_list &list = block.list;
    if (block.first >= list.count())
        return;
    page_stream stream = block.open(batch, op, Prefill::BLOCK_QUERIES, Stage::warp_page());
    int first_query = block.first + warp_index() * Prefill::WARP_QUERIES;
    char *queries = shared_memory() + 2 * Prefill::STAGE_BYTES + warp_index() * Prefill::WARP_BYTES;
    for (int m = 0; m < Prefill::QUERY_TILES; m++) {
        int query = first_query + m * TILE + lane_index() / 2;
        fetch_queries<WIDTH>(queries + m * Stage::HEAD_BYTES, op, list.row(query), list.head(query),
                             query < list.count());
    }

    /* Lane i holds the row, head and key range of the warp's query i, which saves registers and
     * divisions. */
    int lane_query = first_query + lane_index() % Prefill::WARP_QUERIES;
    int lane_row = lane_query < list.count() ? list.row(lane_query) : -1;
    int lane_head = list.head(lane_query);
    range lane_keys = first_query < list.count() ? list.keys(batch, op, lane_query) : range{};

    softmax<Page::VALUE_WIDTH, Prefill::QUERY_TILES> state;
    for_each_stage<Page>(stream, op.kv, [&](const char *pages, int key) {
#pragma unroll 1
        for (int page = 0; page < Stage::PAGES; page += STEP_PAGES, key += STEP_KEYS) {
            constexpr int PAGE_BYTES = Prefill::compute_page::BYTES;
            typename Prefill::compute_page step[STEP_PAGES] = {{pages + page * PAGE_BYTES},
                                                               {pages + (page + 1) * PAGE_BYTES}};
            bool sees_some = key < lane_keys.end && key + STEP_KEYS > lane_keys.first;
            bool sees_all = key >= lane_keys.first && key + STEP_KEYS <= lane_keys.end;
            if (__ballot_sync(ALL_LANES, sees_some))
                state.attend(op, queries, step, key, keys_by_lane(lane_keys),
                             __ballot_sync(ALL_LANES, sees_all) == ALL_LANES);
        }
    });
    store_rows(state, op, lane_row, lane_head);
}

/* The prefill attention kernel for latent and wide heads. Each group of four warps takes 16
 * queries, and a lane has results for two of them (r). */
static __global__ void __launch_bounds__(MAX_WIDE_THREADS)
    prefill_wide(ls_batch batch, ls_attention op, wide_plan plan) {
    launch_dependents_and_wait();
    query_block block(batch, op, plan.warp_groups * TILE);
    const query_list &list = block.list;
    if (block.first >= list.count())
        return;
    int first_query = block.first + warp_group_index() * TILE;
    auto vector_of = [&](const ls_vectors &vectors, int i) {
        int query = first_query + i;
        return query < list.count() ? ls_vector_at(vectors, list.row(query), list.head(query))
                                    : nullptr;
    };
    wide_attention warp;
    warp.attend(
        op, plan, block.open(batch, op, plan.warp_groups * TILE, 0),
        [&](int i) { return vector_of(op.queries, i); },
        keys_by_lane(list.keys(batch, op, first_query + lane_index() % TILE)));
#pragma unroll
    for (int r = 0; r < 2; r++)
        warp.store(op, r, vector_of(op.output, 8 * r + lane_index() / 4));
}

static int block_count(const ls_batch *batch, const ls_attention *op, int block_queries) {
    int blocks = 0;
    for (int i = batch->decode_spans; i < batch->span_count; i++)
        blocks += span_blocks(batch->host_spans[i], *op, block_queries) * used_kv_heads(*op);
    return blocks;
}

template <typename Page>
static void launch_prefill(ls_cuda *cuda, const ls_batch *batch, const ls_attention *op) {
    using Prefill = prefill_shape<Page>;
    launch(cuda,
           {block_count(batch, op, Prefill::BLOCK_QUERIES), THREADS,
            2 * Prefill::STAGE_BYTES + WARPS * Prefill::WARP_BYTES},
           prefill<Page>, without_host_spans(batch), *op);
}

static void launch_wide(ls_cuda *cuda, const ls_batch *batch, const ls_attention *op) {
    wide_plan plan = plan_wide(cuda, op->kv, MAX_WARP_GROUPS * TILE);
    launch(cuda,
           {block_count(batch, op, plan.warp_groups * TILE), plan.warp_groups * THREADS,
            plan.shared_bytes},
           prefill_wide, without_host_spans(batch), *op, plan);
}

/* Whether to use the kernel for keys of up to 192 elements and values of up to 128, which is the
 * shape of MLA's heads once they have been expanded from the latent. */
static bool suits_expanded_mla_page(const ls_kv &kv) {
    return kv.type == LS_KV_BF16 && kv.key_width > expanded_mla_page::VALUE_WIDTH &&
           kv.key_width <= expanded_mla_page::WIDTH &&
           kv.value_width <= expanded_mla_page::VALUE_WIDTH;
}

void ls_cuda_prefill(ls_cuda *cuda, const ls_batch *batch, const ls_attention *op) {
    /* Every prefill span may be padding. */
    if (block_count(batch, op, TILE) == 0)
        return;
    if (is_wide_or_latent(op->kv))
        launch_wide(cuda, batch, op);
    else if (suits_expanded_mla_page(op->kv))
        launch_prefill<expanded_mla_page>(cuda, batch, op);
    else
        DISPATCH_PAGE_FORMAT(launch_prefill, op->kv)(cuda, batch, op);
}
