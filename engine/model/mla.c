/* Multi-head latent attention (MLA). The cache holds each token's latent and RoPE key.
 * There are two ways to attend to them.
 *
 * Absorbed: the up-projections move to the query and the output, and attention is MQA on the cache
 * as it is. Decoding always does this. Expanded: a segment of the cache at a time becomes every
 * head's keys and values. That costs more for each key and less for each pair of query and key, so
 * it is cheaper for long prefill chunks.
 *
 * A batch has one row for each token. A span is one sequence's consecutive rows, and its `position`
 * counts the tokens cached before them. An ls_vectors is a strided view of a
 * [row][key_and_value_width][width] tensor. `model->mla` has the padded widths; `key` is that of a
 * cached latent and RoPE key together. The kernel `rope_store` splits its input into heads, applies
 * any norm and RoPE, writes the queries to `queries`, and stores keys and values in `kv`. The
 * kernel `linear` takes an fp32 input as `residual`, whatever buffer that is. */
#include "engine/model/attention.h"

/* The per-head queries after RoPE, before the key up-projection is absorbed into them. */
static ls_vectors unabsorbed_queries(const ls_pass *pass) {
    return ls_row_major_view(pass->mla.queries, pass->model->heads.query.count,
                             pass->model->mla.query);
}

/* Returns a view of the buffer that the layer's output projection reads. */
static ls_vectors attention_output(const ls_pass *pass, const ls_layer *layer) {
    return (ls_vectors){pass->attended[LS_FULL_ATTENTION], layer->output.matrix.columns,
                        pass->model->mla.value};
}

/* Up-projects the queries if they are low-rank, and applies RoPE to them. Then normalises the
 * latent, applies RoPE to the key, and appends both to the cache. */
static void prepare_queries_and_cache_key(const ls_pass *pass, const ls_batch *batch,
                                          const ls_layer *layer) {
    const ls_kernels *kernels = pass->device->kernels;
    ls_latent_widths widths = pass->model->mla;
    ls_rope_store queries = ls_layer_rope_operands(pass, layer);
    queries.qkv = pass->qkv;
    queries.qkv_stride = layer->qkv.matrix.rows;
    if (layer->mla.query_norm.gain) {
        kernels->linear(pass->device, &(ls_linear){.weights = layer->mla.query_up,
                                                   .tokens = batch->row_count,
                                                   .norm = layer->mla.query_norm,
                                                   .residual = pass->qkv,
                                                   .residual_stride = layer->qkv.matrix.rows,
                                                   .output = pass->mla.projected_queries});
        queries.qkv = pass->mla.projected_queries;
        queries.qkv_stride = layer->mla.query_up.rows;
    }
    queries.query_heads = pass->model->heads.query.count;
    queries.rotary_start = widths.rotary_start;
    queries.queries = unabsorbed_queries(pass);
    /* With no KV heads nothing is stored; `kv` only gives the width of a head. */
    queries.kv = (ls_kv){.key_width = widths.query, .value_width = widths.value};
    kernels->rope_store(pass->device, batch, &queries);

    ls_rope_store key = ls_layer_rope_operands(pass, layer);
    key.qkv = pass->qkv + layer->mla.key_offset;
    key.qkv_stride = layer->qkv.matrix.rows;
    key.key_norm = layer->key_norm;
    key.rotary_start = widths.latent;
    key.kv = ls_layer_kv(pass, layer);
    kernels->rope_store(pass->device, batch, &key);
}

/* output = W_UV attention(W_UK^T query, cached latents), with one W_UK and W_UV for each head. */
static void attend_absorbed(const ls_pass *pass, const ls_batch *batch, const ls_layer *layer) {
    const ls_kernels *kernels = pass->device->kernels;
    int rows = batch->row_count, heads = pass->model->heads.query.count;
    int query_width = layer->mla.absorb.rows;
    ls_vectors latents = ls_row_major_view(pass->mla.latents, heads, pass->model->mla.latent);
    kernels->per_head(pass->device,
                      &(ls_per_head){.weights = layer->mla.absorb,
                                     .rows = rows,
                                     .heads = heads,
                                     .input = unabsorbed_queries(pass),
                                     .output = ls_own_query_buffer(pass, rows, query_width)});
    ls_attend(pass, batch, layer, query_width, latents);
    kernels->per_head(pass->device, &(ls_per_head){.weights = layer->mla.value_up,
                                                   .rows = rows,
                                                   .heads = heads,
                                                   .input = latents,
                                                   .output = attention_output(pass, layer)});
}

/* Expands `keys` of a span's cached latents, from position `first`, into this rank's heads' keys
 * and values in `segment_kv`, a small scratch KV cache. With context parallelism it gathers the
 * latents first, since they are hundreds of times smaller than the queries and outputs that would
 * be sent otherwise. */
static void expand_segment(const ls_pass *pass, const ls_batch *batch, const ls_layer *layer,
                           int span, int first, int keys) {
    const ls_kernels *kernels = pass->device->kernels;
    const ls_latent_scratch *mla = &pass->mla;
    ls_matrix expand = layer->mla.expand;
    kernels->read_keys(pass->device, batch,
                       &(ls_read_keys){.kv = ls_layer_kv(pass, layer),
                                       .span = span,
                                       .first = first,
                                       .count = keys,
                                       .output = mla->segment_latents,
                                       .output_stride = expand.columns});
    /* A rank reads zeros for the keys of other ranks, so the sum gathers them. */
    if (batch->stripe.cp_size > 1 && pass->collectives)
        pass->collectives->all_reduce(pass->collectives, mla->segment_latents,
                                      (size_t)keys * expand.columns, LS_SUM_FLOAT);
    kernels->linear(pass->device, &(ls_linear){.weights = expand,
                                               .tokens = keys,
                                               .residual = mla->segment_latents,
                                               .residual_stride = expand.columns,
                                               .output = mla->segment_heads});
    /* Store the result as one sequence from position 0. RoPE has been applied already. */
    ls_batch segment = {.row_count = keys,
                        .rows = mla->segment_rows,
                        .page_table = mla->segment_table,
                        .stripe = {.cp_size = 1}};
    kernels->rope_store(pass->device, &segment,
                        &(ls_rope_store){.qkv = mla->segment_heads,
                                         .qkv_stride = expand.rows,
                                         .kv = mla->segment_kv});
}

static ls_vectors starting_at_row(ls_vectors vectors, int row) {
    vectors.data = ls_vector_at(vectors, row, 0);
    return vectors;
}

/* Attends for one prefill span in the expanded form, a segment of its keys at a time. With several
 * segments, each gives a partial result (a part) with its log-sum-exp. Whenever LS_SEGMENT_PARTS
 * parts have piled up they are merged into the first, and after the last segment all are merged
 * into the output. */
static void attend_expanded(const ls_pass *pass, const ls_batch *batch, const ls_layer *layer,
                            int span_index) {
    const ls_kernels *kernels = pass->device->kernels;
    const ls_latent_scratch *mla = &pass->mla;
    ls_row_span span = batch->host_spans[span_index];
    int heads = pass->model->heads.query.count, width = pass->model->mla.value;
    int all_keys = span.position + span.rows;
    ls_batch span_batch = {.row_count = batch->row_count,
                           .span_count = 1,
                           .rows = batch->rows,
                           .spans = batch->spans + span_index,
                           .host_spans = batch->host_spans + span_index,
                           .page_table = mla->segment_table,
                           .stripe = {.cp_size = 1}};
    ls_vectors parts = ls_row_major_view(mla->parts, heads, width + LS_LOG_SUM_EXP_ELEMENTS);
    ls_merge merge = {.parts = starting_at_row(parts, span.first_row),
                      .part_stride = batch->row_count * parts.row_stride,
                      .rows = span.rows,
                      .heads = heads,
                      .width = width};
    ls_attention op = {.queries = unabsorbed_queries(pass),
                       .query_heads = heads,
                       .group = 1,
                       .kv = mla->segment_kv,
                       .scale = layer->config->score_scale,
                       .output = attention_output(pass, layer),
                       .with_log_sum_exp = all_keys > mla->segment_keys};
    for (; op.segment_first < all_keys; op.segment_first += op.segment_keys) {
        op.segment_keys = LS_MIN(mla->segment_keys, all_keys - op.segment_first);
        expand_segment(pass, batch, layer, span_index, op.segment_first, op.segment_keys);
        if (op.with_log_sum_exp) {
            op.output = parts;
            op.output.data += merge.part_count * merge.part_stride;
            merge.part_count++;
        }
        kernels->attention(pass->device, &span_batch, &op);

        bool is_last = op.segment_first + op.segment_keys == all_keys;
        bool must_merge = is_last ? merge.part_count > 0 : merge.part_count == LS_SEGMENT_PARTS;
        if (!must_merge)
            continue;
        merge.with_log_sum_exp = !is_last;
        merge.output =
            is_last ? starting_at_row(attention_output(pass, layer), span.first_row) : merge.parts;
        kernels->merge(pass->device, &merge);
        merge.part_count = 1;
    }
}

/* Compares the two forms by their multiplications for one head, over the step's prefill spans. Each
 * sum is the attention itself plus the up-projections, which the absorbed form applies to every new
 * token and the expanded form to every key. Expanding also needs scratch memory
 * (`segment_keys`). */
static bool expanded_is_cheaper(const ls_pass *pass, const ls_batch *batch) {
    ls_latent_widths widths = pass->model->mla;
    double absorbed = 0, expanded = 0, key_and_value_width = widths.query + widths.value;
    for (int i = batch->decode_spans; i < batch->span_count; i++) {
        ls_row_span span = batch->host_spans[i];
        double pairs = span.rows * (span.position + span.rows / 2.0); /* of a query and a key */
        absorbed +=
            pairs * (widths.key + widths.latent) + span.rows * key_and_value_width * widths.key;
        expanded += pairs * key_and_value_width +
                    (span.position + span.rows) * key_and_value_width * widths.key;
    }
    return pass->mla.segment_keys > 0 && expanded < absorbed;
}

void ls_attend_mla(const ls_pass *pass, const ls_batch *batch, const ls_layer *layer) {
    prepare_queries_and_cache_key(pass, batch, layer);
    /* Decode spans, of one row each, come first and are always absorbed. The prefill spans all take
     * one form. */
    ls_batch absorbed = *batch;
    if (expanded_is_cheaper(pass, batch))
        absorbed.row_count = absorbed.span_count = batch->decode_spans;
    if (absorbed.row_count > 0)
        attend_absorbed(pass, &absorbed, layer);
    for (int span = absorbed.span_count; span < batch->span_count; span++)
        attend_expanded(pass, batch, layer, span);
}
