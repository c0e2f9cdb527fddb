#include "engine/convert/layerwise.h"

#include <stdlib.h>

#include "base/host.h"
#include "engine/checkpoint/weights.h"
#include "engine/model/pass.h"

/* On the CPU, device memory is the host's, and work is done when its call returns. */
struct ls_layerwise {
    ls_device *device;
    ls_model model;
    ls_pass pass;
    ls_limits limits;
    ls_arena weights, scratch;
    void *workspace;
    ls_row *rows;
    int32_t *page_table;
    ls_row_span span;
    ls_layer *layer;
};

static void release(ls_layerwise *self, ls_arena *arena) {
    if (arena->base)
        self->device->kernels->release(self->device, arena->base, arena->used_bytes);
    *arena = (ls_arena){0};
}

/* Takes the memory that was measured, for laying it out again. */
static bool allocate(ls_layerwise *self, ls_arena *arena, ls_error *error) {
    *arena = (ls_arena){self->device->kernels->allocate(self->device, arena->used_bytes, error), 0};
    return arena->base;
}

/* Every layer uses the cache's first place. */
static void carve_scratch(ls_layerwise *self) {
    ls_arena *arena = &self->scratch;
    ls_page_pool *cache = &self->pass.cache;
    ls_pass_lay_out(&self->pass, &self->limits, arena);
    ls_pass_lay_out_all_reduce(&self->pass, self->span.rows, arena);
    self->workspace = ls_arena_alloc(arena, ls_cpu_workspace_bytes(&self->limits), 1);
    *cache = ls_cache_shape(&self->model, LS_CEIL_DIV(self->span.rows, LS_PAGE_TOKENS));
    cache->data =
        ls_arena_alloc(arena, self->model.heads.kv.count, cache->pages * cache->block_bytes);
    LS_ARENA_ALLOC(arena, self->rows, self->span.rows);
    LS_ARENA_ALLOC(arena, self->page_table, cache->pages);
}

static bool prepare(ls_layerwise *self, int threads, ls_error *error) {
    ls_model_lay_out(&self->model, &(ls_arena){0});
    ls_pass_init(&self->pass, &self->model);
    self->limits = ls_pass_limits(&self->model, self->span.rows, 1);
    carve_scratch(self);
    self->pass.device = self->device = ls_cpu_open(NULL, threads, error);
    if (!self->device || !allocate(self, &self->scratch, error))
        return false;
    carve_scratch(self);
    for (int page = 0; page < self->pass.cache.pages; page++)
        self->page_table[page] = page;
    self->device->kernels->use_workspace(self->device, self->workspace, &self->limits);
    ls_pass_prepare(&self->pass, NULL);
    return true;
}

ls_layerwise *ls_layerwise_create(const ls_weight_specs *source, int window_tokens, int threads,
                                  ls_error *error) {
    ls_layerwise *self = ls_alloc(1, sizeof *self);
    self->span.rows = window_tokens;
    ls_model_init(&self->model, source->config, source->checkpoint, &(ls_settings){0}, 1, 0);
    if (prepare(self, threads, error))
        return self;
    ls_layerwise_destroy(self);
    return NULL;
}

void ls_layerwise_destroy(ls_layerwise *self) {
    if (!self)
        return;
    release(self, &self->weights);
    release(self, &self->scratch);
    if (self->device)
        self->device->kernels->close(self->device);
    ls_pass_free(&self->pass);
    ls_model_free(&self->model);
    free(self);
}

size_t ls_layerwise_available_bytes(const ls_layerwise *self) {
    return self->device->kernels->available_bytes(self->device);
}

static bool load_part(ls_layerwise *self, int index, ls_error *error) {
    release(self, &self->weights);
    ls_model_lay_out_part(&self->model, index, &self->weights);
    if (!allocate(self, &self->weights, error))
        return false;
    ls_model_lay_out_part(&self->model, index, &self->weights);
    return ls_weights_load(&self->model, self->device, (ls_progress){0}, error);
}

static ls_batch batch_of(const ls_layerwise *self) {
    return (ls_batch){.row_count = self->span.rows,
                      .span_count = 1,
                      .rows = self->rows,
                      .spans = &self->span,
                      .host_spans = &self->span,
                      .page_table = self->page_table,
                      .table_width = self->pass.cache.pages,
                      .stripe = {1, 0}};
}

/* One of the pass's arrays of [row][hidden], without its padding. */
static ls_dense unpadded(const ls_layerwise *self, float *numbers) {
    return (ls_dense){numbers, self->span.rows, self->model.config->hidden, self->limits.hidden, 1};
}

/* This also leaves RoPE's angles, which are the same for all windows and layers. */
bool ls_layerwise_embed(ls_layerwise *self, const int32_t *tokens, ls_dense residuals,
                        ls_error *error) {
    if (!load_part(self, -1, error))
        return false;
    ls_batch batch = batch_of(self);
    for (int first = 0; first < residuals.rows; first += batch.row_count) {
        for (int row = 0; row < batch.row_count; row++)
            self->rows[row] = (ls_row){.token = tokens[first + row], .position = row};
        ls_forward_embedding(&self->pass, &batch);
        ls_put(ls_rows(residuals, first, batch.row_count), unpadded(self, self->pass.residual));
    }
    return true;
}

const ls_layer *ls_layerwise_load(ls_layerwise *self, int index, ls_error *error) {
    self->layer = &self->model.layers[index];
    self->layer->place = (ls_layer_place){0};
    return load_part(self, index, error) ? self->layer : NULL;
}

static int head_width(const ls_layerwise *self) {
    return self->model.config->head_widths[self->layer->config->kind];
}

/* Where a number of some heads lies once they are padded. */
static size_t padded(const ls_layerwise *self, int index) {
    int width = head_width(self);
    return (size_t)index / width * self->layer->head_width + index % width;
}

/* Fewer heads than a part has room for are each repeated, which computes the same. */
static void upload(ls_layerwise *self, ls_projection to, const ls_dense *parts, const int *rooms,
                   int count, bool rows_are_heads) {
    int width = head_width(self);
    ls_bf16 *numbers = ls_alloc(ls_matrix_bytes(to.matrix), 1);
    for (int part = 0, top = 0; part < count; top += rooms[part++]) {
        int inputs = parts[part].columns - (to.bias != NULL),
            copies = rooms[part] / parts[part].rows;
        for (int i = 0; i < rooms[part]; i++) {
            size_t row = rows_are_heads ? padded(self, top + i) : (size_t)i;
            int from = i / width / copies * width + i % width;
            for (int j = 0; j < inputs; j++)
                numbers[row * to.matrix.columns + (rows_are_heads ? (size_t)j : padded(self, j))] =
                    ls_to_bf16(LS_AT(parts[part], from, j));
            if (to.bias)
                to.bias[row] = LS_AT(parts[part], from, inputs);
        }
    }
    self->device->kernels->upload_rows(self->device, to.matrix, 0, to.matrix.rows, numbers);
    free(numbers);
}

void ls_layerwise_replace(ls_layerwise *self, const ls_projections *projections) {
    const ls_dense *of = projections->of;
    int kv_rows = self->model.config->kv_heads * head_width(self);
    upload(self, self->layer->qkv, of, (int[]){of[LS_QUERY].rows, kv_rows, kv_rows}, 3, true);
    upload(self, self->layer->output, &of[LS_OUTPUT], &of[LS_OUTPUT].rows, 1, false);
}

static ls_dense with_ones(ls_pile *pile, int rows, int columns, bool ones) {
    ls_dense result = ls_zeros(pile, rows, columns + ones);
    for (int row = 0; ones && row < rows; row++)
        LS_AT(result, row, columns) = 1;
    return result;
}

/* The pass never stores them, since its kernel norms as it multiplies. */
ls_dense ls_layerwise_inputs(const ls_layerwise *self, ls_pile *pile, ls_dense residuals) {
    ls_dense inputs = with_ones(pile, residuals.rows, residuals.columns, self->layer->qkv.bias);
    size_t mark = pile->count;
    ls_dense normed = unpadded(self, ls_zeros(pile, self->span.rows, self->limits.hidden).numbers);
    for (int first = 0; first < residuals.rows; first += normed.rows) {
        ls_put(unpadded(self, self->pass.residual), ls_rows(residuals, first, normed.rows));
        ls_scale(normed, 0);
        self->device->kernels->add_sublayer(self->device,
                                            &(ls_add_sublayer){normed.numbers, self->pass.residual,
                                                               normed.rows, self->limits.hidden,
                                                               self->layer->attention_norm, 1, 1});
        ls_put(ls_columns(ls_rows(inputs, first, normed.rows), 0, normed.columns), normed);
    }
    ls_pile_cut(pile, mark);
    return inputs;
}

static void record(const ls_layerwise *self, ls_attended to, int first) {
    const ls_layer *layer = self->layer;
    const ls_config *config = self->model.config;
    int kind = layer->config->kind, width = head_width(self);
    for (int row = 0; row < self->span.rows; row++)
        for (int head = 0; head < config->query_heads; head++) {
            const ls_bf16 *from = self->pass.attended[kind] +
                                  (size_t)row * layer->output.matrix.columns +
                                  head * layer->head_width;
            for (int i = 0; i < width; i++)
                LS_AT(to.attended, first + row, head * width + i) = ls_from_bf16(from[i]);
        }
    ls_put(ls_rows(to.result, first, self->span.rows),
           unpadded(self,
                    layer->post_attention_norm.gain ? self->pass.sublayer : self->pass.residual));
}

static ls_attended run(ls_layerwise *self, ls_pile *pile, ls_dense residuals, bool advances) {
    const ls_config *config = self->model.config;
    int heads_width = config->query_heads * head_width(self);
    ls_attended seen = {0};
    if (pile)
        seen = (ls_attended){with_ones(pile, residuals.rows, heads_width, config->output_bias),
                             ls_zeros(pile, residuals.rows, residuals.columns)};
    ls_dense own = unpadded(self, self->pass.residual);
    for (int first = 0; first < residuals.rows; first += own.rows) {
        ls_put(own, ls_rows(residuals, first, own.rows));
        ls_forward_attention(&self->pass, batch_of(self), self->layer);
        if (pile)
            record(self, seen, first);
        if (advances) {
            ls_forward_mlp(&self->pass, own.rows, self->layer);
            ls_put(ls_rows(residuals, first, own.rows), own);
        }
    }
    return seen;
}

ls_attended ls_layerwise_try(ls_layerwise *self, ls_pile *pile, ls_dense residuals) {
    return run(self, pile, residuals, false);
}

ls_attended ls_layerwise_advance(ls_layerwise *self, ls_pile *pile, ls_dense residuals) {
    return run(self, pile, residuals, true);
}
