/* The embedding lookup, the RoPE cos/sin table, and the kernel that applies RoPE and writes the KV
 * cache for few rows, as in decode. Longer prefills use rope_store_prefill.cu instead.
 *
 * A row is one token of the batch, and its slot identifies its sequence. A fragment is one lane's
 * part of a head: two neighbouring elements in each round of 64. A page holds a KV head's keys and
 * values for 16 tokens, and under context parallelism is stored on only one rank.
 *
 * Layout: one block per row, or for rope_store one warp per head of a row.
 *
 * Limited by: in decode, the latency of one or two dependent loads; in prefill, bandwidth. */
#include "kernels/cuda/cache_write.cuh"
#include "kernels/cuda/weight_pieces.cuh"

constexpr int EMBED_THREADS = 256, ROPE_TABLE_THREADS = 64;
constexpr int ROPE_WARPS = 4, ROPE_THREADS = ROPE_WARPS * WARP;

/* With fewer prefill rows than this, the shorter latency of a warp per row matters more than
 * repeating a head's set-up for every row. */
constexpr int MIN_PREFILL_KERNEL_ROWS = 32;

/* Returns {cos, sin} of the angle, times the amplitude. Reducing the angle in double precision
 * is accurate enough at any position, and avoids the table in local memory that sincosf needs
 * for large angles. */
LS_DEVICE float2 cos_sin(float angle, float amplitude) {
    double turns = angle * (0.5 / M_PI);
    float sine, cosine;
    sincospif((float)(2 * (turns - rint(turns))), &sine, &cosine);
    return {cosine * amplitude, sine * amplitude};
}

/* Writes each row's scaled embedding, or zeros if another rank has that part of the table. With
 * `by_position` it adds a position embedding instead. A row's token may be a code for one in
 * `last_sampled`. One block per row. */
template <ls_weight_format FORMAT>
static __global__ void embed(const ls_row *rows, ls_embed op) {
    launch_dependents_and_wait();
    size_t index = blockIdx.x;
    ls_row row = rows[index];
    if (row.slot != LS_PADDING)
        row.token = ls_resolve_token(op.last_sampled, row.slot, row.token);
    int local = (op.by_position ? row.position : row.token) - op.first;
    bool is_local = row.slot != LS_PADDING && local >= 0 && local < op.count;

    int columns = op.table.columns;
    auto store = [&](float4 *output, float4 x) {
        float4 before = op.by_position ? *output : float4{};
        *output = {before.x + op.scale * x.x, before.y + op.scale * x.y, before.z + op.scale * x.z,
                   before.w + op.scale * x.w};
    };
    for (int column = 8 * threadIdx.x; column < columns; column += 8 * EMBED_THREADS) {
        float x[8] = {};
        if (is_local)
            read_eight_weights<FORMAT>(op.table, local, column, x);
        float4 *output = (float4 *)(op.output + index * columns + column);
        store(output, {x[0], x[1], x[2], x[3]});
        store(output + 1, {x[4], x[5], x[6], x[7]});
    }
}

/* Fills the table of each row's RoPE {cos, sin}, which every layer then reads. `frequency_set`
 * selects the row's table of frequencies. One block per row, and one thread per RoPE pair. */
static __global__ void rope_table(const ls_row *rows, ls_rope_table op) {
    launch_dependents_and_wait();
    size_t index = blockIdx.x;
    ls_row row = rows[index];
    if (row.slot == LS_PADDING)
        return;
    const float *frequencies = op.frequencies + row.frequency_set * op.pairs;
    for (int i = threadIdx.x; i < op.pairs; i += ROPE_TABLE_THREADS)
        ((float2 *)op.rotations)[index * op.pairs + i] =
            cos_sin((float)row.position * frequencies[i], op.amplitude);
}

/* Applies the head norms and RoPE, and writes the queries to `op.queries` and the keys and values
 * to the cache. One warp takes each query, key or value head of a row. In decode it costs one round
 * trip to L2, since everything else is done before the previous kernel ends. */
template <typename Fragment>
static __global__ void __launch_bounds__(ROPE_THREADS)
    rope_store(ls_batch batch, ls_rope_store op) {
    launch_dependents();
    int index = blockIdx.x;
    ls_row row = batch.rows[index];
    bool is_local =
        row.slot != LS_PADDING && ls_is_key_local(batch.stripe, row.page_offset, row.position);
    int page = 0, token = row.position % LS_PAGE_TOKENS, page_first_row = -1;
    if (is_local) {
        page = page_at(batch, row.slot, row.page_offset, row.position);
        page_first_row = first_row_of_page(batch, index, row.slot, token);
    }
    int head = blockIdx.y * ROPE_WARPS + warp_index();
    int key_head = head - op.query_heads, value_head = key_head - op.kv.heads;
    bool is_query = key_head < 0, is_value = value_head >= 0, is_key = !is_query && !is_value;
    /* Nothing to do for padding, for a key or value that another rank stores, or past the last
     * head. */
    if (is_query ? row.slot == LS_PADDING : !is_local || value_head >= value_heads(op.kv))
        return wait_for_previous_kernel();
    head_transform<Fragment> transform(op, head);
    int width = transform.width;
    char *target = is_query   ? (char *)ls_vector_at(op.queries, index, head)
                   : is_value ? page_values(op.kv, value_head, page)
                              : ls_head_page_at(op.kv, key_head, page);
    bool quantised = !is_query && op.kv.type != LS_KV_BF16;
    /* The warps of a key and of its value both test the value's input, and so agree on it. */
    const float *value_input = op.qkv + (size_t)index * op.qkv_stride +
                               (op.query_heads + op.kv.heads) * op.kv.key_width +
                               (is_value ? value_head : LS_MAX(key_head, 0)) * op.kv.value_width;
    int tested_width = is_query || op.kv.latent ? 0 : op.kv.value_width;
    wait_for_previous_kernel();

    uint32_t zero_point[Fragment::ROUNDS] = {}; /* only an 8-bit key has one */
    if (quantised && is_key)
        get_zero_point<Fragment>(zero_point, op, transform, index, page_first_row, target);
    Fragment value = load_fragment<Fragment>(value_input, tested_width);
    Fragment fragment = transform.apply(op, index);
    bool invalid_value = !is_storable(value);
    bool invalid_key = is_key && (invalid_value || !is_storable(fragment));
    if (invalid_key)
        make_key_invalid(fragment, width);
    if (is_value && invalid_value)
        fragment = {};

    if (quantised && invalid_key && op.kv.latent)
        store_invalid_latent(op.kv, target, token);
    else if (quantised)
        store_quantised(minus_zero_point(fragment, zero_point), width, op.kv.type, target, token);
    else
        store_bf16(fragment, width, [&](int column) {
            return target + (is_query ? 2 * column : tiled_offset(token, column));
        });
}

void ls_cuda_embed(ls_device *device, const ls_batch *batch, const ls_embed *op) {
    if (batch->row_count == 0)
        return;
    with_constant_format(op->table.format, [&](auto format) {
        launch(ls_cuda_of(device), {batch->row_count, EMBED_THREADS},
               embed<decltype(format)::value>, batch->rows, *op);
    });
}

void ls_cuda_rope_table(ls_device *device, const ls_batch *batch, const ls_rope_table *op) {
    if (batch->row_count > 0 && op->pairs > 0)
        launch(ls_cuda_of(device), {batch->row_count, ROPE_TABLE_THREADS}, rope_table, batch->rows,
               *op);
}

void ls_cuda_rope_store(ls_device *device, const ls_batch *batch, const ls_rope_store *op) {
    int heads = op->query_heads + op->kv.heads + value_heads(op->kv);
    if (batch->row_count == 0 || heads == 0)
        return;
    /* An odd number of RoPE pairs is too rare to be worth a prefill kernel of its own. */
    if (batch->row_count - ls_decode_rows(batch) >= MIN_PREFILL_KERNEL_ROWS && op->pairs % 2 == 0)
        return ls_cuda_rope_store_prefill(ls_cuda_of(device), batch, op);
    auto kernel = LS_MAX(op->kv.key_width, op->kv.value_width) > LS_NARROW_WIDTH
                      ? rope_store<head_fragment<LS_MAX_HEAD_WIDTH>>
                      : DISPATCH_HEAD_WIDTH(rope_store, head_fragment, op->kv);
    launch(ls_cuda_of(device),
           {dim3(batch->row_count, LS_CEIL_DIV(heads, ROPE_WARPS)), ROPE_THREADS}, kernel,
           without_host_spans(batch), *op);
}
