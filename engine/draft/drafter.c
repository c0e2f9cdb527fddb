#include "engine/draft/drafter.h"

#include <stdlib.h>

#include "base/host.h"
#include "engine/model/attention.h"
#include "engine/model/draft_head.h"
#include "engine/model/product_check.h"
#include "engine/model/sampler.h"
#include "engine/runtime/step_upload.h"

static bool is_draft_head(const ls_drafter *self) {
    return self->model.config->draft_head.kind != LS_NO_DRAFT_HEAD;
}

void ls_drafter_init(ls_drafter *drafter, const ls_draft_model *source, const ls_settings *settings,
                     ls_pass *target, const ls_step_limits *limits) {
    *drafter = (ls_drafter){
        .target = target, .limits = *limits, .span_of_slot = ls_alloc(limits->slots, sizeof(int))};
    ls_model_init_drafter(&drafter->model, &source->config, source->checkpoint, settings,
                          target->model);
    ls_pass_init(&drafter->pass, &drafter->model, target->on_gpu);
    if (is_draft_head(drafter)) {
        drafter->pass.target = target;
        target->draft_head = &drafter->pass;
    }
}

void ls_drafter_free(ls_drafter *drafter) {
    ls_graph_cache_free(&drafter->graphs, drafter->pass.device);
    ls_pass_free(&drafter->pass);
    ls_model_free(&drafter->model);
    free(drafter->span_of_slot);
}

/* The target's `spans` cover the drafter's, which has logits only for the spans that draft. */
static ls_limits kernel_limits(const ls_drafter *self) {
    return ls_pass_limits(&self->model, self->limits.rows, ls_most_drafting_spans(&self->limits));
}

void ls_drafter_raise_limits(const ls_drafter *drafter, ls_limits *limits) {
    ls_limits own = kernel_limits(drafter);
#define RAISE(field) limits->field = LS_MAX(limits->field, own.field)
    RAISE(matrix_columns);
    RAISE(gate_rows);
    RAISE(query_heads);
    RAISE(head_width);
    RAISE(vocabulary);
    RAISE(widened_elements);
    RAISE(quantised_input_columns);
    RAISE(top_k);
    RAISE(experts);
    RAISE(hidden);
    RAISE(expert_width);
#undef RAISE
}

/* Where the target stripes its pages over several ranks, the drafter has them all on each. */
size_t ls_drafter_page_bytes(const ls_drafter *drafter) {
    return drafter->limits.cp_size * ls_page_bytes(&drafter->model);
}

/* One more page, the last, is always blank. */
void ls_drafter_lay_out_cache(ls_drafter *drafter, ls_arena *cache, int pages, ls_arena *offload,
                              int host_pages) {
    int cp_size = drafter->limits.cp_size;
    drafter->pass.cache = ls_lay_out_page_pool(&drafter->model, cache, pages * cp_size + 1);
    drafter->offload = ls_lay_out_page_pool(&drafter->model, offload, host_pages * cp_size);
}

static int32_t blank_page(const ls_drafter *self) {
    return self->pass.cache.pages - 1;
}

/* Returns the shape of a step's page updates. Each new page may add a copy of the blank one. */
static ls_step_shape page_updates_shape(const ls_step_shape *shape) {
    return (ls_step_shape){.page_writes = shape->page_writes,
                           .copies = shape->copies + shape->page_writes,
                           .swap_ins = shape->swap_ins,
                           .swap_outs = shape->swap_outs};
}

static void lay_out_inputs(ls_drafter *self, ls_arena *scratch, ls_arena *staging) {
    const ls_step_limits *limits = &self->limits;
    ls_step_shape step = ls_largest_step(limits), updates = page_updates_shape(&step);
    ls_step_shape any_pass = {
        .rows = limits->rows, .spans = limits->slots, .samples = limits->slots};
    ls_step_shape drafting = ls_drafting_shape(ls_most_drafting_spans(limits), 2);
    size_t updates_bytes = ls_step_at(NULL, &updates).bytes;
    size_t pass_bytes = ls_draft_batch_at(NULL, &any_pass).bytes;
    self->page_updates = ls_arena_alloc(scratch, updates_bytes, 1);
    self->following = ls_arena_alloc(scratch, pass_bytes, 1);
    self->batch = ls_arena_alloc(scratch, pass_bytes, 1);
    for (ls_drafter_staging *staged = self->staged; staged < self->staged + LS_FENCES; staged++) {
        staged->page_updates = ls_arena_alloc(staging, updates_bytes, 1);
        staged->following = ls_arena_alloc(staging, pass_bytes, 1);
        staged->catch_up = ls_arena_alloc(staging, pass_bytes, 1);
        for (int draft = 1; draft <= limits->drafts; draft++)
            staged->drafting[draft] =
                ls_arena_alloc(staging, ls_draft_batch_at(NULL, &drafting).bytes, 1);
    }
}

static size_t state_floats(const ls_drafter *self) {
    size_t states = (size_t)self->limits.slots * ls_states_per_slot(&self->limits);
    return is_draft_head(self) ? states * ls_padded_hidden(&self->pass) : 0;
}

void ls_drafter_lay_out(ls_drafter *drafter, const ls_sampling *target_sampling, ls_arena *scratch,
                        ls_arena *staging, ls_arena *all_reduce) {
    const ls_step_limits *limits = &drafter->limits;
    ls_pass *pass = &drafter->pass;
    ls_limits largest = kernel_limits(drafter);
    ls_pass_lay_out(pass, &largest, scratch);
    ls_pass_lay_out_all_reduce(pass, limits->rows, all_reduce);
    pass->last_sampled = drafter->target->last_sampled;
    pass->page_table_stride = (size_t)limits->slots * limits->table_width;
    LS_ARENA_ALLOC(scratch, drafter->page_table, limits->tables.count * pass->page_table_stride);
    LS_ARENA_ALLOC(scratch, drafter->states, state_floats(drafter));
    lay_out_inputs(drafter, scratch, staging);

    ls_sampling *sampling = &drafter->sampling;
    ls_sampler_lay_out(sampling, pass, target_sampling->ranks, largest.spans, scratch);
    if (ls_shares_vocabulary_shard(&drafter->model)) {
        sampling->penalty_state = target_sampling->penalty_state;
        return;
    }
    LS_ARENA_ALLOC(scratch, drafter->token_map, sampling->stride);
    LS_ARENA_ALLOC(staging, drafter->staged_token_map, sampling->stride);
    sampling->token_map = drafter->token_map;
}

/* Finds the target's ID of each token in this rank's shard of a head's vocabulary. The tensor d2t
 * holds what must be added to the head's own ID. */
static bool read_token_map(const ls_model *model, int32_t *map, ls_error *error) {
    int vocabulary = model->config->draft_head.vocabulary;
    int target_vocabulary = model->target->config->vocabulary;
    ls_range shard = model->vocabulary;
    int64_t *offsets = ls_alloc(shard.count + 1, sizeof *offsets);
    bool ok = true;
    if (model->specs.checkpoint) {
        const ls_tensor *d2t =
            ls_checkpoint_claim_packed(model->specs.checkpoint, "d2t", "I64", sizeof *offsets,
                                       (ls_shape){1, {vocabulary}}, error);
        ok = d2t && ls_tensor_read_bytes(d2t, shard.first * sizeof *offsets,
                                         shard.count * sizeof *offsets, offsets, error);
    }
    for (int i = 0; ok && i < shard.count; i++) {
        int token = shard.first + i;
        if (offsets[i] < -token || offsets[i] >= target_vocabulary - token)
            ok = ls_fail(error,
                         "the drafter's d2t maps its token %d outside the model's vocabulary of %d",
                         token, target_vocabulary);
        else
            map[i] = token + (int32_t)offsets[i];
    }
    free(offsets);
    return ok;
}

bool ls_drafter_attach(ls_drafter *drafter, ls_error *error) {
    ls_device *device = drafter->target->device;
    drafter->pass.device = device;
    drafter->pass.collectives = drafter->model.ranks > 1 ? drafter->target->collectives : NULL;
    if (ls_shares_vocabulary_shard(&drafter->model))
        return true;
    size_t bytes = drafter->sampling.stride * sizeof *drafter->token_map;
    memset(drafter->staged_token_map, 0, bytes);
    if (!read_token_map(&drafter->model, drafter->staged_token_map, error))
        return false;
    device->kernels->upload(device, drafter->token_map, drafter->staged_token_map, bytes);
    return true;
}

/* One pass over an uploaded batch. Without samples, it only fills the cache. */
typedef struct {
    ls_drafter *drafter;
    ls_draft_batch staged;
    void *uploaded;
} draft_pass;

static void launch_eagerly(void *context) {
    const draft_pass *work = context;
    const ls_drafter *self = work->drafter;
    const ls_step_shape *shape = &work->staged.shape;
    ls_draft_batch inputs = ls_draft_batch_at(work->uploaded, shape);
    ls_batch batch = ls_batch_of_shape(shape);
    batch.rows = inputs.rows;
    batch.spans = inputs.spans;
    batch.host_spans = work->staged.spans;
    batch.page_table = self->page_table;
    batch.table_width = self->limits.table_width;
    ls_kept_states kept = {self->states, inputs.states_read, inputs.states_written};
    if (shape->samples == 0) {
        if (is_draft_head(self))
            ls_draft_head_follow(&self->pass, &batch, kept);
        else
            ls_forward_into_cache(&self->pass, &batch);
        return;
    }
    if (is_draft_head(self))
        ls_draft_head_predict(&self->pass, &batch, kept);
    else
        ls_forward(&self->pass, &batch, shape->samples < shape->rows ? inputs.sample_rows : NULL,
                   shape->samples);
    ls_sampling sampling = self->sampling;
    sampling.sample_count = shape->samples;
    sampling.samples = inputs.samples;
    /* The vocabulary is sharded over all ranks, even if the drafter's layers are not. */
    ls_sample(self->target, &sampling, shape->filters, shape->passes);
}

static ls_graph_key graph_key(const ls_step_shape *shape) {
    bool samples = shape->samples > 0;
    return (ls_graph_key){.parts = LS_FORWARD_PART | (samples ? LS_SAMPLING_PART : 0),
                          .spans = shape->spans,
                          .rows = shape->rows,
                          .filters = samples && shape->filters};
}

/* Replays the pass's graph. One with prefill chunks has none, and runs eagerly. */
static void launch(draft_pass work) {
    const ls_step_shape *shape = &work.staged.shape;
    if (shape->rows == 0)
        return;
    bool has_graph = work.drafter->has_graphs && shape->decode_spans == shape->spans;
    ls_launch(work.drafter->pass.device,
              has_graph ? ls_find_graph(&work.drafter->graphs, graph_key(shape)) : NULL,
              launch_eagerly, &work);
}

/* Each pass has an upload of its own. That also ends the chain of dependent launches, in which a
 * kernel may read the batch and earlier keys before the previous kernel has finished. */
static draft_pass upload(ls_drafter *self, ls_draft_batch staged, void *to) {
    ls_device *device = self->pass.device;
    if (staged.shape.rows > 0)
        device->kernels->upload(device, to, staged.rows, staged.bytes);
    return (draft_pass){self, staged, to};
}

static ls_draft_inputs inputs_of(const ls_drafter *self, void *staged_step,
                                 const ls_step_shape *shape) {
    return (ls_draft_inputs){.step = ls_step_at(staged_step, shape),
                             .shape = shape,
                             .limits = &self->limits,
                             .is_draft_head = is_draft_head(self),
                             .has_long_rope =
                                 self->model.config->ropes[LS_FULL_ATTENTION].short_tokens > 0,
                             .has_penalties = ls_shares_vocabulary_shard(&self->model),
                             .pads_for_graph = self->has_graphs};
}

/* Repeats the step's page table writes and page moves in the drafter's cache. */
static void update_pages(ls_drafter *self, const ls_draft_inputs *inputs, void *staging) {
    ls_device *device = self->pass.device;
    const ls_step_shape *counts = inputs->shape;
    ls_step_shape shape = page_updates_shape(counts);
    ls_step staged = ls_step_at(staging, &shape);
    if (staged.bytes == 0)
        return;
#define COPY_LIST(list) memcpy(staged.list, inputs->step.list, counts->list * sizeof *staged.list)
    COPY_LIST(copies);
    COPY_LIST(swap_ins);
    COPY_LIST(swap_outs);
#undef COPY_LIST
    ls_step_shape used = shape;
    used.page_writes = 0; /* it has no tables for the target's recurrent states */
    for (int i = 0; i < counts->page_writes; i++)
        if (inputs->step.page_writes[i].index < ls_kv_table_entries(&self->limits))
            staged.page_writes[used.page_writes++] = inputs->step.page_writes[i];
    used.copies =
        counts->copies + ls_list_pages_to_blank(inputs, blank_page(self), self->span_of_slot,
                                                staged.copies + counts->copies);
    device->kernels->upload(device, self->page_updates, staging, staged.bytes);
    ls_step uploaded = ls_step_at(self->page_updates, &shape);
    ls_update_pages(device, &uploaded, &used, self->page_table, self->pass.cache, self->offload);
}

void ls_drafter_start_step(ls_drafter *drafter, int fence, void *staged_step,
                           const ls_step_shape *shape) {
    ls_draft_inputs inputs = inputs_of(drafter, staged_step, shape);
    update_pages(drafter, &inputs, drafter->staged[fence].page_updates);
    drafter->next_to_follow =
        shape->dummy_prefill ? (ls_draft_batch){0}
                             : ls_write_following_batch(&inputs, drafter->staged[fence].following);
    upload(drafter, drafter->next_to_follow, drafter->following);
}

void ls_drafter_propose(ls_drafter *drafter, int fence, void *staged_step,
                        const ls_step_shape *shape) {
    if (shape->model_drafts == 0)
        return;
    ls_draft_inputs inputs = inputs_of(drafter, staged_step, shape);
    const ls_drafter_staging *staged = &drafter->staged[fence];
    launch(upload(drafter, ls_write_catch_up_batch(&inputs, staged->catch_up), drafter->batch));
    for (int draft = 1; draft <= shape->model_drafts; draft++)
        launch(upload(drafter, ls_write_drafting_batch(&inputs, draft, staged->drafting[draft]),
                      drafter->batch));
}

void ls_drafter_follow(ls_drafter *drafter) {
    launch((draft_pass){drafter, drafter->next_to_follow, drafter->following});
}

static bool wait_for_device(const ls_drafter *self, ls_error *error) {
    ls_device *device = self->pass.device;
    device->kernels->signal(device, 0);
    return device->kernels->wait(device, 0, error);
}

/* Captures a shape's graphs, after running it eagerly on padding rows. A graph with filters has
 * every pass of the radix select, so that it serves any samples. */
static bool capture_shape(ls_drafter *self, ls_step_shape shape, void *uploaded, ls_error *error) {
    shape.filters = shape.samples > 0;
    shape.passes = LS_ALL_PASSES;
    draft_pass work =
        upload(self, ls_write_padding_batch(&shape, self->staged[0].following), uploaded);
    launch(work);
    ls_device *device = self->pass.device;
    if (!wait_for_device(self, error) ||
        !ls_capture_graph(&self->graphs, device, graph_key(&shape), launch_eagerly, &work, error))
        return false;
    work.staged.shape.filters = false;
    work.staged.shape.passes = 0;
    return shape.samples == 0 ||
           ls_capture_graph(&self->graphs, device, graph_key(&work.staged.shape), launch_eagerly,
                            &work, error);
}

static bool capture_graphs(ls_drafter *self, ls_error *error) {
    bool ok = true;
    int most_spans = ls_most_drafting_spans(&self->limits), count = 0;
    for (int spans = 1; spans < 2 * most_spans; spans *= 2)
        for (int rows = 1; ok && rows <= (is_draft_head(self) ? 1 : 2); rows++)
            ok = capture_shape(self, ls_drafting_shape(LS_MIN(spans, most_spans), rows),
                               self->batch, error);
    ls_step_shape *steps = ls_padded_shapes(&self->limits, &count);
    for (int i = 0; ok && is_draft_head(self) && i < count; i++) {
        steps[i].samples = 0;
        ok = capture_shape(self, steps[i], self->following, error);
    }
    free(steps);
    self->has_graphs = ok;
    return ok;
}

bool ls_drafter_warm_up(ls_drafter *drafter, ls_error *notice, ls_error *error) {
    const ls_pass *pass = &drafter->pass;
    ls_device *device = pass->device;
    ls_pass_prepare(pass, drafter->staged[0].following);
    device->kernels->zero(device, drafter->states, state_floats(drafter) * sizeof(float));
    ls_page_pool cache = pass->cache;
    for (size_t plane = 0; plane < (size_t)cache.planes; plane++)
        device->kernels->zero(device,
                              (char *)cache.data +
                                  (plane * cache.pages + blank_page(drafter)) * cache.block_bytes,
                              cache.block_bytes);
    return wait_for_device(drafter, error) && ls_check_attention_kernels(pass, notice, error) &&
           ls_check_product_kernels(pass, notice, error) &&
           (!device->kernels->begin_graph || capture_graphs(drafter, error));
}
