/* Runs the scheduler's steps on this rank's device. A step arrives in pinned host memory (it is
 * staged), and is uploaded as one block. `fence` is the index of the CUDA event that marks the
 * step's end, and also selects its staging buffers.
 *
 * A row is one token to compute, a span is one sequence's rows, and a sample is a new token or a
 * prompt logprob. A slot is a running sequence's place in the page table and the penalty state. The
 * filters are top-k, top-p and min-p. A timed step records how long each of its phases takes. */
#include "engine/runtime/runner.h"

#include <stdlib.h>

#include "base/host.h"
#include "engine/measure/dummy_pass.h"
#include "engine/model/attention.h"
#include "engine/model/product_check.h"
#include "engine/model/sampler.h"
#include "engine/runtime/step_upload.h"

void ls_runner_init(ls_runner *runner, const ls_model *model, bool on_gpu, int ranks,
                    const ls_step_limits *limits) {
    *runner = (ls_runner){.limits = *limits, .on_gpu = on_gpu, .sampling.ranks = ranks};
    ls_pass_init(&runner->pass, model, on_gpu);
}

/* Returns the largest sizes that the kernels will be given, from which their workspace is sized. */
static ls_limits kernel_limits(const ls_runner *runner) {
    ls_limits limits =
        ls_pass_limits(runner->pass.model, runner->limits.rows, runner->limits.samples);
    if (runner->drafter)
        ls_drafter_raise_limits(runner->drafter, &limits);
    return limits;
}

/* Sets the sampling kernels' operands for this rank's vocabulary shard, and places their buffers.
 */
static void lay_out_sampling(ls_runner *runner, ls_arena *scratch, ls_arena *staging) {
    ls_sampling *sampling = &runner->sampling;
    const ls_step_limits *limits = &runner->limits;
    ls_sampler_lay_out(sampling, &runner->pass, sampling->ranks, limits->samples, scratch);
    size_t top_logits = (size_t)limits->samples * LS_MAX_TOP_LOGITS;
    size_t most_masks = LS_MAX(limits->slots, ls_speculative_row_limit(limits));
    size_t mask_words = most_masks * ls_mask_words(sampling->stride);
    LS_ARENA_ALLOC(scratch, sampling->penalty_state, (size_t)limits->slots * sampling->stride);
    LS_ARENA_ALLOC(scratch, runner->masks, mask_words);
    sampling->masks = runner->masks;
    LS_ARENA_ALLOC(scratch, sampling->top_logits, top_logits);
    /* A single rank gathers nothing, so its own array stands for the gathered one. */
    runner->all_top_logits = sampling->top_logits;
    if (sampling->ranks > 1)
        LS_ARENA_ALLOC(scratch, runner->all_top_logits, top_logits * sampling->ranks);
    for (int fence = 0; fence < LS_FENCES; fence++) {
        LS_ARENA_ALLOC(staging, runner->staged_masks[fence], mask_words);
        LS_ARENA_ALLOC(staging, runner->staged_tokens[fence], limits->samples);
        LS_ARENA_ALLOC(staging, runner->staged_top_logits[fence], top_logits * sampling->ranks);
    }
}

/* Places all page tables in one array: those of keys and values, and then those of states. */
static void lay_out_page_tables(ls_runner *runner, ls_arena *scratch) {
    const ls_step_limits *limits = &runner->limits;
    runner->pass.page_table_stride = (size_t)limits->slots * ls_local_table_width(runner);
    size_t kv_entries = limits->tables.count * runner->pass.page_table_stride;
    size_t state_table_stride = (size_t)limits->slots * limits->tables.state_pages;
    LS_ARENA_ALLOC(scratch, runner->page_table, kv_entries + LS_STATE_TABLES * state_table_stride);
    for (int table = 0; runner->page_table && table < LS_STATE_TABLES; table++)
        runner->pass.state_tables[table] =
            runner->page_table + kv_entries + table * state_table_stride;
}

void ls_runner_lay_out(ls_runner *runner, ls_arena *scratch, ls_arena *staging) {
    ls_limits limits = kernel_limits(runner);
    ls_limits own_limits = ls_pass_limits(runner->pass.model, limits.rows, limits.spans);
    ls_step_shape largest = ls_largest_step(&runner->limits);
    size_t step_bytes = ls_step_at(NULL, &largest).bytes;
    size_t workspace_bytes =
        runner->on_gpu ? ls_cuda_workspace_bytes(&limits) : ls_cpu_workspace_bytes(&limits);

    ls_pass_lay_out(&runner->pass, &own_limits, scratch);
    lay_out_sampling(runner, scratch, staging);
    runner->workspace = ls_arena_alloc(scratch, workspace_bytes, 1);
    runner->step = ls_arena_alloc(scratch, step_bytes, 1);
    lay_out_page_tables(runner, scratch);
    LS_ARENA_ALLOC(scratch, runner->checksum, 1);
    for (int fence = 0; fence < LS_FENCES; fence++) {
        runner->staged_steps[fence] = ls_arena_alloc(staging, step_bytes, 1);
        LS_ARENA_ALLOC(staging, runner->staged_clocks[fence], LS_PHASES);
    }
}

/* Launches the forward pass for the uploaded step. Each ls_end_phase charges the time since the one
 * before to the phase that it names. */
static void run_forward(ls_runner *runner, int fence, const ls_step_shape *shape) {
    ls_step step = ls_step_at(runner->step, shape);
    ls_batch batch = ls_batch_of_shape(shape);
    batch.rows = step.rows;
    batch.spans = step.spans;
    batch.host_spans = ls_step_at(runner->staged_steps[fence], shape).spans;
    batch.page_table = runner->page_table;
    batch.table_width = ls_local_table_width(runner);
    batch.stripe = (ls_stripe){runner->limits.cp_size, runner->pass.model->heads.cp_rank};
    ls_pass *pass = &runner->pass;
    ls_end_phase(pass, LS_HOST);
    /* Without a list, every row is sampled. */
    const int32_t *sample_rows = shape->samples < shape->rows ? step.sample_rows : NULL;
    if (shape->dummy_prefill) /* for benchmarks: made-up keys and values */
        ls_dummy_prefill(pass, &batch);
    else
        ls_forward(pass, &batch, sample_rows, shape->samples);
    ls_end_phase(pass, LS_MATRICES);
}

/* Returns the operands for sampling the uploaded step. */
static ls_sampling sampling_of(const ls_runner *runner, const ls_step_shape *shape) {
    ls_sampling sampling = runner->sampling;
    sampling.sample_count = shape->samples;
    sampling.samples = ls_step_at(runner->step, shape).samples;
    sampling.has_drafts = shape->draft_rows > 0;
    sampling.top_count = shape->top_count;
    return sampling;
}

static void run_sampling(const ls_runner *runner, const ls_step_shape *shape) {
    ls_sampling sampling = sampling_of(runner, shape);
    if (shape->samples > 0)
        ls_sample(&runner->pass, &sampling, shape->filters, shape->passes);
    ls_end_phase(&runner->pass, LS_SAMPLING);
}

/* Some parts of the uploaded step, which are launched together: eagerly, or as one graph. */
typedef struct {
    ls_runner *runner;
    int fence;
    ls_step_shape shape;
    unsigned parts;
} step_parts;

static void launch_eagerly(void *context) {
    const step_parts *work = context;
    work->runner->pass.timed = work->shape.timed;
    if (work->parts & LS_FORWARD_PART)
        run_forward(work->runner, work->fence, &work->shape);
    if (work->parts & LS_SAMPLING_PART)
        run_sampling(work->runner, &work->shape);
}

static ls_graph_key graph_key(const step_parts *work) {
    return (ls_graph_key){.parts = work->parts,
                          .spans = work->shape.spans,
                          .rows = work->shape.rows,
                          .filters = work->shape.filters && (work->parts & LS_SAMPLING_PART),
                          .timed = work->shape.timed};
}

/* A graph with filters has every pass of the radix select, so that it serves any samples. */
static ls_graph *capture(step_parts work, ls_error *error) {
    work.shape.passes = work.shape.filters ? LS_ALL_PASSES : 0;
    work.shape.dummy_prefill = false;
    return ls_capture_graph(&work.runner->graphs, work.runner->pass.device, graph_key(&work),
                            launch_eagerly, &work, error);
}

/* Replays the parts' graph. A step with a prefill has none, and runs eagerly. */
static void launch(step_parts work) {
    ls_device *device = work.runner->pass.device;
    if (work.shape.rows == 0)
        return;
    ls_graph *graph = NULL;
    if (work.runner->has_graphs && work.shape.decode_spans == work.shape.spans) {
        graph = ls_find_graph(&work.runner->graphs, graph_key(&work));
        /* Timed graphs are captured on first use. If that fails, the device keeps the error and the
         * next wait reports it. */
        if (!graph && work.shape.timed)
            graph = capture(work, &(ls_error){0});
    }
    ls_launch(device, graph, launch_eagerly, &work);
}

/* For top logprobs and beam search: gathers each rank's highest logits, and downloads them. */
static void download_top_logits(ls_runner *runner, int fence, const ls_step_shape *shape) {
    ls_device *device = runner->pass.device;
    ls_collectives *collectives = runner->pass.collectives;
    ls_sampling sampling = sampling_of(runner, shape);
    size_t bytes = sizeof(ls_top_logit) * shape->samples * shape->top_count;
    device->kernels->select_top_logits(device, &sampling);
    if (collectives)
        collectives->all_gather(collectives, sampling.top_logits, runner->all_top_logits, bytes);
    device->kernels->download(device, runner->staged_top_logits[fence], runner->all_top_logits,
                              bytes * sampling.ranks);
}

/* Downloads the step's results, and marks its end with the fence. A model drafter then works while
 * the host takes its turn. */
static void download_results(ls_runner *runner, int fence, const ls_step_shape *shape) {
    ls_device *device = runner->pass.device;
    const ls_kernels *kernels = device->kernels;
    if (shape->top_count > 0)
        download_top_logits(runner, fence, shape);
    if (shape->samples > 0)
        kernels->download(device, runner->staged_tokens[fence], runner->sampling.sampled,
                          shape->samples * sizeof(ls_sampled_token));
    if (shape->timed)
        kernels->download(device, runner->staged_clocks[fence], runner->pass.clocks,
                          LS_PHASES * sizeof(uint64_t));
    kernels->signal(device, fence);
    if (runner->drafter)
        ls_drafter_follow(runner->drafter);
}

/* Uploads the step, and has the model drafter supply the drafts that the step wants from it. */
static void upload_and_draft(ls_runner *runner, int fence, const ls_step_shape *shape) {
    ls_device *device = runner->pass.device;
    /* The previous step's transfers still read their lists of pages. */
    device->kernels->join_transfers(device);
    if (runner->drafter)
        ls_drafter_start_step(runner->drafter, fence, runner->staged_steps[fence], shape);
    ls_upload_step(runner, fence, shape);
    if (runner->drafter)
        ls_drafter_propose(runner->drafter, fence, runner->staged_steps[fence], shape);
}

void ls_runner_start_forward(ls_runner *runner, int fence, const ls_step_shape *shape) {
    upload_and_draft(runner, fence, shape);
    launch((step_parts){runner, fence, *shape, LS_FORWARD_PART});
}

void ls_runner_start_sampling(ls_runner *runner, int fence, const ls_step_shape *shape,
                              const uint32_t *masks, int mask_count) {
    if (mask_count > 0)
        ls_upload_masks(runner, fence, masks, mask_count);
    launch((step_parts){runner, fence, *shape, LS_SAMPLING_PART});
    download_results(runner, fence, shape);
}

/* Whether a step of this shape is a single graph if it has no masks. That saves a launch, but needs
 * two more graphs of the whole model, which the many shapes with drafts do without. */
static bool has_single_graph(const ls_step_shape *shape) {
    return shape->draft_rows == 0;
}

void ls_runner_start(ls_runner *runner, int fence, const ls_step_shape *shape) {
    if (runner->has_graphs && !has_single_graph(shape)) {
        ls_runner_start_forward(runner, fence, shape);
        ls_runner_start_sampling(runner, fence, shape, /* masks */ NULL, 0);
        return;
    }
    upload_and_draft(runner, fence, shape);
    launch((step_parts){runner, fence, *shape, LS_FORWARD_PART | LS_SAMPLING_PART});
    download_results(runner, fence, shape);
}

bool ls_runner_wait(ls_runner *runner, int fence, ls_error *error) {
    ls_device *device = runner->pass.device;
    ls_collectives *collectives = runner->pass.collectives;
    return device->kernels->wait(device, fence, error) &&
           (!collectives || collectives->check(collectives, error));
}

bool ls_runner_drain(ls_runner *runner, int fence, ls_error *error) {
    ls_device *device = runner->pass.device;
    device->kernels->signal(device, fence);
    return ls_runner_wait(runner, fence, error);
}

/* Captures the untimed graphs of one padded shape, after running it eagerly on padding rows. */
static bool capture_shape(ls_runner *runner, ls_step_shape shape, ls_error *error) {
    shape.filters = true;
    shape.passes = LS_ALL_PASSES;
    ls_step staged = ls_step_at(runner->staged_steps[0], &shape);
    ls_pad_step(&staged, &shape, 0, 0, 0);
    ls_runner_start(runner, 0, &shape);
    bool ok = ls_runner_wait(runner, 0, error) &&
              capture((step_parts){runner, 0, shape, LS_FORWARD_PART}, error);
    for (int filters = 0; ok && filters < 2; filters++) {
        shape.filters = filters;
        ok = capture((step_parts){runner, 0, shape, LS_SAMPLING_PART}, error) &&
             (!has_single_graph(&shape) ||
              capture((step_parts){runner, 0, shape, LS_FORWARD_PART | LS_SAMPLING_PART}, error));
    }
    return ok;
}

static bool capture_graphs(ls_runner *runner, ls_error *error) {
    int count = 0;
    ls_step_shape *shapes = ls_padded_shapes(&runner->limits, &count);
    bool ok = true;
    for (int i = 0; ok && i < count; i++)
        ok = capture_shape(runner, shapes[i], error);
    free(shapes);
    runner->has_graphs = ok;
    return ok;
}

/* All-reduces `count` elements, then half as many, and so on down to one. */
static void all_reduce_every_size(ls_collectives *collectives, void *values, size_t count,
                                  ls_reduction reduction) {
    for (; count > 0; count /= 2)
        collectives->all_reduce(collectives, values, count, reduction);
}

/* NCCL chooses a collective's algorithm by its size, and allocates an algorithm's buffers on first
 * use. So this runs each all-reduce and all-gather of a step from its largest size down, on buffers
 * that hold nothing yet. The exchanges of context parallelism need no such run: NCCL makes all
 * connections to a peer for the first message, whatever its size. */
static void warm_up_collectives(ls_runner *runner) {
    const ls_pass *pass = &runner->pass;
    const ls_model *model = pass->model;
    const ls_sampling *sampling = &runner->sampling;
    ls_collectives *collectives = ls_library_collectives(pass->collectives);
    size_t rows = runner->limits.rows, samples = runner->limits.samples;
    all_reduce_every_size(collectives, pass->residual, rows * model->head.columns, LS_SUM_FLOAT);
    if (runner->drafter) /* its rows may be wider */
        all_reduce_every_size(collectives, runner->drafter->pass.residual,
                              rows * runner->drafter->model.head.columns, LS_SUM_FLOAT);
    all_reduce_every_size(collectives, sampling->max_scores, samples, LS_MAX_FLOAT);
    all_reduce_every_size(collectives, sampling->histograms, samples * LS_BINS, LS_SUM_UINT64);
    for (size_t count = samples * LS_MAX_TOP_LOGITS; count > 0; count /= 2)
        collectives->all_gather(collectives, sampling->top_logits, runner->all_top_logits,
                                count * sizeof(ls_top_logit));
}

bool ls_runner_warm_up(ls_runner *runner, ls_error *notice, ls_error *error) {
    ls_device *device = runner->pass.device;
    ls_limits limits = kernel_limits(runner);
    device->kernels->use_workspace(device, runner->workspace, &limits);
    ls_pass_prepare(&runner->pass, runner->staged_steps[0]);
    if (runner->on_gpu && runner->pass.collectives)
        warm_up_collectives(runner);
    if (!ls_runner_drain(runner, 0, error) ||
        !ls_check_attention_kernels(&runner->pass, notice, error) ||
        !ls_check_product_kernels(&runner->pass, notice, error) ||
        (runner->drafter && !ls_drafter_warm_up(runner->drafter, notice, error)))
        return false;
    return !device->kernels->begin_graph || capture_graphs(runner, error);
}

void ls_runner_free(ls_runner *runner) {
    ls_graph_cache_free(&runner->graphs, runner->pass.device);
    ls_pass_free(&runner->pass);
}
