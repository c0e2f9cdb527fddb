#include "engine/runtime/runner.h"

#include <stdlib.h>

#include "base/host.h"

void ls_runner_init(ls_runner *runner, const ls_model *model, bool on_gpu, int ranks,
                    const ls_step_limits *limits) {
    *runner = (ls_runner){.limits = *limits, .on_gpu = on_gpu, .sampling.ranks = ranks};
    ls_pass_init(&runner->pass, model);
}

static ls_limits kernel_limits(const ls_runner *runner) {
    return ls_pass_limits(runner->pass.model, runner->limits.rows, runner->limits.samples);
}

static void carve_sampling(ls_runner *runner, ls_arena *scratch) {
    const ls_model *model = runner->pass.model;
    ls_sampling *op = &runner->sampling;
    size_t samples = runner->limits.samples;
    op->stride = model->head.rows;
    op->first_token = model->vocabulary.first;
    op->count = model->vocabulary.count;
    op->logits = runner->pass.logits;
    op->last_sampled = runner->pass.last_sampled;
    LS_ARENA_ALLOC(scratch, op->peaks, samples);
    LS_ARENA_ALLOC(scratch, op->searches, samples);
    LS_ARENA_ALLOC(scratch, op->histograms, samples * LS_BINS);
    LS_ARENA_ALLOC(scratch, op->sampled, samples);
    LS_ARENA_ALLOC(scratch, op->penalty_state, (size_t)runner->limits.slots * op->stride);
    op->gathered_candidates = LS_ARENA_ALLOC(scratch, op->candidates, samples);
    runner->all_top_logits = LS_ARENA_ALLOC(scratch, op->top_logits, samples * LS_MAX_TOP_LOGITS);
    if (op->ranks > 1) {
        LS_ARENA_ALLOC(scratch, op->gathered_candidates, samples * op->ranks);
        LS_ARENA_ALLOC(scratch, runner->all_top_logits, samples * LS_MAX_TOP_LOGITS * op->ranks);
    }
}

/* Of a member's share of the longest sequence. */
static int own_table_width(const ls_runner *runner) {
    return LS_CEIL_DIV(runner->limits.table_width, runner->limits.cp_size);
}

void ls_runner_lay_out(ls_runner *runner, ls_arena *scratch, ls_arena *staging) {
    ls_limits limits = kernel_limits(runner);
    ls_step_shape largest = ls_largest_step(&runner->limits);
    size_t step_bytes = ls_step_at(NULL, &largest).bytes, samples = runner->limits.samples;
    size_t workspace_bytes =
        runner->on_gpu ? ls_cuda_workspace_bytes(&limits) : ls_cpu_workspace_bytes(&limits);

    ls_pass_lay_out(&runner->pass, &limits, scratch);
    carve_sampling(runner, scratch);
    runner->workspace = ls_arena_alloc(scratch, workspace_bytes, 1);
    runner->step = ls_arena_alloc(scratch, step_bytes, 1);
    runner->pass.table_entries = (size_t)runner->limits.slots * own_table_width(runner);
    LS_ARENA_ALLOC(scratch, runner->page_table,
                   runner->limits.tables.count * runner->pass.table_entries);
    LS_ARENA_ALLOC(scratch, runner->checksum, 1);
    for (int fence = 0; fence < LS_FENCES; fence++) {
        runner->staged_steps[fence] = ls_arena_alloc(staging, step_bytes, 1);
        LS_ARENA_ALLOC(staging, runner->staged_clocks[fence], LS_PHASES);
        LS_ARENA_ALLOC(staging, runner->staged_tokens[fence], samples);
        LS_ARENA_ALLOC(staging, runner->staged_top_logits[fence],
                       samples * LS_MAX_TOP_LOGITS * runner->sampling.ranks);
    }
}

static void sample(ls_runner *runner, const ls_step_shape *shape,
                   const ls_sampling_params *samples) {
    ls_device *device = runner->pass.device;
    const ls_kernels *kernels = device->kernels;
    ls_collectives *others = runner->pass.collectives;
    ls_sampling *op = &runner->sampling;
    op->sample_count = shape->samples;
    op->samples = samples;

    if (shape->filters) {
        kernels->local_max(device, op);
        if (others)
            others->all_reduce(others, op->peaks, shape->samples, LS_MAX_FLOAT);
    }
    for (int pass = 0; pass < LS_PASSES; pass++) {
        if (!(shape->passes >> pass & 1))
            continue;
        kernels->histogram(device, op, pass);
        if (others)
            others->all_reduce(others, op->histograms, (size_t)shape->samples * LS_BINS,
                               LS_SUM_UINT64);
        kernels->refine_threshold(device, op, pass);
    }
    kernels->local_argmax(device, op);
    if (others)
        others->all_gather(others, op->candidates, op->gathered_candidates,
                           shape->samples * sizeof(ls_shard_candidate));
    kernels->global_argmax(device, op);
}

/* All that a graph holds. */
static void compute(ls_runner *runner, int fence, const ls_step_shape *shape) {
    ls_step step = ls_step_at(runner->step, shape);
    ls_batch batch = {.row_count = shape->rows,
                      .span_count = shape->spans,
                      .decode_spans = shape->decode_spans,
                      .rows = step.rows,
                      .spans = step.spans,
                      .host_spans = ls_step_at(runner->staged_steps[fence], shape).spans,
                      .page_table = runner->page_table,
                      .table_width = own_table_width(runner),
                      .stripe = {runner->limits.cp_size, runner->pass.model->heads.cp_rank}};
    ls_pass *pass = &runner->pass;
    pass->timed = shape->timed;
    ls_charge(pass, LS_HOST);
    if (shape->hollow)
        ls_dummy_prefill(pass, &batch);
    else
        ls_forward(pass, &batch, shape->samples < shape->rows ? step.sample_rows : NULL,
                   shape->samples);
    ls_charge(pass, LS_MATRICES);
    if (shape->samples > 0)
        sample(runner, shape, step.samples);
    ls_charge(pass, LS_SAMPLING);
}

static ls_step_shape graph_shape(int batch, bool filters, bool timed) {
    return (ls_step_shape){.rows = batch,
                           .spans = batch,
                           .decode_spans = batch,
                           .samples = batch,
                           .passes = filters ? (1U << LS_PASSES) - 1 : 0,
                           .filters = filters,
                           .timed = timed};
}

static ls_graph *record(ls_runner *runner, int batch, bool filters, bool timed, ls_error *error) {
    ls_device *device = runner->pass.device;
    ls_step_shape shape = graph_shape(batch, filters, timed);
    device->kernels->begin_graph(device);
    compute(runner, 0, &shape);
    return runner->graphs[batch].kinds[filters][timed] = device->kernels->end_graph(device, error);
}

/* NULL if the step runs as it is. If recording fails, the device keeps the error for `wait`. */
static ls_graph *graph_for(ls_runner *runner, const ls_step_shape *shape) {
    if (!runner->graphs || shape->rows == 0 || shape->decode_spans < shape->spans)
        return NULL;
    ls_graph *graph = runner->graphs[shape->rows].kinds[shape->filters][shape->timed];
    return graph || !shape->timed
               ? graph
               : record(runner, shape->rows, shape->filters, true, &(ls_error){0});
}

typedef struct {
    ls_runner *runner;
    int fence;
    const ls_step_shape *shape;
} computation;

static void lead_computation(void *context) {
    const computation *work = context;
    compute(work->runner, work->fence, work->shape);
}

/* Keeps the writes to this rank's tokens, and points them into its own marks. */
static int localise_marks(const ls_runner *runner, ls_write *writes, int count) {
    const ls_sampling *own = &runner->sampling;
    int kept = 0;
    for (int i = 0; i < count; i++) {
        uint64_t penalty = writes[i].index / 2, slot = penalty / runner->limits.vocabulary;
        int token = (int)(penalty % runner->limits.vocabulary) - own->first_token;
        if (token >= 0 && token < own->count)
            writes[kept++] =
                (ls_write){(slot * own->stride + token) * 2 + writes[i].index % 2, writes[i].value};
    }
    return kept;
}

static int localise_table(const ls_runner *runner, ls_write *writes, int count) {
    uint32_t cp_size = runner->limits.cp_size, cp_rank = runner->pass.model->heads.cp_rank;
    int kept = 0;
    for (int i = 0; i < count; i++) {
        uint64_t row = writes[i].index / runner->limits.table_width;
        uint64_t place = writes[i].index % runner->limits.table_width;
        if (writes[i].value % cp_size == cp_rank)
            writes[kept++] = (ls_write){row * own_table_width(runner) + place / cp_size,
                                        writes[i].value / cp_size};
    }
    return kept;
}

/* Both ends of a move are with one member. */
static int localise_moves(const ls_runner *runner, ls_page_move *moves, int count) {
    int cp_size = runner->limits.cp_size, kept = 0;
    for (int i = 0; i < count; i++)
        if (moves[i].from % cp_size == runner->pass.model->heads.cp_rank)
            moves[kept++] = (ls_page_move){moves[i].from / cp_size, moves[i].to / cp_size};
    return kept;
}

/* Brings the step to the device, and makes the changes that come before its pass. */
static void apply_changes(ls_runner *runner, int fence, const ls_step_shape *shape) {
    ls_device *device = runner->pass.device;
    const ls_kernels *kernels = device->kernels;
    const ls_sampling *sampling = &runner->sampling;
    ls_step staged = ls_step_at(runner->staged_steps[fence], shape);
    ls_step step = ls_step_at(runner->step, shape);
    int page_writes = localise_table(runner, staged.page_writes, shape->page_writes);
    int penalty_writes = localise_marks(runner, staged.penalty_writes, shape->penalty_writes);
    int copies = localise_moves(runner, staged.copies, shape->copies);
    int loads = localise_moves(runner, staged.loads, shape->loads);
    int stores = localise_moves(runner, staged.stores, shape->stores);

    kernels->join_transfers(device); /* the last step's, which also read its lists */
    kernels->upload(device, runner->step, runner->staged_steps[fence], step.bytes);
    if (page_writes > 0)
        kernels->scatter(device, (uint32_t *)runner->page_table, step.page_writes, page_writes);
    for (int i = 0; i < shape->cleared_slots && sampling->stride > 0; i++)
        kernels->zero(device,
                      sampling->penalty_state + (size_t)staged.cleared_slots[i] * sampling->stride,
                      sampling->stride * sizeof(ls_token_penalty));
    if (penalty_writes > 0)
        kernels->scatter(device, (uint32_t *)sampling->penalty_state, step.penalty_writes,
                         penalty_writes);
    if (copies > 0)
        kernels->copy_pages(device, runner->pass.cache, step.copies, copies);
    if (loads > 0)
        kernels->transfer_pages(device, runner->offload, runner->pass.cache, step.loads, loads);
    if (stores > 0)
        kernels->transfer_pages(device, runner->pass.cache, runner->offload, step.stores, stores);
}

static void stage_top_logits(ls_runner *runner, int fence, const ls_step_shape *shape) {
    ls_device *device = runner->pass.device;
    ls_collectives *others = runner->pass.collectives;
    ls_sampling *op = &runner->sampling;
    op->sample_count = shape->samples;
    op->samples = ls_step_at(runner->step, shape).samples;
    op->top_count = shape->top_count;
    size_t bytes = sizeof(ls_top_logit) * shape->samples * shape->top_count;
    device->kernels->select_top_logits(device, op);
    if (others)
        others->all_gather(others, op->top_logits, runner->all_top_logits, bytes);
    device->kernels->download(device, runner->staged_top_logits[fence], runner->all_top_logits,
                              bytes * op->ranks);
}

void ls_runner_start(ls_runner *runner, int fence, const ls_step_shape *shape) {
    ls_device *device = runner->pass.device;
    const ls_kernels *kernels = device->kernels;
    apply_changes(runner, fence, shape);

    ls_graph *graph = graph_for(runner, shape);
    if (graph)
        kernels->replay(device, graph);
    else if (shape->rows > 0 && kernels->with_threads)
        kernels->with_threads(device, lead_computation, &(computation){runner, fence, shape});
    else if (shape->rows > 0)
        compute(runner, fence, shape);

    if (shape->top_count > 0)
        stage_top_logits(runner, fence, shape);
    if (shape->samples > 0)
        kernels->download(device, runner->staged_tokens[fence], runner->sampling.sampled,
                          shape->samples * sizeof(ls_sampled_token));
    if (shape->timed)
        kernels->download(device, runner->staged_clocks[fence], runner->pass.clocks,
                          LS_PHASES * sizeof(uint64_t));
    kernels->signal(device, fence);
}

bool ls_runner_wait(ls_runner *runner, int fence, ls_error *error) {
    ls_device *device = runner->pass.device;
    ls_collectives *others = runner->pass.collectives;
    return device->kernels->wait(device, fence, error) && (!others || others->check(others, error));
}

bool ls_runner_drain(ls_runner *runner, int fence, ls_error *error) {
    ls_device *device = runner->pass.device;
    device->kernels->signal(device, fence);
    return ls_runner_wait(runner, fence, error);
}

/* NCCL connects, and CUDA loads a kernel, on first use, which recording forbids. So each size runs
 * once as it is, with nothing but padding. */
static bool record_batch(ls_runner *runner, int batch, ls_error *error) {
    ls_step_shape shape = graph_shape(batch, true, false);
    ls_step staged = ls_step_at(runner->staged_steps[0], &shape);
    ls_pad_step(&staged, &shape, 0);
    ls_runner_start(runner, 0, &shape);
    return ls_runner_wait(runner, 0, error) && record(runner, batch, false, false, error) &&
           record(runner, batch, true, false, error);
}

bool ls_runner_warm_up(ls_runner *runner, ls_error *error) {
    ls_device *device = runner->pass.device;
    ls_limits limits = kernel_limits(runner);
    device->kernels->use_workspace(device, runner->workspace, &limits);
    ls_pass_prepare(&runner->pass, runner->staged_steps[0]);
    if (!ls_runner_drain(runner, 0, error))
        return false;
    if (!device->kernels->begin_graph)
        return true;

    int slots = runner->limits.slots;
    runner->graphs = ls_alloc(slots + 1, sizeof *runner->graphs);
    for (int batch = 1; batch <= slots; batch++)
        if (batch == ls_padded_batch(batch, slots) && !record_batch(runner, batch, error))
            return false;
    return true;
}

void ls_runner_free(ls_runner *runner) {
    ls_device *device = runner->pass.device;
    for (int batch = 1; runner->graphs && batch <= runner->limits.slots; batch++)
        for (int kind = 0; kind < 4; kind++) {
            ls_graph *graph = runner->graphs[batch].kinds[kind / 2][kind % 2];
            if (graph)
                device->kernels->destroy_graph(device, graph);
        }
    free(runner->graphs);
    ls_pass_free(&runner->pass);
}
