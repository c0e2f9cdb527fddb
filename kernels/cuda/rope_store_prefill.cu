/* `rope_store` for many rows: the head norms, RoPE and the KV cache write of a prefill.
 *
 * The decode kernel (embed_rope.cu) gives each head of each row its own warp, which spends most of
 * its instructions on finding the head's gains and RoPE partners. Here a warp does that once for up
 * to 16 rows. The arithmetic is the same code, so both kernels store the same bits.
 *
 * A row is one token of the batch. To stage is to copy to shared memory. heads.cuh describes a
 * lane's fragment of a head, and pages.cuh a page's tiles.
 *
 * Layout: a block has up to 16 consecutive rows, and four heads with a warp each. It first copies
 * those heads and the rows' rotations to shared memory, 16 bytes per lane and all in flight at
 * once. Each warp then takes its rows in order. bf16 results go straight to global memory, where
 * eight lanes fill a sector. A token has only half a sector of an 8-bit tile, so 8-bit results are
 * collected in shared memory, and neighbouring tokens are written together.
 *
 * Limited by: bandwidth. */
#include "kernels/cuda/cache_write.cuh"

constexpr int MAX_WARPS = 4, MIN_BLOCK_ROWS = 4, MAX_BLOCK_ROWS = LS_PAGE_TOKENS;
static_assert(MAX_WARPS % 2 == 0, "a key and its value must be in the same block");

/* A warp stages at most this many floats, unless MIN_BLOCK_ROWS rows are more. With heads of 128,
 * an H100's SM then holds four or five blocks, which are enough for some to compute while the
 * others load. */
constexpr int MAX_STAGED_FLOATS = 2048, BLOCKS_PER_SM = 4;

/* How the work is divided among the blocks, and the layout of a block's shared memory. That holds
 * the rotations [row][pair], then the heads [warp][row][width], then for an 8-bit cache a page of
 * tiles and scales for each warp. */
struct block_plan {
    int heads; /* queries, keys and values in all */
    int warps, head_groups;
    int rows;
    int width; /* of the widest head */
    int heads_offset, pages_offset, page_bytes;
};

/* The rows of a warp's head, in shared memory. */
struct staged_rows {
    const float *heads;      /* [row][stride] */
    const float2 *rotations; /* [row][pairs] */
    int stride, pairs;
    int first;     /* the batch's index of the block's row 0 */
    unsigned mask; /* bit i is set if the warp has work in row i */
};

/* Returns the head, numbered as in a row of qkv, for the warp at `place` among those that share
 * some rows. Each key is followed by its value, which the key's warp must test too. The queries
 * come last. */
LS_DEVICE int head_of_warp(const ls_rope_store &op, int place) {
    int cached_heads = op.kv.heads + value_heads(op.kv);
    if (place >= cached_heads)
        return place - cached_heads;
    return op.query_heads + (op.kv.latent ? place : place / 2 + place % 2 * op.kv.heads);
}

/* Starts to copy an even number of rotations to shared memory. A whole block calls it. */
LS_DEVICE void fetch_rotations(float2 *to, const float2 *from, int count) {
#pragma unroll 1
    for (int i = 2 * threadIdx.x; i < count; i += 2 * blockDim.x)
        copy_async(to + i, from + i);
}

/* Starts to copy the head of each row in the mask to `to`. A whole warp calls it. */
template <typename Fragment>
LS_DEVICE void fetch_head(float *to, const ls_rope_store &op, const head_transform<Fragment> &head,
                          const staged_rows &rows) {
    constexpr int COPY_FLOATS = 4 * WARP, COPIES = LS_CEIL_DIV(Fragment::ROUNDS, 2);
    int column = 4 * lane_index();
    const float *from = op.qkv + (size_t)rows.first * op.qkv_stride + head.start + column;
#pragma unroll 1
    for (int first = 0; rows.mask >> first; first += MIN_BLOCK_ROWS) {
#pragma unroll
        for (int row = first; row < first + MIN_BLOCK_ROWS; row++, from += op.qkv_stride) {
#pragma unroll
            for (int i = 0; i < COPIES; i++)
                if (rows.mask >> row & 1 && column + i * COPY_FLOATS < head.width)
                    copy_async(to + row * rows.stride + column + i * COPY_FLOATS,
                               from + i * COPY_FLOATS);
        }
    }
}

/* A head_transform that loads a lane's two neighbouring elements together, and likewise their RoPE
 * partners and their rotations. That takes an even number of RoPE pairs. It halves the loads and
 * the registers that hold indices, and in shared memory it avoids bank conflicts. */
template <typename Fragment, bool INTERLEAVED>
struct vectorised_transform : head_transform<Fragment> {
    __device__ __forceinline__ vectorised_transform(const ls_rope_store &op, int head)
        : head_transform<Fragment>(op, head) {}

    /* Returns this lane's part of the head of the batch's row `row`, from global memory. */
    __device__ __forceinline__ Fragment apply(const ls_rope_store &op, size_t row) const {
        return apply(op.qkv + row * op.qkv_stride + this->start,
                     (const float2 *)op.rotations + row * op.pairs);
    }

    /* Returns this lane's part of the head of the block's row `row`, from shared memory. */
    __device__ __forceinline__ Fragment apply(const staged_rows &rows, int row) const {
        return apply(rows.heads + row * rows.stride, rows.rotations + row * rows.pairs);
    }

  private:
    __device__ __forceinline__ Fragment apply(const float *head, const float2 *rotations) const {
        element_inputs inputs[2 * Fragment::ROUNDS];
#pragma unroll
        for (int n = 0; n < 2 * Fragment::ROUNDS; n += 2) {
            /* Past the head's width the indices may be odd, but then the results are not used. */
            const element_transform &even = this->elements[n];
            float2 own = ((const float2 *)head)[even.own >> 1];
            if (INTERLEAVED) {
                bool is_rotated = even.pair >= 0;
                float2 rotation = is_rotated ? rotations[even.pair] : float2{1, 0};
                inputs[n] = element_inputs{own.x, is_rotated ? own.y : own.x, rotation};
                inputs[n + 1] = element_inputs{own.y, is_rotated ? own.x : own.y, rotation};
            } else {
                float2 partner = ((const float2 *)head)[even.partner >> 1];
                float4 both = {1, 0, 1, 0};
                if (even.pair >= 0)
                    both = ((const float4 *)rotations)[even.pair >> 1];
                inputs[n] = element_inputs{own.x, partner.x, {both.x, both.y}};
                inputs[n + 1] = element_inputs{own.y, partner.y, {both.z, both.w}};
            }
        }
        auto read = [&](int n) { return inputs[n]; };
        return this->norm.width ? this->template compute<true>(read)
                                : this->template compute<false>(read);
    }
};

/* Calls visit(row) for each row in the mask, in order. */
template <typename Visit>
LS_DEVICE void for_each_row(const staged_rows &rows, Visit visit) {
#pragma unroll 1
    for (int row = 0; rows.mask >> row; row++)
        if (rows.mask >> row & 1)
            visit(row);
}

/* The block's row whose cache location this lane holds. Each half of the warp has all of them. */
LS_DEVICE int row_of_lane() {
    return lane_index() % MAX_BLOCK_ROWS;
}

/* Applies the transform to a query head of each row, and stores the results. */
template <typename Transform>
LS_DEVICE void store_queries(const ls_rope_store &op, const Transform &transform, int head,
                             const staged_rows &rows) {
    ls_bf16 *first = ls_vector_at(op.queries, rows.first, head) + lane_column(0);
    for_each_row(rows, [&](int row) {
        ls_bf16 *query = first + row * op.queries.row_stride;
        store_bf16(transform.apply(rows, row), transform.width,
                   [&](int column) { return query + (column - lane_column(0)); });
    });
}

/* A warp's key or value head, and the place in the cache of this lane's row. */
struct cached_head {
    bool is_key;
    const float *values; /* the tokens' values in shared memory, before their norm */
    char *page_zero;     /* the head's keys, or its values, in the cache's first page */
    int page, token;     /* the row's page, and its index within that page */
    int page_first_row;  /* see first_row_of_page() */
};

LS_DEVICE char *tiles_of_page(const ls_kv &kv, const cached_head &head, int page) {
    return head.page_zero + page * kv.page_stride_bytes;
}

/* Applies ls_rope_store's rule for tokens that are not finite to the key or value in `fragment`.
 * Returns whether it has changed it. The warps of a key and of its value both test the value's
 * input, and so agree on it. */
template <typename Fragment>
LS_DEVICE bool replace_invalid(Fragment &fragment, const ls_kv &kv, const cached_head &head,
                               const staged_rows &rows, int row) {
    Fragment value =
        load_fragment<Fragment>(head.values + row * rows.stride, kv.latent ? 0 : kv.value_width);
    if (is_storable(value) && (!head.is_key || is_storable(fragment)))
        return false;
    if (head.is_key)
        make_key_invalid(fragment, kv.key_width);
    else
        fragment = {};
    return true;
}

/* Applies the transform to a key or value head of each row, and stores the results in a bf16
 * cache. */
template <typename Fragment, typename Transform>
LS_DEVICE void store_in_bf16_cache(const ls_rope_store &op, const Transform &transform,
                                   const cached_head &head, const staged_rows &rows) {
    for_each_row(rows, [&](int row) {
        Fragment fragment = transform.apply(rows, row);
        replace_invalid(fragment, op.kv, head, rows, row);
        char *first = tiles_of_page(op.kv, head, __shfl_sync(ALL_LANES, head.page, row)) +
                      tiled_offset(__shfl_sync(ALL_LANES, head.token, row), lane_column(0));
        store_bf16(fragment, transform.width, [&](int column) {
            return first + (column - lane_column(0)) / TILE * TILE_BYTES;
        });
    });
}

/* Copies this lane's row of 8-bit tiles, and its scale, from `staged_page` to token `token` of
 * `tiles`. The two lanes that have a row take alternate tiles. */
LS_DEVICE void write_quantised_row(char *tiles, int token, const char *staged_page, int width) {
    int row = row_of_lane(), half = lane_index() / MAX_BLOCK_ROWS;
#pragma unroll 2
    for (int column = half * TILE; column < width; column += 2 * TILE)
        *(uint4 *)(tiles + quantised_offset(token, column)) =
            *(const uint4 *)(staged_page + quantised_offset(row, column));
    if (half == 0)
        ((ls_bf16 *)(tiles + scales_offset(width)))[token] =
            ((const ls_bf16 *)(staged_page + scales_offset(width)))[row];
}

/* Applies the transform to a key or value head of each row, and stores the results in an 8-bit
 * cache. They pass through `staged_page`, where row i takes the place of token i. */
template <typename Fragment, typename Transform>
LS_DEVICE void store_in_8_bit_cache(const ls_rope_store &op, const Transform &transform,
                                    const cached_head &head, const staged_rows &rows,
                                    char *staged_page) {
    uint32_t zero_point[Fragment::ROUNDS] = {}; /* only a key has one */
    int zero_point_page = -1;
    for_each_row(rows, [&](int row) {
        int page = __shfl_sync(ALL_LANES, head.page, row);
        if (head.is_key && page != zero_point_page)
            get_zero_point<Fragment>(zero_point, op, transform, rows.first + row,
                                     __shfl_sync(ALL_LANES, head.page_first_row, row),
                                     tiles_of_page(op.kv, head, page));
        zero_point_page = page;
        Fragment fragment = transform.apply(rows, row);
        if (replace_invalid(fragment, op.kv, head, rows, row) && op.kv.latent)
            store_invalid_latent(op.kv, staged_page, row);
        else
            store_quantised(minus_zero_point(fragment, zero_point), transform.width, op.kv.type,
                            staged_page, row);
    });
    __syncwarp();
    if (rows.mask >> row_of_lane() & 1)
        write_quantised_row(tiles_of_page(op.kv, head, head.page), head.token, staged_page,
                            transform.width);
}

/* Applies the head norms and RoPE, and writes the queries to `op.queries` and the keys and values
 * to the cache. */
template <typename Fragment, bool INTERLEAVED>
static __global__ void __launch_bounds__(MAX_WARPS *WARP)
    rope_store_prefill(ls_batch batch, ls_rope_store op, block_plan plan) {
    launch_dependents();
    int first_row = blockIdx.x / plan.head_groups * plan.rows;
    int row_count = LS_MIN(plan.rows, batch.row_count - first_row);
    int index = first_row + LS_MIN(row_of_lane(), row_count - 1);
    ls_row row = batch.rows[index];
    /* The shuffle shows the compiler that a warp's lanes all take the same branches. */
    int warp = __shfl_sync(ALL_LANES, warp_index(), 0);
    int place = blockIdx.x % plan.head_groups * plan.warps + warp;
    int head = head_of_warp(op, LS_MIN(place, plan.heads - 1));
    int key_head = head - op.query_heads, value_head = key_head - op.kv.heads;
    bool is_query = key_head < 0, is_key = !is_query && value_head < 0;
    vectorised_transform<Fragment, INTERLEAVED> transform(op, head);

    /* There is nothing to do past the last head or row, for padding, or for a key or value that
     * another rank stores. */
    bool has_work = place < plan.heads && row_of_lane() < row_count && row.slot != LS_PADDING &&
                    (is_query || ls_is_key_local(batch.stripe, row.page_offset, row.position));
    unsigned mask = __ballot_sync(ALL_LANES, has_work) % (1U << MAX_BLOCK_ROWS);

    int warp_floats = plan.rows * plan.width;
    float2 *rotations = (float2 *)shared_memory();
    float *heads = (float *)(shared_memory() + plan.heads_offset) + warp * warp_floats;
    staged_rows rows = {heads, rotations, plan.width, op.pairs, first_row, mask};
    wait_for_previous_kernel();
    fetch_head(heads, op, transform, rows);
    fetch_rotations(rotations, (const float2 *)op.rotations + (size_t)first_row * op.pairs,
                    row_count * op.pairs);
    commit_copies();

    cached_head cached = {};
    cached.is_key = is_key;
    cached.values = is_key && !op.kv.latent ? heads + warp_floats : heads;
    cached.page_zero =
        is_key ? ls_head_page_at(op.kv, key_head, 0) : page_values(op.kv, LS_MAX(value_head, 0), 0);
    if (has_work && !is_query) {
        cached.page = page_at(batch, row.slot, row.page_offset, row.position);
        cached.token = row.position % LS_PAGE_TOKENS;
        cached.page_first_row = first_row_of_page(batch, index, row.slot, cached.token);
    }
    wait_for_copies<0>();
    __syncthreads();

    if (is_query)
        store_queries(op, transform, head, rows);
    else if (op.kv.type == LS_KV_BF16)
        store_in_bf16_cache<Fragment>(op, transform, cached, rows);
    else
        store_in_8_bit_cache<Fragment>(op, transform, cached, rows,
                                       shared_memory() + plan.pages_offset +
                                           warp * plan.page_bytes);
}

/* Gives a block as many rows as fit, but fewer if there would be too few blocks to fill the GPU. */
static block_plan plan_blocks(const ls_cuda *cuda, int row_count, const ls_rope_store &op) {
    block_plan plan = {};
    plan.heads = op.query_heads + op.kv.heads + value_heads(op.kv);
    plan.warps = LS_MIN(plan.heads, MAX_WARPS);
    plan.head_groups = LS_CEIL_DIV(plan.heads, plan.warps);
    plan.width = LS_MAX(op.kv.key_width, op.kv.value_width);
    plan.rows = MAX_BLOCK_ROWS;
    while (plan.rows > MIN_BLOCK_ROWS &&
           (plan.rows * plan.width > MAX_STAGED_FLOATS ||
            LS_CEIL_DIV(row_count, plan.rows) * plan.head_groups < BLOCKS_PER_SM * cuda->sm_count))
        plan.rows /= 2;
    plan.heads_offset = plan.rows * op.pairs * (int)sizeof(float2);
    plan.pages_offset =
        plan.heads_offset + plan.warps * plan.rows * plan.width * (int)sizeof(float);
    bool quantised = op.kv.heads > 0 && op.kv.type != LS_KV_BF16;
    plan.page_bytes = quantised ? scales_offset(plan.width) + SCALES_BYTES : 0;
    return plan;
}

template <bool INTERLEAVED>
static auto kernel_for_width(int width) {
    return width <= 64    ? rope_store_prefill<head_fragment<64>, INTERLEAVED>
           : width <= 128 ? rope_store_prefill<head_fragment<128>, INTERLEAVED>
           : width <= LS_NARROW_WIDTH
               ? rope_store_prefill<head_fragment<LS_NARROW_WIDTH>, INTERLEAVED>
               : rope_store_prefill<head_fragment<LS_MAX_HEAD_WIDTH>, INTERLEAVED>;
}

/* The number of RoPE pairs must be even. */
void ls_cuda_rope_store_prefill(ls_cuda *cuda, const ls_batch *batch, const ls_rope_store *op) {
    block_plan plan = plan_blocks(cuda, batch->row_count, *op);
    launch_shape shape = {LS_CEIL_DIV(batch->row_count, plan.rows) * plan.head_groups,
                          plan.warps * WARP, plan.pages_offset + plan.warps * plan.page_bytes};
    launch(cuda, shape,
           op->interleaved ? kernel_for_width<true>(plan.width)
                           : kernel_for_width<false>(plan.width),
           without_host_spans(batch), *op, plan);
}
