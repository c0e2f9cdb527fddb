/* Works out a rank's shard: its heads, its vocabulary, and where its layers' caches lie.
 *
 * A layer's class, or `kind`, is full attention (LS_FULL_ATTENTION) or sliding-window attention
 * (LS_SLIDING_WINDOW). A block is one layer's keys and values for one KV head and one page. The
 * geometry says how blocks are packed into pages, and a layer's place is where its blocks are.
 * Widths are padded to multiples of LS_TILE or LS_HEAD_TILE. */
#include "engine/model/model.h"

#include <limits.h>
#include <stdlib.h>

#include "base/host.h"
#include "engine/model/delta_net.h"

/* In a smaller step, two collectives' latency would cost more than the halved bytes save. */
enum { DEFAULT_SEQUENCE_PARALLEL_TOKENS = 256 };

ls_kv_type ls_kv_type_of(ls_cache_type type) {
    if (type == LS_CACHE_FP8)
        return LS_KV_FP8;
    return type == LS_CACHE_INT8 ? LS_KV_INT8 : LS_KV_BF16;
}

ls_heads ls_heads_of(const ls_config *config, ls_layout layout, int ranks, int rank) {
    if (layout == LS_STRIPE)
        return ls_stripe_heads(config->query_heads, config->kv_heads, ranks, rank);
    return ls_shard_heads(config->query_heads, config->kv_heads, ranks, rank);
}

ls_range ls_kv_heads_for(const ls_config *config, int kind, ls_range queries) {
    int queries_per_kv = config->query_heads / ls_kv_heads_of_class(config, kind);
    int first = queries.first / queries_per_kv;
    return (ls_range){first, LS_CEIL_DIV(queries.first + queries.count, queries_per_kv) - first};
}

/* Returns the most KV heads that any rank holds in a sliding-window layer, for each that it holds
 * in a full-attention layer. All ranks have the same page tables, so they all make room for that.
 */
static int window_head_ratio(const ls_config *config, ls_layout layout, int ranks) {
    int ratio = 1;
    for (int rank = 0; config->window_kv_heads > config->kv_heads && rank < ranks; rank++) {
        ls_heads heads = ls_heads_of(config, layout, ranks, rank);
        int window_heads = ls_kv_heads_for(config, LS_SLIDING_WINDOW, heads.cp_query).count;
        ratio = LS_MAX(ratio, LS_CEIL_DIV(window_heads, heads.kv.count));
    }
    return ratio;
}

/* The default is on where that has been measured to cost under 3% (docs/determinism.md). The mode
 * splits a sequence's keys less finely, which costs nothing while each thread can have a KV head.
 */
ls_determinism ls_resolve_determinism(const ls_config *config, const ls_settings *settings,
                                      bool on_gpu, int ranks, int threads) {
    if (settings->determinism != LS_DETERMINISM_AUTO)
        return settings->determinism;
    bool has_bf16_weights = settings->weights == LS_WEIGHTS_BF16 ||
                            (settings->weights == LS_WEIGHTS_AUTO && !config->quantisation.method);
    bool is_cheap = !on_gpu && ranks == 1 && threads <= LS_MAX(config->kv_heads, 2) &&
                    has_bf16_weights && settings->kv_type == LS_CACHE_BF16 &&
                    config->mla.latent == 0 && config->experts.count == 0;
    return is_cheap ? LS_DETERMINISM_ON : LS_DETERMINISM_OFF;
}

/* Pads MLA's widths for the kernels. A query is its non-RoPE ("nope") part, which ends at
 * `rotary_start`, and then its RoPE part. A cached key is the latent and then the RoPE key. */
static ls_latent_widths padded_mla_widths(ls_latent_config mla) {
    int nope = LS_ROUND_UP(mla.nope_width, LS_HEAD_TILE);
    int rotary = LS_ROUND_UP(mla.rotary_width, LS_HEAD_TILE);
    int latent = LS_ROUND_UP(mla.latent, LS_TILE);
    return (ls_latent_widths){.query = LS_ROUND_UP(nope + rotary, LS_TILE),
                              .rotary_start = nope,
                              .value = LS_ROUND_UP(mla.value_width, LS_TILE),
                              .latent = latent,
                              .key = latent + rotary};
}

ls_kv ls_kv_shape_of_class(const ls_model *model, int kind) {
    int width = LS_ROUND_UP(model->config->head_widths[kind], LS_HEAD_TILE);
    bool uses_mla = model->config->mla.latent > 0;
    return (ls_kv){.heads = ls_own_kv_heads(model, kind).count,
                   .key_width = uses_mla ? model->mla.key : width,
                   .value_width = uses_mla ? model->mla.latent : width,
                   .type = model->kv_type,
                   .latent = uses_mla};
}

/* Chooses the layout of a cache page, and gives each layer its place in it. `kv_layer` is the layer
 * whose KV cache a layer reads; one that shares an earlier layer's gets that layer's place. */
static void init_layers(ls_model *model) {
    const ls_config *config = model->config;
    ls_layer_class classes[LS_ATTENTION_KINDS] = {{0}};
    for (int index = 0; index < config->layers; index++)
        if (config->layer[index].kv_layer == index)
            classes[config->layer[index].kind].layers++;
    for (int kind = 0; kind < LS_ATTENTION_KINDS; kind++)
        classes[kind].block_bytes = ls_head_page_bytes(ls_kv_shape_of_class(model, kind));
    classes[LS_SLIDING_WINDOW].head_ratio = window_head_ratio(
        config, model->heads.cp_size > 1 ? LS_STRIPE : LS_REPLICATE, model->ranks);
    model->geometry = ls_choose_geometry(classes, config->window, config->model_max_positions);

    int placed[LS_ATTENTION_KINDS] = {0};
    for (int index = 0; index < config->layers; index++) {
        const ls_layer_config *layer_config = &config->layer[index];
        int kind = layer_config->kind;
        ls_layer *layer = &model->layers[index];
        *layer = (ls_layer){.config = layer_config, .output_scale = 1};
        if (kind == LS_LINEAR_ATTENTION)
            continue;
        layer->head_width = LS_ROUND_UP(config->head_widths[kind], LS_HEAD_TILE);
        if (layer_config->kv_layer < index)
            layer->place = model->layers[layer_config->kv_layer].place;
        else
            layer->place = ls_place_layer(&model->geometry, kind, placed[kind]++);
    }
}

void ls_model_init(ls_model *model, const ls_config *config, ls_checkpoint *checkpoint,
                   const ls_settings *settings, int ranks, int rank) {
    *model = (ls_model){
        .config = config,
        .rank = rank,
        .ranks = ranks,
        .is_deterministic = settings->determinism == LS_DETERMINISM_ON,
        .sequence_parallel_tokens = settings->sequence_parallel_tokens
                                        ? settings->sequence_parallel_tokens
                                        : DEFAULT_SEQUENCE_PARALLEL_TOKENS,
        .kv_type = ls_kv_type_of(settings->kv_type),
        .heads = ls_heads_of(config, settings->kv_layout, ranks, rank),
        .vocabulary = ls_shard_width(config->vocabulary, LS_TILE, ranks, rank),
        .positions = ls_shard_width(config->learned_positions, LS_TILE, ranks, rank),
        .mla = padded_mla_widths(config->mla),
        .windows = {[LS_SLIDING_WINDOW] = config->window},
        .layers = ls_alloc(config->layers, sizeof(ls_layer)),
        .specs = ls_weight_specs_begin(config, checkpoint, settings->weights),
    };
    model->embedded_tokens = model->vocabulary;
    model->specs.is_deterministic = model->is_deterministic;
    init_layers(model);
    if (config->delta_net.layers > 0)
        ls_init_delta_net(model, settings->kv_layout, settings->draft_tokens);
}

/* Spreads a drafter's layers over the page tables in which its target keeps whole sequences, or
 * over all of them if the target has only sliding-window layers. The drafter then sees no further
 * back than they do. */
static void place_in_target_pages(ls_model *model) {
    const ls_config *config = model->config;
    ls_geometry *geometry = &model->geometry;
    ls_tables tables = model->target->geometry.tables;
    int table_count = tables.full_attention_tables ? tables.full_attention_tables : tables.count;
    int placed = 0, used_planes[LS_MAX_TABLES] = {0};
    geometry->tables = tables;
    geometry->planes = 0;
    geometry->plane_bytes = 0;
    for (int index = 0; index < config->layers; index++) {
        ls_layer *layer = &model->layers[index];
        if (layer->config->kv_layer < index) {
            layer->place = model->layers[layer->config->kv_layer].place;
            continue;
        }
        int table = placed++ % table_count;
        layer->place = (ls_layer_place){.table = table, .plane = used_planes[table]};
        used_planes[table] += LS_MAX(geometry->classes[layer->config->kind].head_ratio, 1);
        geometry->planes = LS_MAX(geometry->planes, used_planes[table]);
        geometry->plane_bytes =
            LS_MAX(geometry->plane_bytes, geometry->classes[layer->config->kind].block_bytes);
    }
    for (int kind = 0; tables.full_attention_tables == 0 && kind < LS_ATTENTION_KINDS; kind++)
        if (model->windows[kind] == 0 || model->windows[kind] > tables.window_tokens)
            model->windows[kind] = tables.window_tokens;
}

void ls_model_init_drafter(ls_model *model, const ls_config *config, ls_checkpoint *checkpoint,
                           const ls_settings *settings, const ls_model *target) {
    const ls_draft_head_config *head = &config->draft_head;
    ls_settings own = *settings;
    own.kv_layout = LS_REPLICATE;
    if (head->kind != LS_MTP_HEAD || settings->draft_weights != LS_WEIGHTS_AUTO)
        own.weights = settings->draft_weights;
    if (head->kind)
        own.sequence_parallel_tokens = INT_MAX;
    bool is_sharded = target->ranks <= config->query_heads;
    ls_model_init(model, config, checkpoint, &own, is_sharded ? target->ranks : 1,
                  is_sharded ? target->rank : 0);
    model->target = target;
    model->layers[0].reads_joined_input = head->kind == LS_EAGLE3_HEAD;
    place_in_target_pages(model);

    /* The two vocabularies may differ in the padding at their ends. */
    ls_range shard = target->vocabulary;
    shard.count = LS_MAX(LS_MIN(shard.count, config->vocabulary - shard.first), 0);
    if (is_sharded || head->kind)
        model->embedded_tokens = shard;
    model->vocabulary = head->vocabulary
                            ? ls_shard_width(head->vocabulary, LS_TILE, target->ranks, target->rank)
                            : shard;
}

void ls_model_free(ls_model *model) {
    free(model->layers);
    free(model->specs.items);
}
