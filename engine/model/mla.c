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
 * [row][head][width] tensor. `model->mla` has the padded widths; `key` is that of a
 * cached latent and RoPE key together. The kernel `rope_store` splits its input into heads, applies
 * any norm and RoPE, writes the queries to `queries`, and stores keys and values in `kv`. The
 * kernel `linear` takes an fp32 input as `residual`, whatever buffer that is. */
#include "engine/model/attention.h"
#include "engine/model/segments.h"

/* The per-head queries after RoPE, before the key up-projection is absorbed into them. */
static ls_vectors unabsorbed_queries(const ls_pass *pass) {
    return ls_row_major_view(pass->mla.queries, pass->model->heads.query.count,
                             pass->model->mla.query);
}

/* Returns a view of the buffer that the layer's output projection reads. */
static ls_vectors attention_output(const ls_pass *pass, const ls_layer *layer) {
    return (ls_vectors){pass->attended[LS_FULL_ATTENTION], layer->attended_columns,
                        pass->model->mla.value};
}

/* Up-projects the queries if they are low-rank, and applies RoPE to them. */
static void prepare_queries(const ls_pass *pass, const ls_batch *batch, const ls_layer *layer) {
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
}

/* Normalises the latent, applies RoPE to the key, and appends both to the cache. */
void ls_store_mla_key(const ls_pass *pass, const ls_batch *batch, const ls_layer *layer) {
    ls_rope_store key = ls_layer_rope_operands(pass, layer);
    key.qkv = pass->qkv + layer->mla.key_offset;
    key.qkv_stride = layer->qkv.matrix.rows;
    key.key_norm = layer->key_norm;
    key.rotary_start = pass->model->mla.latent;
    key.kv = ls_layer_kv(pass, layer);
    pass->device->kernels->rope_store(pass->device, batch, &key);
}

/* output = W_UV attention(W_UK^T query, cached latents), with one W_UK and W_UV for each head. */
static void attend_absorbed(const ls_pass *pass, const ls_sub_batch *spans, const ls_layer *layer) {
    const ls_kernels *kernels = pass->device->kernels;
    ls_range rows = spans->rows;
    int heads = pass->model->heads.query.count;
    ls_vectors queries = ls_own_query_buffer(pass, layer, rows);
    ls_vectors latents = ls_row_major_view(pass->mla.latents, heads, pass->model->mla.latent);
    kernels->per_head(pass->device,
                      &(ls_per_head){.weights = layer->mla.absorb,
                                     .rows = rows.count,
                                     .heads = heads,
                                     .input = ls_from_row(unabsorbed_queries(pass), rows.first),
                                     .output = ls_from_row(queries, rows.first)});
    ls_attend(pass, spans, layer, latents);
    kernels->per_head(pass->device, &(ls_per_head){.weights = layer->mla.value_up,
                                                   .rows = rows.count,
                                                   .heads = heads,
                                                   .input = ls_from_row(latents, rows.first),
                                                   .output = ls_from_row(
                                                       attention_output(pass, layer), rows.first)});
}

/* Expands the cached latents at the positions `keys` into this rank's heads' keys and values in
 * `segment_kv`, a small scratch KV cache. */
static void expand_segment(const ls_pass *pass, const ls_layer *layer, const ls_local_keys *latents,
                           ls_range keys) {
    const ls_kernels *kernels = pass->device->kernels;
    const ls_latent_scratch *mla = &pass->mla;
    ls_matrix expand = layer->mla.expand;
    kernels->read_keys(pass->device, &latents->batch,
                       &(ls_read_keys){.kv = latents->kv,
                                       .first = keys.first - latents->keys.first,
                                       .count = keys.count,
                                       .output = mla->segment_latents,
                                       .output_stride = expand.columns});
    kernels->linear(pass->device, &(ls_linear){.weights = expand,
                                               .tokens = keys.count,
                                               .residual = mla->segment_latents,
                                               .residual_stride = expand.columns,
                                               .output = mla->segment_heads});
    /* Store the result as one sequence from position 0. RoPE has been applied already. */
    ls_batch segment = ls_scratch_cache_batch(
        (ls_batch){.row_count = keys.count, .rows = mla->segment_rows}, mla->segment_table);
    kernels->rope_store(pass->device, &segment,
                        &(ls_rope_store){.qkv = mla->segment_heads,
                                         .qkv_stride = expand.rows,
                                         .kv = mla->segment_kv});
}

/* Attends for one prefill span in the expanded form, a segment of its keys at a time. With context
 * parallelism, the latents are first gathered, several segments at a time. */
static void attend_expanded(const ls_pass *pass, const ls_sub_batch *span, const ls_layer *layer) {
    const ls_latent_scratch *mla = &pass->mla;
    ls_range all_keys = {0, span->batch.host_spans[0].position + span->rows.count};
    ls_segmented_attention attention = {.device = pass->device,
                                        .batch =
                                            ls_scratch_cache_batch(span->batch, mla->segment_table),
                                        .op = {.queries = unabsorbed_queries(pass),
                                               .query_heads = pass->model->heads.query.count,
                                               .group = 1,
                                               .scale = layer->config->score_scale,
                                               .output = attention_output(pass, layer)},
                                        .keys = all_keys,
                                        .parts = mla->parts,
                                        .max_parts = LS_SEGMENT_PARTS};
    ls_kv cache = ls_layer_kv(pass, layer);
    for (int first = 0; first < all_keys.count;) {
        ls_local_keys latents =
            span->transfer == LS_MOVE_CACHE
                ? ls_gather_keys(pass, &span->batch, LS_FULL_ATTENTION, cache, first)
                : (ls_local_keys){all_keys, cache, span->batch};
        for (int end = first + latents.keys.count; first < end;) {
            ls_range keys = {first, LS_MIN(mla->segment_keys, end - first)};
            expand_segment(pass, layer, &latents, keys);
            ls_attend_to_segment(&attention, mla->segment_kv, keys);
            first += keys.count;
        }
    }
}

/* Compares the two forms by their multiplications for one head, over a batch's prefill spans. Each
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

/* Attends for a sub-batch. Its decode spans come first and are always absorbed. Its prefill spans
 * all take one form, which can be the expanded one only if their latents come to this rank. The
 * forms round differently, so a deterministic model keeps to decoding's. */
static void attend_sub_batch(const ls_pass *pass, const ls_sub_batch *spans,
                             const ls_layer *layer) {
    const ls_batch *batch = &spans->batch;
    bool may_expand = spans->transfer != LS_MOVE_QUERIES && !pass->model->is_deterministic;
    bool expands = may_expand && expanded_is_cheaper(pass, batch);
    int absorbed_count = expands ? batch->decode_spans : batch->span_count;
    if (absorbed_count > 0) {
        ls_sub_batch absorbed = ls_select_spans(batch, 0, absorbed_count, spans->transfer);
        attend_absorbed(pass, &absorbed, layer);
    }
    for (int index = absorbed_count; index < batch->span_count; index++) {
        ls_sub_batch span = ls_select_spans(batch, index, 1, spans->transfer);
        attend_expanded(pass, &span, layer);
    }
}

void ls_attend_mla(const ls_pass *pass, const ls_batch *batch, const ls_layer *layer) {
    prepare_queries(pass, batch, layer);
    ls_store_mla_key(pass, batch, layer);
    for (int first = 0; first < batch->span_count;) {
        ls_sub_batch spans = ls_sub_batch_at(pass, batch, layer, first);
        attend_sub_batch(pass, &spans, layer);
        first += spans.batch.span_count;
    }
}
