/* Sizes and places the forward pass's activations and scratch memory.
 *
 * `rows` is the most tokens in a step, and a span is one sequence's part of a step. A matrix is
 * [output][input], so its `rows` is its output width; `model->head` is the output head,
 * [vocabulary][hidden]. A layer's class, or `kind`, is full attention (LS_FULL_ATTENTION) or
 * sliding-window attention (LS_SLIDING_WINDOW). With context parallelism, `heads.cp_query` is the
 * query heads of all `cp_size` ranks that share this rank's KV heads. */
#include "engine/model/pass.h"

#include <stdlib.h>

#include "base/host.h"
#include "engine/model/context_parallel.h"
#include "engine/model/delta_net.h"
#include "engine/model/draft_head.h"
#include "engine/model/sublayer.h"

enum { MAX_SEGMENT_KEYS = 1024 };

ls_page_pool ls_cache_shape(const ls_model *model, int pages) {
    /* A page consists of equal planes, each for one KV head and usually one layer. */
    return (ls_page_pool){.planes = model->geometry.planes * model->heads.kv.count,
                          .pages = pages,
                          .block_bytes = model->geometry.plane_bytes};
}

size_t ls_page_bytes(const ls_model *model) {
    ls_page_pool shape = ls_cache_shape(model, 1);
    return shape.planes * shape.block_bytes;
}

ls_page_pool ls_lay_out_page_pool(const ls_model *model, ls_arena *arena, int pages) {
    ls_page_pool pool = ls_cache_shape(model, pages);
    pool.data = ls_arena_alloc(arena, pages, ls_page_bytes(model));
    return pool;
}

/* Returns the largest padded width of any query, key or value. */
static int widest_head(const ls_model *model) {
    ls_kv full_attention = ls_kv_shape_of_class(model, LS_FULL_ATTENTION),
          sliding_window = ls_kv_shape_of_class(model, LS_SLIDING_WINDOW);
    int widest_key = LS_MAX(full_attention.key_width, sliding_window.key_width);
    return LS_MAX(widest_key, LS_MAX(model->mla.query, model->mla.value));
}

ls_limits ls_pass_limits(const ls_model *model, int rows, int samples) {
    ls_limits limits = {.rows = rows,
                        .spans = samples,
                        .matrix_columns = ls_after_gather(model->head).columns,
                        .query_heads = model->heads.cp_query.count,
                        .head_width = widest_head(model),
                        .vocabulary = model->head.rows,
                        .top_k = model->config->experts.top_k,
                        .experts = model->config->experts.count,
                        .hidden = model->head.columns,
                        .state_heads = model->delta_net_heads.value.count,
                        .deterministic = model->is_deterministic};
    for (const ls_weight_spec *spec = model->specs.items;
         spec < model->specs.items + model->specs.count; spec++) {
        ls_matrix matrix = spec->matrix;
        int columns = LS_MAX(matrix.columns, matrix.gathered_columns);
        if (spec->layer >= 0 || spec->role == LS_LINEAR_LAYER) /* it is no embedding table */
            limits.matrix_columns = LS_MAX(limits.matrix_columns, columns);
        /* A back end may widen a whole quantised matrix to bf16, unless it is in a stack of
         * experts. */
        if (ls_is_quantised(matrix) && spec->stack == 1)
            limits.widened_elements =
                LS_MAX(limits.widened_elements, (size_t)matrix.rows * columns);
        if (matrix.quantises_activations && spec->stack == 1)
            limits.quantised_input_columns =
                LS_MAX(limits.quantised_input_columns, ls_after_gather(matrix).columns);
    }
    for (const ls_layer *layer = model->layers; layer < model->layers + model->config->layers;
         layer++) {
        limits.gate_rows = LS_MAX(limits.gate_rows,
                                  LS_MAX(layer->gate_up.matrix.rows, layer->per_layer_gate.rows));
        limits.expert_width = LS_MAX(limits.expert_width, layer->expert_down.columns);
    }
    return limits;
}

void ls_pass_init(ls_pass *pass, const ls_model *model, bool on_gpu) {
    ls_heads heads = model->heads;
    *pass = (ls_pass){.model = model,
                      .on_gpu = on_gpu,
                      .gather.first_heads = ls_alloc(model->ranks, sizeof(int)),
                      .gather.first_value_heads = ls_alloc(model->ranks, sizeof(int)),
                      .gather.bounds = ls_alloc(model->ranks + 1, sizeof(int)),
                      .scatter.messages = ls_alloc(model->ranks, sizeof(ls_sendrecv)),
                      .cp_query_heads = ls_alloc(heads.cp_size, sizeof(ls_range)),
                      .messages = ls_alloc(heads.cp_size, sizeof(ls_sendrecv))};
    for (int cp_rank = 0; cp_rank < heads.cp_size; cp_rank++)
        pass->cp_query_heads[cp_rank] = ls_cp_rank_queries(&heads, cp_rank);
    ls_layout layout = heads.cp_size > 1 ? LS_STRIPE : LS_REPLICATE;
    for (int rank = 0; model->is_deterministic && rank < model->ranks; rank++) {
        pass->gather.first_heads[rank] =
            ls_heads_of(model->config, layout, model->ranks, rank).query.first;
        pass->gather.first_value_heads[rank] =
            ls_delta_net_heads_of(model->config, model->ranks, rank).value.first;
    }
}

void ls_pass_free(ls_pass *pass) {
    free(pass->cp_query_heads);
    free(pass->messages);
    free(pass->gather.first_heads);
    free(pass->gather.first_value_heads);
    free(pass->gather.bounds);
    free(pass->scatter.messages);
}

/* Allocates MLA's scratch memory. The `segment_` buffers serve a long prefill, which expands the
 * cached latents into per-head keys and values one segment of the sequence at a time. `parts` holds
 * the segments' partial attention outputs, each followed by the log-sum-exp with which they are
 * merged. The fields of `model->mla` are padded widths. */
static void lay_out_mla(ls_pass *pass, size_t rows, ls_arena *arena) {
    const ls_model *model = pass->model;
    ls_latent_scratch *mla = &pass->mla;
    const ls_latent_weights *weights = &model->layers[0].mla;
    size_t heads = model->heads.query.count;
    LS_ARENA_ALLOC(arena, mla->projected_queries, rows * weights->query_up.rows);
    LS_ARENA_ALLOC(arena, mla->queries, rows * heads * model->mla.query);
    LS_ARENA_ALLOC(arena, mla->latents, rows * heads * model->mla.latent);

    size_t pages = LS_MIN(rows, MAX_SEGMENT_KEYS) / LS_PAGE_TOKENS, keys = pages * LS_PAGE_TOKENS;
    mla->segment_keys = (int)keys;
    LS_ARENA_ALLOC(arena, mla->segment_rows, keys);
    LS_ARENA_ALLOC(arena, mla->segment_table, pages);
    LS_ARENA_ALLOC(arena, mla->segment_latents, keys * weights->expand.columns);
    LS_ARENA_ALLOC(arena, mla->segment_heads, keys * weights->expand.rows);
    LS_ARENA_ALLOC(arena, mla->parts,
                   LS_SEGMENT_PARTS * rows * heads * (model->mla.value + LS_LOG_SUM_EXP_ELEMENTS));
    ls_kv *kv = &mla->segment_kv;
    *kv = (ls_kv){
        .heads = (int)heads, .key_width = model->mla.query, .value_width = model->mla.value};
    kv->page_stride_bytes = ls_head_page_bytes(*kv);
    kv->head_stride_bytes = pages * kv->page_stride_bytes;
    kv->data = ls_arena_alloc(arena, heads, kv->head_stride_bytes);
}

static size_t zero_block_bytes(const ls_model *model) {
    return model->config->delta_net.layers > 0 ? model->geometry.plane_bytes : 0;
}

/* Allocates attention's buffers, each for the widest layer: the QKV projection's output, RoPE's
 * cosines and sines (`rotations`), the output (`attended`), the queries, and the partial outputs
 * that context parallelism exchanges. */
static void lay_out_attention(ls_pass *pass, size_t rows, ls_arena *arena) {
    const ls_model *model = pass->model;
    ls_heads heads = model->heads;
    int qkv_width = 0, ba_width = 0, attended_widths[LS_LAYER_KINDS] = {0};
    for (const ls_layer *layer = model->layers; layer < model->layers + model->config->layers;
         layer++) {
        qkv_width = LS_MAX(qkv_width, layer->qkv.matrix.rows);
        ba_width = LS_MAX(ba_width, layer->delta_net.ba.rows);
        attended_widths[layer->config->kind] = layer->output.matrix.columns;
    }
    LS_ARENA_ALLOC(arena, pass->qkv, rows * qkv_width);
    LS_ARENA_ALLOC(arena, pass->ba, rows * ba_width);
    pass->zero_block = ls_arena_alloc(arena, 1, zero_block_bytes(model));
    for (int kind = 0; kind < LS_ATTENTION_KINDS; kind++)
        LS_ARENA_ALLOC(arena, pass->rotations[kind], rows * model->config->ropes[kind].pairs * 2);
    for (int kind = 0; kind < LS_LAYER_KINDS; kind++) {
        LS_ARENA_ALLOC(arena, pass->attended[kind], rows * attended_widths[kind]);
        pass->attended_bytes[kind] = rows * attended_widths[kind] * sizeof(ls_bf16);
    }
    size_t width = widest_head(model);
    pass->queries_bytes =
        rows * heads.cp_query.count * LS_ROUND_UP(width, LS_TILE) * sizeof(ls_bf16);
    pass->queries = ls_arena_alloc(arena, pass->queries_bytes, 1);
    if (heads.cp_size > 1) {
        size_t output_elements = width + LS_LOG_SUM_EXP_ELEMENTS;
        LS_ARENA_ALLOC(arena, pass->partial_outputs, rows * heads.cp_query.count * output_elements);
        LS_ARENA_ALLOC(arena, pass->received_outputs,
                       rows * heads.cp_size * heads.query.count * output_elements);
    }
    ls_lay_out_gathered_cache(pass, rows, arena);
    if (model->config->mla.latent)
        lay_out_mla(pass, rows, arena);
}

void ls_pass_lay_out(ls_pass *pass, const ls_limits *limits, ls_arena *arena) {
    const ls_model *model = pass->model;
    const ls_config *config = model->config;
    size_t rows = limits->rows;
    /* For profiling: each phase's total time, and then the clock's last reading. */
    LS_ARENA_ALLOC(arena, pass->clocks, LS_PHASES + 1);
    LS_ARENA_ALLOC(arena, pass->last_sampled, (size_t)limits->spans * LS_MAX_DECODE_ROWS);
    size_t prenorm_rows = LS_MIN(rows, LS_PRENORM_TOKENS);
    LS_ARENA_ALLOC(arena, pass->prenorm_values, prenorm_rows * limits->hidden);
    LS_ARENA_ALLOC(arena, pass->prenorm_squares, prenorm_rows * ls_prenorm_sums(limits->hidden));
    lay_out_attention(pass, rows, arena);
    int intermediate = 0, router_rows = 0;
    for (const ls_layer *layer = model->layers; layer < model->layers + config->layers; layer++) {
        router_rows = LS_MAX(router_rows, layer->router.matrix.rows);
        intermediate =
            LS_MAX(intermediate, LS_MAX(layer->down.matrix.columns, layer->per_layer_gate.rows));
    }
    LS_ARENA_ALLOC(arena, pass->mlp_activations, rows * intermediate);
    LS_ARENA_ALLOC(arena, pass->router_logits, rows * router_rows);
    LS_ARENA_ALLOC(arena, pass->routed, rows * limits->top_k);
    LS_ARENA_ALLOC(arena, pass->per_layer_embeddings, rows * model->per_layer_projection.rows);
    LS_ARENA_ALLOC(arena, pass->per_layer_projected, rows * model->per_layer_projection.rows);
    LS_ARENA_ALLOC(arena, pass->logits, (size_t)limits->spans * model->head.rows);
    if (config->draft_head.kind)
        ls_lay_out_draft_head(pass, rows, arena);
    if (model->is_deterministic)
        ls_lay_out_all_gather(pass, limits, arena);
    if (ls_is_sequence_parallel(pass, limits->rows))
        ls_lay_out_sequence_parallel(pass, limits, arena);
}

void ls_pass_lay_out_all_reduce(ls_pass *pass, size_t rows, ls_arena *arena) {
    const ls_config *config = pass->model->config;
    /* An output that is normalised or scaled before it is added to the residual needs its own
     * buffer. So does one that is gathered, or that is rounded before it is sent. */
    bool needs_sublayer_buffer = config->has_output_norms || config->sublayer_scale != 1 ||
                                 pass->model->is_deterministic ||
                                 ls_is_sequence_parallel(pass, (int)rows);
    LS_ARENA_ALLOC(arena, pass->residual, rows * pass->model->head.columns);
    LS_ARENA_ALLOC(arena, pass->sublayer,
                   needs_sublayer_buffer ? rows * pass->model->head.columns : 0);
    if (config->experts.has_own_norms)
        LS_ARENA_ALLOC(arena, pass->experts_output, rows * pass->model->head.columns);
    if (config->qk_norm_across_heads)
        LS_ARENA_ALLOC(arena, pass->head_squares, rows * ls_head_squares_stride(config));
}

void ls_pass_prepare(const ls_pass *pass, void *staging) {
    const ls_kernels *kernels = pass->device->kernels;
    for (int kind = 0; kind < LS_LAYER_KINDS; kind++)
        kernels->zero(pass->device, pass->attended[kind], pass->attended_bytes[kind]);
    kernels->zero(pass->device, pass->zero_block, zero_block_bytes(pass->model));
    kernels->zero(pass->device, pass->clocks, (LS_PHASES + 1) * sizeof *pass->clocks);
    kernels->zero(pass->device, pass->queries, pass->queries_bytes);
    staging = ls_prepare_gathered_cache(pass, staging);
    if (pass->model->is_deterministic)
        ls_prepare_all_gather(pass);
    if (pass->scatter.rows > 0)
        ls_prepare_sequence_parallel(pass);
    /* MLA's expanded segment is addressed as one sequence, with consecutive positions and pages.
     * `segment_table` is its page table. */
    int keys = pass->mla.segment_keys, pages = keys / LS_PAGE_TOKENS;
    if (keys == 0)
        return;
    ls_row *rows = staging;
    int32_t *page_table = (int32_t *)(rows + keys);
    for (int key = 0; key < keys; key++) {
        rows[key] = (ls_row){.position = key};
        page_table[key / LS_PAGE_TOKENS] = key / LS_PAGE_TOKENS;
    }
    kernels->upload(pass->device, pass->mla.segment_rows, rows, keys * sizeof *rows);
    kernels->upload(pass->device, pass->mla.segment_table, page_table, pages * sizeof *page_table);
}
